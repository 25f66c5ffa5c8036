"""Model files and checkpoints that release 69b2196 wrote. See format_1/generate.py."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import mcn
from mcn.model.dataset.loading import load_dataset
from mcn.model.modelfile import read_model, read_spec, read_weights
from mcn.model.runtime.activation_ranges import read_ranges
from mcn.model.spec import FORMAT_1_STARTER_RECIPE, FORMAT_VERSION
from mcn.training.cli import app
from mcn.training.engine.checkpoint import HEADER_KEY, read_checkpoint
from mcn.training.engine.initialization import FitOptions, WarmStart
from mcn.training.fit import fit
from mcn.training.recipes.registry import parse_assignments
from tests.support.trainers import build_trainer, use_one_thread  # noqa: F401

FIXTURES = Path(__file__).with_name("format_1")
MANIFEST = FIXTURES / "data" / "manifest.csv"
SETTINGS = ["tiny_encoder=true", "batch_size=2", "unfreeze=1", "least_steps=3", "mixed_precision=false"]
SETTINGS += ["tuning_epochs=1", "gaze_epochs=1", "motion_epochs=1"]


def run_command(*arguments):
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result


def create_run_directory(directory, checkpoint_name):
    run = directory / "model.run"
    run.mkdir()
    shutil.copyfile(FIXTURES / checkpoint_name, run / "checkpoint.safetensors")
    np.save(
        run / "windows.npy", np.random.default_rng(0).integers(256, size=(1, 6, 84, 84, 3), dtype=np.uint8)
    )
    return run


def assert_release_results(path):
    _, chunk, _ = mcn.load_model(path, "cpu", precision="fp32").stream(FIXTURES / "data" / "0.mp4")
    probabilities = [action.probability for action in sorted(chunk.actions, key=lambda action: action.id)]
    with np.load(FIXTURES / "expected.npz") as expected:
        np.testing.assert_allclose(probabilities, expected["probabilities"], rtol=1e-3)
        np.testing.assert_allclose(chunk.gaze, expected["gaze"], atol=1e-5)
        np.testing.assert_allclose(chunk.confidence, expected["confidence"], atol=1e-5)


def test_format_1_model_gives_release_results():
    spec = read_spec(FIXTURES / "model.onnx")
    assert (spec.format_version, spec.recipe, spec.verbs) == (1, "starter", ())
    assert_release_results(FIXTURES / "model.onnx")


@pytest.mark.parametrize("name", ["finished.safetensors", "unfinished.safetensors"])
def test_format_1_checkpoint_loads_every_tensor(name):
    checkpoint, stored = read_checkpoint(FIXTURES / name), load_file(FIXTURES / name)
    parts = {"network": checkpoint.build_network().state_dict(), "optimizer": checkpoint.optimizer}
    loaded = {f"{part}/{key}": tensor for part, tensors in parts.items() for key, tensor in tensors.items()}
    torch.testing.assert_close(loaded, stored, rtol=0, atol=0)
    assert checkpoint.header.spec.recipe == FORMAT_1_STARTER_RECIPE


def test_format_1_run_exports_release_results_without_wearer_names(tmp_path):
    run_command(
        "export", create_run_directory(tmp_path, "finished.safetensors"), "--out", tmp_path / "new.onnx"
    )
    assert_release_results(tmp_path / "new.onnx")
    new, old = read_model(tmp_path / "new.onnx"), read_model(FIXTURES / "model.onnx")
    assert (new.spec.format_version, new.spec.scores) == (FORMAT_VERSION, old.spec.scores)
    assert read_ranges(new.model).keys() == read_ranges(old.model).keys()
    assert b"Garcia" in old.path.read_bytes()
    assert b"Garcia" not in new.path.read_bytes()
    assert new.spec.provenance.has_wearer("Maria Garcia")


def test_format_1_run_resumes_with_release_options(tmp_path, caplog):
    run = create_run_directory(tmp_path, "unfinished.safetensors")
    options = FitOptions(settings=parse_assignments(SETTINGS), from_scratch=True, device="cpu")
    with caplog.at_level("INFO", "mcn"):
        fit(load_dataset(MANIFEST), tmp_path / "model.onnx", options, export=False)
    assert "Resuming at stage 3, after 1 of its steps" in caplog.text
    assert not (run / "windows.npy").exists()
    expected = read_checkpoint(FIXTURES / "finished.safetensors").weights
    actual = read_checkpoint(run / "checkpoint.safetensors").weights
    # Adam amplifies the rounding error of a gradient that is nearly zero, so a few weights may differ.
    start = read_checkpoint(FIXTURES / "unfinished.safetensors").weights
    trained = {key: ~torch.isclose(start[key], weight, atol=1e-4) for key, weight in expected.items()}
    matches = torch.cat(
        [torch.isclose(actual[k], expected[k], atol=1e-4)[mask] for k, mask in trained.items()]
    )
    assert matches.float().mean() > 0.9


def test_format_1_run_from_release_starter_resumes(tmp_path):
    path = create_run_directory(tmp_path, "unfinished.safetensors") / "checkpoint.safetensors"
    with safe_open(FIXTURES / "unfinished.safetensors", "pt") as file:
        header = json.loads(file.metadata()[HEADER_KEY])
    header["origin"] |= {"init": "digest of the release's starter", "from_scratch": False}
    save_file(load_file(FIXTURES / "unfinished.safetensors"), path, {HEADER_KEY: json.dumps(header)})
    another_starter = WarmStart.read(str(FIXTURES / "model.onnx"))
    options = {"init": "starter", "settings": parse_assignments(SETTINGS)}
    assert build_trainer(load_dataset(MANIFEST), tmp_path, another_starter, **options).start.header.step == 1


@pytest.mark.parametrize("recipe", [None, "starter"])
@pytest.mark.parametrize("name", ["model.onnx", "finished.safetensors"])
def test_format_1_file_initializes_run(tmp_path, name, recipe):
    warm_start, settings = WarmStart.read(str(FIXTURES / name)), parse_assignments(SETTINGS)
    start = build_trainer(
        load_dataset(MANIFEST), tmp_path, warm_start, recipe=recipe, settings=settings
    ).start
    assert start.header.spec.recipe == FORMAT_1_STARTER_RECIPE
    assert "Garcia" not in start.header.model_dump_json()
    exported = read_weights(FIXTURES / "model.onnx")
    for key, weight in start.weights.items():
        if not key.startswith("probes.") and not key.endswith("_tracked"):  # Only training uses these.
            np.testing.assert_array_equal(weight, exported[key], key)

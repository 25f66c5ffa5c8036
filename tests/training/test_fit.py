"""`mcn-train fit` and `export`, as they are used."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner, Result

from mcn.model.dataset.loading import load_dataset
from mcn.model.modelfile import get_metadata, load_onnx, read_model, read_spec, read_weights
from mcn.model.runtime import open_runtime
from mcn.model.runtime.activation_ranges import RANGES_KEY, read_ranges
from mcn.training.cli import app
from mcn.training.engine.checkpoint import HEADER_KEY, read_checkpoint
from mcn.training.engine.initialization import WarmStart
from tests.support.scenes import write_scenes
from tests.support.server import wait_until
from tests.support.trainers import build_trainer, use_one_thread  # noqa: F401

SETTINGS = {"encoder": "dinov2", "tiny_encoder": True, "batch_size": 2, "epochs": 20}
TINY = ["--recipe", "beholder", "--from-scratch", "--device", "cpu"]
TINY += [f"--set={key}={value}" for key, value in SETTINGS.items()]


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), train=6, val=3)


def run_command(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)


class ResumedFit(NamedTuple):
    out: Path
    result: Result
    unfinished_run: Path  # a copy of the run directory when the first process was killed


@pytest.fixture(scope="module")
def resumed_fit(manifest, tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    out, checkpoint = directory / "mine.onnx", directory / "mine.run" / "checkpoint.safetensors"
    command = ["fit", manifest, "--out", out, *TINY]
    process = subprocess.Popen(
        [sys.executable, "-m", "mcn.training.cli", *command, "--checkpoint-every=0"],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
    )
    try:
        wait_until(lambda: checkpoint.exists() and read_checkpoint(checkpoint).header.step, timeout_s=200)
    finally:
        process.kill()
        process.wait()
    assert not out.exists()
    unfinished_run = shutil.copytree(checkpoint.parent, directory / "unfinished.run")
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    result = run_command(*command)
    torch.set_num_threads(thread_count)
    return ResumedFit(out, result, unfinished_run)


def test_fit_resumes_to_weights_of_uninterrupted_run(resumed_fit, manifest, tmp_path):
    assert "Resuming" in resumed_fit.result.stderr
    assert resumed_fit.result.stdout == f"Wrote {resumed_fit.out}\n"
    expected = build_trainer(load_dataset(manifest), tmp_path, recipe="beholder", settings=SETTINGS).train()
    exported = read_weights(resumed_fit.out)
    for name, weight in expected.weights.items():
        assert name.endswith("num_batches_tracked") or np.array_equal(exported[name], weight), name


def test_fit_stores_spec_scores_and_ranges(resumed_fit, manifest):
    spec = read_spec(resumed_fit.out)
    assert (spec.name, spec.labels, spec.takes_action) == ("mine", load_dataset(manifest).labels, False)
    assert spec.scores["examples"] == 3
    assert read_ranges(load_onnx(resumed_fit.out))


def test_run_directory_holds_no_frames(resumed_fit):
    for directory in (resumed_fit.unfinished_run, resumed_fit.out.with_suffix(".run")):
        names = {path.name for path in directory.iterdir() if not path.name.startswith(".partial-")}
        assert names - {"outcome.txt"} == {"checkpoint.safetensors", "curves"}
        tensors = load_file(directory / "checkpoint.safetensors")
        assert all(tensor.dtype != torch.uint8 for tensor in tensors.values())


def test_init_reads_exported_model(resumed_fit, manifest, tmp_path):
    warm_start = WarmStart.read(str(resumed_fit.out))
    weights = build_trainer(load_dataset(manifest), tmp_path, warm_start, settings=SETTINGS).start.weights
    assert np.array_equal(weights["gaze.logit.weight"], read_weights(resumed_fit.out)["gaze.logit.weight"])


def test_export_of_finished_checkpoint_reproduces_model(resumed_fit, tmp_path):
    checkpoint = shutil.copy(resumed_fit.out.with_suffix(".run") / "checkpoint.safetensors", tmp_path)
    assert run_command("export", checkpoint, "--out", tmp_path / "copy.onnx").exit_code == 0
    exported, original = read_model(tmp_path / "copy.onnx"), read_model(resumed_fit.out)
    assert exported.spec == original.spec
    assert get_metadata(exported.model)[RANGES_KEY] == get_metadata(original.model)[RANGES_KEY]


def test_export_of_unfinished_run_does_not_replace_served_model(resumed_fit, tmp_path):
    served = Path(shutil.copy(resumed_fit.out, tmp_path / "served.onnx"))
    result = run_command("export", resumed_fit.unfinished_run, "--out", served)
    assert result.stdout == f"Wrote {tmp_path / 'served.new.onnx'}\n"
    assert served.read_bytes() == resumed_fit.out.read_bytes()
    runtime = open_runtime(tmp_path / "served.new.onnx", "cpu")
    assert runtime.spec.provenance.trial
    assert "int8" not in runtime.device


def test_divergence_keeps_old_model_and_allows_new_run(manifest, tmp_path):
    out = tmp_path / "model.onnx"
    out.write_bytes(b"the model in use")
    for rate in ("1e30", "1e29"):
        result = run_command("fit", manifest, "--out", out, *TINY, "--force", f"--set=learning_rate={rate}")
        assert result.exit_code == 1
        assert "Error: Training diverged at step" in result.stderr
    assert out.read_bytes() == b"the model in use"
    assert "diverged" in (tmp_path / "model.run-1" / "outcome.txt").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--set", "epoch=3"], "no setting epoch. Its settings are"),
        (["--set", "learning_rate=nan"], "learning_rate=nan"),
        (["--recipe", "unknown"], "no recipe 'unknown'"),
        (["--set", "batch_size"], "key=value"),
        (["--recipe", "paper", "--encoder", "dinov2"], "encoder=dinov2: Input should be 'i3d'"),
        (["--recipe", "paper", "--set", "crop=256"], "does not fit in frames of 320x240"),
        (["--recipe", "paper", "--set", "kernel=3,4,4"], "sizes are odd"),
        (["--recipe", "paper", "--set", "shrink=16", "--set", "weights=absent.pt"], "absent.pt"),
        (["--init", "absent.safetensors"], "absent.safetensors cannot be read as a checkpoint"),
        (["--init", "starter", "--from-scratch"], "Choose one"),
    ],
)
def test_fit_invalid_option_prints_error_and_writes_nothing(manifest, tmp_path, arguments, cause):
    result = run_command("fit", manifest, "--out", tmp_path / "model.onnx", "--device", "cpu", *arguments)
    assert result.exit_code == 1
    assert cause in result.stderr.splitlines()[-1]
    assert not list(tmp_path.iterdir())


def test_export_rejects_newer_or_pickled_checkpoint(tmp_path):
    newer, pickled = tmp_path / "newer.safetensors", tmp_path / "pickled.pt"
    save_file({}, newer, {HEADER_KEY: json.dumps({"format_version": 3})})
    torch.save({"weight": torch.zeros(1)}, pickled)
    assert "format 3" in run_command("export", newer, "--out", tmp_path / "model.onnx").stderr
    assert (
        "cannot be read as a checkpoint"
        in run_command("export", pickled, "--out", tmp_path / "model.onnx").stderr
    )


def test_help_does_not_import_pytorch():
    code = "import sys, mcn.training.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0

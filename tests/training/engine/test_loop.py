import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mcn.model.dataset.loading import load_dataset
from mcn.model.errors import InputError
from mcn.training.engine import loop
from mcn.training.engine.checkpoint import RunDirectory, read_checkpoint
from mcn.training.engine.initialization import WarmStart
from tests.support.scenes import write_scenes
from tests.support.trainers import BEHOLDER, KERNEL, PAPER, STARTER, TINY, build_trainer, use_one_thread  # noqa: F401


class SimulatedKillError(Exception):
    pass


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("scenes"), train=5, val=1)


@pytest.fixture(scope="module")
def dataset(manifest):
    return load_dataset(manifest)


def train_to_next_checkpoint(dataset, directory, **options):
    """Returns the last checkpoint if the training ends first."""
    write = loop.write_checkpoint

    def write_and_raise(path, checkpoint):
        write(path, checkpoint)
        if not checkpoint.header.trained:
            raise SimulatedKillError

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "write_checkpoint", write_and_raise)
        try:
            return build_trainer(dataset, directory, checkpoint_every_s=0, **options).train()
        except SimulatedKillError:
            return None


def have_equal_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


@pytest.mark.parametrize(("options", "steps"), [(PAPER, 8), (BEHOLDER, 3), (KERNEL, 8), (STARTER, 6)])
def test_resume_after_every_step_matches_uninterrupted_run(dataset, tmp_path, options, steps):
    uninterrupted = build_trainer(dataset, tmp_path / "uninterrupted", **options).train()
    for _ in range(steps):
        assert train_to_next_checkpoint(dataset, tmp_path / "broken", **options) is None
    assert have_equal_weights(
        train_to_next_checkpoint(dataset, tmp_path / "broken", **options).weights, uninterrupted.weights
    )


def test_seed_changes_weights(dataset, tmp_path):
    first, second = (build_trainer(dataset, tmp_path / str(s), seed=s, **BEHOLDER).train() for s in (0, 1))
    assert not have_equal_weights(first.weights, second.weights)


def test_stage_does_not_change_frozen_modules(dataset, tmp_path):
    only_saliency = PAPER["settings"] | {"base_epochs": 0, "recognition_epochs": 0, "action_gaze_epochs": 0}
    trainer = build_trainer(dataset, tmp_path, **PAPER | {"settings": only_saliency})
    before, after = trainer.start.weights, trainer.train().weights
    assert {key.split(".")[0] for key in before if not torch.equal(before[key], after[key])} == {"saliency"}


def test_curves_include_training_and_validation_losses(dataset, tmp_path):
    trainer = build_trainer(dataset, tmp_path, recipe="beholder", settings=TINY | {"epochs": 1})
    trainer.train()
    curves = EventAccumulator(str(trainer.run.curves / "joint")).Reload()
    for tag in ("loss/action", "loss/gaze", "validation_loss/action", "learning_rate"):
        assert [event.step for event in curves.Scalars(tag)] == [3]


def test_resume_with_other_options_raises_error_and_keeps_run(dataset, tmp_path):
    train_to_next_checkpoint(dataset, tmp_path, **BEHOLDER)
    checkpoint = RunDirectory(tmp_path / "model.run").checkpoint
    saved = checkpoint.read_bytes()
    first, second, *rest = dataset.examples
    for change, cause in [
        ({"seed": 1}, "seed was 0, now 1"),
        ({"max_steps": None}, "max_steps was 3"),
        ({"settings": TINY | {"sigma": 0.2}}, "sigma was 0.12, now 0.2"),
        (PAPER, "recipe was beholder, now paper"),
    ]:
        with pytest.raises(InputError, match=cause):
            build_trainer(dataset, tmp_path, **BEHOLDER | change)
    for field in ("action", "gaze", "path"):
        changed = replace(first, **{field: getattr(second, field)})
        with pytest.raises(InputError, match="data was"):
            build_trainer(replace(dataset, examples=(changed, second, *rest)), tmp_path, **BEHOLDER)
    assert checkpoint.read_bytes() == saved


def test_resume_after_data_moves(dataset, tmp_path):
    train_to_next_checkpoint(dataset, tmp_path, **BEHOLDER)
    moved = load_dataset(write_scenes(tmp_path / "elsewhere", train=5, val=1))
    assert build_trainer(moved, tmp_path, **BEHOLDER).start.header.step == 1


def test_resume_run_initialized_from_own_directory(dataset, tmp_path):
    trainer = build_trainer(dataset, tmp_path, **BEHOLDER)
    finished = trainer.train()
    trainer.run.end("Finished.")
    options = BEHOLDER | {"settings": {}}
    train_to_next_checkpoint(
        dataset, tmp_path, ancestor=WarmStart.read(str(trainer.run.checkpoint)), **options
    )
    resumed = build_trainer(
        dataset, tmp_path, ancestor=WarmStart.read(str(trainer.run.checkpoint)), **options
    )
    assert resumed.start.header.step == 1
    kept = read_checkpoint(RunDirectory(tmp_path / "model.run-1").checkpoint)
    assert have_equal_weights(kept.weights, finished.weights)


def test_run_directory_lock_excludes_second_fit(tmp_path):
    run = RunDirectory(tmp_path / "model.run")
    with run.acquire_lock(), pytest.raises(InputError, match="Another fit"), run.acquire_lock():
        pass


IN_TWO_PROCESSES = """
import json, os, sys, torch
from pathlib import Path
from torch.distributed.launcher.api import LaunchConfig, elastic_launch
from mcn.training import fit as fitting
from mcn.model.dataset.loading import load_dataset
from mcn.training.engine.initialization import FitOptions

class RecordingTrainer(fitting.Trainer):
    def train(self):
        checkpoint = super().train()
        torch.save(dict(self.network.named_parameters()), f"{sys.argv[2]}/{os.environ['RANK']}.pt")
        return checkpoint

fitting.Trainer = RecordingTrainer
options = FitOptions(from_scratch=True, device="cpu", **json.loads(sys.argv[3]))
dataset, out = load_dataset(Path(sys.argv[1])), Path(sys.argv[2]) / "model.onnx"
# This is torchrun's launcher. Forked workers share the imports, which take longer than the training.
config = LaunchConfig(
    1, 1, 2, run_id="test", rdzv_backend="c10d", rdzv_endpoint="127.0.0.1:0", local_addr="127.0.0.1",
    max_restarts=0, start_method="fork",
)
elastic_launch(config, lambda: fitting.fit(dataset, out, options, export=False))()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="torchrun's rendezvous is only dependable on Linux")
def test_resume_in_two_processes_keeps_weights_synchronized(manifest, dataset, tmp_path):
    options = PAPER | {"settings": PAPER["settings"] | {"batch_size": 4}}
    train_to_next_checkpoint(dataset, tmp_path, **options)
    before = read_checkpoint(RunDirectory(tmp_path / "model.run").checkpoint).weights
    (tmp_path / "script.py").write_text(IN_TWO_PROCESSES)
    command = [sys.executable, tmp_path / "script.py", manifest, tmp_path, json.dumps(options)]
    subprocess.run(command, check=True, timeout=300)

    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert have_equal_weights(first, second)
    changed = {key.split(".")[0] for key in first if not torch.equal(first[key], before[key])}
    assert changed == {"encoder", "saliency", "recognition", "action_gaze", "fusion"}
    assert read_checkpoint(RunDirectory(tmp_path / "model.run").checkpoint).header.trained
    assert not (tmp_path / "model.run-1").exists()

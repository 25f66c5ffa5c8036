"""Trains a network as `fit` does, without the export, and scores it on the generated scenes."""

import pytest
import torch
from torch.utils.data import default_collate

from mcn.model.runtime.base import NetworkInput
from mcn.training.data.clips import read_clip
from mcn.training.engine.checkpoint import RunDirectory
from mcn.training.engine.devices import open_accelerator
from mcn.training.engine.initialization import FitOptions, initialize_run
from mcn.training.engine.loop import Trainer
from mcn.training.recipes.recipe import TrainingJob

TINY = {"shrink": 16, "width": 48, "height": 32, "crop": 32, "batch_size": 2}
PAPER = {"recipe": "paper", "settings": TINY | {"decoder_layers": 2, "kernel": (1, 1, 1)}, "max_steps": 2}
KERNEL = {
    "recipe": "kernel",
    "settings": {"tiny_encoder": True, "batch_size": 2, "unfreeze": 1},
    "max_steps": 2,
}
STARTER = {"settings": KERNEL["settings"] | {"rows": 4, "columns": 4, "time_steps": 2}, "max_steps": 2}
BEHOLDER = {"recipe": "beholder", "settings": TINY, "max_steps": 3}


@pytest.fixture(autouse=True)
def use_one_thread():
    """Sums then come out the same from run to run, and small networks are no slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def build_trainer(dataset, directory, ancestor=None, **options):
    options, run = (
        FitOptions(**{"from_scratch": ancestor is None} | options),
        RunDirectory(directory / "model.run"),
    )
    start = initialize_run(dataset, ancestor, run, "model", options)
    job = TrainingJob(dataset, options.seed, torch.device("cpu"), options.max_steps)
    return Trainer(start, job, run, open_accelerator("cpu"), options.checkpoint_every_s)


@torch.no_grad()
def compute_scores(trainer, dataset):
    """The share of actions that are right, and of frames whose map peaks in the right disc's quarter."""
    geometry, labels = trainer.recipe.geometry, dataset.labels
    clips = [read_clip(span, geometry, labels, span.start_s) for span in dataset.split("val")]
    inputs = default_collate([NetworkInput.from_frames(clip.frames, len(labels)) for clip in clips])
    prediction = trainer.network.eval()(*inputs)
    truth = default_collate(clips)
    wrong_action = torch.eye(len(labels))[(truth.action + 1) % len(labels)]
    misled = trainer.network(*inputs._replace(action=wrong_action))
    return {
        "action": (prediction.likelihoods.argmax(1) == truth.action).float().mean().item(),
        "gaze_map": _compute_quadrant_accuracy(prediction.gaze_map, truth.gaze),
        "saliency_map": _compute_quadrant_accuracy(prediction.saliency_map, truth.gaze),
        "action_map": _compute_quadrant_accuracy(prediction.action_map, truth.gaze),
        "action_map_given_wrong_action": _compute_quadrant_accuracy(misled.action_map, truth.gaze),
    }


def _compute_quadrant_accuracy(maps, gaze):
    rows, columns = maps.shape[2:]
    y, x = torch.unravel_index(maps.flatten(2).argmax(2), (rows, columns))
    peak = torch.stack([(x + 0.5) / columns, (y + 0.5) / rows], 2)
    return ((peak > 0.5) == (gaze > 0.5)).all(2).float().mean().item()

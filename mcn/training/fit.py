"""Trains, exports and calibrates a model, and promotes it to the output path if it is no worse."""

import logging
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
from accelerate.utils import broadcast_object_list

from mcn.model.dataset.examples import Dataset
from mcn.model.errors import InputError
from mcn.model.labels import NONE_LABEL
from mcn.model.runtime import open_runtime
from mcn.model.runtime.activation_ranges import read_ranges
from mcn.model.runtime.base import NetworkInput
from mcn.training.data.clips import RandomClips
from mcn.training.engine.checkpoint import Checkpoint, CheckpointHeader, RunDirectory, write_checkpoint
from mcn.training.engine.devices import open_accelerator
from mcn.training.engine.initialization import FitOptions, WarmStart, initialize_run
from mcn.training.engine.loop import Trainer
from mcn.training.evaluation.calibration import calibrate_model
from mcn.training.export.onnx_export import export_checkpoint
from mcn.training.export.promotion import promote_model
from mcn.training.recipes.recipe import TrainingJob

RANGE_WINDOW_COUNT, TRIAL_RANGE_WINDOW_COUNT = 8, 2

log = logging.getLogger(__name__)


def fit(dataset: Dataset, out: Path, options: FitOptions, *, export: bool = True) -> Path | None:
    """Train a model for `out`, or resume its run.

    Returns:
        The path of the model file, or without `export` of the checkpoint. None except in the main process.
    """
    if options.init and options.from_scratch:
        raise InputError(
            "--init starts from trained weights and --from-scratch from random ones. Choose one."
        )
    if not dataset.split("train"):
        raise InputError("The data has no examples to train on: all of them are in the val or test split.")
    run = RunDirectory(out.with_suffix(".run"))
    warm_start = WarmStart.read(options.init) if options.init else None
    dataset = _add_missing_labels(dataset, warm_start)
    accelerator = open_accelerator(options.device)
    with ExitStack() as stack:
        checkpoint = None
        if is_main_process := accelerator.is_main_process:
            stack.enter_context(run.acquire_lock())
            checkpoint = initialize_run(dataset, warm_start, run, out.stem, options)
        del warm_start  # Its weights can take gigabytes.
        [checkpoint] = broadcast_object_list([checkpoint])
        job = TrainingJob(dataset, options.seed, accelerator.device, options.max_steps)
        log.info("Training on %s. Checkpoint and curves: %s", job.device, run.path)
        if not checkpoint.header.trained:
            checkpoint = Trainer(checkpoint, job, run, accelerator, options.checkpoint_every_s).train()
        accelerator.end_training()
        if not is_main_process:
            return None
        return _finish_run(checkpoint, dataset, run, out, options.force) if export else run.checkpoint


def sample_range_windows(dataset: Dataset, header: CheckpointHeader) -> list[NetworkInput]:
    """Draw the training windows on which export measures the activation ranges for int8."""
    spec = header.spec
    clips = RandomClips(dataset.split("train"), spec.geometry, spec.labels)
    seed = header.origin["seed"]
    count = TRIAL_RANGE_WINDOW_COUNT if spec.provenance.trial else RANGE_WINDOW_COUNT
    return [NetworkInput.from_frames(clips(seed, index).frames, len(spec.labels)) for index in range(count)]


def _add_missing_labels(dataset: Dataset, warm_start: WarmStart | None) -> Dataset:
    """Give data that has only gaze the labels of --init, or one placeholder, because a network needs some."""
    if dataset.labels:
        return dataset
    if warm_start:
        return replace(dataset, labels=warm_start.spec.labels, none_label=warm_start.spec.none_label)
    return replace(dataset, labels=(NONE_LABEL,), none_label=NONE_LABEL)


def _finish_run(checkpoint: Checkpoint, dataset: Dataset, run: RunDirectory, out: Path, force: bool) -> Path:
    log.info("Exporting and calibrating.")
    candidate = export_checkpoint(checkpoint, sample_range_windows(dataset, checkpoint.header))
    spec = calibrate_model(open_runtime(candidate), dataset)
    header = checkpoint.header.model_copy(update={"spec": spec})
    ranges = {name: torch.from_numpy(bounds) for name, bounds in read_ranges(candidate.model).items()}
    write_checkpoint(run.checkpoint, replace(checkpoint, header=header, ranges=ranges))
    path = promote_model(candidate._replace(spec=spec), out, dataset, force)
    run.end(f"Finished. The model was written to {path}.")
    return path

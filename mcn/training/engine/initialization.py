"""Resumes an unfinished run, or starts one from random weights, published ones or those of --init."""

import dataclasses
import hashlib
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mcn.model.dataset.examples import Dataset, VideoExample, compute_fingerprints
from mcn.model.dataset.provenance import build_provenance
from mcn.model.errors import InputError
from mcn.model.modelfile import read_spec, read_weights
from mcn.model.pretrained import resolve_model_path
from mcn.model.spec import FORMAT_1_STARTER_RECIPE, Calibration, ModelSpec
from mcn.model.storage.files import compute_digest
from mcn.training.engine.checkpoint import (
    Checkpoint,
    CheckpointHeader,
    RunDirectory,
    read_checkpoint,
    write_checkpoint,
)
from mcn.training.recipes.recipe import Recipe
from mcn.training.recipes.registry import build_settings, get_recipe_class

TRAINING_ONLY_KEYS = ("num_batches_tracked", "probes.", ".adapter.")  # a model file leaves these out

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class WarmStart:
    path: Path
    spec: ModelSpec
    settings: dict[str, Any]
    weights: dict[str, Tensor]

    @classmethod
    def read(cls, init: str) -> "WarmStart":
        path = resolve_model_path(init)
        if path.suffix == ".onnx":
            spec = read_spec(path).migrate()
            if spec.base:
                raise InputError(
                    f"--init {path} is from `mcn adapt`, whose action head cannot be trained further. Use "
                    f"--init with the model that it was adapted from ('{spec.base.name}')."
                )
            weights = {name: torch.from_numpy(array) for name, array in read_weights(path).items()}
            return cls(path, spec, {"encoder": spec.encoder, **spec.architecture}, weights)
        checkpoint = read_checkpoint(path)
        header = checkpoint.header
        return cls(path, header.spec, header.settings, _merge_adapters(checkpoint.weights))

    def transfer_weights(self, recipe: Recipe[Any, Any], network: nn.Module) -> None:
        """Loads the weights. Those that belong to a class go to the class with the same name, if any."""
        old_settings = build_settings(self.spec.recipe, self.settings)
        old_axes = get_recipe_class(self.spec.recipe)(self.spec.labels, old_settings).get_class_axes()
        new_axes = recipe.get_class_axes()
        for name, tensor in network.state_dict().items():
            old = self.weights.get(name)
            is_optional = self.spec.recipe == recipe.extends or any(key in name for key in TRAINING_ONLY_KEYS)
            if old is None and is_optional:
                continue
            shape = list(tensor.shape)
            if name in old_axes:
                shape[old_axes[name].axis] = len(old_axes[name].classes)
            if old is None or list(old.shape) != shape:
                found = "is missing" if old is None else f"has the shape {list(old.shape)}, not {shape}"
                raise InputError(
                    f"--init {self.path} does not fit this network: {name} {found}. "
                    "Use the recipe, the encoder and the sizes that it was trained with."
                )
            if name not in old_axes:
                tensor.copy_(old)
                continue
            axis, old_classes = old_axes[name]
            for index, each in enumerate(new_axes[name].classes):
                if each in old_classes:
                    tensor.select(axis, index).copy_(old.select(axis, old_classes.index(each)))
        known_count = len(set(recipe.labels).intersection(self.spec.labels))
        log.info(
            "Starting from %s, which knows %d of the %d labels.", self.path, known_count, len(recipe.labels)
        )


def _merge_adapters(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    merged = {name: tensor for name, tensor in weights.items() if ".adapter." not in name}
    for layer in (name.removesuffix(".adapter.up") for name in weights if name.endswith(".adapter.up")):
        update = weights[f"{layer}.adapter.up"] @ weights[f"{layer}.adapter.down"]
        merged[f"{layer}.weight"] = weights[f"{layer}.weight"] + update
    return merged


@dataclass(frozen=True)
class FitOptions:
    recipe: str | None = None  # by default the one that `init` was trained with, or else the starter
    settings: dict[str, Any] = field(default_factory=dict)
    init: str | None = None
    from_scratch: bool = False
    max_steps: int | None = None
    seed: int = 0
    device: str = "auto"
    force: bool = False
    checkpoint_every_s: float = 300


def initialize_run(
    dataset: Dataset, warm_start: WarmStart | None, run: RunDirectory, name: str, options: FitOptions
) -> Checkpoint:
    """Return the checkpoint of the matching unfinished run in `run`, or write a new run's first one.

    Raises:
        InputError: `run` holds an unfinished run with other data or options.
    """
    unfinished = run.read_unfinished_checkpoint()
    init_digest = _compute_init_digest(warm_start, run)
    if unfinished and options.recipe in (None, "starter") and _is_format_1_starter_run(unfinished.header):
        # In the command that began this run, "starter" named another recipe and another model.
        options = dataclasses.replace(options, recipe=FORMAT_1_STARTER_RECIPE)
        if options.init == "starter":
            warm_start, init_digest = None, unfinished.header.origin["init"] or init_digest

    recipe_name = _resolve_recipe_name(warm_start, options)
    inherited_settings = dict(warm_start.settings) if warm_start else {}
    if is_extension := warm_start is not None and warm_start.spec.recipe != recipe_name:
        del inherited_settings["encoder"]
    settings = build_settings(recipe_name, inherited_settings | options.settings).for_dataset(dataset)
    setting_values = settings.model_dump(mode="json")
    origin = {
        "recipe": recipe_name,
        "data": _compute_data_digest(dataset),
        "init": init_digest,
        "from_scratch": options.from_scratch,
        "max_steps": options.max_steps,
        "seed": options.seed,
    }
    if unfinished:
        header = unfinished.header
        if not (differences := _list_differences(header, origin, setting_values)):
            position = f"stage {max(header.stage, 0) + 1}, after {header.step} of its steps"
            log.info("Resuming at %s.", "the export" if header.trained else position)
            run.resume()
            return unfinished
        if _has_progress(header):
            raise InputError(
                f"{run.path} holds an unfinished run that differs from this one: {'; '.join(differences)}. "
                "Repeat its command to resume it. To start again, use another --out or delete the directory."
            )

    recipe = get_recipe_class(recipe_name)(dataset.labels, settings)
    torch.manual_seed(options.seed)
    network = recipe.build()
    if is_extension or not (warm_start or options.from_scratch):
        recipe.load_pretrained(network)
    if warm_start:
        warm_start.transfer_weights(recipe, network)
    inherited = warm_start.spec.provenance if warm_start else None
    provenance = build_provenance(dataset, inherited, options.max_steps is not None)
    for task in provenance.kept:
        log.info("The data has no %s labels, so the encoder is frozen, to keep that task from --init.", task)
    keeps_actions = "action" in provenance.kept
    spec = ModelSpec(
        name=name,
        recipe=recipe_name,
        encoder=settings.encoder,
        labels=dataset.labels,
        none_label=dataset.none_label,
        verbs=recipe.verbs,
        nouns=recipe.nouns,
        geometry=recipe.geometry,
        architecture={key: setting_values[key] for key in recipe.architecture_settings},
        takes_action=recipe.takes_action,
        provenance=provenance,
        calibration=warm_start.spec.calibration if warm_start and keeps_actions else Calibration(),
    )
    header = CheckpointHeader(spec=spec, settings=setting_values, origin=origin)
    checkpoint = Checkpoint(header, network.state_dict())
    run.begin()
    write_checkpoint(run.checkpoint, checkpoint)
    return checkpoint


def _resolve_recipe_name(warm_start: WarmStart | None, options: FitOptions) -> str:
    if warm_start is None:
        return options.recipe or "starter"
    inherited = warm_start.spec.migrate().recipe
    is_format_1_name = options.recipe == "starter" and inherited == FORMAT_1_STARTER_RECIPE
    if options.recipe in (None, inherited) or is_format_1_name:
        return inherited
    if options.recipe and get_recipe_class(options.recipe).extends == inherited:
        return options.recipe
    raise InputError(f"--init {options.init} is a {inherited} model, not a {options.recipe} one.")


def _has_progress(header: CheckpointHeader) -> bool:
    return header.stage >= 0 or header.trained


def _is_format_1_starter_run(header: CheckpointHeader) -> bool:
    is_format_1 = header.origin.get("format_version") == 1
    return is_format_1 and header.spec.recipe == FORMAT_1_STARTER_RECIPE and _has_progress(header)


def _list_differences(
    header: CheckpointHeader, origin: dict[str, Any], settings: dict[str, Any]
) -> list[str]:
    stored, current = header.origin, origin
    if header.origin["recipe"] == origin["recipe"]:
        # Validation fills in the defaults of settings that were added since the checkpoint was written.
        stored = stored | build_settings(origin["recipe"], header.settings).model_dump(mode="json")
        current = current | settings
    return [
        f"{key} was {stored.get(key)}, now {value}"
        for key, value in current.items()
        if stored.get(key) != value
    ]


def _compute_init_digest(warm_start: WarmStart | None, run: RunDirectory) -> str | None:
    if warm_start is None:
        return None
    # If --init is the previous run in this directory, that path holds this run's checkpoint on resuming.
    is_previous_run = warm_start.path.resolve() == run.checkpoint.resolve()
    return "the previous run" if is_previous_run else compute_digest(warm_start.path)


def _compute_data_digest(dataset: Dataset) -> str:
    """Hash the files' content, the labels, the gaze, the order and the splits, but not the paths."""
    digest = hashlib.sha256(repr((dataset.labels, dataset.none_label)).encode())
    fingerprints = compute_fingerprints(dataset.examples)
    for example in dataset.examples:
        # Checkpoints store the digest, so a new field of an example would keep them from resuming.
        values = vars(example) | {"path": fingerprints[example.path]}
        if isinstance(example, VideoExample) and example.gaze is not None:
            points, valid = example.gaze.sample_at(np.arange(example.start_s, example.end_s, 1 / 24))
            values["gaze"] = points.tobytes() + valid.tobytes()
        digest.update(repr(values).encode())
    return digest.hexdigest()[:12]

"""A run's directory and its checkpoint: one safetensors file with the network, optimizer and a header."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from pydantic import BaseModel, Field
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from mcn.model.errors import InputError, ModelError
from mcn.model.spec import ModelSpec
from mcn.model.storage.files import compute_digest, get_cache_directory, rename_with_number, write_file
from mcn.training.recipes.recipe import Recipe
from mcn.training.recipes.registry import build_settings, get_recipe_class

FORMAT_VERSION = 2
HEADER_KEY = "mcn-checkpoint"

log = logging.getLogger(__name__)


class CheckpointHeader(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    spec: ModelSpec
    settings: dict[str, Any]
    origin: dict[str, Any] = Field(description="The data, seed and initial weights that identify the run.")
    stage: int = Field(default=-1, description="The index of the current stage; -1 before the first step.")
    step: int = Field(default=0, description="The number of steps completed in that stage.")
    trained: bool = Field(default=False, description="Whether every stage has ended.")


@dataclass(frozen=True)
class Checkpoint:
    header: CheckpointHeader
    weights: dict[str, Tensor]
    optimizer: dict[str, Tensor] = field(default_factory=dict)  # by "<parameter index>/<name>"
    ranges: dict[str, Tensor] = field(default_factory=dict)  # for int8, recorded when the run is exported

    def build_recipe(self) -> Recipe[Any, Any]:
        spec = self.header.spec
        return get_recipe_class(spec.recipe)(spec.labels, build_settings(spec.recipe, self.header.settings))

    def build_network(self) -> nn.Module:
        network: nn.Module = self.build_recipe().build()
        network.load_state_dict(self.weights)
        return network

    def restore_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        state: dict[int, dict[str, Tensor]] = {}
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        for key, tensor in self.optimizer.items():
            index, name = key.split("/")
            if tensor.shape == parameters[int(index)].shape:
                # A fused optimizer assumes that a parameter and its state have the same memory layout.
                tensor = torch.empty_like(parameters[int(index)]).copy_(tensor)
            state.setdefault(int(index), {})[name] = tensor
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})


def get_optimizer_tensors(optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    states = optimizer.state_dict()["state"]
    return {f"{index}/{name}": tensor for index, state in states.items() for name, tensor in state.items()}


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    parts = {"network": checkpoint.weights, "optimizer": checkpoint.optimizer, "ranges": checkpoint.ranges}
    tensors = {
        f"{part}/{name}": tensor.detach().to("cpu", copy=True).contiguous()
        for part, named in parts.items()
        for name, tensor in named.items()
    }
    write_file(path, save(tensors, {HEADER_KEY: checkpoint.header.model_dump_json()}))


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a checkpoint, and migrate it to the current format. Raises ModelError if it is unreadable."""
    parts: dict[str, dict[str, Tensor]] = {"network": {}, "optimizer": {}, "ranges": {}}
    try:
        with safe_open(path, "pt") as file:
            fields = json.loads(file.metadata()[HEADER_KEY])
            if fields["format_version"] > FORMAT_VERSION:
                raise ModelError(
                    f"{path} is a checkpoint of format {fields['format_version']}, and this version of mcn "
                    f"reads up to format {FORMAT_VERSION}. Upgrade mcn."
                )
            for key in file.keys():  # noqa: SIM118 (not a dictionary)
                part, name = key.split("/", 1)
                parts[part][name] = file.get_tensor(key).clone()  # unmaps the file, so it can be replaced
        return Checkpoint(_migrate_header(CheckpointHeader.model_validate(fields)), *parts.values())
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ModelError(
            f"{path} cannot be read as a checkpoint ({error}). "
            "`mcn-train fit --out NAME.onnx` writes one at NAME.run/checkpoint.safetensors."
        ) from error


def _migrate_header(header: CheckpointHeader) -> CheckpointHeader:
    if header.format_version == FORMAT_VERSION:
        return header
    spec = header.spec.migrate()
    origin = header.origin | {"recipe": spec.recipe, "format_version": header.format_version}
    return header.model_copy(update={"format_version": FORMAT_VERSION, "spec": spec, "origin": origin})


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoint = path / "checkpoint.safetensors"
        self.curves = path / "curves"
        self.outcome = path / "outcome.txt"
        self.format_1_windows = path / "windows.npy"  # training frames, stored in place of activation ranges

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        lock = FileLock(get_cache_directory() / "locks" / compute_digest(bytes(self.path.resolve())))
        try:
            held_lock = lock.acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another fit is using {self.path}. Wait, or choose another --out.") from None
        with held_lock:
            yield

    def read_unfinished_checkpoint(self) -> Checkpoint | None:
        is_unfinished = self.checkpoint.exists() and not self.outcome.exists()
        return read_checkpoint(self.checkpoint) if is_unfinished else None

    def begin(self) -> None:
        """Create the directory, after renaming any earlier run."""
        if self.path.exists():
            log.info("The earlier run is now in %s.", rename_with_number(self.path, self.path.name))
        self.path.mkdir(parents=True)

    def resume(self) -> None:
        """Delete interrupted writes, and stored frames, which the resumed run reads from its data."""
        for path in (*self.path.glob(".partial-*"), self.format_1_windows):
            path.unlink(missing_ok=True)

    def end(self, outcome: str) -> None:
        """Record the outcome. A run that has one is never resumed."""
        self.outcome.write_text(outcome + "\n", encoding="utf-8")

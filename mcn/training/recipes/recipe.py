"""What a recipe is: a network, the stages that train it, and their learning rate schedules."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import torch
from pydantic import BaseModel, Field
from torch import Tensor, nn

from mcn.model.dataset.examples import Dataset
from mcn.model.spec import Geometry, Task
from mcn.model.system import get_cpu_count
from mcn.training.data.sampling import SampleSource

MAX_WORKERS = 16

LossFunction = Callable[[Any], Mapping[str, Tensor]]  # a batch -> named losses; their sum is minimized


def constant(progress: float) -> float:
    return 1.0


def warm_cosine(progress: float) -> float:
    """Rises over the first 5% of the stage, and falls to zero at its end."""
    return min(1.0, progress / 0.05) * (1 + math.cos(math.pi * progress)) / 2


def tenfold_drops(progress: float) -> float:
    return 1.0 if progress < 0.6 else 0.1 if progress < 0.85 else 0.01


class Settings(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """A recipe adds its own fields. Each can be changed with `--set key=value`."""

    encoder: str
    mixed_precision: bool = Field(True, description="Compute in bfloat16 where the device and stage allow.")
    cache_gb: float = Field(40, gt=0, description="The most disk space for cached features and frames.")

    def for_dataset(self, dataset: Dataset) -> Self:
        """Returns a copy in which the settings that depend on the data are filled in."""
        return self


@dataclass(frozen=True)
class TrainingJob:
    """What a recipe's stages are given."""

    dataset: Dataset
    seed: int
    device: torch.device  # the network is already there
    max_steps: int | None = None  # the loop caps each stage; a recipe may prepare less for a trial
    # Inherited, and not in the data. Their heads read the encoder as it is, so a recipe must not change it.
    kept: tuple[Task, ...] = ()

    def count_workers(self, requested: int | None) -> int:
        """Returns the number of data loading processes: by default none on a CPU, else one for each core."""
        if requested is not None:
            return requested
        return 0 if self.device.type == "cpu" else min(MAX_WORKERS, get_cpu_count())


@dataclass(frozen=True)
class Stage:
    name: str
    steps: int
    batch_size: int  # over all processes
    samples: SampleSource
    trains: Sequence[nn.Module]  # the rest of the network is frozen and in eval mode
    optimizer: torch.optim.Optimizer
    loss: LossFunction
    schedule: Callable[[float], float] = constant  # progress, from 0 to 1 -> factor on the learning rates
    held_out: SampleSource | None = None  # validation samples, whose losses are logged at each checkpoint
    max_grad_norm: float | None = None
    workers: int = 0  # processes that make samples; with any, `samples` must be picklable
    bfloat16_on_cpu: bool = False


class ClassAxis(NamedTuple):
    """The axis of a weight that has one entry for each class."""

    axis: int
    classes: Sequence[Hashable]


SettingsT = TypeVar("SettingsT", bound=Settings)
NetworkT = TypeVar("NetworkT", bound=nn.Module)


class Recipe(ABC, Generic[SettingsT, NetworkT]):
    name: ClassVar[str]
    settings_type: ClassVar[type[Settings]]
    extends: ClassVar[str | None] = None  # a recipe whose network is part of this one's, for --init
    takes_action: ClassVar[bool] = True
    architecture_settings: ClassVar[tuple[str, ...]] = ()  # stored in the model file, for --init
    label_axes: ClassVar[Mapping[str, int]] = {
        "recognition.classify.weight": 0,
        "recognition.classify.bias": 0,
        "action_gaze.generator.latent.weight": 1,
    }
    verbs: tuple[str, ...] = ()
    nouns: tuple[str, ...] = ()

    def __init__(self, labels: Sequence[str], settings: SettingsT) -> None:
        self.labels = tuple(labels)
        self.settings = settings

    def get_class_axes(self) -> dict[str, ClassAxis]:
        """Returns the weights that depend on the labels, by `state_dict` key, for --init."""
        return {name: ClassAxis(axis, self.labels) for name, axis in self.label_axes.items()}

    @property
    @abstractmethod
    def geometry(self) -> Geometry: ...

    @abstractmethod
    def build(self) -> NetworkT:
        """Builds the network with random weights, from the labels and settings alone. Downloads nothing."""

    @abstractmethod
    def load_pretrained(self, network: NetworkT) -> None:
        """Gives the encoder its published weights. A new run does, unless --init supplies all of them."""

    @abstractmethod
    def stages(self, network: NetworkT, job: TrainingJob) -> Iterator[Stage]:
        """Yields each stage when the one before it has ended, so that it can prepare from the network.

        A resumed run walks through the finished stages again, and restores the checkpoint's weights after
        each preparation. So a preparation may write to the network, but must not depend on weights that
        its own stage changes. It runs in eval mode, with PyTorch's generator seeded.
        """

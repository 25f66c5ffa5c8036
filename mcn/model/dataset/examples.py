"""The examples that every data source is read into."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from mcn.model.data_options import Split
from mcn.model.errors import InputError
from mcn.model.gaze import GazeTrack
from mcn.model.grouping import group_by
from mcn.model.spec import Task
from mcn.model.storage.files import compute_fingerprint
from mcn.model.video import Video


class Box(NamedTuple):
    """An object in an image, from 0 to 1 from the top left."""

    label: str
    acted_on: bool
    x0: float
    y0: float
    x1: float
    y1: float


@dataclass(frozen=True)
class ImageExample:
    path: Path
    action: str | None
    wearer: str | None
    split: Split
    gaze: tuple[float, float] | None = None
    fixation: bool = True
    boxes: tuple[Box, ...] = ()


@dataclass(frozen=True)
class VideoExample:
    """A time range of one video file. Its times, and its gaze's, are on that file's clock."""

    path: Path
    action: str | None
    wearer: str | None
    split: Split
    start_s: float
    end_s: float
    gaze: GazeTrack | None = None


Example = ImageExample | VideoExample


def filter_labeled(task: Task, examples: Iterable[Example]) -> list[Example]:
    return [example for example in examples if getattr(example, task) is not None]


def get_labeled_tasks(examples: Sequence[Example]) -> set[Task]:
    return {task for task in get_args(Task) if filter_labeled(task, examples)}


def sample_gaze(
    example: Example, times_s: NDArray[np.float64], fixations_only: bool = False
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Returns the measured gaze at `times_s`, and a mask of the valid points."""
    if example.gaze is None:
        return np.zeros((len(times_s), 2), np.float32), np.zeros(len(times_s), np.bool_)
    if isinstance(example, VideoExample):
        return example.gaze.sample_at(times_s, fixations_only)
    is_valid = example.fixation or not fixations_only
    return np.full((len(times_s), 2), example.gaze, np.float32), np.full(len(times_s), is_valid)


def get_time_range(example: Example) -> tuple[float, ...]:
    """Returns the start and end, or no times for an image."""
    return (example.start_s, example.end_s) if isinstance(example, VideoExample) else ()


def get_gaze_track(example: Example) -> GazeTrack | None:
    """Returns the measured gaze. An image's point becomes a track of one sample."""
    if isinstance(example, VideoExample):
        return example.gaze
    return GazeTrack.from_samples([0.0], [example.gaze]) if example.gaze else None


def compute_fingerprints(examples: Iterable[Example]) -> dict[Path, str]:
    return {path: compute_fingerprint(path) for path in {example.path for example in examples}}


@contextmanager
def open_example(example: Example) -> Iterator[Video]:
    """Opens the example's file, and adds its path to the message of any `InputError` in the block."""
    try:
        with Video(example.path) as video:
            yield video
    except InputError as error:
        raise InputError(f"{example.path}: {error}", error.code) from None


def group_by_video(examples: Iterable[Example]) -> dict[Path, list[VideoExample]]:
    """Returns each video's examples, sorted by start."""
    files = group_by((each for each in examples if isinstance(each, VideoExample)), lambda each: each.path)
    return {path: sorted(spans, key=lambda span: span.start_s) for path, spans in files.items()}


@dataclass(frozen=True)
class Dataset:
    examples: tuple[Example, ...]
    labels: tuple[str, ...]
    none_label: str | None = None

    def split(self, name: Split) -> list[Example]:
        return [example for example in self.examples if example.split == name]

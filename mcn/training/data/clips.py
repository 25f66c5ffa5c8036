"""Reads an example's windows as the predictor cuts them, with their labels and the papers' augmentation."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from torch import Tensor, as_tensor

from mcn.model.dataset.examples import Example, ImageExample, VideoExample, open_example, sample_gaze
from mcn.model.errors import InputError
from mcn.model.inference.windowing import Window, plan_window_length_s, read_windows
from mcn.model.spec import WINDOW_FRAMES, Geometry
from mcn.training.data.cache.frames import CachedFrames
from mcn.training.data.sampling import draw_sample
from mcn.training.data.virtual_camera import CameraPath


class Clip(NamedTuple):
    """One labeled window."""

    frames: NDArray[np.uint8]  # (positions, height, width, 3), RGB
    gaze: NDArray[np.float32]  # (24, 2), from 0 to 1; zeros where there is no label
    gaze_mask: NDArray[np.float32]  # (24,), 1 where `gaze` is a label
    action: int  # index into the labels, or -1 for none


def get_window_starts(example: VideoExample) -> list[float]:
    """Returns the start times of the windows that tile `example`."""
    starts_s, end_s = [example.start_s], example.end_s
    while (next_s := starts_s[-1] + plan_window_length_s(end_s - starts_s[-1])) < end_s - 1e-3:
        starts_s.append(next_s)
    return starts_s


def read_window(
    example: VideoExample, geometry: Geometry, start_s: float, cache_path: Path | None = None
) -> Window:
    """Reads from `cache_path` if that exists: the frames may not have fitted, or have been evicted."""
    if cache_path:
        with suppress(FileNotFoundError, StopIteration):
            return next(read_windows(CachedFrames(cache_path), geometry, start_s, example.end_s))
    with open_example(example) as video:
        window = next(read_windows(video, geometry, start_s, example.end_s), None)
    if window is None:
        raise InputError(f"{example.path} has no frame at {start_s:.2f} s. Check that it was copied whole.")
    return window


def find_action_index(example: Example, actions: Sequence[str]) -> int:
    """Returns -1 if the example's action is not among `actions`."""
    return actions.index(example.action) if example.action in actions else -1


def read_clip(
    example: VideoExample,
    geometry: Geometry,
    labels: Sequence[str],
    start_s: float,
    cache_path: Path | None = None,
) -> Clip:
    window = read_window(example, geometry, start_s, cache_path)
    gaze, is_valid = sample_gaze(example, window.slot_times_s)
    return Clip(window.frames, gaze, is_valid.astype(np.float32), find_action_index(example, labels))


def synthesize_clip(
    example: ImageExample, geometry: Geometry, labels: Sequence[str], rng: np.random.Generator
) -> Clip:
    camera = CameraPath.draw_random(rng)
    gaze = camera.project_gaze(*sample_gaze(example, np.zeros(WINDOW_FRAMES)))
    return Clip(camera.render_frames(example, geometry), *gaze, find_action_index(example, labels))


class Targets(NamedTuple):
    """The labels of one window. A batch has the same fields, stacked."""

    action: Tensor  # -1 for none
    gaze: Tensor  # (24, 2)
    gaze_mask: Tensor  # (24,)
    acted_on: Tensor  # (steps, rows, columns): each cell's fraction in a box of the object acted on
    objects: Tensor  # (object classes, steps, rows, columns): its fraction in a box of each class
    is_image: Tensor


@dataclass(frozen=True)
class TargetBuilder:
    actions: tuple[str, ...]
    grid: tuple[int, int]
    object_classes: tuple[str, ...] = ()

    def build(
        self, example: Example, camera: CameraPath, slot_times_s: NDArray[np.float64], slots: Sequence[int]
    ) -> Targets:
        """Builds the labels as `camera` sees them, with the boxes at the encoded `slots`."""
        acted_on = np.zeros((len(slots), *self.grid), np.float32)
        objects = np.zeros((len(self.object_classes), *acted_on.shape), np.float32)
        boxes = example.boxes if isinstance(example, ImageExample) else ()
        for box, coverage in zip(boxes, camera.compute_coverage(boxes, slots, *self.grid), strict=True):
            if box.acted_on:
                np.maximum(acted_on, coverage, out=acted_on)
            if box.label in self.object_classes:
                channel = objects[self.object_classes.index(box.label)]
                np.maximum(channel, coverage, out=channel)
        gaze = camera.project_gaze(*sample_gaze(example, slot_times_s))
        action, is_image = find_action_index(example, self.actions), isinstance(example, ImageExample)
        return Targets(*map(as_tensor, (action, *gaze, acted_on, objects, is_image)))


def crop_clip(clip: Clip, left: int, top: int, width: int, height: int) -> Clip:
    """Crops the frames and the gaze. Gaze that falls outside the crop is masked."""
    frame_size = np.array(clip.frames.shape[2:0:-1])
    camera = CameraPath.from_rectangle((left, top) / frame_size, (width, height) / frame_size)
    frames = np.ascontiguousarray(clip.frames[:, top : top + height, left : left + width])
    return Clip(frames, *camera.project_gaze(clip.gaze, clip.gaze_mask), clip.action)


def flip_clip(clip: Clip) -> Clip:
    gaze = np.stack([(1 - clip.gaze[:, 0]) * clip.gaze_mask, clip.gaze[:, 1]], 1)
    return clip._replace(frames=np.stack([cv2.flip(frame, 1) for frame in clip.frames]), gaze=gaze)


@dataclass(frozen=True)
class RandomClips:
    """A sample source with the papers' augmentation. Each example is drawn once an epoch."""

    examples: Sequence[Example]
    geometry: Geometry
    labels: tuple[str, ...]
    crop_px: int | None = None
    flip: bool = False
    cache_paths: Mapping[int, Path] = field(default_factory=dict)  # by example index

    def __call__(self, seed: int, sample_index: int) -> Clip:
        index, rng = draw_sample(len(self.examples), seed, sample_index)
        example = self.examples[index]
        if isinstance(example, ImageExample):
            clip = synthesize_clip(example, self.geometry, self.labels, rng)
        else:
            starts_s = get_window_starts(example)
            start_s = rng.uniform(starts_s[0], starts_s[-1])
            clip = read_clip(example, self.geometry, self.labels, start_s, self.cache_paths.get(index))
        if self.crop_px:
            left, top = rng.integers(np.subtract(clip.frames.shape[2:0:-1], self.crop_px), endpoint=True)
            clip = crop_clip(clip, left, top, self.crop_px, self.crop_px)
        return flip_clip(clip) if self.flip and rng.random() < 0.5 else clip

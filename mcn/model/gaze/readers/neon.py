"""Reads the native recordings of Pupil Neon and Invisible: raw arrays, each in numbered parts."""

import ast
import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from mcn.model.gaze.alignment import Scene
from mcn.model.gaze.track import GazeFileError, GazeTrack

SCENE_CAMERAS = ("Neon Scene Camera v1", "PI world v1")
INTERVAL = [("start_timestamp_ns", "<i8"), ("end_timestamp_ns", "<i8")]
EYE_MOVEMENT = [("event_type", "<i4"), *INTERVAL, ("measures", "<f4", 10)]
FIXATION = 1
CAMERA_SIZES_PX = ((1600, 1200), (1088, 1080))  # Neon, Invisible
MAX_UNWRITTEN_FRAMES = 90


def find_stream_parts(directory: Path, stream: str, suffix: str) -> list[Path]:
    """Returns a stream's files, with part 10 after part 9."""
    pattern = re.compile(rf"{re.escape(stream)} ps(\d+){re.escape(suffix)}")
    numbers = {path: int(match[1]) for path in directory.iterdir() if (match := pattern.fullmatch(path.name))}
    return sorted(numbers, key=numbers.__getitem__)


def read_timestamps_ns(stream: Path) -> NDArray[np.int64]:
    path = stream.with_suffix(".time")
    if not path.is_file():
        raise GazeFileError(f"{stream.name} needs its timestamps, {path.name}, beside it.")
    return np.fromfile(path, "<i8")


def read_frame_timestamps_ns(scene: Scene, directory: Path) -> NDArray[np.int64]:
    """Reads the video's timestamps, without those of the last frames if the encoder never wrote them."""
    original = directory / scene.path.name  # A copy of the video may lie elsewhere, without its timestamps.
    frames_ns = read_timestamps_ns(original if original.with_suffix(".time").is_file() else scene.path)
    frame_count = len(scene.frame_times_s)
    return frames_ns[:frame_count] if len(frames_ns) <= frame_count + MAX_UNWRITTEN_FRAMES else frames_ns


def read_neon(path: Path, scene: Scene) -> GazeTrack:
    """Reads every part of the gaze stream that `path` belongs to: they need not match the video's parts."""
    directory = path.parent
    is_numbered = re.fullmatch(r"gaze ps\d+\.raw", path.name)
    parts = map(_read_part, find_stream_parts(directory, "gaze", ".raw") if is_numbered else [path])
    timestamps_ns, xy_px, valid = map(np.concatenate, zip(*parts, strict=True))
    if not len(timestamps_ns):
        raise GazeFileError(f"{path.name} has no gaze samples.")

    valid &= ~_is_during(timestamps_ns, _read_events(directory, "blinks", INTERVAL))
    movements = _read_events(directory, "fixations", EYE_MOVEMENT)
    fixations = movements[movements["event_type"] == FIXATION]
    fixation = _is_during(timestamps_ns, fixations) if len(movements) else True
    times_s = scene.convert_device_times(timestamps_ns, read_frame_timestamps_ns(scene, directory))
    return GazeTrack.from_samples(times_s, scene.normalize_pixels(xy_px, CAMERA_SIZES_PX), valid, fixation)


def _read_part(path: Path) -> tuple[NDArray[np.int64], NDArray[np.float64], NDArray[np.bool_]]:
    timestamps_ns, values = read_timestamps_ns(path), np.fromfile(path, "<f4")
    count = min(len(timestamps_ns), len(values) // 2)  # a recording that is truncated ends unevenly
    if max(len(timestamps_ns), len(values) // 2) > 1.5 * count + 1:
        raise GazeFileError(
            f"{path.name} holds {len(values) // 2} points for {len(timestamps_ns)} timestamps. Copy both "
            "again."
        )
    valid = np.ones(count, bool)
    worn = path.with_name(path.name.replace("gaze", "worn"))
    if worn != path and worn.is_file():
        flags = np.fromfile(worn, np.uint8, count)
        valid[: len(flags)] = flags > 0
    return timestamps_ns[:count], values[: 2 * count].reshape(-1, 2).astype(np.float64), valid


def _read_events(directory: Path, stream: str, layout: DTypeLike) -> NDArray[Any]:
    dtype_path = directory / f"{stream}.dtype"
    try:
        dtype = np.dtype(ast.literal_eval(dtype_path.read_text()) if dtype_path.is_file() else layout)
        events = [np.fromfile(path, dtype) for path in find_stream_parts(directory, stream, ".raw")]
        required = [name for name in np.dtype(layout).names or () if name != "measures"]
        return np.concatenate([np.empty(0, dtype), *events])[required]
    except (ValueError, TypeError, KeyError, IndexError, SyntaxError) as error:
        raise GazeFileError(f"{dtype_path} describes an unknown layout: {error}") from None


def _is_during(timestamps_ns: NDArray[np.int64], events: NDArray[Any]) -> NDArray[np.bool_]:
    started_count = np.searchsorted(np.sort(events["start_timestamp_ns"]), timestamps_ns, "right")
    return started_count > np.searchsorted(np.sort(events["end_timestamp_ns"]), timestamps_ns)

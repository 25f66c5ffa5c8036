"""Reads the CSV exports of Pupil Cloud, Neon Player and Pupil Player."""

import re
from collections.abc import Collection
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mcn.model.gaze.alignment import Scene
from mcn.model.gaze.readers import neon
from mcn.model.gaze.track import GazeFileError, GazeMismatchError, GazeTrack, average_by_frame
from mcn.model.table_reader import DataTable, read_table

CLOUD = {"timestamp_ns", "gaze_x_px", "gaze_y_px"}
CORE_POINT = ("norm_pos_x", "norm_pos_y")
CORE_INDEX = ("world_index", "world_frame_idx", "index")  # the newest name first
CORE_TIME = ("gaze_timestamp", "world_timestamp", "timestamp")
COLUMNS = {*CLOUD, "worn", "blink_id", "fixation_id", *CORE_POINT, *CORE_INDEX, *CORE_TIME, "confidence"}
ROUNDED_TIMESTAMP = re.compile(r"\d[.,]?\d{,10}[eE]\+?\d+")
MIN_CONFIDENCE = 0.6  # Pupil Player's own default; blinks fall below it
MAX_FRAME_GAP_S = 0.5  # Pupil Player inserts gray frames into longer gaps, and its index counts them.


def is_cloud_header(columns: Collection[str]) -> bool:
    return CLOUD.issubset(columns)


def is_core_header(columns: Collection[str]) -> bool:
    return set(CORE_POINT).issubset(columns) and any(name in columns for name in CORE_INDEX)


def read_cloud(table: DataTable, path: Path, scene: Scene) -> GazeTrack:
    xy_px = table.parse_matrix("gaze_x_px", "gaze_y_px")
    worn = table.parse_flags("worn", True)
    blink, fixation = (np.isfinite(table.parse_numbers(column)) for column in ("blink_id", "fixation_id"))
    times_s = scene.convert_device_times(parse_timestamps_ns(table), read_frame_timestamps_ns(scene, path))
    xy = scene.normalize_pixels(xy_px, neon.CAMERA_SIZES_PX)
    return GazeTrack.from_samples(times_s, xy, worn & ~blink, fixation | ~fixation.any())


def read_frame_timestamps_ns(scene: Scene, export: Path) -> NDArray[np.int64]:
    """Returns each frame's time on the device's clock, from the files beside the video or `export`."""
    if scene.path.with_suffix(".time").is_file():
        return neon.read_frame_timestamps_ns(scene, scene.path.parent)
    names = (f"{scene.path.stem}_timestamps.csv", "world_timestamps.csv", "scene_timestamps.csv")
    if not (paths := [export.with_name(name) for name in names if export.with_name(name).is_file()]):
        raise GazeFileError(
            f"{export.name} is on the device's clock, and needs {names[1]} or {names[2]} from the same "
            "export beside it."
        )
    return np.sort(parse_timestamps_ns(read_table(paths[0], {"timestamp_ns"}.issubset, "timestamp [ns]")))


def parse_timestamps_ns(table: DataTable) -> NDArray[np.int64]:
    timestamps_ns = _parse_integers(table, "timestamp_ns")  # float64 is precise to a microsecond
    if rounded := list(filter(ROUNDED_TIMESTAMP.fullmatch, table.get_cells("timestamp_ns")[:10])):
        raise GazeFileError(
            f"{table.name}: the timestamps have been rounded ('{rounded[0]}'), as a spreadsheet does on "
            "saving. Use the file as it was exported."
        )
    return timestamps_ns


def _parse_integers(table: DataTable, column: str) -> NDArray[np.int64]:
    values = table.parse_numbers(column)
    table.raise_first_error()
    if (missing := ~(np.abs(values) < 2.0**63)).any():
        raise GazeFileError(f"{table.locate_row(int(missing.argmax()))}: {column} has no value.")
    return values.astype(np.int64)


def read_core(table: DataTable, path: Path, scene: Scene) -> GazeTrack:
    xy = table.parse_matrix(*CORE_POINT)
    valid = ~(table.parse_numbers("confidence") < MIN_CONFIDENCE) & xy.any(axis=1)
    xy[:, 1] = 1 - xy[:, 1]
    frames = _parse_integers(table, table.find_column(CORE_INDEX))
    if (time_column := table.find_column(CORE_TIME)) and _get_world_timestamps_path(scene.path).is_file():
        frames = _find_nearest_frames(table.parse_numbers(time_column), scene)
        table.raise_first_error()
    else:
        frames -= _find_first_frame(frames, path, scene)
    gaze = average_by_frame(frames, xy, valid)
    return GazeTrack.from_samples(scene.get_frame_times(gaze.frames), gaze.xy)


def _get_world_timestamps_path(video: Path) -> Path:
    return video.with_name(f"{video.stem}_timestamps.npy")


def read_world_timestamps_s(video: Path) -> NDArray[np.float64]:
    path = _get_world_timestamps_path(video)
    try:
        return np.asarray(np.load(path), np.float64)
    except (OSError, ValueError, EOFError) as error:
        raise GazeFileError(f"Cannot read the frame timestamps in {path}: {error}") from None


def _find_nearest_frames(times_s: NDArray[np.float64], scene: Scene) -> NDArray[np.int64]:
    """Returns the frame captured nearest to each device time, or -1 where frames were dropped."""
    times_ns, frames_ns = (
        (np.nan_to_num(s) * 1e9).astype(np.int64) for s in (times_s, read_world_timestamps_s(scene.path))
    )
    times_s, frames_s = scene.convert_device_times(times_ns, frames_ns), scene.frame_times_s
    nearest = np.searchsorted((frames_s[1:] + frames_s[:-1]) / 2, times_s)
    return np.where(
        np.abs(frames_s[nearest] - times_s) <= 0.6 * np.median(np.diff(frames_s, append=np.inf)), nearest, -1
    )


def _find_first_frame(frames: NDArray[np.int64], path: Path, scene: Scene) -> int:
    """Returns the recording's index of the video's first frame: 0, or the start of the exported range."""
    first, last, frame_count = int(frames.min()), int(frames.max()), len(scene.frame_times_s)
    if (np.diff(scene.frame_times_s[: last + 1]) > MAX_FRAME_GAP_S).any():
        raise GazeMismatchError(
            f"{scene.path.name} has dropped frames, so the frame indices in {path.name} do not match it. "
            f"Copy {_get_world_timestamps_path(scene.path).name} from the recording into the video's "
            "directory."
        )
    info = path.with_name("export_info.csv")
    if info.is_file() and (stated := re.search(rb"Frame Index Range:?,(\d+) - (\d+)", info.read_bytes())):
        first, last = int(stated[1]), int(stated[2])
    if frame_count > last or (first == 0 and frame_count == last):
        return 0
    if abs(frame_count - (last - first + 1)) <= 1:
        return first
    raise GazeMismatchError(
        f"{path.name} covers frames {first} to {last}, but {scene.path.name} has {frame_count} frames. Use "
        "the recording's world.mp4, or the one from the same export."
    )

"""Reads SMI BeGaze's text exports. EGTEA's gaze is in the one that numbers samples by video frame."""

import re
from collections.abc import Collection, Iterator
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mcn.model.gaze.alignment import Scene
from mcn.model.gaze.track import (
    ClipRange,
    FrameGaze,
    GazeFileError,
    GazeMismatchError,
    GazeTrack,
    average_by_frame,
)
from mcn.model.table_reader import DataTable, decode_text, to_key

GLASSES_PX = (1280, 960)
GLASSES_FPS = 24
CLIP_FRAMES = re.compile(r"-F(\d+)-F(\d+)$")  # an EGTEA clip's first and last frame in its session
VALID_CATEGORIES = ("fixation", "visual_intake", "saccade")  # Visual intake counts as a fixation.
NUMBER = re.compile(r" *[+-]?\d+([.,]\d*)? *")
RAW_X, RAW_Y = (f"point_of_regard_binocular_{axis}_px" for axis in "xy")
RAW_TIME, RAW_CATEGORY = "video_time_h_m_s_ms", "category_binocular"
COLUMNS = {RAW_X, RAW_Y, RAW_TIME, RAW_CATEGORY}


def read_begaze(path: Path, scene: Scene) -> GazeTrack:
    if clip := CLIP_FRAMES.search(scene.path.stem):
        return select_clip(read_session(path), int(clip[1]), int(clip[2]))
    gaze = _read_frame_gaze(path)
    frames = gaze.frames - _find_first_frame(gaze.frames, path, scene)
    times_s = frames / scene.counter_rate if scene.counter_rate else scene.get_frame_times(frames)
    return gaze.to_track(times_s)


def _find_first_frame(frames: NDArray[np.int64], path: Path, scene: Scene) -> int:
    """Returns the counter at the video's first frame. An exported video starts at the first sample."""
    first, last = int(frames[0]), int(frames[-1])
    rate = scene.counter_rate
    frame_count = round(scene.duration_s * rate) if rate else len(scene.frame_times_s)
    spans_video = abs(last - first + 1 - frame_count) <= 2
    if "-export" in scene.path.stem or (spans_video and last > frame_count):
        return first
    if first > 2 and last > frame_count + GLASSES_FPS and not scene.is_truncated:
        raise GazeMismatchError(
            f"{path.name} covers frames {first} to {last}, but {scene.path.name} has {frame_count} frames. "
            "Use the recording's own video, or the one from the same export."
        )
    return 0


def select_clip(session: GazeTrack, first: int, last: int) -> GazeTrack:
    """Returns the gaze of an EGTEA clip, on the clip's clock."""
    return ClipRange(session, first / GLASSES_FPS, last - first + 1, GLASSES_FPS).crop()


def read_session(path: Path) -> GazeTrack:
    """Returns the gaze of a whole EGTEA session. Its clips share one track while the file is unchanged."""
    stat = path.stat()
    return _read_session_version(path.resolve(), stat.st_size, stat.st_mtime_ns)


@lru_cache(maxsize=128)
def _read_session_version(path: Path, size: int, mtime_ns: int) -> GazeTrack:
    gaze = _read_frame_gaze(path)
    return gaze.to_track(gaze.frames / GLASSES_FPS)


def _read_frame_gaze(path: Path) -> FrameGaze:
    text, _ = decode_text(path.read_bytes(), path.name)
    text = text.lower().replace('"', "").replace("\xa0", " ").replace(" \t", "\t").replace("\t ", "\t")
    lines = text.splitlines()
    names = next((line.strip(" ").split("\t") for line in lines if " por x [px]" in line), [])
    eye = next((eye for eye in "blr" if f"{eye} por x [px]" in names), None)
    if eye is None or not {"type", "frame"}.issubset(names):
        raise GazeFileError(
            f"{path.name} needs the tab-separated columns 'Type', 'B POR X [px]', 'B POR Y [px]' and "
            "'Frame'. Export it from BeGaze with the gaze position and the frame counter."
        )
    events = [name for name in (f"{eye} event info", *names) if "event info" in name and name in names]
    required = [f"{eye} por x [px]", f"{eye} por y [px]", "frame", events[0] if events else "type"]
    samples = list(_iter_sample_lines(lines, names, required[0], path))
    if samples and samples[-1].count("\t") < len(names) - 1:
        samples.pop()  # the export is truncated
    if not samples:
        raise GazeFileError(f"{path.name} has no gaze samples.")
    try:
        rows = np.loadtxt(
            (line.replace(",", ".") for line in samples),
            dtype=[("x", "f8"), ("y", "f8"), ("frame", "U16"), ("event", "U16")],
            delimiter="\t",
            comments=None,
            usecols=[names.index(name) for name in required],
            ndmin=1,
        )
        frames = _parse_frame_counter(rows["frame"].tolist())
    except ValueError as error:
        raise GazeFileError(f"{path.name} has a sample that cannot be read: {error}") from None

    area = re.search(r"^## calibration area:\t([1-9]\d*)\t([1-9]\d*)", text, re.MULTILINE)
    xy = np.column_stack([rows["x"], rows["y"]]) / ((int(area[1]), int(area[2])) if area else GLASSES_PX)
    categories = _to_keys(rows["event"].tolist())
    valid = np.isin(categories, [*VALID_CATEGORIES, "smp"]) & (frames >= np.maximum.accumulate(frames))
    return average_by_frame(frames, xy, valid, categories != "saccade")


def _iter_sample_lines(lines: list[str], names: list[str], x_name: str, path: Path) -> Iterator[str]:
    """Yields the rows of type SMP, and skips messages and text. A point with another type is an error."""
    for number, line in enumerate(lines, 1):
        row = {} if "\tsmp\t" in line else dict(zip(names, line.split("\t"), strict=False))
        if not row or (row_type := to_key(row.get("type", ""))) == "smp":
            yield line
        elif row_type != "msg" and not line.startswith("#") and NUMBER.fullmatch(row.get(x_name, "")):
            raise GazeFileError(
                f"{path.name}, line {number}: the row has a gaze point, but its Type is '{row_type[:40]}'. "
                "Change it to SMP, or delete the row."
            )


def _to_keys(cells: list[str]) -> NDArray[np.str_]:
    return np.array(list(map(cache(to_key), cells)))


def _parse_frame_counter(cells: list[str]) -> NDArray[np.int64]:
    """Parses the frame numbers of version 3.1, or 3.4's hours:minutes:seconds:frames."""
    parts = np.loadtxt(cells, np.int64, delimiter=":", ndmin=2)
    if parts.shape[1] == 1:
        return parts[:, 0]
    fps = max(GLASSES_FPS, int(np.quantile(parts[:, 3], 0.99, method="higher")) + 1)
    return parts @ np.array([3600 * fps, 60 * fps, fps, 1])


def is_raw_data_header(columns: Collection[str]) -> bool:
    return any(column.startswith("point_of_regard") for column in columns)


def read_raw_data(table: DataTable, path: Path, scene: Scene) -> GazeTrack:
    """Reads the Raw Data export of BeGaze's metrics, which has a video time in place of a frame counter."""
    if not {RAW_X, RAW_Y, RAW_TIME}.issubset(table.columns):
        raise GazeFileError(
            f"{path.name} needs BeGaze's columns 'Point of Regard Binocular' and 'Video Time'. Export it "
            "with those, or in the legacy format with 'B POR X [px]', 'B POR Y [px]' and 'Frame'."
        )
    cells = table.get_cells(RAW_TIME)
    cells[:] = [re.sub(r":(\d{3})$", r".\1", cell) for cell in cells]
    times_s = table.parse_seconds(RAW_TIME)
    xy_px = table.parse_matrix(RAW_X, RAW_Y)
    table.raise_first_error()
    categories = _to_keys(table.get_cells(RAW_CATEGORY))
    valid = np.isin(categories, [*VALID_CATEGORIES, ""])
    xy = scene.normalize_pixels(xy_px, [(960, 720) if scene.width == 960 else GLASSES_PX])  # the 30 fps mode
    return GazeTrack.from_samples(times_s, xy, valid, categories != "saccade")

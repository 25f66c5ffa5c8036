"""Reads Tobii Pro Glasses 2 and 3 recordings, and Tobii Pro Lab's data export."""

import gzip
import math
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from mcn.model.gaze.alignment import Scene
from mcn.model.gaze.track import GazeFileError, GazeTrack
from mcn.model.table_reader import DataTable

GZIP_SIGNATURE = b"\x1f\x8b"
LOST = (math.nan, math.nan)
CAMERA_PX = (1920, 1080)
LAB_TIME = [f"recording_timestamp{unit}" for unit in ("", "_ms", "_μs", "_us")]
LAB_X, LAB_Y = (
    [f"gaze_point_{axis}{unit}" for unit in ("", "_mcs_px", "_mcsnorm", "_mcs_norm")] for axis in "xy"
)
LAB_SIZE = [[f"recording_media_{side}{unit}" for unit in ("", "_px")] for side in ("width", "height")]
COLUMNS = {*LAB_TIME, *LAB_X, *LAB_Y, *LAB_SIZE[0], *LAB_SIZE[1], "sensor", "eye_movement_type"}


def read_glasses(path: Path, scene: Scene) -> GazeTrack:
    """Reads JSON lines, usually gzipped, whose points run from 0 to 1 from the top left."""
    glasses3, glasses2, video_starts_us = [], [], []
    try:
        for record in _iter_records(path):
            if "gp" in record:
                glasses2.append((record["ts"], *(LOST if record["s"] else record["gp"])))
            elif "vts" in record:
                if not record.get("s"):
                    video_starts_us.append(record["ts"] - record["vts"])
            elif "timestamp" in record and record.get("type", "gaze") == "gaze":
                glasses3.append((record["timestamp"], *((record.get("data") or {}).get("gaze2d") or LOST)))
        samples = np.array(glasses3 or glasses2, np.float64).reshape(len(glasses3 or glasses2), 3)
    except (ValueError, TypeError, KeyError, AttributeError, EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise GazeFileError(f"{path.name} is damaged ({error}). Copy it again.") from None

    if not len(samples):
        raise GazeFileError(
            f"{path.name} holds no Tobii gaze. Use the recording's gazedata.gz or livedata.json.gz."
        )
    if not glasses3 and not video_starts_us:
        raise GazeFileError(f"{path.name} has no 'vts' record to tie its gaze to the video.")
    timestamps_s = samples[:, 0] if glasses3 else (samples[:, 0] - video_starts_us[0]) / 1e6
    return GazeTrack.from_samples(timestamps_s - scene.origin_s, samples[:, 1:])


def _iter_records(path: Path) -> Iterator[dict[str, Any]]:
    with path.open("rb") as file:
        for line in gzip.GzipFile(fileobj=file) if file.peek(2).startswith(GZIP_SIGNATURE) else file:
            if b'"timestamp"' in line or b'"gp"' in line or b'"vts"' in line:
                yield orjson.loads(line)


def is_pro_lab_header(columns: Collection[str]) -> bool:
    return all(any(name in columns for name in names) for names in (LAB_TIME, LAB_X, LAB_Y))


def read_pro_lab(table: DataTable, path: Path, scene: Scene) -> GazeTrack:
    """Reads the eye tracker's rows of a data export, in which other sensors and events have rows too."""
    time, x, y = (table.find_column(names) for names in (LAB_TIME, LAB_X, LAB_Y))
    times_s, xy = table.parse_seconds(time), table.parse_matrix(x, y)
    size_px = np.column_stack([table.parse_numbers(table.find_column(names)) for names in LAB_SIZE])
    table.raise_first_error()
    movements, sensors = (np.array(table.get_cells(column)) for column in ("eye_movement_type", "sensor"))
    is_lost = movements == "EyesNotFound"
    rows = np.isfinite(xy[:, 0]) | (sensors == "Eye Tracker") | (is_lost & ("sensor" not in table.columns))
    if not rows.any():
        raise GazeFileError(f"{path.name} has no gaze samples.")
    if time == LAB_TIME[0]:  # The header omits the unit. Samples are 10 or 20 ms apart.
        times_s /= 1e6 if np.median(np.diff(times_s[rows], prepend=0)) > 1000 else 1e3
    if not x.endswith("norm"):
        stated_sizes = size_px[(size_px > 0).all(axis=1)]
        xy = xy / stated_sizes[0] if len(stated_sizes) else scene.normalize_pixels(xy, [CAMERA_PX])
    is_fixation = ~np.isin(movements[rows], ["Saccade", "Unclassified"])
    return GazeTrack.from_samples(times_s[rows] - scene.origin_s, xy[rows], ~is_lost[rows], is_fixation)

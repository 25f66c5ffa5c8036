"""Reads a plain table of time, x and y."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from mcn.model.gaze.track import GazeMismatchError, GazeTrack
from mcn.model.table_reader import TIME_SUFFIXES, DataTable, TableError, parse_csv

TIME = [name + suffix for name in ("time", "t", "timestamp", "seconds") for suffix in TIME_SUFFIXES]
X, Y = (
    [name + unit for name in (axis, f"gaze_{axis}", f"gaze{axis}") for unit in ("", "_px", "_norm")]
    for axis in "xy"
)
EVENT = ["event", "gaze_event", "event_type"]
VALID = ["valid", "validity", "is_valid", "gaze_valid", "gaze_validity", "worn"]
IDENTIFIERS = [
    name + suffix
    for name in ("participant", "subject", "wearer", "person", "user", "recording", "video")
    for suffix in ("", "_id", "_name")
]
COLUMNS = {*TIME, *X, *Y, *EVENT, *VALID, *IDENTIFIERS, "blink"}
EXPECTED = "the columns time, x and y"


def is_plain_header(columns: Collection[str]) -> bool:
    return all(any(name in columns for name in names) for names in (TIME, X, Y))


def read_plain_csv(data: bytes, width: int, height: int) -> GazeTrack:
    """Parses a gaze CSV for a video that is displayed at `width` by `height`."""
    return read_plain(parse_csv(data, "The gaze file", is_plain_header, EXPECTED, COLUMNS), width, height)


def read_plain(table: DataTable, width: int, height: int) -> GazeTrack:
    require_single_recording(table)
    time, x, y = (table.find_column(names) for names in (TIME, X, Y))
    times_s = table.parse_seconds(time)
    xy = table.parse_matrix(x, y)
    events = np.array([cell.casefold() for cell in table.get_cells(table.find_column(EVENT))], object)
    valid = table.parse_flags(table.find_column(VALID), True) & ~table.parse_flags("blink", False)
    valid &= ~np.isin(events, ["blink", "lost", "invalid"])
    table.raise_first_error()

    measured = np.isfinite(xy).all(axis=1)
    if (untimed := measured & ~np.isfinite(times_s)).any():
        raise TableError(f"{table.locate_row(int(untimed.argmax()))}: the point has no time.")
    _check_time_unit(table, time, times_s[np.isfinite(times_s)])

    points = xy[measured & valid & (xy > 0).any(axis=1)]
    if x.endswith("_px") or (len(points) and np.median(points.max(axis=1)) > 2):
        if not x.endswith("_px") and points.max() <= 100 < max(width, height):
            raise TableError(
                f"{table.name} has no x or y above 100, so they could be percentages or pixels. Give them "
                "from 0 to 1, or name the columns x_px and y_px."
            )
        xy /= (width, height)
    _check_single_series(table, times_s[measured & valid], xy[measured & valid])
    track = GazeTrack.from_samples(times_s, xy, valid, events != "saccade")
    if track.valid.sum() * 2 < len(points) or not track.valid.any():
        raise GazeMismatchError(
            f"{table.name} has few or no points on the image. x and y run from the top left, from 0 to 1 or "
            f"in pixels of the {width}x{height} video."
        )
    return track


def require_single_recording(table: DataTable) -> None:
    """Raises `InputError` if a column identifies several participants or recordings."""
    for column in IDENTIFIERS:
        if column in table.columns and len(values := sorted(set(table.get_cells(column)) - {""})) > 1:
            raise TableError(
                f"{table.name} holds several recordings: its column '{column}' has {len(values)} values, "
                f"such as '{values[0][:40]}' and '{values[1][:40]}'. Save one file for each video."
            )


def _check_time_unit(table: DataTable, column: str, times_s: NDArray[np.float64]) -> None:
    steps_s = np.diff(np.unique(times_s))
    if len(steps_s) < 4:
        return
    symptom = f"{table.name} has a sample every {np.median(steps_s):g} s, so its times are probably"
    if np.median(steps_s) > 2:
        raise GazeMismatchError(f"{symptom} not seconds. If they are milliseconds, name the column time_ms.")
    if "_" not in column and (steps_s % 1 == 0).all():
        remedy = "Divide them by the frame rate; if they are seconds, name the column time_s."
        raise GazeMismatchError(f"{symptom} frame numbers. {remedy}")


def _check_single_series(table: DataTable, times_s: NDArray[np.float64], xy: NDArray[np.float64]) -> None:
    """Rejects recordings that were appended or interleaved without an identifier column."""
    run_count = 1 + int((np.diff(times_s) < -0.5).sum())
    order = np.argsort(times_s, kind="stable")
    runs_interleave = run_count > 1 and run_count * 10 < len(order) and (np.diff(order) != 1).mean() > 0.25
    conflicts = (np.diff(times_s[order]) == 0) & (np.abs(np.diff(xy[order], axis=0)).max(axis=1) > 0.1)
    if runs_interleave or conflicts.sum() > max(len(order) / 4, 2):
        raise TableError(
            f"{table.name} covers the same times more than once, so it holds several recordings. "
            "Save one file for each video."
        )

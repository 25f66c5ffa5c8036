"""Finds the files that `mcn predict` wrote, and reduces each recording's to a few statistics."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path, PurePosixPath
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray

from mcn.model.errors import InputError
from mcn.model.exporters.csv_writer import ACTION_COLUMNS, unescape_formula
from mcn.model.exporters.provenance import PARTIAL_PREFIX, ResultProvenance, get_record_path
from mcn.model.gaze import GazeTrack
from mcn.model.gaze.fixations import FixationMethod, find_fixations
from mcn.model.grouping import group_by
from mcn.model.results import GazeSource, Segment
from mcn.model.table_reader import DataTable, TableError, read_table

HEATMAP_SHAPE = (48, 64)
_GAZE_SUFFIX = ".gaze.csv"
_MIN_OUTAGE_S = 0.25  # A shorter gap may be from editing the actions table.


class ResultFiles(NamedTuple):
    """The files `<directory>/<name>.*` of one recording."""

    directory: Path
    name: str
    is_complete: bool

    def get_path(self, suffix: str) -> Path:
        return self.directory / f"{self.name}.{'' if self.is_complete else PARTIAL_PREFIX}{suffix}"


class GazeTotals(NamedTuple):
    """Sums over the frames of one action and one gaze source."""

    frame_count: int
    duration_s: float
    moments: NDArray[np.float64]  # the sums of x, y, x squared and y squared
    histogram: NDArray[np.float32]  # HEATMAP_SHAPE, in frames


@dataclass(frozen=True)
class Recording:
    name: str
    participant: str
    is_complete: bool
    provenance: ResultProvenance
    aspect: float  # the frame's height over its width
    segments: list[Segment]  # in order of time
    gaze: dict[tuple[str | None, GazeSource], GazeTotals]  # by action and source
    fixation_source: GazeSource
    fixation_method: str
    fixation_durations_s: dict[str | None, list[float]]  # by action

    @property
    def duration_s(self) -> float:
        return sum(totals.duration_s for totals in self.gaze.values())

    def count_frames(self, source: GazeSource) -> int:
        return sum(totals.frame_count for (_, each), totals in self.gaze.items() if each == source)


def find_results(directories: Sequence[Path]) -> dict[str, ResultFiles]:
    """Returns the recordings by their path from the directories' common root, in natural order."""
    for directory in directories:
        if not directory.is_dir():
            raise InputError(f"{directory} is not a directory. Name the one that `mcn predict --out` wrote.")
    root, results = os.path.commonpath([directory.resolve() for directory in directories]), {}
    for directory in map(Path.resolve, directories):
        for path in directory.rglob(f"*{_GAZE_SUFFIX}"):
            if any(part.startswith(".") for part in path.relative_to(directory).parts):
                continue
            stem = path.name.removesuffix(_GAZE_SUFFIX)
            files = ResultFiles(path.parent, stem.removesuffix(".partial"), not stem.endswith(".partial"))
            name = (path.parent / files.name).relative_to(root).as_posix()
            if files.is_complete or name not in results:
                results[name] = files
    if not results:
        raise InputError(
            f"{directories[0]} has no *{_GAZE_SUFFIX} files. Write them with `mcn predict --out`."
        )
    return dict(sorted(results.items(), key=lambda item: re.sub(r"\d+", lambda n: n[0].zfill(12), item[0])))


def assign_participants(names: Sequence[str], pattern: re.Pattern[str] | None) -> dict[str, str]:
    """Returns each recording's participant: what `pattern` matches in its name, or else one for each."""
    if pattern is None:
        directories = {name: str(PurePosixPath(name).parent) for name in names}
        counts = Counter(directories.values())
        return directories if "." not in counts and max(counts.values()) == 1 else {n: n for n in names}
    participants = {}
    for name in names:
        if not (match := pattern.search(name)) or not (participant := match[min(pattern.groups, 1)]):
            raise InputError(
                f"The participant pattern '{pattern.pattern}' does not match the recording {name}."
            )
        participants[name] = participant
    return participants


def read_recording(name: str, participant: str, files: ResultFiles) -> Recording:
    """Reads one recording. Its actions table determines the action of each frame and fixation."""
    segments = _read_segments(files.get_path("actions.csv"))
    table, values = _read_columns(files.get_path("gaze.csv"), ["time", "x", "y", "x_px", "y_px"], ["source"])
    if not table:
        raise InputError(f"{table.name} has no frames.")
    order = np.argsort(values[:, 0], kind="stable")
    times_s, xy = values[order, 0], values[order, 1:3]
    sources = _parse_choices(table, "source", get_args(GazeSource))[order]
    width_px, height_px = values[:, 3:].sum(axis=0) / np.maximum(xy.sum(axis=0), 1e-9)
    aspect = float(height_px / width_px) if width_px > 0 < height_px else 1.0
    end_s = segments[-1].end if len(times_s) == 1 and segments else times_s[-1] + np.ptp(times_s[-2:])
    durations_s = np.diff(times_s, append=end_s)
    for before, after in pairwise(segments):  # A live source's outage has neither a segment nor frames.
        first, last = np.searchsorted(times_s, [before.end - 1e-3, after.start - 1e-3])
        if first == last > 0 and after.start - before.end > _MIN_OUTAGE_S:
            durations_s[first - 1] = before.end - times_s[first - 1]

    keys = list(zip(_find_actions(segments, times_s), sources.tolist(), strict=True))
    groups = group_by(range(len(keys)), lambda index: keys[index])
    gaze = {key: _sum_gaze(xy[indices], durations_s[indices]) for key, indices in groups.items()}

    source: GazeSource = "measured" if "measured" in sources else "predicted"
    if (path := files.get_path("fixations.csv")).exists():
        table, bounds_s = _read_columns(path, ["start", "end"], ["source", "method"])
        methods = set(_parse_choices(table, "method", get_args(FixationMethod)).tolist())
        if table:  # All of a recording's fixations have one source.
            source = _parse_choices(table, "source", ["measured", "predicted"]).tolist()[0]
            _parse_choices(table, "source", [source])
        method = "+".join(sorted(methods)) or "i-vat"
    else:
        track = GazeTrack.from_samples(times_s, xy, sources == source)
        fixations = find_fixations(track, source, segments, aspect, None)
        method, bounds_s = "i-vt", np.array([fixation[:2] for fixation in fixations]).reshape(-1, 2)
    fixations_s: dict[str | None, list[float]] = {}
    for action, (start, end) in zip(
        _find_actions(segments, bounds_s.mean(axis=1)), bounds_s.tolist(), strict=True
    ):
        fixations_s.setdefault(action, []).append(end - start)

    provenance = ResultProvenance()
    with suppress(OSError, ValueError):  # The report states that the model is unknown.
        provenance = ResultProvenance.model_validate_json(
            get_record_path(files.directory, files.name).read_bytes()
        )
    return Recording(
        name, participant, files.is_complete, provenance, aspect, segments, gaze, source, method, fixations_s
    )


def _read_columns(
    path: Path, numbers: Sequence[str], texts: Sequence[str], optional: Sequence[str] = ()
) -> tuple[DataTable, NDArray[np.float64]]:
    """Returns a table, and its columns `numbers` as an array. None of those may have an empty cell."""
    required = [*numbers, *texts]
    table = read_table(path, set(required).issubset, ", ".join(required), [*required, *optional])
    table.name = str(path)
    values = np.column_stack([table.parse_seconds(column) for column in numbers])
    table.raise_first_error()
    for row, column in np.argwhere(~np.isfinite(values))[:1].tolist():
        raise TableError(f"{table.locate_row(row)}: {numbers[column]} has no value.")
    return table, values


def _parse_choices(table: DataTable, column: str, choices: Sequence[str]) -> NDArray[np.str_]:
    cells = np.array([cell.lower() for cell in table.get_cells(column)], np.str_)
    for row in np.flatnonzero(~np.isin(cells, choices))[:1].tolist():
        message = f"{column} is '{cells[row][:40]}', not {' or '.join(choices)}."
        raise TableError(f"{table.locate_row(row)}: {message}")
    return cells


def _read_segments(path: Path) -> list[Segment]:
    table, bounds_s = _read_columns(path, ["start", "end"], ["action"], ACTION_COLUMNS)
    probabilities, labels = table.parse_numbers("probability"), table.get_cells("action")
    table.raise_first_error()
    segments: list[Segment] = []
    for row in np.argsort(bounds_s[:, 0], kind="stable").tolist():
        start_s, end_s = bounds_s[row].tolist()
        if end_s < start_s or (segments and start_s < segments[-1].end - 1e-3):
            message = f"the segment from {start_s:g} to {end_s:g} s is reversed or overlaps another."
            raise TableError(f"{table.locate_row(row)}: {message}")
        label = unicodedata.normalize("NFC", " ".join(unescape_formula(labels[row]).split())) or None
        segments.append(Segment(start=start_s, end=end_s, label=label, probability=probabilities[row]))
    return segments


def _find_actions(segments: Sequence[Segment], times_s: NDArray[np.float64]) -> list[str | None]:
    """Returns the label at each time, or None outside every segment."""
    bounds_s = np.maximum.accumulate([bound for each in segments for bound in (each.start, each.end)] or [0])
    labels = [None, *(label for segment in segments for label in (segment.label, None)), None]
    return [labels[index] for index in np.searchsorted(bounds_s, times_s, "right").tolist()]


def _sum_gaze(xy: NDArray[np.float64], durations_s: NDArray[np.float64]) -> GazeTotals:
    rows, columns = HEATMAP_SHAPE
    x, y = (xy * (columns, rows)).astype(int).clip(0, (columns - 1, rows - 1)).T
    histogram = np.bincount(y * columns + x, minlength=rows * columns).reshape(HEATMAP_SHAPE)
    moments = np.hstack([xy, xy**2]).sum(axis=0)
    return GazeTotals(len(xy), float(durations_s.sum()), moments, histogram.astype(np.float32))

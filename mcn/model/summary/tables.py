"""Builds the tidy tables of a study. Gaze sources and fixation methods always have separate rows."""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean, median
from typing import Any, NamedTuple, Self

import numpy as np

from mcn.model.exporters.csv_writer import escape_formula, format_csv
from mcn.model.grouping import group_by
from mcn.model.results import DECIMALS, GazeSource
from mcn.model.summary.recordings import GazeTotals, Recording


class RecordingRow(NamedTuple):
    participant: str
    recording: str
    is_complete: bool
    duration_s: float
    measured_frames: int
    predicted_frames: int
    prior_frames: int
    gaze_offset_s: float | None
    model: str
    model_version: str
    mcn_version: str


class SegmentRow(NamedTuple):
    participant: str
    recording: str
    order: int  # among the recording's labeled segments, from 1
    action: str
    start_s: float
    end_s: float
    duration_s: float
    probability: float


class ActionRow(NamedTuple):
    participant: str
    action: str
    segment_count: int
    total_s: float
    mean_s: float | None
    time_fraction: float  # of the participant's recorded time
    first_order: int | None  # among the participant's actions, by their first occurrence


class TransitionRow(NamedTuple):
    participant: str
    from_action: str
    to_action: str
    transition_count: int
    probability: float  # among the participant's transitions from that action


class GazeRow(NamedTuple):
    participant: str
    action: str | None
    source: GazeSource
    frame_count: int
    duration_s: float
    mean_x: float
    mean_y: float
    sd_x: float
    sd_y: float


class FixationRow(NamedTuple):
    participant: str
    action: str | None
    source: GazeSource
    method: str
    is_estimate: bool
    fixation_count: int
    total_s: float
    mean_s: float | None
    median_s: float | None
    rate_hz: float | None  # per second of that action with gaze from that source


@dataclass(frozen=True)
class StudyTables:
    recordings: list[RecordingRow]
    segments: list[SegmentRow]
    actions: list[ActionRow]
    transitions: list[TransitionRow]
    gaze: list[GazeRow]
    fixations: list[FixationRow]

    @classmethod
    def from_recordings(cls, recordings: Sequence[Recording]) -> Self:
        tables = cls([], [], [], [], [], [])
        labels = sorted({each.label for recording in recordings for each in recording.segments if each.label})
        for participant, own in group_by_participant(recordings).items():
            segments = [row for recording in own for row in _iter_segment_rows(recording)]
            duration_s = sum(recording.duration_s for recording in own)
            tables.recordings.extend(map(_build_recording_row, own))
            tables.segments.extend(segments)
            tables.actions.extend(_iter_action_rows(participant, segments, labels, duration_s))
            tables.transitions.extend(_iter_transition_rows(participant, segments))
            tables.gaze.extend(_iter_gaze_rows(participant, own))
            tables.fixations.extend(_iter_fixation_rows(participant, own))
        return tables

    def format_files(self) -> dict[str, str]:
        """Returns the CSV text of each table, by file name."""
        return {
            "recordings.csv": _format_csv(RecordingRow._fields, self.recordings),
            "segments.csv": _format_csv(SegmentRow._fields, self.segments),
            "actions.csv": _format_csv(ActionRow._fields, self.actions),
            "transitions.csv": _format_csv(TransitionRow._fields, self.transitions),
            "gaze.csv": _format_csv(GazeRow._fields, self.gaze),
            "fixations.csv": _format_csv(FixationRow._fields, self.fixations),
        }


def group_by_participant(recordings: Sequence[Recording]) -> dict[str, list[Recording]]:
    return group_by(recordings, lambda recording: recording.participant)


def sum_gaze(recordings: Sequence[Recording]) -> dict[tuple[str | None, GazeSource], GazeTotals]:
    """Adds the recordings' totals for each action and source."""
    sums: dict[tuple[str | None, GazeSource], GazeTotals] = {}
    for recording in recordings:
        for key, totals in recording.gaze.items():
            sums[key] = GazeTotals._make(map(operator.add, sums[key], totals)) if key in sums else totals
    return sums


def _build_recording_row(recording: Recording) -> RecordingRow:
    provenance = recording.provenance
    return RecordingRow(
        participant=recording.participant,
        recording=recording.name,
        is_complete=recording.is_complete,
        duration_s=recording.duration_s,
        measured_frames=recording.count_frames("measured"),
        predicted_frames=recording.count_frames("predicted"),
        prior_frames=recording.count_frames("prior"),
        gaze_offset_s=provenance.gaze_offset_s,
        model=provenance.model_name,
        model_version=provenance.model_version,
        mcn_version=provenance.mcn_version,
    )


def _iter_segment_rows(recording: Recording) -> Iterator[SegmentRow]:
    labeled = (
        (each.label, each.start, each.end, each.probability) for each in recording.segments if each.label
    )
    for order, (label, start_s, end_s, probability) in enumerate(labeled, 1):
        yield SegmentRow(
            recording.participant, recording.name, order, label, start_s, end_s, end_s - start_s, probability
        )


def _iter_action_rows(
    participant: str, segments: Sequence[SegmentRow], labels: Sequence[str], duration_s: float
) -> Iterator[ActionRow]:
    """Yields a row for every label, so that a mean across participants includes those without the action."""
    durations_s: dict[str, list[float]] = {}
    for segment in segments:
        durations_s.setdefault(segment.action, []).append(segment.duration_s)
    orders = {label: order for order, label in enumerate(durations_s, 1)}
    for label in labels:
        own_s = durations_s.get(label, [])
        total_s, mean_s = math.fsum(own_s), fmean(own_s) if own_s else None
        yield ActionRow(
            participant, label, len(own_s), total_s, mean_s, total_s / (duration_s or 1), orders.get(label)
        )


def _iter_transition_rows(participant: str, segments: Sequence[SegmentRow]) -> Iterator[TransitionRow]:
    pairs = [(a.action, b.action) for a, b in pairwise(segments) if a.recording == b.recording]
    totals = Counter(from_action for from_action, _ in pairs)
    for (from_action, to_action), count in sorted(Counter(pairs).items()):
        yield TransitionRow(participant, from_action, to_action, count, count / totals[from_action])


def _iter_gaze_rows(participant: str, recordings: Sequence[Recording]) -> Iterator[GazeRow]:
    for (action, source), totals in sum_gaze(recordings).items():
        means, mean_squares = totals.moments.reshape(2, 2) / totals.frame_count
        deviations = np.sqrt(np.maximum(mean_squares - means**2, 0))
        yield GazeRow(
            participant, action, source, int(totals.frame_count), totals.duration_s, *means, *deviations
        )


def _iter_fixation_rows(participant: str, recordings: Sequence[Recording]) -> Iterator[FixationRow]:
    durations_s: dict[tuple[str | None, GazeSource, str], list[float]] = defaultdict(list)
    observed_s: dict[tuple[str | None, GazeSource, str], float] = defaultdict(float)
    for recording in recordings:
        source, method = recording.fixation_source, recording.fixation_method
        for (action, each), totals in recording.gaze.items():
            if each == source:
                observed_s[action, source, method] += totals.duration_s
        for action, own_s in recording.fixation_durations_s.items():
            durations_s[action, source, method] += own_s
    for key in dict.fromkeys([*observed_s, *durations_s]):
        own_s = durations_s[key]
        mean_s, median_s = (fmean(own_s), median(own_s)) if own_s else (None, None)
        rate_hz = len(own_s) / observed_s[key] if observed_s[key] else None
        yield FixationRow(
            participant, *key, key[1] != "measured", len(own_s), math.fsum(own_s), mean_s, median_s, rate_hz
        )


def _format_csv(columns: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    def format_cell(value: Any) -> object:
        if isinstance(value, float):
            return "" if math.isnan(value) else f"{value:.{DECIMALS}f}"
        return int(value) if isinstance(value, int) else escape_formula(value)

    return format_csv([columns, *(map(format_cell, row) for row in rows)])

"""Renders a study's tables as one self-contained HTML page. Every mean weights participants equally."""

import base64
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib.metadata import version
from importlib.resources import files
from statistics import fmean, median, stdev
from typing import Any, NamedTuple

import cv2
import jinja2
import numpy as np
from numpy.typing import NDArray

from mcn.model.grouping import group_by
from mcn.model.results import GazeSource
from mcn.model.summary.recordings import Recording
from mcn.model.summary.tables import StudyTables, group_by_participant, sum_gaze

_COLORS = [
    "#4269d0",
    "#efb118",
    "#ff725c",
    "#3ca951",
    "#a463f2",
    "#6cc5b0",
    "#ff8ab7",
    "#9c6b4e",
    "#97bbf5",
    "#1b2a5e",
]
_MATRIX_SIZE = 12
_BLUR_CELLS = 1.5


class _Heatmap(NamedTuple):
    action: str | None
    url: str
    participant_count: int
    frame_count: int


def render_report(recordings: Sequence[Recording], tables: StudyTables) -> str:
    actions = group_by(tables.actions, lambda row: row.action)
    actions = dict(sorted(actions.items(), key=lambda item: -sum(row.total_s for row in item[1])))
    ranks = {action: rank for rank, action in enumerate([*actions, None])}
    transitions: Counter[tuple[str, str]] = Counter()
    for row in tables.transitions:
        transitions[row.from_action, row.to_action] += row.transition_count
    fixations = {
        key: group_by(sorted(rows, key=lambda row: ranks[row.action]), lambda row: row.action)
        for key, rows in sorted(group_by(tables.fixations, lambda row: (row.source, row.method)).items())
    }
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {"mean_sd": _format_mean_sd, "duration": _format_duration, "median": median}
    template = environment.from_string(files(__package__).joinpath("report.html").read_text("utf-8"))
    return template.render(
        tables=tables,
        notes=list(iter_notes(recordings)),
        participants=group_by_participant(recordings),
        models=Counter((row.model, row.model_version, row.mcn_version) for row in tables.recordings),
        mcn_version=version("mcn"),
        actions=actions,
        colors=dict(zip(actions, _COLORS, strict=False)),
        build_paths=_build_timeline_paths,
        longest_s=max((each.segments[-1].end for each in recordings if each.segments), default=1) or 1,
        transitions=transitions,
        matrix_actions=list(actions)[:_MATRIX_SIZE],
        fixations=fixations,
        heatmaps=_build_heatmaps(recordings, ranks),
        aspect=median(recording.aspect for recording in recordings),
    )


def iter_notes(recordings: Sequence[Recording]) -> Iterator[str]:
    """Yields what a reader must know before using the figures."""

    def describe_matches(is_match: Callable[[Recording], bool]) -> str:
        names = [recording.name for recording in recordings if is_match(recording)]
        return f"{len(names)} of {len(recordings)} recordings, such as {names[0]}" if names else ""

    if len(versions := {each.provenance.model_version for each in recordings} - {""}) > 1:
        yield f"The results come from {len(versions)} different models, whose actions are pooled."
    if matches := describe_matches(lambda each: not each.provenance.model_version):
        yield f"The model is unknown for {matches}. Copy results together with their hidden .mcn files."
    if matches := describe_matches(lambda each: not each.is_complete):
        yield f"The video was only partly read in {matches}."
    if len({recording.fixation_source for recording in recordings}) > 1:
        yield (
            f"Gaze is measured in {describe_matches(lambda each: each.fixation_source == 'measured')}, and "
            "predicted in the others. Gaze and fixations are reported separately for each source. Actions "
            "are pooled, although measured gaze guides their recognition."
        )
    if prior_count := sum(recording.count_frames("prior") for recording in recordings):
        yield f"{prior_count:,} frames have a fixed fallback gaze. No heatmap or fixation uses them."
    if matches := describe_matches(lambda each: each.fixation_method == "i-vt"):
        yield (
            f"Fixations do not allow for head motion in {matches}, which have no fixations table. "
            "`mcn predict --format fixations` writes it."
        )


def _build_timeline_paths(recording: Recording) -> dict[str, str]:
    """Returns one SVG path for each action, in seconds, which is far smaller than an element per segment."""
    groups = group_by(recording.segments, lambda segment: segment.label)
    return {
        label: "".join(f"M{each.start:.2f} .5H{each.end:.2f}" for each in segments)
        for label, segments in groups.items()
        if label
    }


def _build_heatmaps(
    recordings: Sequence[Recording], ranks: dict[str | None, int]
) -> dict[GazeSource, list[_Heatmap]]:
    sums: dict[tuple[str | None, GazeSource], Any] = defaultdict(float)
    frame_counts: dict[tuple[str | None, GazeSource], list[int]] = defaultdict(list)
    for own in group_by_participant(recordings).values():
        for key, totals in sum_gaze(own).items():
            sums[key] += totals.histogram / totals.frame_count
            frame_counts[key].append(int(totals.frame_count))
    heatmaps: dict[GazeSource, list[_Heatmap]] = {"measured": [], "predicted": []}
    for action, source in sorted(sums, key=lambda key: ranks[key[0]]):
        if source in heatmaps:
            counts, url = frame_counts[action, source], _encode_heatmap(sums[action, source])
            heatmaps[source].append(_Heatmap(action, url, len(counts), sum(counts)))
    return heatmaps


def _encode_heatmap(histogram: NDArray[np.floating]) -> str:
    density = cv2.GaussianBlur(histogram, (0, 0), _BLUR_CELLS)
    image = cv2.applyColorMap(np.rint(density * 255 / density.max()).astype(np.uint8), cv2.COLORMAP_INFERNO)
    return "data:image/png;base64," + base64.b64encode(cv2.imencode(".png", image)[1].data).decode()


def _format_mean_sd(rows: Iterable[object], column: str, decimals: int = 1, scale: float = 1) -> str:
    """Formats the mean and standard deviation of the rows that have a value in `column`."""
    values = [value * scale for row in rows if (value := getattr(row, column)) is not None]
    if not values:
        return "\N{EN DASH}"
    return f"{fmean(values):,.{decimals}f}" + (f" ± {stdev(values):,.{decimals}f}" if values[1:] else "")


def _format_duration(duration_s: float, scale_s: float | None = None) -> str:
    """Formats `duration_s` in the unit that suits `scale_s`, or else itself."""
    scale_s = scale_s or duration_s
    if scale_s < 60:
        return f"{duration_s:.1f} s"
    return f"{duration_s / 60:.1f} min" if scale_s < 7200 else f"{duration_s / 3600:,.1f} h"

"""Scores the timeline of complete recordings: videos that hold several labeled actions."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from mcn.model.dataset.examples import Dataset, Example, group_by_video
from mcn.model.runtime.base import Runtime
from mcn.training.evaluation.evaluator import evaluate_examples
from mcn.training.evaluation.metrics import LabeledInterval, count_matched_segments
from mcn.training.evaluation.tables import Estimate, ResultTable, Row, estimate_interval

_MIN_IOU_PERCENTS = (10, 25, 50)


class RecordingResult(NamedTuple):
    wearer: str | None
    targets: list[LabeledInterval]
    predicted: list[LabeledInterval]


def build_recording_tables(
    runtime: Runtime, examples: Sequence[Example], dataset: Dataset
) -> dict[str, ResultTable]:
    """Run each recording from its first label to its last, with windows that ignore the annotations."""
    all_by_video = group_by_video(dataset.examples)
    recordings, targets = [], []
    for path, video_examples in group_by_video(examples).items():
        labeled = [example for example in video_examples if example.action is not None]
        # With some of its labels in another split, a recording's correct segments would count as wrong.
        if len(labeled) > 1 and len(video_examples) == len(all_by_video[path]):
            end_s = max(example.end_s for example in labeled)
            recordings.append(replace(labeled[0], end_s=end_s, action=None, gaze=None))
            actions = [example for example in labeled if example.action != dataset.none_label]
            targets.append([LabeledInterval(e.start_s, e.end_s, str(e.action)) for e in actions])
    results = []
    for index, result in enumerate(evaluate_examples(runtime, recordings, title="Scoring recordings")):
        predicted = [LabeledInterval(s.start, s.end, s.label) for s in result.segments if s.label]
        results.append(RecordingResult(result.wearer, targets[index], predicted))
    return {"segments": _build_segment_table(results), "time": _build_time_table(results)} if results else {}


def _build_segment_table(results: Sequence[RecordingResult]) -> ResultTable:
    note = (
        "A segment is correct if it has a true one's label and overlaps it by this much (intersection "
        "over union). Time without a label counts as no action."
    )
    row: Row = {
        "true_segments": sum(len(result.targets) for result in results),
        "predicted_segments": sum(len(result.predicted) for result in results),
        **{f"f1_at_{percent}": _estimate_f1(results, percent / 100) for percent in _MIN_IOU_PERCENTS},
    }
    return ResultTable("Segments", note, {"Whole recordings": row})


def _estimate_f1(results: Sequence[RecordingResult], min_iou: float) -> Estimate:
    def compute_f1(counts: list[tuple[int, int]]) -> float:
        return 2 * sum(matched for matched, _ in counts) / max(sum(total for _, total in counts), 1)

    counts = [
        (wearer, (count_matched_segments(predicted, targets, min_iou), len(targets) + len(predicted)))
        for wearer, targets, predicted in results
    ]
    return estimate_interval(compute_f1, counts)


def _build_time_table(results: Sequence[RecordingResult]) -> ResultTable:
    totals: dict[str, dict[str, float]] = defaultdict(lambda: {"true_s": 0, "predicted_s": 0})
    for result in results:
        for column, intervals in {"true_s": result.targets, "predicted_s": result.predicted}.items():
            for start_s, end_s, label in intervals:
                totals[label][column] += end_s - start_s
    labels = sorted(totals, key=lambda label: tuple(totals[label].values()), reverse=True)
    rows: dict[str, Row] = {label: {**totals[label]} for label in labels}
    return ResultTable("Time per label", "Summed over the recordings.", rows)

"""Result tables with confidence intervals over wearers, and the tables of one unguided pass."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import compress, pairwise
from typing import NamedTuple, TypeVar

import numpy as np
from rich import box
from rich.table import Table
from rich.text import Text
from scipy.special import stdtrit  # type: ignore[import-untyped]

from mcn.model.grouping import group_by
from mcn.model.inference.gaze import CONFIDENCE_RADIUS
from mcn.model.labels import find_opposite_labels
from mcn.model.spec import Calibration, ModelSpec
from mcn.training.evaluation.evaluator import (
    ACTION,
    ACTION_BASED,
    NOUN,
    SALIENCY,
    SERVED,
    VERB,
    ExampleResult,
    GazeOutputSelector,
    Head,
    Results,
    collect_example_predictions,
    collect_gaze_scores,
    collect_window_predictions,
    filter_by_target,
)
from mcn.training.evaluation.metrics import OPPOSITE_VERBS, ClassPredictions, FieldOfView, GazeScores

_CONFIDENCE_BIN_EDGES = (0, 0.2, 0.4, 0.6, 0.8, 1)
_COUNT, _PERCENT, _DEGREES, _SCORE, _SECONDS = "{:,.0f}", "{:.1%}", "{:.2f}°", "{:.3f}", "{:,.1f} s"
_COLUMNS = {  # JSON key: (heading, format)
    "examples": ("Examples", _COUNT),
    "windows": ("Windows", _COUNT),
    "fixations": ("Fixations", _COUNT),
    "aae": ("AAE", _DEGREES),
    "aae_saliency": ("AAE, saliency only", _DEGREES),
    "aae_mean_gaze": ("AAE, mean gaze", _DEGREES),
    "aae_gain": ("AAE gain", _DEGREES),
    "true_degrees": ("True angle", _DEGREES),
    "auc": ("AUC, papers", _SCORE),
    "map_auc": ("AUC, map", _SCORE),
    "f1": ("F1", _SCORE),
    "confidence": ("Mean confidence", _PERCENT),
    "within_reach": ("Measured within 0.1", _PERCENT),
    "top1": ("Top-1", _PERCENT),
    "top3": ("Top-3", _PERCENT),
    "top5": ("Top-5", _PERCENT),
    "mean_class": ("Mean class", _PERCENT),
    "ece": ("ECE", _PERCENT),
    "opposite_pair": ("Opposite pair", _PERCENT),
    "verb_top1": ("Verb top-1", _PERCENT),
    "noun_top1": ("Noun top-1", _PERCENT),
    "null": ("Null", _PERCENT),
    "true_segments": ("True segments", _COUNT),
    "predicted_segments": ("Predicted segments", _COUNT),
    "f1_at_10": ("F1 at 10%", _SCORE),
    "f1_at_25": ("F1 at 25%", _SCORE),
    "f1_at_50": ("F1 at 50%", _SCORE),
    "true_s": ("True time", _SECONDS),
    "predicted_s": ("Predicted time", _SECONDS),
}


class Estimate(NamedTuple):
    value: float
    low: float | None = None
    high: float | None = None


Row = dict[str, Estimate | float]
Item = TypeVar("Item")


class ResultTable(NamedTuple):
    """The common form of results, for the terminal, JSON and HTML."""

    title: str
    note: str
    rows: Mapping[str, Row]

    @property
    def columns(self) -> list[str]:
        return [column for column in _COLUMNS if any(column in row for row in self.rows.values())]

    @property
    def headings(self) -> list[str]:
        return [_COLUMNS[column][0] for column in self.columns]

    def format_row(self, name: str) -> list[tuple[str, str]]:
        """Return the value and the interval of each cell as text. Either may be empty."""
        return [_format_cell(self.rows[name].get(column), _COLUMNS[column][1]) for column in self.columns]

    def to_terminal(self) -> Table:
        grid = Table(self.title, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
        for heading in self.headings:
            grid.add_column(heading, justify="right", no_wrap=len(heading) < 12)
        for name in self.rows:
            grid.add_row(Text(name), *(value for value, _ in self.format_row(name)))
        return grid

    def to_json(self) -> dict[str, dict[str, object]]:
        return {
            name: {key: cell._asdict() if isinstance(cell, Estimate) else cell for key, cell in row.items()}
            for name, row in self.rows.items()
        }


def _format_cell(cell: Estimate | float | None, template: str) -> tuple[str, str]:
    if cell is None:
        return "", ""
    value, *bounds = cell if isinstance(cell, Estimate) else (cell,)
    interval = " to ".join(template.format(bound).rstrip("%°") for bound in bounds if bound is not None)
    return template.format(value), interval


def estimate_interval(
    statistic: Callable[[list[Item]], float],
    items: Sequence[tuple[str | None, Item]],
    bounds: tuple[float, float] = (0, 1),
) -> Estimate:
    """Compute a statistic of (wearer, item) pairs, with its 95% interval over wearers, clipped to `bounds`.

    One wearer's frames are correlated, so the standard error is the jackknife's, leaving out one wearer at a
    time. With Student's t it holds for a few wearers, where a bootstrap's interval is too narrow.
    """
    value = float(statistic([item for _, item in items]))
    wearers = dict.fromkeys(wearer for wearer, _ in items)
    if len(wearers) < 2:
        return Estimate(value)
    replicates = [statistic([item for wearer, item in items if wearer != omitted]) for omitted in wearers]
    degrees_of_freedom = len(wearers) - 1
    margin = float(stdtrit(degrees_of_freedom, 0.975) * np.sqrt(degrees_of_freedom * np.var(replicates)))
    if margin < 1e-9:  # Equal scores of a few wearers do not show that the variance is zero.
        return Estimate(value)
    return Estimate(value, max(value - margin, bounds[0]), min(value + margin, bounds[1]))


def _estimate_mean(results: Results, values: Iterable[float]) -> Estimate:
    pairs = [(result.wearer, value) for result, value in zip(results, values, strict=True)]
    return estimate_interval(lambda part: float(np.mean(part)), pairs)


def _estimate_top1(results: Results, calibration: Calibration, head: Head = ACTION) -> Estimate:
    return _estimate_mean(results, collect_example_predictions(results, calibration, head).is_correct())


GazeByWearer = dict[str | None, GazeScores]


def group_gaze_by_wearer(results: Results, selector: GazeOutputSelector = SERVED) -> GazeByWearer:
    groups = group_by((result for result in results if selector in result.gaze), lambda result: result.wearer)
    return {wearer: collect_gaze_scores(group, selector) for wearer, group in groups.items()}


def _estimate_gaze(
    statistic: Callable[[GazeScores], float], gaze: GazeByWearer, bounds: tuple[float, float] = (0, 1)
) -> Estimate:
    return estimate_interval(lambda part: statistic(GazeScores.concatenate(part)), list(gaze.items()), bounds)


def _estimate_aae(gaze: GazeByWearer) -> Estimate:
    return _estimate_gaze(lambda scores: scores.compute_errors_deg().mean(), gaze, (0, 180))


def build_gaze_row(gaze: GazeByWearer, fov_deg: FieldOfView | None = None) -> Row:
    row: Row = {
        "fixations": sum(len(scores.measured) for scores in gaze.values()),
        "aae": _estimate_aae(gaze),
        "auc": _estimate_gaze(lambda scores: scores.point_auc.mean(), gaze),
        "map_auc": _estimate_gaze(lambda scores: scores.map_auc.mean(), gaze),
        "f1": _estimate_gaze(GazeScores.compute_best_f1, gaze),
    }
    if fov_deg:
        row["true_degrees"] = _estimate_gaze(lambda s: s.compute_errors_deg(fov_deg).mean(), gaze, (0, 180))
    return row


def build_action_row(results: Results, calibration: Calibration, by_window: bool = False) -> Row:
    collect_predictions = collect_window_predictions if by_window else collect_example_predictions
    pairs = [(result.wearer, result) for result in results]

    def estimate_metric(metric: Callable[[ClassPredictions], float]) -> Estimate:
        return estimate_interval(lambda part: metric(collect_predictions(part, calibration)), pairs)

    return {
        "examples": len(results),
        **{f"top{k}": estimate_metric(partial(ClassPredictions.compute_accuracy, k=k)) for k in (1, 3, 5)},
        # Leaving out a wearer changes which classes occur, so this metric has no valid interval.
        "mean_class": Estimate(collect_predictions(results, calibration).compute_mean_class_accuracy()),
        "ece": estimate_metric(ClassPredictions.compute_calibration_error),
    }


def build_gaze_table(results: Results, spec: ModelSpec, fov_deg: FieldOfView | None) -> ResultTable:
    note = (
        "AAE takes the field of view as 60° on both axes, as the papers do; lower is better. "
        "The gain is over the mean training gaze."
    )
    if fov_deg:
        note += " The true angle is for {:g}° by {:g}°.".format(*fov_deg)
    rows, mean_gaze = {}, spec.provenance.mean_gaze
    if served := group_gaze_by_wearer(results):
        for name, point in {"Image centre": (0.5, 0.5), "Mean training gaze": mean_gaze}.items():
            baseline = {wearer: GazeScores.from_constant(s.measured, point) for wearer, s in served.items()}
            rows[name] = build_gaze_row(baseline, fov_deg)
    selectors = {"Saliency only": SALIENCY, "Action-based only": ACTION_BASED, "Model": SERVED}
    for name, selector in selectors.items():
        if gaze := group_gaze_by_wearer(results, selector):
            rows[name] = build_gaze_row(gaze, fov_deg)
            # A paired difference, whose interval shows a gain that two separate intervals would hide.
            rows[name]["aae_gain"] = _estimate_gaze(
                lambda s: (s.compute_baseline_errors_deg(mean_gaze) - s.compute_errors_deg()).mean(),
                gaze,
                (-180, 180),
            )
    return ResultTable("Gaze", note, rows)


def build_action_table(results: Results, spec: ModelSpec) -> ResultTable:
    note = "A clip is one window. A video is one example: the mean of its windows. ECE is calibration error."
    rows = {}
    if labeled := filter_by_target(results):
        rows["By clip"] = build_action_row(labeled, spec.calibration, by_window=True)
        rows["By clip"]["windows"] = sum(result.window_count for result in labeled)
        rows["By video"] = build_action_row(labeled, spec.calibration)
    return ResultTable("Actions", note, rows)


def build_coverage_table(results: Results, spec: ModelSpec) -> ResultTable:
    groups = {
        "Known actions": [r for r in filter_by_target(results) if r.example.action != spec.none_label],
        "Other actions": [result for result in results if result.is_other_action],
    }
    rows: dict[str, Row] = {}
    opposites = find_opposite_labels(spec.labels, OPPOSITE_VERBS)
    for name, group in groups.items():
        if not group:
            continue
        row = rows[name] = {"examples": len(group), "null": _estimate_mean(group, (r.is_null for r in group))}
        if paired := [result for result in group if result.targets.get(ACTION) in opposites]:
            predictions = collect_example_predictions(paired, spec.calibration)
            row["opposite_pair"] = _estimate_mean(paired, predictions.compare_with_opposites(spec.labels))
        for key, head in {"verb_top1": VERB, "noun_top1": NOUN}.items():
            if labeled := filter_by_target(group, head):
                row[key] = _estimate_top1(labeled, spec.calibration, head)
    note = (
        "By video. Opposite pair: take against put, or open against close, with the same nouns. Null: no "
        "segment has a label. That is correct for other actions, which are not among the model's labels."
    )
    return ResultTable("Verbs, nouns and null", note, rows)


def build_outcome_table(results: Results, spec: ModelSpec) -> ResultTable:
    rows = {}
    if labeled := [result for result in filter_by_target(results) if result.gaze]:
        is_correct = collect_example_predictions(labeled, spec.calibration).is_correct()
        for name, mask in {"Action right": is_correct, "Action wrong": ~is_correct}.items():
            if mask.any():
                rows[name] = build_gaze_row(group_gaze_by_wearer(list(compress(labeled, mask))))
    note = "The model's gaze, on the examples whose action it recognized and on the others."
    return ResultTable("Gaze by recognition", note, rows)


def build_confidence_table(results: Results) -> ResultTable:
    rows: dict[str, Row] = {}
    if any(result.gaze for result in results):
        gaze = collect_gaze_scores(results)
        errors_deg = gaze.compute_errors_deg()
        is_within = np.abs(gaze.predicted - gaze.measured).max(axis=1) <= CONFIDENCE_RADIUS
        bins = np.digitize(gaze.confidence, _CONFIDENCE_BIN_EDGES[1:-1])
        masks = {f"{a:.0%} to {b:.0%}": bins == i for i, (a, b) in enumerate(pairwise(_CONFIDENCE_BIN_EDGES))}
        for name, mask in (masks | {"All": bins >= 0}).items():
            if mask.any():
                rows[name] = {
                    "fixations": int(mask.sum()),
                    "aae": float(errors_deg[mask].mean()),
                    "confidence": float(gaze.confidence[mask].mean()),
                    "within_reach": float(is_within[mask].mean()),
                }
    note = (
        "Confidence is the heatmap's mass within 0.1 of the point. It is calibrated if the measured gaze "
        "lies there as often."
    )
    return ResultTable("Gaze by confidence", note, rows)


def build_group_table(
    title: str, results: Results, spec: ModelSpec, get_name: Callable[[ExampleResult], str | None]
) -> ResultTable:
    groups = {name: group for name, group in group_by(results, get_name).items() if name}
    names = sorted(groups, key=lambda name: (-len(groups[name]), name))
    note = "Accuracy is by video. The largest groups come first."
    return ResultTable(title, note, {name: _build_group_row(groups[name], spec) for name in names})


def _build_group_row(results: Results, spec: ModelSpec) -> Row:
    row: Row = {"examples": len(results)}
    if labeled := filter_by_target(results):
        row["top1"] = _estimate_top1(labeled, spec.calibration)
    if served := group_gaze_by_wearer(results):
        baseline_deg = collect_gaze_scores(results).compute_baseline_errors_deg(spec.provenance.mean_gaze)
        row["fixations"], row["aae"] = len(baseline_deg), _estimate_aae(served)
        row["aae_mean_gaze"] = float(baseline_deg.mean())
    if saliency := group_gaze_by_wearer(results, SALIENCY):
        row["aae_saliency"] = _estimate_aae(saliency).value
    return row

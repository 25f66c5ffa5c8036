"""Measures the effect of a given action, measured gaze or fewer labels. Extra runs have a window budget."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import leaves_list, linkage  # type: ignore[import-untyped]

from mcn.model.dataset.examples import get_gaze_track
from mcn.model.options import PredictionOptions
from mcn.model.runtime.base import Runtime
from mcn.model.spec import ModelSpec
from mcn.training.evaluation.evaluator import (
    ACTION,
    ACTION_BASED,
    SERVED,
    EvaluationCase,
    Results,
    collect_gaze_scores,
    evaluate_cases,
    filter_by_target,
    subsample_examples,
)
from mcn.training.evaluation.metrics import Array
from mcn.training.evaluation.tables import ResultTable, build_action_row, build_gaze_row, group_gaze_by_wearer

MAX_WINDOWS = 500
MAX_AFFINITY_ACTIONS, AFFINITY_WINDOWS_PER_ACTION = 20, 3
_GAZE_SELECTORS = (SERVED, ACTION_BASED)


class Affinity(NamedTuple):
    labels: list[str]
    aae: Array  # [i, j]: the action-based map's error when given action i, on the examples of action j
    matrix: Array


def build_comparison_tables(runtime: Runtime, results: Results) -> dict[str, ResultTable]:
    """Compare the same examples without and with the true action, and without and with measured gaze."""
    spec, labeled = runtime.spec, filter_by_target(results)
    tracked = subsample_examples([r.example for r in labeled if r.example.gaze is not None], MAX_WINDOWS)
    guidable = tracked if spec.takes_action else []
    action_cases = [EvaluationCase(e, _GAZE_SELECTORS, PredictionOptions(action=e.action)) for e in guidable]
    gaze_cases = [EvaluationCase(e, options=PredictionOptions(gaze=get_gaze_track(e))) for e in tracked]
    by_example = {result.example: result for result in labeled}
    # An example that the budget cropped has no unguided result yet.
    cropped_cases = [EvaluationCase(e, _GAZE_SELECTORS) for e in tracked if e not in by_example]
    by_case = evaluate_cases(runtime, cropped_cases + action_cases + gaze_cases, "Scoring with guidance")
    by_example |= {case.example: by_case[case] for case in cropped_cases}
    unguided = [by_example[example] for example in tracked]
    with_action, with_gaze = ([by_case[case] for case in cases] for cases in (action_cases, gaze_cases))

    gaze_groups = {
        "Action-based only": group_gaze_by_wearer(unguided, ACTION_BASED),
        "Action-based, true action given": group_gaze_by_wearer(with_action, ACTION_BASED),
        "Model": group_gaze_by_wearer(unguided),
        "Model, true action given": group_gaze_by_wearer(with_action),
    }
    gaze_rows = {name: build_gaze_row(gaze) for name, gaze in gaze_groups.items() if gaze and with_action}
    groups = {"Predicted gaze": unguided, "Measured gaze given": with_gaze}
    action_rows = {name: build_action_row(group, spec.calibration) for name, group in groups.items() if group}
    note = f"All rows are on the same {sum(result.window_count for result in unguided):,} windows."
    return {
        "true_action_given": ResultTable("Gaze, given the true action", note, gaze_rows),
        "measured_gaze_given": ResultTable("Actions, given the gaze", note, action_rows),
    }


def build_restricted_labels_table(results: Results, spec: ModelSpec) -> ResultTable:
    """Apply the `labels` option, which masks the network's output, with the labels in each wearer's data."""
    labeled, labels_by_wearer = filter_by_target(results), defaultdict(set)
    for result in labeled:
        labels_by_wearer[result.wearer].add(str(result.example.action))
    masks = {
        w: PredictionOptions(labels=list(each)).build_masks(spec)[1] for w, each in labels_by_wearer.items()
    }
    mean_count = sum(map(len, labels_by_wearer.values())) / max(len(labels_by_wearer), 1)
    note = (
        f"The labels are restricted to those in each wearer's data: on average {mean_count:.0f} of "
        f"{len(spec.labels)}. A longer list gains less."
    )
    restricted = [
        replace(r, probabilities={ACTION: r.probabilities[ACTION].clip(1e-30) * masks[r.wearer]})
        for r in labeled
    ]
    rows = {}
    if 0 < mean_count < len(spec.labels):
        rows["All labels"] = build_action_row(labeled, spec.calibration)
        rows["The wearer's labels"] = build_action_row(restricted, spec.calibration)
    return ResultTable("Actions, among fewer labels", note, rows)


def measure_affinity(runtime: Runtime, results: Results) -> Affinity | None:
    """Compute equation 12 of the paper for the most frequent actions, ordered by hierarchical clustering."""
    eligible = [result.example for result in filter_by_target(results) if result.gaze]
    counts = Counter(str(example.action) for example in eligible)
    frequent = [label for label, _ in counts.most_common(MAX_AFFINITY_ACTIONS)]
    if len(frequent) < 2 or not runtime.spec.takes_action:
        return None
    cases = [
        EvaluationCase(example, (ACTION_BASED,), PredictionOptions(action=given))
        for label in frequent
        for example in subsample_examples(
            [e for e in eligible if e.action == label], AFFINITY_WINDOWS_PER_ACTION
        )
        for given in frequent
    ]
    groups = defaultdict(list)
    for case, result in evaluate_cases(runtime, cases, "Giving each action").items():
        if result.gaze:
            groups[case.options.action, result.example.action].append(result)
    # The middle of a long example may have no fixation, which leaves its action without a column.
    labels = [label for label in frequent if (label, label) in groups]
    if len(labels) < 2:
        return None
    cells = (collect_gaze_scores(groups[pair], ACTION_BASED) for pair in product(labels, labels))
    aae = np.array([cell.compute_errors_deg().mean() for cell in cells]).reshape(len(labels), -1)
    order = leaves_list(linkage(compute_affinity_matrix(aae), "average", optimal_ordering=True))
    aae = aae[np.ix_(order, order)]
    return Affinity([labels[i] for i in order], aae, compute_affinity_matrix(aae))


def compute_affinity_matrix(aae: Array) -> Array:
    """Scale each row to 1 at its minimum error and 0 at its maximum."""
    spread = np.ptp(aae, axis=1, keepdims=True)
    return 1 - (aae - aae.min(axis=1, keepdims=True)) / np.where(spread > 0, spread, 1)

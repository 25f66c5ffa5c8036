"""Fits a model's calibration in one pass over the validation data, and computes its stored scores.

Each parameter stays near its default until there are enough examples to move it.
"""

import logging
from typing import Literal

import numpy as np
from scipy.special import logit  # type: ignore[import-untyped]
from scipy.stats import ttest_rel  # type: ignore[import-untyped]
from sklearn.linear_model import LogisticRegression

from mcn.model.dataset.examples import Dataset, Example, VideoExample, get_labeled_tasks
from mcn.model.dataset.provenance import count_from_training_files, filter_unseen
from mcn.model.runtime.base import Runtime
from mcn.model.spec import Calibration, ModelSpec, Task
from mcn.training.evaluation.evaluator import (
    ACTION,
    HEADS,
    SERVED,
    ExampleResult,
    GazeOutputSelector,
    Head,
    Results,
    collect_example_predictions,
    collect_gaze_scores,
    collect_window_predictions,
    count_windows,
    evaluate_examples,
    filter_by_target,
    stack_windows,
    subsample_examples,
)
from mcn.training.evaluation.metrics import Array, ClassPredictions

MAX_WINDOWS = 2000
_TEMPERATURES = 2 ** np.linspace(-2, 3, 101)
_LOG_TEMPERATURE_PRIOR_STD = 0.25
_THRESHOLD_PRIOR_COUNT = 20  # With this many examples, the null threshold is half of its estimate.
_CENTER, _PEAK = GazeOutputSelector(point="centre"), GazeOutputSelector(point="peak")

log = logging.getLogger(__name__)


def calibrate_model(runtime: Runtime, dataset: Dataset) -> ModelSpec:
    """Return the runtime's spec with the calibration and scores from the `val` split."""
    spec = runtime.spec
    unseen = select_validation_examples(dataset, spec)
    # Validation examples that overlap the training data can calibrate a model, but would inflate its scores.
    examples = _add_examples_for_missing_tasks(unseen, dataset.split("val"), spec)
    results = evaluate_examples(runtime, examples, (_CENTER, _PEAK), "Calibrating")
    spec = spec.model_copy(update={"calibration": fit_calibration(results, spec), "scores": {}})
    if not unseen:
        log.warning("The model trained on every validation example, or there are none, so it has no scores.")
        return spec
    scores = summarize_results(results[: len(unseen)], spec, GazeOutputSelector(point=spec.calibration.point))
    if shared_count := count_from_training_files(unseen, spec.provenance):
        scores["examples_from_training_videos"] = shared_count
        log.warning(
            "%d validation examples come from training videos, so the scores are optimistic.", shared_count
        )
    log.info("Validation: %s", ", ".join(f"{name} {value:.4g}" for name, value in scores.items()))
    return spec.model_copy(update={"scores": scores})


def select_validation_examples(dataset: Dataset, spec: ModelSpec) -> list[Example]:
    """Return a bounded sample of the unseen validation videos, with images only for a task that it lacks."""
    unseen = filter_unseen(dataset.split("val"), spec.provenance)
    videos = [example for example in unseen if isinstance(example, VideoExample)]
    return _add_examples_for_missing_tasks(subsample_examples(videos or unseen, MAX_WINDOWS), unseen, spec)


def _add_examples_for_missing_tasks(
    selected: list[Example], pool: list[Example], spec: ModelSpec
) -> list[Example]:
    def get_tasks(example: Example) -> set[Task]:
        tasks = get_labeled_tasks([example])
        return tasks if example.action in spec.labels else tasks - {"action"}

    covered = {task for example in selected for task in get_tasks(example)}
    return selected + subsample_examples([e for e in pool if get_tasks(e) - covered], MAX_WINDOWS)


def summarize_results(
    results: Results, spec: ModelSpec, selector: GazeOutputSelector = SERVED
) -> dict[str, float]:
    """Compute the scores that a model file stores, and that promotion compares."""
    scores: dict[str, float] = {"examples": len(results)}
    if labeled := filter_by_target(results):
        predictions = collect_example_predictions(labeled, spec.calibration)
        scores |= {f"top{k}": predictions.compute_accuracy(k) for k in (1, 3, 5)}
        scores["mean_class"] = predictions.compute_mean_class_accuracy()
    if any(result.gaze for result in results):
        gaze = collect_gaze_scores(results, selector)
        scores |= {
            "aae": gaze.compute_errors_deg().mean(),
            "auc": gaze.point_auc.mean(),
            "f1": gaze.compute_best_f1(),
        }
        for name, point in {"aae_centre": (0.5, 0.5), "aae_mean_gaze": spec.provenance.mean_gaze}.items():
            scores[name] = gaze.compute_baseline_errors_deg(point).mean()
    return {name: round(float(value), 4) for name, value in scores.items()}


def fit_calibration(results: Results, spec: ModelSpec) -> Calibration:
    """Fit each parameter that `results` has labels for. The others keep their values in `spec`."""
    update: dict[str, object] = {"point": _select_gaze_point(_prefer_videos([r for r in results if r.gaze]))}
    for head in HEADS:
        if labeled := _prefer_videos(filter_by_target(results, head)):
            update[head.temperature] = fit_temperature(labeled, head)
    calibration = spec.calibration.model_copy(update=update)
    if labeled := _prefer_videos(filter_by_target(results)):
        labeled += [result for result in results if result.is_other_action]
        predictions = collect_window_predictions(labeled, calibration)
        none_index = None if spec.none_label is None else spec.labels.index(spec.none_label)
        weights = _compute_window_weights(labeled)
        update["null_threshold"] = fit_null_threshold(predictions, weights, none_index)
    return spec.calibration.model_copy(update=update)


def fit_temperature(results: Results, head: Head = ACTION) -> float:
    """Find the temperature at which the top probability best predicts whether the top class is correct.

    A response gives single windows and their mean, so the log losses of the two count equally.
    """
    uncalibrated, counts = stack_windows(results, head), count_windows(results)
    window_weights = _compute_window_weights(results)

    def compute_cost(temperature: float) -> float:
        windows = uncalibrated.calibrate(temperature)
        window_loss = _compute_top_label_loss(windows)
        example_loss = _compute_top_label_loss(windows.average_rows(counts))
        prior_loss = (np.log(temperature) / _LOG_TEMPERATURE_PRIOR_STD) ** 2
        return float((window_weights * window_loss).sum() + example_loss.sum() + prior_loss) / 2

    return round(float(min(_TEMPERATURES, key=compute_cost)), 3)


def fit_null_threshold(predictions: ClassPredictions, weights: Array, none_index: int | None = None) -> float:
    """Find the threshold that maximizes the F1 of labeled time. A target of -1 is an action without a label.

    Labeling one more window raises F1 if its chance of being correct exceeds half of the best F1. That is
    far more stable than the position of the F1 curve's peak. The chance is the window's calibrated
    probability, times the chance that a window with that probability shows one of the model's actions.
    """
    probabilities, targets = predictions
    actions = np.where(np.arange(probabilities.shape[1]) == none_index, 0, probabilities)
    confidence, is_known = actions.max(axis=1), targets >= 0
    order = np.argsort(-confidence)
    true_positives = np.cumsum((weights * (actions.argmax(axis=1) == targets))[order])
    positives = weights[is_known & (targets != none_index)].sum()
    threshold = np.max(true_positives / (np.cumsum(weights[order]) + positives))
    if not is_known.all():
        candidates = np.linspace(0.001, 0.999, 999)
        features = logit(confidence.clip(0.001, 0.999))[:, None]
        classifier = LogisticRegression().fit(features, is_known, weights)
        chance = candidates * classifier.predict_proba(logit(candidates)[:, None])[:, 1]
        threshold = candidates[np.argmax(chance >= min(threshold, chance.max()))]
    return round(float(threshold * weights.sum() / (weights.sum() + _THRESHOLD_PRIOR_COUNT)), 3)


def _prefer_videos(results: list[ExampleResult]) -> list[ExampleResult]:
    return [result for result in results if isinstance(result.example, VideoExample)] or results


def _compute_window_weights(results: Results) -> Array:
    """Weight the windows so that each example counts once, because its windows are correlated."""
    counts = count_windows(results)
    return np.repeat(1 / counts, counts)


def _compute_top_label_loss(predictions: ClassPredictions) -> Array:
    confidence = predictions.probabilities.max(axis=1).astype(np.float64)
    return -np.log(np.where(predictions.is_correct(), confidence, 1 - confidence).clip(1e-6))


def _select_gaze_point(results: Results) -> Literal["centre", "peak"]:
    """Choose the center of mass, unless a paired t-test over the examples finds the peak more accurate."""
    errors_deg = ([r.gaze[each].compute_errors_deg().mean() for r in results] for each in (_CENTER, _PEAK))
    is_peak_better = len(results) > 1 and ttest_rel(*errors_deg, alternative="greater").pvalue < 0.05
    return "peak" if is_peak_better else "centre"

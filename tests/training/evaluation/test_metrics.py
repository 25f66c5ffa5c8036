"""Each metric against a value worked out by hand, or by SciPy or scikit-learn."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage, stats
from sklearn import metrics

from mcn.training.evaluation import metrics as gaze
from mcn.training.evaluation.guided import compute_affinity_matrix
from mcn.training.evaluation.metrics import ClassPredictions, LabeledInterval, count_matched_segments
from mcn.training.evaluation.tables import estimate_interval

points = st.tuples(st.floats(0, 1), st.floats(0, 1))
quick = settings(derandomize=True, max_examples=30, deadline=None)


def compute_error_deg(a, b, *view):
    return gaze.compute_angular_errors(np.array([a]), np.array([b]), *view)[0]


def compute_scores(measured, predicted=(0.5, 0.5), heatmap=((1,),)):
    return gaze.GazeScores.from_maps(
        np.array([measured]), np.array([predicted]), np.zeros(1), np.array([heatmap])
    )


def test_angular_error_spans_field_of_view():
    assert compute_error_deg((0, 0.5), (1, 0.5)) == pytest.approx(60)
    assert compute_error_deg((0, 0.5), (1, 0.5), (93, 61)) == pytest.approx(93)
    assert compute_error_deg((0.5, 0.5), (0.5, 1), (93, 61)) == pytest.approx(30.5)


@quick
@given(points, points)
def test_angular_error_matches_ray_angle(a, b):
    u, v = ([x - 0.5, y - 0.5, 0.5 / math.tan(math.pi / 6)] for x, y in (a, b))
    cosine = np.dot(u, v) / math.hypot(*u) / math.hypot(*v)
    assert compute_error_deg(a, b) == pytest.approx(math.degrees(math.acos(min(cosine, 1))), abs=1e-4)


@quick
@given(points, st.tuples(st.floats(-0.3, 0.3), st.floats(-0.3, 0.3)))
def test_point_auc_matches_blurred_image(predicted, offset):
    measured = np.clip(np.add(predicted, offset), 0, 1)
    (x, y), (u, v) = ([min(int(value * 224), 223) for value in point] for point in (predicted, measured))
    impulse = np.zeros((224, 224))
    impulse[y, x] = 1
    blurred = ndimage.gaussian_filter(impulse, 14)
    expected = 1 - np.mean(blurred > blurred[v, u])
    assert compute_scores(measured, predicted).point_auc[0] == pytest.approx(expected, abs=1e-3)


def test_map_auc_matches_scikit_learn_with_ties():
    heatmap = np.random.default_rng(0).integers(9, size=(64, 64)) / 8
    positive = np.zeros((64, 64), bool)
    positive[48, 16] = True
    expected = metrics.roc_auc_score(positive.ravel(), heatmap.ravel())
    assert compute_scores((0.25, 0.75), heatmap=heatmap).map_auc[0] == pytest.approx(expected)


def test_f1_averages_frames_before_choosing_threshold():
    rng = np.random.default_rng(0)
    measured, (rows, columns) = rng.random((3, 2)), np.mgrid[:64, :64] + 0.5
    distances = [np.hypot(columns - 64 * x, rows - 64 * y) for x, y in measured]
    maps = [
        np.exp(-d / width) + 0.2 * rng.random((64, 64))
        for d, width in zip(distances, (3, 9, 20), strict=True)
    ]

    def f1(threshold):
        chosen = np.array([((m - m.min()) / np.ptp(m) > threshold).ravel() for m in maps])
        discs = np.array([(d <= 7.5).ravel() for d in distances])
        precision, recall, *_ = metrics.precision_recall_fscore_support(discs, chosen, average="samples")
        return stats.hmean([precision, recall])

    scores = gaze.GazeScores.from_maps(measured, measured, np.ones(3), np.array(maps))
    assert scores.compute_best_f1() == pytest.approx(max(map(f1, gaze.F1_THRESHOLDS)), abs=1e-3)


def test_constant_baseline_matches_gaussian_map():
    measured, (rows, columns) = np.random.default_rng(0).random((600, 2)), (np.mgrid[:64, :64] + 0.5) / 64
    heatmap = np.exp(-((columns - 0.3) ** 2 + (rows - 0.6) ** 2) / (2 * 0.15**2))
    expected = gaze.GazeScores.concatenate([compute_scores(point, (0.3, 0.6), heatmap) for point in measured])
    for actual, expected_values in zip(
        gaze.GazeScores.from_constant(measured, (0.3, 0.6)), expected, strict=True
    ):
        np.testing.assert_allclose(actual, expected_values, atol=1e-3)


def test_top_k_accuracy_matches_scikit_learn():
    rng = np.random.default_rng(0)
    targets = rng.integers(8, size=200)
    probabilities = rng.dirichlet(np.ones(8), 200) + 0.15 * np.eye(8)[targets]
    for k in (1, 3, 5):
        expected = metrics.top_k_accuracy_score(targets, probabilities, k=k, labels=range(8))
        assert ClassPredictions(probabilities, targets).compute_accuracy(k) == expected


def test_class_metrics_handle_absent_classes():
    predictions = ClassPredictions(np.eye(4)[[0, 0, 1, 2]], np.array([0, 0, 0, 2]))
    assert predictions.compute_mean_class_accuracy() == pytest.approx((2 / 3 + 1) / 2)
    assert predictions.compute_confusion_matrix().tolist() == [[2, 1, 0, 0], [0] * 4, [0, 0, 1, 0], [0] * 4]


def test_opposite_pair_compares_only_labels_with_same_nouns():
    labels = ["Take cup", "put cup", "Take pan", "Open fridge", "Close fridge", "Cut onion"]
    probabilities = np.tile([0.2, 0.1, 0.4, 0.05, 0.05, 0.2], (6, 1))
    outcomes = ClassPredictions(probabilities, np.arange(6)).compare_with_opposites(labels)
    assert outcomes.tolist() == [True, False, False, False]  # A tie is not correct.


def test_accuracy_of_uniform_probabilities_is_chance():
    assert ClassPredictions(np.full((4, 4), 0.25), np.arange(4)).compute_accuracy() == 0.25


def test_calibration_error_weights_bins_by_size():
    # Three predictions at 0.95 of which two are right, and one at 0.55 that is right.
    predictions = ClassPredictions(np.array([[0.95, 0.05]] * 3 + [[0.45, 0.55]]), np.array([0, 0, 1, 1]))
    assert predictions.compute_calibration_error() == pytest.approx(0.75 * (0.95 - 2 / 3) + 0.25 * 0.45)


@pytest.mark.parametrize(("min_iou", "expected"), [(0.1, 2), (0.25, 1), (0.6, 0)])
def test_segment_matching_is_unique_and_by_label(min_iou, expected):
    targets = [LabeledInterval(0, 10, "cut"), LabeledInterval(10, 20, "wash")]
    predicted = [
        LabeledInterval(0, 5, "cut"),
        LabeledInterval(5, 10, "cut"),
        LabeledInterval(10, 18, "cut"),
        LabeledInterval(18, 20, "wash"),
    ]
    assert count_matched_segments(predicted, targets, min_iou) == expected


def test_affinity_matrix_normalizes_rows():
    aae = np.array([[4.0, 6, 12], [9, 5, 7], [3, 3, 3]])
    assert compute_affinity_matrix(aae).tolist() == [[1, 0.75, 0], [0, 1, 0.5], [1, 1, 1]]


def compute_interval(values_by_wearer):
    items = [(w, v) for w, values in values_by_wearer.items() for v in values]
    return estimate_interval(np.mean, items)


def test_interval_depends_on_wearers_not_frames():
    means = [0.4, 0.5, 0.45, 0.6]
    expected = stats.ttest_1samp(means, 0).confidence_interval()
    for frames in (1, 100):
        actual = compute_interval({str(wearer): [mean] * frames for wearer, mean in enumerate(means)})
        assert (actual.low, actual.high) == pytest.approx(tuple(expected))


def test_interval_is_absent_without_variance_between_wearers():
    assert compute_interval({"a": [0, 1]}) == (0.5, None, None)
    assert compute_interval({"a": [1], "b": [1]}) == (1, None, None)

"""The gaze and action metrics, as docs/evaluation.md defines them. Points are (n, 2): x and y from 0 to 1."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import confusion_matrix, recall_score

from mcn.model.inference.session import apply_temperature
from mcn.model.labels import find_opposite_labels

Array = NDArray[np.floating[Any]]
FieldOfView = tuple[float, float]

CONVENTIONAL_FOV_DEG: FieldOfView = (60.0, 60.0)
AUC_SIDE_PX, AUC_SIGMA_PX = 224, 14
MAP_SIDE_PX, DISC_RADIUS_PX = 64, 7.5
# Fine steps near zero suit sharp maps, and even steps above them suit broad ones.
F1_THRESHOLDS = np.concatenate([np.linspace(0, 0.02, 10, endpoint=False), np.linspace(0.02, 0.98, 49)])

# Row i is an impulse at pixel i after a blur that is cut at four sigmas and mirrored at the border.
_BLURRED_IMPULSES = cv2.GaussianBlur(
    np.eye(AUC_SIDE_PX), (8 * AUC_SIGMA_PX + 1, 1), AUC_SIGMA_PX, borderType=cv2.BORDER_REFLECT
)
_SORTED_IMPULSES = np.sort(_BLURRED_IMPULSES)
_BATCH_SIZE = 256
_CELL_CENTERS = (np.arange(MAP_SIDE_PX) + 0.5) / MAP_SIDE_PX

CONFIDENCE_BIN_COUNT = 10
OPPOSITE_VERBS = {"take": "put", "open": "close"}


class GazeScores(NamedTuple):
    """The per-frame scores of some gaze maps, without the maps."""

    measured: Array  # (frames, 2)
    predicted: Array  # (frames, 2)
    confidence: Array  # (frames,)
    point_auc: Array  # (frames,)
    map_auc: Array  # (frames,)
    precision_recall: Array  # (2, thresholds): precision and recall, summed over the frames

    @classmethod
    def from_maps(cls, measured: Array, predicted: Array, confidence: Array, maps: Array) -> "GazeScores":
        """Score `maps`, which has one map for each frame, or one for all."""
        scaled = _normalize_maps(maps)
        aucs = _compute_point_auc(predicted, measured), _compute_map_auc(scaled, measured)
        return cls(measured, predicted, confidence, *aucs, _compute_precision_recall(scaled, measured))

    @classmethod
    def from_constant(cls, measured: Array, point: tuple[float, float]) -> "GazeScores":
        """Score a constant prediction of `point`, with a Gaussian around it as the map."""
        dx2, dy2 = _compute_squared_offsets(np.array([point]))
        heatmap = np.exp(-(dx2 + dy2[..., None]) / (2 * 0.15**2))
        parts = np.array_split(measured, len(measured) // _BATCH_SIZE + 1)
        return cls.concatenate(
            [cls.from_maps(p, np.full(p.shape, point), np.zeros(len(p)), heatmap) for p in parts]
        )

    @classmethod
    def concatenate(cls, parts: Sequence["GazeScores"]) -> "GazeScores":
        *per_frame, sums = zip(*parts, strict=True)
        measured, predicted, confidence, point_aucs, map_aucs = map(np.concatenate, per_frame)
        return cls(measured, predicted, confidence, point_aucs, map_aucs, np.sum(sums, axis=0))

    def compute_errors_deg(self, fov_deg: FieldOfView = CONVENTIONAL_FOV_DEG) -> Array:
        return compute_angular_errors(self.predicted, self.measured, fov_deg)

    def compute_baseline_errors_deg(self, point: tuple[float, float]) -> Array:
        """Return the errors of a constant prediction of `point`."""
        return compute_angular_errors(np.full(self.measured.shape, point), self.measured)

    def compute_best_f1(self) -> float:
        precision, recall = self.precision_recall / len(self.measured)
        return float(np.max(2 * precision * recall / np.maximum(precision + recall, 1e-12)))


def compute_angular_errors(
    predicted: Array, measured: Array, fov_deg: FieldOfView = CONVENTIONAL_FOV_DEG
) -> Array:
    """Return the degrees between the rays through each pair of points, in a pinhole camera."""
    extent = 2 * np.tan(np.radians(fov_deg) / 2)
    a, b = (np.column_stack([(xy - 0.5) * extent, np.ones(len(xy))]) for xy in (predicted, measured))
    return np.degrees(np.arctan2(np.linalg.norm(np.cross(a, b), axis=1), (a * b).sum(axis=1)))


def _compute_point_auc(predicted: Array, measured: Array) -> Array:
    """Compute the papers' AUC: blur the predicted point, and rank the measured pixel's value."""
    (x, y), (column, row) = _to_cell_indices(predicted, AUC_SIDE_PX), _to_cell_indices(measured, AUC_SIDE_PX)
    value = _BLURRED_IMPULSES[x, column] * _BLURRED_IMPULSES[y, row] * (1 + 1e-9)  # a tie is not higher
    vertical = _SORTED_IMPULSES[y]
    limits = np.divide(value[:, None], vertical, out=np.full_like(vertical, np.inf), where=vertical > 0)
    lower_counts = [
        _SORTED_IMPULSES[i].searchsorted(each, "right") for i, each in zip(x, limits, strict=True)
    ]
    return np.sum(lower_counts, axis=1) / AUC_SIDE_PX**2


def _compute_map_auc(maps: Array, measured: Array) -> Array:
    """Compute the standard AUC, with the measured cell as the one positive."""
    column, row = _to_cell_indices(measured, MAP_SIDE_PX)
    value = np.take_along_axis(maps, (row * MAP_SIDE_PX + column)[:, None], axis=1)
    lower, ties = (np.sum(cells, axis=1, dtype=np.uint16) for cells in (maps < value, maps == value))
    return (lower + (ties - 1) / 2) / (maps.shape[1] - 1)


def _compute_precision_recall(maps: Array, measured: Array) -> Array:
    """Return (2, thresholds) sums over the frames, against a disc around each measured point."""
    dx2, dy2 = _compute_squared_offsets(measured)
    discs = (dx2[:, None] <= (DISC_RADIUS_PX / MAP_SIDE_PX) ** 2 - dy2[..., None]).reshape(len(dy2), -1)
    inside = [each[disc] for each, disc in zip(np.broadcast_to(maps, discs.shape), discs, strict=True)]
    selected, hits = _count_above_thresholds(maps), _count_above_thresholds(inside)
    sizes = np.array([[len(each)] for each in inside])
    return np.stack([hits / np.maximum(selected, 1), hits / sizes]).sum(axis=1)


def _count_above_thresholds(frames: Iterable[Array]) -> NDArray[np.intp]:
    return np.array([len(cells) - np.sort(cells).searchsorted(F1_THRESHOLDS, "right") for cells in frames])


def _normalize_maps(maps: Array) -> Array:
    """Return (n, cells): each map at the standard size, scaled from 0 to 1."""
    size = (MAP_SIDE_PX, MAP_SIDE_PX)
    resized = np.array([cv2.resize(each, size).ravel() for each in maps.astype(np.float32)])
    resized -= resized.min(axis=1, keepdims=True)
    peaks = resized.max(axis=1, keepdims=True)
    return resized / np.where(peaks > 0, peaks, 1)


def _to_cell_indices(points: Array, side: int) -> NDArray[np.int_]:
    """Return the column and row index of each point."""
    return np.minimum((points.T * side).astype(int), side - 1)


def _compute_squared_offsets(points: Array) -> Array:
    """Return (2, n, side) distances, from each point to every column, and to every row."""
    return (_CELL_CENTERS - points.T[..., None]) ** 2


class ClassPredictions(NamedTuple):
    probabilities: Array  # (n, classes)
    targets: NDArray[np.int_]  # (n,), the index of the true class

    def calibrate(self, temperature: float) -> "ClassPredictions":
        return self._replace(probabilities=apply_temperature(self.probabilities, temperature))

    def average_rows(self, counts: NDArray[np.int_]) -> "ClassPredictions":
        """Return a row for each run of `counts` rows: an example's mean window, as in a response."""
        offsets = np.cumsum(counts) - counts
        means = np.add.reduceat(self.probabilities, offsets) / counts[:, None]
        return ClassPredictions(means, self.targets[offsets])

    def is_correct(self, k: int = 1) -> NDArray[np.bool_]:
        """Return whether each target is in the top k. Ties go to the lower index, as in a response."""
        target = np.take_along_axis(self.probabilities, self.targets[:, None], axis=1)
        is_earlier = np.arange(self.probabilities.shape[1]) < self.targets[:, None]
        return ((self.probabilities > target) | ((self.probabilities == target) & is_earlier)).sum(axis=1) < k

    def compute_accuracy(self, k: int = 1) -> float:
        return float(self.is_correct(k).mean())

    def compute_mean_class_accuracy(self) -> float:
        """Average the top-1 accuracy over the classes that occur."""
        predicted = self.probabilities.argmax(axis=1)
        return float(recall_score(self.targets, predicted, labels=np.unique(self.targets), average="macro"))

    def compute_reliability(self) -> tuple[NDArray[np.int_], Array, Array]:
        """Return the count, mean confidence and accuracy of each confidence bin that is not empty."""
        confidence = self.probabilities.max(axis=1)
        bins = np.minimum((confidence * CONFIDENCE_BIN_COUNT).astype(int), CONFIDENCE_BIN_COUNT - 1)
        _, indices, counts = np.unique(bins, return_inverse=True, return_counts=True)
        accuracy = np.bincount(indices, self.is_correct()) / counts
        return counts, np.bincount(indices, confidence) / counts, accuracy

    def compute_calibration_error(self) -> float:
        counts, confidence, accuracy = self.compute_reliability()
        return float(np.average(np.abs(confidence - accuracy), weights=counts))

    def compute_confusion_matrix(self) -> NDArray[np.int_]:
        """Return counts, with a row for each true class and a column for each predicted one."""
        classes = np.arange(self.probabilities.shape[1])
        return np.asarray(confusion_matrix(self.targets, self.probabilities.argmax(axis=1), labels=classes))

    def compare_with_opposites(self, labels: Sequence[str]) -> NDArray[np.bool_]:
        """For each target that has an opposite label, return whether it is more probable than that label."""
        opposites = find_opposite_labels(labels, OPPOSITE_VERBS)
        return np.array(
            [row[i] > row[opposites[i]] for row, i in zip(*self, strict=True) if i in opposites], bool
        )


class LabeledInterval(NamedTuple):
    start_s: float
    end_s: float
    label: str

    def compute_iou(self, other: "LabeledInterval") -> float:
        intersection_s = min(self.end_s, other.end_s) - max(self.start_s, other.start_s)
        return max(intersection_s, 0) / (max(self.end_s, other.end_s) - min(self.start_s, other.start_s))


def count_matched_segments(
    predicted: Sequence[LabeledInterval], targets: Sequence[LabeledInterval], min_iou: float
) -> int:
    """Count the targets that are the best match, by at least `min_iou`, of a prediction with their label."""
    matched = set()
    for segment in predicted:
        ious = {i: segment.compute_iou(each) for i, each in enumerate(targets) if each.label == segment.label}
        if ious and max(ious.values()) >= min_iou:
            matched.add(max(ious, key=ious.__getitem__))
    return len(matched)

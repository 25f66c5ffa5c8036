"""An action head for new labels: kernel ridge regression on embeddings, with their text as a prior."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from mcn.model.adaptation.base_model import BaseModelInfo
from mcn.model.adaptation.ridge import Matrix, compute_softmax, fit_kernel_ridge, fit_sharpness
from mcn.model.errors import ModelError
from mcn.model.labels import NONE_LABEL, normalize_label
from mcn.model.runtime.base import FloatArray
from mcn.model.spec import FORMAT_VERSION, Calibration, ModelSpec

MAX_EXAMPLE_WINDOWS, MAX_SAMPLE_COUNT, MAX_SUPPORT_COUNT = 32, 8192, 1024
RIDGE, MIN_RIDGE, JITTER = 0.15, 0.005, 1e-4  # RIDGE is relative to the samples' spread in kernel space.
TEXT_WEIGHT = 1.0  # of the base model's word logits for a unit vector, against targets of 0 and 1
# Without the minimum, a few failed validations would flatten every window's probabilities into null.
MIN_SHARPNESS, TYPICAL_SHARPNESS = 5.0, 10.0
FAMILIARITY_SLOPE = 25.0  # per unit of cosine similarity to the nearest example
# A window is unfamiliar if it is this many times further from every example than they are from each other,
# within these bounds on its cosine similarity. A scene unlike the training data has all similarities high.
DISTANCE_RATIO, MIN_THRESHOLD, MAX_THRESHOLD = 1.5, 0.18, 0.6
NULL_MARGIN = 0.2  # A label needs this fraction of the way from the uniform probability to 1.
_NO_EXAMPLE_LOGIT = -100.0


class EmbeddedExample(NamedTuple):
    label: str | None  # None for no action
    embeddings: FloatArray  # (windows, features)


class ValidationResult(NamedTuple):
    """The prediction for one example, by the head that is fitted to all the others."""

    label: str | None
    predicted: str | None
    is_scored: bool  # false if its label has no other example, or there is no other label


class LabelSet:
    """The classes of a head. Case and spacing do not distinguish names. None or "none" is no action."""

    def __init__(self, names: Iterable[str | None]) -> None:
        self._spellings: dict[str, str] = {}
        for name in names:
            self._spellings.setdefault(_to_key(name), name or NONE_LABEL)
        self.actions = tuple(name for key, name in self._spellings.items() if key != NONE_LABEL)
        # A distribution over one class could not express doubt.
        has_none = NONE_LABEL in self._spellings or len(self.actions) == 1
        self.none_label = NONE_LABEL if has_none else None
        self.classes = (*self.actions, NONE_LABEL) if has_none else self.actions

    def resolve(self, name: str | None) -> str | None:
        """Returns the first spelling of `name`, or None for no action."""
        return None if _to_key(name) == NONE_LABEL else self._spellings[_to_key(name)]

    def build_fallback(self) -> FloatArray:
        """Returns the likelihoods of an unfamiliar window, either of which gives a null segment."""
        count = len(self.classes)
        return (np.eye(count)[-1] if self.none_label else np.full(count, 1 / count)).astype(np.float32)

    def to_likelihoods(self, evidence: FloatArray) -> FloatArray:
        """Completes (windows, classes) probabilities whose rows sum to less than 1."""
        return evidence + (1 - evidence.sum(1, keepdims=True)).clip(0) * self.build_fallback()

    def build_spec(self, base: ModelSpec, name: str) -> ModelSpec:
        """Describes `base` with these classes."""
        uniform = 1 / len(self.classes)
        return ModelSpec(
            format_version=FORMAT_VERSION,
            name=name,
            recipe=base.recipe,
            encoder=base.encoder,
            labels=self.classes,
            none_label=self.none_label,
            geometry=base.geometry,
            takes_action=base.takes_action and set(self.actions) <= set(base.labels),
            calibration=Calibration(
                null_threshold=uniform + NULL_MARGIN * (1 - uniform), point=base.calibration.point
            ),
            base=base,
        )


def _to_key(name: str | None) -> str:
    return normalize_label(name or NONE_LABEL)


class HeadScores(NamedTuple):
    probabilities: FloatArray  # (windows, classes), given that the window shows one of the classes
    familiarity: FloatArray  # (windows, 1), from 0 for a window unlike every example to 1
    nearest: FloatArray  # (windows, 1), the cosine similarity to the nearest support vector


@dataclass(frozen=True)
class ActionHead:
    labels: LabelSet
    supports: FloatArray  # (supports, features), unit vectors
    coefficients: FloatArray  # (supports, classes)
    text_weights: FloatArray  # (features, classes)
    bias: FloatArray  # (classes,)
    threshold: float  # the cosine similarity at which familiarity is 0.5
    validation: list[ValidationResult]  # for each example

    def score(self, embeddings: FloatArray) -> HeadScores:
        """Scores (windows, features). `append_head` builds the same computation in ONNX."""
        directions = _normalize_rows(embeddings)
        cosines = directions @ self.supports.T
        logits = np.exp(cosines - 1) @ self.coefficients + directions @ self.text_weights + self.bias
        nearest = cosines.max(1, keepdims=True)
        familiarity = 1 / (1 + np.exp(FAMILIARITY_SLOPE * (self.threshold - nearest)))
        return HeadScores(compute_softmax(logits), familiarity, nearest)

    def build_spec(self, base: ModelSpec, name: str) -> ModelSpec:
        """Describes `base` with this head. The provenance lists the files of `base` only."""
        inherited, count = base.provenance, len(self.validation)
        description = f"{count:,} example{'s' * (count != 1)}"
        fields = {
            "description": ", after ".join(filter(None, [description, inherited.description])),
            "tasks": ("action",),
            "kept": tuple({*inherited.tasks, *inherited.kept} - {"action"}),
        }
        spec = self.labels.build_spec(base, name)
        return spec.model_copy(update={"provenance": inherited.model_copy(update=fields)})


def fit_head(examples: Sequence[EmbeddedExample], base: BaseModelInfo) -> ActionHead:
    """Fits a head to one or more examples, and validates it by leaving out each example in turn."""
    labels = LabelSet(example.label for example in examples)
    names = [labels.resolve(example.label) for example in examples]
    example_classes = np.array([labels.classes.index(name or NONE_LABEL) for name in names])
    windows = [each.embeddings[select_windows(len(each.embeddings), len(examples))] for each in examples]
    window_counts = np.array([len(each) for each in windows])
    directions = _normalize_rows(np.concatenate(windows))
    owners = np.repeat(range(len(windows)), window_counts)
    if not np.isfinite(directions).all():
        raise ModelError("The model's embedding is not finite. Try another device or precision.")
    classes, weights = example_classes[owners], 1 / window_counts[owners]  # Each example counts once.

    text_weights = TEXT_WEIGHT * base.build_text_weights(labels.classes).T
    prior = (directions @ text_weights).astype(np.float64)
    # Centering removes a word's constant advantage, such as a kitchen model's guess about another scene.
    bias = -np.average(prior, axis=0, weights=weights)
    targets = np.eye(len(labels.classes))[classes] - 1 / len(labels.classes) - (prior + bias)
    class_counts = np.bincount(example_classes, minlength=len(labels.classes))
    bias[class_counts == 0] = _NO_EXAMPLE_LOGIT

    rows = _select_support_rows(classes)
    cosines = (directions @ directions[rows].T).astype(np.float64)
    kernel = np.exp(cosines - 1)
    penalty = max(RIDGE * (1 - kernel.mean()), MIN_RIDGE) * kernel[rows] + JITTER * np.eye(len(rows))
    # A long example has varied windows, which a total weight of 1 would leave underfitted.
    fit = fit_kernel_ridge(kernel, penalty, targets, np.sqrt(weights), owners)
    scores = fit.held_out + prior + bias
    is_scored = (class_counts[example_classes] > 1) & (np.count_nonzero(class_counts) > 1)
    used = is_scored[owners]
    sharpness = max(
        fit_sharpness(scores[used], classes[used], weights[used], TYPICAL_SHARPNESS), MIN_SHARPNESS
    )
    totals = np.add.reduceat(compute_softmax(sharpness * scores), np.cumsum(window_counts) - window_counts)
    validation = [
        ValidationResult(name, labels.resolve(labels.classes[total.argmax()]), bool(flag))
        for name, total, flag in zip(names, totals, is_scored, strict=True)
    ]
    threshold = _fit_threshold(np.where(owners[:, None] == owners[rows], -1, cosines).max(1))
    coefficients, scaled_weights, scaled_bias = (
        (sharpness * each).astype(np.float32) for each in (fit.coefficients, text_weights, bias)
    )
    return ActionHead(
        labels, directions[rows], coefficients, scaled_weights, scaled_bias, threshold, validation
    )


def select_windows(window_count: int, example_count: int) -> NDArray[np.intp]:
    """Returns the evenly spaced indices of the windows that are used, for one of `example_count` examples."""
    size = min(window_count, MAX_EXAMPLE_WINDOWS, max(MAX_SAMPLE_COUNT // example_count, 1))
    return ((np.arange(size) + 0.5) * window_count / size).astype(np.intp)


def _normalize_rows(vectors: FloatArray) -> FloatArray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-6)


def _select_support_rows(classes: NDArray[np.intp]) -> NDArray[np.intp]:
    """Takes samples from each class in turn, so that a rare class keeps all of its own."""
    ranks, generator = np.empty_like(classes), np.random.default_rng(0)
    for index in np.unique(classes):
        ranks[classes == index] = generator.permutation(np.count_nonzero(classes == index))
    return np.sort(ranks.argsort(kind="stable")[:MAX_SUPPORT_COUNT])


def _fit_threshold(nearest: Matrix) -> float:
    """Takes each sample's cosine similarity to the nearest support vector of another example."""
    distance = DISTANCE_RATIO * float(np.quantile(1 - nearest, 0.75))
    return min(max(1 - distance, MIN_THRESHOLD), MAX_THRESHOLD)

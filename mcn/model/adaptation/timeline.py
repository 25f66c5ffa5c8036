"""Labels a video's windows from marked examples and typed labels. It holds no state and does no I/O."""

from collections.abc import Sequence
from itertools import groupby, pairwise
from typing import Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, BaseModel, Field, model_validator

from mcn.model.adaptation.base_model import BaseModelInfo
from mcn.model.adaptation.embeddings import decode_action_embeddings
from mcn.model.adaptation.head import ActionHead, EmbeddedExample, LabelSet, fit_head, select_windows
from mcn.model.adaptation.report import AdaptationReport, build_report
from mcn.model.errors import InputError
from mcn.model.inference.segmentation import Segmenter, compute_null_threshold
from mcn.model.options import MAX_PROMPT_COUNT, MAX_PROMPT_LENGTH
from mcn.model.prompts.scoring import PromptScorer
from mcn.model.results import DECIMALS, Segment
from mcn.model.runtime.base import FloatArray
from mcn.model.schemas import ModelInfo, decode_embedding

MAX_LABEL_COUNT, MAX_EXAMPLE_COUNT, MAX_WINDOW_COUNT = 200, 2_000, 30_000
MAX_UNCERTAIN_COUNT = 5
_TIME_TOLERANCE_S = 1e-3


def _validate_label(label: str) -> str:
    if not (label := " ".join(label.split())):
        raise ValueError("a label must not be empty")
    if any(char < " " or char in "\x7f\ufffe\uffff" for char in label):  # XML cannot hold these.
        raise ValueError("a label must not contain control characters")
    return label


Label = Annotated[str, Field(max_length=MAX_PROMPT_LENGTH), AfterValidator(_validate_label)]
Seconds = Annotated[float, Field(ge=0, le=1e7)]
FileName = Annotated[str, Field(min_length=1, max_length=255, pattern=r"^[^\x00-\x1f]*$")]


class TimeRange(BaseModel, extra="forbid"):
    start: Seconds
    end: Seconds

    @model_validator(mode="after")
    def _validate_order(self) -> Self:
        if self.end < self.start:
            raise ValueError(f"`end` ({self.end:g}) is before `start` ({self.start:g})")
        return self


class EmbeddedWindow(TimeRange):
    embedding: str = Field(description="From a chunk of /predict?embeddings=true.")
    prompt_embedding: str | None = Field(None, description="From prompt_embeddings=true, for typed labels.")


WindowList = Annotated[list[EmbeddedWindow], Field(max_length=MAX_WINDOW_COUNT, fail_fast=True)]


class MarkedExample(TimeRange):
    label: Label | None = Field(description="Null or 'none' for a time range that shows no action.")
    windows: WindowList | None = Field(None, description="For another video, its windows in this range.")
    video: FileName | None = Field(None, description="The name of that video, for a manifest.")


class VideoDescription(BaseModel, extra="forbid"):
    name: FileName = "video.mp4"
    frames: int | None = Field(default=None, ge=0, le=10**9)


class AdaptRequest(BaseModel, extra="forbid"):
    labels: list[Label] = Field([], max_length=MAX_LABEL_COUNT, description="They need no examples.")
    examples: list[MarkedExample] = Field([], max_length=MAX_EXAMPLE_COUNT, fail_fast=True)
    windows: WindowList = Field([], description="Those of the video to label, in order.")
    video: VideoDescription = Field(VideoDescription(), description="For the links in annotation files.")

    @model_validator(mode="after")
    def _validate_contents(self) -> Self:
        if any(b.start < a.end - _TIME_TOLERANCE_S for a, b in pairwise(self.windows)):
            raise ValueError("`windows` must be in order and must not overlap")
        if len({*self.labels, *(each.label for each in self.examples)} - {None}) > MAX_LABEL_COUNT:
            raise ValueError(f"there are over {MAX_LABEL_COUNT} labels")
        return self


class TimelineSegment(Segment, frozen=True):
    source: Literal["example", "predicted"]


class UncertainRange(BaseModel):
    start: float
    end: float
    label: str | None = Field(description="The most likely label.")


class AdaptResponse(BaseModel):
    model: ModelInfo
    labels: list[str]
    segments: list[TimelineSegment] = Field(description="The video's examples keep their exact borders.")
    probabilities: list[list[float]] = Field(description="By window and label. The rest of 1 is no action.")
    uncertain: list[UncertainRange] = Field(description="Outside the examples, least certain first.")
    needs_prompts: bool = Field(description="Whether a label without examples lacks `prompt_embedding`.")
    report: AdaptationReport


class Timeline:
    """The head that a request's examples define, and its results for the request's windows."""

    def __init__(self, request: AdaptRequest, base: BaseModelInfo, model: ModelInfo) -> None:
        """Fits the head. Raises InputError for unusable embeddings, or if the request names no action."""
        self.request, self._base, self._model = request, base, model
        self.label_set = LabelSet([*request.labels, *(each.label for each in request.examples)])
        if not self.label_set.actions:
            raise InputError("Give at least one label, or one example of an action.", "no_examples")
        self._bounds_s = _to_bounds(request.windows)
        examples = [self._embed_example(index, each) for index, each in enumerate(request.examples)]
        self.head: ActionHead | None = fit_head(examples, base) if examples else None
        marked = {example.label for example in examples}
        self.typed_labels = [label for label in self.label_set.actions if label not in marked]

    def list_prompts(self) -> list[str]:
        """Returns the prompts that `relabel` needs scored: the typed labels, then others as competitors."""
        windows = self.request.windows
        if not (self.typed_labels and windows and all(each.prompt_embedding for each in windows)):
            return []
        others = [
            e for e in self.label_set.actions if e not in self.typed_labels and any(map(str.isalnum, e))
        ]
        return [*self.typed_labels, *others][: max(MAX_PROMPT_COUNT, len(self.typed_labels))]

    def relabel(self, scorer: PromptScorer | None = None) -> AdaptResponse:
        """Labels the windows. `scorer` is for the prompts of `list_prompts`."""
        labels, windows = self.label_set, self.request.windows
        evidence = np.zeros((len(windows), len(labels.classes)), np.float32)
        typed = np.zeros((len(windows), len(self.typed_labels)), np.float32)
        if scorer:
            scores = scorer.score(_decode_prompt_embeddings(windows, scorer.embedding_size))
            typed = scores[:, : len(self.typed_labels)]
        weight = np.zeros((len(windows), 1), np.float32)
        if self.head:
            probabilities, familiarity, nearest = self.head.score(self._decode_windows(windows))
            # A prompt outweighs the examples only as far as the window differs from the nearest of them.
            weight = familiarity * (1 - typed.sum(1, keepdims=True) * (1 - nearest.clip(0, 1)))
            for label, column in zip(self.head.labels.classes, (weight * probabilities).T, strict=True):
                if label in labels.classes:
                    evidence[:, labels.classes.index(label)] = column
        evidence[:, [labels.classes.index(label) for label in self.typed_labels]] = (1 - weight) * typed
        return AdaptResponse.model_construct(
            model=self._model,
            labels=list(labels.actions),
            segments=self._overlay_examples(self._segment_windows(evidence)),
            probabilities=evidence[:, : len(labels.actions)].astype(np.float64).round(4).tolist(),
            uncertain=self._find_uncertain_ranges(evidence),
            needs_prompts=bool(self.typed_labels and windows and not scorer),
            report=build_report(self.head, self.typed_labels, bool(scorer)),
        )

    def _decode_windows(self, windows: Sequence[EmbeddedWindow]) -> FloatArray:
        texts = [window.embedding for window in windows]
        return decode_action_embeddings(texts, self._model.version, self._base.embedding_size)

    def _embed_example(self, index: int, example: MarkedExample) -> EmbeddedExample:
        """Selects the windows that the example covers at least half as much as any other."""
        windows, bounds_s = self.request.windows, self._bounds_s
        if example.windows is not None:
            windows, bounds_s = example.windows, _to_bounds(example.windows)
        overlaps_s = _compute_overlaps_s(bounds_s, example)
        if not overlaps_s.any():
            raise InputError(
                f"`examples.{index}` ({example.start:g} to {example.end:g} s) overlaps none of the windows.",
                "invalid_option",
            )
        covered = np.flatnonzero(overlaps_s >= overlaps_s.max() / 2)
        selected = [windows[row] for row in covered[select_windows(len(covered), len(self.request.examples))]]
        return EmbeddedExample(self.label_set.resolve(example.label), self._decode_windows(selected))

    def _segment_windows(self, evidence: FloatArray) -> list[Segment]:
        spec = self.label_set.build_spec(self._base.spec, self._model.name)
        segmenter = Segmenter(spec, compute_null_threshold(spec, len(spec.labels)))
        rows = self.label_set.to_likelihoods(evidence)
        return [
            segment
            for window, row, next_row in zip(self.request.windows, rows, [*rows[1:], None], strict=False)
            for segment in segmenter.add_window(row, next_row, window.start, window.end)
        ]

    def _list_own_examples(self) -> list[MarkedExample]:
        return [example for example in self.request.examples if example.windows is None]

    def _overlay_examples(self, predicted: Sequence[Segment]) -> list[TimelineSegment]:
        """Replaces the predictions by this video's examples. A later example covers an earlier one."""
        if not predicted:
            return []
        layers = [TimelineSegment(**dict(segment), source="predicted") for segment in predicted]
        for each in self._list_own_examples():
            label = self.label_set.resolve(each.label)
            layers.append(
                TimelineSegment(start=each.start, end=each.end, label=label, probability=1, source="example")
            )
        bounds_s = np.array([(each.start, each.end) for each in layers]).round(DECIMALS)
        bounds_s = bounds_s.clip(predicted[0].start, predicted[-1].end)
        borders_s = np.unique(bounds_s)
        owners = np.full(len(borders_s) - 1, -1)
        for index, (first, last) in enumerate(borders_s.searchsorted(bounds_s)):
            owners[first:last] = index
        segments = []
        for owner, group in groupby(range(len(owners)), owners.__getitem__):
            intervals = list(group)
            times = {"start": float(borders_s[intervals[0]]), "end": float(borders_s[intervals[-1] + 1])}
            if owner >= 0:
                segments.append(layers[owner].model_copy(update=times))
        return segments

    def _find_uncertain_ranges(self, evidence: FloatArray) -> list[UncertainRange]:
        """Ranks windows by the margin of their best class, which is also small if they are unfamiliar."""
        ranked = np.sort(np.pad(evidence, ((0, 0), (1, 0))), axis=1)
        margins, best = ranked[:, -1] - ranked[:, -2], evidence.argmax(1)
        is_free = np.ones(len(evidence), np.bool_)
        for example in self._list_own_examples():
            is_free &= _compute_overlaps_s(self._bounds_s, example) < _TIME_TOLERANCE_S
        ranges: list[UncertainRange] = []
        while is_free.any() and len(ranges) < MAX_UNCERTAIN_COUNT:
            center = int(np.where(is_free, margins, np.inf).argmin())
            nearby = np.arange(max(center - 1, 0), min(center + 2, len(evidence)))
            is_similar = (best[nearby] == best[center]) & (margins[nearby] < margins[center] + 0.1)
            rows = nearby[is_free[nearby] & is_similar]
            is_free[nearby] = False
            label = self.label_set.resolve(self.label_set.classes[best[center]])
            start_s, end_s = self._bounds_s[rows[0], 0], self._bounds_s[rows[-1], 1]
            ranges.append(UncertainRange(start=start_s, end=end_s, label=label))
        return ranges


def _to_bounds(windows: Sequence[EmbeddedWindow]) -> NDArray[np.float64]:
    return np.array([(window.start, window.end) for window in windows]).reshape(-1, 2)


def _compute_overlaps_s(bounds_s: NDArray[np.float64], span: TimeRange) -> NDArray[np.float64]:
    return (np.minimum(bounds_s[:, 1], span.end) - np.maximum(bounds_s[:, 0], span.start)).clip(0)


def _decode_prompt_embeddings(windows: Sequence[EmbeddedWindow], size: int) -> FloatArray:
    try:
        embeddings = np.stack(
            [decode_embedding(each.prompt_embedding or "").reshape(size) for each in windows]
        )
        return np.asarray_chkfinite(embeddings, np.float32)
    except ValueError as error:
        raise InputError(
            "A `prompt_embedding` is malformed. Send it exactly as /predict returned it.", "invalid_embedding"
        ) from error

"""The I/O-free core of the pipeline: windows and network outputs go in, and events come out."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from mcn.model.errors import MCNError, ModelError
from mcn.model.gaze import GazeTrack
from mcn.model.inference.gaze import (
    BlinkInterpolator,
    GazeSamples,
    compute_gaze_confidence,
    compute_gaze_points,
    detect_prior,
    interpolate_gaze,
)
from mcn.model.inference.segmentation import Segmenter, compute_null_threshold, create_prompt_segmenter
from mcn.model.inference.windowing import Window
from mcn.model.options import PredictionOptions
from mcn.model.results import DECIMALS, Action, Chunk, LabelProbability
from mcn.model.runtime.base import FloatArray, NetworkInput, NetworkOutput
from mcn.model.schemas import EndEvent, ModelInfo, StartEvent, VideoMetadata
from mcn.model.spec import ModelSpec

_TOP_COUNT = 5  # labels in each ranking of a chunk
# Validating a whole list is faster than constructing each entry.
_ACTIONS, _PROBABILITIES = TypeAdapter(list[Action]), TypeAdapter(list[LabelProbability])


def apply_temperature(likelihoods: FloatArray, temperature: float) -> FloatArray:
    """Applies temperature scaling along the last axis, and normalizes. Zeros stay zero."""
    relative = likelihoods.astype(np.float64) / likelihoods.max(axis=-1, keepdims=True)
    scaled = relative ** (1 / temperature)
    return (scaled / scaled.sum(axis=-1, keepdims=True)).astype(np.float32)


class Distributions(NamedTuple):
    """Probabilities over the allowed actions, the verbs and the nouns. The last two may be empty."""

    actions: NDArray[np.float64]
    verbs: NDArray[np.float64]
    nouns: NDArray[np.float64]


class WindowScores(NamedTuple):
    points: FloatArray  # (24, 2), the gaze of each slot
    prior: NDArray[np.bool_]  # for each slot
    evidence: FloatArray  # the segmenter's input: probabilities among all labels, with zeros if not allowed
    distributions: Distributions


class WindowScorer:
    """Applies the options and the model's calibration to single windows. It keeps no state between them."""

    def __init__(self, spec: ModelSpec, options: PredictionOptions) -> None:
        self._spec, self._prompts = spec, options.prompts
        self._action, self._allowed = options.build_masks(spec)

    def build_input(
        self, frames: NDArray[np.uint8], gaze: FloatArray, measured: NDArray[Any]
    ) -> NetworkInput:
        """Returns the network's input. `measured` is nonzero for the slots of `gaze` that hold a sample."""
        # The network sees every label: restricting it would normalize away the evidence against the allowed.
        allowed = np.ones_like(self._allowed)
        return NetworkInput(frames, gaze, measured.astype(np.float32), self._action, allowed)

    def score(self, output: NetworkOutput) -> WindowScores:
        """Calibrates one window's output. Raises ModelError if it is not finite."""
        calibration = self._spec.calibration
        points = compute_gaze_points(output.gaze_map, "centre")
        if not (np.isfinite(points).all() and output.likelihoods.sum() > 0):
            raise ModelError("The model's output is not finite. Try another device or precision.")
        if calibration.point == "peak":
            points = compute_gaze_points(output.gaze_map, "peak")
        evidence, actions = self._score_actions(output)
        distributions = Distributions(
            actions.astype(np.float64),
            _calibrate_optional(output.verb_likelihoods, calibration.verb_temperature),
            _calibrate_optional(output.noun_likelihoods, calibration.noun_temperature),
        )
        prior = detect_prior(output.gaze_map, output.likelihoods, self._spec.current_recipe)
        return WindowScores(points, prior, evidence, distributions)

    def create_segmenter(self) -> Segmenter:
        """Returns a new segmenter for the `evidence` of consecutive windows."""
        if self._prompts:
            return create_prompt_segmenter(self._spec, self._prompts)
        return Segmenter(self._spec, compute_null_threshold(self._spec, int(self._allowed.sum())))

    def build_rankings(self, distributions: Distributions, count: int | None) -> dict[str, Any]:
        """Returns the `actions`, `verbs` and `nouns` fields of an event, with `count` entries each."""
        spec, (actions, verbs, nouns) = self._spec, distributions
        labels = self._prompts or spec.labels
        return {
            "actions": _ACTIONS.validate_python(_rank_labels(labels, actions, count)),
            "verbs": _PROBABILITIES.validate_python(_rank_labels(spec.verbs, verbs, count)),
            "nouns": _PROBABILITIES.validate_python(_rank_labels(spec.nouns, nouns, count)),
        }

    def _score_actions(self, output: NetworkOutput) -> tuple[FloatArray, FloatArray]:
        """Returns the segmenter's evidence, and the probabilities among the allowed labels or the prompts."""
        if self._prompts:
            assert output.prompt_likelihoods is not None, "The driver must call `apply_prompts`."
            return output.prompt_likelihoods, apply_temperature(output.prompt_likelihoods[:-1], 1)
        temperature = self._spec.calibration.temperature
        actions = apply_temperature(output.likelihoods, temperature)
        if self._allowed.all():
            return actions, actions
        # The floor handles allowed labels that all underflowed to zero.
        floored = np.maximum(output.likelihoods, np.finfo(np.float32).tiny)
        return actions * self._allowed, apply_temperature(floored * self._allowed, temperature)


class _WindowResult(NamedTuple):
    window: Window
    gaze: GazeSamples
    scores: WindowScores
    embedding: FloatArray | None
    prompt_embedding: FloatArray | None


class PredictionSession:
    """Post-processes one video.

    A driver calls `start`, then `build_input` and `push` for each window in order, then `end`. Chunks lag
    by one window, because a window's label and boundary frames depend on the next window.
    """

    def __init__(self, spec: ModelSpec, options: PredictionOptions | None = None) -> None:
        options = options or PredictionOptions()
        self._spec, self._track = spec, options.gaze or GazeTrack.from_samples([], [])
        self._keep_heatmaps = options.heatmap != "none"
        self._keep_prompt_embeddings = options.prompt_embeddings
        self._blinks = BlinkInterpolator(self._track)
        self._scorer = WindowScorer(spec, options)
        self._segmenter = self._scorer.create_segmenter()
        self._video = VideoMetadata(width=0, height=0, duration=None)
        self._previous_gaze: GazeSamples | None = None
        self._pending: _WindowResult | None = None
        self._sums: Distributions | None = None
        self._frame_count, self._end_s = 0, 0.0  # of the chunks returned so far

    def start(self, model_version: str, video: VideoMetadata) -> StartEvent:
        """Records the video's header, and returns the first event."""
        self._video = video
        return StartEvent(model=ModelInfo(name=self._spec.name, version=model_version), video=video)

    def build_input(self, window: Window) -> NetworkInput:
        """Returns the network's input for `window`. It may be called ahead of `push`."""
        return self._scorer.build_input(window.frames, *self._track.sample_at(window.slot_times_s))

    def push(self, window: Window, output: NetworkOutput) -> Chunk | None:
        """Adds a window's output. Returns the previous window's chunk, or None for the first window."""
        scores = self._scorer.score(output)
        gaze = GazeSamples(window.slot_times_s, output.gaze_map, scores.points)
        embeddings = output.embedding, output.prompt_embedding if self._keep_prompt_embeddings else None
        copies = (None if each is None else each.copy() for each in embeddings)  # A view retains its batch.
        return self._advance(_WindowResult(window, gaze, scores, *copies))

    def end(self, error: MCNError | None = None) -> list[Chunk | EndEvent]:
        """Returns the last chunk, if any, and the end event. With `error`, the result is marked partial."""
        chunk = self._advance(None)
        width, height = self._video.width, self._video.height
        means = self._sums and Distributions(*(total / (total.sum() or 1) for total in self._sums))
        event = EndEvent(
            complete=error is None,
            video=VideoMetadata(width=width, height=height, frames=self._frame_count, duration=self._end_s),
            error=None if error is None else {"code": error.code, "detail": str(error)},
            **(self._scorer.build_rankings(means, None) if means else {"actions": []}),
        )
        return [chunk, event] if chunk else [event]

    def _advance(self, following: _WindowResult | None) -> Chunk | None:
        """Builds the pending window's chunk, and makes `following` the pending window."""
        current, self._pending = self._pending, following
        if current is None:
            return None
        window, distributions = current.window, current.scores.distributions
        times_s = window.times_s
        next_gaze, next_evidence = (following.gaze, following.scores.evidence) if following else (None, None)
        heatmaps, points = interpolate_gaze(times_s, current.gaze, self._previous_gaze, next_gaze)
        blink_points, in_blink = self._blinks.interpolate(times_s)
        measured_points, measured = self._track.sample_at(times_s)
        points = np.select([measured[:, None], in_blink[:, None]], [measured_points, blink_points], points)
        nearest_slots = np.abs(times_s[:, None] - window.slot_times_s).argmin(axis=1)
        start_s, end_s = np.round([window.start_s, window.end_s], DECIMALS).tolist()
        segments = self._segmenter.add_window(current.scores.evidence, next_evidence, start_s, end_s)
        segment = self._segmenter.current_segment

        self._previous_gaze, self._end_s = current.gaze, end_s
        self._sums = Distributions(*map(np.add, self._sums, distributions)) if self._sums else distributions
        self._frame_count += len(times_s)
        return Chunk(
            first_index=window.first_index,
            times_s=times_s.round(DECIMALS),
            gaze=points.astype(np.float64).round(DECIMALS),
            confidence=compute_gaze_confidence(heatmaps, points).astype(np.float64).round(DECIMALS),
            measured=measured,
            prior=current.scores.prior[nearest_slots] & ~measured & ~in_blink,
            heatmaps=heatmaps if self._keep_heatmaps else np.empty((len(times_s), 0, 0), np.float32),
            start_s=start_s,
            end_s=end_s,
            label=segment.label,
            segments=segments,
            open_segment=segment if following else None,
            embedding=current.embedding,
            prompt_embedding=current.prompt_embedding,
            **self._scorer.build_rankings(distributions, _TOP_COUNT),
        )


def _calibrate_optional(likelihoods: FloatArray | None, temperature: float) -> NDArray[np.float64]:
    return np.array([] if likelihoods is None else apply_temperature(likelihoods, temperature), np.float64)


def _rank_labels(
    labels: Sequence[str], probabilities: NDArray[np.float64], count: int | None
) -> list[dict[str, Any]]:
    order = np.argsort(-probabilities, kind="stable")[:count]
    rounded = probabilities[order].round(DECIMALS + 2).tolist()
    return [
        {"id": index, "label": labels[index], "probability": probability}
        for index, probability in zip(order.tolist(), rounded, strict=True)
    ]

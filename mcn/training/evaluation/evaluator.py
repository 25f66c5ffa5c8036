"""Runs examples through the serving pipeline, and keeps their scores but not their heatmaps."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

from mcn.model.dataset.examples import Example, ImageExample, get_time_range, open_example, sample_gaze
from mcn.model.errors import InputError
from mcn.model.grouping import group_by
from mcn.model.inference.session import PredictionSession
from mcn.model.inference.windowing import WINDOW_S, Window, read_windows
from mcn.model.labels import split_label
from mcn.model.options import PredictionOptions
from mcn.model.predictor import run_network
from mcn.model.results import Chunk, Segment
from mcn.model.runtime.base import NetworkOutput, Runtime
from mcn.model.spec import Calibration, ModelSpec
from mcn.training.evaluation.metrics import Array, ClassPredictions, GazeScores

_MAX_THREADS = 3  # so that decoding and scoring overlap the network, whose calls are serialized
_MAX_CONCURRENT_CASES = 24  # over all threads; one output of `paper` takes 22 MB
_PREVIEW_SIZE = (32, 32)


class Head(NamedTuple):
    """A classifier of the network, by its fields in `NetworkOutput`, `ModelSpec` and `Calibration`."""

    output: str
    classes: str
    temperature: str


ACTION = Head("likelihoods", "labels", "temperature")
VERB = Head("verb_likelihoods", "verbs", "verb_temperature")
NOUN = Head("noun_likelihoods", "nouns", "noun_temperature")
HEADS = (ACTION, VERB, NOUN)


class GazeOutputSelector(NamedTuple):
    """One way to derive gaze from the network's output. Several selectors share one run."""

    source: Literal["gaze_map", "saliency_map", "action_map"] = "gaze_map"
    point: Literal["centre", "peak"] | None = None  # None for the model's own choice


SERVED = GazeOutputSelector()
SALIENCY = GazeOutputSelector("saliency_map")
ACTION_BASED = GazeOutputSelector("action_map")


@dataclass(frozen=True, eq=False)
class EvaluationCase:
    example: Example
    selectors: Sequence[GazeOutputSelector] = (SERVED,)
    options: PredictionOptions = field(default_factory=PredictionOptions)


class FramePreview(NamedTuple):
    """What the report needs to draw one frame."""

    time_s: float
    heatmap: Array
    predicted: Array
    measured: Array
    error_deg: float


@dataclass(frozen=True)
class ExampleResult:
    example: Example
    targets: Mapping[Head, int]  # the index of the true class, for each head that has it
    probabilities: Mapping[Head, Array]  # (windows, classes), before calibration
    segments: list[Segment]
    gaze: Mapping[GazeOutputSelector, GazeScores]  # empty without a fixation
    preview: FramePreview | None  # a frame whose error is typical of the example

    @property
    def wearer(self) -> str | None:
        return self.example.wearer

    @property
    def window_count(self) -> int:
        return len(self.probabilities[ACTION])

    @property
    def is_other_action(self) -> bool:
        """Whether the example has an action that is not among the model's labels."""
        return self.example.action is not None and ACTION not in self.targets

    @property
    def is_null(self) -> bool:
        return not any(segment.label for segment in self.segments)


Results = Sequence[ExampleResult]


def filter_by_target(results: Results, head: Head = ACTION) -> list[ExampleResult]:
    return [result for result in results if head in result.targets]


def count_windows(results: Results) -> NDArray[np.int_]:
    return np.array([result.window_count for result in results])


def stack_windows(results: Results, head: Head) -> ClassPredictions:
    """Return an uncalibrated row for each window. The target is -1 where `head` lacks the true class."""
    targets = np.repeat([result.targets.get(head, -1) for result in results], count_windows(results))
    return ClassPredictions(np.concatenate([result.probabilities[head] for result in results]), targets)


def collect_window_predictions(
    results: Results, calibration: Calibration, head: Head = ACTION
) -> ClassPredictions:
    return stack_windows(results, head).calibrate(getattr(calibration, head.temperature))


def collect_example_predictions(
    results: Results, calibration: Calibration, head: Head = ACTION
) -> ClassPredictions:
    return collect_window_predictions(results, calibration, head).average_rows(count_windows(results))


def collect_gaze_scores(results: Results, selector: GazeOutputSelector = SERVED) -> GazeScores:
    return GazeScores.concatenate([result.gaze[selector] for result in results if result.gaze])


def subsample_examples(examples: Sequence[Example], max_windows: int) -> list[Example]:
    """Return all the examples if they fit `max_windows`, or else a seeded sample with long ones cropped."""
    if sum(map(_estimate_window_count, examples)) <= max_windows:
        return list(examples)
    max_length = max(max_windows // len(examples), max_windows // 100, 1)
    order = np.random.default_rng(0).permutation(len(examples))
    shuffled = [_crop_to_center(examples[index], max_length) for index in order]
    totals = np.cumsum([_estimate_window_count(example) for example in shuffled])
    return shuffled[: np.searchsorted(totals, max_windows, side="right")]


def _estimate_window_count(example: Example) -> int:
    if isinstance(example, ImageExample):
        return 1
    return max(round((example.end_s - example.start_s) / WINDOW_S), 1)


def _crop_to_center(example: Example, window_count: int) -> Example:
    if isinstance(example, ImageExample) or _estimate_window_count(example) <= window_count:
        return example
    start_s = (example.start_s + example.end_s - window_count * WINDOW_S) / 2
    return replace(example, start_s=start_s, end_s=start_s + window_count * WINDOW_S)


def evaluate_examples(
    runtime: Runtime,
    examples: Sequence[Example],
    selectors: Sequence[GazeOutputSelector] = (SERVED,),
    title: str = "Scoring",
) -> list[ExampleResult]:
    """Score each example without guidance. `runtime.run` is called from several threads."""
    cases = [EvaluationCase(example, selectors) for example in examples]
    results = evaluate_cases(runtime, cases, title)
    return [results[case] for case in cases]


def evaluate_cases(
    runtime: Runtime, cases: Iterable[EvaluationCase], title: str
) -> dict[EvaluationCase, ExampleResult]:
    """Score each case. Cases on the same frames share their decoding and, on a CPU, their encoding."""
    groups = group_by(cases, lambda case: (case.example.path, get_time_range(case.example)))
    console = Console(stderr=True)
    max_group_size = max(map(len, groups.values()), default=1)
    pool = ThreadPoolExecutor(min(max(_MAX_CONCURRENT_CASES // max_group_size, 1), _MAX_THREADS))
    try:
        results = pool.map(lambda group: _evaluate_group(runtime, group), groups.values())
        tracked = track(
            results, title, len(groups), console=console, transient=True, disable=not console.is_terminal
        )
        return {case: result for group in tracked for case, result in group.items()}
    finally:
        pool.shutdown(cancel_futures=True)


def _evaluate_group(runtime: Runtime, cases: Sequence[EvaluationCase]) -> dict[EvaluationCase, ExampleResult]:
    example, scorers = cases[0].example, {case: _CaseScorer(runtime.spec, case) for case in cases}
    with open_example(example) as video:
        windows = read_windows(video, runtime.spec.geometry, *get_time_range(example))
        sessions = [scorer.primary.session for scorer in scorers.values()]
        with closing(run_network(runtime, windows, sessions)) as results:
            for window, outputs in results:
                for scorer, output in zip(scorers.values(), outputs, strict=True):
                    scorer.add_window(window, output)
        return {case: scorer.build_result() for case, scorer in scorers.items()}


def _find_targets(spec: ModelSpec, action: str | None) -> dict[Head, int]:
    names = {ACTION: action}
    if parts := split_label(action or ""):
        names |= {VERB: parts.verb, NOUN: parts.nouns[0]}
    classes = {head: getattr(spec, head.classes) for head in names}
    return {head: classes[head].index(name) for head, name in names.items() if name in classes[head]}


class _CaseScorer:
    """Accumulates the result of one case, window by window."""

    def __init__(self, spec: ModelSpec, case: EvaluationCase) -> None:
        self._example, self._targets = case.example, _find_targets(spec, case.example.action)
        selectors = case.selectors[:1] if case.example.gaze is None else case.selectors
        self._gaze_scorers = {selector: _GazeScorer(spec, case, selector) for selector in selectors}
        self.primary = self._gaze_scorers[selectors[0]]
        self._probabilities: dict[Head, list[Array]] = {h: [] for h in HEADS if getattr(spec, h.classes)}

    def add_window(self, window: Window, output: NetworkOutput) -> None:
        for head, rows in self._probabilities.items():
            rows.append(getattr(output, head.output).copy())  # A view would keep its batch in memory.
        for scorer in self._gaze_scorers.values():
            scorer.add_window(window, output)

    def build_result(self) -> ExampleResult:
        if not self._probabilities[ACTION]:
            raise InputError("There are no frames between the example's start and end.")
        for scorer in self._gaze_scorers.values():
            scorer.end_session()
        scorers = self._gaze_scorers.items()
        gaze = {selector: GazeScores.concatenate(each.scores) for selector, each in scorers if each.scores}
        mean_deg = next(iter(gaze.values())).compute_errors_deg().mean() if gaze else 0
        preview = min(self.primary.previews, key=lambda each: abs(each.error_deg - mean_deg), default=None)
        probabilities = {head: np.stack(rows) for head, rows in self._probabilities.items()}
        return ExampleResult(
            self._example, self._targets, probabilities, self.primary.segments, gaze, preview
        )


class _GazeScorer:
    """Drives a prediction session with the gaze map that `selector` names, and scores its chunks."""

    def __init__(self, spec: ModelSpec, case: EvaluationCase, selector: GazeOutputSelector) -> None:
        calibration = spec.calibration.model_copy(update={"point": selector.point or spec.calibration.point})
        self.session = PredictionSession(spec.model_copy(update={"calibration": calibration}), case.options)
        self.scores: list[GazeScores] = []
        self.previews: list[FramePreview] = []
        self.segments: list[Segment] = []
        self._example, self._source = case.example, selector.source

    def add_window(self, window: Window, output: NetworkOutput) -> None:
        if chunk := self.session.push(window, output._replace(gaze_map=getattr(output, self._source))):
            self._score_chunk(chunk)

    def end_session(self) -> None:
        for event in self.session.end():
            if isinstance(event, Chunk):
                self._score_chunk(event)

    def _score_chunk(self, chunk: Chunk) -> None:
        self.segments += chunk.segments
        measured, mask = sample_gaze(self._example, chunk.times_s, fixations_only=True)
        mask &= ~chunk.measured  # Gaze that was given is not a prediction.
        if not mask.any():
            return
        maps = chunk.heatmaps[mask]
        scores = GazeScores.from_maps(measured[mask], chunk.gaze[mask], chunk.confidence[mask], maps)
        self.scores.append(scores)
        i = len(maps) // 2
        heatmap = cv2.resize(maps[i], _PREVIEW_SIZE, interpolation=cv2.INTER_AREA)
        error_deg = scores.compute_errors_deg()[i]
        self.previews.append(
            FramePreview(chunk.times_s[mask][i], heatmap, scores.predicted[i], scores.measured[i], error_deg)
        )

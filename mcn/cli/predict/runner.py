"""Predicts a batch of videos, a few at a time. A failed video does not stop the others."""

import errno
import hashlib
import threading
from collections import Counter
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import typer

from mcn.cli.predict.display import ProgressDisplay, format_summary
from mcn.cli.predict.inputs import Inputs, find_inputs
from mcn.cli.predict.outputs import (
    FileState,
    OutputName,
    VideoOutputs,
    create_temporary_directory,
    remove_stale_directories,
)
from mcn.model.errors import InputError, MCNError, ModelError
from mcn.model.exporters.provenance import PARTIAL_PREFIX, ResultProvenance
from mcn.model.exporters.registry import EXPORTERS, select_heatmap_format
from mcn.model.gaze.recording_directory import find_video_parts
from mcn.model.gaze.synchronization import VideoGaze, estimate_offset
from mcn.model.inference.chapters import ChapteredRecording
from mcn.model.inference.sources import VideoSource
from mcn.model.options import PredictionOptions, find_label_index
from mcn.model.prediction import Prediction
from mcn.model.predictor import BasePredictor, GazeOffset, Predictor, load_gaze, load_model
from mcn.model.prompts import apply_prompts
from mcn.model.results import Chunk
from mcn.model.runtime import Device
from mcn.model.runtime.batching import BatchingRuntime
from mcn.model.schemas import StartEvent
from mcn.model.storage.files import compute_fingerprint
from mcn.model.system import get_cpu_count
from mcn.model.video.container import open_file
from mcn.model.video.image_sequence import ImageSequence, order_images

_MIN_CONCURRENCY = 2  # One video is opened and decoded while the network runs on the other.
_MAX_CONCURRENCY = 16
_REMOTE_CONCURRENCY = 4
_MAX_RESTARTS = 3  # of a video whose model or requested formats changed while it was predicted
_DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_FATAL_CODES = ("unknown_label", "action_not_supported")
_RESUME_HINT = "Finished files are kept, and the same command resumes the job."


@dataclass(frozen=True)
class BatchOptions:
    prediction: PredictionOptions
    output_directory: Path | None
    suffixes: frozenset[str]  # of the files to write
    gaze_path: Path | None
    own_gaze: bool
    model: str
    device: Device
    server: str | None
    gaze_offset: GazeOffset
    image_fps: float | None = None  # if set, the images of each directory are one video


class VideoResult(NamedTuple):
    prediction: Prediction
    mean_gaze: list[float]
    output_name: OutputName | None = None


def run_batch(paths: list[Path], options: BatchOptions) -> bool:
    """Predict the videos under `paths`, and return whether all were read completely.

    Raises:
        MCNError: An error affects the whole batch.
    """
    inputs = find_inputs(paths, options.own_gaze, images_are_frames=bool(options.image_fps))
    skipped = ", ".join(f"{reason}: {count}" for reason, count in inputs.skipped.items())
    skipped_note = skipped and f" Skipped {skipped}."
    if not inputs.videos:
        raise InputError(" ".join(["No videos were found.", *inputs.errors]) + skipped_note)
    if options.gaze_path and (video_count := len(inputs.videos)) > 1:
        raise InputError(f"--gaze applies to one video, but there are {video_count}. Use --own-gaze.")
    if root := options.output_directory:
        try:
            root.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"Cannot create the directory {root}: {error.strerror}.") from error
        remove_stale_directories({root, *(root / subdirectory for subdirectory in inputs.videos.values())})

    runner = BatchRunner(inputs, options)
    outcomes = runner.run()
    runner.display.log(", ".join(f"{count} {name}" for name, count in outcomes.items()) + f".{skipped_note}")
    return not outcomes["failed"] and not outcomes["partial"]


class BatchRunner:
    def __init__(self, inputs: Inputs, options: BatchOptions) -> None:
        self._inputs, self._options, self.display = inputs, options, ProgressDisplay(list(inputs.videos))
        self._stem_counts = Counter((parent, path.stem.casefold()) for path, parent in inputs.videos.items())
        self._cancelled, self._resources = threading.Event(), ExitStack()
        self._predictor = self._open_predictor()

    def run(self) -> Counter[str]:
        """Predict every video, and return the number of videos with each outcome."""
        outcomes, unavailable_count = Counter(finished=0), 0
        for message in self._inputs.notes:
            self.display.log(message)
        for message in self._inputs.errors:
            self.display.log(f"Failed: {message}")
            outcomes["failed"] += 1
        concurrency = _choose_concurrency(self._predictor)
        with self.display.progress, ThreadPoolExecutor(concurrency) as pool, self._resources:
            try:
                futures = {pool.submit(self._process_video, video): video for video in self._inputs.videos}
                for future in as_completed(futures):
                    video = futures.pop(future)
                    outcome = self._report_outcome(video, future)
                    outcomes[outcome] += 1
                    is_unavailable = getattr(future.exception(), "code", None) == "server_unavailable"
                    unavailable_count = unavailable_count + 1 if is_unavailable else 0
                    if unavailable_count > concurrency:
                        raise MCNError(f"The server has stopped responding. {_RESUME_HINT}")
                    self.display.finish_video(video, was_processed=outcome == "finished")
            finally:
                self._cancelled.set()
                pool.shutdown(wait=False, cancel_futures=True)
        return outcomes

    def _open_predictor(self) -> BasePredictor:
        """Load the model or connect to the server, and validate the labels before any video is read."""
        options = self._options.prediction
        if not self._options.server:
            predictor = load_model(self._options.model, self._options.device)
            options.build_masks(predictor.runtime.spec)
            apply_prompts(predictor.runtime, options)  # A download precedes the progress display.
            return Predictor(BatchingRuntime(predictor.runtime))

        from mcn.service.client import Client

        client = self._resources.enter_context(Client(self._options.server))
        for name in filter(None, [options.action, *(options.labels or [])]):
            find_label_index(name, client.labels)
        return client

    def _get_source(self, video: Path) -> VideoSource:
        images = self._inputs.images.get(video)
        return order_images(images, self._options.image_fps) if images else video

    def _process_video(self, video: Path) -> VideoResult | None:
        """Predict `video` and write its files. Return None if they are up to date."""
        if video not in self._inputs.images:
            open_file(video).close()
        options = self._load_options(video)
        for _ in range(_MAX_RESTARTS):
            try:
                return self._write_outputs(video, options)
            except MCNError as error:
                if error.code != "results_changed":
                    raise
        raise MCNError("The model or the output files kept changing. Run the command again.")

    def _load_options(self, video: Path) -> PredictionOptions:
        gaze_path = video.parent if self._options.own_gaze else self._options.gaze_path
        if self._options.own_gaze and video not in [part.video for part in find_video_parts(video.parent)]:
            raise InputError("This is not its directory's scene video. Name its gaze file with --gaze.")
        if gaze_path is None:
            return self._options.prediction
        offset, source = self._options.gaze_offset, self._get_source(video)
        gaze = load_gaze(gaze_path, source, None, offset)
        if offset == "auto":
            result = "unknown, so none is applied" if gaze.offset_s is None else f"{gaze.offset_s:+.3f} s"
            self.display.log(f"{video}: the gaze offset is {result}.")
        elif offset is None:
            estimate = estimate_offset([VideoGaze(source, gaze)])
            if estimate and estimate.status == "offset":
                self.display.log(
                    f"Warning: {video}: the gaze offset is {estimate.offset_s:+.3f} s (reliability "
                    f"{estimate.reliability:.1f}). It is not applied. Add --gaze-offset auto to apply it."
                )
        return replace(self._options.prediction, gaze=gaze)

    def _write_outputs(self, video: Path, options: PredictionOptions) -> VideoResult | None:
        if self._options.output_directory is None:
            return self._predict_video(video, options, {})
        subdirectory = self._inputs.videos[video]
        outputs = VideoOutputs(
            video,
            self._options.output_directory / subdirectory,
            self._options.suffixes,
            _hash_options(options, self._inputs.chapters.get(video, []), self._get_source(video)),
            has_unique_stem=self._stem_counts[subdirectory, video.stem.casefold()] == 1,
        )
        if not (suffixes := outputs.plan(self._predictor.model.version).suffixes):
            return None
        video_state = FileState.from_path(video, self._check_cancelled)
        with create_temporary_directory(outputs.directory) as directory:
            paths = {suffix: directory / f"output.{suffix}" for suffix in sorted(suffixes)}
            prediction, mean_gaze, _ = self._predict_video(video, options, paths)
            provenance = ResultProvenance.from_prediction(prediction)
            output_name = outputs.commit(paths, video_state, provenance, prediction.complete)
        return VideoResult(prediction, mean_gaze, output_name)

    def _predict_video(self, video: Path, options: PredictionOptions, paths: dict[str, Path]) -> VideoResult:
        """Pass the events of `video` to the exporter of each suffix in `paths`."""
        exporters = [exporter for exporter in EXPORTERS if exporter.suffix in paths]
        options, gaze_sum = replace(options, heatmap=select_heatmap_format(exporters)), np.zeros(2)
        iter_events, source = self._predictor.iter_events, self._get_source(video)
        recording = ChapteredRecording(files) if (files := self._inputs.chapters.get(video)) else None
        events = recording.iter_events(iter_events, options) if recording else iter_events(source, options)
        with closing(events), ExitStack() as stack:
            start = next(events)
            assert isinstance(start, StartEvent)
            prediction = Prediction(start, source, options, keep_frames=False)
            prediction.chapters = recording.chapters if recording else ()
            directory = (self._options.output_directory or Path()) / self._inputs.videos[video]
            writers = [stack.enter_context(e.open(paths[e.suffix], prediction, directory)) for e in exporters]
            for event in events:
                self._check_cancelled()
                prediction.add_event(event)
                if isinstance(event, Chunk):
                    for write_chunk in writers:
                        write_chunk(event)
                    gaze_sum += event.gaze.sum(axis=0)
                    self.display.update_video(video, event.end_s / (start.video.duration or np.inf))
            if prediction.error and not prediction.video.frames:
                raise InputError(prediction.error["detail"])
        return VideoResult(prediction, (gaze_sum / (prediction.video.frames or 1)).tolist())

    def _check_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise CancelledError

    def _report_outcome(self, video: Path, future: Future[VideoResult | None]) -> str:
        """Print the result of `video`, and return the name of its outcome."""
        output_directory = self._options.output_directory
        try:
            result = future.result()
        except Exception as error:
            if isinstance(error, ModelError) or getattr(error, "code", None) in _FATAL_CODES:
                raise MCNError(f"{video}: {error} {_RESUME_HINT if output_directory else ''}") from error
            if getattr(error, "errno", None) in _DISK_FULL_ERRNOS:
                raise MCNError(f"The disk that holds {output_directory} is full. {_RESUME_HINT}") from error
            cause = error if isinstance(error, MCNError | OSError) else repr(error)
            self.display.log(f"Failed: {video}: {cause}")
            return "failed"

        if result is None:
            return "done before"
        prediction, mean_gaze, name = result
        if name is None:
            typer.echo(format_summary(video, prediction, mean_gaze))
        if prediction.error:
            hint = f" The decoded frames are in {name.get_path(PARTIAL_PREFIX + '*')}." if name else ""
            self.display.log(f"Partial: {video}: {prediction.error['detail']}{hint}")
            return "partial"
        if name:
            self.display.log(f"{video} -> {name.get_path('*')}")
        return "finished"


def _choose_concurrency(predictor: BasePredictor) -> int:
    """Return how many videos to predict at once. Each has several decoder threads."""
    if not isinstance(predictor, Predictor):
        return _REMOTE_CONCURRENCY
    cores_per_video = 2 if predictor.runtime.device.startswith("cuda") else 4  # The network needs the rest.
    return min(max(get_cpu_count() // cores_per_video, _MIN_CONCURRENCY), _MAX_CONCURRENCY)


def _hash_options(options: PredictionOptions, chapters: list[Path], source: VideoSource) -> str:
    labels = sorted(set(options.labels or ()))
    digest = hashlib.sha256(ascii((options.rotate, options.action, labels)).encode())
    if options.prompts:
        digest.update(ascii(list(options.prompts)).encode())
    if options.gaze:
        digest.update(options.gaze.times_s.tobytes() + options.gaze.xy.tobytes())
    digest.update("".join(map(compute_fingerprint, chapters)).encode())
    if isinstance(source, ImageSequence):
        digest.update(ascii((source.rate, [image.name for image in source.images])).encode())
    return digest.hexdigest()

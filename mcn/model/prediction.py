"""The result for a whole video."""

import os
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import orjson

from mcn.model.errors import InputError
from mcn.model.gaze.alignment import Scene
from mcn.model.gaze.fixations import Fixation, FixationCollector
from mcn.model.inference.sources import VideoSource, open_source
from mcn.model.options import PredictionOptions
from mcn.model.results import Action, Chunk, FramePrediction, GazeSource, LabelProbability, Segment
from mcn.model.runtime.base import FloatArray
from mcn.model.schemas import EndEvent, Event, PredictionSummary, StartEvent, encode_envelope, encode_frames

if TYPE_CHECKING:
    import pandas as pd

_MAX_REPR_SEGMENTS = 10


class Prediction:
    """A video's actions, timeline and gaze, accumulated from its events.

    `model`, `video`, `actions`, `verbs`, `nouns`, `segments` and `frames` are as in the JSON response. With
    `keep_frames=False`, per-frame results are not retained, so memory stays bounded.
    """

    def __init__(
        self, start: StartEvent, source: VideoSource, options: PredictionOptions, keep_frames: bool = True
    ) -> None:
        self.model, self.video, self.source, self.options = start.model, start.video, source, options
        self.chapters: Sequence[tuple[float, Scene]] = ()  # with their starts, if `source` is the first
        self.actions: list[Action] = []
        self.verbs: list[LabelProbability] = []
        self.nouns: list[LabelProbability] = []
        self.segments: list[Segment] = []
        self.chunks: list[Chunk] = []
        self.gaze_source_counts: Counter[GazeSource] = Counter()
        self.complete = False
        self.error: dict[str, Any] | None = None  # with `code` and `detail`, if the video ended early
        self._keep_frames = keep_frames

    def add_event(self, event: Event) -> None:
        """Accumulates the next event."""
        if isinstance(event, Chunk):
            self.segments += event.segments
            self.gaze_source_counts.update(event.sources)
            if self._keep_frames:
                self.chunks.append(event)
        elif isinstance(event, EndEvent):
            self.video, self.complete, self.error = event.video, event.complete, event.error
            self.actions, self.verbs, self.nouns = event.actions, event.verbs, event.nouns

    @cached_property
    def frames(self) -> list[FramePrediction]:
        """One entry for each decoded frame, in display order."""
        return [frame for chunk in self.chunks for frame in chunk.frames]

    @cached_property
    def fixations(self) -> list[Fixation]:
        """The tracker's fixations, or else detected ones, for which the video is decoded again."""
        with open_source(self.source, self.options.rotate) as video:
            collector = FixationCollector(video, self.options.gaze)
            for chunk in self.chunks:
                collector.add(chunk)
        return collector.find_fixations()

    @property
    def heatmaps(self) -> FloatArray:
        """The heatmaps as one (frames, rows, columns) array. Each sums to 1."""
        return np.concatenate([chunk.heatmaps for chunk in self.chunks])

    def to_summary(self) -> PredictionSummary:
        """Returns the fields of the JSON response except `frames`."""
        return PredictionSummary.model_validate(self, from_attributes=True)

    def to_dict(self) -> dict[str, Any]:
        """Returns the JSON response as Python values, with PNG heatmaps if heatmaps were kept."""
        heatmap: Literal["png", "none"] = "none" if self.options.heatmap == "none" else "png"
        head, tail = encode_envelope(self.to_summary())
        return orjson.loads(b"".join([head, *(encode_frames(chunk, heatmap) for chunk in self.chunks), tail]))

    def to_dataframe(self, table: Literal["frames", "segments", "fixations"] = "frames") -> "pd.DataFrame":
        """Returns the rows and columns of the gaze ("frames"), actions ("segments") or fixations table.

        Raises:
            ImportError: pandas is not installed.
        """
        from mcn.model.exporters import csv_writer

        try:
            import pandas as pd
        except ImportError as error:
            raise ImportError("to_dataframe needs pandas. Install it with `pip install pandas`.") from error
        if table == "frames":
            rows = [row for chunk in self.chunks for row in csv_writer.build_gaze_rows(chunk, self.video)]
            return pd.DataFrame(rows, columns=csv_writer.GAZE_COLUMNS)
        if table == "segments":
            rows = csv_writer.build_action_rows(self.segments)
            return pd.DataFrame(rows, columns=csv_writer.ACTION_COLUMNS)
        if table == "fixations":
            return pd.DataFrame(self.fixations, columns=csv_writer.FIXATION_COLUMNS)
        raise InputError(
            f"table must be 'frames', 'segments' or 'fixations', not {table!r}.", "invalid_option"
        )

    def save(
        self,
        directory: str | os.PathLike[str],
        formats: Sequence[str] = ("csv",),
        *,
        name: str | None = None,
    ) -> list[Path]:
        """Writes the files of `mcn predict`, and returns their paths.

        Existing files are never replaced. If files of that name hold other results, the name gets a number.

        Args:
            directory: The output directory, which is created if necessary.
            formats: Any of "csv", "json", "heatmaps", "overlay", "fixations", "eaf", "boris",
                "neon-events" and "parquet".
            name: The start of each file name. The default is the video's stem, or "video" without a path.
        """
        from mcn.model.exporters.registry import save_prediction

        name = name or (self.source.stem if isinstance(self.source, Path) else "video")
        formats = [formats] if isinstance(formats, str) else formats
        return save_prediction(self, Path(directory).expanduser(), name, formats)

    def __repr__(self) -> str:
        video, name = self.video, f" {self.source.name}" if isinstance(self.source, Path) else ""
        sources = ", ".join(f"{count} {source}" for source, count in self.gaze_source_counts.most_common())
        lines = [
            f"<Prediction{name}{'' if self.complete else ' (partial)'}: {video.width}x{video.height}, "
            f"{video.frames} frames, {video.duration or 0:.2f} s, model {self.model.name}",
            f"  gaze: {sources}",
            *(
                f"  {each.start:.2f}-{each.end:.2f} s  "
                + ("(no action)" if each.label is None else f"{each.label} ({each.probability:.2f})")
                for each in self.segments[:_MAX_REPR_SEGMENTS]
            ),
        ]
        if (omitted_count := len(self.segments) - _MAX_REPR_SEGMENTS) > 0:
            lines.append(f"  ... {omitted_count} more segments")
        return "\n".join(lines) + ">"

    def _repr_png_(self) -> bytes | None:
        """Renders sample frames with their results, for Jupyter."""
        from mcn.model.exporters.preview import render_preview

        try:
            return render_preview(self)
        except InputError:  # The video was moved or deleted. Jupyter then shows `repr`.
            return None


class IncompletePredictionError(InputError):
    """A video that could not be read to its end. `prediction` has the results for the frames before that."""

    def __init__(self, prediction: Prediction) -> None:
        assert prediction.error
        super().__init__(prediction.error["detail"], prediction.error["code"])
        self.prediction = prediction

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.prediction,)  # so that it can leave a worker process

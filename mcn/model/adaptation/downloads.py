"""Formats a relabeled timeline, or its examples, as the files of annotation tools."""

from pathlib import Path, PureWindowsPath
from typing import Literal

from mcn.model.adaptation.timeline import AdaptRequest, AdaptResponse
from mcn.model.annotations.manifest import format_manifest
from mcn.model.annotations.resolver import Annotation
from mcn.model.errors import InputError
from mcn.model.exporters.annotation_writers import MediaLink, format_boris_project, format_eaf
from mcn.model.exporters.csv_writer import ACTION_COLUMNS, format_action_rows
from mcn.model.labels import NONE_LABEL
from mcn.model.options import PredictionOptions
from mcn.model.prediction import Prediction
from mcn.model.results import Action
from mcn.model.schemas import StartEvent, VideoMetadata

TimelineFormat = Literal["csv", "eaf", "boris"]


def format_timeline(request: AdaptRequest, response: AdaptResponse, file_format: TimelineFormat) -> bytes:
    """Returns the segments of `response` as the actions table, an ELAN document or a BORIS project."""
    if file_format == "csv":
        return (",".join(ACTION_COLUMNS) + "\r\n" + format_action_rows(response.segments)).encode("utf-8-sig")
    duration_s = request.windows[-1].end if request.windows else 0
    video = VideoMetadata(width=0, height=0, frames=request.video.frames, duration=duration_s)
    prediction = Prediction(StartEvent(model=response.model, video=video), b"", PredictionOptions())
    prediction.segments = list(response.segments)
    prediction.actions = [Action(id=i, label=label, probability=0) for i, label in enumerate(response.labels)]
    media = MediaLink.from_name(PureWindowsPath(request.video.name).name)
    return (format_eaf if file_format == "eaf" else format_boris_project)(prediction, media).encode()


def format_examples(request: AdaptRequest) -> bytes:
    """Returns the examples as a manifest, for a directory that holds their videos."""
    annotations = []
    for index, example in enumerate(request.examples):
        name = request.video.name if example.windows is None else example.video
        if name is None:
            raise InputError(
                f"`examples.{index}` needs `video` to be listed in a manifest.", "invalid_option"
            )
        path, label = Path(PureWindowsPath(name).name), example.label or NONE_LABEL
        annotations.append(Annotation(path, label, None, "train", example.start, example.end))
    return format_manifest(annotations, Path())

"""Converts annotations to training examples, with their measured gaze and object boxes, and back."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mcn.model.annotations.problems import Problems
from mcn.model.annotations.resolver import Annotation
from mcn.model.dataset.examples import Box, Example, ImageExample, VideoExample
from mcn.model.errors import InputError
from mcn.model.gaze import GazeTrack, read_gaze
from mcn.model.gaze.alignment import Scene
from mcn.model.gaze.recording_directory import UnusableGazeError, find_gopro_chapters, has_gaze_marker
from mcn.model.table_reader import read_table

BOX_CORNERS = ("x0", "y0", "x1", "y1")


def build_examples(
    annotations: Sequence[Annotation], directory: Path, problems: Problems, gaze_offset_s: float | None = None
) -> list[Example]:
    """Returns an example for each annotation that has an action or gaze. `directory` may hold boxes.csv.

    `gaze_offset_s` replaces the annotations' offsets. An annotation without one takes its video's.
    """
    boxes = _read_boxes(directory.resolve() / "boxes.csv", problems)
    tracks: dict[tuple[Path, Path, float | None], GazeTrack | None] = {}
    stated_s = {(a.gaze_path, a.path): a.gaze_offset_s for a in annotations if a.gaze_offset_s is not None}
    examples: list[Example] = []
    for item in annotations:
        example: Example
        labels = item.path, item.action, item.wearer, item.split
        if item.scene is None:
            example = ImageExample(*labels, item.gaze_point, item.fixation, tuple(boxes.get(item.path, ())))
        else:
            track = None
            if item.gaze_path:
                offsets_s = gaze_offset_s, item.gaze_offset_s, stated_s.get((item.gaze_path, item.path))
                offset_s = next((each for each in offsets_s if each is not None), None)
                if (key := (item.gaze_path, item.path, offset_s)) not in tracks:
                    tracks[key] = _read_track(item.gaze_path, item.scene, offset_s, item.location, problems)
                track = tracks[key]
            has_gaze = track and track.select_range(item.start_s, item.end_s).valid.any()
            example = VideoExample(*labels, item.start_s, item.end_s, track if has_gaze else None)
        if example.action is None and example.gaze is None:
            problems.warnings.append(f"{item.location} is left out: it has neither an action nor gaze.")
        else:
            examples.append(example)
    return examples


def to_annotation(example: Example) -> Annotation:
    labels = example.path, example.action, example.wearer, example.split
    if isinstance(example, ImageExample):
        return Annotation(*labels, gaze_point=example.gaze, fixation=example.fixation)
    source, offset_s = (example.gaze.source, example.gaze.offset_s) if example.gaze else (None, None)
    return Annotation(*labels, example.start_s, example.end_s, source, gaze_offset_s=offset_s)


def _read_track(
    path: Path, scene: Scene, offset_s: float | None, location: str, problems: Problems
) -> GazeTrack | None:
    try:
        if not path.exists():
            raise UnusableGazeError(f"{path} does not exist.")
        if has_gaze_marker(scene.path):
            raise UnusableGazeError(
                f"{scene.path} is a rendered export, in which the gaze marker may be drawn in. Use the raw "
                "recording or scene.mp4; if this video is clean, rename it."
            )
        track = read_gaze(path, scene, offset_s)
    except UnusableGazeError as error:
        problems.warnings.append(f"{location} has no gaze: {error}")
        return None
    except InputError as error:
        problems.errors.append(f"{location}: {error}")
        return None
    valid = track.select_range(0, scene.duration_s).valid
    if (fraction := valid.sum() / max(len(valid), 1)) < 0.5:
        problems.warnings.append(f"{location}: only {fraction:.0%} of its gaze samples are usable.")
    spans_parts = (track.source and track.source.suffix == ".raw") or find_gopro_chapters(scene.path)[1:]
    if not spans_parts and track.times_s[-1] > scene.duration_s * 1.05 + 2:
        problems.warnings.append(
            f"{location}: the gaze runs to {track.times_s[-1]:.1f} s, but the video to "
            f"{scene.duration_s:.1f} s. If the video's start was trimmed, they are not synchronized."
        )
    return track


def _read_boxes(path: Path, problems: Problems) -> dict[Path, list[Box]]:
    """Returns each image's boxes. They are optional, so an invalid file only adds a warning."""
    if not path.is_file():
        return {}
    try:
        required = ("path", "label", *BOX_CORNERS)
        table = read_table(path, set(required).issubset, ", ".join(required))
        corners = table.parse_matrix(*BOX_CORNERS)
        acted_on = table.parse_flags("acted_on", False).tolist()
        table.raise_first_error()
        if not (usable := (np.abs(corners - 0.5) < 1).all(axis=1)).all():
            raise InputError(f"{table.locate_row(int(usable.argmin()))}: the corners must run from 0 to 1.")
    except InputError as error:
        problems.warnings.append(f"The boxes are not used. {error}")
        return {}
    boxes = defaultdict(list)
    labels = [unicodedata.normalize("NFC", label.casefold()) for label in table.get_cells("label")]
    for image, *box in zip(table.get_cells("path"), labels, acted_on, *corners.T.tolist(), strict=True):
        boxes[image.replace("\\", "/")].append(Box(*box))
    return {path.parent / image: image_boxes for image, image_boxes in boxes.items()}

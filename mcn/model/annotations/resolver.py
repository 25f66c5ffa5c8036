"""Resolves rows against the files on disk: paths, the parts of a recording, and times within each video."""

import json
import math
import os
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePosixPath, PureWindowsPath

import numpy as np
from numpy.typing import NDArray

from mcn.model.annotations.problems import Problems
from mcn.model.annotations.rows import Row
from mcn.model.data_options import Split
from mcn.model.errors import InputError, MCNError
from mcn.model.exporters.csv_writer import unescape_formula
from mcn.model.gaze.alignment import Scene
from mcn.model.gaze.readers.pupil import read_frame_timestamps_ns
from mcn.model.gaze.recording_directory import (
    VideoPart,
    find_gopro_chapters,
    find_video_parts,
    is_recording,
    iter_scenes,
)
from mcn.model.grouping import group_by
from mcn.model.video.container import VIDEO_SUFFIXES
from mcn.model.video.image import IMAGE_SUFFIXES

SPLIT_NAMES: dict[str, Split] = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
IMAGE_SIGNATURES = (b"\xff\xd8", b"\x89PNG")
TIME_TOLERANCE_S = 0.1  # Annotation tools round times, and may count a last frame differently.
MAX_SEARCH_DEPTH = 4  # as in EGTEA/video_clips/cropped_clips/<session>/


class UnusableRowError(InputError):
    """A row that provides no label. It is left out, and the other rows still train."""


@dataclass(frozen=True)
class Annotation:
    """A labeled image, or a labeled time range of one video file, in seconds as a player shows them."""

    path: Path
    action: str | None
    wearer: str | None
    split: Split
    start_s: float = math.nan
    end_s: float = math.nan
    gaze_path: Path | None = None  # a gaze file or recording directory
    gaze_point: tuple[float, float] | None = None
    fixation: bool = True
    scene: Scene | None = None  # None for an image
    location: str = ""  # names its row in messages
    gaze_offset_s: float | None = None  # by which the gaze file's clock is ahead of the video's


def iter_files(root: Path) -> Iterator[Path]:
    """Yields the files up to `MAX_SEARCH_DEPTH` directories below `root`."""
    for directory, subdirectories, names in os.walk(root, followlinks=True):
        depth = len(Path(directory).relative_to(root).parts)
        subdirectories[:] = sorted(subdirectories) if depth < MAX_SEARCH_DEPTH else []
        yield from (Path(directory, name) for name in names)


class Recording:
    """A video file or recording directory, as video parts on one timeline that starts at the first part."""

    def __init__(self, path: Path, problems: Problems, with_later_chapters: bool = False) -> None:
        self.path, self._problems = path, problems
        files = find_gopro_chapters(path) if with_later_chapters else [path]
        parts = find_video_parts(path) if path.is_dir() else [VideoPart(file, None) for file in files]
        self.parts = list(iter_scenes(parts))
        self.duration_s = self.parts[-1][0] + self.parts[-1][1].duration_s
        problems.warnings += [
            f"{scene.path} is cut off or damaged: {scene.duration_s:.2f} s remain."
            for _, scene in self.parts
            if scene.is_truncated
        ]

    @cached_property
    def has_gaze(self) -> bool:
        return is_recording(self.path)

    @cached_property
    def device_start_ns(self) -> int | None:
        """When a native Neon recording started, which is a second or two before its first frame."""
        video = self.parts[0][1].path
        with suppress(OSError, ValueError, KeyError, TypeError):
            if video.with_suffix(".time").is_file():
                return int(json.loads(video.with_name("info.json").read_bytes())["start_time"])
        return None

    @cached_property
    def _frame_boundaries_s(self) -> list[float]:
        frames_s = np.concatenate([start_s + scene.frame_times_s for start_s, scene in self.parts])
        return [*frames_s, self.duration_s]

    @cached_property
    def _device_frames_ns(self) -> list[NDArray[np.int64]]:
        return [read_frame_timestamps_ns(scene, scene.path) for _, scene in self.parts]

    def convert_time(self, value: float, clock: str) -> float:
        """Converts `value` to seconds on the timeline.

        Args:
            clock: 'video' for those seconds, 'frames' for a frame index from 0, 'recording' for
                seconds since the device started recording, or 'device' for the device's nanoseconds.
        """
        if clock not in ("video", "frames", "recording", "device"):
            raise InputError(f"clock is '{clock}'. Use video or recording.")
        if clock == "video" or not 0 <= value < 2**63:
            return value
        if clock == "frames":
            frame_count = len(self._frame_boundaries_s) - 1
            if value > frame_count:
                return value / frame_count * self.duration_s
            return float(self._frame_boundaries_s[int(value)])
        if clock == "recording":
            if self.device_start_ns is None:
                raise InputError(
                    "clock is 'recording', which needs a native Neon recording with its info.json."
                )
            value = min(self.device_start_ns + value * 1e9, 2**62)
        started = (index for index, ns in enumerate(self._device_frames_ns) if (ns[:1] <= value).any())
        start_s, scene = self.parts[index := max(started, default=0)]
        [time_s] = scene.convert_device_times(np.array([int(value)]), self._device_frames_ns[index])
        return max(start_s + float(time_s), 0.0)

    def split_range(self, row: Row) -> list[tuple[Scene, float, float]]:
        """Returns the part, start and end of each piece of the row's time range, on that part's clock."""
        clock = row.clock.lower() or self._select_default_clock(row)
        start_s, end_s = (self.convert_time(value, clock) for value in (row.start, row.end))
        start_s, end_s = self._clip_range(0.0 if math.isnan(start_s) else start_s, end_s, row.location)
        pieces = [
            (scene, max(start_s - offset_s, 0.0), min(end_s - offset_s, scene.duration_s))
            for offset_s, scene in self.parts
        ]
        min_duration_s = min(TIME_TOLERANCE_S, (end_s - start_s) / 2)
        if not (pieces := [piece for piece in pieces if piece[2] - piece[1] > min_duration_s]):
            raise UnusableRowError("it lies in a gap between the recording's parts.")
        return pieces

    def _select_default_clock(self, row: Row) -> str:
        """Returns Neon Player's clock for a Neon recording directory, and otherwise the video's."""
        has_times = not (math.isnan(row.start) and math.isnan(row.end))
        if not (has_times and self.path.is_dir() and self.parts[0][1].path.with_suffix(".time").is_file()):
            return "video"
        if self.device_start_ns is None:
            self._problems.warnings.append(
                f"{self.path} has no info.json, so times count from its first frame. For times noted in "
                "Neon Player, copy that file from the recording. Otherwise add a column 'clock' with 'video'."
            )
            return "video"
        delay_s = (self._device_frames_ns[0][0] - self.device_start_ns) / 1e9
        self._problems.notes.append(
            f"{self.path}: times are read as Neon Player shows them, with the first frame at {delay_s:.2f} "
            "s. For times that count from the first frame, add a column 'clock' with 'video'."
        )
        return "recording"

    def _clip_range(self, start_s: float, end_s: float, location: str) -> tuple[float, float]:
        duration_s = self.duration_s
        if start_s < 0 or end_s < start_s:
            raise InputError(
                f"it runs from {start_s:g} to {end_s:g} s. Times count up from the video's start."
            )
        if end_s > 10 * duration_s + 10:
            raise InputError(
                f"it ends at {end_s:g} s, but the video lasts {duration_s:.2f} s. For other units, use the "
                "names start_ms and end_ms, or start_frame and end_frame, in the header or with --column."
            )
        if start_s == end_s:
            raise UnusableRowError(f"it starts and ends at {start_s:g} s.")
        if start_s >= duration_s:
            raise UnusableRowError(
                f"it starts at {start_s:g} s, beyond the video's end at {duration_s:.2f} s."
            )
        if end_s > duration_s + TIME_TOLERANCE_S:
            message = f"it ends at {end_s:g} s, beyond the video's end, and is cut at {duration_s:.2f} s."
            self._problems.warnings.append(f"{location}: {message}")
        return start_s, end_s if end_s < duration_s else duration_s


class MediaResolver:
    """Finds the files that a table in `directory` names, and opens each recording once."""

    def __init__(self, directory: Path, problems: Problems) -> None:
        self.directory, self._problems = directory.resolve(), problems
        self._recordings: dict[tuple[Path, bool], Recording | str] = {}  # or why it cannot be opened
        self._relocated: dict[Path, PurePosixPath] = {}

    @cached_property
    def _videos_by_stem(self) -> dict[str, list[Path]]:
        videos = (path for path in iter_files(self.directory) if path.suffix.lower() in VIDEO_SUFFIXES)
        return group_by(videos, lambda path: path.stem)

    def find_path(self, cell: str) -> Path:
        """Resolves a path, a path from another computer, or a video's name without its suffix."""
        stated = PurePosixPath(cell.replace("\\", "/"))
        if (path := self.directory / stated).exists():
            return path
        if stated.is_absolute() or PureWindowsPath(cell).is_absolute():
            tails = (self.directory.joinpath(*stated.parts[index:]) for index in range(1, len(stated.parts)))
            if (found := next((tail for tail in tails if tail.exists()), None)) is None:
                raise UnusableRowError(
                    f"{cell} does not exist. If that path is from another computer, put the file beside the "
                    "table."
                )
            if (other := self._relocated.setdefault(found, stated)) != stated:
                raise InputError(f"{other} and {stated} would both be read from {found}. Correct the paths.")
            self._problems.notes.append(f"{cell} is read from {found}.")
            return found
        matches = self._videos_by_stem.get(cell, []) if stated.suffix.lower() not in IMAGE_SUFFIXES else []
        if len(matches) > 1:
            raise InputError(f"'{cell}' could be {matches[0]} or {matches[1]}. Give its path.")
        if not matches:
            raise UnusableRowError(f"{path} does not exist.")
        return matches[0]

    def open_recording(self, path: Path, with_later_chapters: bool = False) -> Recording:
        if (key := (path, with_later_chapters)) not in self._recordings:
            try:
                self._recordings[key] = Recording(path, self._problems, with_later_chapters)
            except MCNError as error:
                self._recordings[key] = f"{path.name}: {error}"
        if isinstance(recording := self._recordings[key], str):
            raise UnusableRowError(recording)
        return recording


def resolve_rows(rows: list[Row], media: MediaResolver, problems: Problems) -> list[Annotation]:
    """Returns the rows' annotations. An empty wearer follows the path, and an empty split the wearer."""
    wearer_by_path = {row.path: row.wearer for row in rows if row.wearer}
    has_several_wearers = len({row.wearer.casefold() for row in rows} - {""}) > 1
    split_by_wearer = {
        row.wearer.casefold(): row.split for row in rows if has_several_wearers and row.wearer and row.split
    }
    spellings: dict[str, str] = {}
    annotations = []
    for row in rows:
        try:
            wearer = row.wearer or wearer_by_path.get(row.path)
            split = row.split or split_by_wearer.get((wearer or "").casefold(), "train")
            if split.lower() not in SPLIT_NAMES:
                raise InputError(f"split is '{split}'. Use train, val or test.")
            if not row.path:
                raise UnusableRowError("it has no path.")
            path, action = media.find_path(row.path), _normalize_label(row.action, spellings)
            labeled = Annotation(path, action, wearer, SPLIT_NAMES[split.lower()], location=row.location)
            if path.suffix.lower() in IMAGE_SUFFIXES:
                annotations.append(_resolve_image(row, labeled, problems))
            else:
                annotations += _resolve_video(row, labeled, media)
        except UnusableRowError as error:
            problems.warnings.append(f"{row.location} is left out: {error}")
        except OSError as error:
            problems.warnings.append(f"{row.location} is left out: {error.filename}: {error.strerror}.")
        except InputError as error:
            problems.errors.append(f"{row.location}: {error}")
    return annotations


def _normalize_label(cell: str, spellings: dict[str, str]) -> str | None:
    """Maps spellings that look the same to the first of them, and removes a spreadsheet's formula escape."""
    label = unescape_formula(re.sub(r"[^\S ]+", " ", cell))
    if re.search(r"[\x00-\x1f\x7f]", label):
        raise InputError(f"the action {cell!r} has a control character. Remove it.")
    return spellings.setdefault(unicodedata.normalize("NFC", " ".join(label.split())), label) or None


def _resolve_video(row: Row, labeled: Annotation, media: MediaResolver) -> list[Annotation]:
    if not math.isnan(row.gaze_x):
        raise InputError("gaze_x and gaze_y are for images. For a video, name a file under 'gaze'.")
    recording = media.open_recording(labeled.path)
    # The results for a GoPro recording link its first chapter, and their times run on into the others.
    runs_past_end = row.clock != "frames" and row.end > recording.duration_s + TIME_TOLERANCE_S
    if runs_past_end and find_gopro_chapters(labeled.path)[0] == labeled.path:
        recording = media.open_recording(labeled.path, with_later_chapters=True)
    gaze_path = recording.path if recording.has_gaze else None
    if row.gaze:
        gaze_path = media.directory / row.gaze.replace("\\", "/")
        with suppress(UnusableRowError):  # A missing gaze file is reported when it is read.
            gaze_path = media.find_path(row.gaze)
        if len(recording.parts) > 1 and gaze_path.is_file() and gaze_path.suffix != ".raw":
            raise InputError(
                f"{labeled.path.name} is in parts. Leave 'gaze' empty, or give each part its own rows."
            )
    labeled = replace(labeled, gaze_offset_s=None if math.isnan(row.gaze_offset) else row.gaze_offset)
    return [
        replace(labeled, path=scene.path, start_s=start_s, end_s=end_s, gaze_path=gaze_path, scene=scene)
        for scene, start_s, end_s in recording.split_range(row)
    ]


def _resolve_image(row: Row, labeled: Annotation, problems: Problems) -> Annotation:
    x, y, event = row.gaze_x, row.gaze_y, row.gaze_event.lower()
    if row.gaze:
        raise InputError("an image's gaze goes under gaze_x and gaze_y, not in a file.")
    if event not in ("", "fixation", "saccade", "blink"):
        raise InputError(f"gaze_event is '{row.gaze_event}'. Use fixation or saccade.")
    if math.isnan(x) != math.isnan(y):
        raise InputError("it has only one of gaze_x and gaze_y.")
    if max(abs(x), abs(y)) > 2:
        raise InputError(f"the gaze is ({x:g}, {y:g}). It must run from 0 to 1, not in pixels or percent.")
    with labeled.path.open("rb", buffering=0) as file:
        if not file.read(4).startswith(IMAGE_SIGNATURES):
            raise UnusableRowError(f"{labeled.path} is not a JPEG or PNG image.")
    if math.isnan(x) or event == "blink" or x == y == 0:
        return labeled
    if not (0 <= x <= 1 and 0 <= y <= 1):
        problems.warnings.append(f"{row.location}: the gaze ({x:g}, {y:g}) is off the image, and not used.")
        return labeled
    return replace(labeled, gaze_point=(x, y), fixation=event != "saccade")

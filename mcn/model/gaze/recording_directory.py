"""Finds the scene video, its parts and the gaze file in a recording directory."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mcn.model.errors import InputError
from mcn.model.gaze.alignment import Scene
from mcn.model.gaze.readers import neon, pupil
from mcn.model.gaze.track import GazeFileError
from mcn.model.video.container import VIDEO_SUFFIXES

SCENE_VIDEOS = ("scenevideo.mp4", "fullstream.mp4", "scene.mp4", "world.mp4")
GAZE_FILES = (
    "gaze_200hz.raw",
    "gaze ps*.raw",
    "gazedata.gz",
    "gazedata",
    "livedata.json*",
    "gaze.csv",
    "gaze_positions.csv",
    "exports/*/gaze_positions.csv",
    "*[gG]aze*.csv",
    "*[gG]aze*.txt",
)
# Pro Lab and BeGaze let the user name an export, so these are recognized by their header.
EXPORT_HEADER = re.compile(rb"Gaze point X|Point of Regard| POR X \[px\]")
# The second letter is the codec. Up to HERO5 it is P, and the first chapter is named GOPR.
GOPRO_CHAPTER = re.compile(
    r"(?:G(?P<codec>[HXP])(?P<chapter>\d\d)|GOPR)(?P<number>\d{4})\.mp4", re.IGNORECASE
)


class UnusableGazeError(GazeFileError):
    """The gaze is missing or has no valid sample. Nothing would be misread."""


class VideoPart(NamedTuple):
    video: Path
    start_s: float | None  # from the start of the first part; None if it directly follows the previous one


def is_recording(directory: Path) -> bool:
    patterns = ("gaze.pldata", "segments/*/livedata.json*")
    return directory.is_dir() and (
        any(_iter_gaze_candidates(directory)) or any(any(directory.glob(pattern)) for pattern in patterns)
    )


def has_gaze_marker(video: Path) -> bool:
    """Whether `video` was rendered with gaze drawn in, by Pupil Player, Neon Player or `mcn predict`."""
    is_export = any(video.with_name(name).exists() for name in ("export_info.csv", "world_timestamps.csv"))
    return video.name.endswith(("world_viz.mp4", ".overlay.mp4")) or (video.name == "world.mp4" and is_export)


def find_video_parts(directory: Path) -> list[VideoPart]:
    """Returns the files of the scene video in order. A clean video is preferred to one with a gaze marker."""
    for camera in neon.SCENE_CAMERAS:
        videos = neon.find_stream_parts(directory, camera, ".mp4")
        if starts_ns := {video: int(ns) for video in videos for ns in neon.read_timestamps_ns(video)[:1]}:
            return [VideoPart(video, (ns - min(starts_ns.values())) / 1e9) for video, ns in starts_ns.items()]
    if segments := list(directory.glob("segments/*/fullstream.mp4")):
        segments.sort(key=lambda path: path.parent.name.zfill(9))
        return [VideoPart(video, None) for video in segments]
    if later_parts := sorted(directory.glob("world_[0-9]*.mp4")):
        videos = [directory / "world.mp4", *later_parts]
        starts_s = {video: float(pupil.read_world_timestamps_s(video)[0]) for video in videos}
        return [VideoPart(video, time_s - min(starts_s.values())) for video, time_s in starts_s.items()]

    videos = sorted(path for path in directory.glob("[!.]*") if path.suffix.lower() in VIDEO_SUFFIXES)
    videos = [video for video in videos if not has_gaze_marker(video)] or videos
    videos = [video for video in videos if video.name in SCENE_VIDEOS] or videos
    if len(recordings := group_gopro_chapters(videos)) != 1:
        names = f"several videos ({', '.join(video.name for video in videos[:3])})" if videos else "no video"
        raise InputError(
            f"{directory} is not one recording: it has {names}. Name the video and its gaze file themselves.",
            "invalid_recording",
        )
    require_consecutive_chapters(recordings[0])
    return [VideoPart(video, None) for video in recordings[0]]


def iter_scenes(parts: Iterable[VideoPart]) -> Iterator[tuple[float, Scene]]:
    """Opens each part, and yields it with its start on the recording's timeline."""
    end_s = 0.0
    for video, stated_start_s in parts:
        start_s, scene = end_s if stated_start_s is None else stated_start_s, Scene.from_path(video)
        yield start_s, scene
        end_s = start_s + scene.duration_s


def group_gopro_chapters(videos: Iterable[Path]) -> list[list[Path]]:
    """Returns the files of each recording in order. A file that is not a GoPro chapter is a recording."""
    recordings: dict[object, list[Path]] = defaultdict(list)
    for video in videos:
        match = GOPRO_CHAPTER.fullmatch(video.name.upper())
        recordings[(video.parent, match["codec"] or "P", match["number"]) if match else video].append(video)
    return [sorted(files, key=lambda file: file.name.upper()) for files in recordings.values()]


def require_consecutive_chapters(chapters: list[Path]) -> None:
    """Raises `InputError` if a chapter is missing from a recording of several, so their times are unknown."""
    for index, video in enumerate(chapters if len(chapters) > 1 else []):
        match = GOPRO_CHAPTER.fullmatch(video.name.upper())
        if match and int(match["chapter"] or 0) != index + (match["codec"] in ("H", "X")):
            raise InputError(
                f"{video.parent} lacks the GoPro chapter before {video.name}.", "invalid_recording"
            )


def find_gopro_chapters(video: Path) -> list[Path]:
    """Returns every chapter of the recording of `video`, or only `video` if it has no complete set."""
    if GOPRO_CHAPTER.fullmatch(video.name):
        with suppress(InputError):
            chapters = group_gopro_chapters(dict.fromkeys([video, *video.parent.iterdir()]))[0]
            require_consecutive_chapters(chapters)
            return chapters
    return [video]


def find_gaze_file(directory: Path, video: Path) -> Path:
    """Returns the file in `directory` that holds the gaze of `video`."""
    is_segment = video.parent.parent.resolve() == (directory / "segments").resolve()
    for paths in _iter_gaze_candidates(video.parent if is_segment else directory):
        has_sibling = len(paths) > 1 and paths[0].parent == paths[1].parent
        if has_sibling and paths[0].suffix in (".csv", ".txt", ".tsv"):
            raise InputError(f"{directory} has several gaze files. Name the one to use.", "invalid_recording")
        return paths[-1]  # the latest of Pupil Player's exports
    advice = "Export it from Pupil Player" if (directory / "gaze.pldata").exists() else "Name its gaze file"
    raise UnusableGazeError(f"{directory} has no gaze file that can be read. {advice}.")


def _iter_gaze_candidates(directory: Path) -> Iterator[list[Path]]:
    """Yields the non-empty groups of possible gaze files, the most specific first."""
    for pattern in (*GAZE_FILES, "*.tsv", "*.txt"):
        paths = sorted(path for path in directory.glob(pattern) if path.is_file() and path.name[0] != ".")
        if paths := [path for path in paths if pattern in GAZE_FILES or _has_export_header(path)]:
            yield paths


def _has_export_header(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(EXPORT_HEADER.search(file.read(16384).replace(b"\0", b"")))  # also in UTF-16

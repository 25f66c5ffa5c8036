"""Finds the videos among the given files and directories."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mcn.model.errors import InputError
from mcn.model.gaze.recording_directory import (
    find_video_parts,
    group_gopro_chapters,
    require_consecutive_chapters,
)
from mcn.model.video.container import SPHERICAL_SUFFIXES, VIDEO_SUFFIXES
from mcn.model.video.image import IMAGE_SUFFIXES
from mcn.model.video.image_sequence import is_image_name

# Includes unsupported formats, so that those files are reported as errors and not skipped.
_OTHER_SUFFIXES = ".3gp .m2ts .gif .mjpg .h264 .h265 .hevc .flv .ogv .mxf .vob .asf"
_MEDIA_SUFFIXES = {*VIDEO_SUFFIXES, *IMAGE_SUFFIXES, *SPHERICAL_SUFFIXES, *_OTHER_SUFFIXES.split()}
_SIDECAR_SUFFIXES = (".lrv", ".lrf", ".thm")


@dataclass
class Inputs:
    videos: dict[Path, Path] = field(default_factory=dict)  # each with its subdirectory under --out
    chapters: dict[Path, list[Path]] = field(default_factory=dict)  # by the first, which stands for them all
    images: dict[Path, list[Path]] = field(default_factory=dict)  # of each directory that is one video
    notes: list[str] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)  # by reason
    errors: list[str] = field(default_factory=list)


def find_inputs(paths: list[Path], scene_videos_only: bool, images_are_frames: bool) -> Inputs:
    inputs, seen, root = Inputs(), set[str](), _find_common_root(paths)
    for path in paths:
        is_explicit = not path.is_dir()
        for file in [path] if is_explicit else _iter_files(path, inputs.errors):
            if (real_path := os.path.realpath(file)) in seen:
                continue
            seen.add(real_path)
            if is_explicit and len(paths) == 1:
                reason = None  # The user chose this file, not a shell glob.
            elif not (reason := _classify_byproduct(file)) and not is_explicit:
                reason = _classify_non_video(file, scene_videos_only)
            if reason:
                inputs.skipped[reason] += 1
            else:
                inputs.videos[file] = _get_subdirectory(file.parent, root)
    for chapters in group_gopro_chapters(inputs.videos):
        if len(chapters) > 1:
            _join_chapters(inputs, chapters)
    if images_are_frames:
        _group_images(inputs)
    return inputs


def _group_images(inputs: Inputs) -> None:
    """Replace the images in `inputs.videos` by their directories."""
    for file in list(filter(is_image_name, inputs.videos)):
        directory = file.parent
        if directory.name in ("", ".."):  # The output files take its name.
            directory = Path(os.path.abspath(directory))  # noqa: PTH100 (symbolic links keep their names)
        inputs.videos[directory] = inputs.videos.pop(file).parent
        inputs.images.setdefault(directory, []).append(file)


def _join_chapters(inputs: Inputs, chapters: list[Path]) -> None:
    first, *later = chapters
    try:
        require_consecutive_chapters(chapters)
    except InputError as error:
        inputs.notes.append(f"Warning: {error} Each chapter of that recording is predicted alone, from 0 s.")
        return
    inputs.chapters[first] = chapters
    inputs.notes.append(f"{first} continues in {', '.join(video.name for video in later)}.")
    for video in later:
        del inputs.videos[video]


def _iter_files(top: Path, errors: list[str]) -> Iterator[Path]:
    def record_error(error: OSError) -> None:
        errors.append(f"{error.filename}: {error.strerror}.")

    visited = set()
    for directory, subdirectories, names in os.walk(top, onerror=record_error, followlinks=True):
        visited.add(Path(directory).resolve())
        visible = sorted(name for name in subdirectories if name[0] != ".")
        subdirectories[:] = [name for name in visible if Path(directory, name).resolve() not in visited]
        yield from (Path(directory, name) for name in sorted(names) if name[0] != "." or name[:2] == "._")


def _classify_byproduct(file: Path) -> str | None:
    if file.suffix.lower() in _SIDECAR_SUFFIXES or file.name.startswith("._"):
        return "camera side files"
    return "overlays" if file.name.endswith(".overlay.mp4") else None


def _classify_non_video(file: Path, scene_videos_only: bool) -> str | None:
    if file.suffix.lower() not in _MEDIA_SUFFIXES:
        return "other files"
    if scene_videos_only:
        with suppress(InputError):  # It is raised again when this video's gaze is read.
            if file not in [part.video for part in find_video_parts(file.parent)]:
                return "videos and images that are not from a scene camera"
    return None


def _find_common_root(paths: list[Path]) -> Path | None:
    """Return the deepest directory that contains every path, or None if they are on different drives."""
    directories = [os.path.abspath(path if path.is_dir() else path.parent) for path in paths]  # noqa: PTH100
    try:
        return Path(os.path.commonpath(directories))
    except ValueError:
        return None


def _get_subdirectory(directory: Path, root: Path | None) -> Path:
    absolute = Path(os.path.abspath(directory))  # noqa: PTH100 (symbolic links keep their names)
    return absolute.relative_to(root or absolute.anchor)

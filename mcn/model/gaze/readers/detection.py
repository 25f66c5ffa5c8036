"""Detects a gaze file's format from its content, and calls its reader."""

import logging
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from mcn.model.errors import InputError
from mcn.model.gaze.alignment import Scene
from mcn.model.gaze.readers import begaze, neon, plain, pupil, tobii
from mcn.model.gaze.recording_directory import (
    UnusableGazeError,
    find_gaze_file,
    find_gopro_chapters,
    has_gaze_marker,
)
from mcn.model.gaze.track import GazeFileError, GazeTrack
from mcn.model.table_reader import read_table

ON_SURFACE = "is in surface coordinates, not the scene camera's. Use the recording's own gaze export."
UNSUPPORTED_COLUMNS = {
    "gaze_detected_on_surface": ON_SURFACE,
    "on_surf": ON_SURFACE,
    "on_srf": ON_SURFACE,
    "gaze_detected_in_reference_image": "is on a reference image. Use the recording's own gaze.csv.",
    "diameter_3d": "holds pupil positions in the eye cameras. Use gaze_positions.csv.",
    "gaze_point_x_dacs_px": "is from a screen-based Tobii tracker, whose points are not on a scene video.",
    "tracking_timestamp_us": "is Project Aria gaze, whose angles need the device's calibration. Project them "
    "onto the video, and save a CSV of time, x and y.",
}
TABLE_READERS = (
    (tobii.is_pro_lab_header, tobii.read_pro_lab),
    (begaze.is_raw_data_header, begaze.read_raw_data),
    (pupil.is_core_header, pupil.read_core),
    (pupil.is_cloud_header, pupil.read_cloud),
)
COLUMNS = {*pupil.COLUMNS, *plain.COLUMNS, *tobii.COLUMNS, *begaze.COLUMNS}

log = logging.getLogger(__name__)


def read_gaze(path: Path, video: Path | Scene, offset_s: float | None = None) -> GazeTrack:
    """Reads the gaze in a tracker's file or recording directory, onto the clock of `video`.

    `offset_s` is the time by which the gaze's clock is ahead of the video's.
    """
    scene = video if isinstance(video, Scene) else Scene.from_path(video)
    try:
        start_s = _find_chapter_start_s(scene) if path.is_dir() else 0
        file = find_gaze_file(path, scene.path) if path.is_dir() else path
        track = _read_file(file, scene).subtract_time(start_s)
    except OSError as error:
        raise GazeFileError(f"Cannot read {error.filename}: {error.strerror}.") from None
    track = track if offset_s is None else track.apply_offset(offset_s)
    if not start_s:  # The gaze may end before a recording's last chapter.
        track.require_overlap(scene.duration_s, file.name)
    if not track.valid.any():
        raise UnusableGazeError(f"{file.name} has only blinks, lost samples and points off the image.")
    if has_gaze_marker(scene.path):
        log.warning(
            "%s is a rendered export, so the gaze marker may be drawn in. Prefer the raw video.", scene.path
        )
    return replace(track, source=path if start_s else file)


def _find_chapter_start_s(scene: Scene) -> float:
    """Returns the time at which a GoPro chapter starts in its directory's gaze, or 0 for another video."""
    chapters = find_gopro_chapters(scene.path)
    return sum(Scene.from_path(video).duration_s for video in chapters[: chapters.index(scene.path)])


def _read_file(path: Path, scene: Scene) -> GazeTrack:
    with path.open("rb") as file:
        head = file.read(16384)
    if path.suffix == ".raw":
        return neon.read_neon(path, scene)
    if head.lstrip().startswith((tobii.GZIP_SIGNATURE, b"{")):
        return tobii.read_glasses(path, scene)
    if re.search(rb"\[BeGaze\]| POR X \[px\]", head.replace(b"\0", b""), re.IGNORECASE):
        return begaze.read_begaze(path, scene)

    expected = f"{plain.EXPECTED}, or with the time and gaze point of a BeGaze, Pupil Labs or Pro Lab export"
    table = read_table(path, _is_header, expected, COLUMNS)
    if column := table.find_column(UNSUPPORTED_COLUMNS):
        raise InputError(f"{path.name} {UNSUPPORTED_COLUMNS[column]}", "unsupported_gaze")
    if not table:
        raise GazeFileError(f"{path.name} has no gaze samples.")
    for is_format_header, read_format in TABLE_READERS:
        if is_format_header(table.columns):
            plain.require_single_recording(table)
            return read_format(table, path, scene)
    if path.name == "gaze_positions.csv" and {"timestamp_s", "gaze_x_px"}.issubset(table.columns):
        raise InputError(
            f"{path.name} is from Neon Player 4, whose times do not count from the video's start. Name the "
            "native recording's directory instead.",
            "unsupported_gaze",
        )
    return plain.read_plain(table, scene.width, scene.height)


def _is_header(columns: Collection[str]) -> bool:
    tests = (plain.is_plain_header, *(is_format_header for is_format_header, _ in TABLE_READERS))
    return any(test(columns) for test in tests) or any(map(UNSUPPORTED_COLUMNS.get, columns))

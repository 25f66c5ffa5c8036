"""Detects an annotation file's format and reads it, and writes annotations as a plain manifest."""

import json
import math
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from mcn.model.annotations import boris, elan, pupil_events
from mcn.model.annotations.problems import Problems
from mcn.model.annotations.resolver import MAX_SEARCH_DEPTH, Annotation, MediaResolver, resolve_rows
from mcn.model.annotations.rows import COLUMNS, Row, check_unmapped_columns, map_columns, parse_rows
from mcn.model.data_options import DataOptions
from mcn.model.errors import InputError
from mcn.model.exporters.csv_writer import ACTION_COLUMNS, escape_formula, format_csv
from mcn.model.gaze.recording_directory import is_recording
from mcn.model.table_reader import DataTable, MissingHeaderError, read_tables, to_key

WRITE_MANIFEST = "Write a manifest: a CSV with the columns path, start, end and action."
UNSUPPORTED_FORMATS = {  # by a pattern in the first bytes
    rb"\A\W*(<\?xml[^>]*>\s*)?<annotations>": f"is a CVAT export, which is not supported. {WRITE_MANIFEST}",
    rb'\A\s*\[?\s*\{\s*"': f"is JSON, such as Label Studio exports, which is not supported. {WRITE_MANIFEST}",
}


def read_annotations(path: Path, options: DataOptions, problems: Problems) -> list[Annotation]:
    """Reads a manifest, an annotation tool's file, or a directory of recordings.

    Problems with rows are added to `problems`.

    Raises:
        InputError: The file as a whole cannot be read.
    """
    media = MediaResolver(path if path.is_dir() else path.parent, problems)
    if path.is_dir():
        return resolve_rows(_list_recordings(media.directory), media, problems)
    rows = _read_rows(path, options, media, problems)
    if options.video:
        rows = _assign_video(rows, options.video, path.name, problems)
    return resolve_rows(rows, media, problems)


def _read_rows(path: Path, options: DataOptions, media: MediaResolver, problems: Problems) -> list[Row]:
    head = b""
    with suppress(OSError), path.open("rb") as file:  # `read_tables` reports a file that cannot be read.
        head = file.read(4096)
    if b"<ANNOTATION_DOCUMENT" in head:
        return elan.read_eaf(path, options, problems)
    if boris.PROJECT_START.match(head):
        return boris.read_project(path, options, problems)
    for pattern, message in UNSUPPORTED_FORMATS.items():
        if re.search(pattern, head):
            raise InputError(f"{path.name} {message}", "unsupported_annotations")

    rows = []
    for table in _read_annotation_tables(path, options):
        if table.encoding == "windows-1252":
            problems.warnings.append(
                f"{table.name} was read as Windows-1252. If labels look wrong, save it as UTF-8."
            )
        if boris.is_header(table.columns):
            rows += boris.read_events(table, options, media, problems)
        elif pupil_events.is_header(table.columns):
            rows += pupil_events.read_events(table, problems)
        elif elan.is_export(table, options):
            rows += elan.read_export(table, path, options, problems)
        else:
            rows += _read_manifest(table, options, problems)
    return rows


def _read_annotation_tables(path: Path, options: DataOptions) -> Iterable[DataTable]:
    named = {to_key(theirs) for theirs in options.columns.values()} - {""}

    def is_header(columns: Collection[str]) -> bool:
        required = {"path", "video_id", *named, *(["action"] if options.video else [])}
        formats = (boris, elan, pupil_events)
        return bool(required.intersection(columns)) or any(module.is_header(columns) for module in formats)

    expected = f"'{min(named)}'" if named else "a 'path' column (--column maps other names, as in path=Video)"
    if options.video and not named:
        expected = "the columns start, end and action (--column maps other names, as in action=Task)"
    if named and all(name.isdigit() for name in named):
        return read_tables(path, None, expected)
    try:
        return read_tables(path, is_header, expected)
    except MissingHeaderError:
        with suppress(InputError):
            headerless = read_tables(path, None, expected)
            if exports := [table for table in headerless if elan.is_export(table, options)]:
                return exports
        raise


def _read_manifest(table: DataTable, options: DataOptions, problems: Problems) -> list[Row]:
    """Reads a plain manifest, or a table with EPIC-KITCHENS's column names."""
    defaults = {}
    if "video_id" in table.columns and "path" not in table.columns:
        defaults = {"path": "video_id", "wearer": table.find_column(["wearer", "participant_id"])}
        defaults["action"] = table.find_column(["action", "verb", "narration"])
    keys = map_columns(table, options, defaults)
    for index, cells in table.cells.items():
        is_label_studio = any(re.search(r'^\[\{.*"(ranges|sequence|\w*labels)":', cell) for cell in cells)
        is_action = table.columns[index] == keys["action"]
        if is_label_studio or (is_action and any(re.match(r'\[?\{"', cell) for cell in cells)):
            raise InputError(
                f"{table.name}: the cells of '{table.header[index]}' hold JSON, as in a Label Studio export, "
                f"which is not supported. {WRITE_MANIFEST}",
                "unsupported_annotations",
            )
    if not keys["path"] and not options.video:
        raise InputError(
            f"{table.name} has no paths. Give --column path=NAME, or name its video with --video."
        )
    has_nouns = keys["action"] == "verb" and "action" not in options.columns and "noun" in table.columns
    error_count = len(problems.errors)
    check_unmapped_columns(table, keys | ({"noun": "noun"} if has_nouns else {}), options, problems)
    if len(problems.errors) > error_count:
        return []  # While the columns are in doubt, errors about rows would mislead.
    is_prediction = set(ACTION_COLUMNS).issubset(table.columns)  # the actions.csv of `mcn predict`
    rows = parse_rows(table, keys, options, problems, default_clock="video" if is_prediction else "")
    if has_nouns:
        nouns = table.get_cells("noun")
        return [replace(row, action=f"{row.action} {nouns[index]}".strip()) for index, row in rows.items()]
    return list(rows.values())


def _assign_video(rows: list[Row], video: Path, table_name: str, problems: Problems) -> list[Row]:
    """Applies `--video` to every row, or, if the rows name several videos, to the rows that name this one."""
    if len(paths := {row.path for row in rows} - {""}) > 1:
        matches = {path for path in paths if video.stem in (path, PureWindowsPath(path).stem)}
        if len(matches) != 1:
            raise InputError(
                f"{table_name} names {len(paths)} videos, such as '{min(paths)}', but --video names one. "
                "Leave it out."
            )
        problems.notes.append(
            f"{table_name} names {len(paths)} videos. Only the rows of {video.name} are read."
        )
        rows = [row for row in rows if row.path in matches]
    if not video.exists():
        raise InputError(f"--video {video} does not exist.")
    return [replace(row, path=str(video.absolute())) for row in rows]


def _list_recordings(root: Path) -> list[Row]:
    """Returns a row for each eye tracker's recording in or below `root`. They have gaze but no actions."""

    def iter_recordings(directory: Path, depth: int) -> Iterator[Path]:
        if is_recording(directory):
            yield directory
        elif depth < MAX_SEARCH_DEPTH:
            for child in sorted(directory.glob("[!.]*/")):
                yield from iter_recordings(child, depth + 1)

    rows = [Row(path.name, str(path), wearer=_read_participant(path)) for path in iter_recordings(root, 0)]
    if not rows:
        raise InputError(
            f"{root} holds neither EGTEA's annotations (action_idx.txt) nor eye trackers' recordings. Name "
            "an annotation file, or write a manifest: a CSV with the columns path and action."
        )
    return rows


def _read_participant(recording: Path) -> str:
    """Returns the participant's name in a Tobii Glasses 2 recording, or ''."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads((recording / "participant.json").read_bytes())["pa_info"]["Name"])
    return ""


def format_manifest(annotations: Iterable[Annotation], directory: Path) -> bytes:
    """Formats a manifest for `directory` that reads back as `annotations`."""

    def format_path(path: Path | None) -> str:
        relative = Path(os.path.relpath(path, directory)) if path and path.drive == directory.drive else path
        text = relative.as_posix() if relative else ""
        return text if escape_formula(text) == text else f"./{text}"

    directory = directory.resolve()
    rows: list[Iterable[object]] = [COLUMNS[:-1]]  # without `clock`: a row that names a file uses its clock
    for item in annotations:
        times = [f"{time_s:.6f}" if math.isfinite(time_s) else "" for time_s in (item.start_s, item.end_s)]
        point = (
            [*item.gaze_point, "fixation" if item.fixation else "saccade"] if item.gaze_point else [""] * 3
        )
        action, wearer = escape_formula(item.action), escape_formula(item.wearer)
        offset = "" if item.gaze_offset_s is None else f"{item.gaze_offset_s:.6f}"
        path, gaze = format_path(item.path), format_path(item.gaze_path)
        rows.append([path, *times, action, gaze, *point, wearer, item.split, offset])
    return format_csv(rows).encode("utf-8-sig")  # Excel needs the byte-order mark to read UTF-8.

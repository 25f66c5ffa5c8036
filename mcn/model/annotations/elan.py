"""Reads ELAN documents (.eaf) and ELAN's tab-delimited exports."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray

from mcn.model.annotations.problems import Problems
from mcn.model.annotations.rows import Row, map_columns, parse_rows, select_tiers
from mcn.model.data_options import DataOptions
from mcn.model.errors import InputError
from mcn.model.table_reader import DataTable, to_key

TIME_FORMATS = ("ss_msec", "msec", "hh_mm_ss_ms")  # how the export's time columns end
SCHEMA_ATTRIBUTE = "{http://www.w3.org/2001/XMLSchema-instance}noNamespaceSchemaLocation"
MEDIA_COMMENT = re.compile(r"#(file:.+?) -- offset: (-?\d+)")
TIME_CELL = re.compile(r"[\d:]+([.,]\d+)?")
# Without a header, whole numbers are milliseconds unless a spreadsheet dropped the decimals of seconds.
MIN_DURATION_MS = 200


def read_eaf(path: Path, options: DataOptions, problems: Problems) -> list[Row]:
    """Returns the annotations of the selected tiers, shifted by the video's offset in the document."""
    from pympi.Elan import Eaf, parse_eaf  # type: ignore[import-untyped]

    document = Eaf()
    document.adocument[SCHEMA_ATTRIBUTE] = ""  # pympi requires this optional attribute.
    try:
        parse_eaf(path, document, suppress_version_warning=True)
        tiers = {name: items for name in document.tiers if (items := list(_iter_annotations(document, name)))}
        video, offset_ms = _select_media(document.media_descriptors, path, options, problems)
    except Exception as error:  # pympi raises a bare Exception for invalid XML.
        raise InputError(
            f"{path.name} is not a valid ELAN document ({error}). Save it again in ELAN."
        ) from None
    selected = select_tiers(path.name, tiers, _get_requested_tiers(options))
    rows = []
    for name in (name for name in tiers if name in selected):
        wearer = "" if options.columns.get("wearer") == "" else document.tiers[name][2].get("PARTICIPANT", "")
        for number, (label, start_ms, end_ms) in enumerate(tiers[name], 1):
            location = f"{path.name}, tier '{name}', annotation {number}"
            if start_ms is None or end_ms is None:
                problems.warnings.append(
                    f"{location} is left out: it subdivides its parent and has no times."
                )
            else:
                times_s = (start_ms + offset_ms) / 1000, (end_ms + offset_ms) / 1000
                rows.append(Row(location, video, *times_s, label, wearer=wearer))
    return rows


def _iter_annotations(document: Any, tier: str) -> Iterator[tuple[str, int | None, int | None]]:
    """Yields each non-empty label with its start and end in milliseconds, or None where it is unaligned."""
    aligned, references, *_ = document.tiers[tier]
    subdivisions = {  # siblings that share one parent's time, each linked to the previous one
        sibling
        for _, others, *_ in document.tiers.values()
        for identifier, (_, _, previous, _) in others.items()
        if previous
        for sibling in (identifier, previous)
    }
    for identifier, fields in (aligned | references).items():
        label, has_times = fields[2 if identifier in aligned else 1].strip(), True
        # pympi's own lookup fails where the parent is itself a dependent tier.
        for _ in document.tiers:
            if reference := document.tiers[document.annotations[identifier]][1].get(identifier):
                has_times &= identifier not in subdivisions
                identifier = reference[0]
        slots = document.tiers[document.annotations[identifier]][0][identifier]
        if label:
            yield (
                (label, document.timeslots[slots[0]], document.timeslots[slots[1]])
                if has_times
                else (label, None, None)
            )


def _select_media(
    descriptors: list[dict[str, str]], path: Path, options: DataOptions, problems: Problems
) -> tuple[str, int]:
    """Returns the path and offset of the linked video that `--video` names, or else of the first one."""
    videos = [media for media in descriptors if not media.get("MIME_TYPE", "").startswith("audio")]
    if not videos:
        return path.stem, 0
    names = [PureWindowsPath(_parse_url(media["MEDIA_URL"])).stem for media in videos]
    index = names.index(options.video.stem) if options.video and options.video.stem in names else 0
    if len(videos) > 1:
        problems.notes.append(
            f"{path.name} links {len(videos)} videos. {names[index]} is used; --video selects one."
        )
    urls = videos[index].get("RELATIVE_MEDIA_URL", ""), videos[index]["MEDIA_URL"]
    # ELAN does not percent-encode its URLs, but other programs do.
    candidates = (candidate for url in urls if url for candidate in (_strip_scheme(url), _parse_url(url)))
    video = next((each for each in candidates if (path.parent / each).exists()), _parse_url(urls[1]))
    return video, int(videos[index].get("TIME_ORIGIN", 0))


def _parse_url(url: str) -> str:
    return unquote(_strip_scheme(url))


def _strip_scheme(url: str) -> str:
    return re.sub(r"^file:(/+(?=\.|[A-Za-z]:)|//(?=/))?", "", url)


def _get_requested_tiers(options: DataOptions) -> Collection[str]:
    action = options.columns.get("action", "")
    return options.tiers or ([action] if action and not action.isdigit() else [])


class _Layout(NamedTuple):
    """The columns of an export without a header: tier, participant, begin, end, duration, label, file."""

    keys: dict[str, str]
    unit: str
    has_duration: bool


def _find_layout(table: DataTable) -> _Layout | None:
    """Finds the time columns by their values. Each time may be exported in up to three formats."""
    if table.header[:1] != ["1"] or not table:
        return None
    is_time = [
        np.mean([bool(TIME_CELL.fullmatch(cell)) for cell in cells]) > 0.5 for cells in table.cells.values()
    ]
    first = next((index for index in (1, 2) if is_time[index : index + 2] == [True, True]), None)
    if first is None or is_time[0]:
        return None
    scratch = replace(table, errors=[])
    values = [scratch.parse_seconds(key) for key in table.columns[first:]]

    def is_equal(a: NDArray[np.float64], b: NDArray[np.float64]) -> bool:
        """Compares most rows, in the same unit or in seconds and milliseconds."""
        return any(np.isclose(a * scale, b, 0, 0.0015).mean() > 0.5 for scale in (1, 1e3, 1e-3))

    format_count = 1 + sum(1 for _ in takewhile(partial(is_equal, values[0]), values[1:3]))
    if len(values) <= 2 * format_count:
        return None
    durations = values[format_count] - values[0]
    has_duration = len(values) > 3 * format_count and is_equal(durations, values[2 * format_count])
    label = first + (2 + has_duration) * format_count
    has_text = [any(cell and not cell.endswith(".eaf") for cell in cells) for cells in table.cells.values()]
    while is_time[label] and any(has_text[label + 1 :]):  # such as durations that an edit made stale
        label += 1
    indices = {"start": first, "end": first + format_count, "action": label}
    is_whole = all(cell.isdigit() for cell in table.cells[first] if TIME_CELL.fullmatch(cell))
    unit = "ms" if is_whole and np.median(np.nan_to_num(durations)) >= MIN_DURATION_MS else ""
    keys = {ours: str(index + 1) for ours, index in indices.items()} | {"wearer": "2" if first == 2 else ""}
    return _Layout(keys, unit, has_duration)


def is_header(columns: Collection[str]) -> bool:
    return any(column.startswith("begin_time_") for column in columns) and "path" not in columns


def is_export(table: DataTable, options: DataOptions) -> bool:
    """Whether `table` is an export. A table whose columns are mapped by number must show ELAN's durations."""
    if is_header(table.columns):
        return True
    layout = None if "path" in options.columns else _find_layout(table)
    return bool(layout and (layout.has_duration or options.tiers or not options.columns))


def read_export(table: DataTable, path: Path, options: DataOptions, problems: Problems) -> list[Row]:
    """Reads an export with a row for each annotation, or with a column for each tier."""
    if layout := _find_layout(table):
        keys = map_columns(table, options, layout.keys)
        selected = select_tiers(table.name, dict.fromkeys(tiers := table.get_cells("1")), options.tiers)
        unit = layout.unit if keys["start"] == layout.keys["start"] else ""
        rows = [
            item
            for item in parse_rows(table, keys, options, problems, unit).items()
            if tiers[item[0]] in selected
        ]
    else:
        rows = _read_tier_columns(table, options, problems)

    video = path.stem
    for comment in filter(None, (MEDIA_COMMENT.match(",".join(row)) for row in table.preamble[::-1])):
        if int(comment[2]):
            raise InputError(
                f"{table.name}: its video has an offset of {comment[2]} ms, and the export does not state "
                "whether the times include it. Use the .eaf file."
            )
        video = video if comment[1].lower().endswith(".wav") else _parse_url(comment[1])
    # An export of several documents names the document in each row. Its video usually has the same name.
    documents = next((cells for cells in table.cells.values() if cells and cells[0].endswith(".eaf")), None)
    return [
        replace(row, path=row.path or (PureWindowsPath(documents[index]).stem if documents else video))
        for index, row in rows
        if row.action
    ]


def _read_tier_columns(table: DataTable, options: DataOptions, problems: Problems) -> list[tuple[int, Row]]:
    times = {
        ours: table.find_column(f"{theirs}_time_{time_format}" for time_format in TIME_FORMATS)
        for ours, theirs in (("start", "begin"), ("end", "end"))
    }
    keys = map_columns(table, options, times)
    if not (keys["start"] and keys["end"]):
        raise InputError(
            f"{table.name} needs Begin Time and End Time as ss.msec, msec or hh:mm:ss.ms. Export it with "
            "those."
        )
    tiers = {
        name: cells
        for name, cells in zip(table.header, table.cells.values(), strict=True)
        if any(cells) and not re.match(r"(begin_time|end_time|duration)_|file(_path)?$", to_key(name))
    }
    selected = select_tiers(table.name, tiers, _get_requested_tiers(options))
    rows = parse_rows(table, keys | {"action": ""}, options, problems).items()
    return [
        (index, replace(row, action=tiers[name][index]))
        for name in tiers
        if name in selected
        for index, row in rows
    ]

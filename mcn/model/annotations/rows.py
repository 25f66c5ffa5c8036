"""Maps a table's columns to a manifest's, and parses its rows. Every format's reader returns these rows."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from mcn.model.annotations.problems import Problems
from mcn.model.data_options import DataOptions
from mcn.model.errors import InputError
from mcn.model.table_reader import MISSING_VALUES, TIME_SUFFIXES, UNITS_PER_SECOND, DataTable, to_key

# Ignoring one of these changes what is learned, so a column that resembles it is reported.
SIMILAR_NAMES = {
    "start": r"(^|_)(start|begin|onset)|^(from|time(_s)?)$",
    "end": r"(^|_)(end|stop)|^(to|until|offset)$",
    "action": r"action|label|class|behaviou?r|code",
    "gaze": r"^gaze(_?(file|path|data|csv|export)s?)?$|eye_?track",
    "gaze_x": r"^(gaze_?)?x($|_)",
    "gaze_y": r"^(gaze_?)?y($|_)",
    "wearer": r"wearer|participant|^(subject|person)(_?id)?$",
    "split": r"^(splits?|set|subset|partition)$",
}
# The names that a time column may have, in order of preference. EPIC-KITCHENS has timestamps and frames.
_SUFFIX_GROUPS = (TIME_SUFFIXES, ["_timestamp"], ["_frame"])
TIME_NAMES = {
    ours: [name + suffix for suffixes in _SUFFIX_GROUPS for name in names for suffix in suffixes]
    for ours, names in {"start": ["start"], "end": ["end", "stop"]}.items()
}
COLUMN_NAMES = TIME_NAMES | {"gaze_offset": [f"gaze_offset{suffix}" for suffix in TIME_SUFFIXES]}


@dataclass(slots=True)
class Row:
    """An annotation as its file states it. Empty cells are '' or NaN."""

    location: str  # names the row in messages
    path: str = ""
    start: float = math.nan
    end: float = math.nan
    action: str = ""
    gaze: str = ""
    gaze_x: float = math.nan
    gaze_y: float = math.nan
    gaze_event: str = ""
    wearer: str = ""
    split: str = ""
    gaze_offset: float = math.nan
    clock: str = "video"  # see `Recording.convert_time`; if empty, that of the recording's own player


COLUMNS = tuple(each.name for each in fields(Row) if each.name != "location")  # of a manifest


def map_columns(table: DataTable, options: DataOptions, defaults: Mapping[str, str]) -> dict[str, str]:
    """Returns the table's key for each manifest column, or ''. `--column` overrides a format's `defaults`."""
    keys = {ours: table.find_column(COLUMN_NAMES.get(ours, [ours])) for ours in COLUMNS} | dict(defaults)
    if not set(map(to_key, table.get_cells(keys["clock"]))) & {"video", "recording"}:
        keys["clock"] = ""  # The user's own column of that name, such as the time of day.
    for name, theirs in options.columns.items():
        ours, _ = split_unit(name)
        keys[ours] = to_key(theirs)
        if keys[ours] and keys[ours] not in table.columns:
            raise InputError(f"{table.name} has no column '{theirs}', only {', '.join(table.header)}.")
    return keys


def split_unit(name: str) -> tuple[str, str]:
    """Splits the left side of `--column` into a manifest column and a time unit, as in start_ms."""
    ours, _, unit = name.partition("_")
    if ours in TIME_NAMES and unit in (*UNITS_PER_SECOND, "frame"):
        return ours, unit
    if name not in COLUMNS:
        raise InputError(f"--column {name}: a manifest's columns are {', '.join(COLUMNS)}.")
    return name, ""


def check_unmapped_columns(
    table: DataTable, keys: Mapping[str, str], options: DataOptions, problems: Problems
) -> None:
    """Notes the ignored columns, and reports any that could be a manifest column that the table lacks."""
    header = zip(table.columns, table.header, strict=True)
    ignored = {key: name for key, name in header if key and key not in keys.values()}
    if ignored:
        problems.notes.append(f"Ignored columns: {', '.join(ignored.values())}.")
    for ours in SIMILAR_NAMES:
        if keys[ours] or ours in options.columns or (ours == "wearer" and keys["split"]):
            continue
        if similar := [name for key, name in ignored.items() if _resembles_column(table, key, ours)]:
            (problems.warnings if ours == "wearer" else problems.errors).append(
                f"{table.name} has no '{ours}' column, but it has {', '.join(map(repr, similar))}. Say "
                f'which it is, as in --column "{ours}={similar[0]}", or give --column {ours}= for none.'
            )
        elif ours == "end" and keys["start"]:
            problems.errors.append(
                f"{table.name} has a start but no end, so each row would run to the end of its video. "
                "Add an 'end' column, or give --column end= to allow it."
            )


def _resembles_column(table: DataTable, key: str, ours: str) -> bool:
    cells = [cell for index, name in enumerate(table.columns) if name == key for cell in table.cells[index]]
    if re.search(SIMILAR_NAMES[ours], key):
        return any(cells)
    is_free_text = ours == "action" and not re.fullmatch("notes?|comments?|remarks?", key)  # in any language
    return is_free_text and any(cell not in MISSING_VALUES and re.search(r"[^\W\d]", cell) for cell in cells)


def parse_rows(
    table: DataTable,
    keys: Mapping[str, str],
    options: DataOptions,
    problems: Problems,
    default_unit: str = "",
    default_clock: str = "video",
) -> dict[int, Row]:
    """Returns the valid rows by their index in `table`, and reports the others."""
    units = {ours: "frame" if "frame" in keys[ours] else default_unit for ours in TIME_NAMES}
    units |= {ours: unit for ours, unit in map(split_unit, options.columns) if unit}
    columns: dict[str, Sequence[Any]] = {ours: table.get_cells(key) for ours, key in keys.items()}
    for ours in ("gaze_x", "gaze_y"):
        columns[ours] = table.parse_numbers(keys[ours]).tolist()
    columns["gaze_offset"] = table.parse_seconds(keys["gaze_offset"]).tolist()
    columns["clock"] = [cell or default_clock for cell in columns["clock"]]
    skipped = set()
    for ours in TIME_NAMES:  # An empty time is the video's own, but "NA" is an unknown one.
        cells, columns[ours] = columns[ours], table.parse_seconds(keys[ours], units[ours]).tolist()
        for index, cell in enumerate(cells):
            if cell and cell.casefold() in MISSING_VALUES and index not in skipped:
                problems.warnings.append(f"{table.locate_row(index)} is left out: its {ours} is '{cell}'.")
                skipped.add(index)
    if any(in_frames := [units[ours] == "frame" for ours in TIME_NAMES if keys[ours]]):
        if not all(in_frames):
            raise InputError(
                f"{table.name}: '{keys['start']}' and '{keys['end']}' must both be frames or both be times."
            )
        columns["clock"] = ["frames"] * len(table)
    problems.errors += [f"{table.locate_row(index)}: {message}" for index, message in sorted(table.errors)]
    skipped.update(index for index, _ in table.errors)
    return {
        index: Row(table.locate_row(index), **dict(zip(columns, cells, strict=True)))
        for index, cells in enumerate(zip(*columns.values(), strict=True))
        if index not in skipped
    }


def select_tiers(file_name: str, tiers: Collection[str], requested: Collection[str]) -> set[str]:
    """Returns the requested tiers, or else the only one, or else the one named 'action' or 'actions'."""
    names = ", ".join(tiers)
    selected = {
        tier for tier in tiers if tier.casefold() in map(str.casefold, requested or ("action", "actions"))
    }
    if requested and not selected:
        raise InputError(f"{file_name} has no annotations in the tier '{min(requested)}', only in: {names}.")
    if not selected and len(tiers) > 1:
        raise InputError(
            f"{file_name} has {len(tiers)} tiers ({names}). Name the one with the actions with --tier."
        )
    return selected or set(tiers)

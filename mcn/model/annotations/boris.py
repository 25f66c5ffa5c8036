"""Reads BORIS's projects, and its aggregated and tabular exports with the columns of version 7 or later.

An observation's times run across all the videos of its first player, and include its time offset.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from mcn.model.annotations.problems import Problems
from mcn.model.annotations.resolver import TIME_TOLERANCE_S, MediaResolver, UnusableRowError
from mcn.model.annotations.rows import Row, map_columns, parse_rows, select_tiers
from mcn.model.data_options import DataOptions
from mcn.model.errors import InputError
from mcn.model.grouping import group_by
from mcn.model.table_reader import DataTable, decode_text, to_key

MEDIA_COLUMNS = ("media_file_name", "media_file_path", "media_file")
NO_SUBJECT = "No focal subject"
PROJECT_START = re.compile(rb'\W*"(time_format|project_\w+|behaviou?r\w+|observations|converters)"\s*:')


class _Video(NamedTuple):
    path: str
    start_s: float  # on the observation's timeline
    end_s: float


def is_header(columns: Collection[str]) -> bool:
    has_times = {"start_s", "stop_s"}.issubset(columns) or "time" in columns
    has_type = "behavior_type" in columns or "status" in columns
    return "behavior" in columns and has_times and has_type and "path" not in columns


def read_events(
    table: DataTable, options: DataOptions, media: MediaResolver, problems: Problems
) -> list[Row]:
    """Returns a row for each state event in each video, with times on that video's clock."""
    is_tabular = "stop_s" not in table.columns
    defaults = {"path": table.find_column(MEDIA_COLUMNS), "action": "behavior", "wearer": ""}
    defaults |= {"start": "time", "end": ""} if is_tabular else {"start": "start_s", "end": "stop_s"}
    keys = map_columns(table, options, defaults)
    offsets_s, totals_s = (table.parse_numbers(column) for column in ("time_offset_s", "total_length"))
    rows = parse_rows(table, keys, options, problems)
    subjects = table.get_cells("subject")
    if options.tiers:
        selected = select_tiers(table.name, dict.fromkeys(subjects), options.tiers)
        rows = {index: row for index, row in rows.items() if subjects[index] in selected}
    types = [cell.upper() for cell in table.get_cells(table.find_column(["behavior_type", "status"]))]
    if point_count := sum(types[index] == "POINT" for index in rows):
        problems.warnings.append(
            f"{table.name}: {point_count:,} point events have no duration, and are left out."
        )
    rows = {index: row for index, row in rows.items() if types[index] != "POINT"}
    if is_tabular:
        rows = _pair_events(table, rows, types, problems)

    events, names = [], table.get_cells("observation_id")
    for name, indices in group_by(rows, lambda index: names[index]).items():
        first, wearers = indices[0], {subjects[index] for index in indices} - {"", NO_SUBJECT}
        # Several subjects in one video cannot all be its wearer.
        wearer = wearers.pop() if len(wearers) == 1 and "wearer" not in options.columns else ""
        offset_s = _read_preamble_offset(table) if math.isnan(offsets_s[first]) else float(offsets_s[first])
        shifted = [
            replace(row, start=row.start - offset_s, end=row.end - offset_s, wearer=row.wearer or wearer)
            for row in map(rows.__getitem__, indices)
        ]
        if keys["path"] not in ("", *MEDIA_COLUMNS):  # The user's own column names each event's video.
            events += shifted
            continue
        try:
            if videos := _read_playlist(table, first, media, problems):
                listed = {"", "Not found", *(video.path for video in videos)}
                if unlisted := {row.path for row in shifted} - listed:
                    raise InputError(
                        f"{min(unlisted)} is not among its first player's videos. Export it again."
                    )
                events += (piece for row in shifted for piece in _split_event(row, videos))
            else:
                events += _place_by_duration(shifted, float(totals_s[first]), media)
        except InputError as error:
            problems.errors.append(f"{table.name}, observation '{name}': {error}")
    return events


def read_project(path: Path, options: DataOptions, problems: Problems) -> list[Row]:
    """Returns a row for each state event of each observation of videos, with times on its video's clock."""
    try:
        project = json.loads(decode_text(path.read_bytes(), path.name)[0])
        behaviors = project["behaviors_conf"].values()
        states = {behavior["code"] for behavior in behaviors if "state" in behavior["type"].lower()}
        observations = project["observations"]
        subjects = {event[1]: None for each in observations.values() for event in each["events"]}
        selected = select_tiers(path.name, subjects, options.tiers) if options.tiers else set(subjects)
        return [
            row
            for name, observation in observations.items()
            for row in _read_observation(
                observation, f"{path.name}, observation '{name}'", states, selected, problems
            )
        ]
    except (ValueError, KeyError, IndexError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path.name} is not a valid BORIS project ({error!r}). Save it again in BORIS."
        ) from None


def _read_observation(
    observation: dict[str, Any], location: str, states: set[str], subjects: set[str], problems: Problems
) -> list[Row]:
    if observation["type"] != "MEDIA" or not (paths := observation["file"]["1"]):
        problems.warnings.append(f"{location} is left out: it has no video.")
        return []
    if any(files for player, files in observation["file"].items() if player != "1"):
        problems.notes.append(f"{location} has several players. Times refer to the first.")
    starts_s = [0, *accumulate(float(observation["media_info"]["length"][path]) for path in paths[:-1])]
    videos = list(map(_Video, paths, starts_s, [*starts_s[1:], math.inf]))
    offset_s = float(observation.get("time offset") or 0)
    events = sorted(
        (float(time_s) - offset_s, subject, behavior, modifiers)
        for time_s, subject, behavior, modifiers, *_ in observation["events"]
        if subject in subjects and math.isfinite(time_s)
    )
    if point_count := sum(behavior not in states for _, _, behavior, _ in events):
        problems.warnings.append(
            f"{location}: {point_count:,} point events have no duration, and are left out."
        )
    events = [event for event in events if event[2] in states]
    wearers = {subject for _, subject, _, _ in events} - {""}
    wearer = wearers.pop() if len(wearers) == 1 else ""
    started: dict[tuple[str, str, str], Row] = {}
    rows: list[Row] = []
    for time_s, subject, behavior, modifiers in events:  # A state's events alternate between start and stop.
        if row := started.pop((subject, behavior, modifiers), None):
            rows += _split_event(replace(row, end=time_s), videos)
        else:
            event_location = f"{location}, '{behavior}' at {time_s + offset_s:g} s"
            started[subject, behavior, modifiers] = Row(
                event_location, "", time_s, action=behavior, wearer=wearer
            )
    # One missing event swaps every later start and stop of its behavior.
    problems.errors += [
        f"{row.location} has no stop. Use 'Fix unpaired events' in BORIS." for row in started.values()
    ]
    return rows


def _pair_events(
    table: DataTable, rows: dict[int, Row], types: list[str], problems: Problems
) -> dict[int, Row]:
    """Joins each START of a tabular export with the next STOP of the same subject, behavior and modifiers."""
    columns = [key for key in table.columns if re.match("observation_id$|subject$|behavior$|modifier", key)]
    identities = list(zip(*map(table.get_cells, columns), strict=True))
    started: dict[tuple[str, ...], int] = {}
    paired, unpaired = {}, []
    for index in sorted(rows, key=lambda index: rows[index].start):
        start_index = started.pop(identities[index], None)
        if types[index] == "START":
            started[identities[index]] = index
            unpaired += [] if start_index is None else [start_index]
        elif start_index is None:
            unpaired.append(index)
        else:
            paired[start_index] = replace(rows[start_index], end=rows[index].start)
    for index in sorted([*unpaired, *started.values()]):
        problems.warnings.append(f"{rows[index].location} is left out: it has no matching START or STOP.")
    return dict(sorted(paired.items()))


def _get_preamble_values(table: DataTable, key: str) -> list[str]:
    """Returns the values that version 7's tabular export lists under `key`, above the header."""
    return [row[1].strip() for row in table.preamble if len(row) > 1 and to_key(row[0]) == key]


def _read_preamble_offset(table: DataTable) -> float:
    return next((_parse_seconds(cell) for cell in _get_preamble_values(table, "time_offset_s")), 0.0)


def _parse_seconds(cell: str) -> float:
    try:
        return float(cell.replace(",", ".") or 0)
    except ValueError:
        raise InputError(f"The duration or time offset '{cell[:40]}' is not a number of seconds.") from None


def _read_playlist(table: DataTable, index: int, media: MediaResolver, problems: Problems) -> list[_Video]:
    """Returns the first player's videos, or an empty list if the export does not list them."""
    source, *other_players = table.get_cells("source")[index].split("|")
    paths = (
        re.sub(r"^player #\d+: ?", "", source).split(";")
        if source
        else _get_preamble_values(table, "player_1")
    )
    if other_players or _get_preamble_values(table, "player_2"):
        problems.notes.append(
            f"{table.name} has several players. Times refer to the first: {', '.join(paths)}."
        )
    if len(paths) < 2:
        return [_Video(path, 0, math.inf) for path in paths]
    stated = table.get_cells("media_duration_s")[index].partition("|")[0].split(";")
    if len(stated) == len(paths) and "NA" not in stated:
        durations_s = [_parse_seconds(cell) for cell in stated[:-1]]
    else:
        durations_s = [media.open_recording(media.find_path(path)).duration_s for path in paths[:-1]]
    starts_s = [0, *accumulate(durations_s)]
    return list(map(_Video, paths, starts_s, [*starts_s[1:], math.inf]))


def _split_event(row: Row, videos: list[_Video]) -> Iterator[Row]:
    """Yields the part of an event in each video. An invalid time range passes through, to be reported."""
    first = max(
        (video for video in videos if video.start_s <= row.start),
        key=lambda video: video.start_s,
        default=videos[0],
    )
    for video in videos[videos.index(first) :]:
        if video is first or row.end > video.start_s + TIME_TOLERANCE_S:
            start_s = row.start - video.start_s if video is first else 0.0
            yield replace(row, path=video.path, start=start_s, end=min(row.end, video.end_s) - video.start_s)


def _place_by_duration(rows: list[Row], total_s: float, media: MediaResolver) -> list[Row]:
    """Places version 7's aggregated events, which name only the video in which each one starts.

    A video in which none starts is not named at all. Its duration is what `total_s` leaves unexplained.
    """
    starts_s, durations_s = defaultdict(list), {}
    for row in sorted(rows, key=lambda row: row.start):
        starts_s[row.path].append(row.start)
    for path in filter(None, starts_s):
        with suppress(UnusableRowError):  # A missing video is reported with its rows.
            durations_s[path] = media.open_recording(media.find_path(path)).duration_s
    unnamed_s = total_s - sum(durations_s.values())
    gaps_s = [0, unnamed_s] if unnamed_s > 1 else [0]
    videos: list[_Video] = []
    for (path, duration_s), earliest_s in zip(
        durations_s.items(), accumulate(durations_s.values(), initial=0.0), strict=False
    ):
        first_s = starts_s[path][0] + TIME_TOLERANCE_S
        last_s = starts_s[path][-1] - duration_s - TIME_TOLERANCE_S
        possible_s = [earliest_s + gap_s for gap_s in gaps_s if last_s <= earliest_s + gap_s <= first_s]
        if len(possible_s) != 1:
            raise InputError(
                f"its times count across videos of {total_s:g} s in all, and the export does not show where "
                f"{path} ({duration_s:.1f} s) starts. Export tabular events, or use BORIS 8 or later."
            )
        videos.append(_Video(path, possible_s[0], possible_s[0] + duration_s))
    return [
        piece for row in rows for piece in (_split_event(row, videos) if row.path in durations_s else [row])
    ]

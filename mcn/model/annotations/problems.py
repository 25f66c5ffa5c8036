"""Collects the problems of a data set, so that the user sees all of them at once."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from mcn.model.errors import InputError
from mcn.model.grouping import group_by

MAX_LINES = 20
MAX_REPEATS = 3
_VALUE = re.compile(r"'[^']*'|\S*[\d/\\]\S*|\S+\.\w+")  # quoted text, numbers and file names


@dataclass
class Problems:
    errors: list[str] = field(default_factory=list)  # the data would be misread, so it is rejected
    warnings: list[str] = field(default_factory=list)  # the data trains, perhaps without some rows
    notes: list[str] = field(default_factory=list)  # how the data was read

    def raise_errors(self) -> None:
        if self.errors:
            raise InputError("\n".join(summarize_messages(self.errors, MAX_LINES)), "invalid_data")


def summarize_messages(messages: Iterable[str], max_lines: int | None = None) -> list[str]:
    """Merges messages that differ only in their values into one line, and keeps at most `max_lines`."""
    groups = group_by(dict.fromkeys(messages), lambda message: _VALUE.sub("", message))
    lines = []
    for first, *others in groups.values():
        if len(others) < MAX_REPEATS:
            lines += [first, *others]
        else:
            rows = [number for message in others[:5] for number in re.findall(r", row (\d+)", message)[:1]]
            listed = f": rows {', '.join(rows)}{' and others' if len(others) > 5 else ''}" if rows else ""
            lines.append(f"{first} ({len(others):,} more like this{listed})")
    if max_lines and len(lines) > max_lines:
        lines[max_lines:] = [f"... and {len(lines) - max_lines} more. `mcn-train inspect` lists them all."]
    return lines

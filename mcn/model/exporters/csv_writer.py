"""The gaze, actions and fixations tables, as rows and as CSV text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from mcn.model.results import Chunk, Segment
from mcn.model.schemas import VideoMetadata

if TYPE_CHECKING:
    from mcn.model.gaze.fixations import Fixation

GAZE_COLUMNS = ["frame", "time", "x", "y", "x_px", "y_px", "confidence", "action", "source"]
ACTION_COLUMNS = ["start", "end", "action", "probability"]
FIXATION_COLUMNS = ["start", "end", "x", "y", "action", "source", "method", "is_estimate"]


def build_gaze_rows(chunk: Chunk, video: VideoMetadata) -> list[tuple[Any, ...]]:
    return [
        (index, time_s, x, y, x * video.width, y * video.height, confidence, chunk.label, source)
        for index, time_s, (x, y), confidence, source in chunk.to_rows()
    ]


def build_action_rows(segments: Iterable[Segment]) -> list[tuple[Any, ...]]:
    return [(segment.start, segment.end, segment.label, segment.probability) for segment in segments]


def format_gaze_csv(chunk: Chunk, video: VideoMetadata) -> str:
    """Returns the chunk's part of the gaze table. The first part includes the header."""
    formats = ("d", ".6f", ".6f", ".6f", ".2f", ".2f", ".6f", "", "")
    return _format_header(GAZE_COLUMNS, chunk) + _format_rows(build_gaze_rows(chunk, video), formats)


def format_actions_csv(chunk: Chunk) -> str:
    """Returns the chunk's part of the actions table. The first part includes the header."""
    return _format_header(ACTION_COLUMNS, chunk) + format_action_rows(chunk.segments)


def format_action_rows(segments: Iterable[Segment]) -> str:
    return _format_rows(build_action_rows(segments), (".6f", ".6f", "", ".6f"))


def format_fixations_csv(fixations: Iterable["Fixation"]) -> str:
    formats = (".6f", ".6f", ".6f", ".6f", "", "", "", "d")
    return ",".join(FIXATION_COLUMNS) + "\r\n" + _format_rows(fixations, formats)


def _format_header(columns: Sequence[str], chunk: Chunk) -> str:
    return ",".join(columns) + "\r\n" if chunk.first_index == 0 else ""


def _format_rows(rows: Iterable[Sequence[Any]], formats: Sequence[str]) -> str:
    return format_csv(map(_format_cell, row, formats) for row in rows)


def _format_cell(cell: Any, format_spec: str) -> str:
    """An empty `format_spec` marks a text column."""
    return format(cell, format_spec) if format_spec else escape_formula(cell)


def format_csv(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()


def escape_formula(text: str | None) -> str:
    """Prefixes an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if text and (text.lstrip().startswith(("=", "+", "-", "@")) or text[0] in "\t\r"):
        return f"'{text}"
    return text or ""


def unescape_formula(text: str) -> str:
    """Removes the apostrophe that `escape_formula` adds."""
    return re.sub(r"^'(?=[=+@-])", "", text)

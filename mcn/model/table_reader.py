"""Reads delimited text and workbooks as people save them, or reports the row that is invalid and why."""

import codecs
import csv
import io
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import chain, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mcn.model.errors import InputError

DELIMITERS = ",;\t|"
MAX_HEADER_ROW = 100
MISSING_VALUES = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
# 1,234 and 1.234 each mean a thousand in some locales and about one in others.
AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
DECIMAL = re.compile(r"[+-]?\d+[.,]\d+")
GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}([.,'\u2019\s])\d{3}(\1\d{3})*((?!\1)[.,]\d+)?")
CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]?\d(?:[.,]\d+)?)")
FLAGS = dict.fromkeys(["1", "1_0", "true", "yes", "valid"], True)
FLAGS |= dict.fromkeys(["0", "0_0", "false", "no", "invalid"], False)
WORKBOOK_SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
UNITS_PER_SECOND = dict.fromkeys(["s", "sec", "seconds"], 1.0) | dict.fromkeys(["min", "minutes"], 1 / 60)
UNITS_PER_SECOND |= dict.fromkeys(["ms", "msec", "millis", "milliseconds"], 1e3)
UNITS_PER_SECOND |= {"us": 1e6, "μs": 1e6, "ns": 1e9}
TIME_SUFFIXES = ["", *(f"_{unit}" for unit in UNITS_PER_SECOND)]

HeaderTest = Callable[[Collection[str]], bool]


class TableError(InputError):
    code = "invalid_table"


class MissingHeaderError(TableError):
    pass


def to_key(name: str) -> str:
    """Removes a name's case and punctuation: 'Gaze X [px]' becomes 'gaze_x_px'."""
    return "_".join(re.findall(r"[^\W_]+", name.casefold()))


@dataclass
class DataTable:
    """Text cells by column key. A column that the table lacks reads as empty cells."""

    name: str
    header: list[str]
    delimiter: str = "\t"
    encoding: str = "utf-8"
    preamble: list[list[str]] = field(default_factory=list)  # the rows above the header, and comments
    cells: dict[int, list[str]] = field(default_factory=dict)  # by column index
    row_numbers: list[int] = field(default_factory=list)  # as a spreadsheet shows them
    errors: list[tuple[int, str]] = field(default_factory=list)  # a row index and a message

    def __len__(self) -> int:
        return len(self.row_numbers)

    @property
    def columns(self) -> list[str]:
        return [to_key(name) for name in self.header]

    def find_column(self, keys: Iterable[str]) -> str:
        """Returns the first of `keys` that is a column, or ''."""
        columns = self.columns
        return next((key for key in keys if key in columns), "")

    def locate_row(self, index: int) -> str:
        return f"{self.name}, row {self.row_numbers[index]}"

    def raise_first_error(self) -> None:
        """Raises the first error in the cells parsed so far, if there is one."""
        if self.errors:
            index, message = min(self.errors)
            raise TableError(f"{self.locate_row(index)}: {message}")

    def get_cells(self, column: str) -> list[str]:
        if not column or column not in self.columns:
            return [""] * len(self)
        if self.columns.count(column) > 1:
            raise TableError(f"{self.name} has two columns named '{column}'. Remove one.")
        return self.cells[self.columns.index(column)]

    def parse_flags(self, column: str, default: bool) -> NDArray[np.bool_]:
        if not column or column not in self.columns:
            return np.full(len(self), default)
        cells = self.get_cells(column)
        flags = {cell: FLAGS.get(to_key(cell)) if cell else default for cell in set(cells)}
        if None in flags.values():
            index = next(index for index, cell in enumerate(cells) if flags[cell] is None)
            self.errors.append((index, f"{column} is '{cells[index][:40]}', which is neither 1 nor 0."))
        return np.array([flags[cell] for cell in cells], bool)

    def parse_numbers(self, column: str) -> NDArray[np.float64]:
        """Returns NaN for an empty cell, and for one that was added to `errors`."""
        return self._parse_column(column, _parse_number)

    def parse_matrix(self, *columns: str) -> NDArray[np.float64]:
        """Returns the numbers of `columns` side by side."""
        return np.column_stack([self.parse_numbers(column) for column in columns])

    def parse_seconds(self, column: str, unit: str = "") -> NDArray[np.float64]:
        """Parses clock times, and numbers in `unit`, else in the column name's unit, else in seconds."""
        unit = unit or ("" if "ss" in column.split("_") else column.rpartition("_")[2])
        cells, per_second = self.get_cells(column), UNITS_PER_SECOND.get(unit, 1)
        # Milliseconds usually have no decimals, so 1.250 is ambiguous whatever the other columns use.
        marked = [cell for cell in cells if "." in cell or "," in cell] if per_second > 1 else []
        is_ambiguous = marked and all(map(AMBIGUOUS.fullmatch, marked))
        values = self._parse_column(column, _parse_time, "?" if is_ambiguous else "")
        return values / np.where([":" in cell for cell in cells], 1, per_second)

    def _parse_column(
        self, column: str, parse: Callable[[str, str], float], decimal_mark: str = ""
    ) -> NDArray[np.float64]:
        cells = self.get_cells(column)
        decimal_mark = decimal_mark or self._find_decimal_mark(cells)
        if decimal_mark == ".":
            with suppress(ValueError):
                return np.array([cell or "nan" for cell in cells], np.float64)
        values = np.full(len(cells), np.nan)
        for index, cell in enumerate(cells):
            try:
                if cell.casefold() not in MISSING_VALUES:
                    values[index] = parse(cell, decimal_mark)
            except ValueError as error:
                self.errors.append((index, f"{column} is '{cell[:40]}', which {error}"))
        return values

    def _find_decimal_mark(self, cells: list[str]) -> str:
        """Uses the first unambiguous number, in `cells` or another column, or else the delimiter."""
        others = (cell for column in self.cells.values() for cell in column[:100] if DECIMAL.fullmatch(cell))
        for cell in chain(cells, others):
            marks = re.findall("[.,]", cell) if "." in cell or "," in cell else None
            if marks and marks.count(marks[-1]) == 1 and not AMBIGUOUS.fullmatch(cell):
                return str(marks[-1])
        return "," if self.delimiter == ";" else "."

    def append_rows(self, rows: Iterator[list[str]], header_row: int, keep: Collection[str] | None) -> None:
        """Appends the rows after `header_row`, except blank rows, comments and repeats of the header."""
        self.preamble = list(islice(rows, header_row))[:-1]
        self.cells = {index: [] for index, key in enumerate(self.columns) if keep is None or key in keep}
        width, kept_columns, number = len(self.header), list(self.cells.items()), header_row
        try:
            for number, row in enumerate(rows, header_row + 1):
                if not "".join(row).strip() or row == self.header:
                    continue
                if row[0][:1] == "#" and not any(row[1:]):
                    self.preamble.append(row)
                    continue
                if len(row) != width:
                    if "".join(row[width:]).strip():
                        message = f"it has {len(row)} cells for {width} columns."
                        self.errors.append((len(self), f"{message} Quote cells that hold the delimiter."))
                    row += [""] * (width - len(row))
                for index, cells in kept_columns:
                    cells.append(row[index].strip())
                self.row_numbers.append(number)
        except csv.Error as error:
            message = f"a quotation mark is not closed or not doubled ({error})."
            raise TableError(f"{self.name}, row {number + 1}: {message}") from None


def _parse_number(cell: str, decimal_mark: str) -> float:
    cell = cell.replace("\u2212", "-")
    if AMBIGUOUS.fullmatch(cell):
        if decimal_mark not in cell:
            raise ValueError("could have a decimal mark or a thousands separator. Use 1234 or 1.2340.")
    elif grouped := GROUPED.fullmatch(cell):
        if not grouped[3] and grouped[1] == decimal_mark:
            raise ValueError("has more than one decimal mark.")
        cell = cell.replace(grouped[1], "")
    try:
        return float(cell.removesuffix("%").replace(",", ".")) / (100 if cell.endswith("%") else 1)
    except ValueError:
        raise ValueError("is not a number.") from None


def _parse_time(cell: str, decimal_mark: str) -> float:
    if clock := CLOCK.fullmatch(cell):
        return int(clock[1] or 0) * 3600 + int(clock[2]) * 60 + float(clock[3].replace(",", "."))
    if ":" in cell:
        raise ValueError("is not a time. Use seconds, or a clock time such as 1:02.5 or 0:01:02.5.")
    return _parse_number(cell, decimal_mark)


def decode_text(data: bytes, name: str) -> tuple[str, str]:
    """Returns the text and its encoding: that of a byte-order mark, else UTF-8, else Windows-1252."""
    from bs4.dammit import UnicodeDammit

    if not data.removeprefix(codecs.BOM_UTF8):
        raise TableError(f"{name} is empty.")
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    text, encoding = decoded.unicode_markup or "", decoded.original_encoding or ""
    is_supported = encoding.startswith(("utf-", "windows-1252")) and "\0" not in text[:4096]
    if not is_supported or decoded.contains_replacement_characters:
        raise TableError(f"{name} is not UTF-8, UTF-16 or Windows-1252 text. Save it as 'CSV UTF-8'.")
    return text, encoding


def parse_csv(
    data: bytes, name: str, is_header: HeaderTest | None, expected: str, keep: Collection[str] | None = None
) -> DataTable:
    """Parses the rows below the first one whose keys satisfy `is_header`.

    Args:
        is_header: None for a table without a header, whose columns are then named 1, 2, 3...
        expected: Describes the header in the message of `MissingHeaderError`.
        keep: The keys of the columns to hold in memory. By default all.
    """
    text, encoding = decode_text(data, name)
    head = text[: csv.field_size_limit()]
    candidates = []
    for delimiter in (mark for mark in DELIMITERS if mark == "," or mark in head):
        rows = csv.reader(io.StringIO(head, newline=""), delimiter=delimiter, skipinitialspace=True)
        candidates.append((*_find_header(rows, is_header), delimiter))
    if is_header is None and any(len(header) > 1 for header, _, other in candidates if other in ";\t"):
        candidates.pop(0)  # The commas may be decimal marks, or part of a label.
    header, header_row, delimiter = max(candidates, key=lambda candidate: len(candidate[0]))
    if not header:
        first_line = "".join(head.lstrip()[:120].splitlines()[:1])
        raise MissingHeaderError(f"{name} needs a header row with {expected}. It begins: '{first_line}'.")
    table = DataTable(name, header, delimiter, encoding)
    lines = io.TextIOWrapper(io.BytesIO(text.encode()), "utf-8", newline="")  # smaller than StringIO
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    table.append_rows(rows, header_row, keep)
    return table


def _find_header(rows: Iterable[list[str]], is_header: HeaderTest | None) -> tuple[list[str], int]:
    """Returns the header and its row number, or an empty header."""
    rows = list(islice(rows, MAX_HEADER_ROW))
    if is_header is None:
        return [str(index + 1) for index in range(max(map(len, rows), default=0))], 0
    for number, row in enumerate(rows, 1):
        if is_header({to_key(cell) for cell in row}):
            return [cell.strip() for cell in row], number
    return [], 0


def read_tables(
    path: Path, is_header: HeaderTest | None, expected: str, keep: Collection[str] | None = None
) -> Sequence[DataTable]:
    """Reads a text file as `parse_csv` does, or each sheet of a workbook that has the header."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if not data.startswith(WORKBOOK_SIGNATURES):
        return [parse_csv(data, path.name, is_header, expected, keep)]
    tables = []
    for sheet_name, rows in _read_sheets(data, path.name):
        header, header_row = _find_header(rows, is_header)
        if header:
            tables.append(DataTable(f"{path.name} [{sheet_name}]", header))
            tables[-1].append_rows(iter(rows), header_row, keep)
    if not tables:
        raise MissingHeaderError(f"{path.name} needs a sheet whose header row has {expected}.")
    return tables


def read_table(
    path: Path, is_header: HeaderTest, expected: str, keep: Collection[str] | None = None
) -> DataTable:
    """Reads a file that must hold exactly one table."""
    table, *others = read_tables(path, is_header, expected, keep)
    if others:
        raise TableError(f"{path.name} has {len(others) + 1} sheets of data. Save each as a file.")
    return table


def _read_sheets(data: bytes, name: str) -> Iterator[tuple[str, list[list[str]]]]:
    """Yields each sheet's name and cells. Times and durations become h:mm:ss text."""
    from python_calamine import CalamineError, CellError, load_workbook

    def format_cell(value: object) -> str:
        if isinstance(value, CellError):
            return value.value
        if isinstance(value, timedelta):
            return f"{value // timedelta(hours=1)}:{value.seconds // 60 % 60}:{value.total_seconds() % 60:f}"
        return str(int(value) if isinstance(value, float) and value.is_integer() else value)

    is_ods = b"opendocument" in data[:100]  # calamine cannot list its merged cells.
    try:
        with load_workbook(io.BytesIO(data)) as workbook:
            for sheet_name in workbook.sheet_names:
                sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=not is_ods)
                rows = [
                    [format_cell(value) for value in row]
                    for row in sheet.to_python(skip_empty_area=False, preserve_errors=True)
                ]
                for (top, left), (bottom, _) in [] if is_ods else sheet.merged_cell_ranges:
                    for row in rows[top + 1 : bottom + 1]:  # A merged cell applies to each row that it spans.
                        row[left : left + 1] = rows[top][left : left + 1]
                yield sheet_name, rows
    except CalamineError as error:
        raise TableError(f"{name} is not a readable workbook ({error}). Save it as 'CSV UTF-8'.") from None

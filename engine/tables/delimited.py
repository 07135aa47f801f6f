"""Reading CSV and TSV files as people and spreadsheets save them, with every cell as text.

The separator may be a comma, a semicolon, a tab or a bar. Titles may stand above the header, and comments,
blank lines and repeats of the header below it. A row that is too short or too long is an error.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import polars as pl

from tunnelprobe.errors import Flag, InputError
from tunnelprobe.files import decode_exactly, with_plain_line_ends
from tunnelprobe.tables.cells import tidy_text, unescape_names
from tunnelprobe.tables.limits import MAX_COLUMNS, check_shape
from tunnelprobe.tables.schemas import column_key

NO_HEADER_ADVICE = (
    "If its first row is no header, add one, or name its columns with extract's ",
    Flag("column_names"),
    ", such as label,text.",
)

# Where separators fit equally well, the first wins.
_COMMA_FIRST = ",;\t|"
_TAB_FIRST = "\t,;|"

# The header is looked for within the first rows and characters.
_HEAD_ROWS = 100
_HEAD_CHARACTERS = 1_000_000

_BATCH_CELLS = 200_000  # cells that are held as Python strings at one time
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_QUOTED = re.compile(r' *"((?:[^"]|"")*)"')
_COMMENT_STARTS = ("# ", "```")
_BINARY_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1\x15")  # zip, .xls, gzip, Parquet


class _Row(NamedTuple):
    """One row of a file."""

    line: int  # the number of its last line
    cells: list[str]
    written: str  # as it stands in the file, with its quotes


def read_delimited(
    path: Path,
    content: bytes,
    wanted: Sequence[str],
    texts: Sequence[str] = (),
    column_names: Sequence[str] = (),
) -> tuple[pl.DataFrame, str]:
    """Return the table of text in a file's `content`, and its separator.

    The `wanted` column names help to find the header. `texts` names columns whose quoted cells are kept
    exactly. `column_names` are those of a file that has no header.
    """
    if content.startswith(_BINARY_STARTS):
        raise InputError(
            f"{path} is a workbook, an archive or misnamed Parquet. Save it as CSV, or name Parquet .parquet."
        )
    text = decode_exactly(content, path)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # a cell may hold a whole document
    head = with_plain_line_ends(text[:_HEAD_CHARACTERS])

    separator = _separator_without_header(path, head, wanted, column_names) if column_names else None
    if separator is not None:
        rows = chain([_Row(0, list(column_names), "")], _rows(text, 0, separator))
        return _collect(path, rows, 0, texts), separator

    # In a table of one column, nothing but the suffix tells the separator.
    found = _find_header(head, wanted, _TAB_FIRST if path.suffix.lower() == ".tsv" else _COMMA_FIRST)
    if found is None:
        raise InputError(f"{path} is empty or is not a table. Give a CSV file with a header row.")
    separator, header_line = found
    n_lines_above = header_line - 1
    return _collect(path, _rows(text, n_lines_above, separator), n_lines_above, texts), separator


# Finding the separator and the header


def _find_header(head: str, wanted: Sequence[str], separators: str) -> tuple[str, int] | None:
    """Return the separator and the number of the header's line, or None if `head` has no rows.

    The header is the row with most of the wanted names. Among equals it is the first full row whose width
    is the commonest.
    """
    wanted_keys = set(map(column_key, wanted))
    declared = re.match(r'"?sep=(.)"?\s*\n', head)  # Excel's way to name the separator
    if declared and declared[1] in separators:
        separators = declared[1]

    best = None
    best_merit = (-1, -1, -1)
    for separator in separators:
        rows = _first_rows(head, separator)
        if declared:
            rows = rows[1:]
        n_rows_by_width = Counter(len(row.cells) for row in rows)
        filled_counts = [_n_filled(row.cells) for row in rows]
        for row, n_filled in zip(rows, filled_counts, strict=True):
            n_wanted = len(wanted_keys & set(map(column_key, row.cells[:MAX_COLUMNS]))) if wanted_keys else 0
            is_full = n_filled >= max(filled_counts) - 1 and n_filled > 1  # pandas leaves its index unnamed
            width = len(row.cells)
            merit = (n_wanted, n_rows_by_width[width], width) if is_full else (n_wanted, 0, 0)
            if merit > best_merit:
                best = (separator, row.line)
                best_merit = merit
    return best


def _separator_without_header(
    path: Path, head: str, wanted: Sequence[str], names: Sequence[str]
) -> str | None:
    """Return the separator that gives each row a cell for each name, or None if the file has a header."""
    header_keys = set(map(column_key, [*wanted, *names]))
    n_fitting_rows = {}
    for separator in _TAB_FIRST:
        rows = list(islice(_tab_rows(_lines(head)), _HEAD_ROWS)) if separator == "\t" else []
        if not rows:
            rows = _first_rows(head, separator)
        if rows and header_keys.intersection(map(column_key, rows[0].cells)):
            return None
        n_fitting_rows[separator] = sum(len(row.cells) == len(names) for row in rows)
    best = max(n_fitting_rows, key=n_fitting_rows.__getitem__)
    if not n_fitting_rows[best]:
        raise InputError(
            Flag("column_names"),
            f" names {len(names)} columns, and no row of {path} has that many cells. Name each one.",
        )
    return best


def _first_rows(head: str, separator: str) -> list[_Row]:
    """Return the first rows that are not comments, or none if they cannot be read with this separator."""
    rows = _csv_rows(io.StringIO(head), separator, strict=False)
    try:
        return list(islice((row for row in rows if not _is_comment(row)), _HEAD_ROWS))
    except csv.Error:
        return []


def _n_filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _is_blank(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


def _is_comment(row: _Row) -> bool:
    return len(row.cells) == 1 and row.written.lstrip(" ").startswith(_COMMENT_STARTS)


# Splitting text into rows


def _rows(text: str, start: int, separator: str) -> Iterator[_Row]:
    """Yield the rows from the line `start` on, which is counted from 0."""
    plain_columns: set[int] = set()
    if separator == "\t" and '"' in text:
        plain_columns = _columns_with_plain_quotes(_tab_rows(_lines(text, start)))
    if not plain_columns:
        yield from _csv_rows(_lines(text, start), separator, strict=True)
        return
    for row in _tab_rows(_lines(text, start)):
        for column, cell in enumerate(row.cells):
            quoted = None if column in plain_columns else _QUOTED.fullmatch(cell)
            if quoted:
                row.cells[column] = quoted[1].replace('""', '"')
        yield row


def _lines(text: str, start: int = 0) -> Iterator[str]:
    """Yield the lines from `start` on, with their ends. A StringIO would take 4 bytes a character."""
    return islice((line[0] for line in _LINE.finditer(text)), start, None)


def _csv_rows(lines: Iterable[str], separator: str, *, strict: bool) -> Iterator[_Row]:
    """Yield each row that is not blank, by CSV's rules for quotes."""
    lines_of_row: list[str] = []

    def recorded() -> Iterator[str]:
        for line in lines:
            lines_of_row.append(line)
            yield line

    reader = csv.reader(recorded(), delimiter=separator, skipinitialspace=True, strict=strict)
    for cells in reader:
        if not _is_blank(cells):
            yield _Row(reader.line_num, cells, "".join(lines_of_row))
        lines_of_row.clear()


def _tab_rows(lines: Iterable[str]) -> Iterator[_Row]:
    """Yield each line that is not blank as a row, with its quotes left in."""
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield _Row(number, line.rstrip("\r\n").split("\t"), line)


def _columns_with_plain_quotes(rows: Iterable[_Row]) -> set[int]:
    """Return the columns of a TSV file in which a quote is a character like any other.

    There are none unless all lines have as many tabs, so that no quote hides a tab or a line end.
    """
    widths = set()
    columns = set()
    for row in rows:
        if not _is_comment(row):
            widths.add(len(row.cells))
        if '"' not in row.written:
            continue
        for column, cell in enumerate(row.cells):
            if '"' in cell and not _QUOTED.fullmatch(cell):
                columns.add(column)
    return columns if len(widths) == 1 and widths != {1} else set()


# Gathering rows into a table


class _Cells:
    """Gathers a table's cells row by row, and hands them over as columns.

    All columns go through Polars as one series, since a call costs more than a short column does.
    """

    def __init__(self, path: Path, width: int, text_columns: Iterable[int]) -> None:
        self._path = path
        self._width = width
        self._n_rows = 0
        self._batches: list[pl.Series] = []
        self._pending: list[str] = []  # the cells of the latest rows, one row after another
        self._texts: dict[int, list[str | None]] = {column: [] for column in text_columns}

    def add(self, cells: list[str], written: str) -> None:
        """Add a row of `width` cells, which stands in the file as `written`."""
        for column, texts in self._texts.items():
            texts.append(_exact_cell(cells[column], written))
            cells[column] = ""
        self._pending += cells
        self._n_rows += 1
        if len(self._pending) >= _BATCH_CELLS:
            self._flush()

    def columns(self) -> list[pl.Series]:
        """Return the columns, unnamed. One query reorders the cells, however many columns there are."""
        self._flush()
        by_row = pl.concat(self._batches, rechunk=True)
        position = pl.int_range(len(by_row), dtype=pl.UInt32)
        height = max(self._n_rows, 1)
        row = position % height
        column = position // height
        by_column = by_row.to_frame().select(pl.first().gather(row * self._width + column)).to_series()
        columns = [by_column.slice(index * self._n_rows, self._n_rows) for index in range(self._width)]
        for index, texts in self._texts.items():
            columns[index] = pl.Series(texts, dtype=pl.String)
        return columns

    def _flush(self) -> None:
        check_shape(self._path, self._n_rows, self._width)
        self._batches.append(tidy_text(pl.Series(self._pending, dtype=pl.String)))
        self._pending = []


def _collect(path: Path, rows: Iterator[_Row], n_lines_above: int, texts: Sequence[str]) -> pl.DataFrame:
    """Return the table of some rows, the first of which is the header."""
    line = 0
    try:
        line, header, _ = next(rows, _Row(0, [""], ""))
        check_shape(path, 0, len(header))
        names = _header_names(header)
        width = len(names)
        text_columns = {index for name in texts if (index := _index_of(name, names)) is not None}
        only_texts = width == 1 and 0 in text_columns  # there, a line that begins with # is a text
        gathered = _Cells(path, width, text_columns)
        for row in rows:
            line = row.line
            if _is_comment(row) and not (only_texts and row.cells[0].startswith("#")):
                continue
            if len(row.cells) < width or not _is_blank(row.cells[width:]):
                raise InputError(
                    f"{path}, line {line + n_lines_above}: {len(row.cells)} cells under a header of {width}. "
                    "Complete or remove the line, and put quotes round any cell that holds a separator."
                )
            cells = row.cells[:width]
            if cells != header[:width]:  # files that were joined end to end repeat their header
                gathered.add(cells, row.written)
    except csv.Error as error:
        problem = f"{path}, after line {line + n_lines_above}: {error}. Check the quotes there."
        raise InputError(problem) from error
    return _named_table(path, gathered.columns(), names)


def _header_names(header: list[str]) -> list[str]:
    """Return the names in a header's cells, less the empty ones at its end."""
    names = [with_plain_line_ends(name).strip() for name in header]
    while names and not names[-1]:
        names.pop()
    return unescape_names(names)


def _index_of(name: str, names: list[str]) -> int | None:
    """Return the position of a column, in any spelling of its name, or None if it is absent."""
    if name in names:
        return names.index(name)
    keys = list(map(column_key, names))
    return keys.index(column_key(name)) if column_key(name) in keys else None


def _exact_cell(cell: str, written: str) -> str | None:
    """Return a quoted cell as it is, and any other without the space around it. An empty cell is None."""
    stripped = cell.strip().strip("\0")
    is_quoted = stripped != cell and '"' + cell.replace('"', '""') + '"' in written
    return (cell if is_quoted else stripped) or None


def _named_table(path: Path, columns: list[pl.Series], names: list[str]) -> pl.DataFrame:
    """Return the columns under their names. An unnamed first column is a row index, and is left out."""
    for name, count in Counter(names).items():
        if name and count > 1:
            problem = f'{path} has {count} columns called "{name}". Rename or remove all but one. '
            raise InputError(problem, *NO_HEADER_ADVICE)
    named = []
    for index, (name, column) in enumerate(zip(names, columns, strict=True)):
        if name:
            named.append(column.alias(name))
        elif index > 0 and column.count():
            problem = f"{path}: column {index + 1} has values but no name. Name it in the header. "
            raise InputError(problem, *NO_HEADER_ADVICE)
    return pl.DataFrame(named)

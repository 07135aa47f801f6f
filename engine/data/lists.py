"""Lists of files with no header: a path or an id on each line, perhaps with a label or more after it."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from tunnelprobe.data.finding import Finder
from tunnelprobe.data.given_splits import SPLIT_WORDS
from tunnelprobe.data.modalities import IMAGE, SOUND
from tunnelprobe.errors import InputError
from tunnelprobe.files import decode_text
from tunnelprobe.progress import without_notes
from tunnelprobe.tables import MAX_BYTES

_SUFFIXES = "|".join(map(re.escape, IMAGE.suffixes + SOUND.suffixes))
_UP_TO_SUFFIX = re.compile(rf"(.+?(?:{_SUFFIXES}))(?:[ :]+(.*))?", re.I)
_NUMBERS = re.compile(r"[-+0-9.eE ]+")


def read_lines(path: Path) -> list[str]:
    lines = (line.strip() for line in decode_text(path.read_bytes(), path).split("\n"))
    return [line for line in lines if line and not line.startswith("#")]


def read_list(path: Path, header: Sequence[str], finder: Finder) -> pl.DataFrame | None:
    """The columns `path`, `label` and `split` if plain, and `column_N`. None for a table with a header.

    `header` is the row that passes for one. If that names a file, or the first line does, it is none.
    """
    if path.suffix.lower() not in (".txt", ".csv", ".tsv") or path.stat().st_size > MAX_BYTES:
        return None
    with without_notes():
        lines = [line for line in read_lines(path) if line.strip("\t,; `") and not line.startswith("```")]
    separator = next(
        (mark for mark in "\t,;" if all(mark in line for line in lines[len(lines) // 2 :][:100])), None
    )

    def names_file(cells: Sequence[str]) -> bool:
        return any(map(finder.modality.names_file, cells)) or finder.has_ids(cells[:1])

    try:
        if not separator and (table := _read_attributes(path, lines, finder)) is not None:
            return table
        head = [_cells(line, separator) for line in lines[: 100 if names_file(header) else 1]]
        start = next((n for n, cells in enumerate(head) if names_file(cells)), None)  # below any title
        if start is None:
            return None
        lines, first = lines[start:], head[start]
        rows = [_cells(line, separator) for line in lines]
    except csv.Error:
        return None
    if not separator and all(row[-1].rpartition(" ")[2].lower() in SPLIT_WORDS for row in rows):
        first, *_ = rows = [[*row[:-1], *row[-1].rsplit(" ", 1)] for row in rows]
    place = next((n for n, cell in enumerate(first) if finder.modality.names_file(cell)), 0)
    _check_widths(path, lines, rows)
    names = [f"column_{n + 1}" for n in range(len(first))]
    names[place] = "path"
    rest = [n for n in range(len(first)) if n != place]
    if splits := [n for n in rest if all(row[n].lower() in SPLIT_WORDS for row in rows)]:
        names[splits[0]] = "split"
        rest.remove(splits[0])
    after = [n for n in rest if n > place]
    if len(rest) == 1:
        names[rest[0]] = "label"
    elif after and not _NUMBERS.fullmatch(first[after[0]]):  # a number may begin a box
        names[after[0]] = "label"
    table = pl.DataFrame(rows, dict.fromkeys(names, pl.String), orient="row")
    return table.select(pl.all().replace("", None))


def _read_attributes(path: Path, lines: list[str], finder: Finder) -> pl.DataFrame | None:
    """Read files and numbers between spaces, under a line of names and perhaps a count, as in CelebA."""
    has_count = bool(lines) and lines[0].isdecimal()
    lines = lines[has_count:]
    if len(lines) < 2 or _UP_TO_SUFFIX.fullmatch(lines[0]):
        return None
    names = lines[0].split()
    file, *values = _cells(lines[1], None)
    if len(names) == len(values) + 1:
        names = names[1:]  # the first is that of the files
    elif not has_count:
        return None
    if not values or not finder.modality.names_file(file) or len(values) != len({*names} - {"path"}):
        return None
    rows = [_cells(line, None) for line in lines[1:]]
    _check_widths(path, lines[1:], rows)
    return pl.DataFrame(rows, dict.fromkeys(["path", *names], pl.String), orient="row")


def _check_widths(path: Path, lines: list[str], rows: list[list[str]]) -> None:
    for line, row in zip(lines, rows, strict=True):
        if len(row) != len(rows[0]):
            raise InputError(
                f'{path}: the line "{line}" has {len(row)} cells, and the first has {len(rows[0])}. '
                "Give each line the same cells, with tabs between them."
            )


def _cells(line: str, separator: str | None) -> list[str]:
    if separator:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    # Spaces may also lie inside a path or a label.
    match = _UP_TO_SUFFIX.fullmatch(line)
    file, rest = (match[1], match[2] or "") if match else line.partition(" ")[::2]
    return [file, *(rest.split() if _NUMBERS.fullmatch(rest) else [rest.strip()] if rest else [])]

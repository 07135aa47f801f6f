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
    for line, row in zip(lines, rows, strict=True):
        if len(row) != len(first):
            raise InputError(
                f'{path}: the line "{line}" has {len(row)} cells, and the first has {len(first)}. '
                "Give each line the same cells, with tabs between them."
            )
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


def _cells(line: str, separator: str | None) -> list[str]:
    if separator:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    # Spaces may also lie inside a path or a label.
    match = _UP_TO_SUFFIX.fullmatch(line)
    file, rest = (match[1], match[2] or "") if match else line.partition(" ")[::2]
    return [file, *(rest.split() if _NUMBERS.fullmatch(rest) else [rest.strip()] if rest else [])]

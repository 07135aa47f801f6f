"""Finding each cached row in a table of `--targets`, by its id."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath

import polars as pl

from tunnelprobe.data.given_splits import SPLIT_WORDS
from tunnelprobe.errors import InputError

# A spreadsheet, or a frame with gaps, writes the id 7 as 7.0.
_WITH_ZERO_FRACTION = re.compile(r"([0-9]+)[.,]0")


def table_rows(
    ids: pl.Series,
    splits: pl.Series | None,
    wanted: Sequence[str],
    split_of: Callable[[int], str],
    where: str,
) -> list[int]:
    """The place among `ids` of each `wanted` one. An id may lack folders or its suffix, or have more."""
    exact, named, given = defaultdict(list), defaultdict(list), ids.to_list()
    as_integers = defaultdict(list)
    for place, one in enumerate(given):
        if one:
            exact[_plain(one)].append(place)
            named[_stem(one)].append(place)
            if whole := _WITH_ZERO_FRACTION.fullmatch(one.strip()):
                as_integers[whole[1]].append(place)

    def shown(row: int) -> str:
        return f"the {split_of(row)} row {wanted[row]}"

    taken: dict[int, int] = {}
    for row, one in enumerate(wanted):
        if not (found := exact.get(_plain(one))):
            near = {*named.get(_stem(one), ()), *exact.get(_stem(one), ())}
            found = [place for place in sorted(near) if _is_same_file(given[place], one)]
        if as_integers:
            found = sorted({*found, *as_integers.get(_stem(one), ())})
        if len(found) > 1 and splits is not None:
            words = {at: str(splits[at]).strip().lower() for at in found}
            found = [at for at in found if SPLIT_WORDS.get(words[at]) == split_of(row)] or found
        if not found:
            raise InputError(
                f"{where}: no row is {shown(row)}; the table's first is {next(filter(None, given), None)}. "
                "Spell the ids alike, and give a row with no target an empty cell."
            )
        if len(found) > 1:
            raise InputError(
                f"{where}: data rows {found[0] + 1} and {found[1] + 1} are both {shown(row)}. Keep one, or "
                'tell them apart by a column "split" or "dataset".'
            )
        if taken.setdefault(found[0], row) != row:
            raise InputError(
                f"{where}: data row {found[0] + 1} is both {shown(taken[found[0]])} and {shown(row)}. Give "
                'each a row, with its whole id and, if the ids are the same, a column "split".'
            )
    return list(taken)


def _plain(sample_id: str) -> str:
    return unicodedata.normalize("NFC", sample_id.strip()).replace("\\", "/").removeprefix("./")


def _stem(sample_id: str) -> str:
    return PurePosixPath(_plain(sample_id)).stem


def _is_same_file(given: str, cached: str) -> bool:
    ours, theirs = PurePosixPath(_plain(cached)), PurePosixPath(_plain(given))
    folders = zip(ours.parent.parts[::-1], theirs.parent.parts[::-1], strict=False)
    return theirs.name in (ours.name, ours.stem) and all(one == other for one, other in folders)

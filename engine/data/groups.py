"""Rows that belong together, such as one patient's, and that lie on both sides of a split."""

import re
from collections.abc import Mapping
from itertools import combinations

import polars as pl

from tunnelprobe.data.columns import words_of
from tunnelprobe.data.dataset import ListedRows
from tunnelprobe.errors import Flag, InputError, warn

_SUBJECTS = "patient|subject|participant|person|individual|user|speaker|author|case|study|lesion|slide|scene"
_GROUP_NAME = re.compile(
    rf"(.* )?(u{{0,2}}id|pid|({_SUBJECTS}|video|session|group)( ?(u?id|no|nr|number|name|code))?)"
)
_CLASS_WORDS = {"class", "label", "category", "target", "species"}  # class_id is no group


def groups_of(part: ListedRows, column: str, where: str) -> list[str]:
    cells = _cells(part, column)
    if cells.has_nulls():
        raise InputError(
            Flag("group"),
            f" {column}: in {where}, {part.ids[cells.is_null().arg_true()[0]]} has no {column}. "
            "Fill it in, with a new value if the row is a group of its own.",
        )
    return cells.to_list()


def warn_of_divided(parts: Mapping[str, ListedRows], column: str, where: str) -> None:
    for one, other in combinations(parts, 2):
        if len(shared := _shared(parts[one], parts[other], column)):
            warn(
                f"{where}: its own split divides {shared.n_unique()} of the groups in {column}, such as "
                f'"{shared[0]}", between {one} and {other}, which flatters scores. The split is kept. '
                "Remove it to have one drawn by group."
            )


def warn_of_unnamed(train: ListedRows, test: ListedRows, where: str) -> None:
    """After a draw by rows: a column that looks like a group, by its name or by how its values repeat."""
    if train.columns is None:
        return
    names = pl.Series(train.names)
    n_classes = names.n_unique()
    for cells in train.columns:
        n_groups, words = cells.n_unique(), words_of(cells.name)
        n_pairs = pl.DataFrame({"group": cells, "name": names}).n_unique()
        if n_groups == 1 or n_groups == n_pairs == n_classes or _CLASS_WORDS.intersection(words):
            continue
        # Many small sets of rows that share a name and a label.
        repeats = n_pairs == n_groups >= max(10, 3 * n_classes, len(cells) / 10) and n_classes > 1
        if _GROUP_NAME.fullmatch(" ".join(words)) or (repeats and cells.str.contains(r"\p{L}").all()):
            shared = _shared(train, test, cells.name)
            if len(shared) > len(test.ids) / 100:
                warn(
                    f"{where}: {len(shared)} of the {len(test.ids)} test rows share their {cells.name} with "
                    f"train, which flatters scores if those belong together. Give {Flag('group')} "
                    f"{cells.name} to keep each on one side."
                )
                return


def _cells(part: ListedRows, column: str) -> pl.Series:
    absent = pl.Series([None] * len(part.ids), dtype=pl.String)
    return absent if part.columns is None else part.columns.get_column(column, default=absent)


def _shared(one: ListedRows, other: ListedRows, column: str) -> pl.Series:
    cells = _cells(other, column).drop_nulls()
    return cells.filter(cells.is_in(_cells(one, column).implode()))

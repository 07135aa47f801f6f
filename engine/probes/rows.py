"""A dataset's cached rows, with the columns for targets and groups: its own, and those of `--targets`."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tunnelprobe.cache.columns import array_columns
from tunnelprobe.cache.reading import CachedDataset
from tunnelprobe.data.columns import as_text, read_cells
from tunnelprobe.errors import Flag, InputError, suggest
from tunnelprobe.names import match_names
from tunnelprobe.probes.frames import ID_COLUMNS, KEY_COLUMNS, without_pandas
from tunnelprobe.probes.joining import table_rows
from tunnelprobe.probes.sampling import Indices
from tunnelprobe.tables import column_key, read_table

_log = logging.getLogger(__name__)

LABEL = "label"


@dataclass(frozen=True)
class Column:
    """A cell of text for each cached row. `table_rows` are their data rows in a table of `--targets`."""

    cells: pl.Series
    table: str
    rows: "CachedRows"
    table_rows: Indices | None = None

    @property
    def name(self) -> str:
        return self.cells.name

    def __str__(self) -> str:
        return f'{self.table}, column "{self.name}"'

    def at(self, row: int) -> str:
        """Where a user finds a cell."""
        if self.table_rows is None:
            return f"{self}, {self.rows.describe(row)}"
        return f"{self}, data row {self.table_rows[row] + 1}"

    def numbered(self, option: str) -> Indices:
        """For a column of groups or folds: each row's value, numbered from 0."""
        cells = self.cells.str.strip_chars().str.normalize("NFC").replace("", None)
        if cells.has_nulls():
            raise InputError(
                Flag(option), f": {self.at(cells.is_null().arg_true()[0])} is empty. Fill it in."
            )
        return cells.str.replace(r"^(-?\d+)[.,]0$", "$1").rank("dense").to_numpy().astype(np.int64) - 1


class _Cells(NamedTuple):
    """The columns of one table, with a cell for each cached row."""

    columns: list[pl.Series]
    table: str
    table_rows: Indices | None = None


class CachedRows:
    """All rows of a dataset: train's, then val's, then test's.

    `given` is a table, or arrays. `peers` are the other datasets that it is given for.
    """

    def __init__(self, dataset: CachedDataset, given: Any = None, peers: Sequence[str] = ()) -> None:
        for split in ("train", "test"):
            if split not in dataset.splits or not dataset.split(split).n_rows:
                raise InputError(f"{dataset.path} has no {split} rows. A probe needs both train and test.")
        self.dataset, self._given, self._peers = dataset, given, peers
        self.splits = {name: dataset.split(name) for name in dataset.splits if dataset.split(name).n_rows}
        ends = np.cumsum([split.n_rows for split in self.splits.values()])
        self.spans = dict(zip(self.splits, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))
        self.n_rows = int(ends[-1])

    @cached_property
    def ids(self) -> list[str]:
        ids: list[str] = self.id_array.tolist()
        return ids

    @cached_property
    def id_array(self) -> NDArray[np.object_]:
        return np.concatenate([split.read("sample_ids", 0, split.n_rows) for split in self.splits.values()])

    @cached_property
    def are_numbered(self) -> bool:
        """Whether each row's id is only its place in its split, as an import's are."""
        spans = self.spans.values()
        if any(self.ids[span[-1]] != str(len(span) - 1) for span in spans):
            return False
        numbers = list(map(str, range(max(map(len, spans)))))
        return all(self.ids[span[0] : span[-1] + 1] == numbers[: len(span)] for span in spans)

    @cached_property
    def labels(self) -> Indices:
        return np.concatenate([split.labels() for split in self.splits.values()])

    @cached_property
    def by_id(self) -> Indices:
        """The rows in sample-id order, which a shuffled manifest leaves alone."""
        return np.argsort(self.id_array, kind="stable")

    def has(self, name: str) -> bool:
        return column_key(name) in map(column_key, self.own | self.given)

    def split_of(self, row: int) -> str:
        return next(name for name, span in self.spans.items() if row <= span[-1])

    def describe(self, row: int) -> str:
        return f"the {self.split_of(row)} row {self.ids[row]}"

    @property
    def own(self) -> dict[str, Column]:
        """The dataset's own columns. `label` is its class, whatever that column was called."""
        return self._as_columns(self._own_cells)

    @property
    def given(self) -> dict[str, Column]:
        return self._as_columns(self._given_cells)

    def _as_columns(self, cells: _Cells) -> dict[str, Column]:
        """Columns point back at these rows. Were they kept here, that cycle would keep features in memory."""
        return {one.name: Column(one, cells.table, self, cells.table_rows) for one in cells.columns}

    @cached_property
    def stored_columns(self) -> dict[str, dict[str, pl.Series]]:
        """The columns that the cache has for each split."""
        return {name: split.columns() for name, split in self.splits.items()}

    @cached_property
    def _own_cells(self) -> _Cells:
        frames = [_frame(self.stored_columns[name], split.n_rows) for name, split in self.splits.items()]
        stored = pl.concat(frames, how="diagonal")
        columns = {cells.name: cells for cells in stored if cells.name}
        if self.dataset.classes:
            columns.setdefault(LABEL, pl.Series(LABEL, self.dataset.classes, pl.String).gather(self.labels))
        return _Cells(list(columns.values()), str(self.dataset.path))

    @cached_property
    def _given_cells(self) -> _Cells:
        if self._given is None:
            return _Cells([], "targets")
        if isinstance(self._given, Path):
            return self._joined(read_cells(self._given, KEY_COLUMNS), str(self._given))
        given = without_pandas(self._given, self.splits, are_numbered=self.are_numbered)
        if not isinstance(given, Mapping) and not hasattr(given, "ndim"):
            return self._joined(as_text(read_table(given, optional=KEY_COLUMNS)), "the table")
        arrays = given if isinstance(given, Mapping) else {"target": given}
        if key := next((name for name in ID_COLUMNS if name in arrays), None):
            return self._joined(array_columns(arrays, len(arrays[key]), "targets"), "targets")
        self._refuse_peers("targets are arrays in the order of one dataset's rows")
        if arrays.keys() != self.splits.keys():
            if arrays.keys() & self.splits.keys():
                raise InputError(Flag("targets"), f" must give each split: {', '.join(self.splits)}.")
            table = array_columns(arrays, self.n_rows, "targets")
        else:
            named = {n: one if isinstance(one, Mapping) else {"target": one} for n, one in arrays.items()}
            parts = [array_columns(named[n], len(span), f"targets, {n}") for n, span in self.spans.items()]
            table = pl.concat(parts, how="diagonal")
            if set(ID_COLUMNS) & set(table.columns):
                return self._joined(
                    table.with_columns(split=pl.Series(map(self.split_of, range(self.n_rows)))), "targets"
                )
        return _Cells(table.get_columns(), "targets")

    def find(self, patterns: Sequence[str], option: str) -> list[Column]:
        """The columns that have these names, whatever their case, or that match them as globs."""
        columns = self.own | self.given
        spellings = {column_key(name): name for name in columns}
        names = [one if one in columns else spellings.get(column_key(one), one) for one in patterns]
        for name in names:
            if name not in columns and not re.search(r"[*?\[]", name):
                where = (
                    f"{self.dataset.path} has" if self._given is None else "the cache and the targets have"
                )
                raise InputError(
                    *(Flag(option), f': {where} no column "{name}". {suggest(name, columns)} '),
                    *(Flag("targets"), " adds the columns of a table. Lists of real numbers are not read: "),
                    "give each place a column.",
                )
        found = [
            one for name in names for one in match_names([name], list(columns), "column", self.dataset.path)
        ]
        return [columns[name] for name in dict.fromkeys(found)]

    def _joined(self, table: pl.DataFrame, where: str) -> _Cells:
        key = next((name for name in ID_COLUMNS if name in table.columns), None)
        if key is None:
            raise InputError(
                f'{where} has no column "sample_id" or "path". Add one that names the rows of '
                f"{self.dataset.path}, such as {self.ids[0]}."
            )
        ids = table[key]
        if "dataset" in table and table["dataset"].is_in([*self._peers, *self.dataset.siblings]).any():
            ids = ids.set((table["dataset"] != self.dataset.name).fill_null(True), None)
            if not ids.count():
                problem = (
                    f'{where}, column "dataset": no row is of {self.dataset.name}. Add its rows, or leave it '
                )
                raise InputError(problem, "out of ", Flag("datasets"), " and ", Flag("test_on"), ".")
        elif self._peers and all(map(str.isdecimal, self.ids)):
            self._refuse_peers(f'{where} has no column "dataset" to tell whose rows it numbers')
        subject = f'{where}, column "{key}", for {self.dataset.path}'
        places = np.array(
            table_rows(ids, table.get_column("split", default=None), self.ids, self.split_of, subject)
        )
        if unused := table.height - len(places):
            _log.info(f"{where}: {unused:,} of its rows are not in {self.dataset.path}, and are not used.")
        wanted = [cells for cells in table if cells.name not in ID_COLUMNS]
        taken = pl.Series(places, dtype=pl.UInt32)
        return _Cells([cells.gather(taken) for cells in wanted], where, places)

    def _refuse_peers(self, problem: str) -> None:
        if self._peers:
            raise InputError(
                f"{problem}, and both {self.dataset.name} and {self._peers[0]} need targets. "
                'Give a table with a column "dataset", or choose one with ', Flag("datasets"), ".",
            )  # fmt: skip

    def default_targets(self, taken: Sequence[object]) -> list[Column]:
        """Where none is named: the label, or the only given column that is not `taken` for a split."""
        others = {column_key(str(name)) for name in (*KEY_COLUMNS, *taken) if name}
        offered = [name for name in self.given if column_key(name) not in others]
        is_given = bool(offered)
        alone = len(offered) == 1
        columns = self.given if is_given else self.own
        offered = [name for name in columns if column_key(name) not in others]
        usual = [name for name in offered if re.fullmatch(r"(label|target)(_\d+)?", column_key(name))]
        usual = usual or [name for name in offered if column_key(name) == "labels"]
        if chosen := usual or (offered if alone else []):
            return [columns[name] for name in chosen]
        where = "No column is called label" if is_given else f"{self.dataset.path} has no labels"
        raise InputError(f"{where}. Name what to predict with ", Flag("target"), f". {suggest('', offered)}")


def _frame(columns: dict[str, pl.Series], n_rows: int) -> pl.DataFrame:
    return pl.DataFrame({"": np.arange(n_rows), **columns})

"""Which of a dataset's rows must stay together, and which are tested: the given split, or outer folds."""

import logging
from functools import cached_property

import numpy as np

from tunnelprobe.errors import Flag, InputError, warn
from tunnelprobe.probes.copies import first_copies
from tunnelprobe.probes.folds import deal_folds, joined_groups
from tunnelprobe.probes.options import SplitOptions
from tunnelprobe.probes.rows import CachedRows, Column
from tunnelprobe.probes.sampling import Indices
from tunnelprobe.probes.targets import Target

_log = logging.getLogger(__name__)


def strata(target: Target, rows: Indices) -> Indices:
    """What folds keep in proportion: a row's class, or its rarest label among these rows."""
    values = target.values[:, rows]
    if target.task != "multilabel":
        return values[0].astype(np.int64) if target.task == "classes" else np.zeros(len(rows), np.int64)
    positive = values[np.argsort((values > 0).sum(1), kind="stable")] > 0
    return np.where(positive.any(0), positive.argmax(0), len(values))


class Partition:
    """Rows are numbered as in `CachedRows`. The `pool` is those that may be trained on, which come first."""

    def __init__(self, rows: CachedRows, options: SplitOptions, *, trained_on: bool = True) -> None:
        self.rows, self._folds = rows, options.folds
        self.pooled = list(rows.splits) if options.folds else ["train"]
        self.pool = np.concatenate([rows.spans[split] for split in self.pooled])
        recorded = rows.dataset.attributes["settings"].get("selection", {}).get("group")
        self.group = self._column(options.group or recorded, "group")
        self.groups = None if self.group is None else self.group.numbered("group")
        if self.group is not None and not options.group:
            _log.info(f'{rows.dataset.name} was extracted in groups of "{recorded}", which stay together.')
        fold_column = self._column(options.folds if isinstance(options.folds, str) else None, "folds")
        self._given_folds = None if fold_column is None else fold_column.numbered("folds")
        if self._given_folds is not None:
            self._warn_of_divided(self._given_folds, str(fold_column))
            if (apart := self._given_folds != self._given_folds[self.first_copy]).any():
                warn(
                    f"{fold_column} puts {apart.sum():,} copies of rows in other folds than their twins, "
                    f"which flatters the scores. One is {rows.describe(int(apart.argmax()))}."
                )
        elif trained_on and not options.folds:
            sides = np.repeat(np.arange(len(rows.spans)), list(map(len, rows.spans.values())))
            self._warn_of_divided(sides, f"The split of {rows.dataset.path}")

    def _column(self, name: str | None, option: str) -> Column | None:
        found = self.rows.find([name], option) if name else []
        if len(found) > 1:
            raise InputError(Flag(option), f" {name} matches {len(found)} columns. Name one.")
        return found[0] if found else None

    def _warn_of_divided(self, sides: Indices, what: str) -> None:
        if self.group is None or self.groups is None:
            return
        divided = np.bincount(np.unique(np.stack([self.groups, sides]), axis=1)[0]) > 1
        if divided.any():
            example = self.group.cells[int(divided[self.groups].argmax())]
            warn(
                f'{what} divides {divided.sum():,} of the {len(divided):,} groups of "{self.group.name}", '
                f"such as {example}, which can flatter the scores. --folds N keeps each group whole."
            )

    def warn_of_shared_rows(self, other: CachedRows) -> None:
        """Of another dataset's test rows that are in the pool."""
        first = first_copies([*(self.rows.splits[split] for split in self.pooled), other.splits["test"]])
        if count := int((first[len(self.pool) :] < len(self.pool)).sum()):
            warn(
                f"{count:,} test rows of {other.dataset.path} are among those of {self.rows.dataset.name} "
                "that the probe trains on, which flatters its score there."
            )

    @property
    def has_val(self) -> bool:
        return "val" in self.rows.splits and not self._folds

    @cached_property
    def first_copy(self) -> Indices:
        """For each row of the pool."""
        if self.has_val:  # nothing is held out of train
            return self.pool
        first = first_copies([self.rows.splits[split] for split in self.pooled])
        if count := int((first != self.pool).sum()):
            where = self.rows.dataset.path if self._folds else self.rows.splits["train"].path
            _log.info(f"{where}: copies among the rows: {count:,}. Each is held out with its original.")
        return first

    @cached_property
    def units(self) -> Indices:
        """For each row of the pool, a number that it shares with those that stay with it."""
        if self.groups is None:
            return self.first_copy
        return joined_groups(self.first_copy, self.groups[self.pool])

    def in_id_order(self, chosen: Indices) -> Indices:
        is_chosen = np.zeros(self.rows.n_rows, bool)
        is_chosen[chosen] = True
        return self.rows.by_id[is_chosen[self.rows.by_id]]

    def outer_folds(self, target: Target, seed: int) -> Indices:
        """The fold that tests each row, from 0, or −1 where the target is not known."""
        rows, folds = self.in_id_order(np.flatnonzero(target.known)), np.full(self.rows.n_rows, -1)
        if self._given_folds is not None:
            folds[rows] = np.unique(self._given_folds[rows], return_inverse=True)[1]
            if not folds.max():
                raise InputError(Flag("folds"), f" {self._folds} gives {target} one fold. Give two or more.")
            return folds
        count, found = int(self._folds or 0), len(np.unique(self.units[rows]))
        if found < count:
            what = (
                f"{target} has {found} distinct rows"
                if self.group is None
                else f"{self.group} has {found} groups"
            )
            remedy = f"Give 2 to {found}." if found > 1 else "It takes two or more."
            raise InputError(Flag("folds"), f" {count} is too many: {what}. {remedy}")
        stratified = None if target.task == "regression" else strata(target, rows)
        folds[rows] = deal_folds(count, seed, self.units[rows], stratified)
        return folds

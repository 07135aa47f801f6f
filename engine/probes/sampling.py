"""Which rows a probe trains on, and which of them it holds out to choose its penalty."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tunnelprobe.data.drawing import TEST_SHARE, held_count
from tunnelprobe.files import fingerprint
from tunnelprobe.probes.folds import deal_folds

Indices = NDArray[np.int64]

FOLDS = 5
FEWEST_HELD = 300  # rows; a fifth of train that is smaller gives way to cross-validation
_FEWEST_GROUPS = 300  # in train; so do fewer groups


@dataclass(frozen=True)
class Sample:
    """Sorted rows to train on, and for each of them:"""

    train: Indices
    fold: Indices  # that holds it out, or −1 for none
    original: Indices  # the place in `train` of its first copy
    grouped: bool = False  # whether the folds keep groups whole

    @cached_property
    def n_folds(self) -> int:
        """1 for a plain hold-out; 0 beside a val split, or where no row can be spared."""
        return int(self.fold.max()) + 1

    @cached_property
    def n_held(self) -> int:
        return int((self.fold >= 0).sum())

    def splits(self) -> list[tuple[Indices, Indices]]:
        """The rows that each fold fits, and those that it holds out."""
        return [(self.train[self.fold != n], self.train[self.fold == n]) for n in range(self.n_folds)]

    def among(self, n_rows: int) -> "Sample":
        """The same folds, within all the rows. The others are never held out."""
        fold, original = np.full(n_rows, -1), np.arange(n_rows)
        fold[self.train], original[self.train] = self.fold, self.train[self.original]
        return replace(self, train=np.arange(n_rows), fold=fold, original=original)

    @cached_property
    def fingerprint(self) -> str:
        arrays = (self.train, self.fold, self.original)
        return fingerprint([self.grouped] + [hashlib.sha256(array.tobytes()).hexdigest() for array in arrays])


def _deal(count: int, folds: int) -> Indices:
    """The folds of a class's rows. Its only row is never held out."""
    places = np.arange(count)
    if count < 2 or not folds:
        return np.full(count, -1)
    return places % folds if folds > 1 else np.where(places < held_count(count), 0, -1)


def take_shots(members: list[Indices], shots: int | None, seed: int) -> list[Indices]:
    """Every class is shuffled by the same keys, so their order is no matter, and fewer shots lie in more."""
    keys = np.random.default_rng(seed).random(max(map(len, members)))
    orders = {size: np.argsort(keys[:size])[:shots] for size in set(map(len, members))}
    return [rows[orders[len(rows)]] for rows in members]


def draw_sample(
    members: list[Indices], first_copy: Indices, shots: int | None, seed: int, folds: int | None
) -> Sample:
    """Take `shots` rows of each class, and deal them into folds: 0 of them, 1 for a hold-out, or more.

    Copies of a row count as one, and stay together.
    """
    drawn = take_shots(members, shots, seed)
    train = np.sort(np.concatenate(drawn))
    _, first, kind = np.unique(first_copy[train], return_index=True, return_inverse=True)
    if folds is None:
        folds = FOLDS if TEST_SHARE * len(first) < FEWEST_HELD else 1
    fold = np.full(len(first), folds)
    if len(first) == len(train):
        deals = {size: _deal(size, folds) for size in set(map(len, drawn))}
        fold[kind[train.searchsorted(np.concatenate(drawn))]] = np.concatenate(
            [deals[len(rows)] for rows in drawn]
        )
    else:
        for rows in drawn:
            kinds = kind[train.searchsorted(rows)]
            kinds = kinds[np.sort(np.unique(kinds, return_index=True)[1])]
            fold[kinds] = np.minimum(fold[kinds], _deal(len(kinds), folds))  # copies may differ in class
    used = np.unique(fold[fold >= 0])
    if len(used) == 1 and (fold >= 0).all():  # all would be held out at once
        used = used[:0]
    return Sample(train, np.where(np.isin(fold, used), np.searchsorted(used, fold), -1)[kind], first[kind])


def regroup(
    sample: Sample, rows: Indices, units: Indices, strata: Indices, seed: int, folds: int | None
) -> Sample:
    """The sample with whole `units` held out. `rows` are its own, in any order, as the other arrays are."""
    n_units, fold = len(np.unique(units)), np.full(len(rows), -1)
    if n_units > 1:
        count = min(n_units, folds if folds and folds > 1 else FOLDS)
        fold[sample.train.searchsorted(rows)] = deal_folds(
            count, seed, units, strata if strata.any() else None
        )
    if folds == 1 or (folds is None and sample.n_folds == 1 and n_units >= _FEWEST_GROUPS):
        fold[fold > 0] = -1
    return replace(sample, fold=fold, grouped=True)

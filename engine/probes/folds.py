"""Dealing rows into folds of even size and even classes, so that each unit of rows stays whole.

A unit is a group, or a row with its copies. Where every unit is one row, scikit-learn deals them. Its grouped
splitters do not serve: `StratifiedGroupKFold` takes minutes on many groups and, before 1.8, loses its strata
when it shuffles, and a shuffled `GroupKFold` ignores the groups' sizes.
"""

import warnings

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

_PLACED_SINGLY = 256  # units; the smaller ones that are left fill the gaps in bulk
_SIZE_JITTER = 0.25  # lets a seed reorder units of about the same size


def deal_folds(count: int, seed: int, units: Indices, strata: Indices | None) -> Indices:
    """Return the fold of each row. There must be at least `count` units, and no fold is left empty."""
    _, first_rows, unit_of_row = np.unique(units, return_index=True, return_inverse=True)
    if len(first_rows) == len(units):
        return _deal_rows(count, seed, len(units), strata)
    # Units are numbered as they first appear, so that the numbers they came with decide nothing.
    unit_of_row = first_rows.argsort().argsort()[unit_of_row]
    classes = np.zeros_like(units) if strata is None else np.unique(strata, return_inverse=True)[1]
    return _Dealer(count, unit_of_row, classes).deal(np.random.default_rng(seed))[unit_of_row]


def _deal_rows(count: int, seed: int, n_rows: int, strata: Indices | None) -> Indices:
    from sklearn.model_selection import KFold, StratifiedKFold

    can_stratify = strata is not None and np.bincount(strata).max() >= count
    splitter = (StratifiedKFold if can_stratify else KFold)(count, shuffle=True, random_state=seed)
    folds = np.zeros(n_rows, np.int64)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # a class with few rows
        for fold, (_, rows) in enumerate(splitter.split(folds, strata)):
            folds[rows] = fold
    return folds


class _Dealer:
    """Gives each unit a fold. A cell is the rows of one class in one unit, and cells are sorted by unit."""

    def __init__(self, count: int, units: Indices, classes: Indices) -> None:
        self._class_sizes = np.bincount(classes)
        self._unit_sizes = np.bincount(units)
        n_classes = len(self._class_sizes)
        cells, self._cell_sizes = np.unique(units * n_classes + classes, return_counts=True)
        self._cell_units, self._cell_classes = np.divmod(cells, n_classes)
        self._first_cells = self._cell_units.searchsorted(np.arange(len(self._unit_sizes) + 1))
        self._dealt = np.zeros((count, n_classes))  # rows so far, by fold and class
        self._fold_sizes = np.zeros(count)
        self._folds = np.full(len(self._unit_sizes), -1)

    def deal(self, random: np.random.Generator) -> Indices:
        """Return the fold of each unit."""
        jitter = 1 + _SIZE_JITTER * random.random(len(self._unit_sizes))
        largest_first = np.argsort(-self._unit_sizes * jitter)
        n_single = max(_PLACED_SINGLY, len(self._fold_sizes))
        for unit in largest_first[:n_single].tolist():
            self._place(unit)
        if len(largest_first) > n_single:
            self._fill(random.permutation(largest_first[n_single:]))
        return self._folds

    def _place(self, unit: int) -> None:
        """Put a unit where it keeps the folds' shares most even, of each class and of all rows."""
        cells = slice(self._first_cells[unit], self._first_cells[unit + 1])
        classes = self._cell_classes[cells]
        sizes = self._cell_sizes[cells]
        class_cost = self._dealt[:, classes] @ (sizes / self._class_sizes[classes] ** 2)
        size_cost = self._fold_sizes * self._unit_sizes[unit] / self._class_sizes.sum() ** 2
        fold = int((class_cost / len(self._class_sizes) + size_cost).argmin())
        self._folds[unit] = fold
        self._dealt[fold, classes] += sizes
        self._fold_sizes[fold] += self._unit_sizes[unit]

    def _fill(self, units: Indices) -> None:
        """Deal shuffled units by their rarest class, in runs as long as each fold's lack of that class."""
        rarest_first = np.argsort(self._class_sizes, kind="stable")
        rarity = rarest_first.argsort()[self._cell_classes]
        unit_rarity = np.minimum.reduceat(rarity, self._first_cells[:-1])
        own_rows = self._cell_sizes[rarity == unit_rarity[self._cell_units]]  # by unit, of its rarest class
        units = units[np.argsort(unit_rarity[units], kind="stable")]
        for members in np.split(units, np.flatnonzero(np.diff(unit_rarity[units])) + 1):
            label = rarest_first[unit_rarity[members[0]]]
            smallest_first = np.argsort(self._fold_sizes, kind="stable")
            even_share = self._class_sizes[label] / len(self._fold_sizes)
            lacking = (even_share - self._dealt[smallest_first, label]).clip(0).cumsum()
            rows = own_rows[members]
            starts = (rows.cumsum() - rows) / rows.sum() * lacking[-1]
            self._assign(members, smallest_first[lacking.searchsorted(starts, side="right")])

    def _assign(self, units: Indices, folds: Indices) -> None:
        self._folds[units] = folds
        n_cells = self._first_cells[units + 1] - self._first_cells[units]
        cells = np.arange(n_cells.sum()) + (self._first_cells[units] - n_cells.cumsum() + n_cells).repeat(
            n_cells
        )
        np.add.at(self._dealt, (folds.repeat(n_cells), self._cell_classes[cells]), self._cell_sizes[cells])
        np.add.at(self._fold_sizes, folds, self._unit_sizes[units])

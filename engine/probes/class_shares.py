"""Outer folds whose classes differ, as when each group has one class.

What a fold has more of, its probe has seen less of, so the probe leans the wrong way. A solver whose bias
follows its class shares is corrected afterwards, in pooling.py. Any other is given the same number of each
class in every fold, since a correction that it did not need would write the fold's class into its outputs.
"""

import numpy as np
from numpy.typing import NDArray

from tunnelprobe.scores import Array

# The share of the classes' variance that folds may explain. Under it, a probe leans by less than noise does.
_EVEN_UP_TO = 0.02


def count_classes(labels: Array, n_classes: int) -> Array:
    """Return how many known rows each class has, as (labels, classes)."""
    cells = np.arange(len(labels))[:, None] * n_classes + labels
    return np.bincount(cells[labels >= 0], minlength=len(labels) * n_classes).reshape(-1, n_classes)


def _count_by_fold(labels: Array, folds: Array, n_classes: int) -> Array:
    """Return how many known rows each class has in each fold, as (labels, folds, classes)."""
    n_folds = int(folds.max()) + 1
    fold_and_class = np.where(labels >= 0, folds * n_classes + labels, -1)
    return count_classes(fold_and_class, n_folds * n_classes).reshape(-1, n_folds, n_classes)


def uneven_labels(labels: Array, folds: Array, n_classes: int) -> NDArray[np.bool_]:
    """Return, for each of the (labels, rows), whether the folds explain much of its variance."""

    def sum_of_squares(counts: Array) -> Array:
        n_rows = counts.sum(-1)
        return np.asarray(n_rows - (counts**2).sum(-1) / n_rows.clip(1))

    counts = _count_by_fold(labels, folds, n_classes)
    total = sum_of_squares(counts.sum(1))
    within = sum_of_squares(counts).sum(1)
    return np.asarray(total - within > _EVEN_UP_TO * total)


def evened_training_labels(labels: Array, folds: Array, n_classes: int, order: Array) -> list[Array]:
    """Return, for each fold, the (labels, rows) with some of its training rows made unknown.

    Each class keeps as many rows as the fold that trains on the fewest of it, a fold with none aside. `order`
    lists the rows, and those that come first are kept.
    """
    tested = _count_by_fold(labels, folds, n_classes)
    trained = tested.sum(1, keepdims=True) - tested
    fewest = np.where(trained > 0, trained, len(folds)).min(1)
    uneven = np.flatnonzero(uneven_labels(labels, folds, n_classes))
    evened = []
    for fold in range(tested.shape[1]):
        kept = labels.copy()
        for label in uneven:
            rows = order[(folds[order] != fold) & (labels[label, order] >= 0)]
            rows = rows[np.argsort(labels[label, rows], kind="stable")]
            classes = labels[label, rows]
            place_in_class = np.arange(len(rows)) - classes.searchsorted(classes)
            kept[label, rows[place_in_class >= fewest[label, classes]]] = -1
        evened.append(kept)
    return evened

"""Dealing rows into folds with scikit-learn's splitters, so that each group stays whole."""

import warnings

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]


def joined_groups(first_copy: Indices, groups: Indices) -> Indices:
    """The units that stay together: groups that share copies of a row are one."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    size = int(groups.max()) + 1
    links = coo_array((np.ones(len(groups)), (groups, groups[first_copy])), shape=(size, size))
    units: Indices = connected_components(links, directed=False)[1][groups].astype(np.int64)
    return units


def deal_folds(count: int, seed: int, units: Indices, strata: Indices | None) -> Indices:
    """The fold of each row. There must be at least `count` units."""
    from sklearn import model_selection as splitters

    grouped = len(np.unique(units)) < len(units)
    kinds = [splitters.GroupKFold if grouped else splitters.KFold]
    if strata is not None and np.bincount(strata).max() >= count:
        kinds.insert(0, splitters.StratifiedGroupKFold if grouped else splitters.StratifiedKFold)
    folds = np.zeros(len(units), np.int64)
    for kind in kinds:  # stratifying a few groups can leave a fold empty
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # a class with few rows
            splits = kind(count, shuffle=True, random_state=seed).split(
                units, strata, units if grouped else None
            )
            for fold, (_, rows) in enumerate(splits):
                folds[rows] = fold
        if len(np.unique(folds)) == count:
            break
    return folds

"""Rows that are copies of one another, as oversampling or a careless merge leaves them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tunnelprobe.cache.reading import CachedSplit
from tunnelprobe.probes.views import LayerFeatures, features_of


def _row_hashes(features: LayerFeatures) -> NDArray[np.int64]:
    step = features.block_rows
    blocks = (features.read(start, start + step) for start in range(0, features.shape[0], step))
    return np.fromiter((hash(row.tobytes()) for block in blocks for row in block), np.int64)


def first_copies(splits: Sequence[CachedSplit]) -> NDArray[np.int64]:
    """For each row, the first that is the same. An import with no digests has its features compared."""
    if all("digests" in split.records[0].arrays for split in splits):
        digests = np.vstack([split.read("digests", 0, split.n_rows) for split in splits])
        # Numbers sort far faster than bytes, and the first eight bytes almost always tell digests apart.
        first = first_equal(np.ascontiguousarray(digests[:, :8]).view(np.uint64).ravel())
        copies = np.flatnonzero(first != np.arange(len(first)))
        if (digests[copies] == digests[first[copies]]).all():
            return first
        return first_equal(digests.view(f"V{digests.shape[1]}").ravel())
    layers = sorted((features_of(splits, [name]) for name in splits[0].layers), key=lambda one: one.shape[1])
    first = np.zeros(n_rows := layers[0].shape[0], np.int64)
    for features in layers:
        first = first_equal(first * n_rows + first_equal(_row_hashes(features)))
        if (first == np.arange(n_rows)).all():
            break
    return first


def first_equal(keys: NDArray[np.generic]) -> NDArray[np.int64]:
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first[inverse]

"""Training rows that are copies of one another, as oversampling or a careless merge leaves them."""

import numpy as np
from numpy.typing import NDArray

from tunnelprobe.cache.reading import CachedSplit, StoredFeatures


def _row_hashes(features: StoredFeatures) -> NDArray[np.int64]:
    step = features.block_rows
    blocks = (features.read(start, start + step) for start in range(0, features.shape[0], step))
    return np.fromiter((hash(row.tobytes()) for block in blocks for row in block), np.int64)


def first_copies(split: CachedSplit) -> NDArray[np.int64]:
    """For each row, the first that is the same. An import with no digests has its features compared."""
    if "digests" in split.records[0].arrays:
        digests = split.read("digests", 0, split.n_rows)
        return _first_equal(digests.view(f"V{digests.shape[1]}").ravel())
    first = np.zeros(split.n_rows, np.int64)
    for features in sorted(map(split.features, split.layers), key=lambda one: one.shape[1]):
        first = _first_equal(first * split.n_rows + _first_equal(_row_hashes(features)))
        if (first == np.arange(split.n_rows)).all():
            break
    return first


def _first_equal(keys: NDArray[np.generic]) -> NDArray[np.int64]:
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first[inverse]

"""Stored features seen as one matrix: splits one above another, and layers side by side."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunnelprobe.cache.reading import CachedSplit, StoredFeatures
from tunnelprobe.files import fingerprint


class JoinedFeatures:
    """It reads as `StoredFeatures` does. uint8 is dequantised, since each part has scales of its own."""

    def __init__(self, parts: Sequence[Sequence[StoredFeatures]]) -> None:
        self._parts, self.block_rows = parts, parts[0][0].block_rows
        self._starts = np.cumsum([0, *(row[0].shape[0] for row in parts)]).tolist()
        self.shape: tuple[int, int] = self._starts[-1], sum(part.shape[1] for part in parts[0])
        halves = all(part.dtype == np.float16 for row in parts for part in row)
        self.dtype: np.dtype[Any] = np.dtype(np.float16 if halves else np.float32)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint([[part.fingerprint for part in row] for row in self._parts])

    def read(self, start: int, stop: int) -> NDArray[Any]:
        pieces = [
            np.hstack([part.read(max(0, start - first), stop - first) for part in row], dtype=self.dtype)
            for row, first, end in zip(self._parts, self._starts, self._starts[1:], strict=False)
            if first < stop and start < end
        ]
        return pieces[0] if len(pieces) == 1 else np.vstack(pieces)

    def read_stored(
        self, start: int, stop: int, out: NDArray[Any] | None = None
    ) -> tuple[NDArray[Any], None, None, None]:
        values = self.read(start, stop)
        if out is not None:
            out[:] = values
        return values, None, None, None


LayerFeatures = StoredFeatures | JoinedFeatures


def features_of(splits: Sequence[CachedSplit], layers: Sequence[str]) -> LayerFeatures:
    parts = [[split.features(layer) for layer in layers] for split in splits]
    return parts[0][0] if len(splits) == len(layers) == 1 else JoinedFeatures(parts)

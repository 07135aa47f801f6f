"""From float32 features on a device to the arrays that a cache stores, a block of rows at a time.

A block is a shard's rows, with all layers side by side. It is measured and cast where it lies, in a number of
operations that does not grow with the layers. The host gets the stored values and up to four numbers for each
column, and decides from those by the rules of cache/number_formats.py.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunnelprobe.cache.layout import Grid
from tunnelprobe.cache.number_formats import GROUPS, check_range, is_blurred, judged_rows, overflows
from tunnelprobe.extraction.features import Download, FeatureBatch, not_finite

Arrays = dict[str, NDArray[Any]]  # by their paths in a split, such as features/layer1

_ROWS_FOR_A_SPREAD = 8  # fewer rows are often alike by chance


def in_blocks(batches: Iterable[FeatureBatch], block_rows: int) -> Iterator[FeatureBatch]:
    """Join batches, none of which spans two blocks, into blocks. Only the last may be short."""
    features = None
    rows: list[int] = []
    digests: list[bytes] = []
    n_cut = 0
    n_redone = 0
    for batch in batches:
        if features is None:
            features = _empty_block(block_rows, batch.features)
        features[len(rows) : len(rows) + len(batch.rows)].copy_(batch.features)
        rows += batch.rows
        digests += batch.digests
        n_cut += batch.n_cut
        n_redone += batch.n_redone
        if len(rows) == block_rows:
            yield FeatureBatch(rows, digests, features, n_cut, n_redone)
            features = None
            rows = []
            digests = []
            n_cut = 0
            n_redone = 0
    if features is not None:
        yield FeatureBatch(rows, digests, features[: len(rows)], n_cut, n_redone)


def _empty_block(n_rows: int, like: Tensor) -> Tensor:
    """Return room for a block on the device or, if that is full, on the host."""
    shape = (n_rows, like.shape[1])
    with suppress(torch.OutOfMemoryError):
        return torch.empty(shape, dtype=torch.float32, device=like.device)
    return torch.empty(shape, dtype=torch.float32)


def columns_of(widths: Mapping[str, int]) -> dict[str, slice]:
    """Return where each layer lies in features that are side by side."""
    ends = accumulate(widths.values())
    return {layer: slice(end - width, end) for (layer, width), end in zip(widths.items(), ends, strict=True)}


class StoredBlock:
    """A block on its way to the host. Making it never waits for the device; its methods do, in any thread.

    `widened` are the layers that are known to need float32 in place of float16, and `arrays` adds to them.
    `is_first_of_train` has a block judged however few its rows are.
    """

    def __init__(
        self,
        block: FeatureBatch,
        widths: Mapping[str, int],
        store: str,
        grid: Grid,
        widened: Iterable[str],
        *,
        is_first_of_train: bool,
    ) -> None:
        self.widened = set(widened)
        self._rows = block.rows
        self._columns = columns_of(widths)
        self._store = store
        self._chunk_rows = grid.chunk_rows
        self._is_judged = store == "float16" and (len(block.rows) >= _ROWS_FOR_A_SPREAD or is_first_of_train)
        # Neighbouring layers of one number format cross together.
        self._runs = [list(run) for _, run in groupby(widths, self.widened.__contains__)]
        self._features = block.features
        self._received: list[NDArray[Any]] = []
        with suppress(torch.OutOfMemoryError):
            self._download = self._begin()
            return
        self._features = block.features.cpu()  # the device is full, so the host does the same work
        self._download = self._begin()

    def largest(self) -> dict[str, float]:
        """Return each layer's largest magnitude, which is NaN if any of its features is."""
        extremes = np.abs(self._wait()[0][:2])
        return {layer: float(extremes[:, columns].max()) for layer, columns in self._columns.items()}

    def arrays(self, locate: Callable[[int], str], widened_since: Container[str] = ()) -> dict[str, Arrays]:
        """Return each layer's stored arrays. `locate` names the row of a feature that is not finite.

        `widened_since` are layers that an earlier block has widened while this one was on its way.
        """
        measures, *stored = self._wait()
        for layer, columns in self._columns.items():
            self._check(layer, measures[:2, columns], locate)
        if self._store == "uint8":
            return {
                layer: {
                    f"{group}/{layer}": part[:, columns] for group, part in zip(GROUPS, stored, strict=True)
                }
                for layer, columns in self._columns.items()
            }
        arrays = {}
        for run, values in zip(self._runs, stored, strict=True):
            offset = self._columns[run[0]].start
            for layer in run:
                columns = self._columns[layer]
                features = values[:, columns.start - offset : columns.stop - offset]
                is_narrow = features.dtype == np.float16
                if is_narrow and (layer in widened_since or self._needs_float32(measures[:, columns])):
                    self.widened.add(layer)
                    features = self._features[:, columns].cpu().numpy()
                arrays[layer] = {f"features/{layer}": features}
        return arrays

    def _begin(self) -> Download:
        features = self._features
        measures = [features.amin(0), features.amax(0)]
        if self._store == "uint8":
            return Download(torch.stack(measures), *_quantized(features, self._chunk_rows))
        narrow = features.to(torch.float16 if self._store == "float16" else torch.float32)
        if self._is_judged:
            sample = judged_rows(len(features))
            # The shift keeps a constant column at exactly zero.
            measures.append(_deviations(features[sample] - features[0]))
            measures.append(_deviations(narrow[sample].float().sub_(features[sample])))
        stored = []
        for run in self._runs:
            columns = slice(self._columns[run[0]].start, self._columns[run[-1]].stop)
            stored.append((features if run[0] in self.widened else narrow)[:, columns])
        return Download(torch.stack(measures), *stored)

    def _wait(self) -> list[NDArray[Any]]:
        if not self._received:
            self._received = self._download.wait()
        return self._received

    def _check(self, layer: str, extremes: NDArray[np.float32], locate: Callable[[int], str]) -> None:
        if not np.isfinite(extremes).all():
            finite = np.isfinite(self._features[:, self._columns[layer]].cpu().numpy()).all(axis=1)
            raise not_finite(layer, locate(self._rows[int(finite.argmin())]))
        if self._store == "uint8":
            check_range(extremes)

    def _needs_float32(self, measures: NDArray[np.float32]) -> bool:
        if overflows(measures[:2], "float16"):
            return True
        return self._is_judged and is_blurred(spread=measures[2], rounding=measures[3])


def _deviations(values: Tensor) -> Tensor:
    """Return each column's standard deviation, and use `values` up. A CPU's `std` is far slower."""
    return values.sub_(values.mean(0)).square_().mean(0).sqrt_()


def _quantized(features: Tensor, chunk_rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the codes, scales and offsets that `number_formats.quantize` does, on the features' device."""
    levels = features.new_full((1,), 255)  # CUDA divides by a plain number through its rounded reciprocal
    codes = []
    scales = []
    offsets = []
    for chunk in features.split(chunk_rows):
        offset = chunk.amin(0)
        shifted = chunk - offset
        bits = (shifted.amax(0) / levels).view(torch.int32)
        scale = ((bits + 0xFFFF) & ~0xFFFF).view(torch.float32)
        shifted /= scale.masked_fill(scale == 0, 1)
        codes.append(shifted.round_().clamp_(max=255).to(torch.uint8))
        scales.append(scale)
        offsets.append(offset)
    return torch.cat(codes), torch.stack(scales), torch.stack(offsets)


class HeldArrays:
    """The sink for memory: the arrays of a split, as its shards would hold them."""

    def __init__(self, grid: Grid) -> None:
        self.arrays: Arrays = {}
        self._grid = grid

    def put(self, index: int, layers: Mapping[str, Arrays]) -> None:
        """Keep a copy of block number `index`, whose own memory may be pinned."""
        for arrays in layers.values():
            for path, values in arrays.items():
                grid = self._grid if path.startswith("features/") else self._grid.per_chunk()
                if index == 0:
                    self.arrays[path] = np.empty((grid.n_rows, values.shape[1]), values.dtype)
                rows = grid.rows_of(index)
                self.arrays[path][rows.start : rows.stop] = values

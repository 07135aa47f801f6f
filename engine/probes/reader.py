"""Rows of one layer on the solver's device: read once and kept as stored, or streamed from the cache."""

from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tunnelprobe.devices import to_device
from tunnelprobe.kernels.dispatch import passes_for
from tunnelprobe.kernels.twins import Quantization
from tunnelprobe.probes.sampling import Indices
from tunnelprobe.probes.views import LayerFeatures

_PIECE_BYTES = 2**25  # of the pinned buffers through which a layer goes to a GPU


@dataclass(frozen=True)
class StoredRows:
    """Rows in memory, in the number format of the cache."""

    values: Tensor
    codes: Quantization | None = None

    @property
    def width(self) -> int:
        return self.values.shape[1]

    def standardize(self, rows: Indices, center: Tensor, factor: Tensor, out: Tensor) -> None:
        """Write `(values[rows] - center) * factor` to `out`."""
        stored = self
        if self.values.device != out.device:  # only the rows asked for cross the bus
            stored, rows = self._picked(torch.from_numpy(rows)).to(out.device), np.arange(len(rows))
        places = to_device(rows, out.device)
        passes_for(out.device).standardize(stored.values, places, stored.codes, center, factor, out)

    def to(self, device: torch.device) -> "StoredRows":
        codes = self.codes and Quantization(*(to_device(part, device) for part in vars(self.codes).values()))
        return StoredRows(to_device(self.values, device), codes)

    def _picked(self, places: Tensor) -> "StoredRows":
        if (codes := self.codes) is not None:
            used, chunk_of_row = codes.chunk_of_row[places].unique(return_inverse=True)
            codes = Quantization(codes.scale[used], codes.offset[used], chunk_of_row)
        out = torch.empty((len(places), self.width), dtype=self.values.dtype, pin_memory=True)
        return StoredRows(torch.index_select(self.values, 0, places, out=out), codes)


class LayerReader:
    """Serves any of the `wanted` rows, which are kept on the device `home` if there is one."""

    def __init__(
        self, features: LayerFeatures, wanted: Indices, home: torch.device | None, recent_rows: int
    ) -> None:
        self.features, self._wanted, self.width = features, wanted, features.shape[1]
        self._threads = min(torch.get_num_threads(), max(1, recent_rows // features.block_rows))
        # Consecutive blocks overlap in the chunks that they need.
        self._recent: OrderedDict[int, StoredRows] = OrderedDict()
        self._capacity = 0 if home else recent_rows // features.block_rows + 2
        self._kept: StoredRows | None = None
        if home is not None:
            self._kept = self._upload(home) if home.type == "cuda" else self._collect(wanted)

    @property
    def resident(self) -> bool:
        return self._kept is not None

    def standardize(self, rows: Indices, center: Tensor, factor: Tensor, out: Tensor) -> None:
        if self._kept is None:
            stored = self._collect(rows, pinned=out.is_cuda).to(out.device)
            stored.standardize(np.arange(len(rows)), center, factor, out)
        else:
            whole = len(self._wanted) == self.features.shape[0]
            self._kept.standardize(
                rows if whole else np.searchsorted(self._wanted, rows), center, factor, out
            )

    def subset(self, rows: Indices) -> "LayerReader":
        """A reader that keeps these rows on the host, so that they can be taken in any order."""
        return LayerReader(self.features, np.unique(rows), torch.device("cpu"), 0)

    def _upload(self, device: torch.device) -> StoredRows:
        """A piece is decompressed while the one before it is copied, so the host never holds the layer."""
        chunk, dtype = self.features.block_rows, getattr(torch, self.features.dtype.name)
        values = torch.empty((len(self._wanted), self.width), dtype=dtype, device=device)
        piece_rows = chunk * max(self._threads, _PIECE_BYTES // (chunk * self.width * dtype.itemsize))
        pieces = np.split(self._wanted, np.flatnonzero(np.diff(self._wanted // piece_rows)) + 1)
        tables, start = [], 0
        for rows in pieces:
            piece = self._collect(rows, pinned=True)
            values[start : start + len(rows)].copy_(piece.values, non_blocking=True)
            tables += [(piece.codes.scale, piece.codes.offset)] if piece.codes else []
            start += len(rows)
        if not tables:
            return StoredRows(values)
        scale, offset = map(torch.cat, zip(*tables, strict=True))
        chunk_of_row = torch.from_numpy(np.unique(self._wanted // chunk, return_inverse=True)[1])
        return StoredRows(values, Quantization(scale, offset, chunk_of_row)).to(device)

    def _chunk(self, number: int) -> StoredRows:
        step = self.features.block_rows
        values, *codes = self.features.read_stored(number * step, (number + 1) * step)
        quantization = None if codes[0] is None else Quantization(*map(torch.from_numpy, codes))
        return StoredRows(torch.from_numpy(values), quantization)

    def _collect(self, rows: Indices, pinned: bool = False) -> StoredRows:
        """These rows as stored, reading each chunk that holds any of them once."""
        chunk_numbers, within = np.divmod(rows, self.features.block_rows)
        numbers, chunk_of_row, counts = np.unique(chunk_numbers, return_inverse=True, return_counts=True)
        groups = np.split(np.argsort(chunk_of_row, kind="stable"), np.cumsum(counts)[:-1])
        shape, dtype = (len(rows), self.width), self.features.dtype
        if pinned:
            tensor = torch.empty(shape, dtype=getattr(torch, dtype.name), pin_memory=True)
        else:
            tensor = torch.from_numpy(np.empty(shape, dtype))
        values, quantized = tensor.numpy(), dtype == np.uint8
        scale, offset = np.empty((2, len(numbers) if quantized else 0, self.width), np.float32)

        def place(index: int) -> StoredRows | None:
            chunk = self._recent.get(numbers[index]) or self._chunk(int(numbers[index]))
            group, source = groups[index], chunk.values.numpy()
            if group[-1] - group[0] + 1 == len(group):  # sorted rows land side by side, with one copy
                np.take(source, within[group], axis=0, out=values[group[0] : group[-1] + 1], mode="clip")
            else:
                values[group] = source[within[group]]
            if chunk.codes is not None:
                scale[index], offset[index] = chunk.codes.scale[0], chunk.codes.offset[0]
            return chunk if index >= len(numbers) - self._capacity else None

        if self._threads > 1 and len(numbers) > 1:
            with ThreadPoolExecutor(self._threads) as pool:
                chunks = list(pool.map(place, range(len(numbers))))
        else:
            chunks = list(map(place, range(len(numbers))))
        for number, chunk in zip(numbers, chunks, strict=True):
            if chunk is not None:
                self._recent[number] = chunk
                self._recent.move_to_end(number)
        while len(self._recent) > self._capacity:
            self._recent.popitem(last=False)
        codes = Quantization(*map(torch.from_numpy, (scale, offset, chunk_of_row))) if quantized else None
        return StoredRows(tensor, codes)

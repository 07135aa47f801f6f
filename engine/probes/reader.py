"""Rows of one layer on the solver's device: read once and kept as stored, or streamed from the cache."""

from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from tunnelprobe.cache.reading import StoredFeatures
from tunnelprobe.kernels.dispatch import passes_for
from tunnelprobe.kernels.twins import Quantization
from tunnelprobe.probes.sampling import Indices

_Stored = tuple[Tensor, Quantization | None]


class LayerReader:
    """Serves any of the `wanted` rows, which are kept on the device `home` if there is one."""

    def __init__(
        self, features: StoredFeatures, wanted: Indices, home: torch.device | None, recent_rows: int
    ) -> None:
        self.features, self._wanted = features, wanted
        self._threads = min(torch.get_num_threads(), max(1, recent_rows // features.block_rows))
        # Consecutive blocks overlap in the chunks that they need.
        self._recent: OrderedDict[int, _Stored] = OrderedDict()
        self._capacity = 0 if home else recent_rows // features.block_rows + 2
        self._kept = None if home is None else _moved(self._collect(wanted), home)

    @property
    def resident(self) -> bool:
        return self._kept is not None

    def standardize(self, rows: Indices, center: Tensor, factor: Tensor, out: Tensor) -> None:
        """Write `(features[rows] - center) * factor` to `out`."""
        if self._kept is None:
            stored, places = self._collect(rows), torch.arange(len(rows))
        else:
            whole = len(self._wanted) == self.features.shape[0]
            stored, places = (
                self._kept,
                torch.from_numpy(rows if whole else np.searchsorted(self._wanted, rows)),
            )
            if stored[0].device != out.device:  # only the rows asked for cross the bus
                stored, places = _picked(stored, places), torch.arange(len(rows))
        values, quantization = _moved(stored, out.device)
        passes_for(out.device).standardize(values, places.to(out.device), quantization, center, factor, out)

    def subset(self, rows: Indices) -> "LayerReader":
        """A reader that keeps these rows on the host, so that they can be taken in any order."""
        return LayerReader(self.features, np.unique(rows), torch.device("cpu"), 0)

    def _chunk(self, number: int) -> _Stored:
        step = self.features.block_rows
        values, scale, offset, chunk_of_row = self.features.read_stored(number * step, (number + 1) * step)
        if scale is None:
            return torch.from_numpy(values), None
        return torch.from_numpy(values), Quantization(*map(torch.from_numpy, (scale, offset, chunk_of_row)))

    def _collect(self, rows: Indices) -> _Stored:
        """These rows as stored, reading each chunk that holds any of them once."""
        chunk_numbers, within = np.divmod(rows, self.features.block_rows)
        numbers, chunk_of_row, counts = np.unique(chunk_numbers, return_inverse=True, return_counts=True)
        groups = np.split(np.argsort(chunk_of_row, kind="stable"), np.cumsum(counts)[:-1])
        values = np.empty((len(rows), self.features.shape[1]), self.features.dtype)
        quantized = self.features.dtype == np.uint8
        scale, offset = torch.empty((2, len(numbers) if quantized else 0, values.shape[1]))

        def place(index: int) -> _Stored | None:
            chunk = self._recent.get(numbers[index]) or self._chunk(int(numbers[index]))
            group, source = groups[index], chunk[0].numpy()
            if group[-1] - group[0] + 1 == len(group):  # sorted rows land side by side, with one copy
                np.take(source, within[group], axis=0, out=values[group[0] : group[-1] + 1], mode="clip")
            else:
                values[group] = source[within[group]]
            if chunk[1] is not None:
                scale[index], offset[index] = chunk[1].scale[0], chunk[1].offset[0]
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
        codes = Quantization(scale, offset, torch.from_numpy(chunk_of_row)) if quantized else None
        return torch.from_numpy(values), codes


def _moved(stored: _Stored, device: torch.device) -> _Stored:
    values, codes = stored
    if codes is not None:
        codes = Quantization(codes.scale.to(device), codes.offset.to(device), codes.chunk_of_row.to(device))
    return values.to(device), codes


def _picked(stored: _Stored, places: Tensor) -> _Stored:
    values, codes = stored
    if codes is not None:
        used, chunk_of_row = codes.chunk_of_row[places].unique(return_inverse=True)
        codes = Quantization(codes.scale[used], codes.offset[used], chunk_of_row)
    return values.index_select(0, places), codes

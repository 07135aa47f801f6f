"""A run of shards to make, and the background threads that compress and record each one."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tunnelprobe.cache.layout import Grid
from tunnelprobe.cache.number_formats import blurs, overflows
from tunnelprobe.cache.records import ShardRecord, write_record
from tunnelprobe.cache.writing import write_features, write_rows
from tunnelprobe.data.dataset import ImageSplit
from tunnelprobe.data.encoder import Encoder
from tunnelprobe.devices import usable_cores
from tunnelprobe.errors import InputError
from tunnelprobe.files import fingerprint

Skipped = dict[str, dict[str, str]]  # by sample id: the `reason`, and the `digest` of what was read

_MAX_WRITERS = 8
_ROWS_FOR_A_SPREAD = 8  # fewer rows are often alike by chance


@dataclass(frozen=True)
class Stretch:
    """Consecutive shards of one split, and the rows of the source that fill them."""

    folder: Path
    grid: Grid
    settings: str
    encoder: Encoder
    loader: str
    first_shard: int
    rows: range
    stamps: dict[str, str]  # of the blocks of the source that `rows` touches, taken before any was read
    skipped: frozenset[str]  # left out already
    widened: frozenset[str]  # layers stored as float32 in place of float16


def rows_fingerprint(split: ImageSplit, rows: Sequence[int]) -> str:
    return fingerprint([[split.ids[row] for row in rows], split.labels[list(rows)].tolist()])


def blocks_of(rows: Sequence[int], grid: Grid) -> list[str]:
    """Stamps are kept for fixed blocks of source rows, since a skipped image moves the shards after it."""
    return [str(block) for block in range(rows[0] // grid.shard_rows, rows[-1] // grid.shard_rows + 1)]


@dataclass
class Shard:
    index: int
    features: dict[str, torch.Tensor]
    rows: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    skipped: Skipped = field(default_factory=dict)
    n_cut: int = 0
    copied: Any = None  # a CUDA event


class ShardWriter:
    """Writes one shard at a time in the background, with its layers spread over threads."""

    def __init__(self, split: ImageSplit, stretch: Stretch, store: str, device: torch.device) -> None:
        self._split, self._stretch, self._store, self._device = split, stretch, store, device
        self._widened = set(stretch.widened)
        self._shards = ThreadPoolExecutor(1, "tunnelprobe-writer")
        self._layers = ThreadPoolExecutor(min(_MAX_WRITERS, usable_cores()), "tunnelprobe-writer")
        self._pending: Future[None] | None = None

    def submit(self, shard: Shard) -> None:
        if self._device.type == "cuda":
            shard.copied = torch.cuda.current_stream(self._device).record_event()
        self.wait()
        self._pending = self._shards.submit(self._write, shard)

    def wait(self) -> None:
        if self._pending is not None:
            self._pending.result()

    def close(self) -> None:
        """A shard that was handed over is still written, whatever went wrong after it."""
        self._shards.shutdown()
        self._layers.shutdown()

    def _write(self, shard: Shard) -> None:
        if shard.copied is not None:
            shard.copied.synchronize()
        split, stretch = self._split, self._stretch
        arrays: dict[str, Any] = {}
        for entries in self._layers.map(lambda layer: self._write_layer(shard, layer), shard.features):
            arrays |= entries
        columns: dict[str, NDArray[Any]] = {
            "labels": split.labels[shard.rows],
            "sample_ids": np.array([split.ids[row] for row in shard.rows], object),
            "digests": np.frombuffer(b"".join(shard.digests), np.uint8).reshape(len(shard.rows), -1),
        }
        for name, values in columns.items():
            arrays |= write_rows(stretch.folder, stretch.grid, shard.index, name, values)
        source = {
            "rows": rows_fingerprint(split, shard.rows),
            "stamps": {block: stretch.stamps[block] for block in blocks_of(shard.rows, stretch.grid)},
            "skipped": shard.skipped,
            "widened": sorted(self._widened),
            "loader": stretch.loader,
            "device": torch.cuda.get_device_name(self._device) if self._device.type == "cuda" else "cpu",
            **({"cut": shard.n_cut} if shard.n_cut else {}),
        }
        write_record(
            stretch.folder, shard.index, ShardRecord(len(shard.rows), stretch.settings, arrays, source)
        )

    def _write_layer(self, shard: Shard, layer: str) -> dict[str, Any]:
        values, stretch = shard.features[layer].numpy()[: len(shard.rows)], self._stretch
        if not (finite := np.isfinite(values).all(axis=1)).all():
            image = self._split.locate(shard.rows[int(finite.argmin())])
            raise InputError(
                f'The layer "{layer}" gives NaN or infinity for {image}. '
                "Check the weights, or choose earlier --layers."
            )
        if self._store == "float16" and layer not in self._widened:
            judged = len(values) >= _ROWS_FOR_A_SPREAD or (shard.index, stretch.folder.name) == (0, "train")
            if overflows(values, "float16") or (judged and blurs(values, "float16")):
                self._widened.add(layer)
        dtype = "float32" if layer in self._widened else self._store
        return write_features(stretch.folder, stretch.grid, shard.index, layer, values, dtype)

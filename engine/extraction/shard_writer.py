"""A run of shards to make, and the background threads that compress and record each one."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tunnelprobe.cache.layout import Grid
from tunnelprobe.cache.records import ShardRecord, write_record
from tunnelprobe.cache.writing import write_rows
from tunnelprobe.data.dataset import ImageSplit
from tunnelprobe.data.encoder import Encoder
from tunnelprobe.devices import usable_cores
from tunnelprobe.extraction.features import FeatureBatch
from tunnelprobe.extraction.storing import Arrays, StoredBlock
from tunnelprobe.files import fingerprint

Skipped = dict[str, dict[str, str]]  # by sample id: the `reason`, and the `digest` of what was read

_MAX_WRITERS = 8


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


class ShardWriter:
    """The sink for a cache. It writes a stretch's shards in turn, in the background, a layer to a thread."""

    def __init__(
        self, split: ImageSplit, stretch: Stretch, store: str, widths: Mapping[str, int], device: torch.device
    ) -> None:
        self._split = split
        self._stretch = stretch
        self._store = store
        self._widths = widths
        self._device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"
        self._widened = set(stretch.widened)
        self._next_shard = stretch.first_shard
        self._shards = ThreadPoolExecutor(1, "tunnelprobe-writer")
        self._layers = ThreadPoolExecutor(min(_MAX_WRITERS, usable_cores()), "tunnelprobe-writer")
        self._pending: Future[None] | None = None

    def submit(self, block: FeatureBatch, skipped: Skipped) -> None:
        """Begin to write the next shard, once the one before it is written."""
        self.wait()
        shard = self._next_shard
        self._next_shard += 1
        is_first_of_train = shard == 0 and self._stretch.folder.name == "train"
        stored = StoredBlock(
            block,
            self._widths,
            self._store,
            self._stretch.grid,
            self._widened,
            is_first_of_train=is_first_of_train,
        )
        self._pending = self._shards.submit(self._write, shard, block, stored, skipped)

    def wait(self) -> None:
        """Wait for the shard under way, and raise whatever went wrong with it."""
        pending = self._pending
        self._pending = None
        if pending is not None:
            pending.result()

    def close(self) -> None:
        """A shard that was handed over is still written, whatever went wrong after it.

        If that fails too, its failure is raised, since it concerns earlier rows.
        """
        self._shards.shutdown()
        self._layers.shutdown()
        self.wait()

    def _write(self, shard: int, block: FeatureBatch, stored: StoredBlock, skipped: Skipped) -> None:
        split = self._split
        stretch = self._stretch

        def write(arrays: Arrays) -> dict[str, Any]:
            entries: dict[str, Any] = {}
            for path, values in arrays.items():
                entries |= write_rows(stretch.folder, stretch.grid, shard, path, values)
            return entries

        layers = stored.arrays(split.locate)
        self._widened = stored.widened
        columns: Arrays = {
            "labels": split.labels[block.rows],
            "sample_ids": np.array([split.ids[row] for row in block.rows], object),
            "digests": np.frombuffer(b"".join(block.digests), np.uint8).reshape(len(block.rows), -1),
        }
        written: dict[str, Any] = {}
        for entries in self._layers.map(write, [*layers.values(), columns]):
            written |= entries
        source: dict[str, Any] = {
            "rows": rows_fingerprint(split, block.rows),
            "stamps": {name: stretch.stamps[name] for name in blocks_of(block.rows, stretch.grid)},
            "skipped": skipped,
            "widened": sorted(self._widened),
            "loader": stretch.loader,
            "device": self._device_name,
        }
        if block.n_cut:
            source["cut"] = block.n_cut
        if block.n_redone:
            source["redone"] = block.n_redone
        write_record(stretch.folder, shard, ShardRecord(len(block.rows), stretch.settings, written, source))

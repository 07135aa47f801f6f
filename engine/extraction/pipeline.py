"""Images to shards. Decoding, the forward pass and writing overlap, in memory that does not grow.

The loader reads a few batches ahead. This thread runs the backbone and fills one shard's buffer, while other
threads compress and write the buffer before it.
"""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tunnelprobe.cache.layout import Grid
from tunnelprobe.cache.records import ShardRecord, write_record
from tunnelprobe.cache.stores import blurs, overflows
from tunnelprobe.cache.writing import write_features, write_rows
from tunnelprobe.data.dataset import ImageSplit
from tunnelprobe.data.loading import Batch, load_batches
from tunnelprobe.data.preprocessing import Preprocessing, normalize
from tunnelprobe.devices import usable_cores
from tunnelprobe.errors import InputError
from tunnelprobe.extraction.options import RunOptions, default_batch_size
from tunnelprobe.files import fingerprint

Forward = Callable[[torch.Tensor], Mapping[str, torch.Tensor]]
Skipped = dict[str, dict[str, str]]  # by sample id: the `reason`, and the `digest` of what was read

_MAX_WRITERS = 8
_ROWS_FOR_A_SPREAD = 8  # fewer rows are often alike by chance


@dataclass(frozen=True)
class Stretch:
    """Consecutive shards of one split, and the rows of the source that fill them."""

    folder: Path
    grid: Grid
    settings: str
    preprocessing: Preprocessing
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
class _Shard:
    index: int
    features: dict[str, torch.Tensor]
    rows: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)
    skipped: Skipped = field(default_factory=dict)
    copied: Any = None  # a CUDA event


class Pipeline:
    """Runs one backbone over stretches of rows. A batch size that had to be halved stays halved."""

    def __init__(
        self,
        forward: Forward,
        widths: Mapping[str, int],
        device: torch.device,
        options: RunOptions,
        size: int,
    ) -> None:
        self._forward, self._widths, self._device, self._options = forward, widths, device, options
        self._batch_size = options.batch_size or default_batch_size(size, device)

    def run(self, split: ImageSplit, stretch: Stretch, advance: Callable[[int], None]) -> Skipped:
        """Write the stretch's shards, and return the images that could not be read."""
        shard_rows = stretch.grid.shard_rows
        feed = _Feed(split, stretch, self._options.on_error, self._device)
        batches = load_batches(
            split,
            stretch.rows,
            stretch.preprocessing,
            loader=stretch.loader,
            device=self._device,
            batch_size=min(self._batch_size, shard_rows),
            on_error="skip",
        )
        buffers = cycle(self._new_buffer(min(shard_rows, len(stretch.rows))) for _ in range(2))
        with closing(batches), closing(_Writer(split, stretch, self._options.store, self._device)) as writer:
            shard = _Shard(stretch.first_shard, next(buffers))
            while pixels := feed.take(batches, min(self._batch_size, shard_rows - len(shard.rows)), shard):
                self._fill(shard, pixels, stretch.preprocessing)
                advance(sum(map(len, pixels)))
                if len(shard.rows) == shard_rows:
                    writer.submit(shard)  # waits for the shard before, which frees the other buffer
                    shard = _Shard(shard.index + 1, next(buffers))
            if shard.rows and stretch.rows.stop == len(split):  # only the last shard may be short
                writer.submit(shard)
            writer.wait()
        return feed.skipped

    def _new_buffer(self, rows: int) -> dict[str, torch.Tensor]:
        pinned = self._device.type == "cuda"
        return {
            layer: torch.empty((rows, width), dtype=torch.float32, pin_memory=pinned)
            for layer, width in self._widths.items()
        }

    def _fill(self, shard: _Shard, parts: list[torch.Tensor], preprocessing: Preprocessing) -> None:
        """Put the features of the shard's newest rows into its buffer."""
        pixels = parts[0] if len(parts) == 1 else torch.cat(parts)
        while len(pixels):
            images, start = pixels[: self._batch_size], len(shard.rows) - len(pixels)
            try:
                outputs = self._forward(normalize(images, preprocessing))
            except torch.OutOfMemoryError:
                outputs = None  # the traceback holds the activations until this block ends
            if outputs is None:
                self._halve(len(images))
                continue
            for layer, buffer in shard.features.items():
                buffer[start : start + len(images)].copy_(outputs[layer], non_blocking=True)
            pixels = pixels[len(images) :]

    def _halve(self, failed: int) -> None:
        if failed == 1:
            raise InputError(
                f"{self._device} has too little memory for one image. "
                "Free some, or use a smaller --size, --precision bfloat16 or --device cpu."
            )
        self._batch_size = failed // 2
        torch.cuda.empty_cache()
        logging.getLogger(__name__).info(
            "%s ran out of memory. Going on with batches of %d.", self._device, self._batch_size
        )


class _Feed:
    """Recuts the loader's batches, so that a shard gets the same ones wherever a run began."""

    def __init__(self, split: ImageSplit, stretch: Stretch, on_error: str, device: torch.device) -> None:
        self._split, self._stretch, self._on_error, self._device = split, stretch, on_error, device
        self.skipped: Skipped = {}
        self._rows: list[int] = []
        self._digests: dict[int, bytes] = {}
        self._pixels = torch.empty(0)

    def take(self, batches: Iterator[Batch], count: int, shard: _Shard) -> list[torch.Tensor]:
        """The pixels of up to `count` more rows, which are added to the shard."""
        parts = []
        while count:
            if not self._rows:
                if (batch := next(batches, None)) is None:
                    break
                self._accept(batch, shard)
                continue
            rows, self._rows = self._rows[:count], self._rows[count:]
            parts.append(self._pixels[: len(rows)])
            self._pixels = self._pixels[len(rows) :]
            shard.rows += rows
            shard.digests += [self._digests[row] for row in rows]
            count -= len(rows)
        return parts

    def _accept(self, batch: Batch, shard: _Shard) -> None:
        ids, known = self._split.ids, self._stretch.skipped
        for row, reason in batch.skipped.items():
            if self._on_error == "stop" and ids[row] not in known:
                raise InputError(
                    f"Cannot read {self._split.locate(row)}: {reason}. Repair or remove the image, or pass "
                    "--on-error skip to leave such images out. Finished work is kept."
                )
            entry = {"reason": reason, "digest": batch.digests[row].hex()}
            self.skipped[ids[row]] = shard.skipped[ids[row]] = entry
        kept = [position for position, row in enumerate(batch.rows.tolist()) if ids[row] not in known]
        pixels = batch.pixels.to(self._device, non_blocking=True)
        self._pixels = pixels if len(kept) == len(pixels) else pixels[kept]
        self._rows, self._digests = batch.rows[kept].tolist(), batch.digests


class _Writer:
    """Writes one shard at a time in the background, with its layers spread over threads."""

    def __init__(self, split: ImageSplit, stretch: Stretch, store: str, device: torch.device) -> None:
        self._split, self._stretch, self._store, self._device = split, stretch, store, device
        self._widened = set(stretch.widened)
        self._shards = ThreadPoolExecutor(1, "tunnelprobe-writer")
        self._layers = ThreadPoolExecutor(min(_MAX_WRITERS, usable_cores()), "tunnelprobe-writer")
        self._pending: Future[None] | None = None

    def submit(self, shard: _Shard) -> None:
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

    def _write(self, shard: _Shard) -> None:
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
        }
        write_record(
            stretch.folder, shard.index, ShardRecord(len(shard.rows), stretch.settings, arrays, source)
        )

    def _write_layer(self, shard: _Shard, layer: str) -> dict[str, Any]:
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

"""Examples to shards. Decoding, the forward pass and writing overlap, in memory that does not grow.

The loader reads a few batches ahead. This thread runs the backbone and fills one shard's buffer, while other
threads compress and write the buffer before it.
"""

import gc
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from itertools import cycle
from typing import Any

import torch

from tunnelprobe.backbones.forward import Run
from tunnelprobe.data.dataset import ImageSplit
from tunnelprobe.data.loading import Decoded
from tunnelprobe.devices import has_bfloat16
from tunnelprobe.errors import InputError, warn
from tunnelprobe.extraction.options import RunOptions
from tunnelprobe.extraction.shard_writer import Shard, ShardWriter, Skipped, Stretch


class Pipeline:
    """Runs one backbone over stretches of rows. A batch size that had to be halved stays halved."""

    def __init__(
        self, forward: Run, widths: Mapping[str, int], device: torch.device, options: RunOptions
    ) -> None:
        self._forward, self._widths, self._device, self._options = forward, widths, device, options
        self._batch_size = options.batch_size
        if options.precision == "bfloat16" and not has_bfloat16(device):
            message = f"{device} only emulates bfloat16, so --precision float32 would be faster."
            warn(message)

    def run(self, split: ImageSplit, stretch: Stretch, advance: Callable[[int], None]) -> Skipped:
        """Write the stretch's shards, and return the rows that could not be read."""
        skipped: Skipped = {}
        window = stretch.encoder.window(split)  # the forward pass cuts it into batches, and halves those
        while True:
            feed = _Feed(split, stretch, self._options.on_error, self._device)
            batch_size = min(
                window or self._batch_size or stretch.encoder.batch_size(self._device),
                stretch.grid.shard_rows,
            )
            with suppress(torch.OutOfMemoryError):  # in the backbone, or in the GPU decoder
                self._write_shards(split, stretch, feed, batch_size, advance)
                return skipped | feed.skipped
            skipped |= feed.skipped
            stretch = feed.rest
            advance(-feed.unwritten)
            del feed  # it holds values on the device
            window = None
            self._halve(batch_size)

    def _write_shards(
        self,
        split: ImageSplit,
        stretch: Stretch,
        feed: "_Feed",
        batch_size: int,
        advance: Callable[[int], None],
    ) -> None:
        shard_rows = stretch.grid.shard_rows
        batches = stretch.encoder.decode(
            split, stretch.rows, loader=stretch.loader, device=self._device, batch_size=batch_size
        )
        buffers = cycle(self._new_buffer(min(shard_rows, len(stretch.rows))) for _ in range(2))
        with (
            closing(batches),
            closing(ShardWriter(split, stretch, self._options.store, self._device)) as writer,
        ):
            shard = Shard(stretch.first_shard, next(buffers))
            while parts := feed.take(batches, min(batch_size, shard_rows - len(shard.rows)), shard):
                count = sum(map(len, parts))
                rows = slice(len(shard.rows) - count, len(shard.rows))
                for layer, values in self._forward(stretch.encoder.collate(parts)).items():
                    shard.features[layer][rows].copy_(values, non_blocking=True)
                feed.unwritten = len(shard.rows)
                advance(count)
                if len(shard.rows) == shard_rows:
                    writer.submit(shard)  # waits for the shard before, which frees the other buffer
                    feed.move_past(shard)
                    shard = Shard(shard.index + 1, next(buffers))
            if shard.rows and stretch.rows.stop == len(split):  # only the last shard may be short
                writer.submit(shard)
            writer.wait()

    def _new_buffer(self, rows: int) -> dict[str, torch.Tensor]:
        pinned = self._device.type == "cuda"
        return {
            layer: torch.empty((rows, width), dtype=torch.float32, pin_memory=pinned)
            for layer, width in self._widths.items()
        }

    def _halve(self, failed: int) -> None:
        if failed == 1:
            raise InputError(
                f"{self._device} has too little memory for one image. "
                "Free some, or use a smaller --size, --precision bfloat16 or --device cpu."
            )
        self._batch_size = failed // 2
        gc.collect()  # the failed pass's activations may hang in its traceback's cycles
        torch.cuda.empty_cache()
        logging.getLogger(__name__).info(
            "%s ran out of memory. Going on with batches of %d.", self._device, self._batch_size
        )


class _Feed:
    """Recuts the loader's batches, so that a shard gets the same ones wherever a run began."""

    def __init__(self, split: ImageSplit, stretch: Stretch, on_error: str, device: torch.device) -> None:
        self._split, self._stretch, self._on_error, self._device = split, stretch, on_error, device
        self.skipped: Skipped = {}
        self.rest = stretch  # where to begin again if memory runs out
        self.unwritten = 0  # rows of `rest` that were reported as done
        self._rows: list[int] = []
        self._digests: dict[int, bytes] = {}
        self._cut: frozenset[int] = frozenset()
        self._values: Any = ()

    def take(self, batches: Iterator[Decoded], count: int, shard: Shard) -> list[Any]:
        """The values of up to `count` more rows, which are added to the shard."""
        parts = []
        while count:
            if not self._rows:
                if (batch := next(batches, None)) is None:
                    break
                self._accept(batch, shard)
                continue
            rows, self._rows = self._rows[:count], self._rows[count:]
            parts.append(self._values[: len(rows)])
            self._values = self._values[len(rows) :]
            shard.rows += rows
            shard.digests += [self._digests[row] for row in rows]
            shard.n_cut += len(self._cut.intersection(rows))
            count -= len(rows)
        return parts

    def move_past(self, shard: Shard) -> None:
        rows = range(shard.rows[-1] + 1, self._stretch.rows.stop)
        self.rest, self.unwritten = replace(self._stretch, first_shard=shard.index + 1, rows=rows), 0

    def _accept(self, batch: Decoded, shard: Shard) -> None:
        ids, known = self._split.ids, self._stretch.skipped
        for row, reason in batch.skipped.items():
            if self._on_error == "stop" and ids[row] not in known:
                skip = f", or pass --on-error skip to leave such {batch.modality.nouns} out"
                raise batch.refusal(self._split, row, f"{skip}. Finished work is kept")
            entry = {"reason": reason, "digest": batch.digests[row].hex()}
            self.skipped[ids[row]] = shard.skipped[ids[row]] = entry
        kept = [position for position, row in enumerate(batch.rows.tolist()) if ids[row] not in known]
        values = batch.values.to(self._device, non_blocking=True)
        self._values = values if len(kept) == len(values) else values[kept]
        self._rows, self._digests, self._cut = batch.rows[kept].tolist(), batch.digests, batch.cut

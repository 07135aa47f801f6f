"""Examples to shards. Decoding, the forward pass and writing overlap, in memory that does not grow.

The loader reads a few batches ahead. This thread runs the backbone and fills one shard's block, while other
threads compress and write the block before it.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace

from tunnelprobe.backbones.backbone import Backbone
from tunnelprobe.backbones.layers import LayerPlan
from tunnelprobe.data.dataset import ImageSplit
from tunnelprobe.data.loading import Decoded
from tunnelprobe.devices import has_bfloat16, resolve_device
from tunnelprobe.errors import warn
from tunnelprobe.extraction.features import FeatureBatch, Forward, open_forward
from tunnelprobe.extraction.options import RunOptions
from tunnelprobe.extraction.shard_writer import ShardWriter, Skipped, Stretch
from tunnelprobe.extraction.storing import in_blocks


class Pipeline:
    """Runs one backbone over stretches of rows."""

    def __init__(self, forward: Forward, options: RunOptions) -> None:
        self._forward = forward
        self._options = options

    def run(self, split: ImageSplit, stretch: Stretch, advance: Callable[[int], None]) -> Skipped:
        """Write the stretch's shards, and return the rows that could not be read."""
        forward = self._forward
        shard_rows = stretch.grid.shard_rows
        unreadable: dict[int, dict[str, str]] = {}  # by row, its entry in `Skipped`

        def source(rows: range, batch_size: int) -> Generator[Decoded, None, None]:
            decoded = stretch.encoder.decode(
                split, rows, loader=stretch.loader, device=forward.device, batch_size=batch_size
            )
            with closing(decoded):
                for batch in decoded:
                    unreadable.update(self._unreadable(batch, split, stretch))
                    yield _without_skipped(batch, split, stretch)

        def skipped_in(rows: range) -> Skipped:
            return {split.ids[row]: entry for row, entry in unreadable.items() if row in rows}

        window = stretch.encoder.window(split)
        batches = forward.batches(stretch.encoder, source, stretch.rows, window=window, block_rows=shard_rows)
        writer = ShardWriter(split, stretch, self._options.store, forward.widths, forward.device)
        with closing(batches), closing(writer):
            start = stretch.rows.start
            for block in in_blocks(_counted(batches, advance), min(shard_rows, len(stretch.rows))):
                is_full = len(block.rows) == shard_rows
                if is_full or stretch.rows.stop == len(split):  # only the split's last shard may be short
                    stop = block.rows[-1] + 1 if is_full else len(split)
                    writer.submit(block, skipped_in(range(start, stop)))
                    start = stop
            writer.wait()
        return skipped_in(stretch.rows)

    def _unreadable(self, batch: Decoded, split: ImageSplit, stretch: Stretch) -> dict[int, dict[str, str]]:
        entries = {}
        for row, reason in batch.skipped.items():
            if self._options.on_error == "stop" and split.ids[row] not in stretch.skipped:
                skip = f", or pass --on-error skip to leave such {batch.modality.nouns} out"
                raise batch.refusal(split, row, f"{skip}. Finished work is kept")
            entries[row] = {"reason": reason, "digest": batch.digests[row].hex()}
        return entries


@contextmanager
def open_pipeline(
    backbone: Backbone, plan: LayerPlan, precision: str, options: RunOptions
) -> Iterator[Pipeline]:
    """`precision` is what that of the options has been resolved to."""
    device = resolve_device(options.device)
    is_native = {"float16": device.type == "cuda", "bfloat16": has_bfloat16(device)}
    if not is_native.get(options.precision, True):
        warn(f"{device} only emulates {precision}, so --precision float32 would be faster.")
    with open_forward(
        backbone,
        plan,
        device=device,
        precision=precision,
        compile=options.compile,
        batch_size=options.batch_size,
    ) as forward:
        yield Pipeline(forward, options)


def _without_skipped(batch: Decoded, split: ImageSplit, stretch: Stretch) -> Decoded:
    """Return the batch less the rows that were left out before, even if they can be read this time."""
    if not stretch.skipped:
        return batch
    kept = [place for place, row in enumerate(batch.rows.tolist()) if split.ids[row] not in stretch.skipped]
    if len(kept) == len(batch.rows):
        return batch
    return replace(batch, rows=batch.rows[kept], values=batch.values[kept])


def _counted(batches: Iterable[FeatureBatch], advance: Callable[[int], None]) -> Iterator[FeatureBatch]:
    for batch in batches:
        advance(len(batch.rows))
        yield batch

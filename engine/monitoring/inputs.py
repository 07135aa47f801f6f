"""A monitor's datasets: decoded once, kept on the host, and turned into features at each step."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tunnelprobe.backbones.forward import Run
from tunnelprobe.cache.held import HeldDataset, HeldSplit
from tunnelprobe.cache.number_formats import blurs, overflows, stored_arrays
from tunnelprobe.data.dataset import ImageSplit
from tunnelprobe.data.encoder import Encoder
from tunnelprobe.data.loading import choose_loader
from tunnelprobe.devices import is_out_of_memory
from tunnelprobe.errors import warn
from tunnelprobe.extraction.options import ExtractOptions
from tunnelprobe.extraction.resuming import choose_grid
from tunnelprobe.extraction.showing import Understood

Features = dict[str, NDArray[np.float32]]

_CPU = torch.device("cpu")
_GPU_SHARE = 4  # of extract's batch, since training holds most of the device


@dataclass(frozen=True)
class DecodedSplit:
    """The readable `rows` of a split, and their decoded values in `batches`."""

    source: ImageSplit
    rows: NDArray[np.int64]
    batches: list[Any]
    digests: bytes
    n_cut: int

    @property
    def arrays(self) -> dict[str, NDArray[Any]]:
        return {
            "labels": self.source.labels[self.rows],
            "sample_ids": np.array([self.source.ids[row] for row in self.rows], object),
            "digests": np.frombuffer(self.digests, np.uint8).reshape(len(self.rows), -1),
        }


def _decode(
    split: ImageSplit, encoder: Encoder, options: ExtractOptions, device: torch.device
) -> DecodedSplit:
    share = _GPU_SHARE if device.type == "cuda" else 1
    size = encoder.window(split) or options.batch_size or max(1, encoder.batch_size(device) // share)
    loader, rows, batches, digests, n_cut = choose_loader(options.loader, _CPU), [], [], [], 0
    with closing(
        encoder.decode(split, range(len(split)), loader=loader, device=_CPU, batch_size=size)
    ) as read:
        for batch in read:
            if batch.skipped and options.on_error == "stop":
                raise batch.refusal(split, min(batch.skipped), ', or pass on_error="skip" to leave it out')
            rows += batch.rows.tolist()
            digests += [batch.digests[row] for row in batch.rows.tolist()]
            batches += [batch.values] * bool(len(batch.rows))
            n_cut += len(batch.cut)
    if lost := sorted(set(range(len(split))).difference(rows)):
        nouns = encoder.modality.nouns
        warn(f"The monitor leaves out {len(lost)} unreadable {nouns}, such as {split.locate(lost[0])}.")
    return DecodedSplit(split, np.array(rows, np.int64), batches, b"".join(digests), n_cut)


def row_bytes(one: Understood) -> int:
    """About what one decoded input takes."""
    train = one.dataset.splits["train"]
    rows = range(0, len(train), -(-len(train) // 8))
    total = 0
    for batch in one.encoder.decode(train, rows, loader="torch", device=_CPU, batch_size=len(rows)):
        is_image = isinstance(batch.values, torch.Tensor)
        arrays = [batch.values] if is_image else [a for row in batch.values for a in row.arguments.values()]
        total += sum(array.nbytes for array in arrays)
    return total // len(rows)


class DecodedDataset:
    def __init__(self, path: Path, one: Understood, options: ExtractOptions, device: torch.device) -> None:
        self._path, self._one, self._store = path, one, options.store
        self._splits = {n: _decode(one.dataset.splits[n], one.encoder, options, device) for n in one.sizes}
        self._most_rows: int | None = None  # of a pass, once one has run out of memory
        self.n_rows = sum(len(split.rows) for split in self._splits.values())

    def identity(self) -> dict[str, Any]:
        content = hashlib.sha256()
        for split in self._splits.values():
            content.update(split.digests + split.arrays["labels"].tobytes() + b"/")
        return {"inputs": content.hexdigest(), **self._one.attributes["settings"], "selection": None}

    def _passes(self, run: Run, values: Any, device: torch.device) -> Iterator[dict[str, torch.Tensor]]:
        while len(values):
            part, found = values[: self._most_rows], None
            try:
                found = run(self._one.encoder.collate([part.to(device)]))
            except Exception as error:
                if len(part) == 1 or not is_out_of_memory(error):
                    raise
            if found is None:
                self._most_rows = len(part) // 2
            else:
                yield found
                values = values[len(part) :]

    def features(
        self, run: Run, widths: Mapping[str, int], device: torch.device, advance: Callable[[int], None]
    ) -> dict[str, Features]:
        found = self.blank(widths)
        for name, split in self._splits.items():
            start = 0
            for pooled in (one for values in split.batches for one in self._passes(run, values, device)):
                for layer, rows in pooled.items():
                    torch.from_numpy(found[name][layer])[start : start + len(rows)].copy_(rows)
                start += len(rows)
                advance(len(rows))
        return found

    def blank(self, widths: Mapping[str, int]) -> dict[str, Features]:
        return {
            name: {layer: np.zeros((len(split.rows), width), np.float32) for layer, width in widths.items()}
            for name, split in self._splits.items()
        }

    def held(self, found: Mapping[str, Features]) -> HeldDataset:
        """In the number formats that `extract` would store. It takes the features out of `found`."""
        splits, widened = {}, set()
        for name, split in self._splits.items():
            arrays, own = split.arrays, found[name]
            width, window = sum(one.shape[1] for one in own.values()), self._one.encoder.window(split.source)
            chunk_rows = choose_grid(len(split.source), width, window).chunk_rows
            for layer in list(own):
                values = own.pop(layer)
                if self._store == "float16" and (
                    overflows(values, "float16") or (name == "train" and blurs(values, "float16"))
                ):
                    widened.add(layer)
                dtype = "float32" if layer in widened else self._store
                arrays |= stored_arrays(layer, values, dtype, chunk_rows)
            columns = None if split.source.columns is None else split.source.columns[split.rows]
            splits[name] = HeldSplit(self._path / name, arrays, columns, chunk_rows)
            splits[name].records[0].source["cut"] = split.n_cut
        return HeldDataset(self._path, self._one.attributes, splits)

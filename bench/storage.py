"""What each store costs: size against raw float32, write and read speed, and probe accuracy."""

import shutil
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import zarr
from numpy.typing import NDArray

from tunnelprobe.cache.importing import import_features
from tunnelprobe.cache.reading import CachedDataset, CachedSplit, open_cache
from tunnelprobe.errors import InputError, TunnelprobeWarning
from tunnelprobe.files import PathLike
from tunnelprobe.probes.run import fit
from tunnelprobe.progress import Progress, Tally

_STORES = ("float32", "float16", "uint8")
_READS = 3


def bench_cache(
    cache: PathLike | None = None,
    *,
    dataset: str | None = None,
    solver: str = "logistic",
    progress: Progress | None = None,
) -> pl.DataFrame:
    """Copy one dataset's features into each store, and return a row for each.

    With no `cache`, the features are an untrained ResNet-18's on the bundled digits. Speeds are megabytes of
    raw float32 a second, on one thread, with files in the page cache; writing is `import_features`, checks
    included. Accuracy changes are in points against the float32 copy, over the layers.
    """
    with tempfile.TemporaryDirectory(prefix="tunnelprobe-bench-") as scratch:
        opened = open_cache(cache or _built_in(Path(scratch) / "digits.zarr"))
        if not opened.datasets:
            raise InputError(f"{opened.path} holds no dataset. Name a cache that extract or import filled.")
        source = opened.dataset(dataset or opened.datasets[0])
        features = [source.split(split).features(layer) for split in source.splits for layer in opened.layers]
        if any(one.dtype != np.float32 for one in features):
            warnings.warn(
                f"{source.path} is already rounded, which flatters the size of float32 and hides the cost of "
                "its own store. For a fair baseline, extract with --store float32.",
                TunnelprobeWarning,
                stacklevel=2,
            )
        raw_mb = sum(4 * one.shape[0] * one.shape[1] for one in features) / 1e6
        rows, accuracies, tally = [], {}, Tally(progress, "bench cache", len(_STORES), "stores")
        for store in _STORES:
            copy = Path(scratch) / f"{store}.zarr"
            write_seconds = _write(source, opened.layers, copy, store)
            files = [path for path in copy.rglob("*") if path.is_file()]
            # Digests are 16 bytes a row in any store.
            size_mb = (
                sum(path.stat().st_size for path in files if "digests" not in path.relative_to(copy).parts)
                / 1e6
            )
            accuracies[store] = fit([copy], solver=solver).sort("layer_index")["accuracy"].to_numpy()
            change = 100 * (accuracies[store] - accuracies["float32"])
            rows.append(
                {
                    "store": store,
                    "size_mb": size_mb,
                    "times_smaller": raw_mb / size_mb,
                    "write_mb_s": raw_mb / write_seconds,
                    "read_mb_s": raw_mb / min(_read(copy) for _ in range(_READS)),
                    "zarr_read_mb_s": raw_mb / min(_read_with_zarr(copy) for _ in range(_READS)),
                    "accuracy": float(accuracies[store].mean()),
                    "mean_change": float(change.mean()),
                    "largest_change": float(change[np.abs(change).argmax()]),
                }
            )
            shutil.rmtree(copy)
            tally.add()
    return pl.DataFrame(rows)


def _built_in(cache: Path) -> Path:
    from tunnelprobe.extraction.run import extract

    model = "paper:resnet18,width=0.25"
    extract(model, {"digits": "digits"}, cache, random_init=True, size=32, store="float32")
    return cache


@dataclass
class _Arrays(Mapping[str, NDArray[Any]]):
    """A split's arrays, read when asked for so that one layer is in memory at a time."""

    split: CachedSplit
    layers: tuple[str, ...]
    seconds: float = 0.0

    def __getitem__(self, key: str) -> NDArray[Any]:
        start = time.perf_counter()
        values = self.split.labels() if key == "labels" else self.split.features(key).read().astype("float32")
        self.seconds += time.perf_counter() - start
        return values

    def __iter__(self) -> Iterator[str]:
        return iter(("labels", *self.layers))

    def __len__(self) -> int:
        return len(self.layers) + 1


def _write(source: CachedDataset, layers: tuple[str, ...], copy: Path, store: str) -> float:
    splits = {split: _Arrays(source.split(split), layers) for split in source.splits}
    start = time.perf_counter()
    import_features(
        copy, "data", train=splits["train"], test=splits["test"], val=splits.get("val"), store=store
    )
    return time.perf_counter() - start - sum(split.seconds for split in splits.values())


def _read(copy: Path) -> float:
    start, cache = time.perf_counter(), open_cache(copy)
    for split in cache.dataset("data").splits:
        for layer in cache.layers:
            cache.dataset("data").split(split).features(layer).read_stored()
    return time.perf_counter() - start


def _read_with_zarr(copy: Path) -> float:
    """zarr-python reads the same files with its default threads."""
    start = time.perf_counter()
    for group in ("features", "scale", "offset"):
        for metadata in copy.glob(f"data/*/{group}/*/zarr.json"):
            zarr.open_array(metadata.parent, mode="r")[:]
    return time.perf_counter() - start

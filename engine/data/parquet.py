"""Parquet files that hold the images themselves, as Hugging Face datasets do."""

import json
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import polars as pl

from tunnelprobe.data.arrays import numbered_part
from tunnelprobe.data.containers import damaged
from tunnelprobe.data.conversion import label_names
from tunnelprobe.data.dataset import Listing, RawImage
from tunnelprobe.data.images import stamp_files
from tunnelprobe.data.limits import UnreadableImageError
from tunnelprobe.data.splitting import by_split_column
from tunnelprobe.errors import InputError

_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target")
_BLOCK_BYTES = 16_000_000
_BLOCKS_KEPT = 6

# Shared by all files, so that memory does not grow with the number of shards.
_blocks: dict[tuple[Path, str, int], pl.Series] = {}
_lock = threading.Lock()


@contextmanager
def _scanning(path: Path) -> Iterator[pl.LazyFrame]:
    try:
        yield pl.scan_parquet(path.absolute(), glob=False, hive_partitioning=False)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise damaged(path, str(error).partition("\n")[0]) from error


class ParquetImages:
    """Reads a column of image files in blocks of rows."""

    def __init__(self, path: Path, column: pl.Expr, n_rows: int) -> None:
        self._path, self._column, self._size = path.absolute(), column, path.stat().st_size
        self._block_rows = max(1, n_rows * _BLOCK_BYTES // self._size)

    def read(self, index: int) -> RawImage:
        row = index % self._block_rows
        key = (self._path, self.stamp([index]), index - row)
        with _lock:
            if (block := _blocks.pop(key, None)) is None:
                with _scanning(self._path) as scan:
                    block = (
                        scan.slice(index - row, self._block_rows).select(self._column).collect().to_series()
                    )
            _blocks[key] = block
            if len(_blocks) > _BLOCKS_KEPT:
                del _blocks[next(iter(_blocks))]
            image: bytes | None = block[row]
        if image is None:
            raise UnreadableImageError("the row has no image bytes")
        return image

    def locate(self, index: int) -> str:
        return f"row {index} of {self._path}"

    def sizes(self, indices: Sequence[int]) -> list[int]:
        return [self._size] * len(indices)

    def stamp(self, indices: Sequence[int]) -> str:
        return stamp_files([self._path])


def image_column(path: Path) -> pl.Expr | None:
    """The column of image files. None means that this is a table of another kind, such as a manifest."""
    with _scanning(path) as scan:
        schema = scan.collect_schema()
    found = {name: pl.col(name) for name, dtype in schema.items() if dtype == pl.Binary}
    for name, dtype in schema.items():
        if isinstance(dtype, pl.Struct) and dtype.to_schema().get("bytes") == pl.Binary:
            found[name] = pl.col(name).struct.field("bytes")
    if len(found) > 1 and "image" not in found:
        raise InputError(
            f"{path} has several columns of images: {', '.join(found)}. Name the one to use image."
        )
    return found.get("image", next(iter(found.values()), None))


def list_parquet(path: Path) -> Listing:
    """One file. It has no parts if it is unlabelled, which Hugging Face marks with the label -1."""
    images = image_column(path)
    with _scanning(path) as scan:
        columns = scan.collect_schema().names()
        name = next((name for name in _LABEL_COLUMNS if name in columns), None)
        if images is None or name is None:
            raise InputError(
                f"{path} has the columns {', '.join(columns)}. "
                "It needs one of image bytes, and one named label."
            )
        labels = scan.select(name).collect().to_series()
        splits = scan.select("split").collect().to_series().cast(pl.String) if "split" in columns else None
        classes = _class_names(pl.read_parquet_metadata(path).get("huggingface"), name)
    unlabelled = labels.is_null() | (labels == -1 if classes and labels.dtype.is_signed_integer() else False)
    if unlabelled.all() or (labels.dtype.is_signed_integer() and (labels == -1).all()):
        return Listing("parquet", {})
    if unlabelled.any():
        raise InputError(f"{path}: row {unlabelled.arg_max()} has no label. Label it or remove it.")
    values = labels.to_numpy()
    names = label_names(
        values.astype(str) if labels.dtype in (pl.String, pl.Categorical, pl.Enum) else values, path
    )
    if classes and labels.dtype.is_integer():
        if not 0 <= values.min() <= values.max() < len(classes):
            raise damaged(path, f"it has labels outside its {len(classes)} classes")
        names = [classes[label] for label in values]
    whole = numbered_part(ParquetImages(path, images, len(names)), path.name, names)
    parts = (
        {"train": whole} if splits is None else by_split_column(whole, splits.fill_null("").to_list(), path)
    )
    return Listing("parquet", parts, classes if labels.dtype.is_integer() else None)


def _class_names(metadata: str | None, column: str) -> list[str] | None:
    try:
        names: list[Any] = json.loads(metadata or "")["info"]["features"][column]["names"]
    except (ValueError, KeyError, TypeError):
        return None
    counts = Counter(names)  # two classes may share a name, as ImageNet's two cranes do
    return [f"{name} ({label})" if counts[name] > 1 else str(name) for label, name in enumerate(names)]

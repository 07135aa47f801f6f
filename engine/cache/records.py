"""Completion records. A shard's rows exist only once its record does, and the record is written last."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from tunnelprobe.cache.layout import METADATA, Grid, read_attributes, write_group
from tunnelprobe.cache.shards import ShardedArray
from tunnelprobe.errors import CacheError
from tunnelprobe.files import fingerprint


@dataclass(frozen=True)
class ShardRecord:
    """`arrays` maps a path such as `features/layer1` to its `dtype`, `width` and `chunks`."""

    rows: int
    settings: str  # the dataset's fingerprint when these rows were made
    arrays: dict[str, dict[str, Any]]
    source: dict[str, Any] = field(default_factory=dict)  # which images, and how they were loaded


def record_folder(split: Path, shard: int) -> Path:
    return split / "shards" / str(shard)


def write_record(split: Path, shard: int, record: ShardRecord) -> None:
    content = {"shard": shard, **vars(record)}
    write_group(record_folder(split, shard), {**content, "checksum": fingerprint(content)})


def read_record(split: Path, shard: int, settings: str) -> ShardRecord | None:
    """A shard's record, or None if it is absent, damaged or was made with other settings."""
    content = read_attributes(record_folder(split, shard)) or {}
    if content.pop("checksum", None) != fingerprint(content):
        return None
    if (content["shard"], content["settings"]) != (shard, settings):
        return None
    return ShardRecord(content["rows"], settings, content["arrays"], content["source"])


def read_records(split: Path, settings: str) -> dict[int, ShardRecord]:
    shards = sorted(int(entry.name) for entry in (split / "shards").glob("*") if entry.name.isdecimal())
    return {shard: record for shard in shards if (record := read_record(split, shard, settings))}


def drop_record(split: Path, shard: int) -> None:
    (record_folder(split, shard) / METADATA).unlink(missing_ok=True)


def array_of(split: Path, name: str, grid: Grid, entry: dict[str, Any]) -> ShardedArray:
    """The array that an entry of a record describes."""
    grid = grid.per_chunk() if name.startswith(("scale/", "offset/")) else grid
    return ShardedArray(split / name, entry["dtype"], entry["width"], grid)


def read_shard(split: Path, shard: int, grid: Grid, record: ShardRecord, name: str) -> NDArray[Any]:
    """One shard's rows of an array, whether or not the split is finished."""
    array, chunks = array_of(split, name, grid, record.arrays[name]), record.arrays[name]["chunks"]
    out = array.empty(record.rows)
    for chunk, part in enumerate(array.fetch(shard, chunks, range(len(chunks)))):
        array.decode(part, 0, out[chunk * grid.chunk_rows : (chunk + 1) * grid.chunk_rows])
    return out


def find_damage(split: Path, shard: int, grid: Grid, record: ShardRecord) -> list[str]:
    """Read every file of a shard, and describe each one that differs from the record."""
    problems = []
    for name, entry in record.arrays.items():
        chunks = entry["chunks"]
        try:
            for _ in array_of(split, name, grid, entry).fetch(shard, chunks, range(len(chunks))):
                pass
        except CacheError as error:
            problems.append(str(error))
    return problems


def count_cut(records: Iterable[ShardRecord]) -> int:
    """The rows that were too long for the model, and were read in part."""
    return sum(record.source.get("cut", 0) for record in records)

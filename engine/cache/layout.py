"""The cache's folders and attributes, as docs/cache-format.md describes them."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunnelprobe.errors import CacheError, InputError
from tunnelprobe.files import write_file

FORMAT = "tunnelprobe-cache"
FORMAT_VERSION = 1
# Of the way in which inputs are read and run. A cache keeps the one that it was begun with.
REVISION = 1
SPLITS = ("train", "val", "test")
METADATA = "zarr.json"
REPAIR = "Run the same extract or import command again; it redoes only that part."

Attributes = dict[str, Any]


@dataclass(frozen=True)
class Grid:
    """How a split's rows are cut: a chunk is compressed alone, and a shard is one file of whole chunks."""

    n_rows: int
    chunk_rows: int
    shard_rows: int

    @property
    def n_shards(self) -> int:
        return -(-self.n_rows // self.shard_rows)

    def rows_of(self, shard: int) -> range:
        return range(shard * self.shard_rows, min(self.n_rows, (shard + 1) * self.shard_rows))

    def per_chunk(self) -> "Grid":
        """The grid of an array that has one row for each chunk of this one."""
        return Grid(-(-self.n_rows // self.chunk_rows), 1, self.shard_rows // self.chunk_rows)


def check_name(name: str, kind: str) -> None:
    """Refuse a dataset or layer name that is not one plain folder name and one Zarr node name."""
    if (
        not name
        or name != name.strip()
        or not name.isprintable()
        or name.startswith((".", "__"))
        or "/" in name
        or "\\" in name
        or name == METADATA
        or len(name.encode()) > 200
    ):
        raise InputError(
            f'"{name}" cannot name a {kind}, since it becomes a folder in the cache. Choose a name of up to '
            '200 bytes with no slash and no outer spaces, which does not start with "." or "__".'
        )


def read_attributes(group: Path) -> Attributes | None:
    """A Zarr group's attributes, or None if they are absent or cannot be parsed."""
    with suppress(FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return dict(json.loads((group / METADATA).read_bytes())["attributes"])
    return None


def write_node(node: Path, metadata: Mapping[str, Any]) -> None:
    """Write a `zarr.json` atomically. One that is already right is left untouched."""
    content = json.dumps(metadata, sort_keys=True).encode()
    with suppress(FileNotFoundError):
        if (node / METADATA).read_bytes() == content:
            return
    write_file(node / METADATA, content)


def write_group(group: Path, attributes: Mapping[str, Any] | None = None) -> None:
    write_node(group, {"zarr_format": 3, "node_type": "group", "attributes": attributes or {}})


def read_root(cache: Path) -> Attributes:
    """The attributes of a cache that this release can read."""
    if not cache.exists():
        raise CacheError(f"{cache}: no such cache. Check the path, or make one with extract or import.")
    attributes = read_attributes(cache) or {}
    version = attributes.get("format_version")
    if attributes.get("format") != FORMAT or not isinstance(version, int):
        raise CacheError(
            f"{cache} is not a tunnelprobe cache, or its {METADATA} is damaged. "
            "Name a cache that extract or import made or, to make one, a new path."
        )
    if version > FORMAT_VERSION:
        raise CacheError(
            f"{cache} has format version {version}, and this release reads up to version {FORMAT_VERSION}. "
            "Upgrade tunnelprobe to use it."
        )
    return attributes


def is_dataset(folder: Path) -> bool:
    """Whether we wrote this folder, even if its attributes have since been lost."""
    return "backbone_id" in (read_attributes(folder) or {}) or (folder / "train" / "shards").is_dir()


def list_datasets(cache: Path) -> tuple[str, ...]:
    return tuple(sorted(entry.name for entry in cache.iterdir() if is_dataset(entry)))

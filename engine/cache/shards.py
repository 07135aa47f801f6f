"""Zarr v3 shard files: Blosc chunks that each end in a CRC-32C, then an index with its own.

They are read and written with Zarr's codecs directly. zarr-python takes milliseconds to open an array, and
reads a missing shard or chunk as the fill value, with no error.
"""

import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from numcodecs import VLenUTF8, blosc
from numpy.typing import NDArray

from tunnelprobe.cache.layout import REPAIR, Grid
from tunnelprobe.errors import CacheError
from tunnelprobe.files import write_file

blosc.use_threads = False  # as zarr-python sets it: Blosc's own threads make the bytes vary between runs

_LEVEL = 1
_BLOCK_BYTES = 1 << 18
_ABSENT = 2**64 - 1
_CRC_RESIDUE = 0x48674BC7  # the CRC-32C of any bytes that end in their own CRC-32C

Chunks = list[list[int]]  # the length and CRC-32C of each chunk in a shard


@dataclass(frozen=True)
class ShardedArray:
    """One array of a split. `width` is None for an array of one dimension."""

    folder: Path
    dtype: str
    width: int | None
    grid: Grid

    def shape(self, rows: int) -> tuple[int, ...]:
        return (rows,) if self.width is None else (rows, self.width)

    def empty(self, rows: int, dtype: Any = None) -> NDArray[Any]:
        return np.empty(self.shape(rows), dtype or (object if self.dtype == "string" else self.dtype))

    def file(self, shard: int) -> str:
        return f"{self.folder}/c/{shard}" + ("" if self.width is None else "/0")

    def metadata(self) -> dict[str, Any]:
        """The content of the array's `zarr.json`."""
        little_endian = {"name": "bytes", "configuration": {"endian": "little"}}
        text, size = self.dtype == "string", self._item_size
        compression = {"cname": "zstd", "clevel": _LEVEL, "typesize": size, "blocksize": _BLOCK_BYTES}
        sharding = {
            "chunk_shape": self.shape(self.grid.chunk_rows),
            "codecs": [
                {"name": "vlen-utf8", "configuration": {}} if text else little_endian,
                {"name": "blosc", "configuration": {**compression, "shuffle": "shuffle"}},
                {"name": "crc32c"},
            ],
            "index_codecs": [little_endian, {"name": "crc32c"}],
            "index_location": "end",
        }
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.shape(self.grid.n_rows),
            "data_type": self.dtype,
            "chunk_grid": {
                "name": "regular",
                "configuration": {"chunk_shape": self.shape(self.grid.shard_rows)},
            },
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
            # Other readers give the fill value for a lost file, so it should not pass for data.
            "fill_value": {"string": "", "uint8": 0, "int64": -1}.get(self.dtype, "NaN"),
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            "attributes": {},
        }

    def write(self, shard: int, values: NDArray[Any]) -> Chunks:
        step = self.grid.chunk_rows
        parts = [self._encode(values[start : start + step]) for start in range(0, len(values), step)]
        chunks = [[len(part), int.from_bytes(part[-4:], "little")] for part in parts]
        write_file(self.file(shard), b"".join([*parts, self._index(chunks)]))
        return chunks

    def fetch(self, shard: int, chunks: Chunks, wanted: Iterable[int]) -> Iterator[bytes]:
        """The wanted chunks of a shard, still compressed, and checked against the completion record."""
        path, index = self.file(shard), self._index(chunks)
        offsets = [0]
        for length, _ in chunks:
            offsets.append(offsets[-1] + length)
        try:
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123  (a Path costs as much as the read)
                file.seek(offsets[-1])
                if file.read(len(index) + 1) != index:
                    raise CacheError(f"{path} is damaged: its length or index is wrong. {REPAIR}")
                for chunk in wanted:
                    length, crc = chunks[chunk]
                    file.seek(offsets[chunk])
                    part = file.read(length)
                    if part[-4:] != struct.pack("<I", crc) or google_crc32c.value(part) != _CRC_RESIDUE:
                        raise CacheError(f"{path} is damaged: chunk {chunk} fails its checksum. {REPAIR}")
                    yield part
        except (FileNotFoundError, NotADirectoryError):
            raise CacheError(f"{path} is missing. {REPAIR}") from None

    def decode(self, part: bytes, skip: int, out: NDArray[Any]) -> None:
        """Fill `out` with a chunk's rows from `skip` on."""
        compressed = memoryview(part)[:-4]
        if self.dtype == "string":
            out[:] = VLenUTF8().decode(blosc.decompress(compressed))[skip : skip + len(out)]
        elif len(out) == self.grid.chunk_rows and out.dtype == self.dtype:
            blosc.decompress(compressed, out)
        else:
            whole = self.empty(self.grid.chunk_rows)
            blosc.decompress(compressed, whole)
            out[:] = whole[skip : skip + len(out)]

    @property
    def _item_size(self) -> int:
        return 1 if self.dtype == "string" else np.dtype(self.dtype).itemsize

    def _encode(self, values: NDArray[Any]) -> bytes:
        padding = self.shape(self.grid.chunk_rows - len(values))  # Zarr stores whole chunks
        if self.dtype == "string":
            raw = VLenUTF8().encode(np.array([*values, *[""] * padding[0]], object))
        else:
            raw = np.concatenate([values, np.zeros(padding, self.dtype)]) if padding[0] else values
            raw = np.ascontiguousarray(raw, self.dtype)
        return _with_crc(blosc.compress(raw, b"zstd", _LEVEL, blosc.SHUFFLE, _BLOCK_BYTES))

    def _index(self, chunks: Chunks) -> bytes:
        entries, offset = [], 0
        for length, _ in chunks:
            entries += [offset, length]
            offset += length
        entries += [_ABSENT] * (2 * (self.grid.shard_rows // self.grid.chunk_rows) - len(entries))
        return _with_crc(struct.pack(f"<{len(entries)}Q", *entries))


def _with_crc(content: bytes) -> bytes:
    return content + struct.pack("<I", google_crc32c.value(content))

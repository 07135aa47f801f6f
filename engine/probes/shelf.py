"""Blocks that a solver needs again in every pass: in memory while its budget lasts, and then on disk.

Decompressing a block from the cache takes several times longer than solving with it. One on disk is mapped
only while in use, so the system's page cache may hold it, but this process does not.
"""

import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Hashable
from pathlib import Path

import psutil
import torch
from torch import Tensor

from tunnelprobe.allocator import release_memory

_SHARE_OF_FREE_DISK = 0.5


def disk_room() -> int:
    """Bytes that may be used in the temporary folder: none if that is itself in memory."""
    folder = Path(tempfile.gettempdir()).resolve()
    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.is_relative_to(mount.mountpoint)]
    if mounts and max(mounts[::-1], key=lambda mount: len(mount.mountpoint)).fstype in ("tmpfs", "ramfs"):
        return 0
    return int(_SHARE_OF_FREE_DISK * shutil.disk_usage(folder).free)


class Shelf:
    """A block that finds no room is not kept. Changes to a block from `get` stay."""

    def __init__(self, memory_bytes: int, disk_bytes: int = 0) -> None:
        self._memory_bytes, self._disk_bytes = memory_bytes, disk_bytes
        self._in_memory: dict[Hashable, Tensor] = {}
        self._on_disk: dict[Hashable, tuple[int, Tensor]] = {}  # an offset, and a tensor with no data
        self._descriptor: int | None = None
        self._end = 0

    def holds(self, key: Hashable) -> bool:
        """Whether the block is in memory."""
        return key in self._in_memory

    def has_memory_for(self, n_bytes: int) -> bool:
        return n_bytes <= self._memory_bytes

    def get(self, key: Hashable) -> Tensor | None:
        if key not in self._on_disk:
            return self._in_memory.get(key)
        offset, like = self._on_disk[key]
        assert self._descriptor is not None
        flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
        mapped = mmap.mmap(self._descriptor, like.nbytes, flags, offset=offset)
        return torch.frombuffer(mapped, dtype=like.dtype).view(like.shape)

    def put(self, key: Hashable, block: Tensor) -> bool:
        """Whether the block is kept."""
        if self.has_memory_for(block.nbytes):
            self._memory_bytes -= block.nbytes
            self._in_memory[key] = block
            return True
        if block.nbytes > self._disk_bytes - self._end:
            return False
        try:
            self._append(block)
        except OSError:  # the disk has filled; the cache still has the rows
            self._disk_bytes = 0
            return False
        self._on_disk[key] = self._end, torch.empty_like(block, device="meta")
        self._end += -(-block.nbytes // mmap.ALLOCATIONGRANULARITY) * mmap.ALLOCATIONGRANULARITY
        release_memory()  # small records like this one split the holes of freed blocks, so the heap grows
        return True

    def _append(self, block: Tensor) -> None:
        if self._descriptor is None:
            file = tempfile.TemporaryFile()  # noqa: SIM115 (it has no name, and is closed with the shelf)
            weakref.finalize(self, file.close)
            self._descriptor = file.fileno()
        content = memoryview(block.contiguous().view(torch.uint8).numpy().data).cast("B")
        written = 0
        while written < len(content):
            written += os.pwrite(self._descriptor, content[written:], self._end + written)

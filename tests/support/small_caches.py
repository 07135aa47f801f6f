"""Small features and caches, and ways to compare and damage them. Nothing here imports torch."""

from pathlib import Path

import numpy as np
import zarr


def random_split(n_rows, seed=0, widths=(6, 3)):
    generator = np.random.default_rng(seed)
    layers = {
        f"layer{index}": generator.normal(size=(n_rows, width)).astype(np.float32)
        for index, width in enumerate(widths)
    }
    return {"labels": np.arange(n_rows) % 3, **layers}


def plain_arrays(cache):
    """Every array of a cache by its path, as plain zarr reads it."""
    members = zarr.open_group(cache, mode="r").members(max_depth=None)
    return {path: node[:] for path, node in members if isinstance(node, zarr.Array)}


def files_of(cache):
    """Each file's content. Records and split attributes are compared by name only: they hold file times."""
    files = {path.relative_to(cache).as_posix(): path for path in Path(cache).rglob("*") if path.is_file()}
    return {
        name: None if "/shards/" in name or name.endswith(SPLIT_FILES) else path.read_bytes()
        for name, path in files.items()
    }


SPLIT_FILES = ("/train/zarr.json", "/test/zarr.json")


def write_times(cache):
    return {path: path.stat().st_mtime_ns for path in Path(cache).rglob("*") if path.is_file()}


def flip_bit(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "deleted": Path.unlink,
    "emptied": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-7]),
    "lengthened": lambda path: path.write_bytes(path.read_bytes() + b"x"),
    "bit flipped in a chunk": lambda path: flip_bit(path, 20),
    "bit flipped in the index": lambda path: flip_bit(path, -6),
}

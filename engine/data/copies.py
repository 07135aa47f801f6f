"""Finding the inputs of a source that are exact copies of one another, before any is decoded.

A drawn split keeps copies on one side, or a probe would be tested on what it was trained on. Reading every
input would be slow, so cheaper signs come first: only files of equal size are compared, and only those that
also agree in a small piece are read whole. Inputs of unknown size are each read once.
"""

import os
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from tunnelprobe.data.containers import FileInputs
from tunnelprobe.data.dataset import ListedRows, RawInputs, digest
from tunnelprobe.data.text_inputs import TextInput, text_content

_PIECE_BYTES = 1024
_N_THREADS = 8  # which mostly wait for the disk
_ROWS_PER_TASK = 512


def first_copies(part: ListedRows, *, has_sizes: bool) -> NDArray[np.int64]:
    """Return, for each row, the first row with the same content. An unreadable or empty input has no copy.

    `has_sizes` says that the source knows the size of each input.
    """
    inputs = part.inputs
    suspects = list(range(len(part.indices)))
    if has_sizes:
        suspects = list(_with_repeated_key(suspects, inputs.sizes(part.indices)))
    if isinstance(inputs, FileInputs):
        piece_digests = _read_rows(partial(_piece_digest, inputs), part, suspects)
        suspects = list(_with_repeated_key(suspects, piece_digests))
    content_digests = _read_rows(partial(_content_digest, inputs), part, suspects)

    first_copy = np.arange(len(part.indices))
    first_row_with: dict[Hashable, int] = {}
    for row, content_digest in _with_repeated_key(suspects, content_digests).items():
        first_copy[row] = first_row_with.setdefault(content_digest, row)
    return first_copy


def _with_repeated_key(rows: Sequence[int], keys: Sequence[Hashable]) -> dict[int, Hashable]:
    """Return the rows whose key another row has too, each with that key. None matches nothing."""
    counts = Counter(keys)
    return {row: key for row, key in zip(rows, keys, strict=True) if key is not None and counts[key] > 1}


def _read_rows(read: Callable[[int], bytes | None], part: ListedRows, rows: list[int]) -> list[bytes | None]:
    """Return what `read` gives for the index of each of these rows. Separate files are read in threads."""

    def read_block(start: int) -> list[bytes | None]:
        return [read(part.indices[row]) for row in rows[start : start + _ROWS_PER_TASK]]

    # Inputs that share a container are read in order, which is how it is fastest.
    n_threads = _N_THREADS if isinstance(part.inputs, FileInputs) else 1
    results = []
    with ThreadPoolExecutor(n_threads) as pool:
        for block in pool.map(read_block, range(0, len(rows), _ROWS_PER_TASK)):
            results += block
    return results


def _piece_digest(files: FileInputs, index: int) -> bytes | None:
    """Return a hash of a file's size and of a piece from its middle, since many files begin and end alike."""
    try:
        with open(files.locate(index), "rb", buffering=0) as file:  # noqa: PTH123 (a Path for each is slow)
            size = file.seek(0, os.SEEK_END)
            file.seek(size // 2)
            return digest(b"%d " % size + file.read(_PIECE_BYTES))
    except (OSError, ValueError):
        return None


def _content_digest(inputs: RawInputs, index: int) -> bytes | None:
    """Return a hash of an input's whole content, or None if it is unreadable or empty."""
    try:
        raw = inputs.read(index)
    except OSError:
        return None
    if isinstance(raw, TextInput):
        raw = text_content(raw)
    if isinstance(raw, bytes):
        return digest(raw) if raw else None
    if isinstance(raw, Mapping):  # a clip's samples and their rate
        return digest(np.asarray(raw.get("array"))) + repr(raw.get("sampling_rate")).encode()
    if isinstance(raw, Image):
        try:
            return digest(repr((raw.mode, raw.size, raw.getpalette())).encode() + raw.tobytes())
        except OSError:
            return None
    return digest(raw)

"""Finding the inputs of a source that are exact copies of one another, before any is decoded."""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from PIL.Image import Image

from tunnelprobe.data.dataset import Images, ListedRows, digest
from tunnelprobe.data.groups import Indices
from tunnelprobe.data.images import FileImages

_PEEK_BYTES = 1024
_READERS = 8  # threads, which mostly wait for the disk
_ROWS_A_TASK = 512


def first_copies(part: ListedRows, *, has_sizes: bool) -> Indices:
    """Return, for each row, the first row with the same content. An unreadable or empty input has no copy.

    Only inputs that cheaper signs cannot tell apart are read whole. `has_sizes` says that the source knows
    each input's own size.
    """
    images = part.images
    suspects = list(range(len(part.indices)))
    if has_sizes:
        suspects = list(_repeated(suspects, images.sizes(part.indices)))
    if isinstance(images, FileImages):
        suspects = list(_repeated(suspects, _read_each(partial(_peek, images), part, suspects)))
    copies = _repeated(suspects, _read_each(partial(_content_digest, images), part, suspects))

    first_copy = np.arange(len(part.indices))
    first_with: dict[Hashable, int] = {}
    for row, content in copies.items():
        first_copy[row] = first_with.setdefault(content, row)
    return first_copy


def _repeated(rows: Sequence[int], keys: Sequence[Hashable]) -> dict[int, Hashable]:
    """Return the rows whose key another row has too, with that key. None matches nothing."""
    counts = Counter(keys)
    return {row: key for row, key in zip(rows, keys, strict=True) if key is not None and counts[key] > 1}


def _read_each(read: Callable[[int], bytes | None], part: ListedRows, rows: list[int]) -> list[bytes | None]:
    def read_block(start: int) -> list[bytes | None]:
        return [read(part.indices[row]) for row in rows[start : start + _ROWS_A_TASK]]

    # Inputs that share a container are read in order, which is how it is fastest.
    with ThreadPoolExecutor(_READERS if isinstance(part.images, FileImages) else 1) as pool:
        blocks = pool.map(read_block, range(0, len(rows), _ROWS_A_TASK))
        return [key for block in blocks for key in block]


def _peek(images: FileImages, index: int) -> bytes | None:
    """Return a hash of a piece from the middle of a file, since many files begin and end alike."""
    try:
        with open(images.locate(index), "rb", buffering=0) as file:  # noqa: PTH123 (a Path for each is slow)
            size = file.seek(0, 2)
            file.seek(size // 2)
            return digest(b"%d " % size + file.read(_PEEK_BYTES))
    except (OSError, ValueError):
        return None


def _content_digest(images: Images, index: int) -> bytes | None:
    try:
        raw = images.read(index)
    except OSError:
        return None
    if isinstance(raw, str):
        raw = raw.encode(errors="backslashreplace")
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

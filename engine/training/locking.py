"""One writer at a time for the folder of a training or a study."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from tunnelprobe.errors import InputError

_LOCK_SECONDS = 3


@contextmanager
def locked(folder: Path, command: str) -> Iterator[None]:
    """Be the folder's only writer. The lock goes with the process, so a killed run leaves none."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"--out {folder} is a file. Name a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / f".{command}.lock")
    try:
        lock.acquire(timeout=_LOCK_SECONDS)
    except filelock.Timeout:
        raise InputError(f"Another `{command}` is writing {folder}. Wait, or choose another --out.") from None
    try:
        yield
    finally:
        lock.release()

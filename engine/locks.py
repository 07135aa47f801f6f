"""One writer at a time. The system drops a lock when its process dies, so none goes stale."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import filelock

from tunnelprobe.errors import Flag, InputError, TunnelprobeError

_GRACE_SECONDS = 1  # a holder that is about to end is worth neither a note nor a refusal


@contextmanager
def locked(lock: Path, subject: Path, refusal: TunnelprobeError | None = None) -> Iterator[None]:
    """Hold the file `lock` while writing `subject`. If another has it, raise `refusal`, or else wait."""
    held = filelock.FileLock(lock)
    try:
        held.acquire(timeout=_GRACE_SECONDS)
    except filelock.Timeout:
        if refusal is not None:
            raise refusal from None
        logging.getLogger(__name__).info("Waiting for another writer of %s.", subject)
        held.acquire()
    try:
        yield
    finally:
        lock.unlink(missing_ok=True)  # Zarr warns about strays; filelock voids a lock on a removed file
        held.release()


def only_writer(folder: Path, command: str) -> AbstractContextManager[None]:
    """Make the folder of a training or a study, and refuse to be its second writer."""
    if folder.exists() and not folder.is_dir():
        raise InputError(Flag("out"), f" {folder} is a file. Name a folder.")
    folder.mkdir(parents=True, exist_ok=True)
    busy = InputError(f"Another `{command}` is writing {folder}. Wait, or choose another ", Flag("out"), ".")
    return locked(folder / f".{command}.lock", folder, busy)

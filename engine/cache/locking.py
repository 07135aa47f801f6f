"""Locks between writers. The system drops a lock when its process dies, so none goes stale."""

import fcntl
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tunnelprobe.errors import CacheError

LOCK_PREFIX = ".lock"


@contextmanager
def locked(cache: Path, dataset: str | None = None, *, wait: bool = True) -> Iterator[None]:
    """Be the only writer of one dataset or, with none named, of the cache's own attributes."""
    path = cache / (LOCK_PREFIX if dataset is None else f"{LOCK_PREFIX}-{dataset}")
    announced = False
    while True:
        with path.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if not wait:
                    raise CacheError(
                        f"Another process is writing {cache / (dataset or '')}. Try again when it is done."
                    ) from None
                if dataset is not None and not announced:
                    logging.getLogger(__name__).info("Waiting for another writer of %s.", cache / dataset)
                announced = True
                time.sleep(0.05)  # once Polars is imported, Ctrl-C does not end a blocking flock
                continue
            except OSError as error:
                raise CacheError(
                    f"{cache} is on a file system without locks ({error.strerror}). Mount it with the flock "
                    "option, or write the cache elsewhere and move it there."
                ) from None
            # A holder removes the file, since Zarr warns about strays; a lock on a removed file is void.
            if not _is_at(file.fileno(), path):
                continue
            try:
                yield
            finally:
                path.unlink(missing_ok=True)
            return


def _is_at(descriptor: int, path: Path) -> bool:
    with suppress(FileNotFoundError):
        return os.path.samestat(os.fstat(descriptor), path.stat())
    return False

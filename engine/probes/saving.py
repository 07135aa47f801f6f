"""Writing finished probes to their store in the background, so that no solver waits for a disk."""

import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from tunnelprobe.probes.kept import to_arrays
from tunnelprobe.probes.results import Finished
from tunnelprobe.probes.store import Store

_MOST_WAITING = 2  # batches, beyond which a solver does wait, since each holds its predictions in memory


class Saver:
    """Writes batches in one thread. A failure is raised by `add`, `check` or, at the latest, `close`."""

    def __init__(self, store: Store | None) -> None:
        self._store = store
        self._thread = ThreadPoolExecutor(1, "tunnelprobe-store")
        self._room = threading.Semaphore(_MOST_WAITING)
        self._failure: BaseException | None = None

    def add(self, batch: Sequence[Finished]) -> None:
        if self._store is not None and batch:
            self._room.acquire()
            self._thread.submit(self._write, self._store, batch)
        self.check()

    def _write(self, store: Store, batch: Sequence[Finished]) -> None:
        try:
            write_batch(store, batch)
        except BaseException as error:
            self._failure = self._failure or error
        finally:
            self._room.release()

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure

    def close(self) -> None:
        """Write all that was added, whatever has gone wrong since."""
        self._thread.shutdown()
        self.check()


def write_batch(store: Store, batch: Sequence[Finished]) -> None:
    """A probe's weights go first, since its results are what marks it as finished."""
    for finished in batch:
        task = finished.task
        kind = finished.record["task"]
        if finished.exported is not None:
            store.write("probes", task.key, finished.exported, {"classes": task.names, "task": kind})
        trial = task.trial
        predictions = finished.predictions | {"labels": trial.tested.labels}
        folds = trial.fold if task.fits[1:] else None
        arrays = to_arrays(kind, predictions, trial.groups, folds, task.numbering)
        store.write("results", task.key, arrays, finished.record)

"""The device's books: which memory is on it or pinned, what was launched, and where the host waited."""

import sys
import threading
import weakref
from collections import Counter
from pathlib import Path

import torch
from torch import Tensor

SEQUENCES = (list, tuple)
_BLOCK_BYTES = 512  # torch's allocator rounds every request up to these
_CAPACITY = 80 * 10**9
_NOT_THE_CALLER = ("torch", "simulated_cuda", "contextlib")


class SimulatedGpu:
    """What the fixture `simulated_gpu` gives a test.

    `launches` counts by operator or kernel name; a copy from or to the host is an "upload" or a "download".
    `downloaded` is the bytes copied to the host.
    `synchronisations` counts by (kind, "file.py:line"). Allocating beyond `capacity` bytes fails, whatever
    `mem_get_info` says is free: `claimed_free`, or the truth if that is None.
    """

    def __init__(self):
        self.launches, self.synchronisations = Counter(), Counter()
        self.allocated = 0
        self.captures = []  # the graphs being captured, in any thread
        self._lock = threading.RLock()  # the garbage collector may free a tensor while it is held
        self.restore()

    def reset(self):
        """Count from zero, and forget the peak of memory."""
        with self._lock:
            self.launches.clear()
            self.synchronisations.clear()
            self.downloaded = 0
            self.replays, self.peak = 0, self.allocated

    def restore(self):
        self.capacity, self.claimed_free = _CAPACITY, None
        self.reset()

    def free(self):
        return max(0, self.capacity - self.allocated) if self.claimed_free is None else self.claimed_free

    def launch(self, *names, replay=False):
        with self._lock:
            for name in names:
                self.launches[name] += 1
            self.replays += replay

    def download(self, n_bytes):
        with self._lock:
            self.downloaded += n_bytes

    def synchronise(self, kind):
        where = _caller()
        for graph in list(self.captures):
            graph.refuse(kind, where)
        with self._lock:
            self.synchronisations[kind, where] += 1

    def allocate(self, n_bytes):
        with self._lock:
            if n_bytes > 0 and self.allocated + n_bytes > self.capacity:
                raise torch.OutOfMemoryError(
                    f"CUDA out of memory. Tried to allocate {n_bytes} bytes. "
                    f"GPU 0 has a total capacity of {self.capacity}, of which {self.allocated} are in use."
                )
            self.allocated += n_bytes
            self.peak = max(self.peak, self.allocated)


gpu = SimulatedGpu()
_pinned = weakref.WeakValueDictionary()  # storages, by address


def _caller():
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_CALLER:
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


class _Allocation:
    """An attribute of a storage, which torch keeps for as long as any tensor uses that memory."""

    n_bytes = 0

    def __del__(self, allocate=gpu.allocate):  # bound early, since globals may be gone at exit
        allocate(-self.n_bytes)


def on_device(tensor):
    try:
        return hasattr(tensor.untyped_storage(), "allocation")
    except (NotImplementedError, RuntimeError):  # sparse and oneDNN tensors have no storage
        return False


def claim(tensor):
    """Make a tensor's memory the device's, or note that it has grown."""
    storage = tensor.untyped_storage()
    allocation = getattr(storage, "allocation", None) or _Allocation()
    n_bytes = -(-storage.nbytes() // _BLOCK_BYTES) * _BLOCK_BYTES
    if n_bytes != allocation.n_bytes:
        gpu.allocate(n_bytes - allocation.n_bytes)
    allocation.n_bytes, storage.allocation = n_bytes, allocation
    return tensor


def pin(tensor):
    storage = tensor.untyped_storage()
    _pinned[storage.data_ptr()] = storage
    return tensor


def is_pinned(tensor):
    """By address, as in CUDA, so that a round trip through NumPy keeps it."""
    address = tensor.untyped_storage().data_ptr()
    storages = [one for reference in _pinned.valuerefs() if (one := reference()) is not None]
    return any(0 <= address - one.data_ptr() < one.nbytes() for one in storages)


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, SEQUENCES):
            found += tensors_in(value)
    return found

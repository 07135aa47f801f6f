"""CUDA graphs: launches recorded with their values and addresses, to be run again.

Captured work does run, since only that gives its results' shapes. It is undone when the capture ends.
"""

import threading
import weakref
from contextlib import contextmanager

import torch
from torch import Tensor

from simulated_cuda.device import SEQUENCES, gpu, is_pinned, on_device
from simulated_cuda.streams import DEFAULT_STREAM, Stream, current_stream


class _Memory:
    """A graph does not keep its operands alive. It owns only what was allocated during its capture."""

    def __init__(self, storage, *, owned):
        self.reference, self.owned, self._n_bytes = weakref.ref(storage), owned, storage.nbytes()
        self._scratch = None

    def storage(self):
        if (storage := self.reference()) is not None:
            return storage
        if not self.owned:
            raise RuntimeError("A CUDA graph was replayed after a tensor that it uses had been freed.")
        if self._scratch is None:
            self._scratch = torch.UntypedStorage(self._n_bytes)
        return self._scratch


class _Address:
    def __init__(self, memory, tensor):
        self.memory, self._dtype = memory, tensor.dtype
        self._layout = tensor.storage_offset(), tensor.shape, tensor.stride()

    def tensor(self):
        return torch.empty(0, dtype=self._dtype).set_(self.memory.storage(), *self._layout)


def _mapped(value, kind, function):
    if isinstance(value, kind):
        return function(value)
    if isinstance(value, SEQUENCES):
        return [_mapped(item, kind, function) for item in value]
    if isinstance(value, dict):
        return {key: _mapped(item, kind, function) for key, item in value.items()}
    return value


@contextmanager
def _on_the_host():
    with torch._C.DisableTorchFunction(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        yield


class CUDAGraph:
    def __init__(self, keep_graph=False):
        self.reset()

    def reset(self):
        self._launches, self._memories, self._undo, self._streams = [], {}, [], []
        self._made, self._failure, self._ready = [], None, False

    def pool(self):
        return 0, id(self)

    def capture_begin(self, pool=None, capture_error_mode="global"):
        if capture_error_mode not in ("global", "thread_local", "relaxed"):
            raise RuntimeError(f"Unknown capture error mode {capture_error_mode}")
        if current_stream() is DEFAULT_STREAM:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if self._ready or current_stream().graph is not None:
            raise RuntimeError("This CUDAGraph or this stream already owns a captured graph.")
        self._mode, self._thread = capture_error_mode, threading.current_thread()
        self.take(current_stream())
        gpu.captures.append(self)

    def capture_end(self):
        if self not in gpu.captures or current_stream() is not self._streams[0]:
            raise RuntimeError("Capture must end on the same stream it began on.")
        gpu.captures.remove(self)
        for stream in self._streams:
            stream.graph = None
        with _on_the_host():
            while self._undo:
                address, before = self._undo.pop()
                if address.memory.reference() is not None:
                    address.tensor().copy_(before)
            for memory in self._made:  # NaN or −1, where a real one would hold leftovers
                if (storage := memory.reference()) is not None:
                    storage.fill_(255)
        if self._failure is not None:
            raise RuntimeError(f"CUDA error: the capture failed due to a previous error: {self._failure}")
        self._ready = True

    def replay(self):
        if not self._ready:
            raise RuntimeError("Called CUDAGraph::replay without a preceding successful capture.")
        with _on_the_host():
            for _, run, operands in self._launches:
                run(*_mapped(operands, _Address, _Address.tensor))
        gpu.launch(*(name for name, _, _ in self._launches), replay=True)

    def take(self, stream):
        stream.graph = self
        self._streams.append(stream)

    def refuse(self, kind, where):
        """Waiting for the whole device waits for the capturing stream, from whichever thread."""
        if threading.current_thread() is self._thread or self._mode == "global" or kind == "device":
            self._failure = f"{kind} at {where}"
            raise RuntimeError(
                f"CUDA error: operation not permitted when stream is capturing ({self._failure})"
            )

    def own(self, tensor):
        self._made.append(self._memory(tensor, owned=True))

    def save(self, tensors):
        """Keep the values of tensors that are about to be written."""
        for tensor in tensors:
            if tensor.numel() and not (memory := self._memory(tensor)).owned:
                self._undo.append((_Address(memory, tensor), tensor.clone()))

    @contextmanager
    def saving_changes(self, tensors):
        """The same for a kernel, which does not say what it writes. Other threads may share the rest."""
        first = len(self._undo)
        self.save(tensors)
        yield
        self._undo[first:] = [one for one in self._undo[first:] if not torch.equal(one[0].tensor(), one[1])]

    def record(self, name, run, *operands):
        """A replay calls `run` with the operands as they are now, and whatever their memory then holds."""
        self._launches.append((name, run, _mapped(operands, Tensor, self._frozen)))

    def _frozen(self, tensor):
        if on_device(tensor) or is_pinned(tensor):
            return _Address(self._memory(tensor), tensor)
        return tensor.clone()  # a scalar on the host is passed by value

    def _memory(self, tensor, *, owned=False):
        storage = tensor.untyped_storage()
        known = self._memories.get(id(storage))
        if known is None or known.reference() is not storage:
            known = self._memories[id(storage)] = _Memory(storage, owned=owned)
        return known


@contextmanager
def graph(cuda_graph, pool=None, stream=None, capture_error_mode="global"):
    gpu.synchronise("device")
    with stream or Stream():
        cuda_graph.capture_begin(pool, capture_error_mode)
        try:
            yield
        finally:
            cuda_graph.capture_end()

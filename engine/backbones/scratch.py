"""Memory outside the heap, for copies of large weights on the host.

Such copies come and go between a pass's activations. In the heap they would leave gaps that are never filled,
and the process would grow by several times their size. Fresh pages for each are no better, since faulting
them in takes twice as long as widening a weight. So short-lived copies take turns in a few blocks.
"""

import math
import mmap
import threading
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

_idle_blocks: list[mmap.mmap] = []
_lock = threading.Lock()  # for taking a block; one that is given back is only appended


def lasting_tensor(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return an empty tensor with pages of its own, which go back to the system when it is freed."""
    return torch.frombuffer(_new_block(math.prod(shape) * dtype.itemsize), dtype=dtype).view(*shape)


def scratch_copy(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a contiguous copy on the host. Its block is used again once it and all its views are freed."""
    block = _take_block(values.numel() * dtype.itemsize)
    buffer = memoryview(block)  # the tensor's storage holds the only reference to this
    weakref.finalize(buffer, _idle_blocks.append, block)
    return torch.frombuffer(buffer, dtype=dtype, count=values.numel()).view(values.shape).copy_(values)


def free_scratch() -> None:
    """Give the idle blocks back to the system."""
    with _lock:
        _idle_blocks.clear()


def _take_block(n_bytes: int) -> mmap.mmap:
    """Return the smallest idle block that is large enough. Failing that, replace them all with a new one."""
    with _lock:
        large_enough = [block for block in _idle_blocks if len(block) >= n_bytes]
        if large_enough:
            block = min(large_enough, key=len)
            _idle_blocks.remove(block)
            return block
        _idle_blocks.clear()
    return _new_block(n_bytes)


def _new_block(n_bytes: int) -> mmap.mmap:
    return mmap.mmap(-1, n_bytes, access=mmap.ACCESS_COPY)

"""A step that is repeated on the same tensors. On CUDA it becomes a graph, and so one launch for the host."""

import warnings
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

Step = Callable[[], None]

_EAGER_STEPS = 2  # which size the scratch space and cuBLAS's own
_trusted: dict[Hashable, bool] = {}


def _capture(step: Step) -> Step:
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(capture_error_mode="thread_local")  # other threads are reading ahead
    try:
        step()
    finally:
        graph.capture_end()
    return graph.replay


class Replay:
    """Give it the same step each time. That may change only `state` and scratch space, and may not wait.

    The first graph of each `kind` is used only if it does what the step itself does.
    """

    def __init__(self, state: Sequence[Tensor], kind: Hashable) -> None:
        self._state, self._kind, self._calls = state, (state[0].device, kind), 0
        self._graph: Step | None = None

    def __call__(self, step: Step) -> None:
        self._calls += 1
        if self._calls == _EAGER_STEPS + 1 and self._state[0].is_cuda:
            if self._kind not in _trusted:
                return self._try_graph(step)
            self._graph = _capture(step) if _trusted[self._kind] else None
        return (self._graph or step)()

    def _try_graph(self, step: Step) -> None:
        """One step is taken, whatever comes of the trial."""
        before = [tensor.clone() for tensor in self._state]
        step()
        after = [tensor.clone() for tensor in self._state]
        try:
            graph = _capture(step)
            self._restore(before)
            graph()
            pairs = zip(self._state, after, strict=True)
            same = torch.stack([ours.isclose(eager, equal_nan=True).all() for ours, eager in pairs])
            reason = None if same.all() else "a replayed step gave other values"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # torch's or CuPy's
            reason = f"{type(error).__name__}: {error}"
        _trusted[self._kind] = reason is None
        if reason is None:
            self._graph = graph
        else:
            self._restore(after)
            warnings.warn(f"CUDA graphs are off, and slower launches run instead ({reason}).", stacklevel=2)

    def _restore(self, values: Sequence[Tensor]) -> None:
        for tensor, value in zip(self._state, values, strict=True):
            tensor.copy_(value)

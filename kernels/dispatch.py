"""Chooses among the CUDA kernels, run through CuPy, the CPU kernels, and their torch twins."""

import warnings
from collections.abc import Sequence
from functools import cache
from importlib.util import find_spec
from typing import Protocol

import torch
from torch import Tensor

from tunnelprobe.kernels import twins
from tunnelprobe.kernels.checks import disagreements
from tunnelprobe.kernels.descent import DescentState
from tunnelprobe.kernels.fused import Argument, CpuPasses, FusedPasses, cuda_source, sized
from tunnelprobe.kernels.native import Call, best_build
from tunnelprobe.kernels.scoring import Scored


class Passes(Protocol):
    """The twins module, or the fused kernels."""

    def softmax_residual(
        self,
        product: Tensor,
        kept: Tensor | None,
        bias: Tensor,
        targets: twins.Targets,
        sums: twins.Sums,
        scratch: Tensor,
    ) -> None: ...

    def standardize(
        self,
        stored: Tensor,
        rows: Tensor,
        quantization: twins.Quantization | None,
        center: Tensor,
        factor: Tensor,
        out: Tensor,
    ) -> None: ...

    def adamw_update(
        self,
        weights: Tensor,
        gradient: Tensor,
        first: Tensor,
        second: Tensor,
        number: Tensor,
        rule: twins.AdamWRule,
    ) -> None: ...

    def advance_descent(self, descent: DescentState) -> None: ...

    def place_trial(self, descent: DescentState) -> None: ...

    def score_classes(self, outputs: Tensor, labels: Tensor, probabilistic: bool) -> Scored: ...


def cupy_passes(device: torch.device) -> FusedPasses:
    """The kernels on torch's memory and current stream, so they need no copy and no synchronisation."""
    import cupy

    kernel = cache(cupy.RawModule(code=cuda_source()).get_function)

    @cache
    def borrow(handle: int) -> "cupy.cuda.Stream":
        if handle == 0:
            return cupy.cuda.Stream.null
        return cupy.cuda.Stream.from_external(torch.cuda.current_stream(device))

    def launch(name: str, blocks: int, threads: int, arguments: Sequence[Argument]) -> None:
        with cupy.cuda.Device(device.index), borrow(torch.cuda.current_stream(device).cuda_stream):
            kernel(name)((blocks,), (threads,), sized(arguments))

    return FusedPasses(launch)


def cpu_passes(call: Call) -> CpuPasses:
    return CpuPasses(lambda name, _blocks, _threads, arguments: call(name, arguments))


def kernels_for(device: torch.device) -> FusedPasses | None:
    """The device's kernels, unchecked, if they are installed."""
    if device.type == "cuda":
        return cupy_passes(device) if find_spec("cupy") else None
    return None if (call := best_build()) is None else cpu_passes(call)


@cache
def passes_for(device: torch.device) -> Passes:
    """The kernels where they compile and agree with their twins on this very device; else the twins."""
    try:
        if (passes := kernels_for(device)) is None:
            return twins
        if not (wrong := disagreements(passes, device)):
            return passes
        reason = f"{', '.join(wrong)} disagreed with torch"
    except Exception as error:  # CuPy has no common base for its driver and compiler errors
        reason = f"{type(error).__name__}: {error}"
    warnings.warn(f"The kernels are off, and slower torch code runs instead ({reason}).", stacklevel=2)
    return twins

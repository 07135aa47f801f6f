"""The CPU kernels, which are compiled at installation where that is possible, and called through ctypes."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec

import torch

from tunnelprobe.kernels.fused import Argument

Call = Callable[[str, Sequence[Argument]], None]

_C_TYPES = {int: ctypes.c_int64, float: ctypes.c_float}
_BUILDS = {"AVX512": ("avx512", "avx2"), "AVX2": ("avx2",)}  # by torch's name for the processor, best first


def runnable_builds() -> list[str]:
    """The builds that are installed, and that this processor can run."""
    builds = _BUILDS.get(torch.backends.cpu.get_cpu_capability(), ())
    return [build for build in builds if find_spec(f"tunnelprobe.kernels._{build}")]


def load_build(build: str) -> Call:
    """A function that runs a kernel by name on torch's number of threads, without the GIL."""
    spec = find_spec(f"tunnelprobe.kernels._{build}")
    assert spec is not None
    library = ctypes.CDLL(spec.origin)

    def call(name: str, arguments: Sequence[Argument]) -> None:
        kernel = getattr(library, name)
        if kernel.argtypes is None:
            kernel.restype = None
            kernel.argtypes = [ctypes.c_int64, *(_C_TYPES[type(argument)] for argument in arguments)]
        kernel(torch.get_num_threads(), *arguments)

    return call


@cache
def best_build() -> Call | None:
    for build in runnable_builds():
        try:
            return load_build(build)
        except OSError:  # built against libraries that this machine lacks
            continue
    return None

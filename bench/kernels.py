"""Each CUDA or CPU kernel timed beside its torch twin."""

from functools import partial

import polars as pl

from tunnelprobe.bench.timing import best_seconds
from tunnelprobe.devices import resolve_device
from tunnelprobe.errors import InputError
from tunnelprobe.kernels import twins
from tunnelprobe.kernels.checks import cases
from tunnelprobe.kernels.dispatch import kernels_for
from tunnelprobe.progress import Progress, Tally

_SHAPES = {"cpu": (1, 100, 2000), "cuda": (8, 100, 50_000)}  # problems, classes, rows


def bench_kernels(*, device: str = "auto", progress: Progress | None = None) -> pl.DataFrame:
    """Both sides pay for resetting a kernel's in-place arguments, so the ratios are a lower bound."""
    chosen = resolve_device(device)
    if (passes := kernels_for(chosen)) is None:
        raise InputError(f"No kernels are installed for {chosen}. `tunnelprobe doctor` says how to get them.")
    calls, rows = list(cases(chosen, _SHAPES[chosen.type])), []
    tally = Tally(progress, "bench kernels", len(calls), "kernels")
    for name, case in calls:
        fused, twin = (1e3 * best_seconds(partial(case, side), chosen) for side in (passes, twins))
        rows.append({"kernel": name, "kernel_ms": fused, "twin_ms": twin, "speedup": twin / fused})
        tally.add()
    return pl.DataFrame(rows)

"""Timing work in fresh processes, so that imports are left out and each contender's memory is its own."""

import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from multiprocessing.synchronize import Barrier
from typing import Any

import psutil
import torch
from threadpoolctl import threadpool_limits

from tunnelprobe.kernels.products import multiply

_SAMPLE_SECONDS = 0.02
_LONG_SECONDS = 15
_barrier: list[Barrier] = []


@dataclass(frozen=True)
class Timing:
    values: list[Any]
    seconds: float
    peak_bytes: int  # resident memory above that after imports, over all processes


def _prepare(modules: Sequence[str], threads: int, barrier: Barrier) -> None:
    for module in modules:
        import_module(module)
    threadpool_limits(threads)
    torch.set_num_threads(threads)
    _barrier.append(barrier)


def _ready() -> int:
    _barrier[0].wait()
    return os.getpid()


def time_calls(
    calls: Sequence[Callable[[], Any]], *, modules: Sequence[str], processes: int, threads: int
) -> Timing:
    """Share `calls` among processes that have imported `modules`."""
    context = multiprocessing.get_context("spawn")
    setup = (modules, threads, context.Barrier(processes))
    with ProcessPoolExecutor(processes, context, _prepare, setup) as pool:
        workers = [psutil.Process(one.result()) for one in [pool.submit(_ready) for _ in range(processes)]]

        def resident() -> int:
            return sum(worker.memory_info().rss for worker in workers)

        peak = before = resident()
        started = time.perf_counter()
        futures = [pool.submit(call) for call in calls]
        try:
            for future in futures:
                while wait([future], _SAMPLE_SECONDS).not_done:
                    peak = max(peak, resident())
                future.result()
        except BaseException:
            pool.shutdown(wait=False, cancel_futures=True)
            raise
        seconds = time.perf_counter() - started
        return Timing([future.result() for future in futures], seconds, max(peak, resident()) - before)


def median_timing(measure: Callable[[], Timing]) -> Timing:
    """The median of three runs, or a single run that is long enough to average out a noisy machine."""
    timings = [measure()]
    if timings[0].seconds < _LONG_SECONDS:
        timings += [measure(), measure()]
    return sorted(timings, key=lambda timing: timing.seconds)[len(timings) // 2]


def best_seconds(call: Callable[[], object], device: torch.device, repeats: int = 5) -> float:
    """The fastest of several calls, after one to warm up."""
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times[1:])


def product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Floating-point operations a second in a large square matrix product, by the faster route."""
    side = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn((1, side, side), device=device).to(dtype)
    routes = (torch.bmm, multiply)
    return 2 * side**3 / min(best_seconds(partial(route, matrix, matrix), device) for route in routes)

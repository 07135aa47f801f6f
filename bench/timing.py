"""Timing work in fresh processes, so that imports are left out and each contender's memory is its own."""

import math
import multiprocessing
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from multiprocessing.connection import Connection, wait
from typing import Any

import psutil
import torch
from threadpoolctl import threadpool_limits

from tunnelprobe.errors import TunnelprobeError
from tunnelprobe.kernels.products import multiply

SAMPLE_SECONDS = 0.02
_LONG_SECONDS = 15
_EXIT_SECONDS = 10

Setup = Callable[[], AbstractContextManager[object]]


@dataclass(frozen=True)
class Timing:
    values: list[Any]  # none if it was stopped
    seconds: float
    peak_bytes: int  # resident memory above that after imports, over all processes
    stopped: bool = False
    stages: dict[str, float] = field(default_factory=dict)  # the processor time of each, for our own `fit`


def resident_bytes(processes: Iterable[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def _work(
    parent: Connection, calls: Sequence[Callable[[], Any]], taken: Any, setup: Setup, threads: int
) -> None:
    """Says that it is ready, waits for the start, says that it is done, and only then sends its values."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that a stopped worker cleans up
    try:
        threadpool_limits(threads)
        torch.set_num_threads(threads)
        with setup():
            parent.send(None)
            parent.recv()
            values = {}
            while True:
                with taken.get_lock():
                    index = taken.value
                    taken.value += 1
                if index >= len(calls):
                    break
                values[index] = calls[index]()
            parent.send(None)
            parent.recv()
            parent.send(values)
    except KeyboardInterrupt:
        pass  # the parent has had it too
    except Exception as error:
        error.add_note(traceback.format_exc())
        parent.send(error)


def _receive(worker: Connection) -> Any:
    try:
        message = worker.recv()
    except (EOFError, ConnectionError):
        raise TunnelprobeError(
            "A process of the benchmark died. If it ran out of memory, give fewer --rows or --peers. "
            'A script must call benchmark under `if __name__ == "__main__":`.'
        ) from None
    if isinstance(message, Exception):
        raise message
    return message


def _time_workers(pipes: list[Connection], pids: list[int | None], limit: float) -> Timing:
    for pipe in pipes:
        _receive(pipe)
    family = [
        one for worker in map(psutil.Process, pids) for one in (worker, *worker.children(recursive=True))
    ]
    peak = before = resident_bytes(family)
    started, running = time.perf_counter(), list(pipes)
    for pipe in pipes:
        pipe.send(None)
    while running:
        done = wait(running, SAMPLE_SECONDS)
        seconds, peak = time.perf_counter() - started, max(peak, resident_bytes(family))
        for pipe in [pipe for pipe in running if pipe in done]:
            _receive(pipe)
            running.remove(pipe)
        if running and seconds > limit:
            return Timing([], seconds, peak - before, stopped=True)
    values: dict[int, Any] = {}
    for pipe in pipes:
        pipe.send(None)
        values |= _receive(pipe)
    return Timing([values[index] for index in sorted(values)], seconds, peak - before)


def time_calls(
    calls: Sequence[Callable[[], Any]],
    *,
    processes: int,
    threads: int,
    setup: Setup = nullcontext,
    limit: float = math.inf,
    preload: Sequence[str] = (),
) -> Timing:
    """Share `calls` among processes that have entered `setup`, and stop them after `limit` seconds.

    With `preload`, the processes are forked from a server that has imported those modules, which saves
    seconds a run. CUDA does not survive that.
    """
    context: Any = multiprocessing.get_context("forkserver" if preload else "spawn")
    if preload:
        context.set_forkserver_preload(list(preload))
    taken, workers, pipes, finished = context.Value("q", 0), [], [], False
    try:
        for _ in range(processes):
            ours, theirs = context.Pipe()
            worker = context.Process(target=_work, args=(theirs, calls, taken, setup, threads))
            worker.start()
            theirs.close()
            workers.append(worker)
            pipes.append(ours)
        timing = _time_workers(pipes, [worker.pid for worker in workers], limit)
        finished = not timing.stopped
        return timing
    finally:
        for worker in workers:
            if not finished:
                worker.terminate()
        for worker in workers:
            worker.join(_EXIT_SECONDS)
            worker.kill()
            worker.join()


def needs_repeat(timings: Sequence[Timing], repeats: int) -> bool:
    """A single run serves if it is long enough to average out a noisy machine."""
    return not timings or (len(timings) < repeats and timings[0].seconds < _LONG_SECONDS)


def median(timings: Sequence[Timing]) -> Timing:
    return sorted(timings, key=lambda timing: timing.seconds)[len(timings) // 2]


def median_timings(measures: Sequence[Callable[[], Timing]], repeats: int) -> list[Timing]:
    """The median of each measure. They take turns, so that a slow spell of the machine falls on all."""
    runs: list[list[Timing]] = [[] for _ in measures]
    for _ in range(repeats):
        for measure, timings in zip(measures, runs, strict=True):
            if needs_repeat(timings, repeats):
                timings.append(measure())
    return [median(timings) for timings in runs]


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


@cache
def product_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Floating-point operations a second in a large square matrix product, by the faster route."""
    side = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn((1, side, side), device=device).to(dtype)
    routes = (torch.bmm, multiply)
    return 2 * side**3 / min(best_seconds(partial(route, matrix, matrix), device) for route in routes)

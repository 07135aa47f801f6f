"""Sharing cores and memory among jobs, each admitted by its own size.

On a CPU a job per core beats all cores on one job, if memory allows. On a GPU one job solves while the next
ones read ahead, each on a stream of its own.
"""

import contextlib
import gc
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import cache

import torch

from tunnelprobe.devices import exact_float32, free_memory, is_out_of_memory, resolve_device, usable_cores
from tunnelprobe.errors import TunnelprobeError
from tunnelprobe.kernels.dispatch import passes_for
from tunnelprobe.probes.memory import check_budget, least_bytes
from tunnelprobe.probes.shelf import disk_room
from tunnelprobe.probes.solving import Workspace, job_bytes, solve_job
from tunnelprobe.probes.store import Record
from tunnelprobe.probes.tasks import Task, fits_of
from tunnelprobe.sizes import format_size

_log = logging.getLogger(__name__)
_SHARE_OF_FREE = 0.7
GPU_JOBS = 3


@dataclass(frozen=True)
class Resources:
    """As the user gave them: a worker finds its own device and free memory."""

    device: str
    memory: int | None
    neighbors: int = 1  # processes that share this machine's memory


@dataclass(frozen=True)
class _Job:
    tasks: Sequence[Task]
    budget: int
    alone: bool = False  # it ran out of memory


@cache
def _stream(device: torch.device, _seat: int) -> torch.cuda.Stream:
    """torch keeps freed memory for the stream that used it, so the same few serve every job."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _seated(device: torch.device, seat: int, threads: int) -> Iterator[None]:
    torch.get_num_threads()  # a thread's first call resets its count
    torch.set_num_threads(threads)
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(torch.cuda.stream(_stream(device, seat)))
        yield


class _Schedule:
    def __init__(self, resources: Resources, n_jobs: int, count: Callable[[int], None] | None) -> None:
        device, cpu = resolve_device(resources.device), torch.device("cpu")
        host = int((resources.memory or _SHARE_OF_FREE * free_memory(cpu)) / resources.neighbors)
        self.budget = host if device == cpu else resources.memory or int(_SHARE_OF_FREE * free_memory(device))
        self._cores = min(torch.get_num_threads(), usable_cores())
        self.seats = min(n_jobs, self._cores if device == cpu else GPU_JOBS)
        if device == cpu:
            shares, turn = (0, disk_room() // resources.neighbors), contextlib.nullcontext()
        else:
            shares, turn = (host // self.seats, 0), threading.Lock()  # type: ignore[assignment]
        self.space = Workspace(device, self.budget, *shares, threading.Event(), turn)
        self.results: dict[str, Record] = {}
        self._count, self._lock = count, threading.Lock()

    def _work(self, job: _Job, seat: int) -> _Job | None:
        """Returns what is left of a job that ran out of memory."""
        company = 1 if job.alone else min(self.seats, self.budget // job.budget)
        space = replace(self.space, budget=job.budget, disk_budget=self.space.disk_budget // company)
        try:
            with _seated(space.device, seat, max(1, self._cores // company)):
                for records in solve_job(job.tasks, space):
                    with self._lock:
                        self.results.update(records)
                        if self._count is not None:
                            self._count(len(records))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            return replace(job, tasks=[task for task in job.tasks if task.key not in self.results])
        return None

    def _retry(self, job: _Job) -> _Job:
        """With half the memory, which makes its batches smaller, and then streams them."""
        least, device = (
            max(least_bytes(fit.shape, fit.options) for fit in fits_of(job.tasks)),
            self.space.device,
        )
        if job.alone and job.budget <= least:
            remedy = "use --device cpu" if device.type == "cuda" else "raise this process's limit"
            raise TunnelprobeError(
                f"{job.tasks[0].layer.name} ran out of memory on {device}, even when streamed. "
                f"Free some memory, or {remedy}. With --out, the finished probes are kept."
            )
        budget = max(least, job.budget // 2)
        _log.info(f"{job.tasks[0].layer.name} ran out of memory. Trying it within {format_size(budget)}.")
        return _Job(job.tasks, budget, alone=True)

    def run(self, waiting: list[_Job], pool: ThreadPoolExecutor) -> None:
        running: dict[Future[_Job | None], tuple[int, _Job]] = {}
        while waiting or running:
            seats, jobs = [seat for seat, _ in running.values()], [job for _, job in running.values()]
            if waiting and self._admits(waiting[0], jobs):
                job, seat = waiting.pop(0), min(set(range(self.seats)) - set(seats))
                if job.alone:
                    gc.collect()  # the error's frames held the job's tensors
                running[pool.submit(self._work, job, seat)] = seat, job
                continue
            # Polars makes the system restart waits, so Ctrl-C would not end an untimed one.
            for future in wait(running, timeout=0.1, return_when=FIRST_COMPLETED).done:
                del running[future]
                if (left := future.result()) is not None and left.tasks:
                    waiting.insert(0, self._retry(left))

    def _admits(self, job: _Job, running: list[_Job]) -> bool:
        together = [job, *running]
        fits = len(together) <= self.seats and sum(one.budget for one in together) <= self.budget
        return not running or (fits and not any(one.alone for one in together))


def run_jobs(
    jobs: Sequence[Sequence[Task]], resources: Resources, count: Callable[[int], None] | None = None
) -> dict[str, Record]:
    """Solve jobs in this process, telling `count` of finished probes. An error or Ctrl-C stops them all."""
    schedule, torch_threads = _Schedule(resources, len(jobs), count), torch.get_num_threads()
    device, budget = schedule.space.device, schedule.budget
    check_budget(
        budget, {(fit.shape, fit.options) for job in jobs for fit in fits_of(job)}, bool(resources.memory)
    )
    # A job gets an even share, or as much more as it needs.
    sized = [
        _Job(job, min(budget, max(budget // schedule.seats, job_bytes(fits_of(job), device)))) for job in jobs
    ]
    with exact_float32():
        passes_for(device)
        pool = ThreadPoolExecutor(schedule.seats, thread_name_prefix="tunnelprobe-fit")
        try:
            schedule.run(sized, pool)
        finally:
            schedule.space.stop.set()
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(torch_threads)
    return schedule.results

"""Sharing cores and memory among jobs. A job per core beats all cores on one job, if memory allows."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from dataclasses import dataclass

import torch

from tunnelprobe.devices import exact_float32, free_memory, resolve_device, usable_cores
from tunnelprobe.kernels.dispatch import passes_for
from tunnelprobe.probes.memory import check_budget
from tunnelprobe.probes.shelf import disk_room
from tunnelprobe.probes.solving import Workspace, job_bytes, solve_job
from tunnelprobe.probes.store import Record, Store
from tunnelprobe.probes.tasks import Task

_SHARE_OF_FREE = 0.7
_GPU_JOBS = 3  # some read the cache while one solves


@dataclass(frozen=True)
class Resources:
    """As the user gave them: a worker finds its own device and free memory."""

    device: str
    memory: int | None
    store: Store | None
    export: bool
    neighbors: int = 1  # processes that share this machine's memory


def run_jobs(
    jobs: Sequence[Sequence[Task]], resources: Resources, count: Callable[[int], None] | None = None
) -> dict[str, Record]:
    """Solve jobs in this process, telling `count` of finished probes. An error or Ctrl-C stops them all."""
    device, cpu = resolve_device(resources.device), torch.device("cpu")
    host = int((resources.memory or _SHARE_OF_FREE * free_memory(cpu)) / resources.neighbors)
    budget = host if device == cpu else resources.memory or int(_SHARE_OF_FREE * free_memory(device))
    check_budget(budget, {(task.shape, task.options) for job in jobs for task in job})
    torch_threads = torch.get_num_threads()
    cores = min(torch_threads, usable_cores())
    affordable = budget // max(job_bytes(job, device) for job in jobs)
    at_once = max(1, min(len(jobs), cores if device == cpu else _GPU_JOBS, affordable))
    host_share = 0 if device == cpu else host // at_once
    disk = disk_room() // (at_once * resources.neighbors) if device == cpu else 0
    space = Workspace(
        device, budget // at_once, host_share, disk, resources.store, resources.export, threading.Event()
    )
    results: dict[str, Record] = {}
    lock = threading.Lock()

    def work(job: Sequence[Task]) -> None:
        torch.get_num_threads()  # a thread's first call resets its count
        torch.set_num_threads(max(1, cores // at_once))
        with torch.cuda.device(device) if device != cpu else contextlib.nullcontext():
            for records in solve_job(job, space):
                with lock:
                    results.update(records)
                    if count is not None:
                        count(len(records))

    with exact_float32():
        passes_for(device)
        # On CUDA torch loads its solvers at first use, which fails if two threads get there at once.
        torch.linalg.eigh(torch.eye(2, device=device))
        pool = ThreadPoolExecutor(at_once, thread_name_prefix="tunnelprobe-fit")
        try:
            pending = {pool.submit(work, job) for job in jobs}
            while pending:  # Polars makes the system restart waits, so Ctrl-C would not end an untimed one
                done, pending = wait(pending, timeout=0.1, return_when=FIRST_EXCEPTION)
                for future in done:
                    future.result()
        finally:
            space.stop.set()
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(torch_threads)
    return results

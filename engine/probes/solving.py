"""One job: read its layers, solve its probes batch by batch, and keep each result as it comes."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from tunnelprobe.probes.adamw import solve_adamw
from tunnelprobe.probes.batch import Batch, Matrix, Part
from tunnelprobe.probes.estimator import solve_cuml
from tunnelprobe.probes.logistic import product_type, solve_logistic
from tunnelprobe.probes.memory import MemoryPlan, comfortable_bytes, plan_memory
from tunnelprobe.probes.neighbors import solve_neighbors
from tunnelprobe.probes.reader import LayerReader
from tunnelprobe.probes.results import Assembly, fetch
from tunnelprobe.probes.ridge import solve_ridge
from tunnelprobe.probes.sampling import Indices
from tunnelprobe.probes.scoring import Solution
from tunnelprobe.probes.settings import (
    AdamWOptions,
    LogisticOptions,
    NeighborOptions,
    RidgeOptions,
    SolverOptions,
)
from tunnelprobe.probes.store import Record
from tunnelprobe.probes.tasks import BatchPlan, LayerFit, ProbedLayer, Task, fits_of, plan_batches


@dataclass(frozen=True)
class Workspace:
    """What one job may use."""

    device: torch.device
    budget: int
    host_budget: int  # for a layer that does not fit on a GPU
    disk_budget: int
    stop: threading.Event
    turn: AbstractContextManager[object]  # to solve; meanwhile other jobs read


def solve(batch: Batch, options: SolverOptions) -> Solution:
    match options:
        case RidgeOptions():
            return solve_ridge(batch, options)
        case NeighborOptions():
            return solve_neighbors(batch, options)
        case AdamWOptions():
            return solve_adamw(batch, options)
    return solve_cuml(batch, options) if options.name == "cuml" else solve_logistic(batch, options)


def _wanted_rows(fits: Sequence[LayerFit]) -> dict[ProbedLayer, dict[str, Indices]]:
    used: dict[ProbedLayer, dict[str, NDArray[np.bool_]]] = defaultdict(dict)
    for fit in fits:
        for part in fit.problem.parts.values():
            n_rows = fit.layer.sources[part.source].shape[0]
            used[fit.layer].setdefault(part.source, np.zeros(n_rows, bool))[part.rows] = True
    return {layer: {name: np.flatnonzero(mask) for name, mask in own.items()} for layer, own in used.items()}


def _count(wanted: dict[ProbedLayer, dict[str, Indices]]) -> int:
    return sum(len(rows) for sources in wanted.values() for rows in sources.values())


def job_bytes(fits: Sequence[LayerFit], device: torch.device, most: int | None = None) -> int:
    """The budget under which nothing of this job is streamed, with at most `most` fits in a batch."""
    plans, shape = plan_batches(fits, device.type, most), fits[0].shape
    stored = _count(_wanted_rows(fits)) * (shape.width * shape.stored_bytes + 64)
    return stored + max(
        comfortable_bytes(one.shape, one.options, len(one.matrices), device.type) for one in plans
    )


def _plan(batch: BatchPlan, stored_rows: int, space: Workspace) -> MemoryPlan:
    shape, options = batch.shape, batch.options
    precision = options.precision if isinstance(options, LogisticOptions) else "float32"
    working = product_type(precision, shape.n_train, shape.width, space.device).itemsize
    sizes = {"stored_rows": stored_rows, "working_bytes": working}
    plan = plan_memory(shape, options, len(batch.matrices), space.device.type, space.budget, **sizes)
    return replace(plan, host_bytes=space.host_budget, disk_bytes=space.disk_budget)


def _matrix(fits: Sequence[LayerFit], readers: dict[str, LayerReader]) -> Matrix:
    problems = [fit.problem for fit in fits]
    parts = {
        name: Part(readers[part.source], part.rows, np.vstack([one.parts[name].labels for one in problems]))
        for name, part in problems[0].parts.items()
    }
    return Matrix(fits[0].layer.name, parts, [one.sample for one in problems], [one.seed for one in problems])


def solve_job(tasks: Sequence[Task], space: Workspace) -> Iterator[dict[str, Record]]:
    """Yields, by key, the results of the probes that each batch completes."""
    fits = fits_of(tasks)
    wanted, most = _wanted_rows(fits), len(fits)
    while most > 1 and job_bytes(fits, space.device, most) > space.budget:
        if len(wanted) > 1:  # fewer layers at once is better than streaming them
            half = set(list(wanted)[: len(wanted) // 2])
            yield from solve_job([task for task in tasks if task.layer in half], space)
            yield from solve_job([task for task in tasks if task.layer not in half], space)
            return
        most //= 2

    started, batches = time.perf_counter(), plan_batches(fits, space.device.type, most)
    stored_rows, shape = _count(wanted), fits[0].shape
    plans = [_plan(batch, stored_rows, space) for batch in batches]
    home: torch.device | None = space.device
    if not all(plan.keep_stored for plan in plans):  # the batches share the stored rows
        home = (
            torch.device("cpu")
            if stored_rows * shape.width * shape.stored_bytes <= space.host_budget
            else None
        )
    block_rows = min(plan.block_rows for plan in plans)
    readers = {
        layer: {name: LayerReader(layer.sources[name], rows, home, block_rows) for name, rows in own.items()}
        for layer, own in wanted.items()
    }
    reading, assembly = (time.perf_counter() - started) / len(fits), Assembly(tasks)
    for planned, memory in zip(batches, plans, strict=True):
        matrices = [_matrix(own, readers[own[0].layer]) for own in planned.matrices]
        with space.turn, torch.inference_mode(), torch.autocast(space.device.type, enabled=False):
            started = time.perf_counter()
            batch = Batch(matrices, planned.fits[0].problem.aim, space.device, memory, space.stop)
            solution = solve(batch, planned.options)
            seconds = reading + (time.perf_counter() - started) / len(batch)
            solved = fetch(solution, len(batch), seconds, any(task.exported for task in tasks))
        del batch, solution
        yield assembly.add(planned.fits, solved)

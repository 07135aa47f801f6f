"""One job: read its layers, solve its probes batch by batch, and keep each result as it comes."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import torch

from tunnelprobe.probes.adamw import solve_adamw
from tunnelprobe.probes.batch import Batch, Matrix, Part, Split
from tunnelprobe.probes.estimator import solve_cuml
from tunnelprobe.probes.logistic import product_type, solve_logistic
from tunnelprobe.probes.memory import MemoryPlan, comfortable_bytes, plan_memory
from tunnelprobe.probes.neighbors import solve_neighbors
from tunnelprobe.probes.reader import LayerReader
from tunnelprobe.probes.results import keep_results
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
from tunnelprobe.probes.tasks import BatchPlan, Layer, Task, plan_batches


@dataclass(frozen=True)
class Workspace:
    """What one job may use."""

    device: torch.device
    budget: int
    host_budget: int  # for a layer that does not fit on a GPU
    disk_budget: int
    export: bool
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


def _wanted_rows(tasks: Sequence[Task]) -> dict[Layer, dict[str, Indices]]:
    used: dict[Layer, Indices] = {}
    for task in tasks:
        used.setdefault(task.layer, np.zeros(task.layer.splits["train"].shape[0], np.int64))[
            task.sample.train
        ] = 1
    return {
        layer: {split: np.arange(features.shape[0]) for split, features in layer.splits.items()}
        | {"train": np.flatnonzero(mask)}
        for layer, mask in used.items()
    }


def _count(wanted: dict[Layer, dict[str, Indices]]) -> int:
    return sum(len(rows) for splits in wanted.values() for rows in splits.values())


def job_bytes(tasks: Sequence[Task], device: torch.device, most: int | None = None) -> int:
    """The budget under which nothing of this job is streamed, with at most `most` probes in a batch."""
    plans, shape = plan_batches(tasks, device.type, most), tasks[0].shape
    stored = _count(_wanted_rows(tasks)) * (shape.width * shape.stored_bytes + 64)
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


def _matrix(tasks: Sequence[Task], readers: dict[str, LayerReader]) -> Matrix:
    layer, parts = tasks[0].layer, {}
    for split, labels in layer.labelling.labels.items():
        rows = tasks[0].sample.train if split == "train" else np.arange(len(labels))
        parts[cast(Split, split)] = Part(readers[split], rows, labels[rows])
    return Matrix(layer.name, parts, [task.sample for task in tasks], [task.seed for task in tasks])


def solve_job(tasks: Sequence[Task], space: Workspace) -> Iterator[dict[str, Record]]:
    """Yields the results of each batch, by key."""
    wanted = _wanted_rows(tasks)
    most = len(tasks)
    while most > 1 and job_bytes(tasks, space.device, most) > space.budget:
        if len(wanted) > 1:  # fewer layers at once is better than streaming them
            half = set(list(wanted)[: len(wanted) // 2])
            yield from solve_job([task for task in tasks if task.layer in half], space)
            yield from solve_job([task for task in tasks if task.layer not in half], space)
            return
        most //= 2

    started, batches = time.perf_counter(), plan_batches(tasks, space.device.type, most)
    stored_rows, shape = _count(wanted), tasks[0].shape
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
        layer: {
            split: LayerReader(layer.splits[split], rows, home, block_rows) for split, rows in splits.items()
        }
        for layer, splits in wanted.items()
    }
    reading = (time.perf_counter() - started) / len(tasks)
    for planned, memory in zip(batches, plans, strict=True):
        matrices = [_matrix(own, readers[own[0].layer]) for own in planned.matrices]
        with space.turn, torch.inference_mode(), torch.autocast(space.device.type, enabled=False):
            started = time.perf_counter()
            batch = Batch(matrices, planned.shape.n_classes, space.device, memory, space.stop)
            solution = solve(batch, planned.options)
            seconds = reading + (time.perf_counter() - started) / len(batch)
            records = keep_results(planned.tasks, solution, seconds, space.export)
        del batch, solution
        yield records

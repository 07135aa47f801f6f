"""One job: read its layers, solve its probes batch by batch, and keep each result as it comes."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from tunnelprobe.probes.adamw import solve_adamw
from tunnelprobe.probes.batch import Batch, Part, PartName, Problem
from tunnelprobe.probes.estimator import solve_cuml
from tunnelprobe.probes.logistic import product_type, solve_logistic
from tunnelprobe.probes.memory import MemoryPlan, batch_size, comfortable_bytes, plan_memory
from tunnelprobe.probes.neighbors import solve_neighbors
from tunnelprobe.probes.options import (
    AdamWOptions,
    LogisticOptions,
    NeighborOptions,
    RidgeOptions,
    SolverOptions,
)
from tunnelprobe.probes.reader import LayerReader
from tunnelprobe.probes.ridge import solve_ridge
from tunnelprobe.probes.sampling import Indices
from tunnelprobe.probes.scoring import Solution
from tunnelprobe.probes.store import Record, Store
from tunnelprobe.probes.tasks import Layer, Task


@dataclass(frozen=True)
class Workspace:
    """What one job may use, and where its results go."""

    device: torch.device
    budget: int
    host_budget: int  # for a layer that does not fit on a GPU
    disk_budget: int
    store: Store | None
    export: bool
    stop: threading.Event


def solve(batch: Batch, options: SolverOptions) -> Solution:
    match options:
        case RidgeOptions():
            return solve_ridge(batch, options)
        case NeighborOptions():
            return solve_neighbors(batch, options)
        case AdamWOptions():
            return solve_adamw(batch, options)
    return solve_cuml(batch, options) if options.name == "cuml" else solve_logistic(batch, options)


def _largest(tasks: Sequence[Task]) -> Task:
    return max(tasks, key=lambda task: len(task.sample.train))


def _batches(tasks: Sequence[Task], device: torch.device, most: int | None = None) -> list[list[Task]]:
    alike: dict[tuple[object, ...], list[Task]] = defaultdict(list)
    for task in tasks:
        alike[task.batch_key].append(task)
    batches = []
    for group in alike.values():
        size = min(batch_size(group[0].shape, device.type), most or len(group))
        batches += [group[start : start + size] for start in range(0, len(group), size)]
    return batches


def job_bytes(tasks: Sequence[Task], device: torch.device, most: int | None = None) -> int:
    """The budget under which nothing of this job is streamed, with at most `most` problems in a batch."""
    return max(
        comfortable_bytes(batch[0].shape, batch[0].options, len(batch), device.type)
        for batch in _batches(tasks, device, most)
    )


def _wanted_rows(tasks: Sequence[Task]) -> dict[Layer, dict[str, Indices]]:
    wanted = {}
    for layer in dict.fromkeys(task.layer for task in tasks):
        used = np.zeros(layer.splits["train"].shape[0], bool)
        for task in tasks:
            if task.layer is layer:
                used[task.sample.train] = True
        rows = {split: np.arange(features.shape[0]) for split, features in layer.splits.items()}
        wanted[layer] = rows | {"train": np.flatnonzero(used)}
    return wanted


def _plan(batches: list[list[Task]], stored_rows: int, space: Workspace) -> list[MemoryPlan]:
    """A plan for each batch. They share the stored rows, which are kept only if every plan can afford it."""

    def plan(batch: list[Task], rows: int) -> MemoryPlan:
        shape, options = batch[0].shape, batch[0].options
        precision = options.precision if isinstance(options, LogisticOptions) else "float32"
        working = product_type(precision, shape.n_train, shape.width, space.device).itemsize
        return plan_memory(
            shape,
            options,
            len(batch),
            space.device.type,
            space.budget,
            stored_rows=rows,
            working_bytes=working,
        )

    return [plan(batch, stored_rows) for batch in batches]


def _problem(task: Task, readers: dict[str, LayerReader]) -> Problem:
    labels, sample = task.layer.labelling.labels, task.sample

    def part(split: str, rows: Indices | None = None) -> Part:
        rows = np.arange(len(labels[split])) if rows is None else rows
        return Part(readers[split], rows, labels[split][rows])

    parts: dict[PartName, Part] = {
        "train": part("train", sample.train),
        "fit": part("train", sample.fit),
        "held": part("val") if "val" in readers else part("train", sample.held),
        "test": part("test"),
    }
    return Problem(task.layer.name, parts, task.seed)


def _keep(tasks: Sequence[Task], solution: Solution, seconds: float, space: Workspace) -> dict[str, Record]:
    predicted, in_top5 = solution.test.predicted.cpu().numpy(), solution.test.in_top5.cpu().numpy()
    exported = solution.affine.on_raw_features() if space.export and solution.affine else None
    records = {}
    for index, task in enumerate(tasks):
        labelling = task.layer.labelling
        labels = labelling.labels["test"]
        correct, counts = predicted[index] == labels, np.bincount(labels)
        few_votes = isinstance(task.options, NeighborOptions) and task.options.neighbors < 5
        records[task.key] = record = {name: values[index] for name, values in solution.columns.items()} | {
            "accuracy": float(correct.mean()),
            "top5": float(in_top5[index].mean()) if len(labelling.classes) > 5 and not few_votes else None,
            "balanced_accuracy": float(
                np.mean(np.bincount(labels, correct)[counts > 0] / counts[counts > 0])
            ),
            "seconds": seconds,
        }
        if space.store is None:
            continue
        if exported is not None:
            arrays = {"weight": exported[0][index].cpu().numpy(), "bias": exported[1][index].cpu().numpy()}
            space.store.write("probes", task.key, arrays, {"classes": labelling.classes})
        numbering = labelling.stored_labels.astype(np.int32)
        arrays = {"predicted": numbering[predicted[index]], "labels": numbering[labels]}
        space.store.write("results", task.key, arrays, record)
    return records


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

    started, batches = time.perf_counter(), _batches(tasks, space.device, most)
    stored_rows = sum(len(rows) for splits in wanted.values() for rows in splits.values())
    plans, shape = _plan(batches, stored_rows, space), _largest(tasks).shape
    if all(plan.keep_stored for plan in plans):
        home: torch.device | None = space.device
    else:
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
    for members, plan in zip(batches, plans, strict=True):
        started = time.perf_counter()
        problems = [_problem(task, readers[task.layer]) for task in members]
        memory = replace(plan, host_bytes=space.host_budget, disk_bytes=space.disk_budget)
        batch = Batch(problems, members[0].shape.n_classes, space.device, memory, space.stop)
        with torch.inference_mode(), torch.autocast(space.device.type, enabled=False):
            solution = solve(batch, members[0].options)
            records = _keep(
                members, solution, reading + (time.perf_counter() - started) / len(members), space
            )
        del solution
        yield records

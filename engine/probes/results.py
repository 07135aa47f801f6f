"""From the solutions of batches to each probe's scores, and its files in the store."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, median_high
from typing import Any

import numpy as np

from tunnelprobe.devices import to_host
from tunnelprobe.errors import InputError
from tunnelprobe.probes.kept import Kept, to_arrays
from tunnelprobe.probes.problems import Problem
from tunnelprobe.probes.scoring import Solution
from tunnelprobe.probes.settings import NeighborOptions
from tunnelprobe.probes.store import Record
from tunnelprobe.probes.tasks import LayerFit, Task
from tunnelprobe.scores import SCORES, Array, predict

# How the values of a probe's outer folds become one. A column that is not here is null under folds.
_OVER_FOLDS: dict[str, Callable[[list[Any]], Any]] = {
    **dict.fromkeys(["val_score", "val_accuracy", "objective"], fmean),
    **dict.fromkeys(["gap", "iterations"], max),
    **dict.fromkeys(["passes", "seconds"], sum),
    "l2": median_high,
    "l2_at_edge": any,
    "converged": all,
}


@dataclass(frozen=True)
class Solved:
    """One fit's share of a solution, on the host."""

    tests: dict[str, Array]  # (labels, classes, rows)
    record: Record
    probabilistic: bool
    affine: Sequence[Array]  # the weights and the bias, if exported


def fetch(solution: Solution, count: int, seconds: float, export: bool) -> list[Solved]:
    """With one wait for the device."""
    raw = solution.affine.on_raw_features() if export and solution.affine else ()
    tensors = [*solution.tests.values(), *raw]
    hosted = to_host(*tensors) if tensors[0].is_cuda else [tensor.numpy() for tensor in tensors]
    if solution.affine and not all(np.isfinite(array).all() for array in hosted):
        raise InputError("A probe's scores overflowed. Rescale the features, or lower --learning-rate.")
    each = zip(*(array.reshape(count, -1, *array.shape[2:]) for array in hosted), strict=True)
    return [
        Solved(
            dict(zip(solution.tests, arrays, strict=False)),
            {name: values[index] for name, values in solution.columns.items()} | {"seconds": seconds},
            solution.probabilistic,
            arrays[len(solution.tests) :],
        )
        for index, arrays in enumerate(each)
    ]


class Assembly:
    """Holds a job's solved fits until each task that needs them is complete."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._solved: dict[LayerFit, Solved] = {}
        self._users: dict[LayerFit, list[Task]] = defaultdict(list)
        self._missing = Counter[Task]()
        for task in tasks:
            for fit in dict.fromkeys(task.needs):
                self._users[fit].append(task)
                self._missing[task] += 1

    def add(self, fits: Sequence[LayerFit], solved: Sequence[Solved]) -> dict[str, Record]:
        """The records, by key, of the tasks that these fits complete."""
        self._solved.update(zip(fits, solved, strict=True))
        records = {}
        for task in (task for fit in fits for task in self._users[fit]):
            self._missing[task] -= 1
            if not self._missing[task]:
                records[task.key] = _finish(task, self._solved)
        for fit in [fit for fit in self._solved if not any(self._missing[task] for task in self._users[fit])]:
            del self._solved[fit]
        return records


def _outputs(task: Task, solved: dict[LayerFit, Solved]) -> Array:
    """For the tested rows, in the target's own units and classes. A fold never says a class it lacks."""
    trial, regression = task.trial, task.row["task"] == "regression"
    first = solved[task.fits[0]].tests[trial.part]
    shape = len(first), len(task.names) if task.row["task"] == "classes" else first.shape[1], len(trial.fold)
    if first.shape == shape and len(task.fits) == 1 and not regression:
        return first
    outputs = np.full(shape, -np.inf, np.float64 if regression else np.float32)
    for fold, fit in enumerate(task.fits):
        problem, rows = fit.problem, np.flatnonzero(trial.fold == fold)
        own = solved[fit].tests[trial.part][
            ..., problem.parts[trial.part].rows.searchsorted(trial.tested.rows[rows])
        ]
        outputs[:, problem.classes[:, None], rows] = (
            own.astype(outputs.dtype) * problem.unit[1] + problem.unit[0]
        )
    return outputs


def _in_own_units(record: Record, problem: Problem) -> Record:
    if problem.aim.score != "mae" or record.get("val_score") is None:
        return record
    return record | {"val_score": record["val_score"] * problem.unit[1]}


def _merged(records: Sequence[Record]) -> Record:
    if len(records) == 1:
        return dict(records[0])
    merged: Record = {"fold_val_scores": [record.get("val_score") for record in records]}
    for name, merge in _OVER_FOLDS.items():
        values = [record[name] for record in records if record.get(name) is not None]
        merged[name] = merge(values) if values else None
    return merged


def _export(problem: Problem, weight: Array, bias: Array) -> dict[str, Array]:
    if problem.aim.task == "multilabel":
        weight, bias = weight[1::2] - weight[::2], bias[1::2] - bias[::2]
    return {"weight": weight * np.float32(problem.unit[1]), "bias": bias * problem.unit[1] + problem.unit[0]}


def _finish(task: Task, solved: dict[LayerFit, Solved]) -> Record:
    trial, aim, first = task.trial, task.fits[0].problem.aim, solved[task.fits[0]]
    found = predict(aim.task, trial.tested.labels, _outputs(task, solved), probabilistic=first.probabilistic)
    record = _merged([_in_own_units(solved[fit].record, fit.problem) for fit in task.fits])
    record |= {name: found.score(name) for name in SCORES} | {"task": aim.task}
    record["score"] = record[aim.score]
    if isinstance(task.options, NeighborOptions) and task.options.neighbors < 5:
        record["top5"] = None
    if trial.part != "test":
        record.pop("best_test_epoch_accuracy", None)
    if task.store is not None:
        if task.exported:
            arrays = _export(task.exported.problem, *solved[task.exported].affine)
            task.store.write("probes", task.key, arrays, {"classes": task.names, "task": aim.task})
        kept = Kept(found, trial.groups, trial.fold if task.fits[1:] else None)
        task.store.write("results", task.key, to_arrays(kept, aim.score, task.numbering), record)
    return record

"""Probes, the fits that they need, and their grouping into batches, and into jobs that share a read."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tunnelprobe.probes.batch import LEARNT
from tunnelprobe.probes.memory import Shape, batch_size
from tunnelprobe.probes.problems import Problem, Trial
from tunnelprobe.probes.sampling import Indices
from tunnelprobe.probes.settings import AdamWOptions, LogisticOptions, RidgeOptions, SolverOptions
from tunnelprobe.probes.store import Record, Store
from tunnelprobe.probes.views import LayerFeatures


@dataclass(frozen=True, eq=False)
class ProbedLayer:
    """One layer of one dataset, with its features by source."""

    name: str
    sources: dict[str, LayerFeatures]


@dataclass(frozen=True, eq=False)
class LayerFit:
    """One problem on one layer, for one solver."""

    layer: ProbedLayer
    options: SolverOptions
    problem: Problem

    @cached_property
    def shape(self) -> Shape:
        aim, sources = self.problem.aim, self.layer.sources
        rows = {name: len(part.rows) for name, part in self.problem.parts.items()}
        train = sources[self.problem.parts["train"].source]
        folds = self.problem.sample.n_folds if isinstance(self.options, LogisticOptions) else 1
        return Shape(
            n_train=rows["train"],
            n_val=rows.get("val", 0),
            n_test=sum(count for name, count in rows.items() if name not in LEARNT),
            width=train.shape[1],
            n_classes=aim.n_classes,
            stored_bytes=max(features.dtype.itemsize for features in sources.values()),
            chunk_rows=train.block_rows,
            columns=max(1, folds) * aim.n_labels,
            folds=max(1, folds),
            judged_lines=1 if aim.judged_by_winner else aim.n_classes,
        )

    @cached_property
    def batch_key(self) -> tuple[object, ...]:
        """Matrices whose first fits agree in this can be solved together."""
        sizes = tuple((name, len(part.rows)) for name, part in self.problem.parts.items())
        sample = self.problem.sample
        return (
            self.shape,
            self.options,
            self.problem.aim,
            sizes,
            sample.n_folds,
            sample.n_held,
            sample.grouped,
        )

    @property
    def matrix_key(self) -> object:
        """Fits that agree in this are the columns of one product."""
        if isinstance(self.options, AdamWOptions):  # each has its own order of rows
            return self
        problem, sample = self.problem, self.problem.sample
        own_folds = isinstance(self.options, LogisticOptions | RidgeOptions) and not (
            isinstance(self.options, RidgeOptions) and sample.grouped
        )
        folds = sample.n_folds if own_folds else sample.fingerprint
        return self.layer, self.options, problem.aim, problem.rows_key, folds, sample.grouped


@dataclass(frozen=True, eq=False)
class Task:
    """One probe. `row` is what the table says of it before it is solved."""

    fits: tuple[LayerFit, ...]  # one for each outer fold
    exported: LayerFit | None
    trial: Trial
    names: tuple[str, ...]  # of its outputs
    numbering: Indices | None  # each class's number in the cache
    key: str
    row: Record
    store: Store | None = None

    @property
    def layer(self) -> ProbedLayer:
        return self.fits[0].layer

    @property
    def options(self) -> SolverOptions:
        return self.fits[0].options

    @property
    def needs(self) -> tuple[LayerFit, ...]:
        return (*self.fits, self.exported) if self.exported else self.fits


def fits_of(tasks: Sequence[Task]) -> list[LayerFit]:
    return list(dict.fromkeys(fit for task in tasks for fit in task.needs))


@dataclass(frozen=True)
class BatchPlan:
    """The fits of each matrix of a batch."""

    matrices: list[list[LayerFit]]

    @property
    def fits(self) -> list[LayerFit]:
        return [fit for own in self.matrices for fit in own]

    @property
    def options(self) -> SolverOptions:
        return self.matrices[0][0].options

    @property
    def shape(self) -> Shape:
        first = self.matrices[0][0].shape
        return replace(first, columns=first.columns * len(self.matrices[0]))


def plan_batches(fits: Sequence[LayerFit], device_type: str, most: int | None = None) -> list[BatchPlan]:
    """Batches of at most `most` fits."""
    most, shared = most or len(fits), defaultdict(list)
    for fit in fits:
        shared[fit.matrix_key].append(fit)
    alike = defaultdict(list)
    for own in shared.values():
        for start in range(0, len(own), most):
            alike[own[start].batch_key, len(own[start : start + most])].append(own[start : start + most])
    plans = []
    for (_, each), matrices in alike.items():
        size = min(batch_size(BatchPlan(matrices).shape, device_type), most // each)
        plans += [BatchPlan(matrices[start : start + size]) for start in range(0, len(matrices), size)]
    return plans


def group_jobs(tasks: Sequence[Task], device_type: str) -> list[list[Task]]:
    """A job has all tasks of as many equal-shaped layers as fill a batch. The largest job comes first."""
    by_layer: dict[ProbedLayer, list[Task]] = defaultdict(list)
    for task in tasks:
        by_layer[task.layer].append(task)
    alike: dict[tuple[object, ...], list[list[Task]]] = defaultdict(list)
    for own in by_layer.values():
        alike[tuple(fit.batch_key for fit in fits_of(own))].append(own)
    jobs = []
    for layers in alike.values():
        largest = max(plan_batches(fits_of(layers[0]), device_type), key=lambda plan: plan.shape.n_train)
        most = max(1, batch_size(largest.shape, device_type) // len(largest.matrices))
        count = -(-len(layers) // most)
        for number in range(count):
            chosen = layers[number * len(layers) // count : (number + 1) * len(layers) // count]
            jobs.append([task for own in chosen for task in own])

    def work(job: list[Task]) -> int:
        return sum(fit.shape.n_train * fit.shape.width * fit.shape.lines for fit in fits_of(job))

    return sorted(jobs, key=work, reverse=True)

"""The probes that a call of `fit` asks for, grouped into jobs that share a read of their layers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from tunnelprobe.cache.reading import Cache, StoredFeatures
from tunnelprobe.errors import warn
from tunnelprobe.files import fingerprint
from tunnelprobe.probes.memory import Shape, batch_size
from tunnelprobe.probes.sampling import Labelling, Sample
from tunnelprobe.probes.settings import LogisticOptions, SolverOptions, describe, solver_identity
from tunnelprobe.probes.store import Record, Store


@dataclass(frozen=True, eq=False)
class Layer:
    """One layer of one dataset."""

    name: str
    splits: dict[str, StoredFeatures]
    labelling: Labelling


@dataclass(frozen=True, eq=False)
class Task:
    """One probe. `row` is what the table says of it before it is solved."""

    layer: Layer
    options: SolverOptions
    sample: Sample
    seed: int
    key: str
    row: Record
    store: Store | None = None

    @cached_property
    def shape(self) -> Shape:
        splits = self.layer.splits
        return Shape(
            n_train=len(self.sample.train),
            n_val=splits["val"].shape[0] if "val" in splits else 0,
            n_test=splits["test"].shape[0],
            width=splits["train"].shape[1],
            n_classes=len(self.layer.labelling.classes),
            stored_bytes=max(features.dtype.itemsize for features in splits.values()),
            chunk_rows=splits["train"].block_rows,
            columns=max(1, self.sample.n_folds) if isinstance(self.options, LogisticOptions) else 1,
        )

    @property
    def batch_key(self) -> tuple[object, ...]:
        """Tasks that agree in this can be solved together."""
        return self.shape, self.sample.n_folds, self.sample.n_held, self.options


@dataclass(frozen=True)
class BatchPlan:
    """The tasks of each matrix of a batch."""

    matrices: list[list[Task]]

    @property
    def tasks(self) -> list[Task]:
        return [task for own in self.matrices for task in own]

    @property
    def options(self) -> SolverOptions:
        return self.matrices[0][0].options

    @property
    def shape(self) -> Shape:
        first = self.matrices[0][0].shape
        return replace(first, columns=first.columns * len(self.matrices[0]))


def plan_batches(tasks: Sequence[Task], device_type: str, most: int | None = None) -> list[BatchPlan]:
    """Batches of at most `most` tasks. Logistic probes on all rows of a layer share one matrix."""
    most, shared = most or len(tasks), defaultdict(list)
    for task in tasks:
        sharing = isinstance(task.options, LogisticOptions) and task.row["shots"] is None
        shared[(task.layer, task.batch_key) if sharing else task].append(task)
    alike = defaultdict(list)
    for own in shared.values():
        for start in range(0, len(own), most):
            alike[own[0].batch_key, len(own[start : start + most])].append(own[start : start + most])
    plans = []
    for (_, each), matrices in alike.items():
        size = min(batch_size(BatchPlan(matrices).shape, device_type), most // each)
        plans += [BatchPlan(matrices[start : start + size]) for start in range(0, len(matrices), size)]
    return plans


def list_tasks(
    cache: Cache,
    dataset_name: str,
    layers: Sequence[str],
    solvers: Sequence[SolverOptions],
    shots: Sequence[int | None],
    seeds: int,
) -> Iterator[Task]:
    dataset = cache.dataset(dataset_name)
    labelling = Labelling(dataset)
    counts = [len(rows) for rows in labelling.members]
    if short := sum(count < max(number or 0 for number in shots) for count in counts):
        message = (
            f"{dataset.path}: {short} classes have fewer rows than --shots asks for, and give all they have."
        )
        warn(message)
    for index, name in enumerate(cache.layers, start=1):
        if name not in layers:
            continue
        splits = {split: dataset.split(split).features(name) for split in labelling.labels}
        layer = Layer(f'The layer "{name}" of {dataset.path}', splits, labelling)
        content = {split: features.fingerprint for split, features in splits.items()}
        for options, number, seed in product(solvers, shots, range(seeds)):
            folds = options.inner_folds if isinstance(options, LogisticOptions) else None
            sample = labelling.sample(number, seed, folds)
            inputs = [content, labelling.classes, sample.fingerprint, seed]
            key = fingerprint([solver_identity(options), inputs])
            row = {
                "backbone": cache.backbone,
                "dataset": dataset_name,
                "layer": name,
                "layer_index": index,
                "n_features": splits["train"].shape[1],
                "n_classes": len(labelling.classes),
                "n_train": len(sample.train),
                "n_test": splits["test"].shape[0],
                "solver": options.name,
                "shots": number,
                "seed": seed,
                "settings": describe(options),
                "id_dataset": cache.id_dataset,
                "last_layer": cache.last_layer,
                "n_layers": len(cache.layers),
                "backbone_id": cache.identity,
                "probe_key": key,
            }
            yield Task(layer, options, sample, seed, key, row)


def group_jobs(tasks: Sequence[Task], device_type: str) -> list[list[Task]]:
    """A job has all tasks of as many equal-shaped layers as fill a batch. The largest job comes first."""
    by_layer: dict[Layer, list[Task]] = defaultdict(list)
    for task in tasks:
        by_layer[task.layer].append(task)
    alike: dict[tuple[object, ...], list[list[Task]]] = defaultdict(list)
    for own in by_layer.values():
        alike[tuple(task.batch_key for task in own)].append(own)
    jobs = []
    for layers in alike.values():
        largest = max(plan_batches(layers[0], device_type), key=lambda plan: plan.shape.n_train)
        most = max(1, batch_size(largest.shape, device_type) // len(largest.matrices))
        count = -(-len(layers) // most)
        for number in range(count):
            chosen = layers[number * len(layers) // count : (number + 1) * len(layers) // count]
            jobs.append([task for own in chosen for task in own])

    def work(job: list[Task]) -> int:
        return sum(task.row["n_train"] * task.row["n_features"] * task.row["n_classes"] for task in job)

    return sorted(jobs, key=work, reverse=True)

"""The probes that a call of `fit` asks for, grouped into jobs that share a read of their layers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from tunnelprobe.cache.reading import Cache, StoredFeatures
from tunnelprobe.errors import warn
from tunnelprobe.files import fingerprint
from tunnelprobe.probes.memory import Shape, batch_size
from tunnelprobe.probes.options import SolverOptions
from tunnelprobe.probes.sampling import Labelling, Sample
from tunnelprobe.probes.store import Record

# Part of every key. Raise it when a solver's results change, so that kept ones are fitted again.
SOLVER_REVISION = 1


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

    @property
    def shape(self) -> Shape:
        splits = self.layer.splits
        return Shape(
            n_train=len(self.sample.train),
            n_other=sum(features.shape[0] for name, features in splits.items() if name != "train"),
            width=splits["train"].shape[1],
            n_classes=len(self.layer.labelling.classes),
            stored_bytes=max(features.dtype.itemsize for features in splits.values()),
            chunk_rows=splits["train"].block_rows,
        )

    @property
    def batch_key(self) -> tuple[object, ...]:
        """Tasks that agree in this can be solved together."""
        return self.shape, len(self.sample.held), self.row["n_test"], self.options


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
            sample = labelling.sample(number, seed)
            inputs = [content, labelling.classes, sample.fingerprint, seed]
            key = fingerprint([SOLVER_REVISION, options.name, repr(options), inputs])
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
                "settings": options.settings,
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
    for keys, layers in alike.items():
        largest = max(layers[0], key=lambda task: len(task.sample.train))
        most = max(1, batch_size(largest.shape, device_type) // keys.count(largest.batch_key))
        count = -(-len(layers) // most)
        for number in range(count):
            chosen = layers[number * len(layers) // count : (number + 1) * len(layers) // count]
            jobs.append([task for own in chosen for task in own])

    def work(job: list[Task]) -> int:
        return sum(task.row["n_train"] * task.row["n_features"] * task.row["n_classes"] for task in job)

    return sorted(jobs, key=work, reverse=True)

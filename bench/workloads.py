"""The synthetic caches on which `bench probes` is timed.

Their features are like a real network's: rectified, correlated, and with a power-law spectrum. A workload is
the same on every run, bit for bit, so that times from different versions can be compared.
"""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunnelprobe.cache.importing import import_features
from tunnelprobe.probes.solvers.options import DEFAULT_GRID

DEFAULT_SIGNALS = (0.8, 1.5)

_BLOCK_ROWS = 8192  # how many rows are generated at a time
_MOST_LATENT_DIMENSIONS = 512
_SPECTRUM_EXPONENT = -0.55  # the k-th latent direction has a strength of k to this power
_CLASS_EXPONENT = 0.7  # classes differ along a direction by its strength to this power
_FEATURE_NOISE = 0.15  # the deviation of the noise that each feature gets independently


@dataclass(frozen=True)
class Search:
    """What is fitted on each layer, by us and by the peers."""

    grid: tuple[float, ...] = DEFAULT_GRID  # the penalties, strongest first
    shots: int | None = None
    seeds: int = 1
    folds: int | None = None  # if given, cross-validate every penalty, however many rows there are
    n_targets: int = 0  # if not 0, predict this many two-class attributes in place of the classes

    def target_options(self) -> dict[str, Any]:
        """Return the options of `fit` that name the targets. There are none for the classes."""
        if not self.n_targets:
            return {}
        return {"target": [_attribute_name(index) for index in range(self.n_targets)], "task": "classes"}


@dataclass(frozen=True)
class Workload:
    """The sizes of a synthetic dataset and its layers, and what to fit on them."""

    widths: tuple[int, ...]  # the number of features in each layer
    n_train: int
    n_test: int
    n_classes: int
    signals: tuple[float, float] = DEFAULT_SIGNALS  # the `signal` of a cache's first layer and of its last
    search: Search = Search()
    layers_per_cache: int = 50


_RESNET = Workload((256, 256, 256, 512, 512, 1024, 1024, 2048, 2048), 10_000, 2_000, 100)
_NINE_PENALTIES = (1.0, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4)

WORKLOADS = {
    "resnet": _RESNET,
    "small": Workload((192,) * 1000, 2_000, 500, 10),
    "wide": Workload((4096,) * 32, 5_000, 1_000, 2, (0.4, 0.8)),
    "heads": Workload((128,) * 1024, 2_000, 500, 2, (0.1, 0.8), layers_per_cache=1024),
    "scaling": Workload((1024, 1024), 20_000, 2_000, 100),
    "folds": Workload((1024,), 10_000, 2_000, 2, (0.4, 0.6), Search(_NINE_PENALTIES, folds=5)),
    "targets": Workload((1024,), 10_000, 2_000, 100, (1.5, 1.5), Search(n_targets=50)),
    "few-shot": replace(_RESNET, search=Search(shots=5, seeds=10)),
    "many-classes": Workload((1024,), 100_000, 10_000, 1_000, (1.4, 1.6)),
}


def write_workload(workload: Workload, folder: Path) -> list[Path]:
    """Write a workload as caches, and return their paths."""
    train_labels = sorted_labels(workload.n_train, workload.n_classes)
    test_labels = sorted_labels(workload.n_test, workload.n_classes)
    labels = np.concatenate([train_labels, test_labels])
    attributes = _draw_attributes(workload.n_classes, workload.search.n_targets)

    paths: list[Path] = []
    for first_layer in range(0, len(workload.widths), workload.layers_per_cache):
        widths = workload.widths[first_layer : first_layer + workload.layers_per_cache]
        signals = np.linspace(*workload.signals, len(widths)).tolist()
        arrays: dict[str, NDArray[Any]] = {"labels": labels}
        for name, of_classes in attributes.items():
            arrays[name] = of_classes[labels]
        for layer, (width, signal) in enumerate(zip(widths, signals, strict=True), start=first_layer):
            arrays[f"layer{layer}"] = make_features(labels, width, signal, seed=layer)
        path = folder / f"backbone{len(paths)}.zarr"
        import_arrays(path, "synthetic", arrays, workload.n_train)
        paths.append(path)
    return paths


def import_arrays(cache: Path, dataset: str, arrays: dict[str, NDArray[Any]], n_train: int) -> None:
    """Add a dataset to a cache. The first `n_train` rows of each array are train, and the others are test."""
    train = {name: array[:n_train] for name, array in arrays.items()}
    test = {name: array[n_train:] for name, array in arrays.items()}
    import_features(cache, dataset, train=train, test=test)


def sorted_labels(n_rows: int, n_classes: int) -> NDArray[np.int64]:
    """Return the labels of balanced classes, sorted as those of a folder of images are."""
    return np.sort(np.arange(n_rows) % n_classes)


def make_features(labels: NDArray[np.int64], width: int, signal: float, seed: int) -> NDArray[np.float16]:
    """Return a layer's features for these labels, with the shape (rows, width).

    A row is its class's mean plus noise in a latent space, which is then mixed into features and rectified.
    `signal` is the spread of the class means over that of the noise. The same seed gives the same class
    means, whatever the rows.
    """
    random = np.random.default_rng(seed)
    n_classes = int(labels.max()) + 1
    n_latent = min(width, _MOST_LATENT_DIMENSIONS)
    strength = np.arange(1, n_latent + 1, dtype=np.float32) ** _SPECTRUM_EXPONENT
    unit_strength = strength / np.linalg.norm(strength)
    mixing = random.standard_normal((n_latent, width), np.float32) * unit_strength[:, None]
    # Classes differ mostly along the strong directions.
    means = random.standard_normal((n_classes, n_latent), np.float32) * signal * strength**_CLASS_EXPONENT
    shift = random.normal(0.3, 0.5, width)
    scale = random.lognormal(0, 0.7, width)

    features = np.empty((len(labels), width), np.float16)
    for start in range(0, len(labels), _BLOCK_ROWS):
        block = slice(start, start + _BLOCK_ROWS)
        row_means = means[labels[block]]
        latent = row_means + random.standard_normal(row_means.shape, np.float32)
        mixed = latent @ mixing
        mixed += _FEATURE_NOISE * random.standard_normal(mixed.shape, np.float32) + shift
        features[block] = np.maximum(mixed, 0) * scale
    return features


def _draw_attributes(n_classes: int, n_attributes: int) -> dict[str, NDArray[np.int64]]:
    """Return each attribute's value, 0 or 1, for each class.

    As with the traits of a set of species, the first attribute belongs to half of the classes, and the last
    to a tenth.
    """
    random = np.random.default_rng(0)
    n_classes_with = np.ceil(np.linspace(0.5, 0.1, n_attributes) * n_classes)
    shuffled = random.random((n_classes, n_attributes)).argsort(0)
    values = (shuffled < n_classes_with).astype(np.int64)
    return {_attribute_name(index): values[:, index] for index in range(n_attributes)}


def _attribute_name(index: int) -> str:
    return f"attribute_{index}"

"""Made-up features that are like real ones: rectified, correlated, with a power-law spectrum."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunnelprobe.cache.importing import import_features
from tunnelprobe.probes.settings import DEFAULT_GRID

_LAYERS_A_CACHE = 50
_BLOCK_ROWS = 8192


@dataclass(frozen=True)
class Search:
    """What is fitted on each layer."""

    grid: tuple[float, ...] = DEFAULT_GRID  # strongest first
    shots: int | None = None
    seeds: int = 1
    folds: int | None = None  # cross-validate every penalty, however many rows there are
    targets: int = 0  # two-class attributes, in place of the classes


@dataclass(frozen=True)
class Workload:
    widths: tuple[int, ...]
    n_train: int
    n_test: int
    n_classes: int
    signals: tuple[float, float] = (0.8, 1.5)  # of a cache's first and last layer
    search: Search = Search()


_RESNET = Workload((256, 256, 256, 512, 512, 1024, 1024, 2048, 2048), 10_000, 2_000, 100)
_NINE_PENALTIES = (1.0, 0.3, 0.1, 0.03, 0.01, 3e-3, 1e-3, 3e-4, 1e-4)

WORKLOADS = {
    "resnet": _RESNET,
    "small": Workload((192,) * 1000, 2_000, 500, 10),
    "wide": Workload((4096,) * 32, 5_000, 1_000, 2, (0.4, 0.8)),
    "scaling": Workload((1024, 1024), 20_000, 2_000, 100),
    "folds": Workload((1024,), 10_000, 2_000, 2, (0.4, 0.6), Search(_NINE_PENALTIES, folds=5)),
    "targets": Workload((1024,), 10_000, 2_000, 100, (1.5, 1.5), Search(targets=50)),
    "few-shot": replace(_RESNET, search=Search(shots=5, seeds=10)),
    "many-classes": Workload((1024,), 100_000, 10_000, 1_000, (1.4, 1.6)),
}


def target_options(targets: int) -> dict[str, Any]:
    """The options of `fit` for the first of a workload's attributes."""
    return {"target": [f"attribute_{n}" for n in range(targets)], "task": "classes"} if targets else {}


def make_features(labels: NDArray[np.int64], width: int, signal: float, seed: int) -> NDArray[np.float16]:
    """The same seed gives the same classes whatever the rows. `signal` is their spread over the noise's."""
    random = np.random.default_rng(seed)
    latent = min(width, 512)
    strength = np.arange(1, latent + 1, dtype=np.float32) ** -0.55
    mixing = (
        random.standard_normal((latent, width), np.float32) * (strength / np.linalg.norm(strength))[:, None]
    )
    # Classes differ mostly along the strong directions.
    means = random.standard_normal((int(labels.max()) + 1, latent), np.float32) * signal * strength**0.7
    shift, scale = random.normal(0.3, 0.5, width), random.lognormal(0, 0.7, width)
    features = np.empty((len(labels), width), np.float16)
    for start in range(0, len(labels), _BLOCK_ROWS):
        own = labels[start : start + _BLOCK_ROWS]
        mixed = (means[own] + random.standard_normal((len(own), latent), np.float32)) @ mixing
        mixed += 0.15 * random.standard_normal(mixed.shape, np.float32) + shift
        features[start : start + _BLOCK_ROWS] = np.maximum(mixed, 0) * scale
    return features


def sorted_labels(n_rows: int, n_classes: int) -> NDArray[np.int64]:
    """Return even classes, sorted as a folder's are."""
    return np.sort(np.arange(n_rows) % n_classes)


def write_workload(workload: Workload, folder: Path) -> list[Path]:
    """Write caches of up to 50 layers, and return their paths."""
    train = sorted_labels(workload.n_train, workload.n_classes)
    test = sorted_labels(workload.n_test, workload.n_classes)
    # As in a set of species with traits: each attribute belongs to 10% to 50% of the classes.
    random, count = np.random.default_rng(0), workload.search.targets
    shares = np.linspace(0.5, 0.1, count)
    traits = random.random((workload.n_classes, count)).argsort(0) < np.ceil(shares * workload.n_classes)
    given = [
        {"labels": labels} | {f"attribute_{n}": traits[labels, n].astype(np.int64) for n in range(count)}
        for labels in (train, test)
    ]
    paths: list[Path] = []
    for first in range(0, len(workload.widths), _LAYERS_A_CACHE):
        widths = workload.widths[first : first + _LAYERS_A_CACHE]
        signals = np.linspace(*workload.signals, len(widths))
        layers = {
            f"layer{first + index}": make_features(
                np.concatenate([train, test]), width, signal, first + index
            )
            for index, (width, signal) in enumerate(zip(widths, signals.tolist(), strict=True))
        }
        paths.append(folder / f"backbone{len(paths)}.zarr")
        import_features(
            paths[-1],
            "synthetic",
            train=given[0] | {name: rows[: len(train)] for name, rows in layers.items()},
            test=given[1] | {name: rows[len(train) :] for name, rows in layers.items()},
        )
    return paths

"""Made-up features with the widths and sizes of Harun et al. 2024: 956 layers, each probed on 9 datasets."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tunnelprobe.bench.workloads import make_features, sorted_labels
from tunnelprobe.cache.importing import import_features
from tunnelprobe.cache.writing import check_space


class Sizes(NamedTuple):
    n_classes: int
    n_train: int
    n_test: int


_DATASETS = {
    "imagenet100": Sizes(100, 126_689, 5_000),
    "cifar100": Sizes(100, 50_000, 10_000),
    "cifar10": Sizes(10, 50_000, 10_000),
    "ninco": Sizes(64, 4_702, 1_176),
    "imagenet_r": Sizes(200, 24_000, 6_000),
    "cub200": Sizes(200, 5_994, 5_794),
    "aircraft": Sizes(100, 6_667, 3_333),
    "flowers102": Sizes(102, 1_020, 1_020),
    "pets": Sizes(37, 3_680, 3_669),
    "stl10": Sizes(10, 5_000, 8_000),
}
# Subsets of ImageNet-100, by their classes and their images a class.
_SUBSETS = {
    f"c{classes}_s{each}": Sizes(classes, classes * each, classes * 50)
    for classes, each in ((10, 1000), (50, 200), (100, 100), (100, 200), (100, 500), (100, 700))
}
_ALWAYS_OOD = ("ninco", "imagenet_r", "cub200", "aircraft", "flowers102", "pets", "stl10")


def _widths(*counts: int) -> tuple[int, ...]:
    """Return the widths of a CNN's layers, from how many it has with 64, 128, 256 and 512 channels."""
    return tuple(np.repeat([256, 512, 1024, 2048], counts).tolist())


_VGG_11 = _widths(2, 2, 2, 4)
_VGG_17 = _widths(2, 2, 4, 8)
# The widths of the layers, the dataset that they were trained on, and how many backbones are like that.
_BACKBONES = [
    (_VGG_11, "imagenet100", 6),
    (_VGG_17, "imagenet100", 10),
    ((12, *_widths(5, 4, 4, 3)), "imagenet100", 8),
    ((12, *_widths(7, 8, 12, 5)), "imagenet100", 4),
    ((192,) * 12, "imagenet100", 4),
    ((192,) * 18, "imagenet100", 8),
    *((_VGG_11, subset, 2) for subset in _SUBSETS),
    *((widths, "cifar100", 4) for widths in (_VGG_11, _VGG_17)),
    *((widths, "cifar10", 2) for widths in (_VGG_11, _VGG_17)),
]
_SIGNALS = (0.8, 1.5)  # of a backbone's first and last layer


@dataclass(frozen=True)
class PaperLayer:
    backbone: int
    name: str
    width: int
    signal: float
    datasets: dict[str, Sizes]

    @property
    def n_bytes(self) -> int:
        return 2 * self.width * sum(sizes.n_train + sizes.n_test for sizes in self.datasets.values())


def _all_layers() -> Iterator[PaperLayer]:
    backbones = [(widths, trained_on) for widths, trained_on, count in _BACKBONES for _ in range(count)]
    for number, (widths, trained_on) in enumerate(backbones):
        names = [trained_on, "cifar10" if trained_on == "cifar100" else "cifar100", *_ALWAYS_OOD]
        datasets = {name: (_DATASETS | _SUBSETS)[name] for name in names}
        signals = np.linspace(*_SIGNALS, len(widths)).tolist()
        for depth, (width, signal) in enumerate(zip(widths, signals, strict=True)):
            yield PaperLayer(number, f"layer{depth}", width, signal, datasets)


def paper_layers(scale: float) -> list[PaperLayer]:
    """Return this share of the paper's layers, spread evenly over their sizes. Each keeps all its rows."""
    layers = sorted(_all_layers(), key=lambda layer: layer.n_bytes)
    count = max(1, round(scale * len(layers)))
    return [layers[(2 * number + 1) * len(layers) // (2 * count)] for number in range(count)]


def write_paper(scale: float, folder: Path) -> list[Path]:
    """Write a cache for each backbone that has any layer at this scale, and return their paths."""
    layers = paper_layers(scale)
    check_space(folder, sum(layer.n_bytes for layer in layers), "Give a smaller --scale, or set TMPDIR.")
    paths = []
    for backbone in sorted({layer.backbone for layer in layers}):
        chosen = [layer for layer in layers if layer.backbone == backbone]
        paths.append(folder / f"backbone{backbone}.zarr")
        for number, (dataset, sizes) in enumerate(chosen[0].datasets.items()):
            train: dict[str, Any] = {"labels": sorted_labels(sizes.n_train, sizes.n_classes)}
            test: dict[str, Any] = {"labels": sorted_labels(sizes.n_test, sizes.n_classes)}
            labels = np.concatenate([train["labels"], test["labels"]])
            for place, layer in enumerate(sorted(chosen, key=lambda layer: layer.signal)):
                seed = 1000 * backbone + 10 * place + number
                features = make_features(labels, layer.width, layer.signal, seed)
                train[layer.name], test[layer.name] = np.split(features, [sizes.n_train])
            import_features(paths[-1], dataset, train=train, test=test)
    return paths

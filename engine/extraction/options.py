"""The choices of one extraction, and the backbone and datasets that they lead to."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from tunnelprobe.backbones.layers import LayerPlan, plan_layers
from tunnelprobe.backbones.loading import Backbone, load_backbone
from tunnelprobe.cache.stores import check_store
from tunnelprobe.data.dataset import ImageDataset
from tunnelprobe.data.preprocessing import Preprocessing
from tunnelprobe.data.sources import Source, open_dataset
from tunnelprobe.errors import InputError
from tunnelprobe.files import PathLike

_CIFAR_STATISTICS = {
    "cifar10": ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2615)),
    "cifar100": ((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)),
}
_CIFAR_SIDE = 32
_BATCH_PIXELS = {"cpu": 16 * 224**2, "cuda": 256 * 224**2}
_MAX_BATCH = {"cpu": 128, "cuda": 1024}


@dataclass(frozen=True)
class ModelOptions:
    """All that another process needs to make the same backbone."""

    model: Any
    weights: PathLike | None
    random_init: bool
    seed: int
    size: int | None
    crop_pct: float | None
    layers: str | Sequence[str]
    pool: str
    layout: str | None
    protocol: str | None

    def load(self) -> tuple[Backbone, LayerPlan]:
        backbone = load_backbone(
            self.model,
            weights=self.weights,
            random_init=self.random_init,
            seed=self.seed,
            size=self.size,
            crop_pct=self.crop_pct,
            protocol=self.protocol,
        )
        plan = plan_layers(
            backbone, layers=self.layers, pool=self.pool, layout=self.layout, protocol=self.protocol
        )
        return backbone, plan


@dataclass(frozen=True)
class DataOptions:
    """All that another process needs to list the same images."""

    source: Source
    per_class: int | None
    classes: int | str | Sequence[str] | None
    seed: int
    protocol: str | None

    def open(self) -> ImageDataset:
        return open_dataset(
            self.source,
            per_class=self.per_class,
            classes=self.classes,
            seed=self.seed,
            protocol=self.protocol,
        )


@dataclass(frozen=True)
class RunOptions:
    batch_size: int | None
    loader: str
    device: str
    precision: str
    compile: bool
    store: str
    on_error: str

    def __post_init__(self) -> None:
        check_store(self.store)
        for flag, value, choices in (
            ("--loader", self.loader, ("auto", "dali", "torch")),
            ("--precision", self.precision, ("float32", "bfloat16")),
            ("--on-error", self.on_error, ("stop", "skip")),
        ):
            if value not in choices:
                raise InputError(f"{flag} {value} is not a choice. Use {' or '.join(choices)}.")
        if self.batch_size is not None and self.batch_size < 1:
            raise InputError(f"--batch-size {self.batch_size} is too small. Give 1 or more.")


def default_batch_size(size: int, device: torch.device) -> int:
    """A power of two, so that batches tile shards. A CPU is fastest when activations stay in its caches."""
    images = max(1, min(_MAX_BATCH[device.type], _BATCH_PIXELS[device.type] // size**2))
    return 1 << (images.bit_length() - 1)


def dataset_preprocessing(
    base: Preprocessing, kind: str, *, protocol: str | None, family: str | None
) -> Preprocessing:
    """The paper's CNN code gives CIFAR its own statistics and, at 32 px, neither resizes nor crops it."""
    statistics = _CIFAR_STATISTICS.get(kind)
    if protocol != "paper" or family != "cnn" or statistics is None:
        return base
    resize = base.size if base.size == _CIFAR_SIDE else base.resize
    return replace(base, resize=resize, mean=statistics[0], std=statistics[1])

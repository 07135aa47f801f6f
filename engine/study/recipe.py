"""How a backbone is trained: the options of `train`, with the paper's values for those left out."""

import math
from dataclasses import dataclass

from tunnelprobe.backbones.paper import Architecture, parse_architecture
from tunnelprobe.data.preprocessing import Preprocessing, paper_preprocessing
from tunnelprobe.errors import InputError, suggest

LABEL_SMOOTHING = 0.1
_PRECISIONS = ("auto", "float32", "bfloat16", "float16")
_AUGMENTED_EPOCHS = {"resnet-18": 80, "vit-t": 40, "vit-t+": 60}


@dataclass(frozen=True)
class Recipe:
    """Everything but the images that decides a trained backbone's weights."""

    architecture: Architecture
    preprocessing: Preprocessing
    augment: bool
    epochs: int
    lr: float
    batch_size: int
    weight_decay: float
    warmup_epochs: float
    keep: str
    precision: str
    seed: int

    def rate(self, epoch: float) -> float:
        """The learning rate after a fractional number of epochs: a linear warm-up, then a cosine."""
        start, end = (1e-6, 1e-5) if self.architecture.kind == "vit" else (self.lr / 100, 0.0)
        start, end = min(start, self.lr), min(end, self.lr)
        if epoch < self.warmup_epochs:
            return start + (self.lr - start) * epoch / self.warmup_epochs
        share = (epoch - self.warmup_epochs) / (self.epochs - self.warmup_epochs)
        return end + (self.lr - end) * (1 + math.cos(math.pi * share)) / 2


def _require(holds: bool, option: str, value: object, remedy: str) -> None:
    if not holds:
        raise InputError(f"--{option} {value} cannot be used. {remedy}")


def make_recipe(
    model: str,
    *,
    cifar: bool = False,
    subset: bool = False,
    size: int = 32,
    crop_pct: float | None = None,
    augment: bool = False,
    width: float | None = None,
    depth: int | None = None,
    stem: int | None = None,
    spatial_reduction: float | None = None,
    epochs: int | None = None,
    lr: float | None = None,
    batch_size: int | None = None,
    weight_decay: float = 0.05,
    warmup_epochs: float | None = None,
    keep: str = "best",
    precision: str = "auto",
    seed: int = 0,
) -> Recipe:
    """Check the options and fill in the paper's, some of which depend on the data being CIFAR or a subset."""
    _require(model.startswith("paper:"), "model", model, "`train` takes paper: models, like paper:vggm-11.")
    architecture = parse_architecture(
        model, width=width, depth=depth, stem=stem, spatial_reduction=spatial_reduction
    )
    preprocessing = paper_preprocessing(size).resized(crop_pct=crop_pct)
    if architecture.kind == "vit":
        _require(size % architecture.stem == 0, "size", size, f"Give a multiple of {architecture.stem}.")
    if epochs is None:
        short_vgg = architecture.kind == "vggm" and architecture.depth == 11 and cifar
        epochs = _AUGMENTED_EPOCHS.get(architecture.name, 70 if short_vgg else 100) if augment else 100
    vgg_rate = 8e-3 if subset else 1e-2 if cifar else 6e-3
    recipe = Recipe(
        architecture,
        preprocessing,
        bool(augment),
        epochs,
        float({"vggm": vgg_rate, "resnet": 1e-2, "vit": 8e-4}[architecture.kind] if lr is None else lr),
        (96 if architecture.kind == "vit" else 512) if batch_size is None else batch_size,
        float(weight_decay),
        float(min(5, epochs / 5) if warmup_epochs is None else warmup_epochs),
        keep,
        precision,
        seed,
    )
    _require(epochs >= 1, "epochs", epochs, "Give 1 or more.")
    _require(0 < recipe.lr < math.inf, "lr", lr, "Give a number above 0, like 0.01.")
    _require(recipe.batch_size >= 2, "batch-size", batch_size, "BatchNorm needs 2 or more.")
    _require(0 <= weight_decay < math.inf, "weight-decay", weight_decay, "Give 0 or more.")
    _require(0 <= recipe.warmup_epochs < epochs, "warmup-epochs", warmup_epochs, f"Give 0 to under {epochs}.")
    _require(keep in ("best", "last"), "keep", keep, "Use best or last.")
    _require(precision in _PRECISIONS, "precision", precision, suggest(precision, _PRECISIONS))
    _require(0 <= seed < 2**32, "seed", seed, "Give a whole number from 0 to 4294967295.")
    return recipe

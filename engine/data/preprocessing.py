"""How an image becomes a backbone's input: resize, centre crop, normalise."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from tunnelprobe.data.input_options import MAX_SIZE
from tunnelprobe.errors import InputError
from tunnelprobe.identity import identity
from tunnelprobe.protocols import Conventions

if TYPE_CHECKING:
    import torch

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
INTERPOLATIONS = ("bicubic", "bilinear", "nearest", "lanczos", "box", "hamming")
_CIFAR_STATISTICS = {
    "cifar10": ((0.4914, 0.4822, 0.4465), (0.2470, 0.2435, 0.2615)),
    "cifar100": ((0.5071, 0.4867, 0.4408), (0.2675, 0.2565, 0.2761)),
}
_CIFAR_SIDE = 32


@dataclass(frozen=True)
class Geometry:
    """The size that one image is resized to, and the corner of the square cropped from that."""

    height: int
    width: int
    top: int
    left: int


@dataclass(frozen=True)
class Preprocessing:
    """Resize the shorter side (with `squash`, both sides) to `resize`, then crop the centre to `size`.

    Where the centre falls on half a pixel, torchvision rounds to even and transformers down (`floor_crop`).
    """

    size: int
    resize: int
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]
    squash: bool = False
    floor_crop: bool = False

    def __post_init__(self) -> None:
        if not 1 <= self.size <= MAX_SIZE:
            raise InputError(f"--size {self.size} is out of range. Give a side of 1 to {MAX_SIZE} pixels.")
        if self.resize < self.size:
            raise InputError(
                f"A crop of {self.size} px does not fit in an image resized to {self.resize} px. "
                "Give a --crop-pct of at most 1."
            )
        if self.interpolation not in INTERPOLATIONS:
            raise InputError(
                f"The interpolation {self.interpolation!r} is unknown. Use {', '.join(INTERPOLATIONS)}."
            )
        if len(self.mean) != 3 or len(self.std) != 3 or min(self.std) <= 0:
            raise InputError(
                f"Normalisation needs three means and three positive deviations, "
                f"not {self.mean} and {self.std}."
            )

    def to_json(self) -> dict[str, Any]:
        return identity(self)

    @classmethod
    def from_json(cls, value: Mapping[str, Any]) -> Preprocessing:
        tuples = {name: tuple(one) for name, one in value.items() if isinstance(one, list)}
        return cls(**{**value, **tuples})

    def resized(self, size: int | None = None, crop_pct: float | None = None) -> Preprocessing:
        """The same recipe at another input size, or with another share of the side kept by the crop."""
        size = self.size if size is None else size
        if crop_pct is None:
            return replace(self, size=size, resize=size * self.resize // self.size)
        if not 0.1 <= crop_pct <= 1:
            raise InputError(
                f"--crop-pct {crop_pct} is out of range. Give a fraction from 0.1 to 1, like 0.875."
            )
        return replace(self, size=size, resize=math.floor(size / crop_pct))

    def geometry(self, height: int, width: int) -> Geometry:
        """The long side is floored, as in every library."""
        if self.squash:
            height = width = self.resize
        else:
            shorter = min(height, width)
            height, width = self.resize * height // shorter, self.resize * width // shorter
        rounded = math.floor if self.floor_crop else round
        return Geometry(height, width, rounded((height - self.size) / 2), rounded((width - self.size) / 2))


def paper_preprocessing(size: int) -> Preprocessing:
    """The paper's transform: bicubic, a 224/256 centre crop, ImageNet's statistics."""
    return Preprocessing(size, size * 256 // 224, "bicubic", IMAGENET_MEAN, IMAGENET_STD)


def dataset_preprocessing(
    base: Preprocessing, kind: str, conventions: Conventions, family: str | None
) -> Preprocessing:
    """The paper's CNN code gives CIFAR its own statistics and, at 32 px, neither resizes nor crops it."""
    statistics = _CIFAR_STATISTICS.get(kind)
    if not conventions.cifar_statistics or family != "cnn" or statistics is None:
        return base
    resize = base.size if base.size == _CIFAR_SIDE else base.resize
    return replace(base, resize=resize, mean=statistics[0], std=statistics[1])


def normalize(pixels: torch.Tensor, preprocessing: Preprocessing) -> torch.Tensor:
    """uint8 NCHW to normalised float32, on the same device and in the same memory format."""
    import torch

    # A whole row of each statistic: broadcasting three values over channels-last memory does not vectorise.
    statistics = 255 * torch.tensor([preprocessing.mean, preprocessing.std], dtype=torch.float32)
    rows = statistics.view(2, 1, 1, 3).repeat(1, 1, pixels.shape[-1], 1)
    mean, std = rows.to(pixels.device, non_blocking=True).permute(0, 3, 1, 2)  # no wait for a running pass
    return pixels.to(torch.float32, copy=True).sub_(mean).div_(std)

"""What every source of models has in common.

A source, such as timm or a user's factory, is a function from a `ModelRequest` to a `BuiltModel`. The
helpers here draw random weights, and word a library's failure.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tunnelprobe.data.images.preprocessing import Preprocessing
from tunnelprobe.data.modalities import IMAGE, Modality
from tunnelprobe.data.options import Size
from tunnelprobe.errors import Flag, InputError

_SCALE_NAMES = ("weight", "gamma", "scale", "lambda")  # how the name of a vector of scales begins
_RANDOM_WEIGHT_STD = 0.02  # as is usual for transformers


@dataclass(frozen=True)
class ModelRequest:
    """The model that a user asked for. Most fields are the options of the same name in `ModelOptions`."""

    spec: str
    weights: Path | None  # a file of weights, and never an adapter
    random_init: bool
    seed: int  # of any weights that are drawn
    size: Size | None
    channels: int | None = None
    weights_key: str | None = None
    model_arg: dict[str, Any] = field(default_factory=dict)
    adapter: Path | None = None  # a folder, whose adapter goes on top of the model's weights
    modality: str | None = None  # None leaves it to the model
    weights_size: Size | None = None
    shapes_only: bool = False  # True if random weights serve only to find the layers, and never for features

    @property
    def name(self) -> str:
        """The spec without its scheme, such as `resnet18` for `timm:resnet18`."""
        return self.spec.partition(":")[2]

    @property
    def pretrained(self) -> bool:
        """Whether the model is to keep the weights that its source gives it."""
        return self.weights is None and not self.random_init

    @property
    def weights_origin(self) -> str:
        """A phrase that tells people where the weights are to come from."""
        if self.random_init:
            return f"random, seed {self.seed}"
        return f"those of {self.spec}" if self.weights is None else self.weights.name


@dataclass(frozen=True)
class BuiltModel:
    """A module with its weights, and what its source knows about its input.

    Attributes:
        preprocessing: The model's way to prepare an image at its native size. None means the paper's.
        untrained: The parameters that the weights did not cover.
        variables: Facts about a backbone that `train` made, such as its depth.
        trained_classes: The classes that such a backbone has learnt.
        crop_pct: The share of a resized image that is kept, if the library keeps to it at any size.
        weights_origin: Where the weights came from, if there is more to say than the request does.
        implied_arguments: Arguments that we set, which enter the fingerprint like those of `model_arg`.
        caveat: Why the mean and deviation for its images may be wrong, unless the user gives them.
        repositories: Where its tokenizer or feature extractor may be found.
    """

    module: nn.Module
    preprocessing: Preprocessing | None = None
    untrained: tuple[str, ...] = ()
    variables: dict[str, Any] = field(default_factory=dict)
    trained_classes: tuple[str, ...] = ()
    crop_pct: float | None = None
    weights_origin: str = ""
    implied_arguments: dict[str, Any] = field(default_factory=dict)
    caveat: str = ""
    modality: Modality = IMAGE
    repositories: tuple[str, ...] = ()


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's CPU generator, and afterwards give it back the state that it had."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def set_channels(module: nn.Module, request: ModelRequest) -> nn.Module:
    """Make a network that is built only for RGB take the channels that were asked for, and return it.

    Its first convolution gets a new random kernel, whose outputs are as large as the old one's.
    """
    if request.channels is not None and request.channels != 3:
        first = next(part for part in module.modules() if isinstance(part, nn.Conv2d))
        kernel = torch.randn(first.out_channels, request.channels, *first.kernel_size)
        first.weight = nn.Parameter(kernel * first.weight.detach().std() * (3 / request.channels) ** 0.5)
        first.in_channels = request.channels
    return module


@torch.no_grad()
def reinitialise(module: nn.Module) -> None:
    """Replace every trained value in a module with a fresh one.

    Each part first gets the usual initial values, and then those of its initialiser, if it has one.
    """
    for part in module.modules():
        for name, parameter in part.named_parameters(recurse=False):
            if "bias" in name:
                parameter.zero_()
            elif parameter.squeeze().ndim <= 1 and name.startswith(_SCALE_NAMES):
                parameter.fill_(1)
            else:
                parameter.normal_(std=_RANDOM_WEIGHT_STD)
        for name, buffer in part.named_buffers(recurse=False):
            if name == "running_mean":
                buffer.fill_(0)
            elif name == "running_var":
                buffer.fill_(1)
        reset = getattr(part, "reset_parameters", None) or getattr(part, "_reset_parameters", None)
        if callable(reset):
            reset()


def loading_error(request: ModelRequest, error: Exception) -> InputError:
    """Return the error to raise when a library has failed to build or download a model."""
    cause = f"{type(error).__name__}: {first_line(error)}"
    parts: list[object] = [f"{request.spec} could not be loaded ({cause}). Check its name"]
    for option in ("model_arg", "size", "channels"):
        if getattr(request, option):
            parts += [", ", Flag(option)]
    if request.pretrained:
        parts += [" and the connection, or give ", Flag("weights"), " FILE or ", Flag("random_init")]
    return InputError(*parts, ".")


def first_line(error: Exception) -> str:
    """Return the first line of an error's message. A library's may go on for a page."""
    return str(error).strip().partition("\n")[0]

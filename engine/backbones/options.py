"""The options that choose a backbone, its weights and its layers."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Annotated

from tunnelprobe.data.input_options import InputOptions
from tunnelprobe.errors import Flag, InputError
from tunnelprobe.files import PathLike
from tunnelprobe.kinds import ANY, FLAG, NAMES, PATH, SEED, TEXT, Kind, require
from tunnelprobe.options import Option, ProtocolOptions

if TYPE_CHECKING:
    from tunnelprobe.backbones.backbone import Model

_POOLINGS = "auto|grid:N|mean|max|cls|patch-mean|both"
_POOLING = Kind(
    f"one of {_POOLINGS.replace('|', ', ')}, with N as in grid:2",
    _POOLINGS,
    lambda pool: require(re.fullmatch(_POOLINGS.replace("N", r"[1-9]\d{0,3}"), pool), pool),
)


@dataclass(frozen=True)
class ModelOptions(InputOptions):
    """All that another process needs to make the same backbone."""

    title = "Model"

    model: Annotated[
        "Model",
        Option(
            ANY.named("SPEC"),
            "timm:NAME, torchvision:NAME, hf:REPO, paper:NAME, FILE.py:factory, module:factory, "
            "or a folder that `train` wrote.",
            study=False,
        ),
    ]
    _: KW_ONLY
    weights: Annotated[PathLike | None, Option(PATH, "A checkpoint or safetensors file.", study=False)] = None
    random_init: Annotated[bool, Option(FLAG, "Untrained weights, as a control.", study=False)] = False
    init_seed: Annotated[
        int | None, Option(SEED, "Seeds the weights of --random-init. Default: --seed.", study=False)
    ] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weights is not None and self.random_init:
            raise InputError(
                Flag("weights"), " and ", Flag("random_init"), " contradict each other. Give one."
            )


@dataclass(frozen=True, kw_only=True)
class LayerOptions(ProtocolOptions):
    title = "Layers"

    layers: Annotated[
        str | Sequence[str],
        Option(
            NAMES.named("auto|convs|NAME,GLOB,..."),
            "auto is the stem and every block; NAME@input taps an input.",
        ),
    ] = "auto"
    pool: Annotated[
        str, Option(_POOLING, "auto is a 2×2 average for maps and the mean of patch tokens for transformers.")
    ] = "auto"
    layout: Annotated[
        str | None, Option(TEXT.named("AXES"), "The layers' axes, such as BHWC, where they are ambiguous.")
    ] = None

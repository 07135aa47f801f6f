"""The options that say how an example becomes a backbone's input."""

from dataclasses import dataclass
from typing import Annotated

from tunnelprobe.kinds import number, whole
from tunnelprobe.options import Option, ProtocolOptions

MAX_SIZE = 8192
SIDE = whole(1, MAX_SIZE).named("PX")


@dataclass(frozen=True, kw_only=True)
class CropOptions(ProtocolOptions):
    title = "Input"

    crop_pct: Annotated[
        float | None,
        Option(
            number("a fraction from 0.1 to 1, like 0.875", lambda share: 0.1 <= share <= 1),
            "The share of the side that the centre crop keeps; 1 keeps all.",
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class InputOptions(CropOptions):
    size: Annotated[int | None, Option(SIDE, "The input side. Default: the model's own.")] = None

"""The options that say how an example becomes a backbone's input."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from tunnelprobe.data.modalities import MODALITIES
from tunnelprobe.kinds import ANY, COUNT, POSITIVE, Kind, choice, number, require, several, whole
from tunnelprobe.options import Option, Options, ProtocolOptions

MAX_SIZE = 8192
SIDE = whole(1, MAX_SIZE).named("PX")
MAX_CHANNELS = 4096

Size = int | tuple[int, int]  # the side of a square, or else a height and a width


def sides(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def as_size(height: int, width: int) -> Size:
    return height if height == width else (height, width)


def size_text(size: Size) -> str:
    return str(size) if isinstance(size, int) else "×".join(map(str, size))


def _size(given: Any) -> Size:
    if isinstance(given, str):
        words = [int(word) for word in re.split("[xX×]", given)]
        given = words if words[1:] else words[0]
    height, width = given if isinstance(given, Sequence) else (given, given)
    return as_size(SIDE.read(height), SIDE.read(width))


def _colour(given: Any) -> tuple[int, ...]:
    if isinstance(given, str) and not given[:1].isdigit():
        from PIL.ImageColor import getrgb

        given = getrgb(given)
    levels = several(whole(0, 255), distinct=False).read(given)
    return tuple(require(len(levels) in (1, 3), levels * (3 // len(levels))))


_COLOUR = Kind("a colour, like white, #808080 or 255,0,0", "COLOUR", _colour, plural=True)
SIZE = Kind(f"a side of 1 to {MAX_SIZE:,} pixels, or height and width like 256x128", "PX|HxW", _size)
_MEANS = several(number("a number", lambda _: True), distinct=False).named("M,...")
_DEVIATIONS = several(POSITIVE, distinct=False).named("S,...")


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
    size: Annotated[
        Size | None,
        Option(SIZE, "The input's side, or its height and width. Default: the model's own."),
    ] = None
    channels: Annotated[
        int | None,
        Option(whole(1, MAX_CHANNELS), "The input's channels, read at full bit depth. Default: 8-bit RGB."),
    ] = None
    mean: Annotated[
        float | Sequence[float] | None,
        Option(_MEANS, "Subtracted from each channel, where white is 1. Default: the model's own."),
    ] = None
    std: Annotated[
        float | Sequence[float] | None, Option(_DEVIATIONS, "Then divides each channel, on the same scale.")
    ] = None
    white_level: Annotated[
        float | None,
        Option(POSITIVE, "The stored value that is white, like 4095 for 12 bits. Default: the type's own."),
    ] = None
    background: Annotated[
        str | Sequence[int] | None,
        Option(_COLOUR, "The colour behind transparent pixels. Default: alpha is dropped."),
    ] = None


@dataclass(frozen=True, kw_only=True)
class SequenceOptions(Options):
    title = "Input"

    modality: Annotated[
        str | None,
        Option(
            choice(*MODALITIES), "What a model with several towers reads, as text for CLIP. Default: its own."
        ),
    ] = None
    max_length: Annotated[
        int | None, Option(COUNT, "Cut texts to N tokens, or clips to N seconds. Default: the model's limit.")
    ] = None
    tokenizer: Annotated[
        Any,
        Option(ANY.named("REPO"), "For texts: a repository, a folder or, in Python, the tokenizer itself."),
    ] = None
    feature_extractor: Annotated[
        Any, Option(ANY.named("REPO"), "The same for clips. Default: the model's own.")
    ] = None

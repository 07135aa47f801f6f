"""The options that say how a source is read, and which of its rows are kept."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from tunnelprobe.kinds import COUNT, NAMES, SEED, Kind
from tunnelprobe.options import Option, ProtocolOptions


def _classes(given: Any) -> int | tuple[str, ...]:
    if isinstance(given, str) and given.isdecimal():
        given = int(given)
    found: int | tuple[str, ...] = (NAMES if hasattr(given, "__len__") else COUNT).read(given)
    return found


_CLASSES = Kind("a count or a list of names", "N|NAME,...", _classes, plural=True)


@dataclass(frozen=True, kw_only=True)
class SourceOptions(ProtocolOptions):
    """`extract` and `train` share these."""

    title = "Data"

    per_class: Annotated[int | None, Option(COUNT, "Keep N training images of each class.")] = None
    classes: Annotated[
        int | str | Sequence[str] | None, Option(_CLASSES, "Keep N classes drawn at random, or these.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class DataOptions(SourceOptions):
    seed: Annotated[int, Option(SEED, "Seeds subsets and splits, and weights unless --init-seed does.")] = 0

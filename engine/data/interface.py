"""What an exported program takes. An encoder that has an `interface` can be exported."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from tunnelprobe.data.encoder import Inputs


@dataclass(frozen=True)
class Interface:
    """Each argument has a row for each example. `files` are written beside the program, by name."""

    arguments: Mapping[str, str]  # by name, in order: its type and shape in words
    preparation: Mapping[str, Any]  # how to make them of a file or a text, as JSON
    inputs: Callable[..., Inputs]  # from the arguments; it is traced, so it reads no size as a number
    trial: Callable[[int], tuple[Any, tuple[Tensor, ...]]]  # so many decoded `values`, and their arguments
    any_length: bool = False  # along the second axis
    files: Mapping[str, str] = field(default_factory=dict)


@runtime_checkable
class Exportable(Protocol):
    def interface(self) -> Interface: ...

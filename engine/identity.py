"""What a set of options contributes to a hash or a stored record.

A field that is declared with `added` counts only once it is changed. So a new option whose default keeps the
old behaviour leaves every cache, backbone and probe that was made without it valid. The same holds for a
field that is declared as an `Option`, and one that is marked `speed` never counts.
"""

from collections.abc import Mapping
from dataclasses import Field, field, fields, is_dataclass
from typing import Any, TypeVar

from tunnelprobe.options import declaration

T = TypeVar("T")

_ADDED = "added"


def added(default: T) -> T:
    """A field that earlier releases lacked. Its default must do what they did, and may never change."""
    return field(default=default, metadata={_ADDED: True})


def identity(options: Any) -> dict[str, Any]:
    """A frozen dataclass's fields as JSON values, less the `added` ones that are at their defaults."""
    return given_identity(type(options), {one.name: getattr(options, one.name) for one in fields(options)})


def given_identity(options: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """The same for some checked keywords of a class of options."""
    values = {one: _plain(given[one.name]) for one in fields(options) if one.name in given}
    return {one.name: value for one, value in values.items() if _counts(one, value)}


def _counts(declared: Field[Any], value: object) -> bool:
    if (option := declaration(declared)) is None and _ADDED not in declared.metadata:
        return True
    return value != _plain(declared.default) and not (option and option.speed)


def _plain(value: object) -> Any:
    if is_dataclass(value):
        return identity(value)
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"{value!r} cannot be part of an identity, since JSON cannot hold it.")

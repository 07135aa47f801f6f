"""Declaring options. A field of an `Options` class is a keyword, a flag and a key of a study file at once.

A module that declares options imports nothing heavy, since `--help` reads it.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import Field, dataclass, fields
from functools import wraps
from typing import Annotated, Any, ClassVar, ParamSpec, TypeVar

from tunnelprobe.kinds import COUNT, DEVICE, TEXT, Kind, choice
from tunnelprobe.progress import Progress
from tunnelprobe.protocols import PROTOCOLS, Conventions

P = ParamSpec("P")
Declared = TypeVar("Declared")
Result = TypeVar("Result")


@dataclass(frozen=True, eq=False)
class Option:
    """Annotates a field, whose own type and default are those of the keyword."""

    kind: Kind
    help: str
    speed: bool = False  # it changes no result, so it is in no identity
    study: bool = True  # False if a study sets it itself


def declaration(field: Field[Any]) -> Option | None:
    return next((one for one in getattr(field.type, "__metadata__", ()) if isinstance(one, Option)), None)


def declared(options: Any) -> Iterator[tuple[Field[Any], Option]]:
    """The options of a class or an instance."""
    return ((field, option) for field in fields(options) if (option := declaration(field)))


@dataclass(frozen=True)
class Options:
    """Each value is checked on entry and kept as its kind reads it. `title` heads a class's flags in help."""

    title: ClassVar[str] = "Options"

    def __init_subclass__(cls) -> None:
        cls.__doc__ = cls.__doc__ or cls.title  # or `dataclass` spells out the signature, which is slow

    def __post_init__(self) -> None:
        for field, option in declared(self):
            if (value := getattr(self, field.name)) is not field.default:
                object.__setattr__(self, field.name, option.kind.check(field.name, value))

    def values(self, part: "type[Options]") -> dict[str, Any]:
        """The keywords of one of the classes that this one is made of."""
        return {field.name: getattr(self, field.name) for field in fields(part)}

    def changed(self, part: "type[Options]") -> dict[str, Any]:
        """Those of them that are not at their defaults."""
        values = self.values(part)
        return {
            field.name: values[field.name] for field in fields(part) if values[field.name] != field.default
        }


def takes(
    options: Callable[P, Declared],
) -> Callable[[Callable[[Declared], Result]], Callable[P, Result]]:
    """Make a function of one options object into a function of its fields, for editors and `help` too."""

    def decorate(run: Callable[[Declared], Result]) -> Callable[P, Result]:
        signature = inspect.signature(options)
        plain = [
            one.replace(annotation=one.annotation.__origin__)
            if hasattr(one.annotation, "__metadata__")
            else one
            for one in signature.parameters.values()
        ]

        @wraps(run)
        def function(*arguments: P.args, **keywords: P.kwargs) -> Result:
            return run(options(*arguments, **keywords))

        returned = inspect.signature(run).return_annotation
        vars(function)["__signature__"] = signature.replace(parameters=plain, return_annotation=returned)
        helps = "".join(f"\n    {field.name}: {option.help}" for field, option in declared(options))
        function.__doc__ = f"{inspect.getdoc(run)}\n\nOptions:{helps}"
        return function

    return decorate


@dataclass(frozen=True, kw_only=True)
class ProtocolOptions(Options):
    protocol: Annotated[
        str | None,
        Option(choice("paper"), "Follow the paper's taps, transforms and probes.", study=False),
    ] = None

    @property
    def conventions(self) -> Conventions:
        return PROTOCOLS[self.protocol]


@dataclass(frozen=True, kw_only=True)
class DeviceOptions(Options):
    title = "Running"

    device: Annotated[str, Option(DEVICE, "Where the work runs.", speed=True, study=False)] = "auto"
    progress: Progress | None = None


@dataclass(frozen=True, kw_only=True)
class ClusterOptions(DeviceOptions):
    workers: Annotated[
        int | None,
        Option(COUNT, "Share the work among N local processes, one a GPU.", speed=True, study=False),
    ] = None
    scheduler: Annotated[
        str | None,
        Option(TEXT.named("ADDRESS"), "Share it among a Dask cluster's workers.", speed=True, study=False),
    ] = None

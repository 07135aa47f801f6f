"""Commands whose flags come from a class of declared options."""

import inspect
from collections.abc import Callable
from dataclasses import MISSING
from typing import Any

import typer
from typer.core import TyperArgument, TyperCommand

from tunnelprobe.errors import Flag
from tunnelprobe.kinds import SWITCH
from tunnelprobe.options import Options, declared

_FIRST = (
    "Required",
    "Model",
    "Architecture",
    "Recipe",
    "Data",
    "Input",
    "Layers",
    "Probes",
    "Targets",
    "Splits",
    "Monitor",
)
_LAST = ("Cache", Options.title, "Running")


class GroupedCommand(TyperCommand):
    """typer draws its panels with rich, which is slow to import and reads brackets as markup."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(one.metavar or "" for one in self.params if isinstance(one, TyperArgument))]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {title: [] for title in _FIRST}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                title = "Required" if parameter.required else getattr(parameter, "rich_help_panel", None)
                name = parameter.metavar if isinstance(parameter, TyperArgument) else None
                row = name or record[0], record[1].removesuffix("[required]").rstrip()
                groups.setdefault(title or Options.title, []).append(row)
        for title in [*(title for title in groups if title not in _LAST), *_LAST]:
            if groups.get(title):
                with formatter.section(title):
                    formatter.write_dl(groups[title])


def command(
    app: typer.Typer, options: type[Options], name: str | None = None, **defaults: Any
) -> Callable[[Callable[..., None]], None]:
    """Register a function that takes the options as `**given`. Its own parameters are added, or stand in."""

    def register(function: Callable[..., None]) -> None:
        own = inspect.signature(function).parameters
        parameters = [one.replace(kind=one.KEYWORD_ONLY) for one in own.values() if one.name != "given"]
        for field, option in declared(options):
            if field.name in own:
                continue
            home = next(one for one in options.__mro__ if field.name in inspect.get_annotations(one))
            default = defaults.get(field.name, field.default)
            flag = typer.Option(
                ... if default is MISSING else default,
                *([] if option.kind is SWITCH else [str(Flag(field.name))]),
                metavar=option.kind.metavar,
                help=option.help,
                rich_help_panel=getattr(home, "title", None),
            )
            kind = inspect.Parameter.KEYWORD_ONLY
            parameters.append(inspect.Parameter(field.name, kind, default=flag, annotation=option.kind.shell))
        vars(function)["__signature__"] = inspect.Signature(parameters)
        function.__annotations__ = {one.name: one.annotation for one in parameters}
        app.command(name)(function)

    return register

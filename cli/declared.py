"""Commands whose flags come from a class of declared options."""

import inspect
from collections.abc import Callable
from dataclasses import MISSING
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from tunnelprobe.errors import Flag
from tunnelprobe.kinds import SWITCH
from tunnelprobe.options import Options, declared


class _Grouped(TyperCommand):
    """typer draws its panels with rich, which is slow to import and reads brackets as markup."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                title = "Required" if parameter.required else getattr(parameter, "rich_help_panel", None)
                groups.setdefault(title or Options.title, []).append(record)
        for title in sorted(groups, key=lambda title: title != "Required"):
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
            flag = typer.Option(
                *([] if option.kind is SWITCH else [str(Flag(field.name))]),
                metavar=option.kind.metavar,
                help=option.help,
                rich_help_panel=getattr(home, "title", None),
            )
            default = defaults.get(field.name, field.default)
            parameters.append(
                inspect.Parameter(
                    field.name,
                    inspect.Parameter.KEYWORD_ONLY,
                    default=inspect.Parameter.empty if default is MISSING else default,
                    annotation=Annotated[option.kind.shell, flag],
                )
            )
        vars(function)["__signature__"] = inspect.Signature(parameters)
        function.__annotations__ = {one.name: one.annotation for one in parameters}
        app.command(name, cls=_Grouped)(function)

    return register

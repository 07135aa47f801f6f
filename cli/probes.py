"""The `fit` command."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

import tunnelprobe
from tunnelprobe.cli.console import counted, print_next_step, print_text, progress_bars, quoted
from tunnelprobe.cli.declared import command
from tunnelprobe.errors import InputError
from tunnelprobe.probes.options import FitOptions

if TYPE_CHECKING:
    import polars as pl

app = typer.Typer()

AllLayers = Annotated[
    bool, typer.Option("--all-layers", help="Probe every layer, as is the default.", rich_help_panel="Probes")
]


@command(app, FitOptions, usual=("out", "layers", "target", "group", "folds", "shots"), out="probes.csv")
def fit(all_layers: AllLayers = False, **given: Any) -> None:
    """Fit a linear probe to each layer and dataset of the caches."""
    if all_layers and given["layers"] is not None:
        raise InputError("--all-layers and --layers contradict each other. Give one of them.")
    out = FitOptions(**given).out  # a mistake shows before torch is imported
    with progress_bars() as progress:
        table = tunnelprobe.fit(**given, progress=progress)

    from tunnelprobe.cli.answers import print_fit

    print_fit(table)
    print_text("", f"Wrote {counted(table.height, 'probe')} to {quoted(out)}.")
    curves = table.drop_nulls(["layer_index", "score"])
    if curves["test_on"].count():
        print_text(f"`tunnelprobe transfer {quoted(out)}` shows the matrix of trained on by tested on.")
    if curves.height:
        print_next_step(*_next_arguments(table, str(out)))


def _next_arguments(table: "pl.DataFrame", path: str) -> list[str]:
    """Return the arguments of the command that says most about a table of probes."""
    if table["backbone"].n_unique() > 1:
        return ["rank", path]
    has_ood = table["dataset"].ne_missing(table["id_dataset"]).any() or table["test_on"].count()
    return ["metrics", path] if has_ood else ["report", path, "--out", "report.html"]

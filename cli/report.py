"""The commands that draw: `report` and `similarity`."""

from typing import TYPE_CHECKING, Any

import typer

import tunnelprobe
from tunnelprobe.cli.console import print_table, print_text, progress_bars, quoted
from tunnelprobe.cli.declared import command
from tunnelprobe.report.options import PageOptions, SimilarityOptions

if TYPE_CHECKING:
    import polars as pl

app = typer.Typer()


# In the shell, an option that takes names has None for its default, since an empty tuple would become "()".
@command(app, PageOptions, usual=("id", "score", "by", "title"), tsne=None)
def report(**given: Any) -> None:
    """Write one HTML page: the backbone and layer to use, the curves, the metrics and the tests."""
    from tunnelprobe.cli.answers import print_summary
    from tunnelprobe.report.page import run_report

    with progress_bars() as progress:
        _, conclusions = run_report(PageOptions(**given, progress=progress))
    print_summary(conclusions)
    figures = "" if given["figures"] is None else f", and its figures in {quoted(given['figures'])}"
    print_text("", f"Wrote {quoted(given['out'])}{figures}.")


@command(app, SimilarityOptions, usual=("datasets", "layers", "out", "figure"))
def similarity(**given: Any) -> None:
    """Measure how alike layers are, by linear CKA. It needs no labels."""
    from tunnelprobe.analysis.similarity import PANEL

    column = SimilarityOptions(**given).column
    with progress_bars() as progress:
        table = tunnelprobe.similarity(**given, progress=progress)
    for panel in table.partition_by(PANEL):
        _print_matrix(panel, column)
    if given["figure"]:
        print_text(f"The heat map is in {quoted(given['figure'])}.")
    else:
        print("--figure cka.pdf draws a heat map.")


def _print_matrix(panel: "pl.DataFrame", column: str) -> None:
    """Print the CKA of one dataset and one pair of backbones, with a heading."""
    from tunnelprobe.analysis.similarity import PANEL, as_matrices, short_names

    dataset, split, down, across = panel.select(PANEL).row(0)
    backbones = down if down == across else f"{down} (down) and {across} (across)"
    print_text(f"{column} of {backbones}, on {panel['n_rows'][0]:,} rows of {dataset}/{split}:")
    print_table(as_matrices(panel, column), decimals=2)
    if down != across:
        layers = dict(zip(short_names(panel, "b"), panel["layer_b"], strict=True)).items()
        print_text("Across: " + ", ".join(f"{index} {layer}" for index, layer in layers))
    print()

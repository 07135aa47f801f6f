"""The command that writes the HTML report."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from tunnelprobe.cli.analysis import Accuracy, Id, Probes, Score, measured
from tunnelprobe.cli.console import progress_bars

app = typer.Typer()


@app.command()
def report(
    probes: Probes,
    out: Annotated[Path, Option(metavar="REPORT.html", help="The page to write.")],
    id: Id = None,
    score: Score = None,
    accuracy: Accuracy = None,
    by: Annotated[
        str | None, Option(metavar="COL,...", help="Overlay the curves by these variables.")
    ] = None,
    cache: Annotated[
        list[Path] | None, Option(metavar="CACHE.zarr", help="Add rank by layer from a cache. Repeatable.")
    ] = None,
    tsne: Annotated[
        str, Option(metavar="auto|NAME,...", help="Add t-SNE maps of these layers of each cache.")
    ] = "",
    comparisons: Annotated[
        list[Path] | None,
        Option("--compare", metavar="TABLE", help="Plot a table from `compare`. Repeatable."),
    ] = None,
    slopes: Annotated[
        list[Path] | None, Option("--shap", metavar="TABLE", help="Plot a table from `shap`. Repeatable.")
    ] = None,
    ranks: Annotated[
        list[Path] | None,
        Option("--compression", metavar="TABLE", help="Plot a table from `compression`. Repeatable."),
    ] = None,
    effects: Annotated[
        bool, Option(help="Without --compare or --shap, work them out from the variables.")
    ] = True,
    title: Annotated[str | None, Option(metavar="TEXT", help="The page's heading.")] = None,
    figures: Annotated[
        Path | None, Option(metavar="DIR", help="Save each figure in this folder too.")
    ] = None,
    formats: Annotated[str, Option(metavar="pdf,svg,png", help="The formats for --figures.")] = "pdf",
) -> None:
    """Write one HTML page: the layer to use, the curves, the metrics and the tests."""
    from tunnelprobe.report.page import write_report

    with progress_bars() as progress:
        write_report(
            probes,
            out,
            id=id,
            **measured(score, accuracy),
            by=by,
            caches=cache or (),
            tsne=tsne,
            comparisons=comparisons or (None if effects else ()),
            slopes=slopes or (None if effects else ()),
            compression=ranks or (),
            title=title,
            figures=figures,
            formats=formats,
            progress=progress,
        )
    print(f"Wrote {out}" + ("." if figures is None else f", and its figures in {figures}."))

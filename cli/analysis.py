"""The commands of analysis: `metrics`, `rank`, `transfer`, `summarize`, `compare`, `shap` and `compression`.

Each calls the library, and then prints its answer and the main columns of its table. `--out` gets every
column. The library is imported inside the commands, so that `--help` stays quick.
"""

from collections.abc import Mapping
from typing import Any

import typer

import tunnelprobe
from tunnelprobe.analysis.options import (
    CompareOptions,
    CompressionOptions,
    MetricsOptions,
    RankOptions,
    ShapOptions,
    SummarizeOptions,
    TransferOptions,
)
from tunnelprobe.cli.console import print_next_step, print_written, progress_bars
from tunnelprobe.cli.declared import command

app = typer.Typer()


@command(app, MetricsOptions)
def metrics(**given: Any) -> None:
    """Find the best layer and the tunnel of each backbone on each OOD set."""
    from tunnelprobe.analysis.metrics import run_metrics
    from tunnelprobe.cli.answers import print_metrics, print_normalized_curves

    with progress_bars() as progress:
        table, results, measures = run_metrics(MetricsOptions(**given, progress=progress))
    if measures is None:  # --per layer
        print_normalized_curves(table, results)
    else:
        print_metrics(measures, by_backbone=given["per"] == "backbone")
    _print_ending(given)


@command(app, RankOptions)
def rank(**given: Any) -> None:
    """Rank the backbones on each dataset, at their chosen layers, and test each against the leader."""
    from tunnelprobe.analysis.ranking import run_rank
    from tunnelprobe.cli.answers import print_ranking

    with progress_bars() as progress:
        table, measures = run_rank(RankOptions(**given, progress=progress))
    print_ranking(table, measures.cases)
    _print_ending(given)


@command(app, TransferOptions)
def transfer(**given: Any) -> None:
    """Show the probes of `fit --test-on` as a matrix, trained on by tested on."""
    from tunnelprobe.analysis.transfer import run_transfer
    from tunnelprobe.cli.transfer import print_transfer

    with progress_bars() as progress:
        cells = run_transfer(TransferOptions(**given, progress=progress))
    print_transfer(cells)
    print_written(given["out"])


@command(app, SummarizeOptions)
def summarize(**given: Any) -> None:
    """Class each backbone's tunnel as negligible, weak, medium or strong, from any table of % retained."""
    from tunnelprobe.cli.effects import print_strengths

    print_strengths(tunnelprobe.summarize(**given))
    print_written(given["out"])


@command(app, CompareOptions)
def compare(**given: Any) -> None:
    """Test a variable's effect on matched pairs: Wilcoxon, Cliff's delta and Holm's correction."""
    from tunnelprobe.cli.effects import print_comparisons

    print_comparisons(tunnelprobe.compare(**given))
    print_written(given["out"])


# In the shell, an option that takes names has None for its default, since an empty tuple would become "()".
@command(app, ShapOptions, usual=("where", "categorical", "out"), categorical=None)
def shap(**given: Any) -> None:
    """Rank variables by SHAP Slope, with intervals and held-out R²."""
    from tunnelprobe.cli.effects import print_slopes

    with progress_bars() as progress:
        table = tunnelprobe.shap_slope(**given, progress=progress)
    print_slopes(table)
    print_written(given["out"])


@command(app, CompressionOptions, usual=("datasets", "layers", "out"))
def compression(**given: Any) -> None:
    """Measure each layer's numerical rank, effective rank and neural collapse."""
    from tunnelprobe.cli.effects import print_compression

    with progress_bars() as progress:
        table = tunnelprobe.compression(**given, progress=progress)
    print_compression(table)
    print_written(given["out"])


def _print_ending(given: Mapping[str, Any]) -> None:
    """Print where the table went, if anywhere, and the command that draws the same probes."""
    if given["out"] is None:
        print()
    print_written(given["out"])
    flags = []
    for name in ("id", "score"):
        if given.get(name) is not None:
            flags += [f"--{name}", given[name]]
    print_next_step("report", *given["probes"], *flags, "--out", "report.html")

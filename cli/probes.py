"""The `fit` command."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

import tunnelprobe
from tunnelprobe.cli.console import print_table, progress_bars
from tunnelprobe.cli.declared import command
from tunnelprobe.errors import InputError
from tunnelprobe.probes.options import FitOptions

app = typer.Typer()

_MOST_PRINTED = 200
_EXTRAS = ("chance", "best_test_epoch_accuracy", "converged")


@command(app, FitOptions, out="probes.csv")
def fit(
    caches: Annotated[list[Path], typer.Argument(metavar="CACHE.zarr...", help="From extract or import.")],
    all_layers: Annotated[bool, typer.Option("--all-layers", help="Probe every layer.")] = False,
    **given: Any,
) -> None:
    """Fit a linear probe to each layer and dataset of the caches."""
    if all_layers == (given["layers"] is not None):
        raise InputError("Give either --all-layers or --layers NAME,GLOB,...")
    out = FitOptions(caches, **given).out  # a mistake shows before torch is imported
    with progress_bars() as progress:
        table = tunnelprobe.fit(caches, **given, progress=progress)
    naming = ("backbone", "target", "test_on", "solver", "shots", "seed", "score_name")
    varying = [name for name in naming if table[name].n_unique() > 1]
    shown = table.select(*varying, "dataset", "layer_index", "layer", "l2", "val_score", "score", *_EXTRAS)
    if "score_name" not in varying:
        shown = shown.rename({"val_score": f"val_{table['score_name'][0]}", "score": table["score_name"][0]})
    print_table(shown.select(column.name for column in shown if column.count()).head(_MOST_PRINTED))
    more = f", of which the first {_MOST_PRINTED} are shown" if table.height > _MOST_PRINTED else ""
    print(f"Wrote {table.height:,} probes to {out}{more}. Next: tunnelprobe metrics {out}", file=sys.stderr)

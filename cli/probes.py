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
    varying = [name for name in ("backbone", "solver", "shots", "seed") if table[name].n_unique() > 1]
    results = ("l2", "val_accuracy", "accuracy", "best_test_epoch_accuracy", "converged")
    filled = [name for name in results if table[name].null_count() < table.height]
    print_table(table.select(*varying, "dataset", "layer_index", "layer", *filled).head(_MOST_PRINTED))
    more = f", of which the first {_MOST_PRINTED} are shown" if table.height > _MOST_PRINTED else ""
    print(f"Wrote {table.height:,} probes to {out}{more}. Next: tunnelprobe metrics {out}", file=sys.stderr)

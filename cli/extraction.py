"""The `extract` and `layers` commands."""

from typing import Any

import typer

import tunnelprobe
from tunnelprobe.cli.cache import print_splits
from tunnelprobe.cli.console import print_table, progress_bars
from tunnelprobe.cli.declared import command
from tunnelprobe.extraction.options import ExtractOptions, ListingOptions
from tunnelprobe.sizes import format_size

app = typer.Typer()


@command(app, ExtractOptions)
def extract(**given: Any) -> None:
    """Run a backbone over datasets and store every layer. Running again resumes, or repairs."""
    ExtractOptions(**given)  # a mistake shows before torch is imported
    with progress_bars() as progress:
        table = tunnelprobe.extract(**given, progress=progress)
    print_splits(table if given["dry_run"] else table.drop("n_done", "finished"))


@command(app, ListingOptions)
def layers(**given: Any) -> None:
    """List the layers that `extract` would store, and the size of their cache."""
    given["random_init"] = False  # implied, where there are no weights
    table = tunnelprobe.list_layers(**given)
    size = format_size(float(table["cache_bytes"].sum()))
    print_table(table.drop("cache_bytes", "inputs"))
    print(
        f"\n{len(table)} layers with {table['n_features'].sum():,} features in all. "
        f"{given['images']:,} {table['inputs'][0]} take {size} as {given['store']}, before compression."
    )

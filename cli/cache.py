"""The `import` and `info` commands."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tunnelprobe.cli.console import print_table, progress_bars
from tunnelprobe.sizes import format_size

if TYPE_CHECKING:
    import polars as pl

app = typer.Typer()

CacheOption = Annotated[Path, typer.Option(metavar="CACHE.zarr", help="The cache to make or to add to.")]
NameOption = Annotated[
    str | None,
    typer.Option(metavar="BACKBONE", help="The backbone's name in tables. Default: the cache's stem."),
]
IdOption = Annotated[
    str | None, typer.Option("--id", metavar="NAME", help="The dataset that the backbone was trained on.")
]


def print_splits(table: "pl.DataFrame") -> None:
    import polars as pl

    sizes = pl.Series("bytes", [format_size(n_bytes) for n_bytes in table["bytes"]], pl.String)
    print_table(table.with_columns(sizes).rename({"bytes": "size"}))


@app.command("import")
def import_(
    cache: CacheOption,
    dataset: Annotated[str, typer.Option(metavar="NAME", help="The dataset's name in the cache.")],
    train: Annotated[
        Path, typer.Option(metavar="A.npz", help="`labels`, and one 2-D array for each layer in depth order.")
    ],
    test: Annotated[Path, typer.Option(metavar="B.npz", help="The same arrays for the test split.")],
    val: Annotated[
        Path | None, typer.Option(metavar="C.npz", help="The same for a validation split.")
    ] = None,
    store: Annotated[
        str | None, typer.Option(metavar="float16|float32|uint8", help="Default: the arrays' own precision.")
    ] = None,
    name: NameOption = None,
    id: IdOption = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace features that differ.")] = False,
) -> None:
    """Add features that another tool made to a cache."""
    from tunnelprobe.cache.importing import import_features

    with progress_bars() as progress:
        table = import_features(
            cache,
            dataset,
            train=train,
            test=test,
            val=val,
            store=store,
            name=name,
            id=id,
            overwrite=overwrite,
            progress=progress,
        )
    print_splits(table)


@app.command()
def info(
    cache: Annotated[Path, typer.Argument(metavar="CACHE.zarr")],
    verify: Annotated[
        bool, typer.Option("--verify", help="Read every file and check its checksums.")
    ] = False,
) -> None:
    """Show what a cache holds."""
    from tunnelprobe.cache.info import cache_info, describe_cache
    from tunnelprobe.cache.reading import open_cache

    with progress_bars() as progress:
        table = cache_info(cache, verify=verify, progress=progress)
    print(*describe_cache(open_cache(cache)), "", sep="\n")
    print_splits(table)
    if verify:
        print("\nEvery file matches its checksums.")

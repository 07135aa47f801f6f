"""The `fit` command."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from tunnelprobe.cli.console import print_table, progress_bars
from tunnelprobe.errors import InputError

app = typer.Typer()

_MOST_PRINTED = 200


@app.command()
def fit(
    caches: Annotated[list[Path], typer.Argument(help="Caches made by extract or import.")],
    all_layers: Annotated[bool, typer.Option("--all-layers", help="Probe every layer.")] = False,
    layers: Annotated[str | None, typer.Option(help="Names or globs, with commas.")] = None,
    datasets: Annotated[str | None, typer.Option(help="Names or globs, with commas. Default: all.")] = None,
    solver: Annotated[
        str | None, typer.Option(help="logistic (default), ridge, knn, adamw or cuml; several with commas.")
    ] = None,
    l2: Annotated[
        str | None,
        typer.Option("--l2", help="Penalties to choose from. Default: 1 to 1e-4, extended as needed."),
    ] = None,
    shots: Annotated[str, typer.Option(help="Train rows a class, such as 5 or 1,10,all.")] = "all",
    seeds: Annotated[int, typer.Option(help="Repeat with seeds 0 to N-1.")] = 1,
    protocol: Annotated[str | None, typer.Option(help="paper: the paper's AdamW probe.")] = None,
    max_iterations: Annotated[
        int | None, typer.Option(help="logistic, cuml: for each fit. Default: 1000.")
    ] = None,
    inner_folds: Annotated[
        int | None,
        typer.Option(
            help="logistic, cuml: folds that choose the penalty; 1 holds a fifth out. Default: by size."
        ),
    ] = None,
    search: Annotated[
        str | None, typer.Option(help="logistic, cuml: auto (default), or full to solve every penalty.")
    ] = None,
    precision: Annotated[
        str | None, typer.Option(help="logistic: auto, float32 or bfloat16 products.")
    ] = None,
    metric: Annotated[str | None, typer.Option(help="knn: cosine (default) or euclidean.")] = None,
    neighbors: Annotated[
        int | None, typer.Option(help="knn: default 20 for cosine, 1 for euclidean.")
    ] = None,
    preset: Annotated[
        str | None, typer.Option(help="adamw: cnn or vit. Default: the backbone's kind.")
    ] = None,
    learning_rate: Annotated[float | None, typer.Option(help="adamw: in place of the preset's.")] = None,
    weight_decay: Annotated[float | None, typer.Option(help="adamw: in place of the preset's.")] = None,
    batch_size: Annotated[int | None, typer.Option(help="adamw: in place of the preset's.")] = None,
    epochs: Annotated[int | None, typer.Option(help="adamw: default 30.")] = None,
    memory: Annotated[
        str | None,
        typer.Option(help="Such as 4GB; larger layers are streamed. Default: 70% of what is free."),
    ] = None,
    device: Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    out: Annotated[Path, typer.Option(help="A .csv or .parquet file. Probes are kept in OUT.store.")] = Path(
        "probes.csv"
    ),
    export: Annotated[bool, typer.Option("--export", help="Keep the weights, for load_probe.")] = False,
    workers: Annotated[int | None, typer.Option(help="Start a local Dask cluster of N workers.")] = None,
    scheduler: Annotated[str | None, typer.Option(help="Join the Dask cluster at this address.")] = None,
) -> None:
    """Fit a linear probe to each layer and dataset of the caches."""
    if all_layers == (layers is not None):
        raise InputError("Give either --all-layers or --layers NAME,GLOB,...")
    from tunnelprobe.probes.run import fit

    with progress_bars() as progress:
        table = fit(
            caches,
            layers=layers,
            datasets=datasets,
            solver=solver,
            l2=l2,
            shots=shots,
            seeds=seeds,
            protocol=protocol,
            max_iterations=max_iterations,
            inner_folds=inner_folds,
            search=search,
            precision=precision,
            metric=metric,
            neighbors=neighbors,
            preset=preset,
            learning_rate=learning_rate,
            weight_decay=weight_decay,
            batch_size=batch_size,
            epochs=epochs,
            memory=memory,
            device=device,
            out=out,
            export=export,
            workers=workers,
            scheduler=scheduler,
            progress=progress,
        )
    varying = [name for name in ("backbone", "solver", "shots", "seed") if table[name].n_unique() > 1]
    results = ("l2", "val_accuracy", "accuracy", "best_test_epoch_accuracy", "converged")
    filled = [name for name in results if table[name].null_count() < table.height]
    print_table(table.select(*varying, "dataset", "layer_index", "layer", *filled).head(_MOST_PRINTED))
    more = f", of which the first {_MOST_PRINTED} are shown" if table.height > _MOST_PRINTED else ""
    print(f"Wrote {table.height:,} probes to {out}{more}. Next: tunnelprobe metrics {out}", file=sys.stderr)

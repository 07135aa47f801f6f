"""The `extract` and `layers` commands."""

from pathlib import Path
from typing import Annotated

import typer

from tunnelprobe.cli.cache import CacheOption, IdOption, NameOption, print_splits
from tunnelprobe.cli.console import print_table, progress_bars
from tunnelprobe.errors import InputError
from tunnelprobe.sizes import format_size

app = typer.Typer()

Model = Annotated[
    str,
    typer.Option(
        metavar="SPEC",
        help="timm:NAME, torchvision:NAME, hf:REPO, paper:NAME, FILE.py:factory, module:factory, "
        "or a folder that `train` wrote.",
    ),
]
Weights = Annotated[Path | None, typer.Option(metavar="FILE", help="A checkpoint or safetensors file.")]
RandomInit = Annotated[bool, typer.Option("--random-init", help="Untrained weights, as a control.")]
Size = Annotated[int | None, typer.Option(metavar="PX", help="The input side. Default: the model's own.")]
Layers = Annotated[
    str,
    typer.Option(
        metavar="auto|convs|NAME,GLOB,...", help="auto is the stem and every block; NAME@input taps an input."
    ),
]
Pool = Annotated[
    str,
    typer.Option(
        metavar="auto|grid:N|mean|max|cls|patch-mean|both",
        help="auto is a 2×2 average for maps and the mean of patch tokens for transformers.",
    ),
]
Layout = Annotated[
    str | None, typer.Option(metavar="AXES", help="The layers' axes, such as BHWC, where they are ambiguous.")
]
Protocol = Annotated[str | None, typer.Option(metavar="paper", help="Use the paper's taps and transforms.")]
Store = Annotated[str, typer.Option(metavar="float16|float32|uint8", help="How features are stored.")]


def _parse_data(items: list[str]) -> dict[str, str]:
    data: dict[str, str] = {}
    for item in items:
        name, _, source = item.partition("=")
        if not name or not source:
            raise InputError(f"--data {item} is not NAME=SOURCE. Write it like --data pets=data/pets.")
        if name in data:
            raise InputError(f'--data gives the name "{name}" twice. Give each dataset a name of its own.')
        data[name] = source
    return data


@app.command()
def extract(
    model: Model,
    data: Annotated[
        list[str],
        typer.Option(metavar="NAME=SOURCE", help="A dataset's name and its images. May be repeated."),
    ],
    cache: CacheOption,
    weights: Weights = None,
    random_init: RandomInit = False,
    name: NameOption = None,
    id: IdOption = None,
    size: Size = None,
    crop_pct: Annotated[
        float | None,
        typer.Option(metavar="F", help="The share of the side that the crop keeps; 1 keeps all."),
    ] = None,
    layers: Layers = "auto",
    pool: Pool = "auto",
    layout: Layout = None,
    protocol: Protocol = None,
    per_class: Annotated[
        int | None, typer.Option(metavar="N", help="Keep N training images of each class.")
    ] = None,
    classes: Annotated[
        str | None, typer.Option(metavar="N|NAME,...", help="Keep N classes drawn at random, or these.")
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Seeds subsets, splits and --random-init.")] = 0,
    batch_size: Annotated[int | None, typer.Option(metavar="N", help="Default: to suit the device.")] = None,
    loader: Annotated[str, typer.Option(metavar="auto|dali|torch", help="What decodes the images.")] = "auto",
    device: Annotated[str, typer.Option(metavar="auto|cpu|cuda[:N]", help="Where the model runs.")] = "auto",
    precision: Annotated[
        str, typer.Option(metavar="float32|bfloat16", help="The precision of the forward pass.")
    ] = "float32",
    compile: Annotated[bool, typer.Option("--compile", help="Run the model through torch.compile.")] = False,
    store: Store = "float16",
    on_error: Annotated[
        str, typer.Option(metavar="stop|skip", help="What to do about an unreadable image.")
    ] = "stop",
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace rows that were made from other images or settings.")
    ] = False,
    workers: Annotated[
        int | None, typer.Option(metavar="N", help="Share the rows among N processes.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Share the rows among a Dask cluster's workers.")
    ] = None,
) -> None:
    """Run a backbone over datasets and store every layer. Running again resumes, or repairs."""
    sources = _parse_data(data)
    from tunnelprobe.extraction import run

    with progress_bars() as progress:
        table = run.extract(
            model,
            sources,
            cache,
            weights=weights,
            random_init=random_init,
            name=name,
            id=id,
            size=size,
            crop_pct=crop_pct,
            layers=layers,
            pool=pool,
            layout=layout,
            protocol=protocol,
            per_class=per_class,
            classes=classes,
            seed=seed,
            batch_size=batch_size,
            loader=loader,
            device=device,
            precision=precision,
            compile=compile,
            store=store,
            on_error=on_error,
            overwrite=overwrite,
            workers=workers,
            scheduler=scheduler,
            progress=progress,
        )
    print_splits(table.drop("n_done", "finished"))


@app.command("layers")
def show_layers(
    model: Model,
    weights: Weights = None,
    random_init: Annotated[
        bool, typer.Option("--random-init", hidden=True)
    ] = False,  # as for extract; implied
    size: Size = None,
    layers: Layers = "auto",
    pool: Pool = "auto",
    layout: Layout = None,
    protocol: Protocol = None,
    store: Store = "float16",
    images: Annotated[
        int, typer.Option(metavar="N", help="Estimate the cache's size for N images.")
    ] = 10_000,
) -> None:
    """List the layers that `extract` would store, and the size of their cache."""
    from tunnelprobe.extraction.listing import list_layers

    table = list_layers(
        model,
        weights=weights,
        size=size,
        layers=layers,
        pool=pool,
        layout=layout,
        protocol=protocol,
        store=store,
        images=images,
    )
    print_table(table.drop("cache_bytes"))
    print(
        f"\n{len(table)} layers with {table['n_features'].sum():,} features in all. {images:,} images take "
        f"{format_size(float(table['cache_bytes'].sum()))} as {store}, before compression."
    )

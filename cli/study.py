"""The commands `demo`, `train` and `study`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from tunnelprobe.cli.console import print_table, progress_bars

if TYPE_CHECKING:
    import polars as pl

app = typer.Typer()

_Device = Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")]


def _curve_lines(probes: "pl.DataFrame", row: dict[str, object]) -> list[str]:
    """The accuracy of each layer on the ID and OOD sets of one row of metrics, with a bar for the OOD set."""
    ood = probes.filter(dataset=row["dataset"]).sort("layer_index")
    own = probes.filter(dataset=row["id_dataset"]).sort("layer_index")["accuracy"]
    lines = [f"layer  {'name':<12}  ID {row['id_dataset']}  OOD {row['dataset']}"]
    for (index, layer, accuracy), id_accuracy in zip(
        ood["layer_index", "layer", "accuracy"].rows(), own, strict=True
    ):
        mark = "  <- the tunnel starts" if index == row["tunnel_start"] else ""
        drawn = "#" * round(25 * accuracy)
        lines.append(f"{index:>5}  {layer:<12}  {id_accuracy:>13.1%}  {accuracy:>6.1%} {drawn}{mark}")
    return lines


@app.command()
def demo(out: Annotated[Path, Option(help="The folder to write.")] = Path("demo-output")) -> None:
    """Show a real tunnel on the bundled digits, with no download."""
    from tunnelprobe.analysis.verdict import verdict
    from tunnelprobe.study.demo import run_demo
    from tunnelprobe.tables import read_table

    with progress_bars() as progress:
        table = run_demo(out, progress=progress)
    curve = _curve_lines(read_table(out / "probes.csv"), table.row(0, named=True))
    print("Linear probes on each layer of a small network that was trained on digits 0 to 3:", "", sep="\n")
    print(*curve, "", *verdict(table), "", sep="\n")
    print(f"Open {out / 'report.html'}. Beside it are cache.zarr, probes.csv and metrics.csv.")


@app.command()
def train(
    model: Annotated[str, Option(help="paper:NAME, such as paper:vggm-11, paper:resnet-18 or paper:vit-t.")],
    data: Annotated[str, Option(help="The ID dataset: any SOURCE that `extract` reads.")],
    out: Annotated[Path, Option(help="The backbone's folder. `extract --model` takes it.")],
    size: Annotated[int, Option(help="The resolution, in pixels.")] = 32,
    crop_pct: Annotated[float | None, Option(help="Share of the side that the centre crop keeps.")] = None,
    augment: Annotated[bool, Option(help="Random resized crops and horizontal flips.")] = False,
    classes: Annotated[str | None, Option(help="Keep this many classes, or those named: A,B,...")] = None,
    per_class: Annotated[int | None, Option(help="Keep this many training images a class.")] = None,
    width: Annotated[float | None, Option(help="Multiplies the channels.")] = None,
    depth: Annotated[int | None, Option(help="Convolutions plus one, or transformer blocks.")] = None,
    stem: Annotated[int | None, Option(help="The first kernel's size, or the patch size.")] = None,
    spatial_reduction: Annotated[float | None, Option(help="The stem's: 1, 0.5 or 0.25.")] = None,
    epochs: Annotated[int | None, Option(help="Default: the paper's for this model.")] = None,
    lr: Annotated[float | None, Option(help="The peak learning rate. Default: the paper's.")] = None,
    batch_size: Annotated[int | None, Option(help="Default: the paper's, 512 or 96 for a ViT.")] = None,
    weight_decay: Annotated[float, Option(help="AdamW's, on all parameters.")] = 0.05,
    warmup_epochs: Annotated[float | None, Option(help="Default: 5, or a fifth of a shorter run.")] = None,
    keep: Annotated[str, Option(help="The epoch to keep: best (on val, else on test) or last.")] = "best",
    precision: Annotated[str, Option(help="auto, float32, bfloat16 or float16.")] = "auto",
    seed: Annotated[int, Option(help="For the weights, the order and the crops.")] = 0,
    data_seed: Annotated[int, Option(help="For splits and subsets, like `extract --seed`.")] = 0,
    protocol: Annotated[str | None, Option(help="paper: a CNN gets CIFAR's own preprocessing.")] = None,
    device: _Device = "auto",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a different training in --out.")] = False,
) -> None:
    """Train one of the paper's backbones. The same command again resumes it."""
    from tunnelprobe.study.training import train

    with progress_bars() as progress:
        history = train(
            model,
            data,
            out,
            size=size,
            crop_pct=crop_pct,
            augment=augment,
            classes=classes,
            per_class=per_class,
            width=width,
            depth=depth,
            stem=stem,
            spatial_reduction=spatial_reduction,
            epochs=epochs,
            lr=lr,
            batch_size=batch_size,
            weight_decay=weight_decay,
            warmup_epochs=warmup_epochs,
            keep=keep,
            precision=precision,
            seed=seed,
            data_seed=data_seed,
            protocol=protocol,
            device=device,
            overwrite=overwrite,
            progress=progress,
        )
    print_table(history)


@app.command()
def study(
    file: Annotated[Path, typer.Argument(metavar="STUDY.toml", help="The study file.")],
    out: Annotated[Path, Option(help="The folder for backbones, caches, tables and the report.")],
    workers: Annotated[int | None, Option(help="Run on this many local processes, one a GPU.")] = None,
    scheduler: Annotated[str | None, Option(help="Run on the Dask cluster at this address.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="List the jobs, probes and disk needed.")] = False,
    drop_caches: Annotated[
        bool | None,
        Option("--drop-caches/--keep-caches", help="Delete each cache once its probes are safe."),
    ] = None,
    device: _Device = "auto",
) -> None:
    """Train, extract, fit and analyse a grid of backbones. The same command again does only what is left."""
    from tunnelprobe.study.run import run_study
    from tunnelprobe.study.summary import describe_plan, describe_run

    with progress_bars() as progress:
        jobs = run_study(
            file,
            out,
            dry_run=dry_run,
            drop_caches=drop_caches,
            device=device,
            workers=workers,
            scheduler=scheduler,
            progress=progress,
        )
    if dry_run:
        print_table(jobs.select("job", "status", "n_probes", "n_bytes"))
    print(*(describe_plan(jobs, workers or 1) if dry_run else describe_run(jobs, out)), sep="\n")
    if "failed" in jobs["status"]:
        raise typer.Exit(1)

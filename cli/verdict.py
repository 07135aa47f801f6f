"""The commands that answer from a probes table: metrics and rank."""

from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Option

from tunnelprobe.cli.analysis import Accuracy, Id, Out, Probes, Score, measured, print_notes
from tunnelprobe.cli.console import print_table, progress_bars

if TYPE_CHECKING:
    import polars as pl

app = typer.Typer()

_PAPERS = ("best_layer", "strength", "tunnel_start", "retained", "pearson", "alignment")
_SHOWN = {
    "dataset": (
        *("dataset", "chosen_layer", "chosen_layer_name", "chosen_accuracy", "gain", "gain_significant"),
        *("verdict", "best_layer", *_PAPERS[2:]),
    ),
    "backbone": ("n_datasets", "verdict", "n_significant", *_PAPERS[1:]),
    "layer": ("layer_index", "layer", "id_normalized", "ood_normalized", "ood_std"),
}


def _print_metrics(table: "pl.DataFrame", per: str) -> None:
    from tunnelprobe.analysis.recipes import varying

    shown = ["backbone", *["step"] * ("step" in table), *varying(table), *_SHOWN[per]]
    if (table["score_name"] != "accuracy").any():
        shown = [name.replace("chosen_accuracy", "chosen_score") for name in shown]
        shown.insert(-len(_SHOWN[per]), "score_name")
    print_table(table.select(*dict.fromkeys(shown)))
    if papers := [name for name in shown if name in _PAPERS]:
        print(f"From {papers[0]} on, columns follow the paper's rule: it picks on test and counts any drop.")


@app.command()
def metrics(
    probes: Probes,
    id: Id = None,
    score: Score = None,
    accuracy: Accuracy = None,
    per: Annotated[
        Literal["dataset", "backbone", "layer"],
        Option(help="A row per OOD set, their mean per backbone, or the normalised curves."),
    ] = "dataset",
    pool_seeds: Annotated[
        bool, Option("--pool-seeds", help="Have --out hold means over seeds, as the terminal does.")
    ] = False,
    bootstrap: Annotated[
        bool, Option(help="Test each gain against noise, from the kept predictions.")
    ] = True,
    out: Out = None,
) -> None:
    """Find the best layer and the tunnel of each backbone on each OOD set."""
    from tunnelprobe.analysis.caveats import all_caveats, recorded_caveats
    from tunnelprobe.analysis.following import Asked
    from tunnelprobe.analysis.recipes import CASE
    from tunnelprobe.analysis.tunnel import layer_table, measure, metrics_table, read_curves
    from tunnelprobe.analysis.verdict import verdict
    from tunnelprobe.tables import check_output, write_table

    check_output(out, "metrics", probes)
    results = read_curves(probes, id, Asked.of(**measured(score, accuracy)))
    if per == "layer":
        shown = written = layer_table(results, pool_seeds=pool_seeds)
        curves = results.probes.group_by(CASE, maintain_order=True).agg(all_caveats())
        lines = [f"Caveat: {text}" for text in recorded_caveats(curves)]
    else:
        with progress_bars() as progress:
            measures = measure(results, bootstrap=bootstrap, progress=progress)
        shown, written = (
            metrics_table(measures, by_backbone=per == "backbone", pool_seeds=one)
            for one in (True, pool_seeds)
        )
        lines = ["", *verdict(measures).lines(advice=per == "dataset")]
    if out is not None:
        write_table(written, out)
    _print_metrics(shown, per)
    for line in lines:
        print(line)
    print_notes(shown)


@app.command()
def rank(probes: Probes, score: Score = None, out: Out = None) -> None:
    """Rank the backbones on each dataset, at their chosen layers, and test each against the leader."""
    from tunnelprobe.analysis.following import Asked
    from tunnelprobe.analysis.ranking import rank_table
    from tunnelprobe.analysis.recipes import varying
    from tunnelprobe.analysis.tunnel import measure, read_curves
    from tunnelprobe.analysis.verdict import verdict
    from tunnelprobe.tables import check_output, write_table

    check_output(out, "rank", probes)
    with progress_bars() as progress:
        measures = measure(read_curves(probes, None, Asked(score)), bootstrap=True, progress=progress)
    said = verdict(measures := measures.at_last_steps())
    table = rank_table(measures, said.ranking)
    if out is not None:
        write_table(table, out)
    apart = [name for name in varying(table.with_columns(seed=None)) if name != "backbone"]
    apart += ["score_name"] * ("score_name" not in apart and bool((table["score_name"] != "accuracy").any()))
    apart += ["step"] * ("step" in table)
    tests = ["difference", "difference_low", "difference_high", "p_holm"]
    means = ["mean_rank"] * bool((table["n_datasets"] > 1).any())
    print_table(
        table.select("dataset", "rank", "backbone", *apart, "chosen_layer_name", "score", *tests, *means)
    )
    print("", *said.winners, *said.caveat_lines(), sep="\n")
    print_notes(table)

"""Tunnel metrics for each backbone and OOD set: the paper's, and beside them what survives noise."""

from typing import Literal

import polars as pl

from tunnelprobe.analysis.curves import mean_curves, tunnel_columns
from tunnelprobe.analysis.noise import add_noise
from tunnelprobe.analysis.results import CURVE, RECIPE, RUN, Results, Tables, as_list, read_results
from tunnelprobe.analysis.summary import mean_intervals, strength
from tunnelprobe.errors import InputError, warn
from tunnelprobe.files import PathLike
from tunnelprobe.kinds import choice
from tunnelprobe.progress import Progress
from tunnelprobe.tables import check_output, write_table

METRIC_COLUMNS = (
    *("backbone", "dataset", "solver", "shots", "seed"),
    *("best_layer", "tunnel_start", "tunnel_share", "retained", "pearson", "alignment", "strength"),
    *("best_layer_name", "best_accuracy", "last_layer_index", "last_accuracy"),
    *("chosen_layer", "chosen_layer_name", "chosen_on", "chosen_accuracy", "chosen_val_accuracy"),
    *("gain", "gain_low", "gain_high", "gain_significant", "as_good_from", "as_good_to"),
    *("n_layers", "n_test", "id_dataset", "settings", "note"),
)


def metrics(
    probes: Tables,
    *,
    id: str | None = None,
    accuracy: str = "accuracy",
    per: Literal["dataset", "backbone", "layer"] = "dataset",
    bootstrap: bool = True,
    out: PathLike | None = None,
    progress: Progress | None = None,
) -> pl.DataFrame:
    """Tunnel metrics from one or more probes tables, or from plain tables of dataset, layer and accuracy.

    `per` gives a row for each OOD set, their mean for each backbone, or the normalised curves.
    `id` names the dataset that the backbones were trained on, in place of the one recorded.
    `accuracy` names the column to measure, such as "balanced_accuracy". A metric that is undefined
    is null, and `note` says why.
    """
    choice("dataset", "backbone", "layer").check("per", per)
    check_output(out, "metrics", as_list(probes))
    results = read_results(probes, id, accuracy)
    if per == "layer":
        table = mean_curves(results.probes).drop("place", "last_index")
    elif results.probes["is_id"].all():
        raise InputError(
            f"the only dataset probed is the ID set, {results.probes['dataset'][0]}, and metrics are for OOD "
            "sets. Probe another dataset too, or see this one's curve with --per layer or `report`."
        )
    else:
        table = (
            measure(results, bootstrap=bootstrap, progress=progress).filter(~pl.col("is_id")).drop("is_id")
        )
        if per == "backbone":
            table = per_backbone(table, results.probes)
    table = with_variables(table, results)
    if out is not None:
        write_table(table, out)
    return table


def with_variables(table: pl.DataFrame, results: Results) -> pl.DataFrame:
    return table.join(results.variables, on="backbone", how="left", suffix="_variable", maintain_order="left")


def measure(results: Results, *, bootstrap: bool, progress: Progress | None = None) -> pl.DataFrame:
    """`METRIC_COLUMNS` and `is_id` for every curve, the ID set's included."""
    probes = results.probes
    table = add_noise(_per_curve(probes), probes if bootstrap else None, progress)
    if (uneven := table.filter(pl.col("n_layers") < pl.col("n_layers").max().over(RUN))).height:
        warn(
            f"{uneven['dataset'][0]} ({uneven['backbone'][0]}) lacks layers that other datasets have. "
            f'Curves like that: {uneven.height}. The column "note" names the layers.'
        )
    several = pl.col("n_layers") > 1
    above_chance = (pl.col("id_last") - 1 / pl.col("id_classes")) * (
        pl.col("last_accuracy") - 1 / pl.col("n_classes")
    )
    table = table.with_columns(
        retained=pl.when(several).then(100 * (pl.col("last_accuracy") / pl.col("peak"))).fill_nan(None),
        pearson=pl.when(pl.col("n_shared") > 2, ~pl.col("flat"), ~pl.col("id_flat")).then("pearson"),
        alignment=pl.when(pl.col("n_classes") > 0, pl.col("id_classes") > 0).then(above_chance),
        gain=100 * (pl.col("chosen_accuracy") - pl.col("last_accuracy")),
        gain_significant=pl.col("gain_low") > 0,
        last_layer_index="last_index",
    ).with_columns(strength=strength(pl.col("retained")), note=_note())
    return table.select(*METRIC_COLUMNS, "is_id")


def _per_curve(probes: pl.DataFrame) -> pl.DataFrame:
    accuracy, id_accuracy, index = pl.col("accuracy"), pl.col("id_accuracy"), pl.col("layer_index")
    at_last, shared = index == pl.col("last_index"), id_accuracy.is_not_null()
    id_rows = probes.filter("is_id")
    id_curves = id_rows.group_by(RUN).agg(
        id_last=accuracy.filter(at_last).first(), id_classes=pl.col("n_classes").max(), id_probed=pl.lit(True)
    )
    validated = pl.col("val_accuracy").is_not_null().all().over(CURVE)
    probes = probes.with_columns(
        validated=validated, score=pl.when(validated).then("val_accuracy").otherwise(accuracy)
    ).join(
        id_rows.select(*RUN, index, id_accuracy=accuracy),
        on=[*RUN, "layer_index"],
        how="left",
        nulls_equal=True,
        maintain_order="left",
    )
    best = accuracy == accuracy.max()
    chosen = pl.col("score") == pl.col("score").max()  # a tie goes to the deepest: no tunnel without cause
    table = probes.group_by(CURVE, maintain_order=True).agg(
        pl.col("is_id", "id_dataset", "last_index", "depth", "validated", "plain").first(),
        pl.col("n_classes", "n_test").max(),
        places=pl.col("place"),
        indices=index,
        n_layers=pl.len().cast(pl.Int64),
        n_unconverged=(pl.col("converged").cast(pl.String) == "false").sum()
        if "converged" in probes.columns
        else pl.lit(0),
        best_layer=index.filter(best).first(),
        best_layer_name=pl.col("layer").filter(best).first(),
        best_accuracy=accuracy.max(),
        peak=accuracy.filter(index <= pl.col("last_index")).max(),
        last_accuracy=accuracy.filter(at_last).first(),
        **tunnel_columns("accuracy"),
        chosen_layer=index.filter(chosen).last(),
        chosen_layer_name=pl.col("layer").filter(chosen).last(),
        chosen_accuracy=accuracy.filter(chosen).last(),
        chosen_val_accuracy=pl.col("val_accuracy").filter(chosen).last(),
        n_shared=shared.sum(),
        flat=accuracy.filter(shared).n_unique() == 1,
        id_flat=id_accuracy.drop_nulls().n_unique() == 1,
        pearson=pl.corr(accuracy.filter(shared), id_accuracy.filter(shared)).clip(-1, 1),
    )
    table = table.with_columns(
        chosen_on=pl.when("validated").then(pl.lit("validation")).otherwise(pl.lit("test"))
    )
    table = table.join(id_curves, on=RUN, how="left", nulls_equal=True, maintain_order="left")
    return table.with_columns(_missing_layers(table, probes))


def _missing_layers(table: pl.DataFrame, probes: pl.DataFrame) -> pl.Series:
    """For each curve, the layers of its backbone that it lacks, as text."""
    index = pl.col("layer_index")
    backbones = probes.group_by("backbone").agg(
        index.unique(), pl.col("plain").all(), pl.col("depth", "last_index").max()
    )
    expected = {}
    for backbone, indices, plain, depth, last in backbones.iter_rows():
        known = {*indices, last} if plain else {*indices, *range(1, min(depth, 10_000) + 1)}
        span = range(min(known), max(known) + 1)
        # In another tool's table, a few holes are gaps; many mean that it counts in steps.
        expected[backbone] = set(span) if len(known) > 0.6 * len(span) else known
    texts = []
    for backbone, indices in table.select("backbone", "indices").iter_rows():
        missing = sorted(expected[backbone].difference(indices))
        more = f" and {len(missing) - 6} more" if len(missing) > 6 else ""
        texts.append(", ".join(map(str, missing[:6])) + more if missing else None)
    return pl.Series("missing", texts, dtype=pl.String)


def _note() -> pl.Expr:
    def say(condition: pl.Expr, text: str, *values: str) -> pl.Expr:
        return pl.when(condition).then(pl.format(text, *values) if values else pl.lit(text))

    id_reason = pl.coalesce(
        say(
            pl.col("id_dataset").is_null(),
            "no ID dataset (--id, the backbone's own training data), so no pearson or alignment",
        ),
        say(
            pl.col("id_probed").is_null(),
            "the ID dataset {} was not probed in the same way, so no pearson or alignment",
            "id_dataset",
        ),
        say(pl.col("n_shared") < 3, "under 3 layers shared with the ID curve, so no pearson"),
        say(pl.col("flat"), "the curve is constant, so no pearson"),
        say(pl.col("id_flat"), "the ID curve is constant, so no pearson"),
        say(
            pl.col("n_shared") < pl.col("n_layers"),
            "pearson is over the {} layers of the ID curve",
            "n_shared",
        ),
    )
    no_alignment = pl.col("id_probed") & pl.col("alignment").is_null() & pl.col("last_accuracy").is_not_null()
    notes = pl.concat_str(
        say(pl.col("missing").is_not_null(), "missing layers: {}", "missing"),
        pl.coalesce(
            say(
                pl.col("last_accuracy").is_null(),
                "the backbone's last layer was not probed, so no retained, tunnel, gain or alignment",
            ),
            say(pl.col("n_layers") == 1, "one layer only, so no retained or tunnel"),
            say(pl.col("peak") == 0, "every accuracy is 0, so no retained"),
        ),
        id_reason,
        pl.coalesce(
            say(
                no_alignment & pl.col("id_last").is_null(),
                "the ID curve lacks the last layer, so no alignment",
            ),
            say(no_alignment, "no n_classes, so no alignment"),
        ),
        say(pl.col("n_unconverged") > 0, "probes that did not converge: {}", "n_unconverged"),
        pl.col("noise_note"),
        separator="; ",
        ignore_nulls=True,
    )
    return notes.replace("", None)


def per_backbone(table: pl.DataFrame, probes: pl.DataFrame) -> pl.DataFrame:
    """Means over the OOD sets of each run. Its tunnel starts at the peak of the mean normalised curve."""
    means = mean_intervals(table, RUN, ["retained", "pearson", "alignment", "gain"])
    tested = pl.col("gain_significant").count() > 0
    counts = table.group_by(RUN).agg(
        pl.col("id_dataset").first(),
        n_significant=pl.when(tested).then(pl.col("gain_significant").sum().cast(pl.Int64)),
        note=pl.format("{}: {}", "dataset", "note").drop_nulls().str.join(". ").replace("", None),
    )
    starts = mean_curves(probes).group_by(RUN).agg(**tunnel_columns("ood_normalized"))
    for other in (starts, counts):
        means = means.join(other, on=RUN, how="left", nulls_equal=True, maintain_order="left")
    means = means.with_columns(strength=strength(pl.col("retained")))
    first = ["backbone", *RECIPE[:3], "n_datasets", "strength", "tunnel_start", "tunnel_share"]
    last = ["settings", "note"]
    return means.select(*first, pl.exclude(*first, *last), *last)

"""The words and tables of each section of the page."""

import json
from collections.abc import Callable, Iterator

import polars as pl

from tunnelprobe import __version__
from tunnelprobe.analysis.results import RECIPE, RUN
from tunnelprobe.analysis.verdict import across_solvers, recipe_text, run_means, strength_lines, varying
from tunnelprobe.report.findings import Findings
from tunnelprobe.report.markup import Html, Row, details, join, table, tag

Columns = dict[str, tuple[str, str | Callable[[Row], object]]]

_MOST_CARDS = 4
_MOST_OPEN = 24  # rows of a table that is shown unfolded
_MOST_LISTED = 5000


def _run_columns(rows: pl.DataFrame) -> Columns:
    return {name: (name.capitalize(), "") for name in varying(rows)}


def _interval(name: str, spec: str) -> Callable[[Row], object]:
    return lambda row: f"{row[name + '_low']:{spec}} to {row[name + '_high']:{spec}}"


def _layer(row: Row) -> Html:
    name = row["chosen_layer_name"]
    index = None if name == str(row["chosen_layer"]) else tag("small", f" layer {row['chosen_layer']}")
    return join([tag("b", name if index else f"layer {name}"), index])


def _badge(row: Row) -> Html:
    return tag("span", row["strength"], class_=f"badge {row['strength']}")


def _reading(row: Row) -> Html:
    if row["gain"] is None:
        text, kind = "last layer not probed", "plain"
    elif row["chosen_layer"] == row["last_layer_index"]:
        text, kind = "the last layer is best", "plain"
    elif row["gain_significant"] is None:
        text, kind = "not tested against noise", "plain"
    elif row["gain_significant"]:
        text, kind = "beyond noise", "sure"
    else:
        text, kind = "the last layer tests better" if row["gain_high"] < 0 else "within noise", "plain"
    return tag("span", text, class_=f"badge {kind}")


def _as_good(row: Row) -> str:
    first, final = row["as_good_from"], row["as_good_to"]
    return str(first) if first == final else f"{first} to {final}"


def _card(row: Row, apart: list[str]) -> Html:
    run = ", ".join(filter(None, [row["backbone"] if "backbone" in apart else "", recipe_text(row, apart)]))
    facts, gain = {"Test accuracy": f"{row['chosen_accuracy']:.1%}"}, None
    if row["gain"] is not None and row["chosen_layer"] != row["last_layer_index"]:
        points = tag("strong", f"{row['gain']:+.1f}", class_="sure" if row["gain_significant"] else None)
        gain = tag("p", points, " points over the last", class_="gain")
        facts["Last layer"] = f"{row['last_accuracy']:.1%}"
        if row["gain_low"] is not None:
            facts["95% interval"] = str(_interval("gain", "+.1f")(row))
    if row["as_good_from"] != row["as_good_to"]:
        facts["As good as best"] = _as_good(row)
    if row["seeds"] is not None:
        facts["Seeds beyond noise"] = row["seeds"]
    return tag(
        "div",
        tag("h3", row["label"], tag("small", f" {run}") if run else None),
        tag("p", _layer(row), class_="layer"),
        gain,
        tag("dl", *(join([tag("dt", name), tag("dd", value)]) for name, value in facts.items())),
        _reading(row),
        class_="card",
    )


def answer(findings: Findings) -> Iterator[Html]:
    curve = [name for name in (*RUN, "dataset") if name != "seed"]
    significant = pl.col("gain_significant")
    rows = (
        findings.curves.sort("is_id", "dataset", *RUN)
        .with_columns(
            label=pl.when("is_id").then(pl.col("dataset") + " (ID)").otherwise("dataset"),
            seeds=pl.when(significant.count().over(curve) > 1).then(
                pl.format("{} of {}", significant.sum().over(curve), significant.count().over(curve))
            ),
        )
        .unique(curve, keep="first", maintain_order=True)
    )
    apart = [name for name in varying(rows) if name != "seed"]
    columns: Columns = {
        "label": ("Dataset", ""),
        **{name: (name.capitalize(), "") for name in apart},
        "chosen_layer": ("Layer", _layer),
        "chosen_accuracy": ("Accuracy", ".1%"),
        "last_accuracy": ("Last layer", ".1%"),
        "gain": ("Gain (points)", "+.1f"),
        "gain_low": ("95% interval", _interval("gain", "+.1f")),
        "as_good_from": ("As good as the best", _as_good),
        "seeds": ("Seeds beyond noise", ""),
        "chosen_on": ("Reading", _reading),
    }
    if rows.height <= _MOST_CARDS:
        yield tag("div", *(_card(row, apart) for row in rows.iter_rows(named=True)), class_="cards")
    elif rows.height <= _MOST_OPEN or not apart:
        yield table(rows, columns)
    else:
        on_validation = not rows["chosen_val_accuracy"].has_nulls()
        score = pl.col("chosen_val_accuracy" if on_validation else "chosen_accuracy")
        task = ["label", "shots"]
        yield tag(
            "p",
            f"For each dataset, the best choice by {'validation' if on_validation else 'test'} accuracy.",
        )
        yield table(rows.filter(score == score.max().over(task)).unique(task, maintain_order=True), columns)
        yield _folded(f"The layer to use in each of the {rows.height:,} cases", rows, columns)

    lines = strength_lines(findings.ood) + across_solvers(run_means(findings.ood))
    yield tag("ul", *(tag("li", line) for line in lines), class_="verdict")
    method = []
    if (rows["chosen_on"] == "validation").any():
        method.append("Layers are chosen on validation accuracy and scored on test.")
    if n_on_test := (rows["chosen_on"] == "test").sum():
        method.append(
            f"With no validation accuracy, the layer is chosen on test for {n_on_test} of {rows.height} "
            "curves. That flatters the gain, and any interval is widened to allow for it."
        )
    if rows["gain_low"].count():
        method.append(
            "Intervals come from a paired bootstrap over the test images. Layers are as good as the best "
            "where that test, corrected for the number of layers, cannot tell them from it."
        )
    if rows.height < findings.curves.height:
        method.append("The first seed is shown; the metrics below list every seed.")
    yield tag("p", " ".join(method), class_="aside")


def _folded(title: str, rows: pl.DataFrame, columns: Columns) -> Html:
    more = tag(
        "p", f"The first {_MOST_LISTED:,} rows. `tunnelprobe metrics --out` writes them all.", class_="aside"
    )
    return details(
        title, more if rows.height > _MOST_LISTED else None, table(rows.head(_MOST_LISTED), columns)
    )


def metrics(findings: Findings) -> Iterator[Html]:
    ood, summary = findings.ood, findings.summary
    if ood.is_empty():
        return
    paper: Columns = {
        "strength": ("Tunnel", _badge),
        "tunnel_start": ("Starts at", ""),
        "tunnel_share": ("Share of layers", ".0%"),
        "retained": ("% retained", ".1f"),
    }
    agreement: Columns = {"pearson": ("Pearson", ".2f"), "alignment": ("Alignment", ".3f")}
    runs = _run_columns(ood)
    yield tag("h3", "Per backbone, over its OOD sets")
    yield table(
        summary.head(_MOST_LISTED),
        {
            "backbone": ("Backbone", ""),
            **runs,
            **paper,
            "retained_low": ("95% interval", lambda row: f"± {row['retained'] - row['retained_low']:.1f}"),
        }
        | agreement
        | {
            "n_significant": (
                "Gain beyond noise",
                lambda row: f"{row['n_significant']} of {row['n_datasets']} sets",
            )
        },
    )
    notes = ood.drop_nulls("note").group_by("note", maintain_order=True).len()
    shared = notes.height == 1 and notes["len"][0] == ood.height
    columns: Columns = {
        **runs,
        "dataset": ("Dataset", ""),
        "best_layer": ("Best layer", ""),
        **paper,
        **agreement,
    }
    if not shared:
        columns["note"] = ("Note", "")
    if ood.height <= _MOST_OPEN:
        yield join([tag("h3", "Per OOD set"), table(ood, columns)])
    else:
        noted = f", {ood['note'].count():,} with a note" if notes.height and not shared else ""
        yield _folded(f"Per OOD set ({ood.height:,} rows{noted})", ood, columns)
    if shared:
        yield tag("p", f"Note on every row: {notes['note'][0]}.", class_="aside")
    yield tag(
        "p",
        "% retained is the last layer's OOD accuracy over the best layer's: the tunnel is negligible "
        "from 95, weak from 90, medium from 80 and strong below. Pearson correlates the ID and OOD curves. "
        "Alignment multiplies the last layer's ID and OOD accuracies above chance. These follow the paper, "
        "and count any drop as a tunnel.",
        class_="aside",
    )


def compression(findings: Findings) -> Iterator[Html]:
    if findings.compression is not None:
        columns: Columns = {
            **{name: (name.capitalize(), "") for name in ("backbone", "dataset", "layer")},
            "n_features": ("Width", ",.0f"),
            "numerical_rank": ("Numerical rank", ",.0f"),
            "effective_rank": ("Effective rank", ".1f"),
            "within_between": ("Within / between", ".3g"),
            "nc1": ("NC1", ".3g"),
        }
        yield details("The numbers", table(findings.compression, columns))


def tests(findings: Findings) -> Iterator[Html]:
    if findings.comparisons:
        columns: Columns = {
            "variable": ("Variable", ""),
            "level_a": ("First", ""),
            "level_b": ("Second", ""),
            "metric": ("Metric", ""),
            "n_pairs": ("Pairs", ""),
            "mean_a": ("Mean, first", ".4g"),
            "mean_b": ("Mean, second", ".4g"),
            "p_value": ("p", ".2g"),
            "p_holm": ("Holm p", ".2g"),
            "cliffs_delta": ("Cliff's δ", lambda row: f"{row['cliffs_delta']:+.2f} {row['magnitude']}"),
            "matched_on": ("Matched on", ""),
        }
        yield details("The numbers", table(pl.concat(findings.comparisons, how="diagonal_relaxed"), columns))


def settings(findings: Findings) -> Iterator[Html]:
    probes = findings.results.probes
    failed = pl.col("converged").cast(pl.String) == "false" if "converged" in probes.columns else pl.lit(None)
    recipes = probes.with_columns(failed=failed.cast(pl.Int64)).group_by(
        "solver", "shots", "settings", maintain_order=True
    )
    yield table(
        recipes.agg(
            seeds=pl.col("seed")
            .drop_nulls()
            .unique()
            .sort()
            .cast(pl.String)
            .str.join(", ")
            .replace("", None),
            n_probes=pl.len(),
            failed=pl.when(pl.col("failed").count() > 0).then(pl.col("failed").sum()),
        ).rename({"settings": "value"}),
        {
            **{name: (name.capitalize(), "") for name in (*RECIPE[:2], "seeds")},
            "n_probes": ("Probes", ","),
            "failed": ("Not converged", ","),
            "value": ("Options", ""),
        },
    )
    sizes = {"n_classes": "Classes", "n_train": "Training rows", "n_test": "Test rows"}
    datasets = probes.select("dataset", *sizes).unique().sort(pl.all())
    yield table(
        datasets, {"dataset": ("Dataset", "")} | {name: (title, ",") for name, title in sizes.items()}
    )

    variables = findings.results.variables
    backbones = probes.group_by("backbone").agg(
        pl.col("id_dataset", "backbone_id").first(), pl.col("layer_index").n_unique()
    )
    backbones = variables.join(backbones, on="backbone", maintain_order="left")
    columns: Columns = {
        "backbone": ("Backbone", ""),
        "id_dataset": ("ID dataset", ""),
        "layer_index": ("Layers probed", ""),
    }
    columns |= {name: (name, "") for name in variables.columns[1:]}
    columns["backbone_id"] = ("Fingerprint", lambda row: row["backbone_id"][:12])
    listing = table(backbones, columns)
    yield (
        listing if backbones.height <= _MOST_CARDS else details(f"The {backbones.height} backbones", listing)
    )

    extraction = [
        (cache.backbone, key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        for cache in findings.caches
        for key, value in cache.settings.items()
        if value is not None
    ]
    if extraction:
        rows = pl.DataFrame(extraction, schema=["backbone", "setting", "value"], orient="row")
        yield details("Extraction", table(rows, {name: (name.capitalize(), "") for name in rows.columns}))
    yield tag(
        "p",
        f"Made by tunnelprobe {__version__}. Metrics, paired tests and SHAP Slope follow Harun et al., “What "
        "Variables Affect Out-of-Distribution Generalization in Pretrained Models?”, NeurIPS 2024.",
        class_="aside",
    )

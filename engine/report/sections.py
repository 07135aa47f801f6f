"""The words and tables of each section of the page."""

import json
from collections.abc import Iterator

import polars as pl

from tunnelprobe import __version__
from tunnelprobe.analysis.recipes import AIM, CURVE, FIRST_AIM, varying
from tunnelprobe.analysis.scales import ACCURACIES, ERRORS, capital, score_words
from tunnelprobe.report.answer import score_cell
from tunnelprobe.report.findings import Findings
from tunnelprobe.report.markup import (
    MOST_LISTED,
    MOST_OPEN,
    Columns,
    Html,
    Row,
    details,
    folded,
    headed,
    join,
    table,
    tag,
)

_MOST_BACKBONES_OPEN = 4


def _badge(row: Row) -> Html:
    return tag("span", row["strength"], class_=f"badge {row['strength']}")


def side_by_side(findings: Findings) -> Iterator[Html]:
    if (joined := findings.results.joined.drop_nulls("score")).is_empty():
        return
    singles = findings.curves.select(*CURVE, "chosen_score", "last_score")
    rows = joined.join(singles, on=CURVE, how="left", nulls_equal=True, maintain_order="left")
    columns = headed(["dataset", *varying(rows), "layer"]) | {
        "score": (capital(score_words(rows["score_name"])), score_cell("score", rows)),
        "chosen_score": ("Chosen single layer", score_cell("chosen_score", rows)),
        "last_score": ("Last layer", score_cell("last_score", rows)),
    }
    yield table(rows.head(MOST_LISTED), columns)
    yield tag("p", "These have no depth, so they are left out of the curves and the metrics.", class_="aside")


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
    runs = headed(varying(ood))
    yield tag("h3", "Per backbone, over its OOD sets")
    yield table(
        summary.head(MOST_LISTED),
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
    if ood.height <= MOST_OPEN:
        yield join([tag("h3", "Per OOD set"), table(ood, columns)])
    else:
        noted = f", {ood['note'].count():,} with a note" if notes.height and not shared else ""
        yield folded(f"Per OOD set ({ood.height:,} rows{noted})", ood, columns)
    if shared:
        yield tag("p", f"Note on every row: {notes['note'][0]}.", class_="aside")
    errors = ood["score_name"].is_in(ERRORS).any()
    yield tag(
        "p",
        "% retained is the last layer's OOD accuracy over the best layer's: the tunnel is negligible "
        "from 95, weak from 90, medium from 80 and strong below. Pearson correlates the ID and OOD curves. "
        "Alignment multiplies the last layer's ID and OOD accuracies above chance. These follow the paper, "
        "and count any drop as a tunnel.",
        " Other scores take accuracy's place." if set(ood["score_name"]) - set(ACCURACIES) else None,
        " For an error, % retained is the lowest over the last layer's." if errors else None,
        class_="aside",
    )


def compression(findings: Findings) -> Iterator[Html]:
    if findings.compression is not None:
        columns: Columns = {
            **headed(["backbone", "dataset", "layer"]),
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
    usual = all(set(probes[name].unique()) == {FIRST_AIM.get(name)} for name in AIM)
    aims = [] if usual else AIM
    recipes = probes.with_columns(failed=failed.cast(pl.Int64)).group_by(
        *aims, "solver", "shots", "settings", maintain_order=True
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
            **headed([*aims, "solver", "shots", "seeds"]),
            "n_probes": ("Probes", ","),
            "failed": ("Not converged", ","),
            "value": ("Options", ""),
        },
    )
    sizes = {"n_classes": "Classes", "n_train": "Training rows", "n_test": "Test rows"}
    names = ["dataset", *(name for name in aims if name in ("target", "folds", "test_on"))]
    datasets = probes.select(*names, *sizes).unique().sort(pl.all())
    yield table(datasets, headed(names) | {name: (title, ",") for name, title in sizes.items()})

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
        listing
        if backbones.height <= _MOST_BACKBONES_OPEN
        else details(f"The {backbones.height} backbones", listing)
    )

    extraction = [
        (cache.backbone, key, value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
        for cache in findings.caches
        for key, value in cache.settings.items()
        if value is not None
    ]
    if extraction:
        rows = pl.DataFrame(extraction, schema=["backbone", "setting", "value"], orient="row")
        yield details("Extraction", table(rows, headed(rows.columns)))
    yield tag(
        "p",
        f"Made by tunnelprobe {__version__}. Metrics, paired tests and SHAP Slope follow Harun et al., “What "
        "Variables Affect Out-of-Distribution Generalization in Pretrained Models?”, NeurIPS 2024.",
        class_="aside",
    )

"""The words and tables of the page's shorter sections.

Each public function yields the parts of one section, or nothing if the findings have nothing for it. The
longer sections have their own modules: `leaders.py`, `answers.py` and `settings.py`.
"""

from collections.abc import Iterator

import polars as pl

from tunnelprobe.analysis.recipes import CURVE, Row, distinguishing_columns
from tunnelprobe.analysis.scales import ERRORS, capital, score_words
from tunnelprobe.analysis.transfer import matrix_names
from tunnelprobe.analysis.verdict import BELOW_CHANCE, TUNNEL, WITHOUT_STRENGTH
from tunnelprobe.report.findings import Findings
from tunnelprobe.report.markup import (
    MOST_ROWS_LISTED,
    MOST_ROWS_OPEN,
    Columns,
    Html,
    TableColumn,
    aside,
    bullet_list,
    chosen_layer_cell,
    details,
    folded_table,
    join,
    key_columns,
    score_column,
    score_interval_text,
    table,
    tag,
)
from tunnelprobe.scores import ACCURACIES

_MOST_TRAINING_FIGURES_OPEN = 3


def training(findings: Findings, figures: list[Html]) -> Iterator[Html]:
    """Yield "During training": the step at which each tunnel began, and the figures of the steps."""
    if findings.history is None:
        return
    yield bullet_list(findings.conclusions.onsets, "verdict")
    yield from figures[:_MOST_TRAINING_FIGURES_OPEN]
    if len(figures) > _MOST_TRAINING_FIGURES_OPEN:
        yield details("The other heat maps", *figures[_MOST_TRAINING_FIGURES_OPEN:])
    yield aside("The other sections are of each backbone's last step.")


def side_by_side(findings: Findings) -> Iterator[Html]:
    """Yield "Layers side by side": the probes of several layers at once, against those of single layers."""
    joined = findings.results.joined.drop_nulls("score")
    if joined.is_empty():
        return
    single_layers = findings.curves.select(*CURVE, "chosen_score", "last_score")
    rows = joined.join(single_layers, on=CURVE, how="left", nulls_equal=True, maintain_order="left")
    columns = {
        **key_columns(["dataset", *distinguishing_columns(rows), "layer"]),
        "score": score_column(capital(score_words(rows["score_name"])), "score", rows),
        "chosen_score": score_column("Chosen single layer", "chosen_score", rows),
        "last_score": score_column("Last layer", "last_score", rows),
    }
    yield table(rows.head(MOST_ROWS_LISTED), columns)
    yield aside("These have no depth, so they are left out of the curves and the metrics.")


def transfer(findings: Findings) -> Iterator[Html]:
    """Yield the numbers behind the figures of "Transfer"."""
    if findings.transfer is None:
        return
    names = dict(enumerate(matrix_names(findings.transfer), start=1))
    cells = findings.transfer.with_columns(
        probes=pl.when(len(names) > 1).then(pl.col("matrix").replace_strict(names)),
        finding=pl.when("below_chance").then(pl.lit(BELOW_CHANCE)),
    )
    columns = {
        "probes": TableColumn("Probes"),
        "trained_on": TableColumn("Trained on"),
        "tested_on": TableColumn("Tested on"),
        "chosen_layer": TableColumn("Layer", chosen_layer_cell),
        "score": score_column(capital(score_words(cells["score_name"])), "score", cells),
        "score_low": TableColumn("95% interval", score_interval_text),
        "chance_score": score_column("Chance", "chance_score", cells),
        "finding": TableColumn("Finding"),
    }
    yield folded_table("The numbers", cells, columns, "transfer")


def compression(findings: Findings) -> Iterator[Html]:
    """Yield the numbers behind the figure of "Compression"."""
    if findings.compression is None:
        return
    columns = {
        **key_columns(["backbone", "dataset", "layer"]),
        "n_features": TableColumn("Width", ",.0f"),
        "numerical_rank": TableColumn("Numerical rank", ",.0f"),
        "effective_rank": TableColumn("Effective rank", ".1f"),
        "within_between": TableColumn("Within / between", ".3g"),
        "nc1": TableColumn("NC1", ".3g"),
    }
    yield folded_table("The numbers", findings.compression, columns, "compression")


def tests(findings: Findings) -> Iterator[Html]:
    """Yield the numbers behind the figures of "Paired tests"."""
    if not findings.effects.comparisons:
        return
    columns = {
        "variable": TableColumn("Variable"),
        "level_a": TableColumn("First"),
        "level_b": TableColumn("Second"),
        "metric": TableColumn("Metric"),
        "n_pairs": TableColumn("Pairs"),
        "mean_a": TableColumn("Mean, first", ".4g"),
        "mean_b": TableColumn("Mean, second", ".4g"),
        "p_value": TableColumn("p", ".2g"),
        "p_holm": TableColumn("Holm p", ".2g"),
        "cliffs_delta": TableColumn("Cliff's δ", _effect_size_text),
        "matched_on": TableColumn("Matched on"),
    }
    rows = pl.concat(findings.effects.comparisons, how="diagonal_relaxed")
    yield details("The numbers", table(rows, columns))


def _effect_size_text(test: Row) -> str:
    return f"{test['cliffs_delta']:+.2f} {test['magnitude']}"


# The section "Tunnel metrics"


def metrics(findings: Findings) -> Iterator[Html]:
    """Yield "Tunnel metrics": the paper's metrics for each backbone, and then for each OOD set."""
    ood_cases = findings.conclusions.cases.filter(~pl.col("is_id"))
    if ood_cases.is_empty():
        return
    run_columns = key_columns(distinguishing_columns(ood_cases))
    yield tag("h3", "Per backbone, over its OOD sets")
    yield _metrics_per_backbone(findings.conclusions.runs, run_columns)
    yield from _metrics_per_dataset(ood_cases, run_columns)
    yield _metric_definitions(ood_cases["score_name"])


def _metrics_per_backbone(runs: pl.DataFrame, run_columns: Columns) -> Html:
    """Return the table of each run's metrics over all its OOD sets."""
    columns = {
        "backbone": TableColumn("Backbone"),
        **run_columns,
        "verdict": TableColumn("Verdict"),
        "strength": TableColumn("Paper's rule", _strength_badge),
        "tunnel_start": TableColumn("Peaks at"),
        "tunnel_share": TableColumn("Share of layers", ".0%"),
        "retained": TableColumn("% retained", ".1f"),
        "retained_low": TableColumn("95% interval", _retained_margin),
        "pearson": TableColumn("Pearson", ".2f"),
        "alignment": TableColumn("Alignment", ".3f"),
        "n_significant": TableColumn("Gain beyond noise", _significant_count),
    }
    return table(runs.head(MOST_ROWS_LISTED), columns)


def _metrics_per_dataset(cases: pl.DataFrame, run_columns: Columns) -> Iterator[Html]:
    """Yield the table of the metrics on each OOD set. A note that every row shares is given once, below."""
    notes = cases["note"]
    is_note_shared = notes.n_unique() == 1 and not notes.has_nulls()
    columns = {
        **run_columns,
        "dataset": TableColumn("Dataset"),
        "best_layer": TableColumn("Best on test"),
        "verdict": TableColumn("Verdict"),
        "strength": TableColumn("Paper's rule", _strength_badge),
        "tunnel_share": TableColumn("Share of layers", ".0%"),
        "retained": TableColumn("% retained", ".1f"),
        "pearson": TableColumn("Pearson", ".2f"),
        "alignment": TableColumn("Alignment", ".3f"),
    }
    if not is_note_shared:
        columns["note"] = TableColumn("Note")

    if cases.height <= MOST_ROWS_OPEN:
        yield join([tag("h3", "Per OOD set"), table(cases, columns)])
    else:
        counts = f"{cases.height:,} rows"
        if notes.count() and not is_note_shared:
            counts += f", {notes.count():,} with a note"
        yield folded_table(f"Per OOD set ({counts})", cases, columns)
    if is_note_shared:
        yield aside(f"Note on every row: {notes[0]}.")


def _metric_definitions(score_names: pl.Series) -> Html:
    """Return the paragraph that defines the metrics, for the kinds of score that the tables hold."""
    text = (
        "% retained is the last layer's OOD accuracy over the best layer's: the tunnel is negligible "
        "from 95, weak from 90, medium from 80 and strong below. Pearson correlates the ID and OOD curves. "
        "Alignment multiplies the last layer's ID and OOD accuracies above chance. These follow the paper, "
        "which counts any drop as a tunnel; the verdict does not."
    )
    if not score_names.is_in(ACCURACIES).all():
        text += " Other scores take accuracy's place."
    if score_names.is_in(ERRORS).any():
        text += " For an error, % retained is the lowest over the last layer's."
    return aside(text)


def _strength_badge(row: Row) -> Html:
    """Return the tunnel's strength by the paper's rule, or a dash where a drop could not be a tunnel.

    The badge is coloured only where a tunnel is claimed.
    """
    if row["verdict"] in WITHOUT_STRENGTH:
        return Html("–")
    color_class = row["strength"] if row["verdict"] == TUNNEL else ""
    return tag("span", row["strength"], class_=f"badge {color_class}")


def _retained_margin(run: Row) -> str:
    return f"± {run['retained'] - run['retained_low']:.1f}"


def _significant_count(run: Row) -> str:
    return f"{run['n_significant']} of {run['n_datasets']} sets"

"""What `summarize`, `compare`, `shap` and `compression` print: the answer in words, and then a table."""

import polars as pl

from tunnelprobe.analysis.advice import layer_text
from tunnelprobe.analysis.compression import along_depth
from tunnelprobe.analysis.recipes import PROBLEM_COLUMNS, Row, is_determined_by
from tunnelprobe.analysis.statistics.intervals import ALPHA
from tunnelprobe.analysis.wording import p_text, strength_counts
from tunnelprobe.cli.console import (
    MISSING,
    as_column,
    counted,
    print_caveats,
    print_columns,
    print_text,
    remark_lines,
)
from tunnelprobe.cli.layout import Column
from tunnelprobe.places import RESIDUAL
from tunnelprobe.tables.parts import IS_MAIN_CURVE, PART_WORDS
from tunnelprobe.tables.upgrading import DEFAULT_TARGET

_MOST_SENTENCES = 3  # more findings than this are counted, and left to the table

_COMPRESSION_HEADINGS = {
    "layer_index": "layer",
    "layer": "name",
    "n_features": "features",
    "numerical_rank": "numerical rank",
    "effective_rank": "effective rank",
    "within_between": "within / between classes",
    "nc1": "NC1",
}


def print_strengths(table: pl.DataFrame) -> None:
    """Print the table of `summarize`, without the columns of a recipe that are empty or the default."""
    print_text(
        f"Tunnels by the paper's rule, in {counted(table.height, 'row')}: {strength_counts(table)}.", ""
    )
    keys = table.columns[: table.columns.index("n_datasets")]
    if "settings" in keys and is_determined_by(
        table, "settings", [name for name in keys if name != "settings"]
    ):
        keys.remove("settings")
    columns = []
    for name in keys:
        is_default = name in PROBLEM_COLUMNS and set(table[name]) == {DEFAULT_TARGET.get(name)}
        is_only_part = name == "part" and set(table[name]) == {RESIDUAL}
        if table[name].count() and not is_default and not is_only_part:
            columns.append(as_column(table[name]))
    columns.append(as_column(table["n_datasets"], "datasets"))
    columns.append(as_column(table["retained"], "% retained", decimals=1))
    columns += _interval_columns(table, "retained", ".1f")
    print_columns([*columns, as_column(table["strength"])])


def print_comparisons(table: pl.DataFrame) -> None:
    """Print the table of `compare`, which has a row for each pair of levels and each metric."""
    variable = table["variable"][0]
    rows = table.rows(named=True)
    if len(rows) <= _MOST_SENTENCES:
        print_text(*map(_comparison_text, rows), "")
    else:
        n_sure = (table["p_holm"] < ALPHA).sum()
        print_text(f"{variable} makes a difference beyond noise in {n_sure} of {len(rows)} comparisons.", "")

    changes = [f"{row['level_a']} to {row['level_b']}" for row in rows]
    columns = [Column(variable, changes)]
    subjects = [f"{variable} {change}" for change in changes]
    if table["metric"].n_unique() > 1 or len(rows) > _MOST_SENTENCES:
        columns.append(as_column(table["metric"]))
    columns += [
        as_column(table["n_pairs"], "pairs"),
        as_column(table["mean_a"], "first mean"),
        as_column(table["mean_b"], "second mean"),
        as_column(table["difference"], "change"),
        *_interval_columns(table, "difference", ".3g"),
        Column("Holm's p", [_p_cell(p_value) for p_value in table["p_holm"]], is_numeric=True),
        as_column(table["cliffs_delta"], "Cliff's delta", decimals=2),
        as_column(table["magnitude"], "effect"),
    ]
    print_columns(columns)

    caveats = []
    if table["unit"][0] == "row":
        caveats.append(
            "every pair counts as independent. If several share a backbone, p is too small: see --unit."
        )
    print_caveats(caveats, remark_lines(subjects, [[note] if note else [] for note in table["note"]]))


def _comparison_text(row: Row) -> str:
    """Return two lines on one comparison: whether it is beyond noise, and its means."""
    change = f"{row['variable']} from {row['level_a']} to {row['level_b']}"
    if row["p_holm"] is None:
        return f"No pairs show what {change} does to {row['metric']}."
    if row["p_holm"] < ALPHA:
        finding = f"{row['metric']} changes beyond noise with {change}"
    else:
        finding = f"{row['metric']} shows no clear change with {change}"
    means = f"Its mean goes from {row['mean_a']:.4g} to {row['mean_b']:.4g}"
    return f"{finding} ({p_text(row['p_holm'])}).\n{means}, over {counted(row['n_pairs'], 'pair')}."


def _p_cell(p_value: float | None) -> str:
    return MISSING if p_value is None else p_text(p_value).removeprefix("p ").removeprefix("= ")


def print_slopes(table: pl.DataFrame) -> None:
    """Print the table of `shap`, after its steepest slope and how well its trees fit."""
    steepest = table.row(table["slope"].abs().arg_max() or 0, named=True)
    fit = f"R² on {steepest['n_rows']} rows is {steepest['model_r2']:.4f} in sample"
    if steepest["held_out_r2"] is not None:
        fit += f", and {steepest['held_out_r2']:.4f} held out by {steepest['group']}"
    print_text(_slope_text(steepest), f"{fit}.", "")

    columns = [as_column(table["variable"])]
    if table["level"].count():
        columns += [as_column(table["level"]), as_column(table["baseline"], "against")]
    columns.append(as_column(table["slope"]))
    columns += _interval_columns(table, "slope", ".4g")
    print_columns([*columns, as_column(table["slope_normalized"], "share of all slopes", decimals=3)])
    if steepest["held_out_r2"] is not None and steepest["held_out_r2"] <= 0:
        print_caveats(
            ["the variables predict no held-out rows better than the mean does, so trust no slope."]
        )


def _slope_text(row: Row) -> str:
    """Return two lines on the steepest slope: whose it is, and how steep and sure."""
    if not row["slope"]:
        return f"No variable moves {row['target']}."
    span = "From its lowest value to its highest"
    if row["level"] is not None:
        span = f"From {row['baseline']} to {row['level']}"
    text = f"{row['variable']} has the steepest slope.\n{span}, {row['target']} moves by {row['slope']:+.4g}"
    if row["slope_low"] is None:
        return f"{text}, with no interval."
    doubt = ", which could be noise" if row["slope_low"] <= 0 <= row["slope_high"] else ""
    return f"{text} (95% interval {row['slope_low']:+.4g} to {row['slope_high']:+.4g}){doubt}."


def print_compression(table: pl.DataFrame) -> None:
    """Print the table of `compression`: a sentence and a row for each layer of each part and dataset."""
    for number, layers in enumerate(along_depth(table).partition_by("backbone", "dataset", "part")):
        if number:
            print()
        first = layers.row(0, named=True)
        subject = f"{first['dataset']} on {first['backbone']}"
        if not table.select(IS_MAIN_CURVE.all()).item():
            subject += f" ({PART_WORDS[first['part'] or RESIDUAL]})"
        print_text(f"{subject}: {_rank_text(layers)}")
        print_text(
            f"That is measured on {counted(first['n_rows'], 'row')} of the {first['split']} split.", ""
        )
        names = [name for name in _COMPRESSION_HEADINGS if layers[name].count()]
        print_columns([as_column(layers[name], _COMPRESSION_HEADINGS[name]) for name in names])


def _rank_text(layers: pl.DataFrame) -> str:
    """Return a sentence on where the numerical rank of some layers is highest, and where it ends."""
    last = layers.row(-1, named=True)
    peak = layers.row(layers["numerical_rank"].arg_max() or 0, named=True)
    at_last = f"{last['numerical_rank']} at {layer_text(last['layer_index'], last['layer'])}"
    if layers.height == 1:
        return f"the numerical rank is {at_last}."
    if peak["numerical_rank"] == last["numerical_rank"]:
        return f"the numerical rank ends at its highest, {at_last}."
    at_peak = f"{peak['numerical_rank']} at {layer_text(peak['layer_index'], peak['layer'])}"
    return f"the numerical rank falls from {at_peak} to {at_last}."


def _interval_columns(table: pl.DataFrame, name: str, number_format: str) -> list[Column]:
    """Return a column of the intervals from NAME_low to NAME_high, unless no row has one."""
    cells = []
    for low, high in table[f"{name}_low", f"{name}_high"].iter_rows():
        cells.append(MISSING if low is None else f"{low:{number_format}} to {high:{number_format}}")
    return [Column("95% interval", cells, is_numeric=True)] if set(cells) != {MISSING} else []

"""The one row of a probes table that a call means. Only the layer has a default; nothing else is guessed."""

import logging
import shlex
import unicodedata
from typing import Any

import polars as pl

from tunnelprobe.analysis.recipes import AIM, FIRST_AIM, IS_SHUFFLED, has_aim
from tunnelprobe.analysis.rows import select_rows
from tunnelprobe.analysis.tunnel import metrics
from tunnelprobe.cells import numbers
from tunnelprobe.columns import CAVEAT_SEPARATOR, SHUFFLED
from tunnelprobe.errors import Flag, InputError, some_of, suggest, warn
from tunnelprobe.scores import SCORES
from tunnelprobe.serving.options import ChoiceOptions
from tunnelprobe.tables import describe, read_table

_log = logging.getLogger(__name__)

Row = dict[str, Any]

_FLAGGED = ("backbone", "dataset", "target", "solver", "shots", "seed")
_OTHERS = ("task", "folds", "score_name", "settings", "control", "test_on")
_TEXT = ("backbone", "dataset", "layer", "solver", "probe_key", "store")


def choose_row(options: ChoiceOptions) -> Row:
    table = _read(options)
    for column in _FLAGGED:
        table = _having(table, column, getattr(options, column))
    # A row of --test-on repeats a probe that has its own, and shuffled labels teach nothing.
    for aside in (pl.col("test_on").is_not_null(), IS_SHUFFLED):
        table = rest if (rest := table.filter(~aside)).height else table
    if (layer := options.layer) is not None:
        is_index = isinstance(layer, int) or (str(layer).isdecimal() and str(layer) not in table["layer"])
        table = _having(table, "layer_index" if is_index else "layer", layer)
    _refuse_several(table, describe(options.probes))
    row, why = (table.row(0, named=True), "") if table["layer"].n_unique() == 1 else _chosen(table)
    if table.filter(layer=row["layer"])["probe_key"].n_unique() > 1:
        raise InputError(f"{describe(options.probes)} has several rows for {named(row)}. Keep one.")
    if SHUFFLED in (row["control"] or ""):
        warn(f"The probe of {named(row)} is a control, with {SHUFFLED}, so its answers mean nothing.")
    for caveat in caveats_of(row):
        warn(f"The probe of {named(row)} has a caveat. {caveat}")
    score = "" if row["score"] is None else f" Test {SCORES[row['score_name']].words}: {row['score']:.4g}."
    _log.info("Using the probe of %s%s.%s", named(row), why, score)
    return row


def caveats_of(row: Row) -> list[str]:
    """Return the doubts that `fit` had about a probe."""
    return row["caveats"].split(CAVEAT_SEPARATOR) if row["caveats"] else []


def named(row: Row) -> str:
    return f"{row['backbone']} for {row['dataset']} at {row['layer']}"


def _read(options: ChoiceOptions) -> pl.DataFrame:
    """With the columns of today. In a table of the first release, any of those names is a variable."""
    table = read_table(
        options.probes,
        required=(*_TEXT, "layer_index", "shots", "seed"),
        text_columns=(*_TEXT, "backbone_id", "settings", "target", "test_on", "control", "caveats"),
    )
    if options.where:
        numbered = table.with_row_index(".row")
        table = table[select_rows(numbered, [], options.where)[".row"]]
    if not has_aim(table):
        table = table.drop(*AIM, "score", "val_score", "val_loss", "caveats", strict=False)
    absent = [name for name in (*AIM, "backbone_id", "settings", "n_test", "caveats") if name not in table]
    table = table.with_columns(pl.lit(None, pl.String).alias(name) for name in absent)
    return table.with_columns(
        *(pl.col(name).fill_null(value) for name, value in FIRST_AIM.items()),
        score=_first_filled(table, "score", "accuracy"),
        val_score=_first_filled(table, "val_score", "val_accuracy"),
    )


def _first_filled(table: pl.DataFrame, *names: str) -> pl.Expr:
    found = (numbers(table, name, "the probes table") for name in names if name in table)
    return pl.coalesce(pl.lit(None, pl.Float64), *found)


def _levels(column: pl.Series) -> pl.Series:
    text = column.cast(pl.String).str.normalize("NFC")
    if column.dtype.is_float():  # pandas writes a column of counts that has gaps as decimals
        text = text.str.strip_suffix(".0")
    return text.fill_null("all" if column.name == "shots" else "none")


def _having(table: pl.DataFrame, column: str, value: object) -> pl.DataFrame:
    if value is None:
        return table
    known, text = _levels(table[column]), unicodedata.normalize("NFC", str(value))
    if text not in known:
        hint = suggest(text, known.unique(maintain_order=True))
        more = (
            (" To fit it, give fit ", Flag("layers"), f" {text}.")
            if column == "layer" and "+" in text
            else ()
        )
        raise InputError(f'No probe has {column} "{value}". {hint}', *more)
    return table.filter(known == text)


def _refuse_several(table: pl.DataFrame, where: str) -> None:
    """Names each choice that is open, less those that another settles."""
    open_ones: list[str] = []
    for column in (*_FLAGGED, *_OTHERS, *["step"] * ("step" in table)):
        if table.n_unique([*open_ones, column]) > (table.n_unique(open_ones) if open_ones else 1):
            open_ones.append(column)
    parts: list[object] = []
    for column in open_ones:
        levels = _levels(table[column]).unique(maintain_order=True)
        typed = [shlex.quote(one if column in _FLAGGED else f"{column}={one}") for one in levels]
        parts += [" and by " if parts else "", Flag(column if column in _FLAGGED else "where")]
        parts += [f" ({some_of(typed)})"]
    if parts:
        advice = " `tunnelprobe rank` compares the backbones." if "backbone" in open_ones else ""
        raise InputError(f"{where} has several kinds of probe. Choose one by ", *parts, ".", advice)


def _chosen(curve: pl.DataFrame) -> tuple[Row, str]:
    """The row that `metrics` chooses, and a clause that says how."""
    single = curve.drop_nulls(["layer_index", "score"])
    if single.is_empty():
        names = some_of(curve["layer"].unique(maintain_order=True))
        raise InputError("No single layer has a score to be chosen by. Give ", Flag("layer"), f" ({names}).")
    # Alone and with no store, it is an OOD set whose predictions are not read.
    bare = single.select(
        "dataset", "layer", "layer_index", "task", "score_name", "score", "val_score", "^val_loss$"
    )
    found = metrics(bare.unique("layer", keep="first"), bootstrap=False).row(0, named=True)
    row = single.filter(layer_index=found["chosen_layer"]).row(0, named=True)
    flattery = ", which flatters its score" if found["chosen_on"] == "test" else ""
    return row, f", the layer chosen on {found['chosen_on']}{flattery}"

"""Which score a probes table is measured by: it becomes `score`, with `val_score` and `score_name`."""

import logging
from dataclasses import dataclass

import polars as pl

from tunnelprobe.analysis.recipes import CURVE
from tunnelprobe.analysis.scales import ACCURACIES, ERRORS, FRACTIONS
from tunnelprobe.cells import numbers
from tunnelprobe.errors import Flag, InputError
from tunnelprobe.scores import SCORES

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Asked:
    """The column to measure, or None for each probe's own score."""

    column: str | None = None
    is_accuracy: bool = False  # in another tool's table, whatever it is called

    @classmethod
    def of(cls, score: str | None, accuracy: str) -> "Asked":
        if accuracy == "accuracy":
            return cls(score)
        if score not in (None, accuracy):
            raise InputError(Flag("score"), " and ", Flag("accuracy"), " name two columns. Give one.")
        return cls(accuracy, score is None)


def follow_own(table: pl.DataFrame, asked: Asked, where: str) -> pl.DataFrame:
    """For a table that names its scores. A probe that was selected by another one says so in `settings`."""
    own, column = pl.col("score_name"), asked.column
    for name, older in (("score", "accuracy"), ("val_score", "val_accuracy")):
        values = _values(table, name, table["score_name"], where)
        if table[name].has_nulls():  # such as rows of the first release, pasted in
            values = values.fill_null(_values(table, older, table["score_name"], where, only=["accuracy"]))
        table = table.with_columns(values)
    table = table.with_columns(numbers(table, "chance", where))
    if column in (None, "score"):
        return table
    name = column if column in SCORES else "accuracy"
    same = own == column
    renamed = (own == "accuracy") & pl.lit(name in ACCURACIES)
    selected = pl.format("selected_by={}", own) + ("" if name == column else f" accuracy={column}")
    remark = pl.when(renamed).then(pl.lit(f"accuracy={column}")).otherwise(selected)
    return table.with_columns(
        pl.when(same).then(pl.col("val_score", "chance")),
        score=_values(table, column, pl.repeat(name, table.height, eager=True), where),
        score_name=pl.lit(name),
        settings=_settings(pl.when(~same).then(remark)),
        probe_key=pl.when(pl.lit(name == column)).then("probe_key"),
    )


def follow_plain(table: pl.DataFrame, asked: Asked, column: str, where: str, replaces: bool) -> pl.DataFrame:
    """For any other table. If `column` `replaces` an accuracy, what was recorded about that is dropped."""
    known = asked.column in (ACCURACIES if asked.is_accuracy else SCORES)
    table = table.with_columns(score_name=pl.lit(asked.column if known else "accuracy"))
    if replaces:
        table = table.with_columns(
            pl.lit(None, pl.String).alias("probe_key"), settings=_settings(pl.lit(f"accuracy={asked.column}"))
        )
    if replaces or table["score_name"][0] not in ACCURACIES:
        table = table.with_columns(val_accuracy=None)
    return table.with_columns(
        score=_values(table, column, table["score_name"], where),
        val_score=_values(table, "val_accuracy", table["score_name"], where),
    )


def _settings(remark: pl.Expr) -> pl.Expr:
    return pl.concat_str("settings", remark, separator=" ", ignore_nulls=True).replace("", None)


def _values(
    table: pl.DataFrame, name: str, scores: pl.Series, where: str, only: list[str] | None = None
) -> pl.Series:
    """A column's numbers, each checked as the score that its row holds."""

    def cells(names: list[str]) -> pl.DataFrame:
        return table.with_columns(pl.when(scores.is_in(names)).then(name).alias(name))

    values = _fractions(cells(only or FRACTIONS), name, where)
    if only or scores.is_in(FRACTIONS).all():
        return values
    others = numbers(cells([one for one in SCORES if one not in FRACTIONS]), name, where)
    lowest = scores.replace_strict(dict.fromkeys(ERRORS, 0.0) | {"correlation": -1.001}, default=None)
    if (bad := (others < lowest) | ((others > 1.001) & ~scores.is_in(ERRORS))).any():
        row = bad.arg_true()[0]
        raise InputError(
            f'{where}, data row {row + 1}: "{name}" is {others[row]:g}, which no '
            f"{SCORES[scores[row]].words} can be. Correct it, and give no percentages."
        )
    return values.fill_null(others)


def _fractions(table: pl.DataFrame, name: str, where: str) -> pl.Series:
    """Accuracies as fractions. They are percentages only if every curve says so, and not for one typo."""
    column, percent = table[name], False
    if column.dtype == pl.String and column.str.ends_with("%").all():
        column, percent = column.str.strip_suffix("%").str.replace(",", ".", literal=True), True
    values = numbers(column.to_frame(), name, where)
    if not percent and (values > 1).sum() > values.count() / 2:
        peaks = table.with_columns(values).group_by(CURVE).agg(pl.col(name).max())[name]
        if percent := bool((peaks > 1).all()):
            _logger.info('%s: "%s" is read as percentages.', where, name)
    # A sum of shares may pass 1 by rounding.
    if (bad := ~values.is_between(0, 100 if percent else 1 + 1e-9)).any():
        row = bad.arg_true()[0]
        raise InputError(
            f'{where}, data row {row + 1}: "{name}" is {values[row]:g}. '
            "Give every accuracy as a fraction from 0 to 1, or every one as a percentage."
        )
    return values / 100 if percent else values

"""Picking the rows of a results table: `--where` filters, and levels as users type them."""

import operator
import re
import unicodedata
from collections.abc import Sequence

import polars as pl

from tunnelprobe.analysis.recipes import FIRST_AIM, SOLVING, has_aim, natural
from tunnelprobe.analysis.results import composed
from tunnelprobe.cells import numbers
from tunnelprobe.errors import Flag, InputError, suggest
from tunnelprobe.tables import TableSource, column_key, describe, read_table

Where = str | pl.Expr | Sequence[str | pl.Expr]

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def level_text(value: object) -> str:
    """How a level is shown: 1.0 is "1"."""
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def levels_of(column: pl.Series) -> pl.Series:
    """A column's cells as `level_text`. An empty `shots` means all rows, and is the level "all"."""
    text = pl.Series(column.name, [None if v is None else level_text(v) for v in column], dtype=pl.String)
    return text.fill_null("all") if column_key(column.name) == "shots" else text


def sorted_levels(column: pl.Series) -> list[str]:
    order = natural("level") if column.dtype == pl.String else pl.col("level")
    levels = column.unique().to_frame("level").sort(order.alias("order"), "level", nulls_last=True)["level"]
    return levels_of(levels.alias(column.name)).drop_nulls().unique(maintain_order=True).to_list()


def find_level(column: pl.Series, typed: object, *flag: object) -> str:
    """The level that `typed` spells. `flag` opens the message if there is none."""
    levels, text = sorted_levels(column), unicodedata.normalize("NFC", level_text(typed).strip())
    if text in levels:
        return text
    if column.dtype == pl.Boolean:
        text = text.lower()
    elif (
        column.dtype.is_numeric()
        and (number := pl.Series([text]).cast(pl.Float64, strict=False)[0]) is not None
    ):
        text = level_text(number)
    if text not in levels:
        raise InputError(*flag, f': "{column.name}" is never {text}. {suggest(text, levels)}')
    return text


def naming_none(table: pl.DataFrame) -> pl.DataFrame:
    """In our own tables, having no folds, other test set or control is the level "none"."""
    names = [name for name in ("folds", "test_on", "control") if name in table and table[name].has_nulls()]
    return table.with_columns(levels_of(table[n]).fill_null("none") for n in names if has_aim(table))


def select_rows(source: TableSource, columns: Sequence[str], where: Where) -> pl.DataFrame:
    """Read a table that has `columns`, and keep the rows that meet every condition."""
    table = read_table(source, required=columns, optional=["backbone", *SOLVING])
    for name in columns:
        if table.schema[name].is_nested():
            raise InputError(f'{describe(source)}: the column "{name}" holds lists. Give one value a cell.')
    table = table.with_columns(
        pl.col(pl.Categorical, pl.Enum).cast(pl.String), pl.col(pl.Float32, pl.Float64).fill_nan(None)
    ).pipe(composed)
    _refuse_totals(table, describe(source))
    if has_aim(table):
        table = table.with_columns(
            pl.col(f"^{n}$").cast(pl.String).fill_null(v) for n, v in FIRST_AIM.items()
        )
    conditions = [where] if isinstance(where, str | pl.Expr) else where
    masks = [
        c if isinstance(c, pl.Expr) else _mask(naming_none(table), c, describe(source)) for c in conditions
    ]
    kept = table.filter(*masks) if masks else table
    if kept.is_empty():
        raise InputError(f"no row of {describe(source)} meets every ", Flag("where"), ". Loosen one.")
    return kept


def check_one_unit(rows: pl.DataFrame, metric: str) -> None:
    """Scores and gains of different kinds, or in different targets' units, have no mean."""
    if has_aim(rows) and re.fullmatch(r"gain(_low|_high)?|(.*_)?score", metric):
        rows = rows.drop_nulls(metric)
        for name in ("score_name", "target") if "mae" in rows["score_name"] else ("score_name",):
            if name in rows.columns and len(levels := sorted_levels(rows[name])) > 1:
                problem = f'"{metric}" has another unit for each "{name}". Keep one with '
                raise InputError(problem, Flag("where"), f" {name}={levels[0]}, or use retained.")


def _refuse_totals(table: pl.DataFrame, source: str) -> None:
    """A spreadsheet's last row would pass for one more experiment. "mean" may also be a pooling."""
    has_gaps = any(column[-1] is None and column.null_count() == 1 for column in table)
    words = ["total", "grand total", "sum", *(["average", "mean"] if has_gaps else [])]
    text = table.select(pl.col(pl.String).exclude("target" if has_aim(table) else "^$"))
    found = pl.all().str.to_lowercase().str.strip_chars(" :").is_in(words)
    for column, only_last in zip(text, text.select(found.last() & (found.sum() == 1)), strict=True):
        if only_last[0]:
            raise InputError(f'{source} ends in a row called "{column[-1]}", which is no result. Remove it.')


def _mask(table: pl.DataFrame, condition: str, source: str) -> pl.Series:
    flag = Flag("where"), f' "{condition}"'
    parts = re.fullmatch(r"\s*(.+?)\s*(==|!=|<=|>=|=|<|>)\s*(.+?)\s*", condition)
    if parts is None:
        raise InputError(*flag, ' is not a condition. Write it like "dataset=pets,cars" or "depth>=12".')
    name, sign, value = parts.groups()
    value = unicodedata.normalize("NFC", value)
    table = read_table(table, optional=[name])
    if name not in table.columns:
        raise InputError(*flag, f': {source} has no column "{name}". {suggest(name, table.columns)}')
    if sign in _ORDERINGS:
        bound = pl.Series([value]).cast(pl.Float64, strict=False)[0]
        if bound is None:
            raise InputError(*flag, f": {sign} needs a number. Use = or != for text.")
        return pl.Series(_ORDERINGS[sign](numbers(table, name, source), bound))
    cells = levels_of(table[name])
    typed = [value] if value in cells else value.split(",")
    found = cells.is_in([find_level(table[name], level, *flag) for level in typed]).fill_null(False)
    return ~found if sign == "!=" else found

"""Picking the rows of a results table: `--where` conditions, and levels as users type them.

A level is one value of a column, as text: the levels of "depth" may be "11" and "17".
"""

import operator
import re
import unicodedata
from collections.abc import Sequence

import polars as pl

from tunnelprobe.analysis.recipes import SOLVER_COLUMNS, natural_sort_key
from tunnelprobe.errors import Flag, InputError, suggest
from tunnelprobe.scores import IN_TARGET_UNITS
from tunnelprobe.tables.cells import numbers, with_composed_accents
from tunnelprobe.tables.parts import PLACE_COLUMNS, names_its_parts, part_order, with_residual_for_null
from tunnelprobe.tables.reader import TableSource, describe, read_table
from tunnelprobe.tables.schemas import column_key
from tunnelprobe.tables.upgrading import names_its_scores, with_default_target

Where = str | pl.Expr | Sequence[str | pl.Expr]

_CONDITION = re.compile(r"\s*(.+?)\s*(==|!=|<=|>=|=|<|>)\s*(.+?)\s*")
_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_IN_UNITS_OF_A_SCORE = re.compile(r"gain(_low|_high)?|(.*_)?score")


def select_rows(source: TableSource, columns: Sequence[str], where: Where) -> pl.DataFrame:
    """Read a table that has `columns`, and return the rows that meet every condition."""
    table_name = describe(source)
    conditions = [where] if isinstance(where, str | pl.Expr) else where
    required = [name for name in columns if name not in PLACE_COLUMNS]
    table = read_table(source, required=required, optional=["backbone", *SOLVER_COLUMNS, *columns])
    table = _with_variables_as_named(table, [*columns, *_columns_of(conditions)])
    for name in columns:
        if name not in table:
            raise InputError(f'{table_name} has no column "{name}". {suggest(name, table.columns)}')
        if table.schema[name].is_nested():
            raise InputError(f'{table_name}: the column "{name}" holds lists. Give one value a cell.')
    table = table.with_columns(
        pl.col(pl.Categorical, pl.Enum).cast(pl.String),
        pl.col(pl.Float32, pl.Float64).fill_nan(None),
    )
    table = with_composed_accents(table)
    _refuse_totals(table, table_name)
    if names_its_scores(table):
        table = with_residual_for_null(with_default_target(table))

    masks: list[pl.Expr | pl.Series] = []
    for condition in conditions:
        if isinstance(condition, pl.Expr):
            masks.append(condition)
        else:
            masks.append(_rows_meeting(with_none_as_level(table), condition, table_name))
    kept = table.filter(*masks) if masks else table
    if kept.is_empty():
        raise InputError(f"no row of {table_name} meets every ", Flag("where"), ". Loosen one.")
    return kept


def _columns_of(conditions: Sequence[str | pl.Expr]) -> list[str]:
    """Return the columns that some typed conditions name."""
    matches = [_CONDITION.fullmatch(condition) for condition in conditions if isinstance(condition, str)]
    return [match[1] for match in matches if match]


def _with_variables_as_named(table: pl.DataFrame, names: Sequence[str]) -> pl.DataFrame:
    """Return a table in which "part" and "head", if among `names`, hold the variables that were called so.

    Where our own column of that name tells rows apart, it stays, and the variable is NAME_variable.
    """
    for name in PLACE_COLUMNS:
        variable = f"{name}_variable"
        if name in names and variable in table and (name not in table or table[name].n_unique() == 1):
            table = table.with_columns(table[variable].alias(name))
    return table


def check_one_unit(rows: pl.DataFrame, metric: str) -> None:
    """Raise InputError if a metric mixes scores of different kinds, or errors in different targets' units."""
    if not names_its_scores(rows) or not _IN_UNITS_OF_A_SCORE.fullmatch(metric):
        return
    rows = rows.drop_nulls(metric)
    has_target_units = rows["score_name"].is_in(IN_TARGET_UNITS).any()
    unit_columns = ["score_name", "target"] if has_target_units else ["score_name"]
    for name in unit_columns:
        levels = sorted_levels(rows[name]) if name in rows.columns else []
        if len(levels) > 1:
            problem = f'"{metric}" has another unit for each "{name}". Keep one with '
            raise InputError(problem, Flag("where"), f" {name}={levels[0]}, or use retained.")


def level_text(value: object) -> str:
    """Return a value as the level that is shown and typed: 1.0 is "1", and True is "true"."""
    if isinstance(value, bool):
        return str(value).lower()
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def levels_of(column: pl.Series) -> pl.Series:
    """Return the level of each cell. An empty `shots` means all rows, and is the level "all"."""
    texts = [None if value is None else level_text(value) for value in column]
    levels = pl.Series(column.name, texts, dtype=pl.String)
    return levels.fill_null("all") if column_key(column.name) == "shots" else levels


def sorted_levels(column: pl.Series) -> list[str]:
    """Return a column's distinct levels: numbers by size, and text with "epoch 2" before "epoch 10"."""
    order = natural_sort_key("level") if column.dtype == pl.String else pl.col("level")
    if column.name == "part" and names_its_parts(column.to_frame()):
        order = part_order("level")
    values = column.unique().to_frame("level").sort(order.alias("order"), "level", nulls_last=True)
    levels = levels_of(values["level"].alias(column.name))
    return levels.drop_nulls().unique(maintain_order=True).to_list()


def find_level(column: pl.Series, typed: object, *message_start: object) -> str:
    """Return the level of a column that `typed` spells, or raise an InputError that begins as given."""
    levels = sorted_levels(column)
    text = unicodedata.normalize("NFC", level_text(typed).strip())
    if text in levels:
        return text
    if column.dtype == pl.Boolean:
        text = text.lower()
    elif column.dtype.is_numeric() and _as_number(text) is not None:
        text = level_text(_as_number(text))
    if text not in levels:
        raise InputError(*message_start, f': "{column.name}" is never {text}. {suggest(text, levels)}')
    return text


def with_none_as_level(table: pl.DataFrame) -> pl.DataFrame:
    """Return one of our tables with the level "none" for having no folds, other test set or control."""
    if not names_its_scores(table):
        return table
    for name in ("folds", "test_on", "control"):
        if name in table and table[name].has_nulls():
            table = table.with_columns(levels_of(table[name]).fill_null("none"))
    return table


def _as_number(text: str) -> float | None:
    number: float | None = pl.Series([text]).cast(pl.Float64, strict=False)[0]
    return number


def _rows_meeting(table: pl.DataFrame, condition: str, table_name: str) -> pl.Series:
    """Return a boolean for each row: whether it meets a condition such as "dataset=pets,cars"."""
    message_start = (Flag("where"), f' "{condition}"')
    parts = _CONDITION.fullmatch(condition)
    if parts is None:
        advice = ' is not a condition. Write it like "dataset=pets,cars" or "depth>=12".'
        raise InputError(*message_start, advice)
    name, sign, value = parts.groups()
    value = unicodedata.normalize("NFC", value)
    table = read_table(table, optional=[name])
    if name not in table.columns:
        problem = f': {table_name} has no column "{name}". {suggest(name, table.columns)}'
        raise InputError(*message_start, problem)

    if sign in _ORDERINGS:
        bound = _as_number(value)
        if bound is None:
            raise InputError(*message_start, f": {sign} needs a number. Use = or != for text.")
        return pl.Series(_ORDERINGS[sign](numbers(table, name, table_name), bound))

    cells = levels_of(table[name])
    typed = [value] if value in cells else value.split(",")  # a level may itself hold a comma
    levels = [find_level(table[name], level, *message_start) for level in typed]
    matches = cells.is_in(levels).fill_null(False)
    return ~matches if sign == "!=" else matches


def _refuse_totals(table: pl.DataFrame, table_name: str) -> None:
    """Raise InputError if the last row is a spreadsheet's total, which would pass for one more experiment."""
    words = ["total", "grand total", "sum"]
    # "mean" may also name a pooling, so it counts only in a last row that leaves some column empty.
    if any(column[-1] is None and column.null_count() == 1 for column in table):
        words += ["average", "mean"]
    text = table.select(pl.col(pl.String))
    if names_its_scores(table):
        text = text.drop("target", strict=False)
    is_word = pl.all().str.to_lowercase().str.strip_chars(" :").is_in(words)
    only_in_last_row = text.select(is_word.last() & (is_word.sum() == 1))
    for column, is_total in zip(text, only_in_last_row, strict=True):
        if is_total[0]:
            problem = f'{table_name} ends in a row called "{column[-1]}", which is no result. Remove it.'
            raise InputError(problem)

"""Metrics averaged over a backbone's OOD sets, and the strength of its tunnel."""

from collections.abc import Sequence

import polars as pl

from tunnelprobe.analysis.recipes import recipe_of
from tunnelprobe.analysis.rows import Where, select_rows
from tunnelprobe.cells import numbers
from tunnelprobe.errors import Flag, InputError, warn
from tunnelprobe.files import PathLike
from tunnelprobe.names import Names, as_names
from tunnelprobe.tables import TableSource, check_output, describe, write_table

STRENGTHS = {"negligible": 95, "weak": 90, "medium": 80, "strong": 0}  # from this % retained


def strength(retained: pl.Expr) -> pl.Expr:
    rounded = retained.round(9)  # 100 * 0.57 / 0.6 must count as 95
    return pl.coalesce(pl.when(rounded >= floor).then(pl.lit(name)) for name, floor in STRENGTHS.items())


def mean_intervals(table: pl.DataFrame, keys: Sequence[str], names: Sequence[str]) -> pl.DataFrame:
    """Per group, `n_datasets` and each column's mean with its 95% Student interval (n − 1 degrees)."""
    from scipy.special import stdtrit

    grouped = table.group_by(keys, maintain_order=True)
    result = grouped.agg(n_datasets=pl.len().cast(pl.Int64))
    for name in names:
        column = pl.col(name)
        parts = grouped.agg(
            column.mean().alias(".mean"), column.std().alias(".sd"), column.count().alias(".n")
        )
        mean, n = parts[".mean"], parts[".n"].cast(pl.Float64)
        margin = pl.Series(stdtrit(n.to_numpy() - 1, 0.975)) * parts[".sd"] / n.sqrt()
        result = result.with_columns(
            mean.alias(name), (mean - margin).alias(f"{name}_low"), (mean + margin).alias(f"{name}_high")
        )
    return result


def summarize(
    table: TableSource,
    *,
    group: Names = "backbone",
    retained: str = "retained",
    where: Where = (),
    out: PathLike | None = None,
) -> pl.DataFrame:
    """Mean % retained and tunnel strength per backbone, from any table with a row per OOD set.

    `group` names the columns that identify a backbone. Solvers, shots, seeds, targets and controls keep
    rows of their own.
    """
    check_output(out, "summarize", [table])
    keys = as_names(group)
    if not keys or retained in keys:
        raise InputError(
            Flag("group"), f' must name the columns that identify a backbone, without "{retained}".'
        )
    rows = select_rows(table, [*keys, retained], where)
    values = numbers(rows, retained, describe(table))
    if not values.is_between(0, 100.001).all() or (values <= 1).all():
        raise InputError(f'{describe(table)}: "{retained}" must hold percentages, from 0 to 100.')
    if values.has_nulls():
        warn(f'Rows left out for an empty "{retained}": {values.null_count()}.')
    keys += [name for name in recipe_of(rows) if name not in keys]
    rows = rows.select(*keys, values.alias("retained")).drop_nulls("retained")
    summary = mean_intervals(rows, keys, ["retained"]).with_columns(strength=strength(pl.col("retained")))
    if out is not None:
        write_table(summary, out)
    return summary

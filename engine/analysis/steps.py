"""Tables with a `step`: a backbone at several moments of its training, each measured as one of its own."""

import polars as pl

from tunnelprobe.analysis.recipes import CURVE
from tunnelprobe.errors import InputError

# What a monitor records of each layer, beside its probes.
MONITORED = ("numerical_rank", "effective_rank", "within_between", "nc1", "failure")

_STEPS = {"backbone": pl.String, "run": pl.String, "step": pl.Int64}


def check_runs(tables: list[pl.DataFrame]) -> None:
    """A monitor is named after its folder, and two runs may have folders of one name."""
    own = [table.select(*CURVE, "store") for table in tables if {"step", "failure"} <= {*table.columns}]
    if own[1:]:
        curves = pl.concat(one.drop_nulls("store").unique(CURVE) for one in own).unique()
        if (mixed := curves.filter(pl.len().over(CURVE) > 1)).height:
            raise InputError(
                f'two monitored runs are both called "{mixed["backbone"][0]}". Give each monitor its own '
                "name, or rename one in its table."
            )


def part_steps(probes: pl.DataFrame) -> tuple[pl.DataFrame, pl.DataFrame]:
    """The probes, with a name for each step, and a table of those names with their `run` and `step`.

    A backbone has steps if some probe of it comes at two. Any other column of that name is a variable.
    """
    if "step" not in probes or not probes.schema["step"].is_numeric():
        return probes, pl.DataFrame(schema=_STEPS)
    step, backbone = pl.col("step"), pl.col("backbone")
    repeated = step.n_unique().over(*CURVE, "layer") > 1
    stepped = backbone.is_in(probes.filter(repeated)["backbone"].unique().to_list())
    if (odd := probes.filter(stepped, (step % 1 != 0).fill_null(True))).height:
        raise InputError(
            f'the backbone "{odd["backbone"][0]}" has steps, and a row whose "step" is empty or not a whole '
            "number. Give it one, or give that row another backbone's name."
        )
    number = step.cast(pl.Int64, strict=False)
    name = pl.format("{} at step {}", backbone, number)
    steps = probes.filter(stepped).select(backbone=name, run=backbone, step=number).unique()
    named = probes.with_columns(backbone=pl.when(stepped).then(name).otherwise(backbone))
    return named, steps.sort("run", "step")

"""Tables with a `step`: a backbone at several moments of its training, each measured as one of its own."""

import polars as pl

from tunnelprobe.analysis.recipes import CURVE
from tunnelprobe.errors import InputError

# What a monitor records of each layer, beside its probes.
MONITORED = ("numerical_rank", "effective_rank", "within_between", "nc1", "failure")

_STEPS = {"backbone": pl.String, "run": pl.String, "step": pl.Int64}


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

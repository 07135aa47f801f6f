"""The `[[fit]]` tables of a study file, checked by `fit`'s own rules."""

from typing import Any

from tunnelprobe.errors import InputError
from tunnelprobe.probes.options import FitOptions
from tunnelprobe.probes.settings import describe, solver_options
from tunnelprobe.study.keys import (
    COUNT,
    NUMBER,
    TEXT,
    Kind,
    Table,
    as_list,
    at_key,
    axis,
    check_keys,
    numbered,
)

MAX_RUNS = 10_000

_SOLVER_OPTIONS = {
    **dict.fromkeys(["max_iterations", "neighbors", "batch_size", "epochs", "inner_folds"], COUNT),
    **dict.fromkeys(["precision", "metric", "preset", "search"], TEXT),
    **dict.fromkeys(["learning_rate", "weight_decay"], NUMBER),
}
FIT_KEYS = _SOLVER_OPTIONS | {
    "solver": axis(TEXT),
    "shots": axis(Kind('a whole number from 1 or "all"', lambda v: v == "all" or COUNT.accepts(v))),
    "l2": axis(NUMBER),
    "seeds": COUNT,
    "memory": TEXT,
}


def read_fits(tables: Any, protocol: str | None) -> tuple[list[Table], list[Table]]:
    """The keyword arguments of each call of `fit`, and a row for each probe that they give a layer."""
    fits: list[Table] = []
    runs: dict[tuple[Any, ...], str] = {}
    for key, table in numbered("fit", tables):
        options = check_keys(table, FIT_KEYS, key)
        solvers = as_list(options.get("solver", "adamw" if protocol else "logistic"))
        shots = [None if count == "all" else count for count in as_list(options.get("shots", "all"))]
        seeds = options.get("seeds", 1)
        with at_key(key):
            request = FitOptions((), protocol=protocol, **options)
        if len(runs) + len(solvers) * len(shots) * seeds > MAX_RUNS:
            raise InputError(
                f"{key} passes the limit of {MAX_RUNS:,} probes a layer. Use fewer shots or seeds."
            )
        for solver in (solver_options(request, name, None) for name in request.solvers):
            for run in (
                (solver.name, describe(solver), count, seed) for count in shots for seed in range(seeds)
            ):
                if runs.setdefault(run, key) != key:
                    raise InputError(f"{key} repeats {solver.name} probes of {runs[run]}. Remove the repeat.")
        fits.append(options | {"solver": solvers, "shots": shots, "seeds": seeds})
    return fits, [dict(zip(("solver", "settings", "shots", "seed"), run, strict=True)) for run in runs]

"""The `[[fit]]` tables of a study file, checked by `fit`'s own rules."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from tunnelprobe.errors import InputError
from tunnelprobe.files import fingerprint
from tunnelprobe.identity import given_identity
from tunnelprobe.names import match_names
from tunnelprobe.probes.options import FitOptions
from tunnelprobe.probes.settings import describe
from tunnelprobe.probes.solvers import solver_identity
from tunnelprobe.study.keys import (
    Table,
    at_key,
    axes_of,
    check_keys,
    keys_of,
    keywords,
    map_paths,
    numbered,
    points,
)

MAX_RUNS = 10_000
FIT_KEYS = keys_of(FitOptions, "datasets")
RUN_COLUMNS = ("solver", "settings", "shots", "seed")


@dataclass(frozen=True)
class Fit:
    """One call of `fit`, by its keywords. `runs` has the `RUN_COLUMNS` of each probe that a layer gets.

    `datasets` are those of the study that it is applied to.
    """

    key: str
    options: Table
    solvers: list[list[object]]  # their identities
    runs: list[tuple[Any, ...]]
    datasets: list[str]

    @property
    def makes_curves(self) -> bool:
        return not all("+" in pattern for pattern in self.options.get("layers", ["*"]))

    def test_sets(self, datasets: Sequence[str], backbone: str) -> list[str]:
        with at_key(f"{self.key}.test_on"):
            return match_names(self.options.get("test_on", ()), datasets, "dataset", backbone)


def may_regress(options: Table) -> bool:
    """Whether the solver waits on a target's task, which is known only once its column is read."""
    return "solver" not in options and not options.keys().isdisjoint({"target", "targets", "task"})


def read_fits(tables: Any, protocol: str | None, folder: Path, datasets: list[str]) -> list[Fit]:
    fits: dict[str, Fit] = {}
    room = MAX_RUNS
    for key, written in numbered("fit", tables):
        table = check_keys(written, FIT_KEYS, key, grid=True)
        for point in points(table, axes_of(table, FIT_KEYS)):
            options = keywords(point, FIT_KEYS, folder)
            with at_key(f"{key}.datasets"):
                applied = match_names(options.pop("datasets", None), datasets, "dataset", "[datasets]")
            with at_key(key):
                request = FitOptions((), protocol=protocol, **options)
                solvers = [request.for_solver(name, None) for name in request.solvers]
            parts = solvers, request.shot_counts, range(min(request.seeds, MAX_RUNS + 1))
            if (room := room - math.prod(map(len, parts))) < 0:
                raise InputError(f"{key} passes the limit of {MAX_RUNS:,} probes a layer. Shorten its lists.")
            runs = [(solver.name, describe(solver), *rest) for solver, *rest in product(*parts)]
            if may_regress(options):
                solvers.append(request.for_solver("ridge", None))
            fit = Fit(key, options, list(map(solver_identity, solvers)), runs, applied)
            same = fingerprint([fit.solvers, applied, given_identity(FitOptions, map_paths(options, str))])
            if (first := fits.setdefault(same, fit).key) != key:
                raise InputError(f"{key} repeats the probes of {first}. Remove the repeat.")
    return list(fits.values())


def count_probes(fits: Sequence[Fit], layers: Sequence[str], backbone: str) -> int:
    """At the least, for one dataset: a run may have several targets or test sets."""
    probed: dict[tuple[Any, ...], set[str]] = {}
    for fit in fits:
        chosen = set()
        with at_key(f"{fit.key}.layers"):
            for pattern in fit.options.get("layers", ["*"]):
                parts = [pattern] if pattern in layers else pattern.split("+")
                found = match_names(parts, layers, "layer", backbone)
                chosen |= {pattern} if parts[1:] else set(found)
        for run in fit.runs:
            probed.setdefault(run, set()).update(chosen)
    return sum(map(len, probed.values()))

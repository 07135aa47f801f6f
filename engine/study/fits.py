"""The `[[fit]]` tables of a study file, checked by the rules of `fit` itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from tunnelprobe.errors import InputError
from tunnelprobe.files import fingerprint
from tunnelprobe.options.declaring import given_identity
from tunnelprobe.places import Place, match_layers
from tunnelprobe.probes.design.unions import match_datasets, match_test_sets
from tunnelprobe.probes.options import FitOptions
from tunnelprobe.probes.solvers.options import describe
from tunnelprobe.probes.solvers.registry import solver_identity
from tunnelprobe.study.keys import (
    Table,
    at_key,
    axes_of,
    check_keys,
    grid_points,
    keys_of,
    keywords,
    map_paths,
    numbered,
)

MAX_PROBES_A_LAYER = 10_000
FIT_KEYS = keys_of(FitOptions, "datasets")


class ProbeVariant(NamedTuple):
    """One of the ways in which a layer is probed. The fields are columns of the probes table."""

    solver: str
    settings: str | None
    shots: int | None
    seed: int


@dataclass(frozen=True)
class StudyFit:
    """One call of `fit` that a study makes for each backbone and dataset."""

    key: str  # its place in the file, such as "fit[2]"
    options: Table  # the keywords of `fit`
    solvers: list[list[object]]  # the identity of each solver that it may use
    variants: list[ProbeVariant]
    datasets: list[str]  # those of the study that it applies to, and any unions of them

    @property
    def layer_patterns(self) -> Sequence[str]:
        """The names and globs of its layers. A+B is two layers side by side."""
        patterns: Sequence[str] = self.options.get("layers", ["*"])
        return patterns

    @property
    def makes_curves(self) -> bool:
        """Whether it probes any single layer."""
        return not all("+" in pattern for pattern in self.layer_patterns)

    def test_sets(self, datasets: Sequence[str], backbone: str) -> list[str]:
        """Return those of a backbone's `datasets` that its `test_on` names."""
        with at_key(f"{self.key}.test_on"):
            return match_test_sets(self.options.get("test_on"), datasets, backbone)


def read_fits(tables: Any, protocol: str | None, folder: Path, datasets: list[str]) -> list[StudyFit]:
    """Return the distinct calls of `fit` that the tables ask for: one for each point of each table's grid."""
    fits: dict[str, StudyFit] = {}
    room = MAX_PROBES_A_LAYER
    for key, written in numbered("fit", tables):
        table = check_keys(written, FIT_KEYS, key, grid=True)
        for point in grid_points(table, axes_of(table, FIT_KEYS)):
            fit = _read_fit(key, keywords(point, FIT_KEYS, folder), protocol, datasets, room)
            room -= len(fit.variants)
            options = given_identity(FitOptions, map_paths(fit.options, str))
            first = fits.setdefault(fingerprint([fit.solvers, fit.datasets, options]), fit)
            if first.key != key:
                raise InputError(f"{key} repeats the probes of {first.key}. Remove the repeat.")
    return list(fits.values())


def _read_fit(key: str, options: Table, protocol: str | None, datasets: list[str], room: int) -> StudyFit:
    """Return one call of `fit`, which may give a layer at most `room` probes."""
    with at_key(f"{key}.datasets"):
        applied = match_datasets(options.pop("datasets", None), datasets, "[datasets]")
    with at_key(key):
        request = FitOptions((), protocol=protocol, **options)
        solvers = [request.for_solver(name, None) for name in request.solvers]
    if len(solvers) * len(request.shot_counts) * request.seeds > room:
        raise InputError(
            f"{key} passes the limit of {MAX_PROBES_A_LAYER:,} probes a layer. Shorten its lists."
        )
    variants = []
    for solver, shots, seed in product(solvers, request.shot_counts, range(request.seeds)):
        variants.append(ProbeVariant(solver.name, describe(solver), shots, seed))
    if may_regress(options):
        solvers.append(request.for_solver("ridge", None))
    return StudyFit(key, options, list(map(solver_identity, solvers)), variants, applied)


def may_regress(options: Table) -> bool:
    """Say whether the solver depends on a target's task, which is known only once its column is read."""
    return "solver" not in options and not options.keys().isdisjoint({"target", "targets", "task"})


def count_probes(fits: Sequence[StudyFit], layers: Mapping[str, Place | None], backbone: str) -> int:
    """Return how many probes one dataset gets. Several targets or test sets make this a lower bound."""
    layers_by_variant: dict[ProbeVariant, set[str]] = {}
    for fit in fits:
        chosen = set()
        with at_key(f"{fit.key}.layers"):
            for pattern in fit.layer_patterns:
                parts = [pattern] if pattern in layers else pattern.split("+")
                found = match_layers(parts, layers, backbone)
                chosen |= {pattern} if len(parts) > 1 else set(found)
        for variant in fit.variants:
            layers_by_variant.setdefault(variant, set()).update(chosen)
    return sum(map(len, layers_by_variant.values()))

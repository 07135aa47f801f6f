"""The paired tests and SHAP Slope that a report works out by itself, for the variables of its backbones.

They explain % retained. Nobody asked for these particular tests, so one that cannot be made is no error. The
reason is kept as a remark, and so is every warning.

A variable is a property of a backbone, such as its depth. % retained is the last layer's score as a
percentage of the best. A curve is one backbone's scores by layer on one dataset, and its recipe is how it was
probed (solver, shots, seed, target and so on). `ood` and `rows` have a row for each curve on an OOD set,
which is any dataset but the backbone's own training data.
"""

import warnings
from dataclasses import dataclass, field

import polars as pl

from tunnelprobe.analysis.filters import level_text
from tunnelprobe.analysis.metrics import METRIC_COLUMNS, with_variables
from tunnelprobe.analysis.paired import compare
from tunnelprobe.analysis.recipes import (
    PROBLEM_COLUMNS,
    distinguishing_columns,
    folds_follow_datasets,
    is_determined_by,
)
from tunnelprobe.analysis.results import Results
from tunnelprobe.analysis.slopes import shap_slope
from tunnelprobe.errors import InputError, TunnelprobeWarning, warn
from tunnelprobe.progress import Progress
from tunnelprobe.tables.parts import part_order

_FEWEST_BACKBONES_FOR_SHAP = 8
_SHAP_RESAMPLES = 25
_MOST_LEVELS_COMPARED = 6


@dataclass
class Effects:
    """Tables from `compare` and from `shap_slope`, and sentences that remark on them."""

    comparisons: list[pl.DataFrame] = field(default_factory=list)
    slopes: list[pl.DataFrame] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)


def find_effects(
    ood: pl.DataFrame, results: Results, *, paired: bool, shap: bool | None, progress: Progress | None
) -> Effects:
    """Return the effects of the backbones' variables. `ood` has the metrics of the OOD curves.

    `paired` and `shap` say which analyses to make. With `shap` None, a remark only offers SHAP Slope, since
    it takes seconds.
    """
    effects = Effects()
    variables = _varying_variables(ood, results)
    is_wanted = paired or shap is not False
    if not (is_wanted and variables and ood["retained"].count()):
        return effects
    with warnings.catch_warnings(record=True, action="always", category=TunnelprobeWarning) as caught:
        rows = _rows_of_first_recipe(ood, results)
        if paired:
            effects.comparisons = _compare_each(rows, variables)
        if shap:
            effects.slopes = _try_shap(rows, variables, progress)
        elif shap is None and _has_enough_for_shap(rows):
            warn("SHAP Slope is slow, so it is left out. Add it with --effects, or --shap TABLE.")
    messages = [str(warning.message) for warning in caught if warning.category is TunnelprobeWarning]
    effects.remarks = list(dict.fromkeys(messages))
    return effects


def _varying_variables(ood: pl.DataFrame, results: Results) -> list[str]:
    """Return the variables in which the backbones differ, not counting controls."""
    not_controls = ood.filter(pl.col("control").is_null())
    variables = results.variables.join(not_controls, on="backbone", how="semi").drop("backbone")
    varying = [column.name for column in variables if column.drop_nulls().n_unique() > 1]
    return [name for name in varying if name not in METRIC_COLUMNS]


def _rows_of_first_recipe(ood: pl.DataFrame, results: Results) -> pl.DataFrame:
    """Return the curves of one recipe that have a % retained, with their variables. Warn if there are more.

    It is the first recipe, but controls and probes that were tested on another dataset come last. Of
    several parts it is the residual stream.
    """
    solver_columns = ["solver", "shots", "seed"]
    all_rows = with_variables(ood, results).drop_nulls("retained")
    comes_last = pl.col("control", "test_on").is_not_null()
    first = all_rows.sort(comes_last, part_order(), maintain_order=True).head(1)
    keys = [*solver_columns, *PROBLEM_COLUMNS, "part"]
    if folds_follow_datasets(all_rows):
        keys.remove("folds")
    rows = all_rows.join(first, on=keys, how="semi", nulls_equal=True)
    if rows.height < all_rows.height:
        problem_columns = [name for name in distinguishing_columns(ood) if name in (*PROBLEM_COLUMNS, "part")]
        recipe = []
        for name in (*solver_columns, *problem_columns):
            if rows[name][0] is not None:
                recipe.append(f"{name} {level_text(rows[name][0])}")
        warn(f"These use one probe recipe only: {', '.join(recipe)}.")
    return rows


def _has_enough_for_shap(rows: pl.DataFrame) -> bool:
    return rows["backbone"].n_unique() >= _FEWEST_BACKBONES_FOR_SHAP


def _try_shap(rows: pl.DataFrame, variables: list[str], progress: Progress | None) -> list[pl.DataFrame]:
    """Return a list of one table of SHAP Slopes, or warn why there is none and return an empty list."""
    if not _has_enough_for_shap(rows):
        warn(f"There is no SHAP Slope, which needs {_FEWEST_BACKBONES_FOR_SHAP} backbones.")
        return []
    try:
        slopes = shap_slope(
            rows, target="retained", variables=variables, resamples=_SHAP_RESAMPLES, progress=progress
        )
    except InputError as error:
        warn(f"There is no SHAP Slope. `shap` says: {error}")
        return []
    return [slopes]


def _compare_each(rows: pl.DataFrame, variables: list[str]) -> list[pl.DataFrame]:
    """Test each variable between backbones that agree in every other, or warn why there is no test."""
    settable = [name for name in variables if name != "overparameterization"]  # it follows from the others
    tests = []
    for name in settable:
        n_levels = rows[name].n_unique()
        if n_levels > _MOST_LEVELS_COMPARED:
            warn(f'There is no test of "{name}": it has {n_levels} levels. Name two with `compare --levels`.')
        elif n_levels > 1:
            others = [other for other in settable if other != name]
            try:
                tests.append(_compare_variable(rows, name, [*others, "id_dataset"]))
            except InputError as error:
                warn(f'There is no test of "{name}". `compare` says: {error}')
    return tests


def _compare_variable(rows: pl.DataFrame, name: str, others: list[str]) -> pl.DataFrame:
    """Return the test of one variable, pairing backbones that agree in the `others` where possible."""

    def compare_ignoring(unmatched: list[str]) -> pl.DataFrame:
        """Return the test without matching on `unmatched`, and warn that the pairs differ in those."""
        match = [other for other in others if other not in unmatched]
        test = compare(rows, vary=name, match=[*match, "dataset"], metric="retained", unit="backbone")
        if unmatched:
            warn(f'The backbones paired for "{name}" also differ in {", ".join(unmatched)}.')
        return test

    # No pair can agree in a column that determines this variable, as an architecture does its depth.
    determining = [other for other in others if is_determined_by(rows, name, [other])]
    try:
        return compare_ignoring(determining)
    except InputError:
        return compare_ignoring(list(dict.fromkeys([*determining, "id_dataset"])))

"""SHAP Slope: how far a target moves as each variable goes from its lowest value to its highest.

As in Harun et al. 2024, gradient-boosted trees with Huber loss are fitted to the variables. A numeric one
enters as its rank, and a categorical one as an indicator for each level. Each variable's TreeSHAP values are
then regressed on its rank, scaled from 0 to 1, or on an indicator. The slope is in the target's own unit.

`model_r2` is in sample, as in the paper. We add `held_out_r2`, from five folds, and intervals from bootstrap
refits. Both keep the rows of a group together, since the OOD sets of one backbone are not independent.

A level is one value of a categorical variable. A row's recipe is how its probes were made: the solver, shots
and seed, and the problem (what is predicted, by which score, and any control).
"""

from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tunnelprobe.analysis.filters import (
    check_one_unit,
    levels_of,
    select_rows,
    sorted_levels,
    with_none_as_level,
)
from tunnelprobe.analysis.options import ShapOptions
from tunnelprobe.analysis.recipes import (
    PROBLEM_COLUMNS,
    folds_follow_datasets,
    has_only_untrained_controls,
    is_determined_by,
    recipe_columns,
)
from tunnelprobe.errors import Flag, InputError, warn
from tunnelprobe.options.declaring import takes
from tunnelprobe.options.parsing import as_names
from tunnelprobe.progress import Tally
from tunnelprobe.tables.cells import numbers
from tunnelprobe.tables.reader import describe
from tunnelprobe.tables.writer import check_output, write_table

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int64]

_MOST_LEVELS = 200
_FEWEST_ROWS = 4
_FEWEST_GROUPS = 4
_N_FOLDS = 5
_HIGH_CORRELATION = 0.7  # from here on, the trees may credit one variable with another's effect
# Rows that mix several values of these are refused. Mixing any other column of the recipe gets a warning.
_NEVER_POOLED = ("solver", "shots", "target", "task", "score_name", "test_on", "control", "part")


@dataclass(frozen=True)
class _Variable:
    """One variable, encoded as inputs for the trees, and as regressors for its slopes."""

    name: str
    inputs: FloatArray  # (rows, 1) of ranks, or (rows, levels) of indicators
    # For each slope, what the SHAP values are regressed on, of shape (rows,). The key is the slope's level,
    # or None if the variable is numeric.
    regressors: dict[str | None, FloatArray]
    baseline: str | None = None  # what a level is set against: the other level, or "the rest"


@dataclass(frozen=True)
class _Regression:
    """The data to which the trees are fitted."""

    variables: list[_Variable]
    x: FloatArray  # (rows, inputs): the variables' inputs, side by side
    y: FloatArray  # (rows,): the target
    groups: IntArray  # (rows,): the number of each row's group, from 0

    @property
    def n_groups(self) -> int:
        return int(self.groups.max()) + 1


@takes(ShapOptions)
def shap_slope(options: ShapOptions) -> pl.DataFrame:
    """Return the SHAP Slope of each variable, in the target's unit, with a 95% interval and held-out R².

    Text columns are categorical, as are those named in `categorical`. One with more than two levels gets a
    row for each level, against the rest. `slope_normalized` is a slope over the sum of the absolute slopes.
    """
    check_output(options.out, "shap", [options.table])
    names = as_names(options.variables)
    categorical = as_names(options.categorical)
    if not names or options.target in names:
        raise InputError(Flag("variables"), " must name the columns to explain by, and not the target.")
    if not set(categorical) <= set(names):
        raise InputError(Flag("categorical"), " must name columns that are in ", Flag("variables"), ".")

    source = describe(options.table)
    group_columns = as_names(options.group)
    rows = select_rows(options.table, [options.target, *names, *group_columns], options.where)
    rows = with_none_as_level(rows)
    if options.group is None and "backbone" in rows.columns and rows["backbone"].n_unique() > 1:
        group_columns = ["backbone"]
    rows = _usable_rows(rows, options.target, names, source)
    variables = _encode_variables(rows, names, categorical, source)
    regression = _Regression(
        variables,
        x=np.hstack([variable.inputs for variable in variables]),
        y=rows[options.target].to_numpy(),
        groups=_number_groups(rows, group_columns),
    )

    result = _explain(regression, names, group_columns, options)
    if options.out is not None:
        write_table(result, options.out)
    return result


def _explain(
    regression: _Regression, names: list[str], group_columns: list[str], options: ShapOptions
) -> pl.DataFrame:
    """Fit the trees, and return the table of slopes. A variable of `names` that is constant gets a null."""
    trees = _fit_trees(regression.x, regression.y, options.seed)
    slopes = _slopes(trees, regression, np.arange(len(regression.y)))
    margins = np.full(len(slopes), np.nan)
    held_out_r2 = None
    n_groups = regression.n_groups
    if n_groups < _FEWEST_GROUPS:
        warn(f"{n_groups} groups ({', '.join(group_columns)}) are too few for intervals or held-out R².")
    else:
        tally = Tally(options.progress, "shap", min(_N_FOLDS, n_groups) + options.resamples, "fits")
        held_out_r2 = _held_out_r2(regression, options.seed, tally)
        if options.resamples:
            margins = _bootstrap_margins(regression, options.resamples, options.seed, tally)

    labels = _slope_labels(regression.variables, names)
    of_constants = np.full(labels.height - len(slopes), np.nan)
    slopes = np.append(slopes, of_constants)
    margins = np.append(margins, of_constants)
    total = np.nansum(np.abs(slopes)) or np.nan
    table = labels.select(
        target=pl.lit(options.target),
        variable="variable",
        slope=pl.Series(slopes),
        slope_normalized=pl.Series(slopes / total),
        model_r2=pl.lit(float(trees.score(regression.x, regression.y))),
        level="level",
        baseline="baseline",
        slope_low=pl.Series(slopes - margins),
        slope_high=pl.Series(slopes + margins),
        held_out_r2=pl.lit(held_out_r2, pl.Float64),
        n_rows=pl.lit(len(regression.y), pl.Int64),
        n_groups=pl.lit(n_groups, pl.Int64),
        group=pl.lit(", ".join(group_columns) or "row"),
    )
    return table.fill_nan(None).sort("slope", descending=True, nulls_last=True, maintain_order=True)


def _slope_labels(variables: list[_Variable], names: list[str]) -> pl.DataFrame:
    """Return `variable`, `level` and `baseline` for each slope, and then for each constant variable."""
    labels = []
    for variable in variables:
        for level in variable.regressors:
            labels.append({"variable": variable.name, "level": level, "baseline": variable.baseline})
    encoded = {variable.name for variable in variables}
    labels += [{"variable": name} for name in names if name not in encoded]
    return pl.DataFrame(labels, schema=dict.fromkeys(["variable", "level", "baseline"], pl.String))


# From a table to the trees' inputs


def _usable_rows(rows: pl.DataFrame, target: str, names: list[str], source: str) -> pl.DataFrame:
    """Return the rows that have the target and every variable, or raise InputError if they would mislead."""
    _check_recipes_explained(rows, names, source)
    check_one_unit(rows, target)
    rows = rows.with_columns(numbers(rows, target, source))
    if "shots" in names and rows["shots"].has_nulls():
        rows = rows.with_columns(levels_of(rows["shots"]))  # an empty cell is the level "all"
    for name in (target, *names):
        if rows[name].has_nulls():
            warn(f'Rows left out for an empty "{name}": {rows[name].null_count()}.')
            rows = rows.drop_nulls(name)
    if rows.height < _FEWEST_ROWS or rows[target].n_unique() < 2:
        raise InputError(
            f'SHAP Slope needs at least {_FEWEST_ROWS} complete rows in which "{target}" varies. '
            f"{source} has {rows.height}, with {rows[target].n_unique()} distinct values."
        )
    return rows


def _check_recipes_explained(rows: pl.DataFrame, names: list[str], source: str) -> None:
    """Raise InputError, or warn, if the rows are of several recipes that the variables do not tell apart."""
    recipe = recipe_columns(rows)
    recipe_variables = [name for name in names if name in recipe]
    problem_variables = [name for name in recipe_variables if name in PROBLEM_COLUMNS]
    # The problem's columns come first, since a target may bring its own solver.
    for name in sorted(recipe, key=lambda name: name not in PROBLEM_COLUMNS):
        marks_untrained = name == "control" and has_only_untrained_controls(rows)
        is_explained = (
            name in names
            or (name == "settings" and recipe_variables)
            or (name == "folds" and folds_follow_datasets(rows))
            or (marks_untrained and "random_init" in names)
            or is_determined_by(rows, name, problem_variables)
        )
        if is_explained:
            continue
        condition = f" {name}={sorted_levels(rows[name])[0]}"
        remedy = ("Keep one with ", Flag("where"), condition, ", or add it to ", Flag("variables"), ".")
        if name in _NEVER_POOLED and not marks_untrained:
            raise InputError(f'{source} mixes several values of "{name}". ', *remedy)
        warn(f'{source} pools several values of "{name}". {"".join(map(str, remedy))}')


def _encode_variables(
    rows: pl.DataFrame, names: list[str], categorical: list[str], source: str
) -> list[_Variable]:
    """Return the variables that vary, with the numeric ones first."""
    numeric = []
    categories = []
    for name in names:
        if rows[name].n_unique() < 2:
            warn(f'"{name}" has one value only, so it has no slope.')
            continue
        column = rows[name] if name in categorical else _as_numbers_if_mostly(rows, name, source)
        if name in categorical or column.dtype == pl.String:
            categories.append(_categorical_variable(column))
        else:
            numeric.append(_numeric_variable(column))
    variables = numeric + categories
    if not variables:
        raise InputError(f"none of {', '.join(names)} varies in {source}. Name variables that do.")
    _warn_of_correlations(variables)
    return variables


def _as_numbers_if_mostly(rows: pl.DataFrame, name: str, source: str) -> pl.Series:
    """Return a column of text as numbers if most of its distinct values are, and any other column as it is.

    One stray cell is thus an error, and does not turn numbers into categories.
    """
    column = rows[name]
    if column.dtype != pl.String or name == "shots":
        return column
    parsed = column.unique().str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    if parsed.count() <= parsed.null_count():
        return column
    try:
        return numbers(rows, name, source)
    except InputError as error:
        raise InputError(f"{error} If these are categories, name it in ", Flag("categorical"), ".") from None


def _numeric_variable(column: pl.Series) -> _Variable:
    """Return a variable that enters as its rank, and has one slope."""
    ranks = column.rank("dense").cast(pl.Float64).to_numpy() - 1
    return _Variable(column.name, ranks[:, None], {None: ranks / max(ranks.max(), 1)})


def _categorical_variable(column: pl.Series) -> _Variable:
    """Return a variable that enters as indicators. It has a slope for each level, or one for two levels."""
    levels = sorted_levels(column)
    if len(levels) > _MOST_LEVELS:
        raise InputError(
            f'"{column.name}" has {len(levels)} categories, past the limit of {_MOST_LEVELS}. Leave it out.'
        )
    cells = levels_of(column)
    indicators: dict[str | None, FloatArray] = {}
    for level in levels:
        indicators[level] = (cells == level).to_numpy().astype(float)
    inputs = np.column_stack(list(indicators.values()))
    if len(levels) == 2:
        baseline, level = levels
        return _Variable(column.name, inputs, {level: indicators[level]}, baseline)
    return _Variable(column.name, inputs, indicators, "the rest")


def _warn_of_correlations(variables: list[_Variable]) -> None:
    """Warn of each two variables whose ranks or indicators are highly correlated."""
    for first, second in combinations(variables, 2):
        n_first = first.inputs.shape[1]
        between = np.corrcoef(first.inputs, second.inputs, rowvar=False)[:n_first, n_first:]
        correlation = np.abs(between).max()
        if correlation >= _HIGH_CORRELATION:
            warn(
                f'"{first.name}" and "{second.name}" move together (correlation {correlation:.2f}), so the '
                "model may credit one with the other's effect. Read their slopes together."
            )


def _number_groups(rows: pl.DataFrame, group_columns: list[str]) -> IntArray:
    """Return the number of each row's group, from 0. With no columns, each row is a group."""
    if not group_columns:
        return np.arange(rows.height)
    ranks: IntArray = rows.select(group_columns).to_struct().rank("dense").to_numpy()
    return ranks - 1


# Fitting


def _fit_trees(x: FloatArray, y: FloatArray, seed: int) -> Any:
    """Return scikit-learn's gradient-boosted trees, fitted without its checks, which slow the refits."""
    from sklearn import config_context
    from sklearn.ensemble import GradientBoostingRegressor

    with config_context(assume_finite=True, skip_parameter_validation=True):
        return GradientBoostingRegressor(loss="huber", random_state=seed).fit(x, y)


def _slopes(trees: Any, regression: _Regression, rows: IntArray) -> FloatArray:
    """Return the slope of the SHAP values on each regressor over `rows`, or NaN if it is constant there."""
    import shap

    # The rows of a backbone have the same inputs, which need explaining only once.
    distinct, inverse = np.unique(regression.x[rows], axis=0, return_inverse=True)
    explainer = shap.TreeExplainer(trees, feature_perturbation="tree_path_dependent")
    shap_values = explainer.shap_values(distinct, check_additivity=False)[inverse]  # (rows, inputs)

    slopes = []
    start = 0
    for variable in regression.variables:
        stop = start + variable.inputs.shape[1]
        contribution = shap_values[:, start:stop].sum(axis=1)
        for regressor in variable.regressors.values():
            centred = regressor[rows] - regressor[rows].mean()
            slopes.append(centred @ contribution / (centred @ centred) if np.ptp(centred) else np.nan)
        start = stop
    return np.array(slopes)


def _held_out_r2(regression: _Regression, seed: int, tally: Tally) -> float:
    """Return the R² of predictions from trees that did not see a row's group."""
    x = regression.x
    y = regression.y
    folds = np.random.default_rng(seed).permutation(regression.n_groups)[regression.groups] % _N_FOLDS
    predicted = np.empty_like(y)
    for fold in np.unique(folds):
        held_out = folds == fold
        predicted[held_out] = _fit_trees(x[~held_out], y[~held_out], seed).predict(x[held_out])
        tally.add()
    return float(1 - np.mean((y - predicted) ** 2) / y.var())


def _bootstrap_margins(regression: _Regression, n_resamples: int, seed: int, tally: Tally) -> FloatArray:
    """Return the half-width of each slope's 95% interval, by resampling whole groups.

    It comes from the bootstrap's standard error, which needs far fewer refits than its percentiles would.
    """
    from scipy.special import stdtrit

    random = np.random.default_rng(seed)
    n_groups = regression.n_groups
    draws = []
    for _ in range(n_resamples):
        times_drawn = np.bincount(random.integers(n_groups, size=n_groups), minlength=n_groups)
        rows = np.repeat(np.arange(len(regression.y)), times_drawn[regression.groups])
        trees = _fit_trees(regression.x[rows], regression.y[rows], seed)
        draws.append(_slopes(trees, regression, rows))
        tally.add()
    standard_errors = pl.DataFrame(np.array(draws), orient="row").fill_nan(None).std().to_numpy()[0]
    quantile = stdtrit(min(n_groups, n_resamples) - 1, 0.975)
    few_groups_factor = np.sqrt(n_groups / (n_groups - 1))
    return np.asarray(quantile * few_groups_factor * standard_errors, dtype=np.float64)

"""Trying a study's comparisons on made-up metrics, so that a mistake shows now and not after a week."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from itertools import product

import numpy as np
import polars as pl

from tunnelprobe.analysis.filters import select_rows
from tunnelprobe.analysis.metrics import METRIC_COLUMNS
from tunnelprobe.analysis.paired import compare
from tunnelprobe.errors import InputError, suggest
from tunnelprobe.options.parsing import as_names
from tunnelprobe.study.description import Study
from tunnelprobe.study.fits import ProbeVariant, may_regress
from tunnelprobe.study.inputs import StudyInputs
from tunnelprobe.study.keys import Table, as_list, at_key, numbered
from tunnelprobe.study.outputs import backbone_columns, stack
from tunnelprobe.tables.parts import PLACE_COLUMNS

_KNOWN_BEFOREHAND = ("backbone", "dataset", "id_dataset", "solver", "shots", "seed")
_MOST_ROWS_REHEARSED = 200_000


def rehearse_analyses(study: Study, inputs: StudyInputs) -> None:
    """Raise InputError if a `compare`, `shap` or `report` table names no column, or pairs rows unclearly."""
    variables = [inputs.variables(backbone) for backbone in study.backbones]
    known = set(_KNOWN_BEFOREHAND).union(*variables)
    ambiguous = frozenset[str]().union(*(backbone.renamed_variables for backbone in study.backbones))
    # These go on meaning the variable: see `select_rows`.
    still_variables = ambiguous.intersection(PLACE_COLUMNS)
    ambiguous -= still_variables
    known |= still_variables
    columns = sorted(known.union(METRIC_COLUMNS))
    if any(may_regress(fit.options) for fit in study.fits) or not inputs.labelled:
        known.remove("solver")
    metrics = _made_up_metrics(study, variables) if inputs.complete else None

    _choosing_columns("report", study.report, columns, ambiguous)
    for key, options in (*numbered("compare", study.comparisons), *numbered("shap", study.slopes)):
        can_be_tried = _choosing_columns(key, options, columns, ambiguous) <= known
        if metrics is None or not can_be_tried:
            continue
        with at_key(key), warnings.catch_warnings(action="ignore"):
            if "vary" in options:
                compare(metrics, **options | {"metric": "retained"})
            else:
                _check_one_kind_of_probe(metrics, options, known)


def _check_one_kind_of_probe(metrics: pl.DataFrame, options: Table, known: set[str]) -> None:
    """Raise InputError if SHAP Slope would mix solvers or numbers of shots that are not its variables."""
    rows = select_rows(metrics, [], options.get("where", ()))
    for name in ("solver", "shots"):
        if name in known and name not in as_names(options["variables"]) and rows[name].n_unique() > 1:
            raise InputError(f'the study has several values of "{name}". Pick one with `where`.')


def _choosing_columns(
    key: str, options: Table, columns: Sequence[str], ambiguous: frozenset[str]
) -> set[str]:
    """Check the columns that an analysis names, and return those by which it chooses and pairs rows."""
    choosing = set()
    for option, value in options.items():
        if option in ("levels", "resamples", "mistakes"):
            continue
        if option == "where":
            names = [re.split("[=!<>]", condition)[0].strip() for condition in as_list(value)]
        else:
            names = as_names(value)
            if not names:
                raise InputError(f"{key}.{option} is empty. Name a column.")
        for name in names:
            _check_column(f"{key}.{option}", name, columns, ambiguous)
        if option not in ("metric", "target"):
            choosing.update(names)
    return choosing


def _check_column(place: str, name: str, columns: Sequence[str], ambiguous: frozenset[str]) -> None:
    """Raise InputError unless a name means exactly one column of the metrics."""
    if name in ambiguous:
        raise InputError(
            f'{place}: "{name}" is both a result and a variable. Write "{name}_variable" for the variable, '
            "or rename the variable if you mean the result."
        )
    if name not in columns:
        raise InputError(f'{place}: the metrics have no column "{name}". {suggest(name, columns)}')


def _made_up_metrics(study: Study, variables: list[Table]) -> pl.DataFrame | None:
    """Return the rows that `metrics` will have, with random values, or None if there are none or too many.

    Targets are not known yet, so a row may stand for several. That can hide a mistake, but invents none.
    """
    probes = []
    for fit in study.fits:
        tests_elsewhere = bool(fit.options.get("test_on"))
        for dataset, variant in product(fit.datasets, fit.variants if fit.makes_curves else ()):
            probes.append((dataset, tests_elsewhere, *variant))
    n_probes_by_dataset = Counter(dataset for dataset, *_ in probes)
    n_rows = 0
    for backbone in study.backbones:
        n_rows += sum(n_probes_by_dataset[dataset] for dataset in study.fitted_datasets(backbone))
    if not 0 < n_rows <= _MOST_ROWS_REHEARSED:
        return None

    pairs = []
    for backbone, its_variables in zip(study.backbones, variables, strict=True):
        datasets = pl.DataFrame({"dataset": study.fitted_datasets(backbone), ".name": backbone.name})
        pairs.append(datasets.with_columns(backbone_columns(backbone, its_variables)))
    schema = ["dataset", ".tests_elsewhere", *ProbeVariant._fields]
    probe_table = pl.DataFrame(probes, schema, orient="row", infer_schema_length=None)
    table = stack(pairs).join(probe_table, on="dataset", maintain_order="left_right")

    # A backbone's ID dataset has a row of metrics only where its probes are tested on another dataset.
    table = table.filter(pl.col("dataset").ne_missing(pl.col("id_dataset")) | pl.col(".tests_elsewhere"))
    table = table.unique([".name", "dataset", *ProbeVariant._fields], maintain_order=True)
    table = table.drop(".name", ".tests_elsewhere")
    return table.with_columns(retained=np.random.default_rng(0).uniform(0, 100, table.height))

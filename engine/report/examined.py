"""Which probes' mistakes a report shows: one probe for each dataset and target.

It is the chosen layer of the backbone and recipe that score best there, with the most shots and the first
seed. Of several parts it is the residual stream. A control comes last, and one with shuffled labels is
never shown.
"""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import polars as pl

from tunnelprobe.analysis.metrics import Measures
from tunnelprobe.analysis.recipes import (
    CASE,
    IS_SHUFFLED,
    Row,
    dataset_text,
    distinguishing_columns,
    recipe_text,
    sort_keys,
)
from tunnelprobe.analysis.results import Results
from tunnelprobe.analysis.scales import SIGN
from tunnelprobe.cache.reading import Cache
from tunnelprobe.errors import TunnelprobeError
from tunnelprobe.serving.mistakes import Mistakes, find_mistakes
from tunnelprobe.serving.options import ChoiceOptions
from tunnelprobe.serving.probe import ListedProbe
from tunnelprobe.tables.parts import part_order
from tunnelprobe.tables.upgrading import DEFAULT_TARGET

logger = logging.getLogger(__name__)

MOST_EXAMINED = 12  # probes, which bounds the work and the page's size for a study of any size

_PROBLEM = ["dataset", "test_on", "target", "task"]


class ExaminedProbe(NamedTuple):
    """One probe whose mistakes are shown."""

    title: str  # its dataset, and its target unless that is the usual one
    description: str  # its backbone and layer, and whatever else tells it from the table's other probes
    mistakes: Mistakes
    stores: list[Path]  # the folders in which its store may be
    folds_disagree: bool  # whether the page gives another score, since each fold chose a layer of its own

    @property
    def has_confusions(self) -> bool:
        """Whether it got any class or label wrong. A regression has neither."""
        return self.mistakes.predictions.task != "regression" and len(self.mistakes.positions) > 0


class Examination(NamedTuple):
    """The probes whose mistakes are shown, and a sentence on each thing that is left out."""

    probes: list[ExaminedProbe]
    remarks: list[str]


def examine(measures: Measures, caches: Sequence[Cache]) -> Examination:
    """Return the mistakes of the best probe of each of the first few problems. `caches` serve old stores."""
    cases = _best_cases(measures.cases)
    distinguishing = distinguishing_columns(measures.curves)
    recipe_columns = [name for name in distinguishing if name not in (*_PROBLEM, "score_name")]
    examined = []
    remarks = []
    for case in cases.head(MOST_EXAMINED).iter_rows(named=True):
        row = _row_of_chosen_layer(measures.results, case)
        if row["probe_key"] is None or not (row["store"] or row["store_beside"]):  # nothing was kept
            continue
        try:
            examined.append(_examine_probe(row, case, recipe_columns, caches))
        except TunnelprobeError as error:
            remarks.append(str(error))
    if remarks and not examined:
        logger.info("The report shows no mistakes. %s", remarks[0])
    if cases.height > MOST_EXAMINED:
        remarks.append(
            f"These are the first {MOST_EXAMINED} of {cases.height:,} datasets and targets. "
            "`tunnelprobe mistakes` lists the mistakes of any probe."
        )
    return Examination(examined, remarks)


def _best_cases(cases: pl.DataFrame) -> pl.DataFrame:
    """Return the best case of each problem, in the order of the page. Only scores of one kind compete."""
    best_first = cases.filter(~IS_SHUFFLED).sort(
        pl.col("control").is_not_null(),
        part_order(),
        -pl.col("shots"),  # null, which means all the rows, comes first
        "score_name",
        -SIGN * pl.col("chosen_score"),
        maintain_order=True,
    )
    best = best_first.unique(_PROBLEM, keep="first", maintain_order=True)
    return best.sort("is_id", *sort_keys(*_PROBLEM))


def _row_of_chosen_layer(results: Results, case: Row) -> dict[str, object]:
    """Return the probe of a case's chosen layer, with the first of its seeds."""
    is_of_case = [pl.col(name).eq_missing(case[name]) for name in CASE]
    probes = results.probes if case["chosen_head"] is None else results.heads
    return probes.filter(*is_of_case, layer=case["chosen_layer_name"]).sort("seed").row(0, named=True)


def _examine_probe(row: Row, case: Row, recipe_columns: list[str], caches: Sequence[Cache]) -> ExaminedProbe:
    """Return the mistakes of a row of `Results.probes`, with the words that introduce them."""
    stores = [] if row["store"] is None else [Path(row["store"])]
    table: Path | pl.DataFrame = pl.DataFrame()
    if row["store_beside"] is not None:
        stores.insert(0, Path(os.fsdecode(row["store_beside"])))
        table = stores[0].with_suffix("")
    suitable = [cache for cache in caches if cache.identity == row["backbone_id"]]
    cache_path = next((cache.path for cache in suitable if row["dataset"] in cache.datasets), None)
    found = find_mistakes(ListedProbe(dict(row), ChoiceOptions(table, cache=cache_path)))

    title = dataset_text(row)
    if row["target"] != DEFAULT_TARGET["target"]:
        title += f": {row['target']}"
    recipe = recipe_text(row, recipe_columns, after=row["backbone"])
    description = ", ".join(filter(None, [f"{row['backbone']} at {row['layer']}", recipe]))
    folds_disagree = case["fold_layers"] is not None and abs(case["chosen_score"] - row["score"]) > 1e-9
    return ExaminedProbe(title, description, found, stores, folds_disagree)

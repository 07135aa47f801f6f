"""`transfer`: probes that were tested on other datasets, as a matrix of trained on by tested on.

A row of the matrix is one probe, at the layer that is best on its training set's validation rows. No test
score has a say, not even when another score is measured than `fit` validated by. Without validation, it is
the deepest layer. The diagonal has each dataset's own held-out score. Under outer folds, that is the score of
each fold's own choice, as in `metrics`.

There is a matrix for each backbone, part and way of probing. A cell is a case: see recipes.py.
"""

from dataclasses import replace

import polars as pl

from tunnelprobe.analysis.heads import SELECTION_MERIT
from tunnelprobe.analysis.metrics import Measures, measure, read_curves
from tunnelprobe.analysis.options import TransferOptions
from tunnelprobe.analysis.recipes import (
    CASE,
    distinguishing_columns,
    natural_sort_key,
    recipe_text,
    sort_keys,
)
from tunnelprobe.analysis.results import Results, as_list
from tunnelprobe.analysis.scales import SIGN
from tunnelprobe.analysis.statistics.intervals import ALPHA
from tunnelprobe.errors import Flag, InputError, some_of, suggest
from tunnelprobe.options.declaring import takes
from tunnelprobe.progress import Progress
from tunnelprobe.tables.parts import IS_HEAD, rows_of_part
from tunnelprobe.tables.writer import check_output, write_table

# The cells of a matrix agree in these. Settings and folds may follow the dataset.
_MATRIX = ["backbone", "solver", "shots", "target", "task", "score_name", "control", "part"]

TRANSFER_COLUMNS = (
    *("trained_on", "tested_on", "score", "score_low", "score_high", "chance_score", "below_chance"),
    *("chosen_layer", "chosen_layer_name", "chosen_head", "chosen_on", "n_test", "n_seeds", "folds"),
    *(*_MATRIX, "settings", "matrix", "caveats"),
)

_IS_TRANSFER = pl.col("test_on").is_not_null()


@takes(TransferOptions)
def transfer(options: TransferOptions) -> pl.DataFrame:
    """Return the score of each probe on each dataset that it was tested on, its own included.

    The table has a row for each `trained_on` and `tested_on`, with a 95% interval and `below_chance`.
    `matrix` numbers the matrices, of which each backbone, part and way of probing has its own. With `wide`,
    the table is the matrix itself. Seeds are taken together.
    """
    cells = run_transfer(options)
    return as_wide(cells) if options.wide else cells


def run_transfer(options: TransferOptions) -> pl.DataFrame:
    """Return the cells of `transfer` and write its table, for both the function and the command."""
    check_output(options.out, "transfer", as_list(options.probes))
    results = read_curves(options.probes, score=options.score)
    if not results.probes["test_on"].count():
        raise InputError(
            "no probe was tested on another dataset. Run fit with ", Flag("test_on"), " DATASET."
        )
    probes = rows_of_part(results.probes, options.part)
    if options.layer is not None:
        heads = results.heads if probes.select(IS_HEAD.any()).item() else results.heads.clear()
        probes = _probes_of_layer(probes, heads, str(options.layer))
    cells = _cells(_measure_without_test(replace(results, probes=probes), options.progress))
    if cells.is_empty():
        raise InputError("none of those probes was tested on another dataset. Choose another layer or part.")
    if options.layer is not None:
        is_named = pl.col("chosen_head").is_null() | (pl.col("chosen_layer_name") == str(options.layer))
        cells = cells.with_columns(chosen_on=pl.when(is_named).then(pl.lit("given")).otherwise("chosen_on"))
    if options.out is not None:
        write_table(as_wide(cells) if options.wide else cells, options.out, as_wide(cells))
    return cells


def transfer_cells(measures: Measures) -> pl.DataFrame | None:
    """Return the table of `transfer` for probes that are already measured, or None if it would be empty."""
    if not measures.cases["test_on"].count():
        return None
    if (measures.cases["chosen_on"] == "test").any():
        measures = _measure_without_test(measures.results, None)
    return _cells(measures)


def _probes_of_layer(probes: pl.DataFrame, heads: pl.DataFrame, layer: str) -> pl.DataFrame:
    """Return the probes of a layer, given by name or else by index. A named head need not be a chosen one."""
    named_heads = heads.filter(layer=layer)
    if named_heads.height:
        unchosen = pl.concat([probes.clear(), named_heads], how="diagonal")
        return unchosen.with_columns(pl.col("n_heads", "n_tried").fill_null(1))
    for cells in (probes["layer"], probes["layer_index"].cast(pl.String)):
        if layer in cells:
            return probes.filter(cells == layer)
    hint = suggest(layer, pl.concat([probes["layer"], heads["layer"]]).unique(maintain_order=True))
    raise InputError(Flag("layer"), f" {layer} is not a layer of the probes. {hint}")


def _measure_without_test(results: Results, progress: Progress | None) -> Measures:
    """Return the measures of the probes that belong in a matrix, with no layer chosen on test."""
    probes = results.probes.filter(_IS_TRANSFER.any().over(_MATRIX))
    if probes.is_empty():
        probes = results.probes
    is_validated = pl.col("selection_score").is_not_null().all().over(CASE)
    index = pl.col("layer_index")
    fallback = pl.coalesce(index.filter(index == pl.col("last_index")).first(), index.max()).over(CASE)
    # Only its order matters, so the validation that `fit` made can stand in for that of any score.
    probes = probes.filter(is_validated | (index == fallback)).with_columns(val_score=SIGN * SELECTION_MERIT)
    return measure(replace(results, probes=probes), bootstrap=True, progress=progress).at_last_steps()


def _cells(measures: Measures) -> pl.DataFrame:
    """Return a table of `TRANSFER_COLUMNS`, with a row for each case that belongs in a matrix."""
    cases = measures.cases.with_columns(
        trained_on="dataset",
        tested_on=pl.coalesce("test_on", "dataset"),
        score="chosen_score",
        score_low="chosen_low",
        score_high="chosen_high",
        below_chance=pl.col("chosen_below_p") < ALPHA,
        chosen_on=pl.col("chosen_on").replace("test", "depth"),
    )
    # Settings split a matrix only if some cell would otherwise be in it twice.
    cell = ["trained_on", "tested_on"]
    has_cell_twice = pl.struct(*cell, "folds").is_duplicated().any().over(_MATRIX)
    cases = cases.with_columns(matrix_settings=pl.when(has_cell_twice).then("settings"))
    keys = [*_MATRIX, "matrix_settings"]

    transfers = cases.filter(_IS_TRANSFER)
    involved = pl.concat([transfers.select(*keys, dataset=name) for name in cell])
    cases = cases.join(involved, on=[*keys, "dataset"], how="semi", nulls_equal=True)
    # A dataset that was tested both on its split and by folds is shown on its split, as the others are.
    cases = cases.sort(
        *sort_keys(*keys), *_dataset_order("trained_on"), *_dataset_order("tested_on"), "folds"
    )
    cases = cases.unique([*keys, *cell], keep="first", maintain_order=True)
    return cases.with_columns(matrix=pl.struct(keys).rle_id().cast(pl.Int64) + 1).select(TRANSFER_COLUMNS)


def _dataset_order(name: str) -> list[pl.Expr]:
    """Return the keys that sort a column of datasets, with unions such as A+B last."""
    return [pl.col(name).str.contains("+", literal=True), natural_sort_key(name), pl.col(name)]


# Showing a matrix


def tested_datasets(cells: pl.DataFrame) -> list[str]:
    """Return the datasets that some cells were tested on, in the order of a matrix's columns."""
    return cells.sort(_dataset_order("tested_on"))["tested_on"].unique(maintain_order=True).to_list()


def rows_of(cells: pl.DataFrame) -> pl.DataFrame:
    """Return a cell for each row of each matrix, which gives its layer: a transfer test, if it has one."""
    is_own = pl.col("trained_on") == pl.col("tested_on")
    in_order = cells.sort("matrix", *_dataset_order("trained_on"), is_own)
    return in_order.unique(["matrix", "trained_on"], keep="first", maintain_order=True)


def as_wide(cells: pl.DataFrame) -> pl.DataFrame:
    """Return the scores with a row for each training set, and a column for each dataset that was tested."""
    rows = rows_of(cells)
    keys = _telling_columns(cells) if cells["matrix"].n_unique() > 1 else []
    wide = rows.select(*keys, "trained_on", layer="chosen_layer_name")
    for dataset in tested_datasets(cells):
        of_dataset = cells.filter(tested_on=dataset)
        scores = rows.drop("score").join(of_dataset, ["matrix", "trained_on"], "left", maintain_order="left")
        name = dataset
        while name in wide:  # a dataset may be called "layer"
            name += "_dataset"
        wide = wide.with_columns(scores["score"].alias(name))
    return wide


def matrix_names(cells: pl.DataFrame) -> list[str]:
    """Return a name for each matrix, such as "gpt2 (ridge, heads)"."""
    columns = _telling_columns(cells)
    names = []
    for first in cells.unique("matrix", maintain_order=True).iter_rows(named=True):
        recipe = recipe_text(first, columns, after=first["backbone"])
        names.append(f"{first['backbone']} ({recipe})" if recipe else first["backbone"])
    return names


def how_chosen_sentences(cells: pl.DataFrame) -> list[str]:
    """Return the sentences that say how the layers of some cells were chosen."""
    sentences = []
    if "validation" in cells["chosen_on"]:
        chosen = "layer and head are" if cells.select(IS_HEAD.any()).item() else "layer is"
        sentences.append(f"Each row's {chosen} chosen on the validation rows of its own training set.")
        by_folds = cells.drop_nulls("folds")["trained_on"].unique(maintain_order=True)
        if len(by_folds):
            sentences.append(
                f"The own score of {some_of(by_folds)} is by folds, which each choose for themselves."
            )
    if "depth" in cells["chosen_on"]:
        sentences.append("A probe with no validation score is taken at the deepest layer.")
    if (cells["n_seeds"] > 1).any():
        sentences.append("Scores are means over seeds.")
    return sentences


def below_chance_sentences(cells: pl.DataFrame, mark: str) -> list[str]:
    """Return the sentences that explain the `mark` on the cells that are below chance, if any is."""
    below = cells.filter("below_chance")
    if below.is_empty():
        return []
    sentences = [f"{mark} is below chance: the probe's outputs run against the labels."]
    if below.select(pl.col("chance_score").is_between("score_low", "score_high").any()).item():
        sentences.append("Where the score itself is near chance, --score auroc shows that.")
    return sentences


def _telling_columns(cells: pl.DataFrame) -> list[str]:
    """Return the columns that tell the matrices apart, and those that a reader must not miss."""
    matrices = cells.unique("matrix").with_columns(seed=None, folds=None, test_on=None)
    return distinguishing_columns(matrices)

"""What `transfer` prints: each matrix of trained on by tested on, and the cells that are below chance."""

import polars as pl

from tunnelprobe.analysis.caveats import recorded_caveats
from tunnelprobe.analysis.recipes import Row
from tunnelprobe.analysis.scales import score_text, score_words
from tunnelprobe.analysis.transfer import (
    below_chance_sentences,
    how_chosen_sentences,
    matrix_names,
    rows_of,
    tested_datasets,
)
from tunnelprobe.cli.console import MISSING, as_column, print_caveats, print_columns, print_text
from tunnelprobe.cli.layout import Column

_MOST_MATRICES = 4
_BELOW_CHANCE = "*"


def print_transfer(cells: pl.DataFrame) -> None:
    """Print the first few matrices of the table of `transfer`, and how to read them."""
    matrices = cells.partition_by("matrix")
    for name, matrix in zip(matrix_names(cells), matrices[:_MOST_MATRICES], strict=False):
        words = score_words(matrix["score_name"])
        print_text(f"Test {words} of {name}, trained on (down) and tested on (across):", "")
        _print_matrix(matrix)
        print()

    shown = pl.concat(matrices[:_MOST_MATRICES])
    sentences = [*below_chance_sentences(shown, _BELOW_CHANCE), *how_chosen_sentences(shown)]
    print_text(*sentences, "The diagonal has each dataset's own held-out score.")
    if cells.select((pl.col("score_name").n_unique().over("target", "task") > 1).any()).item():
        print_text("Probes of unlike scores are in matrices of their own. --score measures them all by one.")
    if len(matrices) > _MOST_MATRICES:
        print_text(f"These are {_MOST_MATRICES} of {len(matrices):,} matrices; --out gets them all.")
    other_dataset = pl.when(pl.col("tested_on") != pl.col("trained_on")).then("tested_on")
    print_caveats(recorded_caveats(shown.with_columns(dataset="trained_on", test_on=other_dataset)))


def _print_matrix(cells: pl.DataFrame) -> None:
    """Print one matrix, with the layer of each row."""
    rows = rows_of(cells)
    columns = [as_column(rows["trained_on"], "trained on"), as_column(rows["chosen_layer_name"], "layer")]
    by_pair = {(cell["trained_on"], cell["tested_on"]): cell for cell in cells.iter_rows(named=True)}
    for tested_on in tested_datasets(cells):
        texts = [_cell_text(by_pair.get((trained_on, tested_on))) for trained_on in rows["trained_on"]]
        columns.append(Column(tested_on, texts, is_numeric=True))
    print_columns(columns)


def _cell_text(cell: Row | None) -> str:
    """Return a cell's score, after a mark if it is below chance."""
    if cell is None:
        return MISSING
    mark = _BELOW_CHANCE if cell["below_chance"] else ""
    return mark + score_text(cell["score_name"], cell["score"])

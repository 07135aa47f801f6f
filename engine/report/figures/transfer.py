"""Matrices of transfer: each probe's score on each dataset, trained on by tested on."""

from collections.abc import Iterator

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Patch, Rectangle
from matplotlib.patheffects import withStroke

from tunnelprobe.analysis.advice import layer_text
from tunnelprobe.analysis.recipes import Row
from tunnelprobe.analysis.scales import score_text, score_words
from tunnelprobe.analysis.transfer import (
    below_chance_sentences,
    how_chosen_sentences,
    matrix_names,
    rows_of,
    tested_datasets,
)
from tunnelprobe.analysis.verdict import BELOW_CHANCE
from tunnelprobe.report.figures import style
from tunnelprobe.report.figures.heat_maps import draw_scores
from tunnelprobe.report.figures.style import INK, Chart, Look

_MOST_MATRICES = 12
_CELL_HEIGHT = 0.5  # inches
_MOST_COLUMNS_IF_NARROW = 3
_MOST_COLUMNS_WITH_WORDS = 7  # past this, a mark stands for "below chance"
_MOST_COLUMNS_WITH_SCORES = 14
_DARK_BELOW = 0.5  # the brightness under which a cell needs white text
_MARK = "▼"

_OWN_ROWS: Look = {"fill": False, "edgecolor": INK, "linewidth": 1.2}


def transfer_charts(cells: pl.DataFrame | None) -> Iterator[Chart]:
    """Yield a chart for each of the first few matrices of the table of `transfer`."""
    if cells is None:
        return
    matrices = cells.partition_by("matrix")
    for name, matrix in zip(matrix_names(cells), matrices[:_MOST_MATRICES], strict=False):
        sentences = [f"Test {score_words(matrix['score_name'])} of the probes of {name} on each dataset."]
        sentences += how_chosen_sentences(matrix)
        sentences += below_chance_sentences(matrix, _MARK)
        chances = matrix["chance_score"].drop_nulls().sort()
        ends = [score_text(matrix["score_name"][0], chance) for chance in (*chances[:1], *chances[-1:])]
        if len(set(ends)) > 1:
            sentences.append(f"Chance depends on the dataset, and runs from {ends[0]} to {ends[1]}.")
        if len(matrices) > _MOST_MATRICES:
            sentences.append(f"Of {len(matrices):,} matrices, {_MOST_MATRICES} are drawn.")
        yield Chart(f"transfer {name}", " ".join(sentences), _matrix_figure(name, matrix))


def _shared_chance(cells: pl.DataFrame) -> float | None:
    """Return the score at chance, if it is nearly the same in every cell."""
    chances = cells["chance_score"].drop_nulls().to_numpy()
    if not len(chances) or not np.allclose(chances, np.median(chances), rtol=0.1):
        return None
    return float(np.median(chances))


def _matrix_figure(title: str, cells: pl.DataFrame) -> Figure:
    """Return the figure of one matrix. Its rows run from the top down."""
    rows = rows_of(cells)
    trained = rows["trained_on"].to_list()
    tested = tested_datasets(cells)
    scores = np.full((len(trained), len(tested)), np.nan)
    for trained_on, tested_on, score in cells["trained_on", "tested_on", "score"].iter_rows():
        scores[trained.index(trained_on), tested.index(tested_on)] = score

    figure, (panel,) = style.new_figure(1, 1, _CELL_HEIGHT * max(len(trained), 3) + 1.0)
    if len(tested) <= _MOST_COLUMNS_IF_NARROW:
        figure.set_figwidth(style.NARROW_WIDTH + 1)
    extent = (-0.5, len(tested) - 0.5, -0.5, len(trained) - 0.5)
    image = draw_scores(figure, panel, scores, cells["score_name"][0], _shared_chance(cells), extent)
    panel.invert_yaxis()
    for cell in cells.iter_rows(named=True):
        place = (tested.index(cell["tested_on"]), trained.index(cell["trained_on"]))
        _describe_cell(panel, image, cell, place, len(tested))

    labels = [style.shorten(name, 28) for name in tested]
    fits_level = max(map(len, labels)) * len(labels) <= 7 * figure.get_figwidth()
    slant: Look = {} if fits_level else {"rotation": 30, "ha": "right", "rotation_mode": "anchor"}
    panel.set_xticks(range(len(tested)), labels, color=INK, **slant)
    panel.set_yticks(range(len(trained)), [_row_label(row) for row in rows.iter_rows(named=True)], color=INK)
    panel.set(xlabel="Tested on", ylabel="Trained on")
    figure.suptitle(style.shorten(title, 70), x=0.005, ha="left", fontweight="bold", fontsize=10)
    style.add_legend(figure, [(Patch(**_OWN_ROWS), "Held-out rows of a training set")])
    return figure


def _row_label(row: Row) -> str:
    """Return a row's training set, and under it the number of its layer."""
    layer = layer_text(row["chosen_layer"], str(row["chosen_layer"]), row["chosen_head"])
    return f"{style.shorten(row['trained_on'], 28)}\n{layer}"


def _describe_cell(panel: Axes, image: AxesImage, cell: Row, place: tuple[int, int], n_columns: int) -> None:
    """Write a cell's score and whether it is below chance. Frame it if its probe knows that dataset."""
    x, y = place
    if cell["tested_on"] in (cell["trained_on"], *cell["trained_on"].split("+")):
        frame = Rectangle((x - 0.46, y - 0.42), 0.92, 0.84, **_OWN_ROWS)
        frame.set_path_effects([withStroke(linewidth=3, foreground="white")])  # to show on dark cells
        panel.add_patch(frame)

    lines = [score_text(cell["score_name"], cell["score"])] if n_columns <= _MOST_COLUMNS_WITH_SCORES else []
    if cell["below_chance"]:
        lines.append(f"{_MARK} {BELOW_CHANCE}" if n_columns <= _MOST_COLUMNS_WITH_WORDS else _MARK)
    red, green, blue, _ = image.cmap(image.norm(style.score_scale(cell["score_name"]) * cell["score"]))
    color = "white" if 0.3 * red + 0.59 * green + 0.11 * blue < _DARK_BELOW else INK
    panel.text(x, y, "\n".join(lines), color=color, ha="center", va="center", fontsize=8.5)

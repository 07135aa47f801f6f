"""`similarity`: how alike layers are, as a table and as heat maps.

`analysis/similarity.py` measures it, by linear CKA. The command is here because it can also draw a figure.
A table of it has a row for each pair of layers, the first of the backbone "a" and the second of "b".
"""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from numpy.typing import NDArray

from tunnelprobe.analysis.similarity import INFLATED, PANEL, as_matrices, measure_similarity, short_names
from tunnelprobe.cache.reading import open_caches
from tunnelprobe.errors import Flag, InputError
from tunnelprobe.options.declaring import takes
from tunnelprobe.report.figures import style
from tunnelprobe.report.figures.style import Chart
from tunnelprobe.report.options import SimilarityOptions
from tunnelprobe.tables.parts import part_order
from tunnelprobe.tables.writer import check_output, write_table

# What suits a heat map, by the number of them that stand side by side.
_PANEL_HEIGHT = {1: 4.6, 2: 3.9, 3: 2.9}  # inches
_MOST_TICKS = {1: 20, 2: 17, 3: 14}  # along an axis; of more layers, every few are labelled
_LONGEST_LAYER_NAME = {1: 28, 2: 22, 3: 16}  # characters; past this, layers are labelled by their index

_MOST_NUMBERED_CELLS = 16  # across the figure; past this, their values do not fit in them
_LIGHT_FROM = 0.55  # the value above which a cell is so light that it needs black text


@takes(SimilarityOptions)
def similarity(options: SimilarityOptions) -> pl.DataFrame:
    """Return linear CKA for each pair of one cache's layers, or of two caches' layers on the same rows."""
    check_output(options.out, "similarity")
    path = None if options.figure is None else Path(options.figure)
    if path is not None and (path.is_dir() or path.suffix[1:].lower() not in style.FORMATS):
        raise InputError(Flag("figure"), f" {path} is not a figure's name. End it in .pdf, .svg or .png.")
    caches = open_caches(options.caches)
    if not caches:
        raise InputError("Give at least one cache.")

    table = measure_similarity(
        caches,
        datasets=options.datasets,
        layers=options.layers,
        part=options.part,
        split=options.split,
        max_rows=options.max_rows,
        seed=options.seed,
        progress=options.progress,
    )
    if options.out is not None:
        write_table(table, options.out, as_matrices(table, options.column))
    if path is not None:
        with style.styled():
            style.save(heat_map_figure(table, options.column), path)
    return table


def similarity_charts(table: pl.DataFrame | None) -> Iterator[Chart]:
    """Yield a report's chart for each pair of backbones. It shows debiased CKA if the plain is inflated."""
    if table is None:
        return
    for pairs in table.partition_by("backbone_a", "backbone_b"):
        backbones = dict.fromkeys([pairs["backbone_a"][0], pairs["backbone_b"][0]])
        names = " and ".join(backbones)
        caption = f"Linear CKA between the layers of {names}: 1 is the same up to rotation and scale."
        column = "cka"
        if (pairs["cka"] - pairs["cka_debiased"] > INFLATED).any():
            column = "cka_debiased"
            caption += " It is debiased, since the rows are few."
        yield Chart(f"similarity {names}", caption, heat_map_figure(pairs, column))


def heat_map_figure(table: pl.DataFrame, column: str) -> Figure:
    """Return a heat map of `column` for each dataset and pair of backbones. Depth runs up and rightwards."""
    panel_data = table.partition_by(PANEL)
    n_columns = style.columns_for(len(panel_data))
    figure, panels = style.new_figure(len(panel_data), n_columns, _PANEL_HEIGHT[n_columns])
    if n_columns == 1:
        figure.set_figwidth(style.NARROW_WIDTH)

    for panel, rows in zip(panels, panel_data, strict=True):
        pairs = rows.sort(*_layer_order("a"), *_layer_order("b"))
        matrix = pairs.pivot("layer_b", index="layer_a", values=column).drop("layer_a")
        values = matrix.to_numpy().astype(float)  # layers of a × layers of b
        cells = panel.pcolormesh(values, vmin=0, vmax=1, cmap="viridis", edgecolor="face")
        _label_layers(panel.yaxis, pairs, "a", n_columns)
        _label_layers(panel.xaxis, pairs, "b", n_columns)
        panel.tick_params(length=0)
        panel.tick_params(axis="x", rotation=90)
        panel.spines[:].set_visible(False)
        panel.set_title(f"{style.shorten(pairs['dataset'][0], 20)}, {pairs['n_rows'][0]:,.0f} rows")
        if max(values.shape) * n_columns <= _MOST_NUMBERED_CELLS:
            _write_values(panel, values)

    label = "Linear CKA" if column == "cka" else "Linear CKA, debiased"
    style.add_color_bar(figure, cells, panels, label, shrink=0.8 if len(panel_data) <= 3 else 0.4)
    return figure


def _layer_order(side: str) -> list[pl.Expr]:
    """Return the keys that sort the layers of the `side` "a" or "b": one part after another, by depth."""
    return [part_order(f"part_{side}"), pl.col(f"layer_index_{side}"), pl.col(f"head_{side}")]


def _label_layers(axis: Axis, pairs: pl.DataFrame, side: str, n_columns: int) -> None:
    """Label an axis with the backbone and layers of the `side` "a" or "b". The last layer is always named."""
    layers = pairs.select(name=f"layer_{side}", index=short_names(pairs, side)).unique(maintain_order=True)
    stride = math.ceil(layers.height / _MOST_TICKS[n_columns])
    positions = range(layers.height - 1, -1, -stride)
    title = style.shorten(pairs[f"backbone_{side}"][0], 26)
    if all(len(name) <= _LONGEST_LAYER_NAME[n_columns] for name in layers["name"]):
        labels = [style.shorten(layers["name"][position], 40) for position in positions]
    else:
        labels = [layers["index"][position] for position in positions]
        title += ", layer"
    axis.set_ticks([position + 0.5 for position in positions], labels, fontsize=8)
    axis.set_label_text(title)


def _write_values(panel: Axes, values: NDArray[np.float64]) -> None:
    """Write each value of a heat map in the middle of its cell."""
    for (y, x), value in np.ndenumerate(values):
        text = "" if np.isnan(value) else f"{value:.2f}"
        color = "black" if value > _LIGHT_FROM else "white"
        panel.text(x + 0.5, y + 0.5, text, color=color, ha="center", va="center", fontsize=6.5)

"""`similarity`: how alike layers are, as a table and as heat maps."""

from pathlib import Path

import polars as pl
from matplotlib.figure import Figure

from tunnelprobe.analysis.similarity import PANEL, as_matrices, measure_similarity
from tunnelprobe.cache.opening import open_caches
from tunnelprobe.errors import Flag, InputError
from tunnelprobe.options import takes
from tunnelprobe.report import style
from tunnelprobe.report.options import SimilarityOptions
from tunnelprobe.tables import check_output, write_table

_MOST_NAMED = 20  # layers along an axis; of more, every few are named
_MOST_NUMBERED = 16  # cells across the figure; past this, their values do not fit


@takes(SimilarityOptions)
def similarity(options: SimilarityOptions) -> pl.DataFrame:
    """Linear CKA for each pair of one cache's layers, or of the layers of two caches on the same rows."""
    check_output(options.out, "similarity")
    figure = None if options.figure is None else Path(options.figure)
    if figure is not None and (figure.is_dir() or figure.suffix[1:].lower() not in style.FORMATS):
        raise InputError(Flag("figure"), f" {figure} is not a figure's name. End it in .pdf, .svg or .png.")
    if not (caches := open_caches(options.caches)):
        raise InputError("Give at least one cache.")
    table = measure_similarity(
        caches,
        datasets=options.datasets,
        layers=options.layers,
        split=options.split,
        max_rows=options.max_rows,
        seed=options.seed,
        progress=options.progress,
    )
    if options.out is not None:
        write_table(table, options.out, as_matrices(table, options.column))
    if figure is not None:
        with style.styled():
            style.save(heat_map_figure(table, options.column), figure)
    return table


def heat_map_figure(table: pl.DataFrame, column: str) -> Figure:
    """A panel for each dataset and pair of backbones, with depth running up and to the right."""
    parts = table.partition_by(PANEL)
    across = 2 if len(parts) == 4 else min(len(parts), 3)
    figure, axes = style.panels(len(parts), across, {1: 4.6, 2: 3.9, 3: 2.9}[across])
    if across == 1:
        figure.set_figwidth(style.NARROW)
    for panel, part in zip(axes, parts, strict=True):
        part = part.sort("layer_index_a", "layer_index_b")
        values = part.pivot("layer_b", index="layer_index_a", values=column).drop("layer_index_a").to_numpy()
        cells = panel.pcolormesh(values.astype(float), vmin=0, vmax=1, cmap="viridis", edgecolor="face")
        for axis, side in ((panel.yaxis, "a"), (panel.xaxis, "b")):
            layers = part.select(f"layer_{side}", f"layer_index_{side}").unique(maintain_order=True).rows()
            named = all(len(name) <= 34 - 6 * across for name, _ in layers)
            places = range(len(layers) - 1, -1, -len(layers) // (_MOST_NAMED - 3 * (across - 1)))
            labels = [style.shorten(layers[n][0], 40) if named else f"{layers[n][1]:.0f}" for n in places]
            axis.set_ticks([place + 0.5 for place in places], labels, fontsize=8)
            axis.set_label_text(style.shorten(part[f"backbone_{side}"][0], 26) + ", layer" * (not named))
        panel.tick_params(length=0)
        panel.tick_params(axis="x", rotation=90)
        panel.spines[:].set_visible(False)
        panel.set_title(f"{style.shorten(part['dataset'][0], 20)}, {part['n_rows'][0]:,.0f} rows")
        if max(values.shape) * across <= _MOST_NUMBERED:
            for y, row in enumerate(values):
                for x, value in enumerate(row):
                    text, ink = f"{value:.2f}".replace("nan", ""), "black" if value > 0.55 else "white"
                    panel.text(x + 0.5, y + 0.5, text, color=ink, ha="center", va="center", fontsize=6.5)
    label = "Linear CKA" + ", debiased" * (column != "cka")
    bar = figure.colorbar(cells, ax=axes, label=label, shrink=0.8 if len(parts) <= 3 else 0.4, pad=0.02)
    for shades in bar.ax.collections:
        shades.set(rasterized=False, edgecolor="face")  # the page loads no images
    return figure

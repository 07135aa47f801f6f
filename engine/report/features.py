"""Figures of the features themselves: rank and collapse by layer, and t-SNE maps."""

import polars as pl
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from tunnelprobe.analysis.rows import levels_of, sorted_levels
from tunnelprobe.report import style

_MEASURES = {
    "numerical_rank": "Numerical rank",
    "effective_rank": "Effective rank",
    "within_between": "Within- over between-class variance",
}


def rank_figure(table: pl.DataFrame, levels: pl.Series, tunnel: tuple[int, int] | None) -> Figure:
    """A line for each backbone and dataset of `compression`, coloured by its row's level."""
    names = sorted_levels(levels)
    palette = dict(zip(names, style.colors(len(names), ordered=levels.dtype.is_numeric()), strict=True))
    series = table.with_columns(level=levels_of(levels)).partition_by("backbone", "dataset", "split")
    measures = {name: title for name, title in _MEASURES.items() if "rank" in name or table[name].count()}
    figure, axes = style.panels(len(measures), 3, 2.7)
    key = {}
    for panel, (name, title) in zip(axes, measures.items(), strict=True):
        for rows in series:
            level, few = rows["level"][0], len(series) <= len(style.MARKERS)
            marked = few and rows.height <= 25 and level is not None
            (key[level],) = panel.plot(
                rows["layer_index"],
                rows[name].cast(pl.Float64),
                color=palette.get(level, style.MUTED),
                marker=style.MARKERS[names.index(level)] if marked else "",
                linewidth=1.6 if few else 0.9,
            )
        if tunnel is not None:
            panel.axvspan(*tunnel, color=style.SHADE, zorder=0, linewidth=0)
        positive = table[name].filter(table[name] > 0).to_numpy()
        if name == "within_between" and len(positive) and positive.max() > 10 * positive.min():
            panel.set_yscale("log")
            panel.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
            panel.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
            panel.yaxis.set_minor_formatter(NullFormatter())
        else:
            panel.set_ylim(0, 1.05 * panel.get_ylim()[1])
        panel.set(title=title, xlabel="Layer")
        style.layer_axis(panel, 7)
    style.legend(figure, [(key[name], name) for name in names], levels.name or None)
    return figure


def tsne_figure(maps: pl.DataFrame) -> Figure:
    layers, classes = maps.partition_by("layer"), maps["class"].unique().sort()
    figure, axes = style.panels(len(layers), 3, 3.0 if len(layers) > 2 else 4.0)
    key = {}
    for panel, points in zip(axes, layers, strict=True):
        for name, color, marker in zip(classes, style.PALETTE, style.MARKERS, strict=False):
            x, y = points.filter(pl.col("class").eq_missing(name))["x", "y"]
            (key[name],) = panel.plot(x, y, marker, color=color, markeredgewidth=0, alpha=0.85, markersize=4)
        panel.set(title=style.shorten(points["layer"][0], 36), xticks=[], yticks=[], box_aspect=1)
        panel.spines[:].set_visible(True)
    if classes.count():
        style.legend(figure, [(line, name) for name, line in key.items()])
    return figure

"""Figures of the features themselves: their rank and collapse at each layer, and t-SNE maps."""

from collections.abc import Iterator

import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from tunnelprobe.analysis.compression import along_depth
from tunnelprobe.analysis.filters import levels_of, sorted_levels
from tunnelprobe.analysis.verdict import TUNNEL
from tunnelprobe.places import RESIDUAL
from tunnelprobe.report.figures import style
from tunnelprobe.report.figures.style import Chart
from tunnelprobe.report.findings import Findings
from tunnelprobe.tables.parts import IS_MAIN_CURVE, OTHER, PART_WORDS

_MOST_MARKED_LAYERS = 25
_WIDEST_LINEAR_RANGE = 10  # the highest variance over the lowest; a wider range gets a logarithmic axis


# Rank and collapse


def rank_charts(findings: Findings) -> Iterator[Chart]:
    """Yield the chart of the table of `compression`, if the findings have one."""
    if findings.compression is None:
        return
    table = along_depth(findings.compression)
    has_depth = pl.col("part").ne_missing(OTHER)
    table = table.filter(has_depth | ~has_depth.any())
    tunnel = _tunnel_to_shade(findings, table)
    if table["within_between"].count():
        caption = "Falling rank and falling within-class variance both show compression."
    else:
        caption = "Falling rank shows compression."
    if tunnel is not None:
        caption += " The tunnel is shaded."
    if table["head"].count():
        caption += " The heads' line is their median at each depth."
    caption += f" Measured on up to {table['n_rows'].to_numpy().max():,.0f} {findings.noun}."
    yield Chart("rank", caption, _rank_figure(table, _color_values(findings, table), tunnel))


def _color_values(findings: Findings, table: pl.DataFrame) -> pl.Series:
    """Return, for each row, the value that decides its colour. The series' name is the legend's title.

    That is its backbone and dataset. If those outnumber the palette, it is the first variable of `--by`.
    """
    names = (table["backbone"] + ", " + table["dataset"]).alias("")
    if not table.select(IS_MAIN_CURVE.all()).item():
        names += ", " + table["part"].replace_strict(PART_WORDS, default="residual")
    variables = findings.results.variables
    by = [name for name in findings.overlay_columns if name in variables.columns[1:]]
    if not by or names.n_unique() <= len(style.PALETTE):
        return names
    values = table.select("backbone").join(variables, on="backbone", how="left", maintain_order="left")[by[0]]
    return values if values.count() else names


def _tunnel_to_shade(findings: Findings, table: pl.DataFrame) -> tuple[int, int] | None:
    """Return the tunnel's first and last layer, if the table is of one backbone whose only run has one."""
    if table.n_unique(["backbone", "part"]) != 1:
        return None
    backbone = table["backbone"][0]
    is_of_part = pl.col("part").fill_null(RESIDUAL) == (table["part"][0] or RESIDUAL)
    runs = findings.conclusions.runs.filter(pl.col("control").is_null(), is_of_part, backbone=backbone)
    if runs.height != 1 or runs["verdict"][0] != TUNNEL or runs["tunnel_start"][0] is None:
        return None
    probes = findings.results.probes.filter(is_of_part, backbone=backbone)
    return runs["tunnel_start"][0], probes["last_index"][0]


def _rank_figure(table: pl.DataFrame, color_values: pl.Series, tunnel: tuple[int, int] | None) -> Figure:
    """Return a figure with a panel for each measure, and a line for each curve of the table."""
    levels = sorted_levels(color_values)
    palette = style.colors_by_level(levels, ordered=color_values.dtype.is_numeric())
    table = table.with_columns(level=levels_of(color_values))
    curves = table.partition_by("backbone", "dataset", "split", "part")
    has_few_curves = len(curves) <= len(style.MARKERS)

    titles = {"numerical_rank": "Numerical rank", "effective_rank": "Effective rank"}
    if table["within_between"].count():
        titles["within_between"] = "Within- over between-class variance"
    figure, panels = style.new_figure(len(titles), 3, 2.7)
    samples = {}
    for panel, (measure, title) in zip(panels, titles.items(), strict=True):
        for rows in curves:
            level = rows["level"][0]
            has_markers = has_few_curves and rows.height <= _MOST_MARKED_LAYERS and level is not None
            (line,) = panel.plot(
                rows["layer_index"],
                rows[measure].cast(pl.Float64),
                color=palette.get(level, style.MUTED),
                marker=style.MARKERS[levels.index(level)] if has_markers else "",
                linewidth=1.6 if has_few_curves else 0.9,
            )
            samples[level] = line
        if tunnel is not None:
            style.shade_tunnel(panel, *tunnel)
        _scale_y_axis(panel, table[measure], may_be_logarithmic=measure == "within_between")
        panel.set(title=title, xlabel="Layer")
        style.style_line_plot(panel, 7)
    style.add_legend(figure, [(samples[level], level) for level in levels], color_values.name or None)
    return figure


def _scale_y_axis(panel: Axes, values: pl.Series, *, may_be_logarithmic: bool) -> None:
    """Start the y axis at 0, or make it logarithmic if it may be and the values span a wide range."""
    positive = values.filter(values > 0).to_numpy()
    if may_be_logarithmic and len(positive) and positive.max() > _WIDEST_LINEAR_RANGE * positive.min():
        panel.set_yscale("log")
        panel.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        panel.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        panel.yaxis.set_minor_formatter(NullFormatter())
    else:
        panel.set_ylim(0, 1.05 * panel.get_ylim()[1])


# t-SNE


def tsne_charts(findings: Findings) -> Iterator[Chart]:
    """Yield a chart for each backbone that has t-SNE maps."""
    for (backbone, dataset), points in findings.tsne_maps.items():
        classes = f"from {points['class'].n_unique()} classes " if points["class"].count() else ""
        caption = (
            f"t-SNE of {backbone} on test {findings.noun} {classes}of {dataset}. "
            "Distances between clusters carry no meaning."
        )
        yield Chart(f"tsne {backbone}", caption, _tsne_figure(points))


def _tsne_figure(points: pl.DataFrame) -> Figure:
    """Return a figure with a map for each `layer`, on which each `class` has its colour and marker."""
    layers = points.partition_by("layer")
    classes = points["class"].unique().sort()  # a single null if the dataset has no classes
    figure, panels = style.new_figure(len(layers), 3, 3.0 if len(layers) > 2 else 4.0)
    samples = {}
    for panel, layer in zip(panels, layers, strict=True):
        for name, color, marker in zip(classes, style.PALETTE, style.MARKERS, strict=False):
            members = layer.filter(pl.col("class").eq_missing(name))
            (dots,) = panel.plot(
                members["x"], members["y"], marker, color=color, markeredgewidth=0, alpha=0.85, markersize=4
            )
            samples[name] = dots
        panel.set(title=style.shorten(layer["layer"][0], 36), xticks=[], yticks=[], box_aspect=1)
        panel.spines[:].set_visible(True)
    if classes.count():
        style.add_legend(figure, [(dots, name) for name, dots in samples.items()])
    return figure

"""Figures that lay curves over each other, with a colour for each level of the column that `--by` names.

There are two kinds. If the column is the backbone or says how probes were fitted, each dataset gets a panel
of the raw scores. If it is a variable of the backbones, the dataset or the target, or if there would be too
many panels, each level gets the mean of its normalised curves. In both kinds a control is dotted, and is
never averaged with trained backbones.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from tunnelprobe.analysis.curves import normalize
from tunnelprobe.analysis.filters import levels_of, sorted_levels, with_none_as_level
from tunnelprobe.analysis.recipes import CURVE, RECIPE, RUN, SOLVER_COLUMNS, recipe_text
from tunnelprobe.analysis.scales import score_words
from tunnelprobe.report.figures import style
from tunnelprobe.report.figures.curves import MOST_MARKERS, STAR, limit_normalized_axis, normalized_label
from tunnelprobe.report.figures.panels import (
    MOST_BACKBONES_TOGETHER,
    add_line_legend,
    line_looks,
    panel_columns,
    score_label,
    seeds_sentence,
    split_into_figures,
    split_into_panels,
    titled_figure,
)
from tunnelprobe.report.figures.style import MUTED, Chart, LegendEntry, Look
from tunnelprobe.report.findings import Findings
from tunnelprobe.report.leaders import CONTEST_COLUMNS, standings
from tunnelprobe.tables.parts import OTHER

# The levels of these columns have scores in the same unit, so their raw scores can share a panel.
_SAME_UNIT_COLUMNS = (
    "backbone",
    "solver",
    "shots",
    "seed",
    "settings",
    "folds",
    "test_on",
    "control",
    "part",
)
_MOST_RAW_PANELS = 36
_MOST_DEPTH_PANELS = 9

# Past either of these, the lines of raw scores have no markers.
_MOST_MARKED_LAYERS = 30
_MOST_MARKED_LINES = 12

_DEPTH_DECIMALS = 9  # relative depths that differ only by rounding count as the same


def overlay_charts(findings: Findings) -> Iterator[Chart]:
    """Yield the overlays that `--by` asks for, and one by backbone wherever a few backbones compete."""
    variables = findings.results.variables
    for by in findings.overlay_columns:
        probes = findings.results.probes if by == "seed" else findings.mean_probes
        yield from _charts_by(by, probes, variables)
    if "backbone" in findings.overlay_columns:
        return

    contests = standings(findings.conclusions)
    if contests.is_empty():
        return
    competing = findings.mean_probes.join(
        contests, on=[*CONTEST_COLUMNS, "shots"], how="semi", nulls_equal=True, maintain_order="left"
    )
    if competing["backbone"].n_unique() <= MOST_BACKBONES_TOGETHER:
        yield from _charts_by("backbone", competing, variables)


def part_charts(findings: Findings) -> Iterator[Chart]:
    """Yield the overlay by part of the backbones that have several, unless `--by` asks for it."""
    probes = findings.mean_probes.filter(pl.col("part") != OTHER)
    probes = probes.filter(pl.col("part").n_unique().over("backbone") > 1)
    if probes.height and "part" not in findings.overlay_columns:
        yield from _charts_by("part", probes, findings.results.variables)


def _charts_by(by: str, probes: pl.DataFrame, variables: pl.DataFrame) -> Iterator[Chart]:
    """Yield the overlays by one column, of the probes or of the backbones' `variables`."""
    if by in variables.columns[1:]:
        levels = variables.select("backbone", level=by)
        probes = probes.join(levels, on="backbone", maintain_order="left")
    else:
        probes = probes.with_columns(level=with_none_as_level(probes)[by])
    if not sorted_levels(probes["level"].alias(by)):
        return

    columns = panel_columns(probes, by)
    if by in _SAME_UNIT_COLUMNS and probes.n_unique(["dataset", *columns]) <= _MOST_RAW_PANELS:
        yield from _raw_charts(by, probes, columns)
    else:
        yield from _normalized_charts(by, probes, columns)


def _partition(probes: pl.DataFrame, columns: list[str]) -> list[pl.DataFrame]:
    return probes.partition_by(columns) if columns else [probes]


def _caption_ending(probes: pl.DataFrame) -> str:
    """Return the sentences on controls and seeds that apply to these probes, each after a space."""
    ending = ""
    if probes["head"].count():
        ending += " The heads' curve has each layer's best head on validation."
    if probes["control"].count():
        ending += " Controls are dotted, and are never averaged with trained backbones."
    return ending + seeds_sentence(probes)


def _depth_label(*, relative: bool) -> str:
    return "Depth (% of the layers)" if relative else "Layer"


# Raw scores


def _raw_charts(by: str, probes: pl.DataFrame, columns: list[str]) -> Iterator[Chart]:
    """Yield charts of raw scores, with a panel for each dataset and each value of `columns`.

    Each way of solving gets figures of its own, which are named after it.
    """
    levels = probes["level"].alias(by)
    probes = probes.with_columns(level=levels_of(levels)).drop_nulls("level")
    all_lines = pl.concat(split_into_panels(probes, by, columns))
    looks = line_looks(all_lines, sorted_levels(levels), ordered=by == "shots")
    legend_title = by if by in RECIPE else None

    solver_columns = [name for name in columns if name in SOLVER_COLUMNS]
    for rows in _partition(probes, solver_columns):
        recipe = recipe_text(rows.row(0, named=True), solver_columns)
        words = score_words(rows["score_name"])
        caption = f"Test {words} at every layer probed, by {by}.{_caption_ending(rows)}"
        panel_data = split_into_panels(rows, by, columns)
        for name, figure_data in split_into_figures(f"by {by} {recipe}", panel_data):
            yield Chart(name, caption, _raw_figure(figure_data, looks, legend_title))


def _raw_figure(
    panel_data: list[pl.DataFrame], looks: Mapping[str, Look], legend_title: str | None
) -> Figure:
    """Return a figure of the probes' scores against depth, with a line for each level."""
    figure, panels = titled_figure(panel_data, 3.0 if len(panel_data) <= 3 else 2.5)
    for panel, probes in zip(panels, panel_data, strict=True):
        _draw_raw_scores(panel, probes, looks)
    add_line_legend(figure, panel_data, looks, legend_title)
    return figure


def _draw_raw_scores(panel: Axes, probes: pl.DataFrame, looks: Mapping[str, Look]) -> None:
    """Draw each `line` of some probes. If their backbones are of unequal depth, depth is relative."""
    score_name = probes["score_name"][0]
    relative = probes["depth"].n_unique() > 1
    for line, look in looks.items():
        points = probes.filter(line=line)
        if points.is_empty():
            continue
        x = 100 * points["place"] / points["depth"] if relative else points["layer_index"]
        is_crowded = points.height > _MOST_MARKED_LAYERS or len(looks) > _MOST_MARKED_LINES
        line_look = look | {"marker": ""} if is_crowded else look
        panel.plot(x, style.score_scale(score_name) * points["score"], linewidth=1.4, **line_look)

    if score_name == "r2":  # R² has no floor, so one bad layer would flatten the rest
        highest = probes["score"].to_numpy().max()
        if panel.get_ylim()[0] < -1 < highest:
            panel.set_ylim(-1, highest + 0.05)
    style.style_line_plot(panel, 6)
    panel.set(xlabel=_depth_label(relative=relative), ylabel=score_label(score_name))


# Means of normalised curves


def _normalized_charts(by: str, probes: pl.DataFrame, columns: list[str]) -> Iterator[Chart]:
    """Yield a chart of each level's mean normalised curve, for each recipe that `columns` tell apart."""
    if by == "dataset":
        probes = probes.with_columns(is_id=False)  # the ID set is then a level like any other
    recipe_columns = [name for name in columns if name != "backbone"]
    for rows in _partition(probes, recipe_columns):
        if not rows["level"].count() and by != "shots":  # null shots is a level: all rows
            continue
        recipe = recipe_text(rows.row(0, named=True), recipe_columns)
        subject = f"{by} ({recipe})" if recipe else by
        caption = (
            f"Normalised {score_words(rows['score_name'])} by {subject}. "
            "Each curve is divided by its own best, so height says nothing of which level scores better. "
            "A solid line is the mean over its level's backbones and OOD sets; with two levels, a band "
            f"shows one standard deviation.{_caption_ending(rows)}"
        )
        yield Chart(f"by {by} {recipe}", caption, _normalized_figure(by, rows))


def _normalized_figure(by: str, probes: pl.DataFrame) -> Figure:
    """Return a figure of the mean normalised curves of each `level`.

    Backbones of equal depth share a panel. If some panel would then have only one level to show, or there
    would be too many, all share one panel and depth becomes relative.
    """
    values = probes["level"].alias(by)
    levels = sorted_levels(values)
    palette = style.colors_by_level(levels, ordered=values.dtype.is_numeric())
    probes = probes.with_columns(level=levels_of(values), last_index=pl.col("layer_index").max().over(RUN))
    probes = probes.drop_nulls("level")

    by_depth = probes.sort("last_index", maintain_order=True).partition_by("last_index")
    has_lone_level = any(rows["level"].n_unique() < 2 for rows in by_depth)
    relative = len(by_depth) > 1 and (len(by_depth) > _MOST_DEPTH_PANELS or has_lone_level)
    panel_data = [probes] if relative else by_depth
    x = pl.col("layer_index") * (100 / pl.col("last_index") if relative else 1)

    n_panels = len(panel_data)
    is_roomy = n_panels < 3
    height = 3.6 if is_roomy else 2.6
    figure, panels = style.new_figure(n_panels, style.columns_for(n_panels), height, sharey=True)
    for panel, rows in zip(panels, panel_data, strict=True):
        for line_rows in rows.with_columns(x=x.round(_DEPTH_DECIMALS)).partition_by("level", "control"):
            level = line_rows["level"][0]
            _draw_level(panel, line_rows, palette[level], levels.index(level), band=len(levels) <= 2)
        limit_normalized_axis(panel)
        style.style_line_plot(panel, 12 if is_roomy else 6)
        panel.set_xlabel(_depth_label(relative=relative))
        if n_panels > 1:
            panel.set_title(f"{rows['last_index'][0]} layers, {rows['backbone'].n_unique()} backbones")
    figure.supylabel(normalized_label(probes["score_name"]), fontsize=9.5)
    style.add_legend(figure, _normalized_legend(by, probes, palette))
    return figure


def _normalized_legend(by: str, probes: pl.DataFrame, palette: dict[str, str]) -> list[LegendEntry]:
    """Return the legend's entries: each level of `palette`, and then what the kinds of line mean."""
    entries: list[LegendEntry] = []
    for index, (level, color) in enumerate(palette.items()):
        entries.append((style.sample_line(color=color, marker=style.nth_marker(index)), f"{by} {level}"))
    if probes["is_id"].any():
        entries.append((style.sample_line(color=MUTED, linestyle="--", linewidth=1), "ID"))
    if probes["control"].count():
        entries.append((style.sample_line(color=MUTED, **style.CONTROL), "Control"))
    entries.append((style.sample_line(color="white", markersize=12, **STAR), "Peak"))
    return entries


def _draw_level(panel: Axes, probes: pl.DataFrame, color: str, index: int, *, band: bool) -> None:
    """Draw the mean ID and OOD curves of the level with this `index`, against the probes' column `x`.

    A mean bends only where some curve was probed, and has markers only if every curve was probed at each of
    its points. A control gets only its OOD mean.
    """
    x = probes["x"].unique().sort().to_numpy()
    is_control = probes["control"][0] is not None
    normalized = normalize(probes).drop_nulls("normalized")

    id_curves = _curves_at(x, normalized.filter("is_id"))
    if id_curves and not is_control:
        panel.plot(x, np.mean(id_curves, axis=0), "--", color=color, linewidth=1, alpha=0.8)

    ood_curves = _curves_at(x, normalized.filter(~pl.col("is_id")))
    if not ood_curves:
        return
    mean = np.mean(ood_curves, axis=0)
    is_probed_everywhere = probes.height == len(x) * probes.n_unique(CURVE)
    look: Look = {
        "color": color,
        "marker": style.nth_marker(index) if is_probed_everywhere else "",
        "markevery": math.ceil(len(x) / MOST_MARKERS),
    }
    if is_control:
        panel.plot(x, mean, **look, **style.CONTROL)
        return
    panel.plot(x, mean, **look)
    if band:
        std = np.std(ood_curves, axis=0)
        panel.fill_between(x, mean - std, mean + std, color=color, alpha=0.13, linewidth=0)
    _star_peak(panel, x, mean, color, index)


def _curves_at(x: NDArray[np.float64], normalized: pl.DataFrame) -> list[NDArray[np.float64]]:
    """Return each normalised curve, interpolated at the depths `x`. It is NaN beyond its own ends."""
    curves = []
    for rows in normalized.partition_by(CURVE):
        curve = np.interp(x, rows["x"].to_numpy(), rows["normalized"].to_numpy(), left=np.nan, right=np.nan)
        curves.append(curve)
    return curves


def _star_peak(
    panel: Axes, x: NDArray[np.float64], mean: NDArray[np.float64], color: str, index: int
) -> None:
    """Put a star on a curve's peak, if the curve ends lower.

    The stars of later levels are smaller and in front, so that levels which peak together all show.
    """
    if np.isnan(mean[-1]):
        return
    peak = int(np.nanargmax(mean))
    if mean[peak] > mean[-1]:
        (star,) = panel.plot(x[peak], mean[peak], color=color, markersize=max(21 - 4 * index, 9), **STAR)
        star.set_zorder(STAR["zorder"] + index)

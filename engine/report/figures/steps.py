"""Figures of a training, whose backbone was probed at several steps.

Line plots follow the tunnel from step to step: the best layer, the % retained and the last layer's rank.
Heat maps show every layer's score at every step, in a figure for each training.
"""

import math
from collections.abc import Iterator

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tunnelprobe.analysis.filters import levels_of, sorted_levels
from tunnelprobe.analysis.metrics import Measures
from tunnelprobe.analysis.recipes import RECIPE, dataset_text, distinguishing_columns, recipe_text, sort_keys
from tunnelprobe.analysis.scales import ERRORS, capital, score_words
from tunnelprobe.analysis.verdict import TUNNEL
from tunnelprobe.analysis.wording import by_step
from tunnelprobe.report.figures import style
from tunnelprobe.report.figures.style import Chart
from tunnelprobe.report.findings import Findings

_PANEL_COLUMNS = ["dataset", *RECIPE]  # rows that agree in these are drawn together
_DATASETS_PER_FIGURE = 4  # of line plots
_MOST_TRAININGS_MAPPED = 24
_MOST_LEVELS_IN_LEGEND = 2 * len(style.PALETTE)


def step_charts(findings: Findings) -> Iterator[Chart]:
    """Yield the line plots of the trainings, and then their heat maps."""
    history = findings.history
    if history is None:
        return
    # In both tables, `backbone` names a whole training, and `step` tells its rows apart.
    probes = by_step(history.mean_probes, history)
    cases = by_step(history.cases, history)
    title_columns = [name for name in distinguishing_columns(cases) if name not in ("backbone", "test_on")]

    variable = _coloring_variable(history, findings.overlay_columns)
    plotted = _with_levels(_ood_cases_with_rank(cases, probes), history, variable)
    yield from _metric_charts(plotted, title_columns, legend_title=variable)
    yield from _heat_map_charts(probes, history, title_columns)


def _panel_title(rows: pl.DataFrame, title_columns: list[str]) -> str:
    """Return the dataset of a panel's rows, followed by their values in `title_columns`."""
    first = rows.row(0, named=True)
    dataset = dataset_text(first)
    if first["is_id"]:
        dataset += " (ID)"
    title = ", ".join(filter(None, [dataset, recipe_text(first, title_columns)]))
    return style.shorten(title, 34)


# Line plots of the tunnel's metrics


def _coloring_variable(history: Measures, by: list[str]) -> str | None:
    """Return the first name in `--by` that is a variable of the trainings, or None."""
    for name in by:
        if name in history.results.variables.columns[1:] and name != "step":
            return name
    return None


def _ood_cases_with_rank(cases: pl.DataFrame, probes: pl.DataFrame) -> pl.DataFrame:
    """Return the OOD cases, or the ID ones if there are no others, with the last layer's effective `rank`.

    The rank is that on the ID set, or else on the case's own dataset. It is null if it was not measured.
    """
    keys = ["backbone", "step", "part"]
    rank = pl.col("effective_rank") if "effective_rank" in probes.columns else pl.lit(None)
    last_layers = probes.filter(pl.col("layer_index") == pl.col("last_index"))
    last_layers = last_layers.with_columns(rank=rank.cast(pl.Float64))
    ranks = last_layers.group_by(*keys, "dataset").agg(pl.col("is_id").any(), pl.col("rank").max())
    id_ranks = ranks.filter("is_id").select(*keys, id_rank="rank")

    cases = cases.filter(~pl.col("is_id") | pl.col("is_id").all())
    cases = cases.join(id_ranks, on=keys, how="left", nulls_equal=True)
    cases = cases.join(ranks.drop("is_id"), on=[*keys, "dataset"], how="left", nulls_equal=True)
    return cases.with_columns(rank=pl.coalesce("id_rank", "rank"))


def _with_levels(cases: pl.DataFrame, history: Measures, variable: str | None) -> pl.DataFrame:
    """Return the cases with the `level` that decides their colour: a variable's, or the training's name."""
    if variable is None:
        return cases.with_columns(level="backbone")
    levels = by_step(history.results.variables.select("backbone", level=variable), history)
    return cases.join(levels.unique("backbone").drop("step"), on="backbone")


def _metric_charts(
    cases: pl.DataFrame, title_columns: list[str], legend_title: str | None
) -> Iterator[Chart]:
    """Yield the charts of line plots, each for a few datasets."""
    caption = "The best layer is by test score. A filled marker is a step with a tunnel on that dataset."
    if cases["rank"].count():
        caption += " Rank is measured on the ID set's training rows, or else on the dataset's own."
    palette = style.colors_by_level(sorted_levels(cases["level"]))
    datasets = cases.sort(sort_keys(*_PANEL_COLUMNS)).partition_by(_PANEL_COLUMNS)
    for start in range(0, len(datasets), _DATASETS_PER_FIGURE):
        figure = _metric_figure(datasets[start : start + _DATASETS_PER_FIGURE], title_columns, palette)
        if 1 < len(palette) <= _MOST_LEVELS_IN_LEGEND:
            entries = [(style.sample_line(color=color), level) for level, color in palette.items()]
            style.add_legend(figure, entries, legend_title)
        yield Chart("steps", caption, figure)


def _metric_figure(datasets: list[pl.DataFrame], title_columns: list[str], palette: dict[str, str]) -> Figure:
    """Return a figure with a row of panels for each dataset's cases, and a column for each metric."""
    labels = {"best_layer": "Best layer", "retained": "% retained"}
    if any(cases["rank"].count() for cases in datasets):
        labels["rank"] = "Last layer's effective rank"
    n_columns = len(labels)
    figure, panels = style.new_figure(len(datasets) * n_columns, n_columns, 2.3, sharex=True)
    for row, cases in enumerate(datasets):
        for column, (metric, label) in enumerate(labels.items()):
            panel = panels[row * n_columns + column]
            _draw_metric(panel, cases, metric, palette)
            panel.set(ylabel=label, title=_panel_title(cases, title_columns) if column == 0 else "")
    for panel in panels[-n_columns:]:
        panel.set_xlabel("Step")
    return figure


def _draw_metric(panel: Axes, cases: pl.DataFrame, metric: str, palette: dict[str, str]) -> None:
    """Draw a metric against the step for each training. The marker is filled where there is a tunnel."""
    for training in cases.sort(*sort_keys("backbone"), "step").partition_by("backbone"):
        color = palette.get(levels_of(training["level"])[0], style.MUTED)
        steps = training["step"].to_numpy()
        values = training[metric].cast(pl.Float64).to_numpy()
        has_tunnel = (training["verdict"] == TUNNEL).to_numpy()
        panel.plot(steps, values, "o-", color=color, markerfacecolor="white", linewidth=1.2)
        panel.plot(steps[has_tunnel], values[has_tunnel], "o", color=color)
    style.style_line_plot(panel, 6)
    panel.yaxis.set_major_locator(MaxNLocator(6, integer=metric == "best_layer", min_n_ticks=1))


# Heat maps of the scores


def _heat_map_charts(probes: pl.DataFrame, history: Measures, title_columns: list[str]) -> Iterator[Chart]:
    """Yield a chart for each training, with a heat map for each dataset, the ID set's first."""
    trainings = probes.partition_by("backbone")
    for training in trainings[:_MOST_TRAININGS_MAPPED]:
        name = training["backbone"][0]
        words = score_words(training["score_name"])
        caption = f"Test {words} of {name} by layer and step. A dot is the best layer."
        if len(trainings) > _MOST_TRAININGS_MAPPED:
            caption += f" Maps are drawn for {_MOST_TRAININGS_MAPPED} of {len(trainings)} backbones."

        steps = history.results.steps.filter(run=name)["step"].to_list()
        datasets = training.sort(~pl.col("is_id"), *sort_keys(*_PANEL_COLUMNS)).partition_by(_PANEL_COLUMNS)
        figure, panels = style.new_figure(len(datasets), style.columns_for(len(datasets)), 2.8)
        for panel, rows in zip(panels, datasets, strict=True):
            _draw_heat_map(figure, panel, rows, steps)
            panel.set(title=_panel_title(rows, title_columns), xlabel="Step", ylabel="Layer")
        yield Chart(f"layers by step {name}", caption, figure)


def _draw_heat_map(figure: Figure, panel: Axes, probes: pl.DataFrame, steps: list[int]) -> None:
    """Draw one dataset's scores by layer and step, with a dot on each step's best layer.

    The steps are evenly spaced, and one with no scores is blank. Better is always lighter.
    """
    score_name = probes["score_name"][0]
    is_error = score_name in ERRORS
    layers = probes["layer_index"].unique().sort().to_list()
    rows = np.searchsorted(layers, probes["layer_index"])
    columns = np.searchsorted(steps, probes["step"])
    scores = np.full((len(layers), len(steps)), np.nan)
    scores[rows, columns] = probes["score"].to_numpy() * style.score_scale(score_name)
    cells = panel.pcolormesh(scores, cmap="viridis_r" if is_error else "viridis", edgecolor="face")

    scored_columns = np.unique(columns)
    merits = -scores if is_error else scores
    best_rows = np.nanargmax(merits[:, scored_columns], axis=0)
    panel.plot(
        scored_columns + 0.5,
        best_rows + 0.5,
        "o",
        color="white",
        markeredgecolor=style.INK,
        markeredgewidth=0.5,
    )

    _label_cells(panel.xaxis, steps, most_ticks=6)
    _label_cells(panel.yaxis, layers, most_ticks=12)
    panel.tick_params(length=0)
    panel.spines[:].set_visible(False)
    label = capital(score_words(probes["score_name"])) + style.score_unit(score_name)
    style.add_color_bar(figure, cells, panel, label)


def _label_cells(axis: Axis, values: list[int], most_ticks: int) -> None:
    """Write each cell's value at its middle, or that of every few cells if they are many."""
    positions = range(0, len(values), math.ceil(len(values) / most_ticks))
    middles = [position + 0.5 for position in positions]
    axis.set_ticks(middles, [str(values[position]) for position in positions])

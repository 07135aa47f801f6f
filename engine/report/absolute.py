"""Figures of scores as they were measured: across backbones, against shots, and against depth."""

from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from tunnelprobe.analysis.scales import ACCURACIES, ERRORS
from tunnelprobe.report import style
from tunnelprobe.report.style import BLUE, INK, MUTED, VERMILION
from tunnelprobe.scores import SCORES

Look = dict[str, Any]
Panels = Sequence[pl.DataFrame]  # each has one `title` and one `score_name`

_POINTS: dict[str, Look] = {
    "Leader": {"marker": "o", "color": VERMILION, "markersize": 6.5},
    "Chosen layer": {"marker": "o", "color": BLUE, "markersize": 6.5},
    "Control": {"marker": "D", "color": MUTED, "markersize": 5.5, "markerfacecolor": "white"},
    "Last layer": {"marker": "|", "color": INK, "markersize": 11, "markeredgewidth": 1.3},
    "Shuffled labels": {"marker": "x", "color": MUTED, "markersize": 6},
}
_CHANCE: Look = {"color": MUTED, "linestyle": ":", "linewidth": 1}
_MOST_MARKED = 30  # layers


def _scale(rows: pl.DataFrame) -> int:
    return 100 if rows["score_name"][0] in ACCURACIES else 1


def _label(rows: pl.DataFrame) -> str:
    name = rows["score_name"][0]
    return f"Test {SCORES[name].words}{' (%)' * (name in ACCURACIES)}{', lower is better' * (name in ERRORS)}"


def _grid(panels: Panels, height: float, **shared: bool) -> tuple[Figure, list[tuple[Axes, pl.DataFrame]]]:
    across = 2 if len(panels) == 4 else min(len(panels), 3)
    figure, axes = style.panels(len(panels), across, height, **shared)
    figure.set_layout_engine("constrained", wspace=0.05, hspace=0.05)
    if across == 1:
        figure.set_figwidth(style.NARROW)
    for panel, rows in zip(axes, panels, strict=True):
        panel.set_title(style.wrap(rows["title"][0], 78 // max(across, 2)), fontweight="bold")
    return figure, list(zip(axes, panels, strict=True))


def scores_figure(panels: Panels, entrants: list[str]) -> Figure:
    """Rows of `standings`, with a line of each panel for each of the `entrants`."""
    figure, pairs = _grid(panels, 0.75 + (0.27 if len(entrants) <= 6 else 0.17) * len(entrants), sharey=True)
    key: dict[str, Line2D] = {}
    for panel, rows in pairs:
        scale = _scale(rows)
        for row in rows.filter(pl.col("entrant").is_in(entrants)).iter_rows(named=True):
            y = entrants.index(row["entrant"])
            kind = "Control" if row["control"] else "Leader" if row["rank"] == 1 else "Chosen layer"
            if row["score_low"] is not None:
                ends = scale * row["score_low"], scale * row["score_high"]
                panel.plot(ends, [y, y], color=_POINTS[kind]["color"], linewidth=1.5)
            for name, column in (
                ("Last layer", "last_score"),
                ("Shuffled labels", "shuffled"),
                (kind, "score"),
            ):
                if row[column] is not None:
                    (key[name],) = panel.plot(scale * row[column], y, linestyle="none", **_POINTS[name])
        left, right = panel.get_xlim()
        if (chance := rows["chance_score"][0]) is not None and left < scale * chance < right:
            key["Chance"] = panel.axvline(scale * chance, **_CHANCE)
        style.label_rows(panel, entrants, 30)
        panel.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        panel.set_xlabel(_label(rows))
    style.legend(figure, [(key[name], name) for name in (*_POINTS, "Chance") if name in key])
    return figure


def looks(rows: pl.DataFrame, levels: list[str], *, ordered: bool = False) -> dict[str, Look]:
    """For each `line`, by its `level`. A control is dotted, and grey if it is all that its level has."""
    trained = [level for level in levels if level in rows.filter(pl.col("control").is_null())["level"]]
    palette, found = dict(zip(trained, style.colors(len(trained), ordered=ordered), strict=True)), {}
    for number, level in enumerate(levels):
        own = rows.filter(level=level).unique("line").sort("control", nulls_last=False)
        for line, control in own.select("line", "control").iter_rows():
            look = {"color": palette.get(level, MUTED), "marker": style.MARKERS[number % len(style.MARKERS)]}
            found[line] = look | (style.CONTROL if control else {})
    return found


def _legend(figure: Figure, panels: Panels, look: Mapping[str, Look], title: str | None = None) -> None:
    drawn = {line for rows in panels for line in rows["line"]}
    style.legend(
        figure, [(Line2D([], [], **one), line) for line, one in look.items() if line in drawn], title
    )


def shots_figure(panels: Panels, look: Mapping[str, Look]) -> Figure:
    """Rows of `metrics`. The counts of shots are evenly spaced, and lines are set a little apart."""
    figure, pairs = _grid(panels, 3.0)
    for panel, rows in pairs:
        counts, scale = rows["shots"].unique().sort(nulls_last=True).to_list(), _scale(rows)
        for number, (line, own) in enumerate(look.items()):
            points = rows.filter(line=line).sort("shots", nulls_last=True)
            x = [counts.index(n) + 0.3 * (number + 0.5) / len(look) - 0.15 for n in points["shots"]]
            panel.plot(x, scale * points["chosen_score"], linewidth=1.4, markersize=4.5, **own)
            low, high = (scale * points[end].to_numpy() for end in ("chosen_low", "chosen_high"))
            panel.vlines(x, low, high, color=own["color"], linewidth=1)
        style.layer_axis(panel)
        panel.set_xticks(range(len(counts)), ["all" if count is None else str(count) for count in counts])
        panel.set(xlabel="Shots (training rows a class)", ylabel=_label(rows))
    _legend(figure, panels, look)
    return figure


def depth_figure(panels: Panels, look: Mapping[str, Look], title: str | None) -> Figure:
    """Rows of probes. Where backbones of unequal depth share a panel, depth is relative."""
    figure, pairs = _grid(panels, 3.0 if len(panels) <= 3 else 2.5)
    for panel, rows in pairs:
        relative = rows["depth"].n_unique() > 1
        for line, own in look.items():
            if (points := rows.filter(line=line)).height:
                x = 100 * points["place"] / points["depth"] if relative else points["layer_index"]
                plain: Look = {"marker": ""} if points.height > _MOST_MARKED or len(look) > 12 else {}
                panel.plot(x, _scale(rows) * points["score"], linewidth=1.4, **own | plain)
        if rows["score_name"][0] == "r2" and panel.get_ylim()[0] < -1 < (
            top := rows["score"].to_numpy().max()
        ):
            panel.set_ylim(-1, top + 0.05)  # R² has no floor
        style.layer_axis(panel, 6)
        panel.set(xlabel="Depth (% of the layers)" if relative else "Layer", ylabel=_label(rows))
    _legend(figure, panels, look, title)
    return figure

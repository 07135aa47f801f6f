"""Maps of attention heads: the test score of each, by depth and head.

A case is one backbone's heads on one dataset, probed in one way and averaged over seeds. Each gets a map, on
which chance is white. The marks show what validation chose, which need not be the darkest cell.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tunnelprobe.analysis.advice import layer_text
from tunnelprobe.analysis.recipes import CASE, Row, sort_keys
from tunnelprobe.analysis.wording import case_names
from tunnelprobe.report.figures import style
from tunnelprobe.report.figures.curves import STAR
from tunnelprobe.report.figures.heat_maps import draw_scores
from tunnelprobe.report.figures.panels import seeds_sentence
from tunnelprobe.report.figures.style import INK, Chart, Look
from tunnelprobe.report.findings import Findings
from tunnelprobe.tables.parts import IS_HEAD

_MOST_MAPS = 12
_ROW_HEIGHT = 0.2  # inches, within these bounds for all the rows together
_HEIGHTS = (1.6, 5.6)
_FEWEST_DEPTHS_FOR_FULL_WIDTH = 17

_DOT: Look = {"marker": "o", "linestyle": "none", "color": "white", "markeredgecolor": INK, "markersize": 3.5}
_STAR: Look = STAR | {"color": "#F0E442", "markersize": 15}


def head_charts(findings: Findings) -> Iterator[Chart]:
    """Yield a map for each of the first few cases that have a choice of heads.

    Probes that were tested on their own dataset come first, and controls last.
    """
    cases = findings.conclusions.cases.filter(IS_HEAD, pl.col("n_heads") > pl.col("n_layers"))
    if cases.is_empty():
        return
    cases = cases.sort(pl.col("control", "test_on").is_not_null(), *sort_keys("dataset"), maintain_order=True)
    names = case_names(cases.with_columns(part=None))
    for name, case in zip(names, cases.head(_MOST_MAPS).iter_rows(named=True), strict=False):
        is_of_case = [pl.col(column).eq_missing(case[column]) for column in CASE]
        heads = findings.results.heads.filter(is_of_case)
        curve = findings.mean_probes.filter(is_of_case)
        chosen = layer_text(case["chosen_layer"], case["chosen_layer_name"], case["chosen_head"])
        caption = (
            f"Each head's test score on {name}. Validation chooses {chosen}. "
            f"Among so many heads, the best test score owes something to luck.{seeds_sentence(curve)}"
        )
        if cases.height > _MOST_MAPS:
            caption += f" Maps are drawn for {_MOST_MAPS} of {cases.height:,} cases."
        yield Chart(f"heads {name}", caption, _map_figure(name, case, heads, curve))


def _map_figure(title: str, case: Row, heads: pl.DataFrame, curve: pl.DataFrame) -> Figure:
    """Return the map of one case's `heads`, with the marks of its `curve`. Unprobed heads are grey."""
    means = heads.group_by("layer_index", "head").agg(pl.col("score").mean())
    depths = means["layer_index"].to_numpy()
    numbers = means["head"].to_numpy()
    scores = np.full((numbers.max() + 1, np.ptp(depths) + 1), np.nan)
    scores[numbers, depths - depths.min()] = means["score"].to_numpy()

    figure, (panel,) = style.new_figure(1, 1, float(np.clip(_ROW_HEIGHT * len(scores), *_HEIGHTS)) + 0.6)
    if scores.shape[1] < _FEWEST_DEPTHS_FOR_FULL_WIDTH:
        figure.set_figwidth(style.NARROW_WIDTH)
    extent = (depths.min() - 0.5, depths.max() + 0.5, -0.5, len(scores) - 0.5)
    draw_scores(figure, panel, scores, case["score_name"], case["chance_score"], extent)
    _mark_choices(panel, case, curve)

    panel.set(xlabel="Layer", ylabel="Head", xlim=extent[:2], ylim=extent[2:])
    panel.set_title(style.shorten(title, 70), fontweight="bold")
    panel.xaxis.set_major_locator(MaxNLocator(16, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    panel.yaxis.set_major_locator(MaxNLocator(12, integer=True, steps=[1, 2, 4, 8, 10], min_n_ticks=1))
    entries = [
        (style.sample_line(**_STAR | {"markersize": 12}), "Chosen head"),
        (style.sample_line(**_DOT), "Each layer's best on validation"),
    ]
    style.add_legend(figure, entries)
    return figure


def _mark_choices(panel: Axes, case: Row, curve: pl.DataFrame) -> None:
    """Put a dot on each depth's chosen head, and a star on the one that is chosen over all."""
    panel.plot(curve["layer_index"], curve["head"], markeredgewidth=0.6, **_DOT)
    panel.plot(case["chosen_layer"], case["chosen_head"], **_STAR)

"""What the heat maps of scores share: chance is white, better is blue, and worse is red."""

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from numpy.typing import NDArray

from tunnelprobe.analysis.scales import ERRORS, score_range, score_text
from tunnelprobe.report.figures import style
from tunnelprobe.report.figures.panels import score_label

_MISSING_COLOR = "#c9ced4"
# The colours reach at least this share of the way from chance to a perfect score, so that noise stays pale.
_LEAST_REACH = 0.5


def draw_scores(
    figure: Figure,
    panel: Axes,
    scores: NDArray[np.float64],
    score_name: str,
    chance: float | None,
    extent: tuple[float, float, float, float],
) -> AxesImage:
    """Draw scores of shape (rows, columns) from the bottom up, and their scale. A NaN is grey.

    `extent` has the left, right, lower and upper edges. Without `chance`, better is simply darker.
    """
    is_error = score_name in ERRORS
    lowest = float(np.nanmin(scores))
    highest = float(np.nanmax(scores))
    colors = "Blues"
    if chance is not None:
        colors = "RdBu"
        perfect = score_range(score_name)[0 if is_error else 1]
        to_perfect = abs(perfect - chance)
        reach = max(highest - chance, chance - lowest, _LEAST_REACH * to_perfect)
        reach = min(reach, to_perfect) or 1.0  # R² has no floor, so one bad cell would pale the rest
        lowest = chance - reach
        highest = chance + reach
    colormap = matplotlib.colormaps[f"{colors}_r" if is_error else colors].with_extremes(bad=_MISSING_COLOR)

    scale = style.score_scale(score_name)
    # One small picture, since a shape for each of thousands of cells would swell the page.
    cells = panel.imshow(
        scale * scores,
        cmap=colormap,
        vmin=scale * lowest,
        vmax=scale * highest,
        extent=extent,
        origin="lower",
        aspect="auto",
        interpolation="none",
    )
    panel.tick_params(length=0)
    panel.spines[:].set_visible(False)

    bar = style.add_color_bar(figure, cells, panel, score_label(score_name))
    if chance is not None:
        ends = np.clip([lowest, highest], *score_range(score_name))
        bar.ax.set_ylim(*scale * ends)
        bar.ax.axhline(scale * chance, color=style.INK, linewidth=1)
        labels = {float(end): score_text(score_name, end) for end in ends if abs(end - chance) > reach / 5}
        labels[chance] = f"{score_text(score_name, chance)}\nchance"
        bar.set_ticks([scale * value for value in labels], labels=list(labels.values()))
    return cells

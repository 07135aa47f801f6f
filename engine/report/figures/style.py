"""The look that every figure shares, and how a figure is written: as SVG within the page, or as a file.

A figure has one or more panels, each of which is a Matplotlib `Axes`. Figures are made without pyplot, and
are drawn and saved within `styled()`, so they neither depend on the user's settings nor change them.
"""

import io
import math
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colorbar import Colorbar
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from tunnelprobe.files import replacing
from tunnelprobe.scores import ACCURACIES

Look = dict[str, Any]  # Matplotlib's keywords for a line or a marker, such as its colour
LegendEntry = tuple[Any, str]  # a sample of what was drawn, and its label

FORMATS = ("pdf", "svg", "png")
WIDTH = 10.0  # inches
NARROW_WIDTH = 6.4  # inches, for some figures of a single panel
_LEAST_PAGE_WIDTH = 680  # pixels, below which the page does not shrink a figure of full width

# Okabe and Ito's palette, which holds up under the common kinds of colour blindness.
PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#8C8C8C")
BLUE = PALETTE[0]
VERMILION = PALETTE[1]
INK = "#22272e"  # text
MUTED = "#656d76"  # ticks, controls and lines of reference
SHADE = "#e9ecf0"  # the background of a tunnel
_GRID_COLOR = "#dfe3e8"

MARKERS = "os^DvPX<"
CONTROL: Look = {"linestyle": ":", "markerfacecolor": "white"}  # a control is always dotted or hollow

_SETTINGS: dict[Any, Any] = {
    "font.size": 9.5,
    "text.color": INK,
    "text.parse_math": False,  # names are text, whatever dollars they hold
    "axes.edgecolor": "#a9b1ba",
    "axes.labelcolor": INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.formatter.useoffset": False,
    "xtick.color": MUTED,
    "ytick.color": MUTED,
    "lines.linewidth": 1.8,
    "lines.markersize": 3.5,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
    "svg.fonttype": "none",  # text stays text, and is not drawn as outlines
    "svg.hashsalt": "tunnelprobe",  # the same figure gets the same ids every time
    "savefig.dpi": 200,
}


@dataclass(frozen=True)
class Chart:
    """A figure with its caption, and the name under which it is saved."""

    name: str
    caption: str
    figure: Figure


@contextmanager
def styled() -> Iterator[None]:
    """Put our Matplotlib settings in place of the user's, for as long as figures are drawn or saved."""
    with matplotlib.rc_context():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_SETTINGS)
        yield


# Panels and their axes


def new_figure(n_panels: int, n_columns: int, height: float, **shared: Any) -> tuple[Figure, list[Axes]]:
    """Return a figure and its panels, row by row. Each is `height` inches tall, and a legend has room.

    `shared` may hold Matplotlib's `sharex` and `sharey`.
    """
    n_columns = min(n_panels, n_columns)
    n_rows = math.ceil(n_panels / n_columns)
    figure = Figure(figsize=(WIDTH, n_rows * height + 0.6), layout="constrained")
    panels = list(figure.subplots(n_rows, n_columns, squeeze=False, **shared).flat)
    for unused in panels[n_panels:]:
        unused.remove()
    return figure, panels[:n_panels]


def columns_for(n_panels: int) -> int:
    """Return how many panels go side by side: up to three, except that four make a square."""
    return 2 if n_panels == 4 else min(n_panels, 3)


def label_rows(panel: Axes, labels: list[str], longest: int = 48) -> None:
    """Name the rows at y = 0, 1, ... from the top down, and add a vertical grid."""
    panel.set_yticks(range(len(labels)), [shorten(label, longest) for label in labels], color=INK)
    panel.set_ylim(len(labels) - 0.4, -0.6)
    panel.tick_params(axis="y", length=0)
    panel.grid(axis="x", color=_GRID_COLOR, linewidth=0.6)
    panel.set_axisbelow(True)


def style_line_plot(panel: Axes, most_ticks: int = 12) -> None:
    """Put the ticks of the x axis at whole numbers, as layers and steps are, and add a horizontal grid."""
    panel.xaxis.set_major_locator(MaxNLocator(most_ticks, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    panel.margins(x=0.03)
    panel.grid(axis="y", color=_GRID_COLOR, linewidth=0.6)
    panel.set_axisbelow(True)


def shade_tunnel(panel: Axes, first_layer: int, last_layer: int) -> None:
    """Shade the background between two layers."""
    panel.axvspan(first_layer, last_layer, color=SHADE, zorder=0, linewidth=0)


def score_scale(score_name: str) -> int:
    """Return the factor by which a score is drawn: 100 for an accuracy, which is in percent, or else 1."""
    return 100 if score_name in ACCURACIES else 1


def score_unit(score_name: str) -> str:
    """Return what follows a score's name on an axis: " (%)" for an accuracy, or else nothing."""
    return " (%)" if score_name in ACCURACIES else ""


# Colours, markers and legends


def colors(n_colors: int, *, ordered: bool = False) -> list[str]:
    """Return the palette's colours, or shades of viridis if those run out or over two levels are ordered."""
    most_from_palette = 2 if ordered else len(PALETTE)
    if n_colors <= most_from_palette:
        return list(PALETTE[:n_colors])
    shades = matplotlib.colormaps["viridis"](np.linspace(0, 0.88, n_colors))
    return [to_hex(shade) for shade in shades]


def colors_by_level(levels: list[str], *, ordered: bool = False) -> dict[str, str]:
    """Return a colour for each level of a variable."""
    return dict(zip(levels, colors(len(levels), ordered=ordered), strict=True))


def nth_marker(index: int) -> str:
    """Return the marker of the line with this index. The markers repeat when they run out."""
    return MARKERS[index % len(MARKERS)]


def sample_line(**look: Any) -> Line2D:
    """Return a line with no points, to stand in a legend for the lines that look like it."""
    return Line2D([], [], **look)


def add_legend(figure: Figure, entries: Sequence[LegendEntry], title: str | None = None) -> None:
    """Put a legend under the panels, in as many columns as fit, and make the figure taller to hold it."""
    samples = [sample for sample, _ in entries]
    labels = [shorten(label, 40) for _, label in entries]

    # Widths are in characters. A sample and its padding take about 8, and an inch holds about 12.
    widths = [len(label) + 8 for label in labels]
    room = int(12 * figure.get_figwidth())
    fits_in_a_row = sum(widths) <= room + 10
    n_columns = len(labels) if fits_in_a_row else max(1, room // max(widths))

    n_extra_rows = (len(labels) - 1) // n_columns
    if title:
        n_extra_rows += 1
    figure.set_figheight(figure.get_figheight() + 0.2 * n_extra_rows)
    figure.legend(samples, labels, loc="outside lower center", ncols=n_columns, title=title)


def add_color_bar(
    figure: Figure, cells: Any, panels: Axes | list[Axes], label: str, shrink: float = 1.0
) -> Colorbar:
    """Put the scale of a heat map's `cells` beside some panels. It is drawn as shapes, not as an image."""
    bar = figure.colorbar(cells, ax=panels, label=label, shrink=shrink, pad=0.02)
    for shades in bar.ax.collections:
        shades.set(rasterized=False, edgecolor="face")  # the page loads no images
    return bar


# Text


def shorten(text: str, longest: int) -> str:
    """Return printable text of at most `longest` characters.

    It is cut in the middle, since the names in a grid of experiments differ at either end.
    """
    text = "".join(character if character.isprintable() else " " for character in text)
    if len(text) <= longest:
        return text
    start = text[: longest // 2]
    end = text[-((longest - 1) // 2) :]
    return f"{start}…{end}"


def wrap(text: str, width: int) -> str:
    """Return text in lines of at most `width` characters, shortened to about two of them."""
    return "\n".join(textwrap.wrap(shorten(text, 2 * width), width))


# Writing a figure


def inline_svg(figure: Figure) -> str:
    """Return an `<svg>` element for the page. Its text is real text, which a browser draws in any script."""
    buffer = io.StringIO()
    no_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    with styled(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # the browser has its own fonts
        figure.savefig(buffer, format="svg", metadata=no_metadata)
    document = buffer.getvalue()
    opening_tag, _, body = document[document.index("<svg") :].partition(">")

    body = re.sub(r'<g id="[^"]*"', "<g", body)  # every figure on the page would repeat these ids
    body = body.replace("xlink:href=", "href=")
    body = re.sub(r">\n\s*<", "><", body)

    view_box = re.findall(r'viewBox="[^"]*"', opening_tag)[0]
    share = figure.get_figwidth() / WIDTH  # a narrow figure stays narrow, so that all text has one size
    size = f"width: {share:.0%}; min-width: {_LEAST_PAGE_WIDTH * share:.0f}px"
    return f'<svg {view_box} style="{size}">{body}'


def save(figure: Figure, path: Path) -> None:
    """Write a figure in the format that the path's suffix names."""
    with styled(), replacing(path) as temporary:
        figure.savefig(temporary)

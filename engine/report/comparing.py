"""Which figures set backbones, shots or a variable's levels side by side, with their names and captions."""

from collections.abc import Iterator

import polars as pl

from tunnelprobe.analysis.recipes import (
    CASE,
    RECIPE,
    SOLVING,
    dataset_text,
    follows,
    natural,
    recipe_text,
    varying,
)
from tunnelprobe.analysis.rows import levels_of, naming_none, sorted_levels
from tunnelprobe.analysis.scales import SIGN, score_words
from tunnelprobe.report import absolute, curves, style
from tunnelprobe.report.findings import Findings
from tunnelprobe.report.markup import with_recipe
from tunnelprobe.report.standings import PROBLEM, best_first, standings
from tunnelprobe.report.style import Chart

_PER_FIGURE = 9  # panels
_MOST_PANELS = 36  # of an overlay; past this its curves are averaged
_MOST_ENTRANTS = 10
_MOST_LINES = len(style.PALETTE) - 1  # the last colour is too like a control's
_ONE_UNIT = ("backbone", "solver", "shots", "seed", "settings", "folds", "test_on", "control")


def _pages(name: str, panels: list[pl.DataFrame]) -> Iterator[tuple[str, list[pl.DataFrame]]]:
    for number, start in enumerate(range(0, len(panels), _PER_FIGURE), start=1):
        yield name + f" {number}" * (number > 1), panels[start : start + _PER_FIGURE]


def over_seeds(probes: pl.DataFrame) -> str:
    counts = probes["n_seeds"].unique().sort().to_list() if "n_seeds" in probes.columns else [1]
    return "" if counts == [1] else f" Scores are means over {' or '.join(map(str, counts))} seeds."


def scores(findings: Findings) -> Iterator[Chart]:
    if (rows := standings(findings.verdict)).is_empty():
        return
    everyone, always = best_first(rows), set(rows.unique("contest", keep="first")["entrant"])
    always |= set(rows.drop_nulls("control")["entrant"].unique(maintain_order=True).head(4))
    entrants = [name for place, name in enumerate(everyone) if place < _MOST_ENTRANTS or name in always]
    caption = f"Each backbone's test {score_words(rows['score_name'])} at its chosen layer"
    if rows["score_low"].count():
        caption += ", with its own 95% interval. Two that overlap may still differ in a paired test"
    caption += "." + over_seeds(rows)
    if len(entrants) < len(everyone):
        caption += f" Of {len(everyone)} backbones, these rank best on average, lead or are controls."
    for name, panels in _pages("scores", rows.partition_by("contest")):
        yield Chart(name, caption, absolute.scores_figure(panels, entrants))


def _lines(rows: pl.DataFrame, by: str, apart: list[str]) -> list[pl.DataFrame]:
    """A panel for each dataset and each value of the columns `apart`, in which a `line` is one curve."""
    named = [name for name in apart if name != "test_on"]
    titles, lines = [], []
    for row in rows.iter_rows(named=True):
        place = row["dataset"] if by == "test_on" else dataset_text(row)
        titles.append(
            with_recipe(f"{place}, {row['backbone']}" if "backbone" in apart else place, row, named)
        )
        lines.append(with_recipe(row["level"], row, ["control"]))
    rows = rows.with_columns(title=pl.Series(titles), line=pl.Series(lines))
    return rows.sort(natural("title"), maintain_order=True).partition_by("title", "score_name")


def _apart(rows: pl.DataFrame, *by: str) -> list[str]:
    """What else tells curves apart. Settings that follow the backbone or the solver do not."""
    names = [name for name in varying(rows) if name not in (*by, "control")]
    known = [name for name in CASE if name not in ("settings", *by)]
    return [name for name in names if name != "settings" or not follows(rows, name, [*known, *by])]


def shots(findings: Findings) -> Iterator[Chart]:
    others = [name for name in CASE if name != "shots"]
    rows = findings.verdict.layers.filter(pl.len().over(others) > 1).with_columns(level="backbone")
    if rows.is_empty():
        return
    places = (SIGN * pl.col("chosen_score")).rank(descending=True).over(*PROBLEM, "shots")
    levels = rows.with_columns(place=places).group_by("level").agg(pl.col("place").mean())
    best = levels.sort("place", natural("level"))["level"].head(_MOST_LINES).to_list()
    caption = f"Test {score_words(rows['score_name'])} at the layer chosen for each count of shots"
    caption += ", with 95% intervals." * bool(rows["chosen_low"].count()) or "."
    caption += over_seeds(rows)
    if len(on_test := rows.filter(chosen_on="test")["shots"].unique().sort(nulls_last=True)):
        caption += f" The layer is chosen on test where shots is {' or '.join(levels_of(on_test))}."
    if len(best) < levels.height:
        caption += f" These are the {len(best)} best of {levels.height} backbones."
    panels = _lines(rows.filter(pl.col("level").is_in(best)), "shots", _apart(rows, "backbone", "shots"))
    look = absolute.looks(pl.concat(panels), _backbones(findings, best))
    for name, page in _pages("shots", panels):
        yield Chart(name, caption, absolute.shots_figure(page, look))


def _backbones(findings: Findings, among: list[str]) -> list[str]:
    """In one order everywhere, so that each keeps its colour from figure to figure."""
    return [name for name in findings.results.variables["backbone"] if name in among]


def overlays(findings: Findings) -> Iterator[Chart]:
    """Those that were asked for, and by backbone wherever a few compete."""
    for by in findings.by:
        yield from _overlay(findings, findings.results.probes if by == "seed" else findings.mean_probes, by)
    if "backbone" in findings.by or (rivals := standings(findings.verdict)).is_empty():
        return
    probes = findings.mean_probes.join(
        rivals, on=[*PROBLEM, "shots"], how="semi", nulls_equal=True, maintain_order="left"
    )
    if probes["backbone"].n_unique() <= _MOST_LINES:
        yield from _overlay(findings, probes, "backbone")


def _overlay(findings: Findings, probes: pl.DataFrame, by: str) -> Iterator[Chart]:
    variables = findings.results.variables
    if by in variables.columns[1:]:
        variable = variables.select("backbone", pl.col(by).alias("level"))
        probes = probes.join(variable, on="backbone", maintain_order="left")
    else:
        probes = probes.with_columns(level=naming_none(probes)[by])
    levels, apart = probes["level"].alias(by), _apart(probes, by)
    if not len(names := sorted_levels(levels)):
        return
    if by in _ONE_UNIT and probes.n_unique(["dataset", *apart]) <= _MOST_PANELS:
        probes = probes.with_columns(level=levels_of(levels)).drop_nulls("level")
        look = absolute.looks(pl.concat(_lines(probes, by, apart)), names, ordered=by == "shots")
        solving = [name for name in apart if name in SOLVING]  # a figure for each, named after it
        for part in probes.partition_by(solving) if solving else [probes]:
            words, recipe = score_words(part["score_name"]), recipe_text(part.row(0, named=True), solving)
            caption = f"Test {words} at every layer probed, by {by}.{_controls(part)}{over_seeds(part)}"
            for name, page in _pages(f"by {by} {recipe}", _lines(part, by, apart)):
                yield Chart(name, caption, absolute.depth_figure(page, look, by if by in RECIPE else None))
        return
    if by == "dataset":
        probes = probes.with_columns(is_id=False)
    apart = [name for name in apart if name != "backbone"]
    for part in probes.partition_by(apart) if apart else [probes]:
        if part["level"].count() or by == "shots":
            recipe = recipe_text(part.row(0, named=True), apart)
            caption = (
                f"Normalised {score_words(part['score_name'])} by {by}{f' ({recipe})' if recipe else ''}. "
                "Each curve is divided by its own best, so height says nothing of which level scores better. "
                "A solid line is the mean over its level's backbones and OOD sets; with two levels, a band "
                f"shows one standard deviation.{_controls(part)}{over_seeds(part)}"
            )
            yield Chart(f"by {by} {recipe}", caption, curves.overlay_figure(part, part["level"].alias(by)))


def _controls(rows: pl.DataFrame) -> str:
    return (
        " Controls are dotted, and are never averaged with trained backbones."
        if rows["control"].count()
        else ""
    )

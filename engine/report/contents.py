"""Which figures a set of findings gets, with their names and captions."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

import polars as pl
from matplotlib.figure import Figure

from tunnelprobe.analysis.curves import normalize
from tunnelprobe.analysis.recipes import CURVE, RUN, recipe_text, varying
from tunnelprobe.analysis.rows import naming_none
from tunnelprobe.analysis.scales import ERRORS, score_words
from tunnelprobe.options import takes
from tunnelprobe.report import curves, effects, features, style
from tunnelprobe.report.findings import FigureOptions, Findings, work_out
from tunnelprobe.report.style import Chart

_MOST_IN_FULL = 4  # runs; more go into grids
_PER_GRID = 16
_PER_FOREST = 24


@takes(FigureOptions)
def figures(asked: FigureOptions) -> dict[str, Figure]:
    """The figures of `write_report` by name, as Matplotlib figures to change or save."""
    return {chart.name: chart.figure for charts in draw(work_out(asked)).values() for chart in charts}


def draw(findings: Findings) -> dict[str, list[Chart]]:
    """The charts of each section of the page."""
    with style.styled():
        sections = {
            "overlays": list(_overlays(findings)),
            "curves": list(_curves(findings)),
            "compression": list(_compression(findings)),
            "tests": list(_tests(findings)),
            "slopes": list(_slopes(findings)),
        }
    used: Counter[str] = Counter()

    def file_name(name: str) -> str:
        name = re.sub(r"[\W_]+", "-", name.casefold())[:60].strip("-")
        used[name] += 1
        return name if used[name] == 1 else f"{name}_{used[name]}"

    return {key: [replace(c, name=file_name(c.name)) for c in charts] for key, charts in sections.items()}


def _over_seeds(probes: pl.DataFrame) -> tuple[pl.DataFrame, str]:
    """Scores averaged over seeds, at the layers that every seed has, and a sentence that says so."""
    curve = [name for name in CURVE if name != "seed"]
    probes = probes.with_columns(n_seeds=pl.col("seed").n_unique().over(curve))
    if (probes["n_seeds"] == 1).all():
        return probes.with_columns(seed=pl.lit(None, pl.Int64)), ""
    keys = [*curve, "layer_index"]
    complete = probes.filter(pl.len().over(keys) == pl.col("n_seeds"))
    means = complete.with_columns(pl.col("score").mean().over(keys), seed=pl.lit(None, pl.Int64))
    counts = " or ".join(map(str, probes["n_seeds"].unique().sort()))
    return means.unique(keys, maintain_order=True), f" Scores are means over {counts} seeds."


def _natural(text: str) -> str:
    """A sort key that puts 32 before 128."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(12), text)


def _curves_caption(probes: pl.DataFrame) -> str:
    words, errors = score_words(probes["score_name"]), probes["score_name"].is_in(ERRORS)
    how = f"Each dataset's test {words} is divided by its best."
    if errors.all():
        how = f"Each dataset's lowest test {words} is divided by that of each layer."
    elif errors.any():
        how += " For an error, the lowest is divided by each layer's."
    if words != "accuracy" and normalize(probes)["normalized"].has_nulls():
        how += " A curve that never rises above 0 cannot be normalised."
    return (
        f"{how} Where the mean OOD curve ends below its peak, a star marks the peak and the tunnel is shaded."
    )


def _curves(findings: Findings) -> Iterator[Chart]:
    probes, seeds = _over_seeds(findings.results.probes)
    apart = varying(probes)
    runs = [
        (rows["backbone"][0], recipe_text(rows.row(0, named=True), apart), rows)
        for rows in probes.partition_by(RUN)
    ]
    runs.sort(key=lambda run: _natural(f"{run[0]} {run[1]}"))
    if len(runs) <= _MOST_IN_FULL:
        for backbone, recipe, rows in runs:
            title = f"{backbone} ({recipe})" if recipe else backbone
            yield Chart(f"curves {title}", _curves_caption(rows) + seeds, curves.run_figure(rows, title))
        return
    floor = normalize(probes)["normalized"].fill_null(0).clip(curves.LOWEST_SHOWN).to_numpy().min()
    caption = _curves_caption(probes) + seeds
    for start in range(0, len(runs), _PER_GRID):
        page = [
            (f"{backbone}\n{recipe}".strip(), rows)
            for backbone, recipe, rows in runs[start : start + _PER_GRID]
        ]
        count = f"Panels {start + 1} to {start + len(page)} of {len(runs)}. " if len(runs) > _PER_GRID else ""
        yield Chart(f"curves {start // _PER_GRID + 1}", count + caption, curves.grid_figure(page, floor))


def _overlays(findings: Findings) -> Iterator[Chart]:
    for by in findings.by:
        probes, seeds = (
            (findings.results.probes, "") if by == "seed" else _over_seeds(findings.results.probes)
        )
        if by in findings.results.variables.columns[1:]:
            variable = findings.results.variables.select("backbone", pl.col(by).alias("level"))
            probes = probes.join(variable, on="backbone", maintain_order="left")
        else:
            probes = probes.with_columns(level=naming_none(probes)[by])
        if by == "dataset":
            probes = probes.with_columns(is_id=False)
        apart = [name for name in varying(probes) if name not in ("backbone", by)]
        for part in probes.partition_by(apart) if apart else [probes]:
            if part["level"].count() or by == "shots":
                recipe = recipe_text(part.row(0, named=True), apart)
                caption = (
                    f"Normalised {score_words(part['score_name'])} by {by}"
                    f"{f' ({recipe})' if recipe else ''}. A solid line is the "
                    "mean over its level's backbones and OOD sets; with two levels, a band shows one "
                    f"standard deviation. A star further right means a shorter tunnel.{seeds}"
                )
                yield Chart(
                    f"by {by} {recipe}", caption, curves.overlay_figure(part, part["level"].alias(by))
                )


def _compression(findings: Findings) -> Iterator[Chart]:
    if (table := findings.compression) is not None:
        variables = findings.results.variables
        by = next((name for name in findings.by if name in variables.columns[1:]), None)
        levels = (table["backbone"] + ", " + table["dataset"]).alias("")
        if by is not None and levels.n_unique() > len(style.PALETTE):
            joined = table.select("backbone").join(
                variables, on="backbone", how="left", maintain_order="left"
            )
            levels = joined[by] if joined[by].count() else levels
        tunnel, caption = None, "Falling rank and falling within-class variance both show compression."
        if not table["within_between"].count():
            caption = "Falling rank shows compression."
        runs = findings.summary.filter(pl.col("backbone") == table["backbone"][0])
        if table["backbone"].n_unique() == 1 and runs.height == runs["tunnel_start"].count() == 1:
            probed = findings.results.probes.filter(pl.col("backbone") == runs["backbone"][0])
            tunnel, caption = (
                (runs["tunnel_start"][0], probed["last_index"][0]),
                caption + " The tunnel is shaded.",
            )
        rows = f" Measured on up to {table['n_rows'].to_numpy().max():,.0f} rows."
        yield Chart("rank", caption + rows, features.rank_figure(table, levels, tunnel))
    for (backbone, dataset), maps in findings.maps.items():
        classes = f"from {maps['class'].n_unique()} classes " if maps["class"].count() else ""
        caption = (
            f"t-SNE of {backbone} on test rows {classes}of {dataset}. "
            "Distances between clusters carry no meaning."
        )
        yield Chart(f"tsne {backbone}", caption, features.tsne_figure(maps))


def _tests(findings: Findings) -> Iterator[Chart]:
    if not findings.comparisons:
        return
    tests = pl.concat(findings.comparisons, how="diagonal_relaxed").drop_nulls("cliffs_delta")
    for part in tests.partition_by("metric", "unit", "where"):
        unit, where = part["unit"][0], f", where {part['where'][0]}" if part["where"][0] else ""
        caption = (
            f"Means and paired differences with 95% intervals; n counts pairs by {unit}{where}. Stars mark "
            "Wilcoxon p below 0.05, 0.01, 0.001 and 0.0001 after Holm's correction within each variable's "
            "tests, and ns the rest. δ is Cliff's delta."
        )
        for page in part.iter_slices(_PER_FOREST):
            yield Chart(f"paired {part['metric'][0]}", caption, effects.paired_figure(page))


def _slopes(findings: Findings) -> Iterator[Chart]:
    for table in findings.slopes:
        for part in table.drop_nulls("slope").partition_by("target"):
            row = part.row(0, named=True)
            caption = f"SHAP Slope for {row['target']}. R² is {row['model_r2']:.2f} in sample"
            if row["held_out_r2"] is not None:
                caption += f" and {row['held_out_r2']:.2f} held out by {row['group']}"
                caption += (
                    ", so the model predicts no better than the mean" if row["held_out_r2"] <= 0 else ""
                )
            if row["slope_low"] is not None:
                caption += f". Lines are 95% intervals from resampling by {row['group']}"
            yield Chart(f"shap {row['target']}", caption + ".", effects.slope_figure(part))

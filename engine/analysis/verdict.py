"""The metrics table in plain sentences."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from tunnelprobe.analysis.results import RUN
from tunnelprobe.analysis.summary import STRENGTHS, strength

_FEW_IMAGES = 200
_MOST_ROWS, _MOST_RUNS = 12, 8  # past this, sentences give way to counts


def recipe_text(row: Mapping[str, Any], names: list[str]) -> str:
    """Such as "ridge, 5 shots, seed 1", from those of the recipe's columns that are in `names`."""
    parts = {
        "solver": row.get("solver"),
        "shots": "all rows" if row.get("shots") is None else f"{row['shots']} shots",
        "seed": None if row.get("seed") is None else f"seed {row['seed']}",
        "settings": row.get("settings"),
    }
    return ", ".join(text for name, text in parts.items() if name in names and text)


def varying(table: pl.DataFrame) -> list[str]:
    """The columns needed to tell the runs of a table apart."""
    names = [name for name in RUN if name != "settings" and table[name].n_unique() > 1]
    return [*names, "settings"] if table.n_unique(RUN) > table.n_unique(RUN[:-1]) else names


def layer_text(index: int, name: str) -> str:
    return f"layer {index}" if name == str(index) else f"layer {index} ({name})"


def advice(row: Mapping[str, Any]) -> str:
    """Which layer to use for one row of the metrics table, and how sure that is."""
    layer, accuracy = layer_text(row["chosen_layer"], row["chosen_layer_name"]), row["chosen_accuracy"]
    if row["gain"] is None:
        return f"{layer} is the best of those probed, at {accuracy:.1%}. The last layer was not probed."
    if row["chosen_layer"] == row["last_layer_index"]:
        return f"use the last layer, {layer}. It scores {accuracy:.1%}."
    gain = f"{row['gain']:+.1f} points over the last layer"
    if row["gain_low"] is None:
        hindsight = "It was picked on test, which flatters it. " if row["chosen_on"] == "test" else ""
        return f"{layer} scores {accuracy:.1%}, {gain}. {hindsight}The gain was not tested against noise."
    gain += f" (95% interval {row['gain_low']:+.1f} to {row['gain_high']:+.1f})"
    if row["gain_significant"]:
        return f"use {layer}. It scores {accuracy:.1%}, {gain}."
    return f"no clear gain. The last layer scores {row['last_accuracy']:.1%}, and {layer} gives {gain}."


def verdict(table: pl.DataFrame) -> list[str]:
    """What a table from `metrics` says: the layer to use, the tunnel's strength, and if solvers agree."""
    names, lines = varying(table), []
    if table.height <= _MOST_ROWS:
        for row in table.iter_rows(named=True):
            lines.append(f"{row['dataset']}{f' on {_run_text(row, names)}' if names else ''}: {advice(row)}")
            if row["n_test"] is not None and row["n_test"] < _FEW_IMAGES:
                margin = 100 / row["n_test"] ** 0.5
                lines[-1] += f" With {row['n_test']} test images, an accuracy can be {margin:.0f} points off."
    return lines + strength_lines(table) + across_solvers(run_means(table))


def _run_text(row: Mapping[str, Any], names: list[str]) -> str:
    recipe = recipe_text(row, names)
    return f"{row['backbone']} ({recipe})" if recipe else str(row["backbone"])


def run_means(table: pl.DataFrame) -> pl.DataFrame:
    means = (
        table.drop_nulls("retained")
        .group_by(RUN, maintain_order=True)
        .agg(
            pl.col("retained").mean(),
            n=pl.len(),
            tested=pl.col("gain_significant").count(),
            significant=pl.col("gain_significant").sum(),
        )
    )
    return means.with_columns(strength=strength(pl.col("retained")))


def strength_lines(table: pl.DataFrame) -> list[str]:
    names, means = varying(table), run_means(table)
    if means.height <= _MOST_RUNS:
        return [f"{_run_text(row, names)} {_strength_text(row)}" for row in means.iter_rows(named=True)]
    apart, lines = [name for name in names if name not in ("backbone", "seed")], []
    counted = "backbone and seed" if "seed" in names else "backbone"
    for part in means.partition_by(apart) if apart else [means]:
        recipe = recipe_text(part.row(0, named=True), apart)
        lines.append(
            f"Tunnel strength by {counted}{f' ({recipe})' if recipe else ''}: {strength_counts(part)}."
        )
    return lines


def strength_counts(table: pl.DataFrame) -> str:
    return ", ".join(f"{(table['strength'] == name).sum()} {name}" for name in STRENGTHS)


def _strength_text(row: Mapping[str, Any]) -> str:
    sets = f", on average over {row['n']} OOD sets" if row["n"] > 1 else ""
    kind = "no" if row["retained"] == 100 else f"a {row['strength']}"
    text = f"has {kind} tunnel: its last layer keeps {row['retained']:.1f}% of the best OOD accuracy{sets}."
    if row["tested"] and not row["significant"] and row["retained"] < 100:
        text += " The paper's rule counts any drop, and no layer beats the last beyond noise."
    return text


def across_solvers(means: pl.DataFrame) -> list[str]:
    """A tunnel holds under a solver if, in every seed, it is more than negligible and not just noise."""
    holds = (pl.col("strength") != "negligible") & ((pl.col("significant") > 0) | (pl.col("tested") == 0))
    solvers = means.drop_nulls("solver").group_by("backbone", "shots", "solver", maintain_order=True)
    table = (
        solvers.agg(holds=holds.all())
        .group_by("backbone", "shots", maintain_order=True)
        .agg(yes=pl.col("solver").filter("holds"), no=pl.col("solver").filter(~pl.col("holds")))
        .filter(pl.col("yes").list.len() + pl.col("no").list.len() > 1)
    )
    if table.height > _MOST_RUNS:
        every, none = (int((table[side].list.len() == 0).sum()) for side in ("no", "yes"))
        some = table.height - every - none
        return [f"The tunnel holds under every solver in {every} cases, some in {some} and none in {none}."]
    lines = []
    for backbone, shots, yes, no in table.iter_rows():
        subject = f"The tunnel of {backbone}" + ("" if shots is None else f" at {shots} shots")
        if yes and no:
            lines.append(f"{subject} holds under {', '.join(yes)}, but not under {', '.join(no)}.")
        else:
            lines.append(f"{subject} holds under {'every' if yes else 'no'} solver ({', '.join(yes or no)}).")
    return lines

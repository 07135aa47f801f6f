"""The metrics table in plain sentences."""

from collections.abc import Mapping
from typing import Any

import polars as pl

from tunnelprobe.analysis.recipes import AIM, RUN, recipe_text, varying
from tunnelprobe.analysis.scales import ACCURACIES, ERRORS, gain_text, score_text
from tunnelprobe.analysis.summary import STRENGTHS, strength
from tunnelprobe.scores import SCORES

_FEW_IMAGES = 200
_MOST_ROWS, _MOST_RUNS = 12, 8  # past this, sentences give way to counts


def layer_text(index: int, name: str) -> str:
    return f"layer {index}" if name == str(index) else f"layer {index} ({name})"


def stays_at_last(row: Mapping[str, Any]) -> bool:
    """Whether the last layer is the choice, in every outer fold too."""
    chosen = {str(row["chosen_layer"]), *(row["fold_layers"] or "").split()}
    return chosen == {str(row["last_layer_index"])}


def _scored(row: Mapping[str, Any], column: str) -> str:
    name = row["score_name"]
    return score_text(name, row[column]) + ("" if name == "accuracy" else f" ({SCORES[name].words})")


def advice(row: Mapping[str, Any]) -> str:
    """Which layer to use for one row of the metrics table, and how sure that is."""
    layer, score = layer_text(row["chosen_layer"], row["chosen_layer_name"]), _scored(row, "chosen_score")
    name = row["score_name"]
    if row["gain"] is None:
        return f"{layer} is the best of those probed, at {score}. The last layer was not probed."
    if stays_at_last(row):
        return f"use the last layer, {layer}. It scores {score}."
    own_folds = set((row["fold_layers"] or "").split()) - {str(row["chosen_layer"])}
    picked = "each fold's own choice of layer" if own_folds else layer
    unit = " points" * (name in ACCURACIES)
    gain = f"{'a gain of ' * (not unit)}{gain_text(name, row['gain'])}{unit} over the last layer"
    if row["gain_low"] is None:
        hindsight = "It was picked on test, which flatters it. " if row["chosen_on"] == "test" else ""
        return f"{picked} scores {score}, {gain}. {hindsight}The gain was not tested against noise."
    gain += f" (95% interval {gain_text(name, row['gain_low'])} to {gain_text(name, row['gain_high'])})"
    if row["gain_significant"]:
        return f"use {layer}. {picked.capitalize() if own_folds else 'It'} scores {score}, {gain}."
    return f"no clear gain. The last layer scores {_scored(row, 'last_score')}, and {picked} gives {gain}."


def verdict(table: pl.DataFrame) -> list[str]:
    """What a table from `metrics` says: the layer to use, the tunnel's strength, and if solvers agree."""
    names, lines = varying(table), []
    if table.height <= _MOST_ROWS:
        for row in table.iter_rows(named=True):
            lines.append(f"{row['dataset']}{f' on {_run_text(row, names)}' if names else ''}: {advice(row)}")
            if row["score_name"] in ACCURACIES and row["n_test"] is not None and row["n_test"] < _FEW_IMAGES:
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
    share, words = f"{row['retained']:.1f}%", SCORES[row["score_name"]].words
    kept = f"its last layer keeps {share} of the best OOD {words}"
    if row["score_name"] in ERRORS:
        kept = f"its lowest OOD {words} is {share} of its last layer's"
    text = f"has {kind} tunnel: {kept}{sets}."
    if row["tested"] and not row["significant"] and row["retained"] < 100:
        text += " The paper's rule counts any drop, and no layer beats the last beyond noise."
    return text


def across_solvers(means: pl.DataFrame) -> list[str]:
    """A tunnel holds under a solver if, in every seed, it is more than negligible and not just noise."""
    holds = (pl.col("strength") != "negligible") & ((pl.col("significant") > 0) | (pl.col("tested") == 0))
    case, named = ["backbone", "shots", *AIM], [name for name in varying(means) if name in AIM]
    solvers = means.drop_nulls("solver").group_by(*case, "solver", maintain_order=True)
    table = (
        solvers.agg(holds=holds.all())
        .group_by(case, maintain_order=True)
        .agg(yes=pl.col("solver").filter("holds"), no=pl.col("solver").filter(~pl.col("holds")))
        .filter(pl.col("yes").list.len() + pl.col("no").list.len() > 1)
    )
    if table.height > _MOST_RUNS:
        every, none = (int((table[side].list.len() == 0).sum()) for side in ("no", "yes"))
        some = table.height - every - none
        return [f"The tunnel holds under every solver in {every} cases, some in {some} and none in {none}."]
    lines = []
    for row in table.iter_rows(named=True):
        shots, yes, no = row["shots"], row["yes"], row["no"]
        subject = f"The tunnel of {_run_text(row, named)}" + ("" if shots is None else f" at {shots} shots")
        if yes and no:
            lines.append(f"{subject} holds under {', '.join(yes)}, but not under {', '.join(no)}.")
        else:
            lines.append(f"{subject} holds under {'every' if yes else 'no'} solver ({', '.join(yes or no)}).")
    return lines

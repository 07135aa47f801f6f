"""In words, for one backbone on one dataset: which layer to use, and how sure that is."""

from collections.abc import Mapping
from typing import Any

from tunnelprobe.analysis.scales import ACCURACIES, gain_text, score_text
from tunnelprobe.scores import SCORES

Row = Mapping[str, Any]


def layer_text(index: int, name: str) -> str:
    return f"layer {index}" if name == str(index) else f"layer {index} ({name})"


def stays_at_last(row: Row) -> bool:
    """Whether the last layer is the choice, in every outer fold too."""
    chosen = {str(row["chosen_layer"]), *(row["fold_layers"] or "").split()}
    return chosen == {str(row["last_layer_index"])}


def scored(row: Row, column: str) -> str:
    name = row["score_name"]
    return score_text(name, row[column]) + ("" if name == "accuracy" else f" ({SCORES[name].words})")


def _gain(row: Row) -> str:
    name = row["score_name"]
    unit = " points" * (name in ACCURACIES)
    text = f"{'a gain of ' * (not unit)}{gain_text(name, row['gain'])}{unit} over the last layer"
    if row["gain_low"] is None:
        return text
    return f"{text} (95% interval {gain_text(name, row['gain_low'])} to {gain_text(name, row['gain_high'])})"


def advise(row: Row) -> tuple[str, str]:
    """A reading of a few words, and the sentences that it stands for. `row` has the columns of `metrics`."""
    layer, score = layer_text(row["chosen_layer"], row["chosen_layer_name"]), scored(row, "chosen_score")
    best = f"{layer_text(row['best_layer'], row['best_layer_name'])}, at {scored(row, 'best_score')}"
    own_folds = set((row["fold_layers"] or "").split()) - {str(row["chosen_layer"])}
    picked = "each fold's own choice of layer" if own_folds else layer
    chance = (
        ""
        if row["chance_score"] is None
        else f" Chance is {score_text(row['score_name'], row['chance_score'])}."
    )
    if row["control"] is not None:
        return (
            "control",
            f"a control, so no layer is advised. The score is {score}.{chance}",
        )
    if row["above_chance"] is False:
        return (
            "at chance",
            f"no layer is clearly above chance, so none is advised. The best is {best}.{chance}",
        )
    if row["gain"] is None:
        why = "The last layer was not probed."
        return "last layer not probed", f"of the layers probed, {picked} is picked. It scores {score}. {why}"
    if row["gain_significant"]:
        subject = picked.capitalize() if own_folds else "It"
        return "beyond noise", f"use {layer}. {subject} scores {score}, {_gain(row)}."
    hindsight = f"an earlier layer beats the last beyond noise. The best there is {best}"
    if stays_at_last(row):
        if row["tunnel_significant"]:
            text = f"validation picks the last layer, {layer}, which scores {score}. But on test {hindsight}."
            return "validation and test disagree", text
        if row["best_score"] == row["last_score"]:
            return "the last layer is best", f"use the last layer, {layer}. It scores {score}."
        text = f"validation picks the last layer, {layer}. It scores {score}. The best on test is {best}."
        return "validation picks the last layer", text
    if row["gain_low"] is None:
        reading, text = "no interval", f"{picked} scores {score}, {_gain(row)}."
    elif row["gain_high"] < 0:
        reading, text = (
            "the last layer tests better",
            f"validation's choice fails on test: {picked} gives {_gain(row)}.",
        )
    else:
        last = scored(row, "last_score")
        reading, text = (
            "within noise",
            f"no clear gain. The last layer scores {last}, and {picked} gives {_gain(row)}.",
        )
    if not row["tunnel_significant"]:
        return reading, text
    if row["best_layer"] == row["chosen_layer"] and not own_folds and row["gain_low"] is None:
        return "beyond noise", f"use {layer}. It scores {score}, {_gain(row)}."
    return "validation and test disagree" if row[
        "gain"
    ] < 0 else reading, f"{text} On test, though, {hindsight}."

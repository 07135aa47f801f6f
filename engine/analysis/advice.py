"""In words, for one backbone on one dataset: which layer to use, and how sure that is."""

from collections.abc import Mapping
from typing import Any

from tunnelprobe.analysis.scales import ACCURACIES, capital, gain_text, score_text
from tunnelprobe.scores import SCORES

Row = Mapping[str, Any]

SURE, _DISAGREE = "beyond noise", "validation and test disagree"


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


def _best(row: Row) -> str:
    return f"{layer_text(row['best_layer'], row['best_layer_name'])}, at {scored(row, 'best_score')}"


def _chance(row: Row) -> str:
    level = row["chance_score"]
    return "" if level is None else f" Chance is {score_text(row['score_name'], level)}."


def _hindsight(row: Row) -> str:
    return f"an earlier layer beats the last beyond noise. The best there is {_best(row)}."


def advise(row: Row) -> tuple[str, str]:
    """A reading of a few words, and the sentences that it stands for. `row` has the columns of `metrics`."""
    layer, score = layer_text(row["chosen_layer"], row["chosen_layer_name"]), scored(row, "chosen_score")
    own_folds = set((row["fold_layers"] or "").split()) - {str(row["chosen_layer"])}
    picked = "each fold's own choice of layer" if own_folds else layer
    if row["control"] is not None:
        return "control", f"a control, so no layer is advised. The score is {score}.{_chance(row)}"
    if row["below_chance"]:
        text = "the probes are wrong more often than guesses would be, so no layer is advised."
        return "below chance", f"{text} {capital(picked)} scores {score}.{_chance(row)}"
    if row["above_chance"] is False:
        text = f"no layer is clearly above chance, so none is advised. The best is {_best(row)}."
        return "at chance", text + _chance(row)
    if row["disorder"] is not None:
        why = f"There is no last layer to compare with: {row['disorder']}."
        return "no depth order", f"{picked} is picked. It scores {score}. {why}"
    if row["gain"] is None:
        why = "The last layer was not probed."
        return "last layer not probed", f"of the layers probed, {picked} is picked. It scores {score}. {why}"
    if stays_at_last(row):
        return _at_last(row, f"the last layer, {layer}. It scores {score}.")
    # Without an interval, the test of the tunnel is that of the best layer's gain.
    is_best = row["gain_low"] is None and row["best_layer"] == row["chosen_layer"] and not own_folds
    if row["gain_significant"] or (is_best and row["tunnel_significant"]):
        if row["shots"] is not None and row["n_seeds"] == 1:
            return "one draw", f"for this one draw of the shots, {picked} scores {score}, {_gain(row)}."
        subject = picked.capitalize() if own_folds else "It"
        return SURE, f"use {layer}. {subject} scores {score}, {_gain(row)}."
    reading, text = _without_gain(row, picked)
    if not row["tunnel_significant"]:
        return reading, text
    reading = reading if row["best_layer"] == row["chosen_layer"] else _DISAGREE
    return reading, f"{text} On test, though, {_hindsight(row)}"


def _at_last(row: Row, last: str) -> tuple[str, str]:
    if row["tunnel_significant"]:
        return _DISAGREE, f"validation picks {last} But on test {_hindsight(row)}"
    if row["best_score"] == row["last_score"]:
        return "the last layer is best", f"use {last}"
    return "validation picks the last layer", f"validation picks {last} The best on test is {_best(row)}."


def _without_gain(row: Row, picked: str) -> tuple[str, str]:
    if row["gain_low"] is None:
        return "no interval", f"{picked} scores {scored(row, 'chosen_score')}, {_gain(row)}."
    gives = f"The last layer scores {scored(row, 'last_score')}, and {picked} gives {_gain(row)}."
    if row["gain_high"] < 0:
        return "the last layer tests better", f"validation's choice fails on test. {gives}"
    return "within noise", f"no clear gain. {gives}"

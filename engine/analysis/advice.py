"""Which layer to use for one backbone on one dataset, and how sure that is, in sentences.

A case is one backbone's scores by layer on one dataset, averaged over seeds: one row of `Measures.cases`. Its
chosen layer is the best on validation, its best layer is the best on test, and its gain is how much better
the chosen layer scores on test than the last. Under outer folds (cross-validation), each fold chooses a layer
of its own. In the heads' curve, a layer stands for its best head on validation.

`advise` gives the conclusion, and `evidence` the numbers behind it.
"""

from typing import NamedTuple

from tunnelprobe.analysis.recipes import Row
from tunnelprobe.analysis.scales import ERRORS, capital, gain_text, score_text
from tunnelprobe.scores import ACCURACIES, SCORES

BEYOND_NOISE = "beyond noise"  # the reading of a gain that is sure
_DISAGREEMENT = "validation and test disagree"
_LAST_IS_CHOSEN = "last is chosen"


class Advice(NamedTuple):
    """What to say of one case: a `reading` of a few words, for a table, and the `text` that it stands for.

    The text begins in lower case, since it follows the name of the dataset.
    """

    reading: str
    text: str


def advise(case: Row) -> Advice:
    """Return the advice for one case."""
    advice = _advice_without_comparison(case)
    if advice is not None:
        return advice
    if stays_at_last(case):
        return _advice_for_last_layer(case)
    if _has_sure_gain(case):
        return _advice_for_sure_gain(case)

    reading, text = _advice_for_unsure_gain(case)
    if case["tunnel_significant"]:
        text += f" On test, though, {_tunnel_on_test_text(case)}"
        if case["best_layer"] != case["chosen_layer"]:
            reading = _DISAGREEMENT
    return Advice(reading, text)


def evidence(case: Row) -> list[str]:
    """Return a sentence that sets a case's score against chance, and one that sets it against the last layer.

    The second is left out where there is no gain to speak of.
    """
    name = case["score_name"]
    where = f"At layer {case['chosen_layer']}"
    if case["chosen_head"] is not None:
        where = f"At head {case['chosen_head']} of layer {case['chosen_layer']}"
    if folds_chose_otherwise(case):
        where = f"With each fold choosing its own {'layer' if case['chosen_head'] is None else 'head'}"
    score = f"{where}, test {SCORES[name].display_name} is {score_text(name, case['chosen_score'])}"
    if case["chosen_low"] is not None:
        score += _interval_text(score_text(name, case["chosen_low"]), score_text(name, case["chosen_high"]))
    if case["n_seeds"] > 1:
        score += f", as a mean of {case['n_seeds']} seeds"
    score += "."
    if case["chance_score"] is not None:
        score += f" Chance is {score_text(name, case['chance_score'])}."
    if name in ERRORS:
        score += " Lower is better."
    if case["gain"] is None or stays_at_last(case):
        return [score]

    gain = gain_text(name, case["gain"])
    if name in ACCURACIES:
        gain += " points"
    if case["gain_low"] is not None:
        gain += _interval_text(gain_text(name, case["gain_low"]), gain_text(name, case["gain_high"]))
    last = "The last layer" if case["chosen_head"] is None else "The last layer's chosen head"
    return [score, f"{last} scores {score_text(name, case['last_score'])}, so the gain is {gain}."]


def stays_at_last(case: Row) -> bool:
    """Say whether the last layer is the chosen one, in every outer fold too."""
    return case["chosen_layer"] == case["last_layer_index"] and not _any_differs(
        case["fold_layers"], case["chosen_layer"]
    )


def folds_chose_otherwise(case: Row) -> bool:
    """Say whether some outer fold chose another layer or head than the best over all folds."""
    chose_other_layer = _any_differs(case["fold_layers"], case["chosen_layer"])
    return chose_other_layer or _any_differs(case["fold_heads"], case["chosen_head"])


def _any_differs(choices: str | None, chosen: int) -> bool:
    return any(choice != str(chosen) for choice in (choices or "").split())


def layer_text(index: int, name: str, head: int | None = None) -> str:
    """Return words such as "layer 3 (block3)", or "head 4 of layer 3 (...)". A bare number is no name."""
    place = f"layer {index}" if head is None else f"head {head} of layer {index}"
    return place if name == str(index) else f"{place} ({name})"


def named_score(row: Row, column: str) -> str:
    """Return a row's score as text, followed by the score's name unless that is accuracy."""
    name = row["score_name"]
    text = score_text(name, row[column])
    return text if name == "accuracy" else f"{text} ({SCORES[name].display_name})"


def _advice_without_comparison(case: Row) -> Advice | None:
    """Return the advice for a case whose gain over the last layer is unknown or meaningless, or else None."""
    chosen = _chosen_layer_text(case)
    if case["control"] is not None:
        return Advice("control", "a control, so no layer is advised.")
    if case["below_chance"]:
        text = "the probes are wrong more often than guesses would be, so no layer is advised."
        if case["test_on"] and _interval_holds_chance(case):
            text = "the probes' outputs run against the labels, so no layer is advised."
        return Advice("below chance", text)
    if case["above_chance"] is False:
        return Advice("at chance", "no layer is clearly above chance, so none is advised.")
    if case["n_layers"] == 1:
        against_chance = " It beats chance beyond noise." if case["above_chance"] else ""
        if case["n_heads"] > 1:
            return Advice("one layer", f"only one layer was probed, and {chosen} is chosen.{against_chance}")
        return Advice("one layer", f"only {chosen} was probed.{against_chance}")
    if case["disorder"] is not None:
        why = f"There is no last layer to compare with: {case['disorder']}."
        return Advice("no depth order", f"{chosen} is chosen. {why}")
    if case["gain"] is None:
        text = f"of the layers probed, {chosen} is chosen. The last layer was not probed."
        return Advice("last not probed", text)
    return None


def _interval_holds_chance(case: Row) -> bool:
    return (
        case["chosen_low"] is not None and case["chosen_low"] <= case["chance_score"] <= case["chosen_high"]
    )


def _advice_for_last_layer(case: Row) -> Advice:
    """Return the advice for a case in which validation picks the last layer."""
    last = f"the last layer, {_chosen_layer_text(case)}."
    other = "other"
    if case["chosen_head"] is not None:
        last = f"{_chosen_layer_text(case)}, in the last layer."
        other = "other layer's chosen head"
    if case["tunnel_significant"]:
        return Advice(_DISAGREEMENT, f"validation picks {last} But on test {_tunnel_on_test_text(case)}")
    if case["best_score"] == case["last_score"]:
        return Advice("last is best", f"use {last} No {other} scores better.")
    if case["tunnel_significant"] is False and case["best_layer"] < case["chosen_layer"]:
        return Advice(_LAST_IS_CHOSEN, f"use {last} No earlier layer beats it beyond noise.")
    return Advice(_LAST_IS_CHOSEN, f"validation picks {last} The best on test is {_best_text(case)}.")


def _has_sure_gain(case: Row) -> bool:
    """Say whether the chosen layer beats the last beyond noise."""
    if case["gain_low"] is not None:
        return bool(case["gain_significant"])
    # Without an interval there is only the test of the tunnel, which is that of the best layer's gain.
    chose_the_best = case["best_layer"] == case["chosen_layer"] and not folds_chose_otherwise(case)
    return bool(chose_the_best and case["tunnel_significant"])


def _advice_for_sure_gain(case: Row) -> Advice:
    """Return the advice for a case whose chosen layer beats the last beyond noise."""
    if case["shots"] is not None and case["n_seeds"] == 1:
        text = f"for this one draw of the shots, {_choice_text(case)} beats the last layer."
        return Advice("one draw", text)
    subject = "In cross-validation, the choice" if folds_chose_otherwise(case) else "It"
    last = "the last layer" if case["chosen_head"] is None else "the last layer's chosen head"
    text = f"use {_chosen_layer_text(case)}. {subject} beats {last} beyond noise."
    return Advice(BEYOND_NOISE, text)


def _advice_for_unsure_gain(case: Row) -> Advice:
    """Return the advice for a case whose chosen layer is not the last, and is not shown to beat it."""
    chosen = _chosen_layer_text(case)
    if case["gain_low"] is None:
        return Advice("no interval", f"{chosen} is chosen. Its gain over the last layer has no interval.")
    if case["gain_high"] < 0:
        text = f"validation's choice fails on test. The last layer beats {_choice_text(case)} beyond noise."
        return Advice("last tests better", text)
    if case["chosen_layer"] == case["last_layer_index"]:  # only some folds chose another
        return Advice("within noise", f"no clear gain over the last layer, {chosen}, which is chosen.")
    subject = "in cross-validation the choice" if folds_chose_otherwise(case) else "it"
    text = f"no clear gain. {capital(chosen)} is chosen, but {subject} cannot be told from the last layer."
    return Advice("within noise", text)


def _chosen_layer_text(case: Row) -> str:
    return layer_text(case["chosen_layer"], case["chosen_layer_name"], case["chosen_head"])


def _choice_text(case: Row) -> str:
    """Return words for what gave `chosen_score`: one layer, or a layer for each outer fold."""
    return "each fold's own choice" if folds_chose_otherwise(case) else _chosen_layer_text(case)


def _best_text(case: Row) -> str:
    """Return words such as "layer 3 (block3), at 71.5%" for the layer that is best on test."""
    score = named_score(case, "best_score")
    if case["best_head"] is not None:
        return f"layer {case['best_layer']}, whose chosen head scores {score}"
    return f"{layer_text(case['best_layer'], case['best_layer_name'])}, at {score}"


def _tunnel_on_test_text(case: Row) -> str:
    """Return the words which say that, on test, an earlier layer beats the last, and name the best."""
    return f"an earlier layer beats the last beyond noise. The best there is {_best_text(case)}."


def _interval_text(low: str, high: str) -> str:
    return f" (95% interval {low} to {high})"

"""How each score is compared and shown. Expressions read a row's own `score_name`."""

from math import inf

import polars as pl

from tunnelprobe.scores import ACCURACIES as ACCURACIES
from tunnelprobe.scores import SCORES

ERRORS = [name for name, kind in SCORES.items() if kind.sign < 0]
FRACTIONS = [*ACCURACIES, "auroc", "average_precision", "macro_f1"]

_NAME = pl.col("score_name")
IS_ACCURACY, IS_ERROR = _NAME.is_in(ACCURACIES), _NAME.is_in(ERRORS)
SIGN = pl.when(IS_ERROR).then(-1.0).otherwise(1.0)
GAIN_UNIT = pl.when(IS_ACCURACY).then(100.0).otherwise(1.0)
WORDS = _NAME.replace({name: kind.words for name, kind in SCORES.items()})

# What alignment counts from. For accuracy it is the paper's, whatever the classes' shares.
CHANCE = (
    pl.when(_NAME.is_in(["accuracy", "balanced_accuracy"]))
    .then(pl.when(pl.col("n_classes") > 0).then(1 / pl.col("n_classes")))
    .when(_NAME == "auroc")
    .then(0.5)
    .when(_NAME.is_in(["r2", "correlation"]))
    .then(0.0)
    .when(~IS_ERROR)
    .then("chance")
)


def share_of_best(score: pl.Expr, best: pl.Expr) -> pl.Expr:
    """1 at the best score and less elsewhere; null where the best is not above 0, and so is no yardstick."""
    of_error = pl.when(score == best).then(1.0).otherwise(best / score)
    return pl.when(IS_ERROR).then(of_error).when(best > 0).then(score / best)


def score_range(name: str) -> tuple[float, float]:
    if name in ERRORS:
        return 0, inf
    return {"r2": -inf, "correlation": -1}.get(name, 0), 1


def score_words(names: pl.Series) -> str:
    """What to call the scores of these names together."""
    return SCORES[names[0]].words if names.n_unique() == 1 else "score"


def capital(words: str) -> str:
    return words[:1].upper() + words[1:]


def score_text(name: str, value: float) -> str:
    return format(value, ".1%" if name in ACCURACIES else _plain(name, value))


def gain_text(name: str, value: float) -> str:
    return format(value, "+.1f" if name in ACCURACIES else "+" + _plain(name, value))


def _plain(name: str, value: float) -> str:
    """An error has the target's own unit, which may be of any size."""
    return ".3f" if name not in ERRORS else ".3g" if abs(value) < 100 else ",.0f"

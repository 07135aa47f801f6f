"""Whether a probe does better than one that ignores the features."""

from dataclasses import replace

import numpy as np

from tunnelprobe.analysis.intervals import Measured, Pair, Resampler
from tunnelprobe.scores import SCORES, Array, Predictions, is_known

# Guessing at random scores more by these than saying the same of every row does.
_REWARD_GUESSES = ("macro_f1", "average_precision")
_SHUFFLES = 5


def constant_predictions(found: Predictions, score: str) -> Predictions:
    """The best that can be said of every test row alike."""
    labels = found.labels
    if found.task == "regression":
        centre = np.median(labels) if score == "mae" else labels.mean()
        return Predictions(found.task, labels, np.full(labels.shape, centre))
    counts = np.array([np.bincount(own[is_known(own)], minlength=max(labels.max(), 1) + 1) for own in labels])
    shares = np.take_along_axis(counts / counts.sum(1, keepdims=True).clip(1), labels.clip(0), 1)
    commonest = np.argsort(-counts, kind="stable")
    return Predictions(
        found.task,
        labels,
        np.broadcast_to(commonest[:, :1], labels.shape),
        scores=None if found.scores is None else np.broadcast_to(np.float32(0), found.scores.shape),
        losses=-np.log(shares.clip(1e-30)),
        in_top5=np.isin(labels, commonest[0, :5]),
    )


def measure_chance(resampler: Resampler, found: Predictions, score: str) -> Measured:
    constant = constant_predictions(found, score)
    if score not in _REWARD_GUESSES:
        return resampler.measure(constant)
    random, needs = np.random.default_rng(0), SCORES[score].needs
    said: Array = getattr(found, needs)
    shuffles = (said[:, random.permutation(said.shape[1])] for _ in range(_SHUFFLES))
    guesses = [replace(found, **{needs: one}).resampled(score, None) for one in shuffles]  # type: ignore[arg-type]
    return resampler.fixed(max(float(np.mean(guesses)), float(constant.resampled(score, None)[0])))


def binomial_p(score: Array | float, chance: Array | float, n_rows: Array | int) -> Array:
    """The probability of at least this share of right answers, if each is right by `chance`."""
    from scipy.special import betainc

    return np.where(score > chance, betainc(score * n_rows, (1 - score) * n_rows + 1, chance), 1.0)


def chance_p(best: Measured, chance: Measured) -> float:
    """One-sided. Features that say nothing are no better under any seed, so seeds add no noise here."""
    paired = Pair(best, chance).p_value()
    if not best.counted or best.left_out:
        return paired
    # The paired test is the keener where one class is common, and the binomial where none is.
    return min(2 * paired, 2 * float(binomial_p(best.value, chance.value, best.n_rows)), 1)

"""Whether a probe does better than one that ignores the features."""

from dataclasses import replace

import numpy as np

from tunnelprobe.analysis.intervals import Measured, Pair, Resampler, own_spreads, student_p
from tunnelprobe.probes.kept import Kept
from tunnelprobe.scores import SCORES, Array, Predictions, is_known

# Guessing at random scores more by these than saying the same of every row does.
_REWARD_GUESSES = ("macro_f1", "average_precision")
_SHUFFLES = 5
_SHUFFLES_FOR_A_SPREAD = 20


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


def shuffled_scores(found: Predictions, score: str, count: int) -> Array:
    """Return the scores of a probe's own answers, when they are dealt to the rows at random."""
    random = np.random.default_rng(0)
    needs = SCORES[score].needs
    said: Array = getattr(found, needs)
    shuffles = (said[:, random.permutation(said.shape[1])] for _ in range(count))
    return np.concatenate([replace(found, **{needs: one}).resampled(score, None) for one in shuffles])  # type: ignore[arg-type]


def below_chance_p(kept: Kept, score: str, widening: float) -> float:
    """Return the one-sided p-value that a probe's answers score worse than they would on rows at random.

    So they run against the labels. A probe that only has the wrong class shares or offset does not.
    """
    found = kept.predictions
    if SCORES[score].needs not in ("predicted", "scores"):  # these were kept for the true class only
        score = "accuracy" if found.task == "classes" else "macro_f1"
    probe = Resampler(score, found, kept.groups).measure(found, widening)
    guesses = SCORES[score].sign * shuffled_scores(found, score, _SHUFFLES_FOR_A_SPREAD)
    shortfall = float(guesses.mean()) - probe.value
    if not shortfall > 1e-9:
        return 1.0
    between_guesses = (widening * float(guesses.var(ddof=1)) * (1 + 1 / len(guesses)), len(guesses) - 1.0)
    return student_p(shortfall, [between_guesses, *own_spreads(probe)])


def measure_chance(resampler: Resampler, found: Predictions, score: str) -> Measured:
    constant = constant_predictions(found, score)
    if score not in _REWARD_GUESSES:
        return resampler.measure(constant)
    guesses = shuffled_scores(found, score, _SHUFFLES)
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

"""Paired intervals for the difference of two probes' scores on the same rows.

Accuracy on independent rows has an exact bootstrap. Anything else is resampled by the jackknife, with
Student's quantile: unlike a bootstrap's percentiles, that keeps its coverage with a handful of groups.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tunnelprobe.scores import SCORES, Array, Predictions

Interval = tuple[float, float]

FEWEST_GROUPS = 5
_FEW_GROUPS = 50  # under this, the groups may agree by luck, so the rows' own interval is a floor
_FEWEST_BLOCKS, _MOST_BLOCKS = 30, 200
_WORK = 5_000_000  # a probe's values times the blocks, as far as those bounds allow
_CELLS = 2_000_000  # of the weights that are held at once
_COUNTED = ("accuracy", "top5")


def paired_interval(right_a: NDArray[np.bool_], right_b: NDArray[np.bool_], tail: float) -> Interval:
    """Percentile bootstrap interval of a's accuracy minus b's, leaving `tail` out on each side.

    An image adds +1, 0 or −1 to the difference, so the sum over a resample is an n-fold convolution.
    One FFT gives that distribution exactly: no resampling, no seed, and far tails cost nothing.
    """
    from scipy.special import bdtr

    n = len(right_a)
    wins, losses = int(np.count_nonzero(right_a & ~right_b)), int(np.count_nonzero(right_b & ~right_a))
    half = int(8 * np.sqrt(wins + losses)) + 16  # eight deviations each way hold all the mass
    step = np.zeros(2 * half)
    step[[1, -1, 0]] = wins / n, losses / n, (n - wins - losses) / n
    lowest = wins - losses - half
    mass = np.roll(np.fft.irfft(np.fft.rfft(step) ** n), -lowest)
    low, high = np.searchsorted(np.cumsum(mass.clip(0)), [tail, 1 - tail]) + lowest
    # The bootstrap is too sure of a handful of differing images, so the exact sign test must agree.
    if bdtr(min(wins, losses), wins + losses, 0.5) > tail:
        low, high = min(low, 0), max(high, 0)
    return float(low / n), float(high / n)


@dataclass(frozen=True)
class Measured:
    """A score, with its sign such that higher is better. `left_out` has it without each block in turn."""

    value: float
    left_out: list[Array]  # for each way of blocking
    right: Array | None  # each row's right answers, if the score rests on those alone


def effective_count(units: Array) -> float:
    """How many units of one size would give a mean as steady as these do."""
    sizes = np.bincount(units).astype(float)
    return float(sizes.sum() ** 2 / (sizes @ sizes))


class Resampler:
    """Every probe of a curve loses the same blocks. A block is a unit, or a seeded share of many."""

    def __init__(self, score: str, like: Predictions, groups: Array | None) -> None:
        self._score = score
        size, n_rows = getattr(like, SCORES[score].needs).size, like.labels.shape[1]
        most = int(np.clip(_WORK // size, _FEWEST_BLOCKS, _MOST_BLOCKS))
        units = [] if groups is None else [np.unique(groups, return_inverse=True)[1]]
        if score not in _COUNTED and (groups is None or effective_count(units[0]) < _FEW_GROUPS):
            units.append(np.arange(n_rows))
        self._blocks = [np.random.default_rng(0).permutation(one.max() + 1)[one] % most for one in units]

    def measure(self, found: Predictions) -> Measured:
        kind, right = SCORES[self._score], None
        if self._score in _COUNTED:
            right = (found.labels == found.predicted if kind.needs == "predicted" else found.in_top5)[0]  # type: ignore[index]
        elif kind.needs == "predicted" and found.task != "regression":
            right = (found.labels == found.predicted).sum(0, dtype=np.int32)
        value = float(found.resampled(self._score, None)[0])
        left_out = [kind.sign * self._left_out(found, blocks) for blocks in self._blocks]
        return Measured(kind.sign * value, left_out, right)

    def _left_out(self, found: Predictions, blocks: Array) -> Array:
        count = int(blocks.max()) + 1
        chunks = np.array_split(np.arange(count), min(count, -(-count * len(blocks) // _CELLS)))
        return np.concatenate([found.resampled(self._score, 1.0 * (blocks != c[:, None])) for c in chunks])

    def interval(self, a: Measured, b: Measured, tail: float) -> Interval:
        """Of how much better a is, leaving `tail` out on each side. NaN if a resample has no score."""
        from scipy.special import stdtrit

        ends = []
        for blocks, ours, theirs in zip(self._blocks, a.left_out, b.left_out, strict=True):
            deviation = np.sqrt((len(ours) - 1) * np.var(ours - theirs))
            margin = deviation * stdtrit(effective_count(blocks) - 1, 1 - tail)
            ends += [a.value - b.value - margin, a.value - b.value + margin]
        if a.right is not None and b.right is not None:
            if self._score in _COUNTED:
                ends += paired_interval(a.right, b.right, tail)
            elif 0.5 ** np.count_nonzero(a.right != b.right) > tail:  # too few rows differ for any test
                ends.append(0.0)
        return float(np.min(ends)), float(np.max(ends))

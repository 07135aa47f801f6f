"""Paired intervals and tests for the difference of two probes' scores on the same rows.

Accuracy on independent rows has an exact bootstrap. Anything else is resampled by the jackknife, with
Student's quantile: unlike a bootstrap's percentiles, that keeps its coverage with a handful of groups.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tunnelprobe.analysis.scales import score_range
from tunnelprobe.scores import SCORES, Array, Predictions

Interval = tuple[float, float]
Spread = tuple[float, float]  # a variance, and its degrees of freedom

ALPHA = 0.05
FEWEST_GROUPS = 5
_FEW_GROUPS = 50  # under this, the groups may agree by luck, so the rows' own interval is a floor
_FEWEST_BLOCKS, _MOST_BLOCKS = 30, 200
_WORK = 5_000_000  # a probe's values times the blocks, as far as those bounds allow
_CELLS = 2_000_000  # of the weights that are held at once
COUNTED = ("accuracy", "top5")


def paired_interval(right_a: NDArray[np.bool_], right_b: NDArray[np.bool_], tail: float) -> Interval:
    """Percentile bootstrap interval of a's accuracy minus b's, leaving `tail` out on each side.

    A row adds +1, 0 or −1 to the difference, so the sum over a resample is an n-fold convolution.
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
    # The bootstrap is too sure of a handful of differing rows, so the exact sign test must agree.
    if bdtr(min(wins, losses), wins + losses, 0.5) > tail:
        low, high = min(low, 0), max(high, 0)
    return float(low / n), float(high / n)


@dataclass(frozen=True)
class Measured:
    """A score, with its sign such that higher is better. `left_out` has it without each block in turn."""

    seeds: Array  # the score under each; the other arrays are means over them
    left_out: list[Array]  # for each way of blocking
    degrees: list[float]  # of freedom, likewise
    right: Array | None  # each row's right answers, if the score rests on those alone
    counted: bool  # whether it is their mean
    n_rows: int

    @property
    def value(self) -> float:
        return float(self.seeds.mean())

    def resembles(self, other: "Measured") -> bool:
        """Whether the two have as many rows, in blocks of the same sizes."""
        return (self.n_rows, self.degrees) == (other.n_rows, other.degrees)


def over_seeds(seeds: Sequence[Measured]) -> Measured:
    rights = [one.right for one in seeds if one.right is not None]
    return replace(
        seeds[0],
        seeds=np.concatenate([one.seeds for one in seeds]),
        left_out=[np.mean(own, axis=0) for own in zip(*(one.left_out for one in seeds), strict=True)],
        right=np.mean(rights, axis=0) if rights else None,
    )


def seed_noise(probes: Sequence[Measured]) -> Spread | None:
    """What the draw of seeds adds to the difference of any two. A few seeds of one pair would hardly tell."""
    if (count := len(probes[0].seeds)) < 2 or len(probes) < 2 or any(len(p.seeds) != count for p in probes):
        return None
    scores = np.array([one.seeds for one in probes])  # (probes, seeds)
    residuals = scores - scores.mean(0) - scores.mean(1, keepdims=True) + scores.mean()
    degrees = (len(probes) - 1) * (count - 1)
    return 2 * float((residuals**2).sum()) / degrees / count, degrees


def _own_seed_noise(scores: Array) -> Spread:
    return (float(scores.var(ddof=1)) / len(scores), len(scores) - 1) if len(scores) > 1 else (0.0, 1)


def _added(a: Spread, b: Spread) -> Spread:
    """Of two independent errors, with Satterthwaite's degrees of freedom."""
    if not b[0]:
        return a
    return a[0] + b[0], (a[0] + b[0]) ** 2 / (a[0] ** 2 / a[1] + b[0] ** 2 / b[1])


def _jackknife(left_out: Array, degrees: float) -> Spread:
    return (len(left_out) - 1) * float(np.var(left_out)), degrees


def _ends(value: float, spreads: Iterable[Spread], tail: float) -> list[float]:
    from scipy.special import stdtrit

    margins = [variance**0.5 * stdtrit(degrees, 1 - tail) for variance, degrees in spreads]
    return [value + side * margin for margin in margins for side in (-1, 1)]


@dataclass(frozen=True)
class Pair:
    """Two probes of the same rows. Of the ways to resample those, the most doubtful decides."""

    a: Measured
    b: Measured
    seeds: Spread | None = None  # from `seed_noise`

    @property
    def _exact(self) -> bool:
        return self.a.counted and len(self.a.seeds) == len(self.b.seeds) == 1

    def _spreads(self) -> list[Spread]:
        a, b, seeds = self.a, self.b, (0.0, 1.0)
        spreads = [_jackknife(x - y, n) for x, y, n in zip(a.left_out, b.left_out, a.degrees, strict=True)]
        if a.counted and not self._exact and a.right is not None and b.right is not None:
            spreads.append((float(np.var(1.0 * a.right - b.right)) / (n := max(a.n_rows - 1, 1)), n))
        if self.seeds:
            seeds = max(self.seeds[0], _own_seed_noise(a.seeds - b.seeds)[0]), self.seeds[1]
        elif len(a.seeds) != len(b.seeds):
            seeds = _added(_own_seed_noise(a.seeds), _own_seed_noise(b.seeds))
        return [_added(spread, seeds) for spread in spreads]

    def _least_p(self) -> float:
        """The sign test's, or its lowest: a few rows that differ are too few for any test."""
        from scipy.special import bdtr

        if self.a.right is None or self.b.right is None:
            return 0.0
        wins, losses = (
            np.count_nonzero(self.a.right > self.b.right),
            np.count_nonzero(self.a.right < self.b.right),
        )
        return float(bdtr(losses, wins + losses, 0.5) if self._exact else 0.5 ** (wins + losses))

    def interval(self, tail: float) -> Interval:
        """Of how much better a is, leaving `tail` out on each side."""
        ends = _ends(self.a.value - self.b.value, self._spreads(), tail)
        if self._exact and self.a.right is not None and self.b.right is not None:
            ends += paired_interval(self.a.right, self.b.right, tail)
        elif self._least_p() > tail:
            ends.append(0.0)
        return float(np.min(ends)), float(np.max(ends))

    def p_value(self) -> float:
        """One-sided, for a being better."""
        from scipy.special import stdtr

        if (lead := self.a.value - self.b.value) <= 0:
            return 1.0
        tests = [
            float(stdtr(degrees, -lead / variance**0.5)) for variance, degrees in self._spreads() if variance
        ]
        return max([self._least_p(), *tests])


def score_interval(probe: Measured, score: str) -> Interval:
    """The 95% interval of the score itself. That of a count is never narrower than Clopper and Pearson's."""
    from scipy.special import betaincinv

    value, tail, ends = probe.value, ALPHA / 2, []
    spreads = [_jackknife(*own) for own in zip(probe.left_out, probe.degrees, strict=True)]
    if probe.counted and probe.right is not None:
        right, wrong = value * (n := probe.n_rows), (1 - value) * n
        ends.append(betaincinv(right, wrong + 1, tail) if right else 0.0)
        ends.append(betaincinv(right + 1, wrong, 1 - tail) if wrong else 1.0)
        spreads += [(float(np.var(probe.right)) / n, n)] * (len(probe.seeds) > 1)
    ends += _ends(value, (_added(spread, _own_seed_noise(probe.seeds)) for spread in spreads), tail)
    scores = np.clip(SCORES[score].sign * np.array(ends), *score_range(score))
    return float(scores.min()), float(scores.max())


def effective_count(units: Array) -> float:
    """How many units of one size would give a mean as steady as these do."""
    sizes = np.bincount(units).astype(float)
    return float(sizes.sum() ** 2 / (sizes @ sizes))


class Resampler:
    """Every probe of a curve loses the same blocks. A block is a unit, or a seeded share of many."""

    def __init__(self, score: str, like: Predictions, groups: Array | None) -> None:
        self._score, self._n_rows = score, like.labels.shape[1]
        size = getattr(like, SCORES[score].needs).size
        most = int(np.clip(_WORK // size, _FEWEST_BLOCKS, _MOST_BLOCKS))
        units = [] if groups is None else [np.unique(groups, return_inverse=True)[1]]
        if score not in COUNTED and (groups is None or effective_count(units[0]) < _FEW_GROUPS):
            units.append(np.arange(self._n_rows))
        self._blocks = [np.random.default_rng(0).permutation(one.max() + 1)[one] % most for one in units]
        self._degrees = [effective_count(blocks) - 1 for blocks in self._blocks]

    def measure(self, found: Predictions) -> Measured:
        kind, right = SCORES[self._score], None
        if self._score in COUNTED:
            right = (found.labels == found.predicted if kind.needs == "predicted" else found.in_top5)[0]  # type: ignore[index]
        elif kind.needs == "predicted" and found.task != "regression":
            right = (found.labels == found.predicted).sum(0, dtype=np.int32)
        value = kind.sign * found.resampled(self._score, None)
        left_out = [kind.sign * self._left_out(found, blocks) for blocks in self._blocks]
        return Measured(value, left_out, self._degrees, right, self._score in COUNTED, self._n_rows)

    def fixed(self, value: float) -> Measured:
        """A score that no resample changes."""
        left_out = [np.full(blocks.max() + 1, value) for blocks in self._blocks]
        return Measured(np.array([value]), left_out, self._degrees, None, False, self._n_rows)

    def _left_out(self, found: Predictions, blocks: Array) -> Array:
        count = int(blocks.max()) + 1
        chunks = np.array_split(np.arange(count), min(count, -(-count * len(blocks) // _CELLS)))
        return np.concatenate([found.resampled(self._score, 1.0 * (blocks != c[:, None])) for c in chunks])

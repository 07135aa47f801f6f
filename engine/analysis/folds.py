"""What outer folds change in an analysis: each chooses its own layer, and they share their luck."""

from dataclasses import replace

import numpy as np

from tunnelprobe.analysis.intervals import Measured
from tunnelprobe.probes.kept import Kept
from tunnelprobe.scores import SCORES, Array, Predictions, is_known

_MOST_WIDENING = 2.0
# Each fold also chooses its penalty by the others' rows, however narrow the layer. A decision hardly
# depends on that choice. Values and rankings do.
_LEAST_WIDENING = 1.25
_ADDED_FOR_OUTPUTS = 0.5


class FoldChoice:
    """Each outer fold's best layer so far, by validation without its rows, and their pooled predictions.

    A tie goes to the lower held-out loss, and then to the deeper layer.
    """

    def __init__(self, first: Kept, score: str) -> None:
        n_folds = len(first.fold_val_scores or ())
        self.layers = np.zeros(n_folds, int)
        self.pooled = first.predictions
        self._sign = SCORES[score].sign
        self._merit = np.full(n_folds, -np.inf)
        self._loss = np.full(n_folds, np.inf)

    def offer(self, index: int, kept: Kept) -> None:
        merit = self._sign * np.array(kept.fold_val_scores, float)
        merit[np.isnan(merit)] = -np.inf
        loss = np.array(kept.fold_val_losses or [None] * len(merit), float)
        loss[np.isnan(loss)] = np.inf
        better = (merit > self._merit) | ((merit == self._merit) & (loss <= self._loss))
        self._merit[better] = merit[better]
        self._loss[better] = loss[better]
        self.layers[better] = index
        predictions = kept.predictions
        if predictions.scores is not None:
            predictions = replace(predictions, scores=_ranks(predictions.scores))
        self.pooled = predictions.where(better[kept.folds], self.pooled)


def _ranks(scores: Array) -> Array:
    """Return each row's rank in each line of scores. Unlike scores, ranks compare between layers."""
    ranks = np.empty(scores.shape, np.float32)
    for line, ordered, out in zip(scores, np.sort(scores), ranks, strict=True):
        out[:] = (ordered.searchsorted(line, "left") + ordered.searchsorted(line, "right")) / 2
    return ranks


def widening(found: Predictions, n_features: int | None, *, for_penalty: bool = True) -> float:
    """Return how many times the variance of a pooled score may exceed what resampling its rows finds.

    Two rows of different folds each train the probe that tests the other. If they are alike by luck, both
    gain, and resampling takes those two gains for independent. So the part of the variance that comes from
    noise in the weights counts twice. That part is about `n_features / (n_rows · r²)` of the whole, where r
    is the correlation of the outputs with the target. It is doubled here, to leave room.
    `for_penalty` adds the noise of each fold's choice of penalty.
    """
    signal = found.labels.shape[1] * _squared_correlation(found)
    if not n_features or not signal:
        return _MOST_WIDENING
    counts_decisions = found.task != "regression" and found.scores is None and found.losses is None
    added = _ADDED_FOR_OUTPUTS if for_penalty and not counts_decisions else 0.0
    return float(np.clip(1 + added + 2 * n_features / signal, _LEAST_WIDENING, _MOST_WIDENING))


def widened(probe: Measured, kept: Kept, n_features: int | None) -> Measured:
    """Return the measured probe with its factors for outer folds, if it has any.

    A regression's penalties move its score more than they fake a drop. Unless there are groups, the test of
    a tunnel holds without allowing for them, and so finds more.
    """
    if kept.folds is None:
        return probe
    factor = drop_factor = widening(kept.predictions, n_features)
    if kept.predictions.task == "regression" and kept.groups is None:
        drop_factor = widening(kept.predictions, n_features, for_penalty=False)
    return replace(probe, widening=factor, drop_widening=drop_factor)


def _squared_correlation(found: Predictions) -> float:
    """Return that of the outputs with the truth, as a mean over the labels or classes."""
    if found.task != "classes":
        outputs = found.predicted if found.scores is None else _ranks(found.scores)
        pairs = (
            (truth[known], said[known])
            for truth, said, known in zip(found.labels, outputs, is_known(found.labels), strict=True)
        )
    elif found.scores is None:
        pairs = (
            (found.labels[0] == number, found.predicted[0] == number) for number in np.unique(found.labels)
        )
    else:
        lines = enumerate(_ranks(found.scores), start=int(len(found.scores) == 1))
        pairs = ((found.labels[0] == number, line) for number, line in lines)
    with np.errstate(invalid="ignore", divide="ignore"):  # a constant correlates with nothing
        correlations = [np.corrcoef(truth, said)[0, 1] for truth, said in pairs if len(truth) > 1]
    return float(np.mean(np.nan_to_num(correlations) ** 2))

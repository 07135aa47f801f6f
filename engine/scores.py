"""The one scorer: from a probe's outputs to its predictions, and from those to each score.

Arrays are (labels, rows). Only a multilabel target has more than one label, each of two classes. A true value
that is not known is −1, or NaN for regression. Scores agree with scikit-learn's, averaged over the labels or
classes for which they are defined.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Weights = NDArray[np.float64]  # (resamples, rows): how often each row is drawn

_WORST_LOSS = -float(np.log(np.finfo(np.float64).eps))  # scikit-learn's, for a probability of 0


@dataclass(frozen=True)
class Predictions:
    """What a probe said of some rows. An array is None if it was not kept, or has no meaning here."""

    task: str
    labels: Array
    predicted: Array
    scores: Array | None = None  # a line for each class; with two classes, one a label: the second's margin
    losses: Array | None = None  # minus the log of the true class's probability
    in_top5: Array | None = None

    def _arrays(self) -> dict[str, Array]:
        named = ((field.name, getattr(self, field.name)) for field in fields(self)[1:])
        return {name: array for name, array in named if array is not None}

    def take(self, rows: Array) -> "Predictions":
        return Predictions(self.task, **{name: array[:, rows] for name, array in self._arrays().items()})

    def where(self, chosen: NDArray[np.bool_], other: "Predictions") -> "Predictions":
        """These predictions for the `chosen` rows, and the other's for the rest."""
        mixed = {
            name: np.where(chosen, array, getattr(other, name)) for name, array in self._arrays().items()
        }
        return Predictions(self.task, **mixed)

    def _each_label(self, weights: Weights | None) -> Iterator[tuple["Predictions", Weights | None]]:
        for label, known in enumerate(is_known(self.labels)):
            own = self
            if len(self.labels) > 1:
                own = Predictions(self.task, **{n: a[label : label + 1] for n, a in self._arrays().items()})
            if known.all():
                yield own, weights
            elif known.any():
                yield own.take(known), None if weights is None else weights[:, known]

    def score(self, name: str) -> float | None:
        """None where it is not defined."""
        value = float(self.resampled(name, None)[0])
        return None if np.isnan(value) else value

    def resampled(self, name: str, weights: Weights | None) -> Array:
        """The score under each resample; NaN where it is not defined."""
        kind, count = SCORES[name], 1 if weights is None else len(weights)
        if self.task not in kind.tasks or getattr(self, kind.needs) is None:
            return np.full(count, np.nan)
        with np.errstate(invalid="ignore", divide="ignore"):
            values = [kind.measure(*label) for label in self._each_label(weights)]
            return _defined_mean(np.reshape(values, (-1, count)))


def is_known(labels: Array) -> NDArray[np.bool_]:
    known: NDArray[np.bool_] = ~np.isnan(labels) if labels.dtype.kind == "f" else labels >= 0
    return known


def predict(task: str, labels: Array, outputs: Array, *, probabilistic: bool) -> Predictions:
    """`outputs` is (labels, classes, rows), in logits if `probabilistic`. Ties go to the lower class.

    One output stands for a regression's value, or for the second of two classes against 0 for the first.
    """
    if task == "regression":
        return Predictions(task, labels, outputs[:, 0])
    if outputs.shape[1] <= 2:
        with np.errstate(invalid="ignore"):  # no neighbour has a vote
            margin = outputs[:, 0] if outputs.shape[1] == 1 else outputs[:, 1] - outputs[:, 0]
        margin = np.nan_to_num(margin)
        losses = np.logaddexp(0, np.where(labels > 0, -margin, margin)).clip(max=_WORST_LOSS)
        return Predictions(
            task, labels, (margin > 0).astype(np.int64), margin, losses if probabilistic else None
        )
    (scores,), rows = outputs, np.arange(outputs.shape[2])
    predicted, own = scores.argmax(0), scores[labels[0], rows]
    found = Predictions(task, labels, predicted[None], scores)
    if len(scores) > 5:
        earlier = np.arange(len(scores))[:, None] < labels
        ahead = (scores > own).sum(0, dtype=np.int32) + ((scores == own) & earlier).sum(0, dtype=np.int32)
        found = replace(found, in_top5=((ahead < 5) & (own > -np.inf))[None])
    if not probabilistic:
        return found
    # The leader is left out of the sum, so that probabilities next to 1 keep their order.
    scores = scores - scores[predicted, rows]
    others = np.exp(scores)
    others[predicted, rows] = 0
    scores -= np.log1p(others.sum(0))
    return replace(found, scores=scores, losses=(-scores[labels, rows]).clip(max=_WORST_LOSS))


def _defined_mean(values: Array) -> Array:
    defined = ~np.isnan(values)
    return np.asarray(np.where(defined, values, 0).sum(0) / defined.sum(0))


def _mean(values: Array | None, weights: Weights | None) -> Array:
    assert values is not None
    if weights is None:
        return np.asarray(values.mean(-1, dtype=np.float64)).reshape(-1)
    return np.asarray((weights * values).sum(1) / weights.sum(1))


def _class_counts(one: Predictions, weights: Weights | None) -> Array:
    """(3, classes, resamples): the true rows, the predicted ones, and those that are both."""
    (labels,), (predicted,) = one.labels, one.predicted
    size = max(labels.max(), predicted.max(), 1) + 1
    classes = labels, predicted, np.where(labels == predicted, labels, size)
    drawn: Sequence[Array | None] = [None] if weights is None else list(weights)
    counts = [[np.bincount(own, row, size + 1)[:size] for row in drawn] for own in classes]
    return np.array(counts).transpose(0, 2, 1)


def _balanced_accuracy(one: Predictions, weights: Weights | None) -> Array:
    true, _, right = _class_counts(one, weights)
    return _defined_mean(right / true)


def _macro_f1(one: Predictions, weights: Weights | None) -> Array:
    true, predicted, right = _class_counts(one, weights)
    return _defined_mean((2 * right / (true + predicted))[int(one.task == "multilabel") :])


def _weight_under(values: Array, weights: Weights | None) -> Callable[[Array, Any], Array]:
    """A function that gives the weight of the values under some others, with or without ties."""
    if weights is None:
        ordered = np.sort(values)
        return lambda at, side: ordered.searchsorted(at, side)[None]
    order = np.argsort(values)
    sums = np.pad(weights[:, order].cumsum(1), ((0, 0), (1, 0)))
    return lambda at, side: sums[:, values[order].searchsorted(at, side)]


def _ranking(measure: Callable[[Array, Array, Array, Array, Array], Array]) -> "Measure":
    """A mean over each class's own rows, of what the weights of rows under them give."""

    def mean(one: Predictions, weights: Weights | None) -> Array:
        assert one.scores is not None
        values = []
        for label, line in enumerate(one.scores, start=int(len(one.scores) == 1)):
            positive = np.flatnonzero(one.labels[0] == label)
            if not 0 < len(positive) < len(line):
                continue
            at, own = line[positive], None if weights is None else weights[:, positive]
            everyone, positives = _weight_under(line, weights), _weight_under(at, own)
            totals = everyone(np.array([np.inf]), "right"), positives(np.array([np.inf]), "right")
            under = everyone(at, "left"), positives(at, "left")
            tied = everyone(at, "right") - under[0] - positives(at, "right") + under[1]
            values.append(_mean(measure(*totals, *under, tied), own))
        return _defined_mean(np.reshape(values, (-1, 1 if weights is None else len(weights))))

    return mean


def _beaten(rows: Array, positives: Array, rows_under: Array, positives_under: Array, tied: Array) -> Array:
    return np.asarray((rows_under - positives_under + tied / 2) / (rows - positives))


def _precision(rows: Array, positives: Array, rows_under: Array, positives_under: Array, _: Array) -> Array:
    return np.asarray((positives - positives_under) / np.maximum(rows - rows_under, 1e-300))


def _centred(values: Array, weights: Weights | None) -> Array:
    values = values - values[:, :1].astype(np.float64)  # a constant is then exactly 0
    return np.asarray(values - _mean(values, weights)[:, None])


def _r2(one: Predictions, weights: Weights | None) -> Array:
    spread = _mean(_centred(one.labels, weights) ** 2, weights)
    return np.where(spread > 0, 1 - _mean((one.predicted - one.labels) ** 2, weights) / spread, np.nan)


def _correlation(one: Predictions, weights: Weights | None) -> Array:
    """Pearson's, and 0 for predictions that are constant."""
    true, said = _centred(one.labels, weights), _centred(one.predicted, weights)
    spread = np.maximum(_mean(said**2, weights), 1e-300)
    return np.asarray(_mean(true * said, weights) / np.sqrt(_mean(true**2, weights)) / np.sqrt(spread))


Measure = Callable[[Predictions, Weights | None], Array]


@dataclass(frozen=True)
class Score:
    words: str
    tasks: tuple[str, ...]
    measure: Measure
    needs: str = "predicted"  # the array of `Predictions` that it reads
    sign: int = 1  # −1 where lower is better


_CLASSES, _LABELS, _VALUES = ("classes",), ("classes", "multilabel"), ("regression",)

SCORES = {
    "accuracy": Score("accuracy", _CLASSES, lambda one, w: _mean(one.predicted == one.labels, w)),
    "top5": Score("top-5 accuracy", _CLASSES, lambda one, w: _mean(one.in_top5, w), "in_top5"),
    "balanced_accuracy": Score("balanced accuracy", _CLASSES, _balanced_accuracy),
    "auroc": Score("AUROC", _LABELS, _ranking(_beaten), "scores"),
    "average_precision": Score("average precision", _LABELS, _ranking(_precision), "scores"),
    "macro_f1": Score("macro F1", _LABELS, _macro_f1),
    "log_loss": Score("log loss", _LABELS, lambda one, w: _mean(one.losses, w), "losses", -1),
    "r2": Score("R²", _VALUES, _r2),
    "mae": Score(
        "mean absolute error", _VALUES, lambda one, w: _mean(abs(one.predicted - one.labels), w), sign=-1
    ),
    "correlation": Score("correlation", _VALUES, _correlation),
}
# These fill the columns that are named after accuracy, are shown as percentages, and gain in points.
ACCURACIES = ["accuracy", "top5", "balanced_accuracy"]
DEFAULT_SCORES = {"classes": "accuracy", "multilabel": "average_precision", "regression": "r2"}

"""A penalty for each label of a multilabel target.

Common labels often want a weak penalty, and rare ones a strong one. A rare label's own score is too noisy to
choose by, so each label takes the penalty of its lowest held-out loss. A probe then uses those penalties only
if its held-out score gains over the best single penalty, which is the steadier choice where labels are alike.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tunnelprobe.devices import to_device, to_host
from tunnelprobe.probes.features import RowWeights
from tunnelprobe.probes.lbfgs import Mask, Values
from tunnelprobe.probes.objective import measure
from tunnelprobe.probes.optimizer import Optimizer

LEAST_GAIN = 0.005  # of the held-out score


def typical_penalty(label_l2: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the median along the last axis, as one of the penalties. It is the table's `l2`."""
    return np.sort(label_l2)[..., label_l2.shape[-1] // 2]


class LabelPenalties:
    """The logistic solver's best penalty so far for each label. Arrays are (matrices, probes × labels)."""

    def __init__(self, optimizer: Optimizer, held: RowWeights) -> None:
        self._optimizer = optimizer
        self._held = held
        self._n_folds = max(1, optimizer.batch.n_folds)
        # With held-out rows of one class, the loss only says how sure a probe is.
        by_label = held.shares.reshape(len(held.shares), -1, self._n_folds, 2).sum(2)
        self.can_choose: Mask = (by_label > 0).all(2)
        self.l2 = np.full(self.can_choose.shape, np.nan)
        self._loss = np.full(self.can_choose.shape, np.inf)
        self._points = optimizer.origin()

    def columns(self, labels: Mask) -> Mask:
        """Return the mask of these labels' problems, of which there is one for each fold."""
        return labels.repeat(self._n_folds, axis=1)

    def offer(self, l2: float, points: Tensor, solved: Mask) -> None:
        """Keep the points of each `solved` label whose held-out loss is lower than any before."""
        active = to_device(self.columns(solved).astype(np.int64), points.device)
        sums = measure(self._optimizer.features_for(l2), self._held, points, active=active)
        (totals,) = to_host(sums.totals)
        loss = totals[..., 0].reshape(*solved.shape, -1).sum(2)
        better = solved & self.can_choose & (loss < self._loss)
        self.l2[better] = l2
        self._loss[better] = loss[better]
        self._points = self.points_or(self._points, points, better)

    def chosen(self, shared_l2: Values, shared_points: Tensor) -> tuple[Values, Tensor]:
        """Return each label's penalty and points. One that cannot choose takes the shared ones."""
        points = self.points_or(shared_points, self._points, self.can_choose)
        return np.where(self.can_choose, self.l2, shared_l2), points

    def points_or(self, usual: Tensor, other: Tensor, labels: Mask) -> Tensor:
        """Return the `other` points for these labels, and the `usual` ones for the rest."""
        return torch.where(to_device(self.columns(labels), usual.device)[..., None, None], other, usual)

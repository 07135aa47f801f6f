"""Exact k-nearest neighbours on raw features, a block of queries against a block of train rows at a time."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from tunnelprobe.devices import to_device
from tunnelprobe.probes.batch import Batch, Scaling, Split
from tunnelprobe.probes.sampling import Indices
from tunnelprobe.probes.scoring import Predictions, Solution, predict
from tunnelprobe.probes.settings import NeighborOptions
from tunnelprobe.probes.shelf import Shelf

TEMPERATURE = 0.07  # a cosine neighbour's vote is exp(similarity / TEMPERATURE), as in DINO's evaluation


def _closeness(queries: Tensor, rows: Tensor, mean: Tensor, cosine: bool) -> Tensor:
    """The cosine similarity, or minus half the squared distance, each less a constant for each query.

    Both come from distances between centred points. A dot product of raw rows would lose the differences
    between them wherever the mean is far above the spread.
    """
    if cosine:  # between unit vectors, similarity = 1 − distance² / 2
        center = normalize(mean, dim=2, eps=1e-30)
        units = normalize(rows, dim=2, eps=1e-30)
        blank = (rows == 0).all(2).unsqueeze(1)  # a row of zeros has similarity 0, and no unit vector
        queries, rows = normalize(queries, dim=2, eps=1e-30).sub_(center), units.sub_(center)
    bias = rows.square().sum(2).unsqueeze(1) / -2
    return torch.baddbmm(bias - blank / 2 if cosine else bias, queries, rows.mT)


class _Neighborhood:
    """The train rows, which are kept while there is room."""

    def __init__(self, batch: Batch, options: NeighborOptions) -> None:
        self._batch, self._options, self._shelf = batch, options, Shelf(batch.memory.spare_bytes)
        self._cosine, self._mean = options.metric == "cosine", batch.measure_scaling().center
        self._scaling = batch.unscaled if self._cosine else Scaling(self._mean, batch.unscaled.factor)
        self._labels, self._folds = (
            to_device(one, batch.device) for one in (batch.labels("train"), batch.folds[:, 0])
        )

    def _blocks(self) -> Iterator[tuple[Tensor, slice]]:
        for number, places in enumerate(self._batch.spans("train")):
            self._batch.check_running()
            if (rows := self._shelf.get(number)) is None:
                self._shelf.put(number, rows := self._batch.gather("train", places, self._scaling))
            yield rows, slice(places[0], places[-1] + 1)

    def _votes(self, queries: Tensor, folds: Tensor | None) -> Tensor:
        """A held-out query has its fold, whose rows it does not see."""
        count, nearest = self._options.neighbors, queries.new_empty((*queries.shape[:2], 0))
        labels = self._labels.new_empty(nearest.shape)
        for rows, span in self._blocks():
            closeness = _closeness(queries, rows, self._mean.unsqueeze(1), self._cosine)
            if folds is not None:
                closeness.masked_fill_(folds.unsqueeze(2) == self._folds[:, None, span], -torch.inf)
            values, places = closeness.topk(min(count, closeness.shape[2]), dim=2)
            found = self._labels[:, span].gather(1, places.flatten(1)).view_as(places)
            nearest, labels = torch.cat([nearest, values], dim=2), torch.cat([labels, found], dim=2)
            nearest, places = nearest.topk(min(count, nearest.shape[2]), dim=2)
            labels = labels.gather(2, places)
        weights = (
            ((nearest - nearest[..., :1]) / TEMPERATURE).exp() if self._cosine else nearest.isfinite().float()
        )
        votes = nearest.new_zeros((*queries.shape[:2], self._batch.n_classes))
        return votes.scatter_add_(2, labels, weights).log_().mT

    def predict(self, split: Split) -> Predictions:
        blocks = self._batch.blocks(split, self._scaling)
        return predict((self._votes(queries, None), labels) for queries, labels in blocks)

    def predict_held(self) -> Predictions:
        batch = self._batch
        held = np.nonzero(batch.folds[:, 0] >= 0)[1].reshape(len(batch), -1)

        def scored(places: Indices) -> tuple[Tensor, Tensor]:
            queries, own = batch.gather("train", places, self._scaling), to_device(places, batch.device)
            return self._votes(queries, self._folds.gather(1, own)), self._labels.gather(1, own)

        return predict(
            map(scored, np.array_split(held, -(-held.shape[1] // batch.memory.block_rows), axis=1))
        )


def solve_neighbors(batch: Batch, options: NeighborOptions) -> Solution:
    train = _Neighborhood(batch, options)
    solution = Solution(train.predict("test"), {"converged": [True] * len(batch)})
    if batch.n_folds or batch.n_rows("val"):
        solution.columns["val_accuracy"] = (
            train.predict_held() if batch.n_folds else train.predict("val")
        ).accuracy
    return solution

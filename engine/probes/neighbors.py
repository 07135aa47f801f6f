"""Exact k-nearest neighbours on raw features, a block of queries against a block of train rows at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize

from tunnelprobe.probes.batch import Batch, Features, PartName, Scaling
from tunnelprobe.probes.options import NeighborOptions
from tunnelprobe.probes.scoring import Solution, predict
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


def _votes(
    features: Features, queries: PartName, among: PartName, options: NeighborOptions
) -> Iterator[tuple[Tensor, Tensor]]:
    batch, cosine = features.batch, options.metric == "cosine"
    mean = batch.standardization.center.unsqueeze(1)
    for query in features.blocks(queries):
        nearest = query.features.new_empty((*query.labels.shape, 0))
        labels = query.labels.new_empty(nearest.shape)
        for block in features.blocks(among):
            closeness = _closeness(query.features, block.features, mean, cosine)
            values, places = closeness.topk(min(options.neighbors, closeness.shape[2]), dim=2)
            found = block.labels.gather(1, places.flatten(1)).view_as(places)
            nearest, labels = torch.cat([nearest, values], dim=2), torch.cat([labels, found], dim=2)
            nearest, places = nearest.topk(min(options.neighbors, nearest.shape[2]), dim=2)
            labels = labels.gather(2, places)
        weights = ((nearest - nearest[..., :1]) / TEMPERATURE).exp() if cosine else torch.ones_like(nearest)
        votes = nearest.new_zeros((*query.labels.shape, batch.n_classes)).scatter_add_(2, labels, weights)
        yield votes.log_().mT, query.labels


def solve_neighbors(batch: Batch, options: NeighborOptions) -> Solution:
    centered = Scaling(batch.standardization.center, batch.unscaled.factor)
    scaling = batch.unscaled if options.metric == "cosine" else centered
    features = Features(batch, scaling, shelf=Shelf(batch.memory.spare_bytes))
    solution = Solution(
        predict(_votes(features, "test", "train", options)), {"converged": [True] * len(batch)}
    )
    if batch.n_rows("held"):
        solution.columns["val_accuracy"] = predict(_votes(features, "held", "fit", options)).accuracy
    return solution

"""A model of the objective's Hessian: it starts every L-BFGS step, and it estimates the gap.

Class c's Hessian is about `h_c · covariance + l2`, where h_c is its mean p · (1 − p), so in the covariance's
eigenbasis the inverse is a division. Gradients are rotated, never features. Once the probe fits, most of a
class's curvature comes from its own rows and their like. So each class is centred part of the way to its own
mean and, where passes are dear, has its own covariance in the leading directions.

A problem's model uses the labels of its own rows alone: a descent that stops early would pass others on.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tunnelprobe.devices import to_device
from tunnelprobe.kernels.descent import BIAS, Curvature
from tunnelprobe.kernels.products import multiply
from tunnelprobe.probes.features import Features, RowWeights
from tunnelprobe.probes.memory import n_lines
from tunnelprobe.probes.sampling import Indices
from tunnelprobe.probes.spectrum import Spectrum, symmetric_eigen

_OWN_SHARE = 0.85  # of a class's curvature, that is taken to be like its own rows; a half for its mean alone
_OWN_ROWS = 256  # at most, for a class's covariance


def _class_means(features: Features, rows: RowWeights) -> Tensor:
    """(matrices, columns, classes, width)"""
    shares = to_device(rows.shares.astype(np.float32), features.batch.device)
    sums = shares.new_zeros((*shares.shape, features.width))
    for block in rows:
        weights = block.targets.weights.unsqueeze(2)
        members = weights.new_zeros((*shares.shape, weights.shape[3]))
        members.scatter_(2, block.targets.labels.unsqueeze(2), weights)
        features.layout.add_product(members.flatten(1, 2), features[block], sums.flatten(1, 2))
    return sums / shares.clamp_min(1e-20).unsqueeze(3)


def _members(labels: Indices, used: Indices, n_classes: int, most: int) -> Indices:
    """(classes, most): some places of each class, repeated where it has fewer."""
    places = used[np.argsort(labels[used], kind="stable")]
    counts = np.bincount(labels[used], minlength=n_classes)[:, None]
    steps = np.arange(most) * counts // most
    return np.asarray(places.take(np.cumsum(counts, 0) - counts + steps, mode="clip"))


def _class_moments(features: Features, rows: RowWeights, vectors: Tensor) -> Tensor:
    """(matrices, columns, classes, rank, rank): each class's second moment along the vectors."""
    batch, device = features.batch, vectors.device
    projected = vectors.new_empty((len(vectors), batch.n_rows("train"), vectors.shape[1]))
    matrices = torch.arange(len(vectors), device=device).unsqueeze(1)
    for block in rows:
        projected[matrices, to_device(block.places, device)] = features.layout.scores(
            features[block], vectors
        ).mT
    most = min(_OWN_ROWS, batch.n_rows("train") // batch.n_classes + 1)
    members = [
        [
            _members(labels, np.flatnonzero(weights), batch.n_classes, most)
            for labels, weights in zip(*columns, strict=True)
        ]
        for columns in zip(rows.labels, rows.weights, strict=True)
    ]
    own = projected[matrices[..., None, None], to_device(np.array(members), device)]
    return own.mT @ own / most


def model_curvature(features: Features, rows: RowWeights, spectrum: Spectrum) -> Curvature:
    classes, (matrices, columns, _) = features.batch.n_classes, rows.weights.shape
    shape, vectors = (matrices, columns, n_lines(classes)), spectrum.vectors
    block = features.batch.memory.own_rank
    values = spectrum.values[:, None, None].repeat(1, *shape[1:], 1)
    turns, offsets = values.new_zeros((*shape, 2, block, block)), values.new_zeros((*shape, features.width))
    if classes > 2:  # the rest of the curvature lies with the other classes, whose mean points the other way
        offsets = _class_means(features, rows) * (
            (_OWN_SHARE if block else 0.5) * (classes - 2) / (classes - 1)
        )
    inner = (offsets.flatten(1, 2) @ vectors.mT).view_as(values)
    if block:
        center = inner[..., None, :block]
        moments = _OWN_SHARE * _class_moments(features, rows, vectors[:, :block]) - center.mT * center
        moments.diagonal(dim1=3, dim2=4).add_(values[..., :block], alpha=1 - _OWN_SHARE)
        own, turn = symmetric_eigen(moments)
        values[..., :block] = own.maximum((1 - _OWN_SHARE) * values[..., block - 1 : block])
        inner[..., :block], turns = (center @ turn).squeeze(3), torch.stack([turn, turn.mT], dim=3)
    anchors = torch.cat([pad(inner, (0, BIAS)), offsets[..., : 0 if spectrum.complete else None]], dim=3)
    # A step's parts cancel inside the basis, so their gains may differ only by what float32 resolves.
    edge = (2 * spectrum.values[:, -1]).maximum(spectrum.rest).maximum(1e-5 * spectrum.values[:, 0])
    edges = torch.stack([edge, spectrum.rest / 2], dim=1).unsqueeze(1).expand(-1, columns, -1)
    return Curvature(*(part.flatten(0, 1).contiguous() for part in (values, anchors, turns, edges)))


def look_ahead(points: Tensor, gradient: Tensor, h: Tensor, spectrum: Spectrum, l2: float) -> Tensor:
    """The model's step from the points towards the optimum under `l2`. `gradient` is the loss's own."""
    weights = points[..., :-1].flatten(1, 2)
    rotated = multiply(torch.add(gradient, weights, alpha=l2), spectrum.vectors.mT)
    rotated /= h.unsqueeze(2) * spectrum.values.unsqueeze(1) + l2
    return points - pad(multiply(rotated, spectrum.vectors), (0, 1)).view_as(points)

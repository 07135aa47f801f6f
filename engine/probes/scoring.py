"""What a solver hands back, and how scores become predictions."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tunnelprobe.devices import to_host
from tunnelprobe.kernels.products import multiply
from tunnelprobe.probes.batch import Batch, Scaling, Split

Columns = dict[str, list[Any]]  # a value per probe, for some of the table's columns


@dataclass(frozen=True)
class Predictions:
    """Each is (probes, rows)."""

    predicted: Tensor
    correct: Tensor
    in_top5: Tensor
    finite: Tensor

    @property
    def accuracy(self) -> list[float]:
        return [float(row.mean()) for row in to_host(self.correct)[0]]


@dataclass(frozen=True)
class Affine:
    """Scores are `weights @ scaled features + bias`, with the classes of a matrix's probes side by side."""

    weights: Tensor
    bias: Tensor
    scaling: Scaling

    def on_raw_features(self) -> tuple[Tensor, Tensor]:
        """The same map with the scaling folded in. The bias is float64, as it may cancel a large mean."""
        weights = (self.weights * self.scaling.factor.unsqueeze(1)).float()
        return weights, self.bias - (weights.double() * self.scaling.center.unsqueeze(1)).sum(2)


@dataclass(frozen=True)
class Solution:
    """A solver's result for a batch."""

    test: Predictions
    columns: Columns = field(default_factory=dict)
    affine: Affine | None = None


def predict(scored: Iterable[tuple[Tensor, Tensor]]) -> Predictions:
    """From blocks of scores and labels. Ties go to the lower class; a score of −∞ is never in the top 5."""
    blocks = []
    for scores, labels in scored:
        own = scores.gather(1, labels.unsqueeze(1))
        earlier = torch.arange(scores.shape[1], device=scores.device).unsqueeze(1) < labels.unsqueeze(1)
        ahead = torch.where(earlier, scores >= own, scores > own).sum(1)
        top, predicted = scores.max(1)
        in_top5 = (ahead < 5) & (own.squeeze(1) > -torch.inf)
        blocks.append((predicted, predicted == labels, in_top5, top.isfinite()))
    return Predictions(*(torch.cat(parts, dim=1) for parts in zip(*blocks, strict=True)))


def predict_linear(batch: Batch, split: Split, affine: Affine) -> Predictions:
    weights, bias, each = (
        affine.weights.contiguous(),
        affine.bias.unsqueeze(2),
        len(batch) // len(batch.matrices),
    )
    return predict(
        (
            (multiply(weights, rows.mT) + bias).view(len(batch), batch.n_classes, -1),
            labels.unsqueeze(1).expand(-1, each, -1).flatten(0, 1),
        )
        for rows, labels in batch.blocks(split, affine.scaling)
    )

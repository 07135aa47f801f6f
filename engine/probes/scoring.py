"""What a solver hands back, and how scores become predictions."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tunnelprobe.errors import InputError
from tunnelprobe.kernels.products import multiply
from tunnelprobe.probes.batch import Features, PartName, Scaling


@dataclass(frozen=True)
class Predictions:
    """Each is (problems, rows)."""

    predicted: Tensor
    correct: Tensor
    in_top5: Tensor

    @property
    def accuracy(self) -> list[float]:
        return [count / self.correct.shape[1] for count in self.correct.sum(1).tolist()]


@dataclass(frozen=True)
class Affine:
    """Scores are `weights @ scaled features + bias`."""

    weights: Tensor
    bias: Tensor
    scaling: Scaling

    def on_raw_features(self) -> tuple[Tensor, Tensor]:
        """The same map with the scaling folded in. The bias is float64, as it may cancel a large mean."""
        weights = (self.weights * self.scaling.factor.unsqueeze(1)).float()
        return weights, self.bias - (weights.double() * self.scaling.center.unsqueeze(1)).sum(2)


@dataclass(frozen=True)
class Solution:
    """A solver's result for a batch. `columns` holds a value per problem for some of the table's columns."""

    test: Predictions
    columns: dict[str, list[float] | list[int] | list[bool]] = field(default_factory=dict)
    affine: Affine | None = None


def predict(scored: Iterable[tuple[Tensor, Tensor]]) -> Predictions:
    """From blocks of scores and labels. Ties go to the lower class; a score of −∞ is never in the top 5."""
    blocks, broken = [], []
    for scores, labels in scored:
        own = scores.gather(1, labels.unsqueeze(1))
        earlier = torch.arange(scores.shape[1], device=scores.device).unsqueeze(1) < labels.unsqueeze(1)
        ahead = torch.where(earlier, scores >= own, scores > own).sum(1)
        top, predicted = scores.max(1)
        broken.append(~top.isfinite().all())
        blocks.append((predicted, predicted == labels, (ahead < 5) & (own.squeeze(1) > -torch.inf)))
    if torch.stack(broken).any():
        raise InputError("A probe's scores overflowed. Rescale the features, or lower --learning-rate.")
    return Predictions(*(torch.cat(parts, dim=1) for parts in zip(*blocks, strict=True)))


def linear_scores(features: Tensor, weights: Tensor, bias: Tensor) -> Tensor:
    return multiply(weights.to(features.dtype), features.mT) + bias.unsqueeze(2)


def predict_linear(features: Features, part: PartName, weights: Tensor, bias: Tensor) -> Predictions:
    return predict((linear_scores(one.features, weights, bias), one.labels) for one in features.blocks(part))

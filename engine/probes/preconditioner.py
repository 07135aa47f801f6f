"""A model of the objective's inverse Hessian: it starts every L-BFGS step, and it estimates the gap.

Class c's Hessian is about `h_c · covariance + l2`, where h_c is its mean p · (1 − p), so in the covariance's
eigenbasis the inverse is a division. Gradients are rotated, never features. Once the probe fits, half of a
class's curvature comes from its own rows, so each class is also centred halfway to its own mean.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from tunnelprobe.kernels.products import multiply
from tunnelprobe.probes.batch import Features
from tunnelprobe.probes.objective import Evaluation, join, split
from tunnelprobe.probes.spectrum import Spectrum, find_spectrum


@dataclass(frozen=True)
class Geometry:
    """What the model needs to know of the data, measured once for all penalties."""

    spectrum: Spectrum
    offsets: Tensor  # (problems, classes, width): where each class's curvature is centred
    shares: Tensor  # (problems, classes): of the rows

    @cached_property
    def entropy(self) -> Tensor:
        """The loss of a probe that knows only the class shares."""
        return -self.shares.xlogy(self.shares).sum(1)

    def select(self, members: list[int]) -> "Geometry":
        return Geometry(self.spectrum.select(members), self.offsets[members], self.shares[members])


def measure_geometry(features: Features, rank: int) -> Geometry:
    batch, classes = features.batch, features.batch.n_classes
    sums = torch.zeros((len(batch), classes, batch.width), device=batch.device)
    counts = torch.zeros((len(batch), classes), device=batch.device)
    for block in features.blocks("fit"):
        labels = block.labels.unsqueeze(1)
        members = block.features.new_zeros((len(batch), classes, labels.shape[2])).scatter_(1, labels, 1)
        sums += multiply(members, block.features)
        counts.scatter_add_(1, block.labels, counts.new_ones(block.labels.shape))
    # The other half of the curvature lies with the other classes, whose mean points the opposite way.
    pull = (classes - 2) / (classes - 1) / 2
    return Geometry(
        find_spectrum(features, rank), pull * sums / counts.unsqueeze(2), counts / batch.n_rows("fit")
    )


class Preconditioner:
    """The model at one point."""

    def __init__(self, geometry: Geometry, l2: Tensor, at: Evaluation) -> None:
        self._geometry, self._spectrum, self._at = geometry, geometry.spectrum, at
        self._n_classes = at.curvature.shape[1]
        # A class that is confidently wrong has no curvature; its gradient keeps the step finite.
        self._h = torch.maximum(at.curvature, split(at.gradient, self._n_classes)[1].abs()).clamp_min_(1e-10)
        self._l2 = l2[:, None, None]
        self._gain = self._inverse(self._spectrum.values)

    def _inverse(self, eigenvalues: Tensor) -> Tensor:
        return torch.addcmul(self._l2, self._h.unsqueeze(2), eigenvalues.unsqueeze(1)).reciprocal_()

    @cached_property
    def _outer_gain(self) -> Tensor:
        """For the directions outside the basis."""
        return self._inverse(self._spectrum.values[:, :1] / 2)

    def _rotated(self, vector: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weights, bias = split(vector, self._n_classes)
        weights = torch.addcmul(weights, bias.unsqueeze(2), self._geometry.offsets, value=-1)
        return weights, bias, multiply(weights, self._spectrum.vectors.mT)

    def apply(self, vector: Tensor) -> Tensor:
        weights, bias, inner = self._rotated(vector)
        if self._spectrum.complete:
            weights = multiply(inner.mul_(self._gain), self._spectrum.vectors)
        else:
            inner *= self._gain - self._outer_gain
            weights.mul_(self._outer_gain).add_(multiply(inner, self._spectrum.vectors))
        bias = bias / self._h - (weights * self._geometry.offsets).sum(2)
        # Adding the same to every class changes no probability, so the optimum has none of it.
        return join(weights.sub_(weights.mean(1, keepdim=True)), bias.sub_(bias.mean(1, keepdim=True)))

    def norm(self, vector: Tensor, outer_gain: Tensor | None = None) -> Tensor:
        """`vector · apply(vector)`, at half the cost."""
        weights, bias, inner = self._rotated(vector)
        total = (inner.square_() * self._gain).sum(2) + bias.square() / self._h
        if not self._spectrum.complete:
            outside = (weights.square_().sum(2) - inner.sum(2)).clamp_min_(0)
            total += outside * (self._outer_gain if outer_gain is None else outer_gain).squeeze(2)
        return total.sum(1)

    def relative_gap(self) -> Tensor:
        """The estimated distance from the optimal loss, as a share of the loss.

        Under a strong penalty the logits are tiny and the loss barely leaves the entropy, so a small share
        of it could still hide many changed predictions. There the measure is stricter.
        """
        cautious = None if self._spectrum.complete else self._inverse(self._spectrum.rest.unsqueeze(1) / 2)
        loss, entropy = self._at.loss.float(), self._geometry.entropy
        progress = (entropy - loss).clamp_min(0.03 * entropy)
        return self.norm(self._at.gradient, cautious) / 2 / torch.minimum(loss, progress.square() / entropy)

    def stiffness(self) -> Tensor:
        """How far from the truth the model may be outside its basis, as a ratio; near 0, it is exact."""
        edge = self._spectrum.values[:, 0] * (self._spectrum.rest > 0)
        return self._h.mean(1) * edge / self._l2.flatten()

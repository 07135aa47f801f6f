"""The default probe's objective and its gradient, in one pass over the rows.

    mean cross-entropy + (l2 / 2) · ‖W‖²,  with a free bias

A point is (problems, classes · width + classes): the weights, then the bias. With two classes, W is the one
vector of binary logistic regression, so that `C = 1 / (l2 · n)` in scikit-learn for any number of classes.
"""

from copy import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from tunnelprobe.kernels.dispatch import passes_for
from tunnelprobe.kernels.products import multiply
from tunnelprobe.probes.batch import Features, PartName
from tunnelprobe.probes.shelf import Shelf


def split(point: Tensor, n_classes: int) -> tuple[Tensor, Tensor]:
    """Views of the weights and the bias."""
    return point[..., :-n_classes].unflatten(-1, (n_classes, -1)), point[..., -n_classes:]


def join(weights: Tensor, bias: Tensor) -> Tensor:
    return torch.cat([weights.flatten(-2), bias], dim=-1)


@dataclass(frozen=True)
class Evaluation:
    loss: Tensor  # (problems,) float64
    gradient: Tensor  # like a point
    curvature: Tensor  # (problems, classes): the mean of p · (1 − p)


class Objective:
    def __init__(self, features: Features, part: PartName, l2: Tensor) -> None:
        batch = features.batch
        self.features, self.part, self.n_classes = features, part, batch.n_classes
        # The two rows of a binary softmax are ±W / 2.
        self.l2 = l2 * (2 if self.n_classes == 2 else 1)
        # bfloat16 rounds a product in proportion to its size, so we multiply by the change of the weights
        # and add that to float32 logits. The error then shrinks with the steps.
        self._logits = Shelf(batch.memory.logit_bytes, batch.memory.disk_bytes // 4)
        self._incremental, self._first_pass = features.dtype == torch.bfloat16, True
        self._applied = torch.zeros((len(batch), self.n_classes, batch.width), device=batch.device)

    def select(self, members: list[int]) -> "Objective":
        chosen = copy(self)
        chosen.features, chosen._logits = self.features.select(members), self._logits.select(members)
        chosen.l2, chosen._applied = self.l2[members], self._applied[members]
        return chosen

    def __call__(self, point: Tensor) -> Evaluation:
        batch, passes = self.features.batch, passes_for(point.device)
        weights, bias = split(point, self.n_classes)
        change = (weights - self._applied).to(self.features.dtype)
        if self._incremental:
            self._applied += change
        rounded = self._applied.to(self.features.dtype) if self._incremental else change
        loss = torch.zeros(len(batch), dtype=torch.float64, device=point.device)
        gradient, curvature = torch.zeros_like(point), torch.zeros_like(bias)
        weight_gradient, bias_gradient = split(gradient, self.n_classes)
        for block in self.features.blocks(self.part):
            kept = self._logits.get(block.key)
            product = multiply(rounded if kept is None else change, block.features.mT)
            if self._incremental and self._first_pass:
                self._logits.put(block.key, product.float())
            losses, residual = passes.softmax_residual(product, kept, bias, block.labels, 0)
            slopes, curves = passes.class_sums(residual)
            loss += losses.sum(1, dtype=torch.float64)
            bias_gradient += slopes
            curvature += curves
            weight_gradient += multiply(residual, block.features)
        self._first_pass, n_rows = False, batch.n_rows(self.part)
        gradient /= n_rows
        weight_gradient.addcmul_(weights, self.l2[:, None, None])
        penalty = self.l2 / 2 * weights.square().sum((1, 2))
        return Evaluation(loss / n_rows + penalty, gradient, curvature / n_rows)

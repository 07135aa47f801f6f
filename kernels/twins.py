"""The fused passes in plain torch: the reference for the kernels, and what runs without them.

A matrix of features has several problems as its columns, and a line is one class of one problem. Logits are
(matrices, lines, rows): both products are fastest that way round, and the softmax then runs along whole rows
of memory however few the classes. A problem with one line has two classes, and that logit is class 1's.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tunnelprobe.kernels.descent import advance_descent as advance_descent
from tunnelprobe.kernels.descent import place_trial as place_trial
from tunnelprobe.kernels.scoring import score_classes as score_classes

UNSURE = 0.5  # a loss above which a row is not yet learnt


@dataclass(frozen=True)
class Quantization:
    """A stored code means `code * scale[chunk] + offset[chunk]`."""

    scale: Tensor  # (chunks, features) float32
    offset: Tensor  # (chunks, features) float32
    chunk_of_row: Tensor  # (stored rows,) int64


@dataclass(frozen=True)
class Targets:
    labels: Tensor  # (matrices, columns, rows) int64
    weights: Tensor  # the same shape; 0 for a row that a problem leaves out, and for padding
    smoothing: float = 0.0

    def __getitem__(self, matrices: slice) -> "Targets":
        return Targets(self.labels[matrices], self.weights[matrices], self.smoothing)


@dataclass(frozen=True)
class Sums:
    """Weighted sums over rows, which each block adds to."""

    classes: Tensor  # (matrices, lines, 2): the bias's gradient, and the curvature p · (1 − p)
    totals: Tensor  # (matrices, columns, 3) float64: the loss, the misses, and the unsure rows

    @classmethod
    def zeros(cls, matrices: int, columns: int, classes: int, device: torch.device) -> "Sums":
        totals = torch.zeros((matrices, columns, 3), dtype=torch.float64, device=device)
        return cls(torch.zeros((matrices, columns * classes, 2), device=device), totals)

    def __getitem__(self, matrices: slice) -> "Sums":
        return Sums(self.classes[matrices], self.totals[matrices])


@dataclass(frozen=True)
class AdamWRule:
    rate: float
    weight_decay: float
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8


def softmax_residual(
    product: Tensor, kept: Tensor | None, bias: Tensor, targets: Targets, sums: Sums, scratch: Tensor
) -> None:
    """Turn `product` into the weighted loss's gradient in the logits, and add to `sums`.

    The logits are `product + bias`. With `kept`, `product` is a change: it is first added to `kept`. Ties go
    to the lower class. The kernels need `scratch`, with two values for each weight.
    """
    weights, smoothing = targets.weights.unsqueeze(2), targets.smoothing
    logits = (product if kept is None else kept.add_(product)) + bias.unsqueeze(2)
    logits = logits.unflatten(1, (weights.shape[1], -1))
    if single := logits.shape[2] == 1:
        logits = torch.cat([torch.zeros_like(logits), logits], dim=2)
    labels = targets.labels.unsqueeze(2)
    top, best = logits.max(2, keepdim=True)
    target = logits.sub_(top).gather(2, labels)
    aim = torch.lerp(target, logits.mean(2, keepdim=True), smoothing)
    # 1 − p is the others' share, which keeps its precision when the probe is all but certain.
    others = logits.exp_().scatter_(2, labels, 0).sum(2, keepdim=True)
    excess = others + target.expm1()
    residual = logits.scatter_(2, labels, smoothing * (1 + excess) - others).div_(1 + excess)
    residual = residual.sub_(smoothing / residual.shape[2])[:, :, int(single) :].mul_(weights)
    product.copy_(residual.flatten(1, 2))
    residual = product.float().view_as(residual)
    curvature = residual.abs().sub_(residual.square() / (weights + 1e-30))
    sums.classes.add_(torch.stack([residual.sum(3), curvature.sum(3)], dim=3).flatten(1, 2))
    losses = excess.log1p_().sub_(aim)
    outcomes = torch.cat([losses, best != labels, losses > UNSURE], dim=2)
    sums.totals.add_(outcomes.double().mul_(weights).sum(3))


def standardize(
    stored: Tensor,
    rows: Tensor,
    quantization: Quantization | None,
    center: Tensor,
    factor: Tensor,
    out: Tensor,
) -> None:
    """Write `(stored[rows] - center) * factor` to `out`, dequantising first. The arithmetic is float32.

    `out` is (rows, columns), or in tiles: (tiles down, tiles across, rows, columns). Spare columns get 0.
    """
    values = stored.index_select(0, rows).float()
    if quantization is not None:
        chunks = quantization.chunk_of_row[rows]
        values.mul_(quantization.scale.index_select(0, chunks)).add_(
            quantization.offset.index_select(0, chunks)
        )
    spare = out.numel() // len(rows) - stored.shape[1]
    values = torch.nn.functional.pad(values.sub_(center).mul_(factor), (0, spare))
    out = out if out.ndim == 2 else out.transpose(1, 2)
    out.copy_(values.view(out.shape))


def adamw_update(
    weights: Tensor, gradient: Tensor, first: Tensor, second: Tensor, number: Tensor, rule: AdamWRule
) -> None:
    """Update the weights and both moments, and clear the gradient. The step's `number` counts from 1."""
    weights *= 1 - rule.rate * rule.weight_decay
    first.lerp_(gradient, 1 - rule.beta1)
    second.mul_(rule.beta2).addcmul_(gradient, gradient, value=1 - rule.beta2)
    first_share, second_share = ((1 - beta ** number.double()).float() for beta in (rule.beta1, rule.beta2))
    denominator = torch.div(second, second_share, out=gradient).sqrt_().add_(rule.epsilon).mul_(first_share)
    weights.addcdiv_(first, denominator, value=-rule.rate)
    gradient.zero_()

"""The fused passes in plain torch: the reference for the CUDA kernels, and what runs without them.

Logits are class-major, (problems, classes, rows). Both matrix products are fastest that way round, and
the softmax then runs along whole rows of memory however few the classes.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Quantization:
    """A stored code means `code * scale[chunk] + offset[chunk]`."""

    scale: Tensor  # (chunks, features) float32
    offset: Tensor  # (chunks, features) float32
    chunk_of_row: Tensor  # (stored rows,) int64


@dataclass(frozen=True)
class AdamWStep:
    """The scalars of one AdamW update; `number` counts from 1."""

    number: int
    rate: float
    weight_decay: float
    gradient_scale: float
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    @property
    def step_size(self) -> float:
        return self.rate / (1 - self.beta1**self.number)

    @property
    def root_correction(self) -> float:
        return float((1 - self.beta2**self.number) ** 0.5)


def softmax_residual(
    product: Tensor, kept: Tensor | None, bias: Tensor, labels: Tensor, smoothing: float
) -> tuple[Tensor, Tensor]:
    """Each row's cross-entropy (problems, rows), and its gradient in the logits, in `product`'s type.

    The logits are `product + bias`. With `kept`, `product` is a change: it is first added to `kept`.
    """
    total = product if kept is None else kept.add_(product)
    logits = total + bias.unsqueeze(2)
    logits -= logits.amax(1, keepdim=True)
    labels = labels.unsqueeze(1)
    target = logits.gather(1, labels)
    if smoothing:
        target = torch.lerp(target, logits.mean(1, keepdim=True), smoothing)
    normalizer = logits.exp_().sum(1, keepdim=True)
    residual = logits.mul_(normalizer.reciprocal())
    residual.scatter_add_(1, labels, torch.full_like(target, smoothing - 1))
    if smoothing:
        residual -= smoothing / residual.shape[1]
    return normalizer.log_().sub_(target).squeeze(1), residual.to(product.dtype)


def class_sums(residual: Tensor) -> tuple[Tensor, Tensor]:
    """Per class, the sum over rows of the residual (the bias gradient) and of p·(1 − p) (the curvature)."""
    residual = residual.float()
    size = residual.abs()  # p, or 1 − p for the row's own class
    return residual.sum(2), size.addcmul_(residual, residual, value=-1).sum(2)


def standardize(
    stored: Tensor,
    rows: Tensor,
    quantization: Quantization | None,
    center: Tensor,
    factor: Tensor,
    out: Tensor,
) -> None:
    """Write `(stored[rows] - center) * factor` to `out`, dequantising first. The arithmetic is float32."""
    values = stored.index_select(0, rows).float()
    if quantization is not None:
        chunks = quantization.chunk_of_row[rows]
        values.mul_(quantization.scale.index_select(0, chunks)).add_(
            quantization.offset.index_select(0, chunks)
        )
    out.copy_(values.sub_(center).mul_(factor))


def adamw_update(weights: Tensor, gradient: Tensor, first: Tensor, second: Tensor, step: AdamWStep) -> None:
    """Update the weights and both moments in place. The gradient is used up as scratch space."""
    gradient *= step.gradient_scale
    if step.weight_decay:
        weights *= 1 - step.rate * step.weight_decay
    first.lerp_(gradient, 1 - step.beta1)
    second.mul_(step.beta2).addcmul_(gradient, gradient, value=1 - step.beta2)
    denominator = torch.sqrt(second, out=gradient).add_(step.epsilon * step.root_correction)
    weights.addcdiv_(first, denominator, value=-step.step_size * step.root_correction)

"""Kernels against their twins, on awkward sizes. Tests, `doctor` and the first use on a GPU all run this."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tunnelprobe.kernels import twins

if TYPE_CHECKING:
    from tunnelprobe.kernels.dispatch import Passes

Case = Callable[["Passes"], tuple[Tensor, ...]]


def cases(device: torch.device, shape: tuple[int, int, int] = (3, 7, 301)) -> Iterator[tuple[str, Case]]:
    """Named calls that cover every kernel. `shape` is (problems, classes, rows)."""
    generator = torch.Generator().manual_seed(0)
    problems, classes, rows = shape
    width = 5 * classes

    def normal(*size: int) -> Tensor:
        return torch.randn(size, generator=generator).to(device)

    def integers(stop: int, *size: int) -> Tensor:
        return torch.randint(stop, size, generator=generator).to(device)

    bias, labels, before = normal(problems, classes), integers(classes, problems, rows), normal(*shape)
    picked, center, factor = integers(rows, rows // 2), normal(width), normal(width)
    codes = twins.Quantization(normal(4, width).abs(), normal(4, width), integers(4, rows))
    logits = normal(*shape) * torch.logspace(-1, 2, rows, device=device)  # the largest overflow a plain exp
    features = normal(rows, width) * torch.logspace(-7, 3, width, device=device)  # with float16 subnormals
    state = [normal(*shape), normal(*shape), normal(*shape), normal(*shape).square()]

    def softmax(product: Tensor, keep: bool, passes: "Passes") -> tuple[Tensor, ...]:
        kept = before.clone()
        return (
            *passes.softmax_residual(product, kept if keep else None, bias, labels, 0 if keep else 0.1),
            kept,
        )

    def sums(residual: Tensor, passes: "Passes") -> tuple[Tensor, ...]:
        return tuple(total / rows for total in passes.class_sums(residual))

    def standardize(stored: Tensor, dtype: torch.dtype, passes: "Passes") -> tuple[Tensor, ...]:
        out = torch.empty((len(picked), width), dtype=dtype, device=device)
        passes.standardize(
            stored, picked, codes if stored.dtype == torch.uint8 else None, center, factor, out
        )
        return (out,)

    def adamw(passes: "Passes") -> tuple[Tensor, ...]:
        weights, gradient, first, second = (tensor.clone() for tensor in state)
        passes.adamw_update(weights, gradient, first, second, twins.AdamWStep(3, 0.1, 0.5, 0.25))
        return weights, first, second

    sources = {"uint8": integers(256, rows, width).byte(), "float16": features.half(), "float32": features}
    for name, dtype in (("float32", torch.float32), ("bfloat16", torch.bfloat16)):
        yield f"softmax_residual_{name}", partial(softmax, logits.to(dtype), True)
        yield f"softmax_residual_{name} (smoothed)", partial(softmax, logits.to(dtype), False)
        yield f"class_sums_{name}", partial(sums, before.tanh().to(dtype))
        for source, stored in sources.items():
            yield f"standardize_{source}_{name}", partial(standardize, stored, dtype)
    yield "adamw_update", adamw


def disagreements(passes: "Passes", device: torch.device) -> list[str]:
    """The names of the kernels whose output differs from their twin's by more than rounding."""

    def agree(ours: Tensor, twin: Tensor) -> bool:
        rounding = 2**-7 if twin.dtype == torch.bfloat16 else 2e-5
        return ours.dtype == twin.dtype and torch.allclose(ours, twin, rtol=rounding, atol=2e-5)

    return [name for name, case in cases(device) if not all(map(agree, case(passes), case(twins)))]

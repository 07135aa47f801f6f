"""How a block of features is laid out, and the products with it: dense, for a library, or in a CPU's tiles.

A block holds several matrices, each padded to a multiple of `ALIGN` rows and columns. Rows are the leading
dimension of the logits, which tensor cores want aligned.
"""

from collections.abc import Iterable
from math import prod
from typing import TYPE_CHECKING, Protocol

import numpy as np
import torch
from torch import Tensor

from tunnelprobe.kernels.fused import CpuPasses, doubles
from tunnelprobe.kernels.products import multiply
from tunnelprobe.kernels.twins import Sums, Targets

if TYPE_CHECKING:
    from tunnelprobe.kernels.dispatch import Passes

ALIGN = 64


def aligned(count: int) -> int:
    return -(-count // ALIGN) * ALIGN


class Layout(Protocol):
    """It keeps scratch space from call to call, so it serves one thread."""

    dtype: torch.dtype
    skips_finished: bool  # whether a problem that is not active costs nothing

    def empty(self, matrices: int, rows: int, width: int) -> Tensor: ...

    def scores(self, block: Tensor, weights: Tensor) -> Tensor:
        """`weights @ blockᵀ`, in float32."""

    def add_product(self, factors: Tensor, block: Tensor, out: Tensor) -> None:
        """`out += factors @ block`."""

    def gram(self, blocks: Iterable[tuple[Tensor, Tensor]], matrices: int, width: int) -> Tensor:
        """At least the lower triangle of the sum of `blockᵀ · diag(weights) · block`."""

    def evaluate(
        self,
        block: Tensor,
        weights: Tensor,
        bias: Tensor,
        targets: Targets,
        sums: Sums,
        gradient: Tensor | None = None,
        *,
        kept: Tensor | None = None,
        active: Tensor | None = None,
    ) -> None:
        """Add the block's share to `sums` and to the weights' `gradient`. See `softmax_residual`."""


class _Scratch:
    """Buffers that grow to the largest size asked for."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}
        self._outgrown: list[Tensor] = []  # a CUDA graph may still write to these

    def __call__(self, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        buffer = self._buffers.get((name, dtype))
        if buffer is None or len(buffer) < prod(shape):
            self._outgrown += [buffer] if buffer is not None and buffer.is_cuda else []
            buffer = self._buffers[name, dtype] = torch.empty(prod(shape), dtype=dtype, device=self._device)
        return buffer[: prod(shape)].view(shape)


class Dense:
    skips_finished = False

    def __init__(self, passes: "Passes", device: torch.device, dtype: torch.dtype) -> None:
        self.dtype, self._passes, self._device, self._scratch = dtype, passes, device, _Scratch(device)

    def empty(self, matrices: int, rows: int, width: int) -> Tensor:
        return torch.empty((matrices, rows, width), dtype=self.dtype, device=self._device)

    def scores(self, block: Tensor, weights: Tensor) -> Tensor:
        return multiply(weights.to(self.dtype), block.mT).float()

    def add_product(self, factors: Tensor, block: Tensor, out: Tensor) -> None:
        out += multiply(factors.to(self.dtype), block, self._scratch("sums", self.dtype, *out.shape))

    def gram(self, blocks: Iterable[tuple[Tensor, Tensor]], matrices: int, width: int) -> Tensor:
        out = torch.zeros((matrices, width, width), device=self._device)
        for block, weights in blocks:
            out.baddbmm_(block.mT * weights, block)
        return out

    def evaluate(
        self,
        block: Tensor,
        weights: Tensor,
        bias: Tensor,
        targets: Targets,
        sums: Sums,
        gradient: Tensor | None = None,
        *,
        kept: Tensor | None = None,
        active: Tensor | None = None,
    ) -> None:
        logits = self._scratch("logits", weights.dtype, *bias.shape, block.shape[1])
        logits = multiply(weights, block.to(weights.dtype).mT, logits)
        outcomes = self._scratch("outcomes", torch.float32, 2 * targets.weights.numel())
        self._passes.softmax_residual(logits, kept, bias, targets, sums, outcomes)
        if gradient is not None:
            self.add_product(logits, block, gradient)


class Tiled:
    """A block is (matrices, tiles down, tiles across, 64, 64). See tiles.h."""

    dtype, skips_finished = torch.float32, True

    def __init__(self, passes: CpuPasses) -> None:
        self._passes, self._buffers = passes, _Scratch(torch.device("cpu"))

    def empty(self, matrices: int, rows: int, width: int) -> Tensor:
        """NumPy asks the system for huge pages, which are much quicker to fill than torch's small ones."""
        count = matrices * rows * width
        memory = np.empty(count + 16, np.float32)
        values = torch.from_numpy(memory[-memory.ctypes.data % 64 // 4 :][:count])
        return values.view(matrices, rows // ALIGN, width // ALIGN, ALIGN, ALIGN)

    def _scratch(self, block: Tensor, lines: int) -> Tensor:
        size = lines * (2 * block.shape[2] + 5) * ALIGN
        return self._buffers("strips", self.dtype, torch.get_num_threads() * size)

    def _multiply(self, name: str, block: Tensor, left: Tensor, out: Tensor) -> None:
        lines = left.shape[1]
        scratch = self._scratch(block, lines)
        self._passes.run_tiled(name, block, left.contiguous(), out, scratch, *block.shape[:3], lines)

    def scores(self, block: Tensor, weights: Tensor) -> Tensor:
        out = weights.new_zeros((*weights.shape[:2], block.shape[1] * ALIGN))
        self._multiply("scores", block, weights, out)
        return out

    def add_product(self, factors: Tensor, block: Tensor, out: Tensor) -> None:
        self._multiply("sums", block, factors, out)

    def gram(self, blocks: Iterable[tuple[Tensor, Tensor]], matrices: int, width: int) -> Tensor:
        out = self.empty(matrices, width, width).zero_()
        for block, weights in blocks:
            self._passes.run_tiled("gram", block, weights, out, *block.shape[:3])
        return out.transpose(2, 3).reshape(matrices, width, width)

    def evaluate(
        self,
        block: Tensor,
        weights: Tensor,
        bias: Tensor,
        targets: Targets,
        sums: Sums,
        gradient: Tensor | None = None,
        *,
        kept: Tensor | None = None,
        active: Tensor | None = None,
    ) -> None:
        assert kept is None, "float32 products need no running logits"
        lines, columns = bias.shape[1], targets.weights.shape[1]
        inputs = (block, weights, bias, targets.labels, targets.weights, active)
        outputs = (gradient, sums.classes, doubles(sums.totals), self._scratch(block, lines))
        sizes = (*block.shape[:3], columns, lines // columns, float(targets.smoothing))
        self._passes.run_tiled("pass", *inputs, *outputs, *sizes)


def best_layout(passes: "Passes", device: torch.device, dtype: torch.dtype) -> Layout:
    if isinstance(passes, CpuPasses) and dtype == torch.float32:
        return Tiled(passes)
    return Dense(passes, device, dtype)

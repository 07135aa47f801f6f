"""The CUDA or CPU kernels behind their twins' signatures. How one is launched is left to the caller."""

from collections.abc import Callable, Sequence
from importlib.resources import files

import numpy as np
import torch
from torch import Tensor

from tunnelprobe.kernels.twins import AdamWStep, Quantization

Argument = int | float  # an address or an index, in 64 bits; or a real, in 32
Launch = Callable[[str, int, int, Sequence[Argument]], None]  # name, blocks, threads a block, arguments

_MAX_BLOCKS = 65535


def cuda_source() -> str:
    folder = files("tunnelprobe.kernels")
    return "\n".join(folder.joinpath(name).read_text(encoding="utf-8") for name in ("formats.h", "passes.cu"))


def _type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _address(tensor: Tensor | None) -> int:
    if tensor is None:
        return 0
    if not tensor.is_contiguous() or tensor.dtype in (torch.float64, torch.int32):
        raise ValueError(f"a kernel cannot read {tensor.dtype} with the strides {tensor.stride()}")
    return tensor.data_ptr()


def sized(arguments: Sequence[Argument]) -> tuple[np.int64 | np.float32, ...]:
    return tuple(np.int64(value) if isinstance(value, int) else np.float32(value) for value in arguments)


class FusedPasses:
    """See twins.py for what each method computes."""

    def __init__(self, launch: Launch, threads: int = 256) -> None:
        self._launch, self._threads = launch, threads

    def _run(self, name: str, blocks: int, *arguments: Tensor | int | float | None) -> None:
        if blocks:
            values = [one if isinstance(one, (int, float)) else _address(one) for one in arguments]
            self._launch(name, min(blocks, _MAX_BLOCKS), self._threads, values)

    def _blocks(self, items: int) -> int:
        return -(-items // self._threads)

    def softmax_residual(
        self, product: Tensor, kept: Tensor | None, bias: Tensor, labels: Tensor, smoothing: float
    ) -> tuple[Tensor, Tensor]:
        problems, classes, rows = product.shape
        loss, residual = bias.new_empty((problems, rows)), torch.empty_like(product)
        arrays = (product, kept, bias.contiguous(), labels.contiguous(), loss, residual)
        name = f"softmax_residual_{_type_name(product)}"
        self._run(name, self._blocks(problems * rows), *arrays, problems, classes, rows, float(smoothing))
        return loss, residual

    def class_sums(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        problems, classes, rows = residual.shape
        gradient, curvature = residual.new_empty((2, problems, classes), dtype=torch.float32)
        lines = problems * classes
        self._run(f"class_sums_{_type_name(residual)}", lines, residual, gradient, curvature, lines, rows)
        return gradient, curvature

    def standardize(
        self,
        stored: Tensor,
        rows: Tensor,
        quantization: Quantization | None,
        center: Tensor,
        factor: Tensor,
        out: Tensor,
    ) -> None:
        codes = (
            (quantization.scale, quantization.offset, quantization.chunk_of_row)
            if quantization
            else [None] * 3
        )
        name = f"standardize_{_type_name(stored)}_{_type_name(out)}"
        self._run(name, len(rows), stored, rows.contiguous(), *codes, center, factor, out, *out.shape)

    def adamw_update(
        self, weights: Tensor, gradient: Tensor, first: Tensor, second: Tensor, step: AdamWStep
    ) -> None:
        keep, count = 1 - step.rate * step.weight_decay, weights.numel()
        rates = (1 - step.beta1, 1 - step.beta2, step.step_size, step.root_correction, step.epsilon)
        reals = [float(value) for value in (step.gradient_scale, keep, *rates)]
        self._run("adamw_update", self._blocks(count), weights, gradient, first, second, count, *reals)

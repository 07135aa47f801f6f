"""Faster matrix products for a backbone on a CPU, in two cases where torch's own are slow.

- `WidenedProducts` is for a half precision that the processor lacks, in which torch is many times slower.
- `OnednnLinear` is for linear layers in float32, on the processors where MKL, torch's choice, is slow.

Each is a torch function mode: while it is entered, it sees every torch call of its thread, and may run
something else instead.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from tunnelprobe.backbones.lazy_weights import LazyWeight
from tunnelprobe.backbones.scratch import scratch_copy
from tunnelprobe.kernels.products import ONEDNN_FROM, has_onednn, onednn_product

_PRODUCTS = {functional.linear, functional.conv1d, functional.conv2d, torch.addmm, torch.matmul, torch.bmm}
# oneDNN keeps code for each shape that it meets, so rows that vary in number are padded to a multiple of it.
_ROW_MULTIPLE = 32
_FEWEST_ROWS = 2 * _ROW_MULTIPLE  # a product with fewer is left to torch
_LARGE_MATRIX_VALUES = 1 << 20
_MOST_MATRICES_IN_HEAD = 3  # of a convolutional network, as in VGG


class WidenedProducts(TorchFunctionMode):
    """Under autocast, rounds a product's operands and result to half precision, but computes it in float32.

    A GPU's tensor cores do the same, so the features are that precision's, at nearly the speed of float32.
    """

    def __init__(self, dtype: torch.dtype = torch.float16) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in _PRODUCTS and LazyWeight in types:
            return NotImplemented  # the weight calls the function again, with its values
        if func not in _PRODUCTS or kwargs or not _is_autocast_to(self._dtype, args):
            return func(*args, **(kwargs or {}))
        rounded = [_widened(value.to(self._dtype)) if isinstance(value, Tensor) else value for value in args]
        with torch.autocast("cpu", enabled=False):
            return func(*rounded).to(self._dtype)


class OnednnLinear(TorchFunctionMode):
    """Hands large float32 calls of `linear` and `addmm` on a CPU to oneDNN."""

    def __init__(self, rows_vary: bool) -> None:
        """`rows_vary` says whether the number of rows differs from batch to batch, as it does for texts."""
        super().__init__()
        self._row_multiple = _ROW_MULTIPLE if rows_vary else 1

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func in _PRODUCTS and LazyWeight in types:
            return NotImplemented  # the weight calls the function again, with its values
        if func is functional.linear and not kwargs and _suits_onednn(*args):
            return self._linear(*args)
        if func is torch.addmm and not kwargs and len(args) == 3:
            bias, values, transposed = args  # GPT-2 and its relatives keep their weights transposed
            weight = transposed.t()
            if _suits_onednn(values, weight, bias):
                return self._linear(values, weight, bias)
        return func(*args, **(kwargs or {}))

    def _linear(self, values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return ... × outputs, for `values` of ... × inputs and a `weight` of outputs × inputs."""
        rows = values.flatten(0, -2)
        n_rows = len(rows)
        n_padding = -n_rows % self._row_multiple
        if n_padding:
            rows = torch.cat([rows, rows.new_zeros(n_padding, rows.shape[1])])
        return onednn_product(rows, weight.mT, bias)[:n_rows].reshape(*values.shape[:-1], -1)


def gains_from_onednn(module: nn.Module) -> bool:
    """Return whether `OnednnLinear` makes a model faster on this processor.

    Watching every call costs a small CNN up to 6%, which the few matrices of its head do not win back.
    """
    if not mkl_is_slow():
        return False
    n_matrices = sum(weight.ndim == 2 for weight in module.parameters())
    return n_matrices > _MOST_MATRICES_IN_HEAD


@cache
def mkl_is_slow() -> bool:
    """Return whether this is an AMD processor with AVX-512.

    With AVX2 alone, oneDNN's lead does not pay for the padding.
    """
    return has_onednn() and "AMD" in torch.cpu.get_capabilities()["cpu_name"]


def _widened(values: Tensor) -> Tensor:
    """Return an operand in float32. A large matrix, such as a weight, is kept out of the heap."""
    is_large_matrix = values.ndim == 2 and values.numel() >= _LARGE_MATRIX_VALUES and values.is_contiguous()
    return scratch_copy(values, torch.float32) if is_large_matrix and values.is_cpu else values.float()


def _is_autocast_to(dtype: torch.dtype, arguments: Sequence[object]) -> bool:
    """Return whether autocast would run a product of these arguments in this type.

    A model may turn autocast off for a step, and autocast leaves integers and float64 alone.
    """
    if not torch.is_autocast_enabled("cpu") or torch.get_autocast_dtype("cpu") != dtype:
        return False
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    return all(tensor.dtype in (torch.float32, dtype) for tensor in tensors)


def _suits_onednn(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """Return whether a linear layer is large and ordinary. Anything else, even an error, is left to torch."""
    if not all(_is_plain_float32(tensor) for tensor in (values, weight, bias) if tensor is not None):
        return False
    if torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    if weight.ndim != 2 or values.ndim < 2 or values.shape[-1] != weight.shape[1]:
        return False
    n_outputs, n_inputs = weight.shape
    if values.numel() < _FEWEST_ROWS * n_inputs or values.numel() * n_outputs < ONEDNN_FROM:
        return False
    if not weight.is_contiguous() and not weight.mT.is_contiguous():
        return False
    return bias is None or (bias.shape == (n_outputs,) and bias.is_contiguous())


def _is_plain_float32(tensor: Tensor) -> bool:
    """Return whether a tensor is a dense one of float32 on the CPU, and of no special class."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.dtype == torch.float32
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not tensor.is_nested
    )

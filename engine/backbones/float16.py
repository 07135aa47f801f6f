"""float16 products on a CPU, which torch computes many times slower than float32 on most processors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_PRODUCTS = {functional.linear, functional.conv1d, functional.conv2d, torch.addmm, torch.matmul, torch.bmm}


class WidenedProducts(TorchFunctionMode):
    """While it is entered, autocast's products round operands and result to float16, and sum in float32.

    A GPU's tensor cores do the same, so the features are those of float16, at nearly the speed of float32.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        tensors = [argument for argument in args if isinstance(argument, Tensor)]
        if func not in _PRODUCTS or kwargs or not _is_autocast_to_float16(tensors):
            return func(*args, **(kwargs or {}))
        rounded = [value.half().float() if isinstance(value, Tensor) else value for value in args]
        with torch.autocast("cpu", enabled=False):
            return func(*rounded).half()


def _is_autocast_to_float16(tensors: Sequence[Tensor]) -> bool:
    """A model may turn autocast off for a step, and autocast leaves integers and float64 alone."""
    return (
        torch.is_autocast_enabled("cpu")
        and torch.get_autocast_dtype("cpu") == torch.float16
        and all(tensor.dtype in (torch.float32, torch.float16) for tensor in tensors)
    )

"""A fitted probe as a torch layer. `load_probe`, `predict` and `export` all compute their outputs with it."""

import torch
from torch import Tensor, nn

from tunnelprobe.probes.store import Arrays, Record


class LinearProbe(nn.Linear):
    """A probe on raw pooled features: (..., width) to (..., outputs).

    Its bias may cancel features of a large mean, or add a target's large offset, and float32 would then lose
    the answer. So the sum is always taken in float64, with `bias_remainder` holding what `bias` rounds away.
    Logits are returned in the type of `weight`, and a regression's values in float64.
    """

    bias_remainder: Tensor

    def __init__(self, arrays: Arrays, record: Record, layer: str | None, dtype: torch.dtype) -> None:
        n_outputs, width = arrays["weight"].shape
        super().__init__(width, n_outputs, device="meta")  # which draws no random numbers
        exact_bias = torch.tensor(arrays["bias"], dtype=torch.float64)
        bias = exact_bias.to(dtype)
        self.weight = nn.Parameter(torch.tensor(arrays["weight"], dtype=dtype))
        self.bias = nn.Parameter(bias)
        # It is left out of the state dict, which therefore loads into a plain Linear.
        self.register_buffer("bias_remainder", exact_bias - bias.double(), persistent=False)
        self.classes: list[str] = list(record["classes"])
        self.task: str = record.get("task", "classes")
        self.layer = layer

    def rounded(self, dtype: torch.dtype) -> "LinearProbe":
        """Return a frozen copy with parameters of another type. Unlike `to`, it keeps the whole bias."""
        bias = self.bias.double() + self.bias_remainder.double()
        arrays = {"weight": self.weight.double().numpy(force=True), "bias": bias.numpy(force=True)}
        record = {"classes": self.classes, "task": self.task}
        return LinearProbe(arrays, record, self.layer, dtype).requires_grad_(False)

    def forward(self, features: Tensor) -> Tensor:
        bias = self.bias.double() + self.bias_remainder.double()
        outputs = nn.functional.linear(features.double(), self.weight.double(), bias)
        return outputs if self.task == "regression" else outputs.to(self.weight.dtype)

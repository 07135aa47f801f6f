"""The CUDA or CPU kernels behind their twins' signatures. How one is launched is left to the caller."""

from collections.abc import Callable, Sequence
from importlib.resources import files
from math import log
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from tunnelprobe.kernels.descent import BIAS, DescentState
from tunnelprobe.kernels.scoring import CLASS_MEASURES, TOP, Scored, score_classes
from tunnelprobe.kernels.twins import AdamWRule, Quantization, Sums, Targets

Argument = int | float  # an address or an index, in 64 bits; or a real, in 32
Launch = Callable[[str, int, int, Sequence[Argument]], None]  # name, blocks, threads a block, arguments

_MAX_BLOCKS = 65535
_NUMBERS = (int, float)
_UNREADABLE = (torch.float64, torch.int32)


def cuda_source() -> str:
    folder, names = files("tunnelprobe.kernels"), ("formats.h", "passes.cu", "descent.h", "typed.h")
    return "\n".join(folder.joinpath(name).read_text(encoding="utf-8") for name in names)


def _type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def address(tensor: Tensor | None) -> int:
    """Return where a kernel finds the tensor, which must be contiguous."""
    if tensor is None:
        return 0
    if not tensor.is_contiguous() or tensor.dtype in _UNREADABLE:
        raise ValueError(f"a kernel cannot read {tensor.dtype} with the strides {tensor.stride()}")
    return tensor.data_ptr()


def doubles(tensor: Tensor) -> Tensor:
    """For an argument that is meant to be float64; any other that is would be a mistake."""
    return tensor.view(torch.int64)


def sized(arguments: Sequence[Argument]) -> tuple[np.int64 | np.float32, ...]:
    return tuple(np.int64(value) if isinstance(value, int) else np.float32(value) for value in arguments)


class FusedPasses:
    """See twins.py for what each method computes."""

    def __init__(self, launch: Launch, threads: int = 128) -> None:
        self._launch, self._threads = launch, threads

    def _run(self, name: str, blocks: int, *arguments: Tensor | int | float | None) -> None:
        if blocks:
            values = [value if isinstance(value, _NUMBERS) else address(value) for value in arguments]
            self._launch(name, min(blocks, _MAX_BLOCKS), self._threads, values)

    def _blocks(self, items: int) -> int:
        return -(-items // self._threads)

    def softmax_residual(
        self,
        product: Tensor,
        kept: Tensor | None,
        bias: Tensor,
        targets: Targets,
        sums: Sums,
        scratch: Tensor,
    ) -> None:
        (matrices, columns, rows), kind = targets.weights.shape, _type_name(product)
        problems, classes = matrices * columns, product.shape[1] // columns
        arrays = (product, kept, bias, targets.labels, targets.weights, scratch)
        sizes = (problems, classes, rows, float(targets.smoothing))
        self._run(f"softmax_residual_{kind}", self._blocks(problems * rows), *arrays, *sizes)
        summed = (product, targets.weights, scratch, sums.classes, doubles(sums.totals))
        self._run(f"add_sums_{kind}", problems * (classes + 1), *summed, problems, classes, rows)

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
        name, padded = f"standardize_{_type_name(stored)}_{_type_name(out)}", out.numel() // len(rows)
        sizes = (len(rows), stored.shape[1], padded, *(out.shape[2:] or (1, padded)))
        self._run(name, len(rows), stored, rows.contiguous(), *codes, center, factor, out, *sizes)

    def adamw_update(
        self,
        weights: Tensor,
        gradient: Tensor,
        first: Tensor,
        second: Tensor,
        number: Tensor,
        rule: AdamWRule,
    ) -> None:
        keep, count = 1 - rule.rate * rule.weight_decay, weights.numel()
        reals = map(float, (rule.rate, keep, log(rule.beta1), log(rule.beta2), rule.epsilon))
        self._run(
            "adamw_update", self._blocks(count), weights, gradient, first, second, number, count, *reals
        )

    def _descent_arguments(self, descent: DescentState) -> Sequence[Tensor | int]:
        model = descent.model
        tensors = [doubles(tensor) if tensor.dtype == torch.float64 else tensor for tensor in descent.tensors]
        return [*tensors, model.values, model.anchors, model.turns, model.edges, *descent.sizes]

    def _run_descent(self, descent: DescentState, **blocks: int) -> None:
        arguments = self._descent_arguments(descent)
        for name, count in blocks.items():
            self._run(f"descent_{name}", count, *arguments)

    def advance_descent(self, descent: DescentState) -> None:
        problems, classes = descent.bias.shape
        self._run_descent(descent, measure=problems * classes, decide=problems, combine=problems * classes)

    def place_trial(self, descent: DescentState) -> None:
        problems, _, width = descent.weights.shape
        self._run_descent(descent, place=self._blocks(problems * (width + BIAS)))

    def score_classes(self, outputs: Tensor, labels: Tensor, probabilistic: bool) -> Scored:
        """A GPU sorts and searches well enough through torch."""
        return score_classes(outputs, labels, probabilistic)


class CpuPasses(FusedPasses):
    """A CPU also has products of its own, on features in tiles, and a scorer."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch)
        self._addresses: WeakKeyDictionary[DescentState, list[int]] = WeakKeyDictionary()

    def _descent_arguments(self, descent: DescentState) -> Sequence[int]:
        """A descent's tensors never move, and checking them takes longer than a small step does."""
        if descent not in self._addresses:
            arguments = super()._descent_arguments(descent)
            self._addresses[descent] = [arg if isinstance(arg, int) else address(arg) for arg in arguments]
        return self._addresses[descent]

    def run_tiled(self, name: str, *arguments: Tensor | int | float | None) -> None:
        self._run(f"tiled_{name}", 1, *arguments)

    def score_classes(self, outputs: Tensor, labels: Tensor, probabilistic: bool) -> Scored:
        problems, n_classes, rows = outputs.shape
        measures = torch.empty((problems, len(CLASS_MEASURES)), dtype=torch.float64)
        predicted = torch.empty((problems, rows), dtype=torch.int64)
        scores = torch.empty((problems, 1 if n_classes == 2 else n_classes, rows), dtype=torch.float32)
        losses = torch.empty((problems, rows), dtype=torch.float32)
        tops: list[Tensor | None] = [None] * 3
        if n_classes > TOP:
            tops[0] = torch.empty((problems, rows), dtype=torch.bool)
            tops[1] = torch.empty((problems, TOP, rows), dtype=torch.int64)
            tops[2] = torch.empty((problems, TOP, rows), dtype=torch.float32)
        results = (predicted, scores, losses, *tops, doubles(measures))
        sizes = (problems, n_classes, rows, int(probabilistic))
        self.run_tiled("score_classes", outputs.contiguous(), labels.contiguous(), *results, *sizes)
        return Scored(measures, predicted, scores, losses if probabilistic else None, *tops)

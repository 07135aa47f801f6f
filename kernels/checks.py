"""Kernels against their twins, on awkward sizes. Tests, `doctor` and a device's first use all run this."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from tunnelprobe.kernels import twins
from tunnelprobe.kernels.descent import BIAS, SCALARS, Curvature, DescentState
from tunnelprobe.kernels.fused import CpuPasses
from tunnelprobe.kernels.layouts import ALIGN, Block, StoredBlock, StoredMatrix, Tiled, aligned, best_layout

if TYPE_CHECKING:
    from tunnelprobe.kernels.dispatch import Passes

Case = Callable[["Passes"], tuple[Tensor, ...]]
_COLUMNS = 2


class _Draws:
    def __init__(self, device: torch.device) -> None:
        self.device, self._generator = device, torch.Generator().manual_seed(0)

    def normal(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self._generator).to(self.device)

    def integers(self, stop: int, *size: int) -> Tensor:
        return torch.randint(stop, size, generator=self._generator).to(self.device)

    def targets(self, matrices: int, classes: int, rows: int, smoothing: float) -> twins.Targets:
        weights = self.integers(3, matrices, _COLUMNS, rows) / rows
        return twins.Targets(self.integers(max(2, classes), *weights.shape), weights, smoothing)


def _softmax(draws: _Draws, shape: tuple[int, int, int], dtype: torch.dtype, keep: bool) -> Case:
    matrices, classes, rows = shape
    lines, targets = _COLUMNS * classes, draws.targets(*shape, 0 if keep else 0.1)
    bias, before = draws.normal(matrices, lines), draws.normal(matrices, lines, rows)
    # The largest overflow a plain exp.
    logits = (draws.normal(*before.shape) * torch.logspace(-1, 2, rows, device=draws.device)).to(dtype)

    def case(passes: "Passes") -> tuple[Tensor, ...]:
        product, kept = logits.clone(), before.clone()
        sums = twins.Sums.zeros(matrices, _COLUMNS, classes, draws.device)
        scratch = kept.new_empty(2 * targets.weights.numel())
        passes.softmax_residual(product, kept if keep else None, bias, targets, sums, scratch)
        return product * 256, kept, sums.classes.to(dtype), sums.totals

    return case


def _pass(draws: _Draws, shape: tuple[int, int, int]) -> Case:
    """A whole pass, and each product alone, in the best layout for float32."""
    (matrices, classes, rows), width = shape, 20 * shape[1]
    lines, rows, padded = _COLUMNS * classes, aligned(rows), aligned(width)
    stored, center = draws.normal(rows, width), draws.normal(matrices, width)
    weights, bias = draws.normal(matrices, lines, padded) / width, draws.normal(matrices, lines)
    targets, order = draws.targets(matrices, classes, rows, 0), draws.integers(rows, rows)

    def case(passes: "Passes") -> tuple[Tensor, ...]:
        layout = best_layout(passes, draws.device, torch.float32)
        block = layout.empty(matrices, rows, padded)
        sums = twins.Sums.zeros(matrices, _COLUMNS, classes, draws.device)
        for out, shift in zip(block, center, strict=True):
            passes.standardize(stored, order, None, shift, center[0], out)
        gradient, products, scores = weights.clone(), weights.clone(), layout.scores(block, weights)
        layout.evaluate(block, weights, bias, targets, sums, gradient)
        layout.add_product(scores / rows, block, products)
        gram = layout.gram([(block, targets.weights[:, :1].contiguous())], matrices, padded)
        return scores, products, gram.tril(), gradient, sums.classes, sums.totals

    return case


def _stored_pass(
    draws: _Draws, shape: tuple[int, int, int], stored_type: torch.dtype, dtype: torch.dtype
) -> Case:
    """A CPU's products in `dtype` with rows as they are stored. Each matrix is narrower than the last."""
    matrices, classes, rows = shape
    lines = _COLUMNS * classes
    widths = [90 + 10 * classes - 17 * number for number in range(matrices)]
    stored = [(3 + draws.normal(rows, width)).to(stored_type) for width in widths]
    order = draws.integers(rows, aligned(rows))
    center = 3 + draws.normal(matrices, widths[0]) / 9
    factor = draws.normal(matrices, widths[0])
    weights = draws.normal(matrices, lines, aligned(widths[0])) / widths[0]
    bias = draws.normal(matrices, lines)
    targets = draws.targets(matrices, classes, len(order), 0)
    room = 1 if dtype == torch.float32 else 100  # for rounding

    def case(passes: "Passes") -> tuple[Tensor, ...]:
        layout = best_layout(passes, draws.device, dtype if isinstance(passes, CpuPasses) else torch.float32)
        block: Block
        if isinstance(layout, Tiled):
            block = StoredBlock.of([StoredMatrix(values, None, order) for values in stored], center, factor)
            moments = layout.moments(block)
            block = layout.convert(block)
        else:
            block = layout.empty(matrices, len(order), weights.shape[2])
            moments = torch.zeros((2, matrices, weights.shape[2]), dtype=torch.float64)
            for number, (values, width) in enumerate(zip(stored, widths, strict=True)):
                scaling = (center[number, :width], factor[number, :width])
                passes.standardize(values, order, None, *scaling, block[number])
                centred = values[order].double() - scaling[0]
                moments[:, number, :width] = torch.stack([centred.sum(0), centred.square().sum(0)])
        sums = twins.Sums.zeros(matrices, _COLUMNS, classes, draws.device)
        gradient = weights.clone()
        layout.evaluate(block, weights, bias, targets, sums, gradient)
        scores = layout.scores(block, weights)
        products = weights.clone()
        layout.add_product(scores / rows, block, products)
        results = (scores, products, gradient, sums.classes, sums.totals[..., 0])
        return moments / rows, *(result / room for result in results)

    return case


def _rotation(draws: _Draws, matrices: int, classes: int) -> Case:
    basis = draws.normal(matrices, ALIGN, 3 * ALIGN) / 9
    lines = draws.normal(matrices, 3 * classes, ALIGN)
    active = torch.tensor([1, 0, 1]).repeat(matrices, 1)

    def case(passes: "Passes") -> tuple[Tensor, ...]:
        out = lines.new_zeros((*lines.shape[:2], basis.shape[2]))
        best_layout(passes, draws.device, torch.float32).rotation(basis)(lines, out, active, [slice(None)])
        return (out.unflatten(1, (3, -1))[:, ::2],)

    return case


def _scoring(draws: _Draws, problems: int, classes: int, rows: int, probabilistic: bool) -> Case:
    """Some labels are not known. Outputs that are not `probabilistic` are often tied."""
    outputs = 3 * draws.normal(problems, classes, rows)
    outputs = outputs if probabilistic else outputs.round()
    labels = draws.integers(classes + 1, problems, rows) - 1

    def case(passes: "Passes") -> tuple[Tensor, ...]:
        scored = passes.score_classes(outputs, labels, probabilistic)
        by_row = [scored.predicted, scored.losses, scored.in_top5]
        known = [values.float().where(labels >= 0, 0) for values in by_row if values is not None]
        lines = [values for values in (scored.scores, scored.top_scores) if values is not None]
        return scored.measures.nan_to_num(-1), *known, *lines

    return case


def _descent(draws: _Draws, problems: int, classes: int, width: int, rank: int, block: int) -> Case:
    """A turn of the ring on a quadratic. The first problem rests, and the second overshoots."""
    outer, lines = width * (rank < width), (problems, classes)
    basis = torch.linalg.qr(draws.normal(width, rank).cpu()).Q.mT.to(draws.device)
    turn = torch.linalg.qr(draws.normal(*lines, block, block).cpu()).Q.to(draws.device)
    anchors = draws.normal(*lines, rank + BIAS + outer) / width
    anchors[..., rank : rank + BIAS] = 0
    values, edges = 1 + draws.normal(*lines, rank).abs() / 9, 1 + draws.normal(problems, 2).abs() / 9
    model = Curvature(values, anchors, torch.stack([turn, turn.mT], dim=2), edges)
    target, stiffness = draws.normal(*lines, width + 1), 0.1 + draws.normal(problems, 1, width + 1).square()
    target -= (classes > 1) * target.mean(1, keepdim=True)
    settings = torch.tensor([0.1, 0, 99, 9, 0.5, 0.1]).repeat(problems, 1).to(draws.device)
    settings[1, 4] = 5

    def case(passes: "Passes") -> tuple[Tensor, ...]:
        state = DescentState.zeros(model, width)
        state.states[:, :6], state.active[1:] = settings, 1
        for _ in range(9):
            error = torch.cat([state.trial_weights, state.trial_bias.unsqueeze(2)], dim=2) - target
            slope = stiffness * error
            state.totals[:, 0] = (slope * error).sum((1, 2), dtype=torch.float64) / 2
            state.gradient.add_(slope[..., :-1])
            state.class_sums[..., 0], state.class_sums[..., 1] = slope[..., -1], 1
            state.inner.copy_(state.gradient @ basis.mT)
            passes.advance_descent(state)
            state.moved.copy_(state.inner @ basis)
            passes.place_trial(state)
        # Rounding grows from step to step, so it gets a hundred times the usual room.
        return state.weights / 100, state.bias / 100, state.states[:, : len(SCALARS) - 1].asinh() / 100

    return case


def cases(device: torch.device, shape: tuple[int, int, int] = (3, 7, 301)) -> Iterator[tuple[str, Case]]:
    """Named calls that cover every kernel. `shape` is (matrices, classes, rows)."""
    draws, (matrices, classes, rows) = _Draws(device), shape
    width, normal, integers = 5 * classes, draws.normal, draws.integers
    picked, center, factor = integers(rows, rows // 2), normal(width), normal(width)
    codes = twins.Quantization(normal(4, width).abs(), normal(4, width), integers(4, rows))
    features = normal(rows, width) * torch.logspace(-7, 3, width, device=device)  # with float16 subnormals
    state = [normal(*shape), normal(*shape), normal(*shape), normal(*shape).square()]

    def standardize(stored: Tensor, dtype: torch.dtype, passes: "Passes") -> tuple[Tensor, ...]:
        out = torch.empty((len(picked), width + 3), dtype=dtype, device=device)
        passes.standardize(
            stored, picked, codes if stored.dtype == torch.uint8 else None, center, factor, out
        )
        return (out,)

    def adamw(passes: "Passes") -> tuple[Tensor, ...]:
        weights, gradient, first, second = (tensor.clone() for tensor in state)
        number = torch.full((1,), 3, device=device)
        passes.adamw_update(weights, gradient, first, second, number, twins.AdamWRule(0.1, 0.5))
        return weights, gradient, first, second

    sources = {"uint8": integers(256, rows, width).byte(), "float16": features.half(), "float32": features}
    for name, dtype in (("float32", torch.float32), ("bfloat16", torch.bfloat16)):
        yield f"softmax_residual_{name}", _softmax(draws, shape, dtype, keep=True)
        yield f"softmax_residual_{name} (smoothed)", _softmax(draws, shape, dtype, keep=False)
        yield f"softmax_residual_{name} (two classes)", _softmax(draws, (matrices, 1, rows), dtype, keep=True)
        for source, stored in sources.items():
            yield f"standardize_{source}_{name}", partial(standardize, stored, dtype)
    yield "adamw_update", adamw
    yield "pass", _pass(draws, shape)
    yield "descent", _descent(draws, matrices + 2, classes, aligned(2 * width), ALIGN // 2, ALIGN // 4)
    yield "descent (two classes)", _descent(draws, matrices + 2, 1, ALIGN, ALIGN, 0)
    if device.type == "cpu":  # a GPU does all of these through torch
        yield (
            "pass (stored, two classes)",
            _stored_pass(draws, (matrices, 1, rows), torch.float16, torch.float32),
        )
        yield (
            "pass (stored, few lines)",
            _stored_pass(draws, (matrices, 5, rows), torch.float32, torch.float32),
        )
        yield "pass (stored)", _stored_pass(draws, shape, torch.float16, torch.float32)
        yield "pass (integers)", _stored_pass(draws, shape, torch.float16, torch.int16)
        yield "rotation", _rotation(draws, matrices, classes)
        yield "scoring", _scoring(draws, *shape, probabilistic=True)
        yield "scoring (ties)", _scoring(draws, *shape, probabilistic=False)
        yield "scoring (two classes)", _scoring(draws, matrices, 2, rows, probabilistic=True)


def disagreements(passes: "Passes", device: torch.device) -> list[str]:
    """The names of the kernels whose output differs from their twin's by more than rounding."""

    def agree(ours: Tensor, twin: Tensor) -> bool:
        rounding = 2**-7 if twin.dtype == torch.bfloat16 else 2e-5
        return ours.dtype == twin.dtype and torch.allclose(ours, twin, rtol=rounding, atol=2e-5)

    return [name for name, case in cases(device) if not all(map(agree, case(passes), case(twins)))]

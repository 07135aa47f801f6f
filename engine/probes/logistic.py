"""The default probe: choose a penalty, fit all of train with it, and read test once, at the end."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from tunnelprobe.devices import has_bfloat16
from tunnelprobe.kernels.dispatch import passes_for
from tunnelprobe.kernels.layouts import best_layout
from tunnelprobe.probes.batch import Batch
from tunnelprobe.probes.features import RowWeights
from tunnelprobe.probes.objective import split
from tunnelprobe.probes.optimizer import Goal, Optimizer
from tunnelprobe.probes.scoring import Affine, Columns, Solution, predict_linear
from tunnelprobe.probes.selection import Path, at_edge, choose_penalty, unselected_penalty
from tunnelprobe.probes.settings import LogisticOptions
from tunnelprobe.probes.span import find_span

TOLERANCE = 3e-4  # the estimated relative gap under which a probe counts as converged
_BFLOAT16_FROM = 2**17  # values in a matrix; below it the products are not what takes the time


def product_type(precision: str, n_rows: int, width: int, device: torch.device) -> torch.dtype:
    """On a CPU, only AMX's bfloat16 is chosen over the tiled float32 products."""
    automatic = precision == "auto" and n_rows * width >= _BFLOAT16_FROM and has_bfloat16(device)
    if automatic and best_layout(passes_for(device), device, torch.float32).skips_finished:
        automatic = bool(torch.cpu._is_amx_tile_supported())
    return torch.bfloat16 if automatic or precision == "bfloat16" else torch.float32


def _select_and_fit(optimizer: Optimizer, options: LogisticOptions) -> tuple[Tensor, Columns]:
    batch, folds = optimizer.batch, optimizer.batch.n_folds
    shape, all_rows = batch.folds.shape[:2], RowWeights.mean_over(batch, np.ones_like(batch.folds, bool))
    columns, passes = {}, np.zeros(shape)
    if folds:
        held = (batch.folds[:, :, None] == np.arange(folds)[:, None]).reshape(
            shape[0], -1, batch.n_rows("train")
        )
        optimizer.pose(RowWeights.mean_over(batch, ~held))
        choice = choose_penalty(optimizer, RowWeights(batch, "train", held.astype(np.float32)), options)
        passes = optimizer.passes.reshape(*shape, folds).sum(2)
        optimizer.pose(all_rows, like=slice(None, None, folds))
        start = choice.points.unflatten(1, (-1, folds)).mean(2)
    elif batch.n_rows("val"):
        optimizer.pose(all_rows)
        val = RowWeights(batch, "val", np.ones((*shape, batch.n_rows("val")), np.float32))
        choice = choose_penalty(optimizer, val, options)
        start = choice.points
    else:
        optimizer.pose(all_rows)
        choice, l2 = None, np.full(shape, unselected_penalty(options.grid))
        start = Path(optimizer, options.max_iterations).start_for(float(l2[0, 0]), l2 > 0)
    if choice is not None:
        l2 = choice.l2
        columns = {
            "val_accuracy": choice.accuracy,
            "l2_at_edge": np.vectorize(at_edge, excluded=[1])(l2, options.grid),
        }
    final = optimizer.finish(l2, start, Goal(TOLERANCE, options.max_iterations))
    columns |= {
        "l2": l2,
        "converged": final.gap <= TOLERANCE,
        "iterations": final.iterations.astype(np.int64),
        "objective": final.loss,
        "gap": final.gap,
        "passes": passes + optimizer.passes,
    }
    return final.points, {name: values.ravel().tolist() for name, values in columns.items()}


def solve_logistic(
    batch: Batch, options: LogisticOptions, kind: Callable[..., Optimizer] = Optimizer
) -> Solution:
    scaling = batch.measure_scaling()
    trace = (scaling.factor > 0).sum(1)  # live columns have unit variance
    span = find_span(batch, scaling) if batch.memory.in_span else None
    solved = (span.batch, span.batch.unscaled) if span else (batch, scaling)
    dtype = product_type(options.precision, batch.n_rows("train"), solved[0].width, batch.device)
    points, columns = _select_and_fit(kind(*solved, trace, dtype), options)
    if batch.n_classes == 2:
        points = torch.cat([torch.zeros_like(points), points], dim=2)
    weights, bias = split(points)
    weights = weights[..., : solved[0].width]
    affine = Affine(span.widen(weights) if span else weights, bias, scaling)
    return Solution(predict_linear(batch, "test", affine), columns, affine)

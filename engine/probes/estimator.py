"""The default probe through cuML's LogisticRegression, or any estimator with scikit-learn's interface.

cuML reports no convergence, so the result is judged by our own objective, as the logistic solver's is.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tunnelprobe.errors import InputError
from tunnelprobe.extras import require
from tunnelprobe.probes.batch import Batch, Features, PartName
from tunnelprobe.probes.lbfgs import Minimum, minimize
from tunnelprobe.probes.objective import Objective, join
from tunnelprobe.probes.options import LogisticOptions
from tunnelprobe.probes.preconditioner import measure_geometry
from tunnelprobe.probes.scoring import Solution
from tunnelprobe.probes.selection import TOLERANCE, select_and_fit
from tunnelprobe.probes.shelf import Shelf

_MOST_VALUES = 2**31 - 1  # cuML's matrix length is a 32-bit integer
_MOST_RANK = 1024
_GRADIENT_TOLERANCES = (1e-4, 1e-7)  # the estimator's default, and a second try if that falls short


@dataclass(frozen=True)
class EstimatorOptimizer:
    features: Features
    build: Callable[..., Any]  # takes C and tol

    def select(self, members: list[int]) -> "EstimatorOptimizer":
        return replace(self, features=self.features.select(members))

    def advance(self, l2: float) -> Tensor:
        members = range(len(self.features.batch))
        return torch.stack([self._fit(member, "fit", l2, _GRADIENT_TOLERANCES[0])[0] for member in members])

    def finish(self, l2: Tensor, start: Tensor | None) -> Minimum:
        batch = self.features.batch
        geometry = measure_geometry(self.features, min(batch.memory.max_rank, _MOST_RANK))
        objective, no_steps = Objective(self.features, "train", l2), torch.zeros_like(l2, dtype=torch.int64)
        fits: dict[int, tuple[Tensor, int]] = {}
        pending = list(range(len(batch)))
        for tolerance in _GRADIENT_TOLERANCES:
            fits |= {member: self._fit(member, "train", float(l2[member]), tolerance) for member in pending}
            points, iterations = zip(*fits.values(), strict=True)
            result = minimize(objective, geometry, torch.stack(points), TOLERANCE, limit=no_steps)
            pending = (result.gap > TOLERANCE).nonzero().flatten().tolist()
        return replace(result, iterations=torch.tensor(iterations))

    def _fit(self, member: int, part: PartName, l2: float, tolerance: float) -> tuple[Tensor, int]:
        blocks = [(block.features[member], block.labels[member]) for block in self.features.blocks(part)]
        rows, labels = (torch.cat(pieces) for pieces in zip(*blocks, strict=True))
        estimator = self.build(C=1 / (l2 * len(rows)), tol=tolerance).fit(_lent(rows), _lent(labels.int()))
        weights, bias = (torch.as_tensor(array).to(rows) for array in (estimator.coef_, estimator.intercept_))
        weights, bias = weights.reshape(-1, rows.shape[1]), bias.flatten()
        if len(weights) == 1:
            weights, bias = torch.cat([-weights, weights]) / 2, torch.cat([-bias, bias]) / 2
        return join(weights, bias), int(np.max(estimator.n_iter_))


def _lent(tensor: Tensor) -> Any:
    """The same memory as a NumPy or CuPy array."""
    if not tensor.is_cuda:
        return tensor.numpy()
    torch.cuda.synchronize(tensor.device)  # cuML works on a stream of its own
    return require("cupy", "--solver cuml").from_dlpack(tensor)


def solve_with_estimator(batch: Batch, options: LogisticOptions, estimator: Callable[..., Any]) -> Solution:
    values = batch.n_rows("train") * batch.width
    copy_bytes = 4 * values  # the blocks of one problem, side by side
    if values > _MOST_VALUES or 2 * copy_bytes > batch.memory.spare_bytes:
        raise InputError(
            f"{batch.problems[0].name} is too large for --solver cuml, which needs the whole layer in memory "
            "and under 2³¹ values. Use --solver logistic, which streams."
        )
    features = Features(batch, batch.standardization, shelf=Shelf(batch.memory.spare_bytes - copy_bytes))
    build = partial(estimator, max_iter=options.max_iterations)
    return select_and_fit(EstimatorOptimizer(features, build), options.grid)


def solve_cuml(batch: Batch, options: LogisticOptions) -> Solution:
    estimator = partial(require("cuml", "--solver cuml").LogisticRegression, output_type="numpy")
    with require("cupy", "--solver cuml").cuda.Device(batch.device.index):
        return solve_with_estimator(batch, options, estimator)

"""Ridge regression on one-hot targets, for every penalty from one eigendecomposition.

    mean ‖target − prediction‖² / 2 + (l2 / 2) · ‖W‖²,  with a free bias

scikit-learn's `alpha` is `l2 · n`. The arithmetic is float64: leaving a row out divides by one minus its
leverage, which is close to zero where there are more features than rows.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from tunnelprobe.probes.batch import Batch, Features
from tunnelprobe.probes.options import WIDEST_GRID, RidgeOptions
from tunnelprobe.probes.scoring import Affine, Solution, predict_linear
from tunnelprobe.probes.selection import at_edge, unselected_penalty
from tunnelprobe.probes.shelf import Shelf
from tunnelprobe.probes.spectrum import symmetric_eigen


def _one_hot(labels: Tensor, n_classes: int) -> Tensor:
    targets = labels.new_zeros((len(labels), n_classes, labels.shape[1]), dtype=torch.float64)
    return targets.scatter_(1, labels.unsqueeze(1), 1)


class _Factors:
    """The covariance's eigenvalues and vectors, and the targets' covariance with each vector."""

    def __init__(self, features: Features) -> None:
        batch = features.batch
        n_rows, width = batch.n_rows("train"), batch.width
        wide = n_rows <= width
        zeros = torch.zeros((), dtype=torch.float64, device=batch.device).new_zeros
        gram = zeros((len(batch), 0 if wide else width, width))
        cross, counts = zeros((len(batch), batch.n_classes, width)), zeros((len(batch), batch.n_classes))
        pieces = []
        for block in features.blocks("train"):
            rows, targets = block.features.double(), _one_hot(block.labels, batch.n_classes)
            cross.baddbmm_(targets, rows)
            counts += targets.sum(2)
            if wide:
                pieces.append(rows)
            else:
                gram.baddbmm_(rows.mT, rows, alpha=1 / n_rows)
        # Standardising in float32 leaves a small mean.
        self.shares, self.mean = counts / n_rows, cross.sum(1, keepdim=True) / n_rows
        if wide:  # the rows' Gram matrix is the smaller one, and has the same eigenvalues
            rows = torch.cat(pieces, dim=1).sub_(self.mean)
            del pieces
            self.values, left = symmetric_eigen(rows @ rows.mT / n_rows)
            real = self.values > 1e-13 * self.values[:, -1:]
            self.vectors = rows.mT @ (
                left * torch.where(real, (n_rows * self.values).rsqrt(), 0).unsqueeze(1)
            )
        else:
            self.values, self.vectors = symmetric_eigen(gram.baddbmm_(self.mean.mT, self.mean, alpha=-1))
        self.cross = (cross / n_rows - self.shares.unsqueeze(2) * self.mean) @ self.vectors


def _validation_scores(
    features: Features, factors: _Factors, grid: tuple[float, ...], leave_out: bool
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """For each block and penalty: the penalty's place, and the hits and squared error of each problem."""
    batch = features.batch
    for block in features.blocks("train" if leave_out else "held"):
        rotated = factors.vectors.mT @ block.features.double().sub_(factors.mean).mT
        targets, squares = _one_hot(block.labels, batch.n_classes), rotated.square()
        for place, l2 in enumerate(grid):
            gain = (factors.values + l2).reciprocal().unsqueeze(1)
            errors = torch.baddbmm(factors.shares.unsqueeze(2), factors.cross * gain, rotated).sub_(targets)
            if leave_out:
                errors /= 1 - (1 + gain @ squares) / batch.n_rows("train")
            hits = ((targets + errors).max(1).indices == block.labels).sum(1)
            yield place, hits, errors.square_().sum((1, 2))


def solve_ridge(batch: Batch, options: RidgeOptions) -> Solution:
    features = Features(batch, batch.standardization, shelf=Shelf(batch.memory.spare_bytes))
    factors, grid = _Factors(features), options.grid or WIDEST_GRID
    columns: dict[str, list[float] | list[int] | list[bool]] = {"converged": [True] * len(batch)}
    if batch.n_rows("held"):
        hits, errors = factors.values.new_zeros((2, len(batch), len(grid)))
        for place, block_hits, block_errors in _validation_scores(features, factors, grid, batch.holds_out):
            hits[:, place] += block_hits
            errors[:, place] += block_errors
        most = hits.amax(1, keepdim=True)
        penalties = [grid[place] for place in errors.where(hits == most, torch.inf).argmin(1).tolist()]
        columns["val_accuracy"] = (
            most.flatten() / batch.n_rows("train" if batch.holds_out else "held")
        ).tolist()
        columns["l2_at_edge"] = [at_edge(l2, options.grid) for l2 in penalties]
    else:
        penalties = [unselected_penalty(options.grid)] * len(batch)
    damped = factors.values + factors.values.new_tensor(penalties).unsqueeze(1)
    weights = (factors.cross / damped.unsqueeze(1)) @ factors.vectors.mT
    weights, bias = weights.float(), (factors.shares - (weights * factors.mean).sum(2)).float()
    test = predict_linear(features, "test", weights, bias)
    return Solution(test, columns | {"l2": penalties}, Affine(weights, bias, features.scaling))

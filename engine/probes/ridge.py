"""Ridge regression on one-hot targets, for every penalty from one eigendecomposition.

    mean ‖target − prediction‖² / 2 + (l2 / 2) · ‖W‖²,  with a free bias

scikit-learn's `alpha` is `l2 · n`. The arithmetic is float64: leaving a row out divides by one minus its
leverage, which is close to zero where there are more features than rows. Copies of a row leave with it, which
multiplies the leverage by their number.
"""

import numpy as np
import torch
from scipy.sparse import csr_array
from torch import Tensor

from tunnelprobe.devices import to_device, to_host
from tunnelprobe.probes.batch import Batch, Split
from tunnelprobe.probes.sampling import Indices
from tunnelprobe.probes.scoring import Affine, Columns, Solution, predict_linear
from tunnelprobe.probes.selection import at_edge, unselected_penalty
from tunnelprobe.probes.settings import WIDEST_GRID, RidgeOptions
from tunnelprobe.probes.spectrum import symmetric_eigen


def _one_hot(labels: Tensor, n_classes: int) -> Tensor:
    targets = labels.new_zeros((len(labels), n_classes, labels.shape[1]), dtype=torch.float64)
    return targets.scatter_(1, labels.unsqueeze(1), 1)


class _Factors:
    """The covariance's eigenvalues and vectors, and the targets' covariance with each vector."""

    def __init__(self, batch: Batch) -> None:
        n_rows, width = batch.n_rows("train"), batch.width
        self.scaling, wide = batch.measure_scaling(), n_rows <= width
        zeros = torch.zeros((), dtype=torch.float64, device=batch.device).new_zeros
        gram = zeros((len(batch), 0 if wide else width, width))
        cross, counts = zeros((len(batch), batch.n_classes, width)), zeros((len(batch), batch.n_classes))
        pieces = []
        for block, labels in batch.blocks("train", self.scaling):
            rows, targets = block.double(), _one_hot(labels, batch.n_classes)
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


class _Copies:
    """Rows that are left out together: how many each has, and their mean target."""

    def __init__(self, batch: Batch) -> None:
        self._batch, self._tables = batch, []
        for matrix in batch.matrices:
            original, labels = matrix.samples[0].original, matrix.parts["train"].labels
            shape = len(labels), batch.n_classes
            self._tables.append((csr_array((np.ones(len(labels)), (original, labels)), shape), original))

    def at(self, places: Indices) -> tuple[Tensor, Tensor]:
        votes = np.stack([table[original[places]].toarray() for table, original in self._tables])
        targets = to_device(votes, self._batch.device).mT
        counts = targets.sum(1, keepdim=True)
        return counts, targets / counts


def _validation_scores(batch: Batch, factors: _Factors, grid: tuple[float, ...]) -> tuple[Tensor, Tensor]:
    """The hits and the squared error of each problem and penalty: on val, or else leaving each row out."""
    split: Split = "val" if batch.n_rows("val") else "train"
    copies, (hits, errors) = _Copies(batch), factors.values.new_zeros((2, len(batch), len(grid)))
    for places, (block, labels) in zip(batch.spans(split), batch.blocks(split, factors.scaling), strict=True):
        rotated = factors.vectors.mT @ block.double().sub_(factors.mean).mT
        targets, squares = _one_hot(labels, batch.n_classes), rotated.square()
        counts, shared = copies.at(places) if split == "train" else (0, targets)
        for place, l2 in enumerate(grid):
            gain = (factors.values + l2).reciprocal().unsqueeze(1)
            scores = torch.baddbmm(factors.shares.unsqueeze(2), factors.cross * gain, rotated)
            leverage = counts * (1 + gain @ squares) / batch.n_rows("train")
            scores.sub_(shared).div_(1 - leverage).add_(shared)
            hits[:, place] += (scores.max(1).indices == labels).sum(1)
            errors[:, place] += scores.sub_(targets).square_().sum((1, 2))
    return hits, errors


def solve_ridge(batch: Batch, options: RidgeOptions) -> Solution:
    factors, grid = _Factors(batch), options.grid or WIDEST_GRID
    columns: Columns = {"converged": [True] * len(batch)}
    if batch.n_folds or batch.n_rows("val"):
        hits, errors = to_host(*_validation_scores(batch, factors, grid))
        accuracy = hits / (batch.n_rows("val") or batch.n_rows("train"))
        best = accuracy.max(1, keepdims=True)
        penalties = [grid[place] for place in np.where(accuracy == best, errors, np.inf).argmin(1)]
        columns["val_accuracy"] = best.ravel().tolist()
        columns["l2_at_edge"] = [at_edge(l2, options.grid) for l2 in penalties]
    else:
        penalties = [unselected_penalty(options.grid)] * len(batch)
    damped = factors.values + to_device(np.array(penalties), batch.device).unsqueeze(1)
    weights = (factors.cross / damped.unsqueeze(1)) @ factors.vectors.mT
    bias = factors.shares - (weights * factors.mean).sum(2)
    affine = Affine(weights.float(), bias.float(), factors.scaling)
    return Solution(predict_linear(batch, "test", affine), columns | {"l2": penalties}, affine)

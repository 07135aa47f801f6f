"""The leading eigenvectors of the features' covariance over train, which all of a matrix's problems share."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tunnelprobe.devices import to_device
from tunnelprobe.kernels.products import multiply
from tunnelprobe.probes.features import Features, RowWeights, Weighted


@dataclass(frozen=True)
class Spectrum:
    values: Tensor  # (matrices, rank), descending
    vectors: Tensor  # (matrices, rank, padded width)
    rest: Tensor  # (matrices,): the mean of the eigenvalues left out

    @property
    def rank(self) -> int:
        return self.values.shape[1]

    @property
    def complete(self) -> bool:
        return self.rank == self.vectors.shape[2]


def complete_spectrum(features: Features, everything: RowWeights) -> Spectrum:
    """`everything` weighs rows evenly. Give float32 features: bfloat16 would bury small eigenvalues."""
    blocks = ((features[block], block.targets.weights) for block in everything)
    values, vectors = symmetric_eigen(
        features.layout.gram(blocks, len(features.batch.matrices), features.width)
    )
    return Spectrum(values.flip(1), vectors.mT.flip(1).contiguous(), values.new_zeros(len(values)))


def sketch_spectrum(features: Features, blocks: Iterable[Weighted], rank: int, trace: Tensor) -> Spectrum:
    """Return a one-pass Nyström sketch, from `blocks` whose weights are even and sum to 1."""
    batch, layout, n_rows = features.batch, features.layout, features.batch.n_rows("train")
    # Rows of the data lean towards the leading eigenvectors, which is worth half a power iteration.
    picked = batch.gather("train", np.linspace(0, n_rows - 1, rank).astype(np.int64), features.scaling)
    probes = pad(picked, (0, features.width - batch.width)).double()
    probes = _orthonormal(probes).float().contiguous()
    image, core = torch.zeros_like(probes), probes.new_zeros((len(probes), rank, rank))
    for block in blocks:
        rows = features[block]
        projected = layout.scores(rows, probes)
        weighted = projected * block.targets.weights
        layout.add_product(weighted, rows, image)
        core += multiply(weighted, projected.mT)
    # covariance ≈ imageᵀ · core⁻¹ · image = rootᵀ · root
    root = _orthonormal(image.double(), core.double(), 1e-6 if layout.dtype == torch.float32 else 1e-3)
    values, rotation = (part.flip(-1) for part in symmetric_eigen(root @ root.mT))
    scale = torch.where(values > 1e-9 * values[:, :1], values.rsqrt(), 0)  # the others are only rounding
    n_others = to_device(np.maximum(1, np.array(batch.widths) - rank), batch.device)
    rest = (trace - values.sum(1)).clamp_min(0) / n_others
    return Spectrum(values.float(), ((rotation * scale.unsqueeze(1)).mT @ root).float(), rest.float())


def _orthonormal(rows: Tensor, gram: Tensor | None = None, noise: float = 1e-12) -> Tensor:
    """`L⁻¹ · rows`, where L Lᵀ is their Gram matrix or another. What is under its `noise` is damped."""
    gram = rows @ rows.mT if gram is None else gram
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal.add_(noise * diagonal.amax(1, keepdim=True) + 1e-30)
    root = torch.linalg.cholesky_ex(gram).L
    if rows.is_cpu:  # its library multiplies several times faster than it solves
        return _solved(root, torch.eye(root.shape[1], dtype=root.dtype)) @ rows
    return _solved(root, rows)


def _solved(lower: Tensor, rows: Tensor) -> Tensor:
    solved: Tensor = torch.linalg.solve_triangular(lower, rows, upper=False)
    return solved


def symmetric_eigen(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Of the lower triangle: eigenvalues, ascending and never negative, and eigenvectors as columns."""
    try:
        values, vectors = torch.linalg.eigh(matrix)
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        # float32 can fail to converge on many repeated eigenvalues.
        values, vectors = (part.to(matrix.dtype) for part in torch.linalg.eigh(matrix.double()))
    return values.clamp_min(0), vectors

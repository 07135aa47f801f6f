"""The leading eigenvectors of the features' covariance, which every penalty's preconditioner shares."""

from dataclasses import dataclass

import torch
from torch import Tensor

from tunnelprobe.kernels.products import multiply
from tunnelprobe.probes.batch import Features, Part


@dataclass(frozen=True)
class Spectrum:
    values: Tensor  # (problems, rank), ascending
    vectors: Tensor  # (problems, rank, width)
    rest: Tensor  # (problems,): the mean of the eigenvalues left out

    @property
    def rank(self) -> int:
        return self.values.shape[1]

    @property
    def complete(self) -> bool:
        return self.rank == self.vectors.shape[2]

    def select(self, members: list[int]) -> "Spectrum":
        return Spectrum(self.values[members], self.vectors[members], self.rest[members])


def find_spectrum(features: Features, rank: int) -> Spectrum:
    """Over the fit rows: exact if `rank` is the width, and else a one-pass Nyström sketch."""
    return _exact(features) if rank >= features.batch.width else _sketched(features, rank)


def _exact(features: Features) -> Spectrum:
    batch = features.batch
    gram = torch.zeros((len(batch), batch.width, batch.width), device=batch.device)
    for block in features.blocks("fit"):
        rows = block.features.float()  # a bfloat16 result would bury the small eigenvalues
        gram.add_(multiply(rows.mT, rows), alpha=1 / batch.n_rows("fit"))
    values, vectors = symmetric_eigen(gram)
    return Spectrum(values, vectors.mT.contiguous(), values.new_zeros(len(batch)))


def _sketched(features: Features, rank: int) -> Spectrum:
    batch, n_rows = features.batch, features.batch.n_rows("fit")
    # Rows of the data lean towards the leading eigenvectors, which is worth half a power iteration.
    places = torch.linspace(0, n_rows - 1, min(rank, n_rows), dtype=torch.float64).long().numpy()
    whole = [problem.parts["fit"] for problem in batch.problems]
    picked = [Part(part.reader, part.rows[places], part.labels[places]) for part in whole]
    probes = torch.linalg.qr(batch.gather(picked, features.scaling, torch.float32)[0].mT).Q.mT
    image, core = torch.zeros_like(probes), probes.new_zeros((len(batch), len(places), len(places)))
    probes = probes.to(features.dtype).contiguous()
    for block in features.blocks("fit"):
        projected = multiply(probes, block.features.mT)
        image += multiply(projected, block.features)
        projected = projected.float()
        core += multiply(projected, projected.mT)
    # covariance ≈ imageᵀ · core⁻¹ · image / n = rootᵀ · root
    root = _whitened(image, *symmetric_eigen(core)) / n_rows**0.5
    values, rotation = symmetric_eigen(root.double() @ root.double().mT)
    vectors = _whitened(root.double(), values, rotation).float()
    live = (features.scaling.factor > 0).sum(1)  # the trace, since live columns have unit variance
    rest = (live - values.sum(1)).clamp_min(0) / (batch.width - len(places))
    return Spectrum(values.float(), vectors, rest.float() * (len(places) < n_rows))


def _whitened(rows: Tensor, values: Tensor, vectors: Tensor) -> Tensor:
    """`values^(-1/2) · vectorsᵀ · rows`, with zeros for the directions that are only rounding."""
    scale = torch.where(values > 1e-6 * values[:, -1:], values.rsqrt(), 0)
    return (vectors * scale.unsqueeze(1)).mT @ rows


def symmetric_eigen(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues, ascending and never negative, and eigenvectors as columns."""
    try:
        values, vectors = torch.linalg.eigh(matrix)
    except RuntimeError:  # float32 can fail to converge on many repeated eigenvalues
        values, vectors = (part.to(matrix.dtype) for part in torch.linalg.eigh(matrix.double()))
    return values.clamp_min(0), vectors

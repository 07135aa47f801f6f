"""Problems with fewer rows than features, in the span of those rows, where the penalty keeps their optimum.

With X Xᵀ = L Lᵀ, the rows of L are those of X in the orthonormal basis L⁻¹ X, so the problem is the same.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tunnelprobe.probes.batch import Batch, Part, Scaling
from tunnelprobe.probes.reader import StoredRows

_JITTER = 1e-10  # of a row's squared norm; centred rows, and copies, are not independent
_BAND_ROWS = 128


@dataclass(frozen=True)
class Span:
    batch: Batch  # with the coordinates of train and val as its features
    rows: Tensor  # X
    root: Tensor  # L

    def widen(self, weights: Tensor) -> Tensor:
        """Weights on the coordinates, as weights on the features."""
        shares: Tensor = torch.linalg.solve_triangular(self.root, weights.double(), upper=False, left=False)
        return (shares @ self.rows).float()


def _lower_gram(rows: Tensor) -> Tensor:
    """Return at least the lower triangle of `rows @ rowsᵀ`, which is all that its factorisation reads."""
    n_rows = rows.shape[1]
    gram = rows.new_zeros((len(rows), n_rows, n_rows))
    for start in range(0, n_rows, _BAND_ROWS):
        stop = start + _BAND_ROWS
        gram[:, start:stop, :stop] = rows[:, start:stop] @ rows[:, :stop].mT
    return gram


def find_span(batch: Batch, scaling: Scaling) -> Span:
    """In float64, since the Gram matrix squares the features' condition."""
    rows = batch.gather("train", np.arange(batch.n_rows("train")), scaling).double()
    gram = _lower_gram(rows) if rows.is_cpu else rows @ rows.mT
    gram.diagonal(dim1=1, dim2=2).add_(_JITTER * batch.width)
    root = torch.linalg.cholesky_ex(gram).L
    coordinates: dict[str, Tensor] = {"train": root.float().contiguous()}
    if batch.n_rows("val"):
        products = (rows @ block.double().mT for _, block in batch.blocks("val", scaling))
        solved = [torch.linalg.solve_triangular(root, one, upper=False).mT.float() for one in products]
        coordinates["val"] = torch.cat(solved, dim=1).contiguous()
    matrices = []
    for index, matrix in enumerate(batch.matrices):
        parts = {
            split: Part(StoredRows(values[index]), np.arange(values.shape[1]), matrix.parts[split].labels)
            for split, values in coordinates.items()
        }
        matrices.append(replace(matrix, parts=parts))
    return Span(replace(batch, matrices=matrices), rows, root)

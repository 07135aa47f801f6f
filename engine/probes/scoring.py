"""What a solver hands back, and how its held-out outputs are judged.

Outputs are (matrices, columns, classes, rows), where a column is one label of one probe.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tunnelprobe.kernels.products import multiply
from tunnelprobe.probes.batch import Aim, Batch, Scaling, padded
from tunnelprobe.scores import Array, Predictions, predict

Columns = dict[str, list[Any]]  # a value per probe, for some of the table's columns


@dataclass(frozen=True)
class Affine:
    """Outputs are `weights @ scaled features + bias`, with the classes of a matrix's columns side by side."""

    weights: Tensor
    bias: Tensor
    scaling: Scaling

    def on_raw_features(self) -> tuple[Tensor, Tensor]:
        """The same map with the scaling folded in. The bias is float64, as it may cancel a large mean."""
        weights = (self.weights * self.scaling.factor.unsqueeze(1)).float()
        return weights, self.bias - (weights.double() * self.scaling.center.unsqueeze(1)).sum(2)

    def outputs(self, batch: Batch, part: str) -> Tensor:
        weights, bias = self.weights.contiguous(), self.bias.unsqueeze(2)
        n_rows = batch.n_rows(part)
        stored = batch.stored_block(part, padded(np.arange(n_rows)), self.scaling)
        if batch.tiled is not None and stored is not None:
            products = batch.tiled.scores(stored, pad(weights, (0, stored.width - batch.width)))
            outputs = products[..., :n_rows] + bias
        else:
            blocks = [multiply(weights, rows.mT).add_(bias) for _, rows in batch.blocks(part, self.scaling)]
            outputs = torch.cat(blocks, dim=2) if blocks[1:] else blocks[0]
        return outputs.view(len(outputs), -1, batch.n_classes, outputs.shape[2])


@dataclass(frozen=True)
class Solution:
    """A solver's result for a batch. `tests` has the outputs for each part that it was asked about."""

    tests: dict[str, Tensor]
    columns: Columns
    affine: Affine | None = None
    probabilistic: bool = True  # whether outputs for classes are logits


def linear_solution(
    batch: Batch, affine: Affine, columns: Columns, *, probabilistic: bool = True
) -> Solution:
    return Solution(
        {part: affine.outputs(batch, part) for part in batch.tests}, columns, affine, probabilistic
    )


def condensed(aim: Aim, outputs: Tensor) -> Tensor:
    """As little of held-out outputs as `judge` needs."""
    return outputs.max(2, keepdim=True).indices if aim.judged_by_winner else outputs.float()


def judge(aim: Aim, outputs: Array, labels: Array, *, probabilistic: bool = True) -> Columns:
    """Each probe's `val_score` and `val_accuracy`, on the rows whose `labels` are known."""
    columns: Columns = {"val_score": [], "val_accuracy": []}
    labels = labels.reshape(-1, aim.n_labels, labels.shape[-1])
    for own, truth in zip(
        outputs.reshape(len(labels), aim.n_labels, *outputs.shape[2:]), labels, strict=True
    ):
        if np.issubdtype(own.dtype, np.integer):
            found = Predictions(aim.task, truth, own[:, 0])
        else:
            found = predict(aim.task, truth, own, probabilistic=probabilistic)
        columns["val_score"].append(found.score(aim.score))
        columns["val_accuracy"].append(found.score("accuracy"))
    return columns

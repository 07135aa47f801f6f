"""The default probe's objective and its gradient, in one pass over the rows.

    weighted mean cross-entropy + (l2 / 2) · ‖W‖²,  with a free bias

Points are (matrices, columns, lines, width + 1): the weights, then the bias. With two classes there is one
line, the W of binary logistic regression, so that scikit-learn's `C` is always `1 / (l2 · n)`.
"""

import torch
from torch import Tensor

from tunnelprobe.kernels.twins import Sums
from tunnelprobe.probes.features import Features, RowWeights
from tunnelprobe.probes.shelf import Shelf


def split(points: Tensor) -> tuple[Tensor, Tensor]:
    """The weights (matrices, lines, width) and the bias (matrices, lines), with the columns side by side."""
    return points[..., :-1].flatten(1, 2).contiguous(), points[..., -1].flatten(1).contiguous()


def measure(
    features: Features,
    rows: RowWeights,
    points: Tensor,
    gradient: Tensor | None = None,
    active: Tensor | None = None,
) -> Sums:
    """The loss's sums, on float32 logits, since bfloat16 ones would tie. Adds to any `gradient`."""
    (weights, bias), (matrices, columns, lines) = split(points), points.shape[:3]
    sums = Sums.zeros(matrices, columns, lines, points.device)
    for block in rows:
        features.layout.evaluate(features[block], weights, bias, block.targets, sums, gradient, active=active)
    return sums


class Objective:
    """Passes that read the weights and the bias, and add to the gradient and the sums, all in place.

    bfloat16 rounds a product in proportion to its size, so we multiply by the change of the weights and add
    that to float32 logits. The error then shrinks with the steps.
    """

    def __init__(
        self,
        features: Features,
        rows: RowWeights,
        weights: Tensor,
        bias: Tensor,
        gradient: Tensor,
        sums: Sums,
    ) -> None:
        self.features, self._rows, self._place = features, rows, (weights, bias, gradient)
        self._sums, memory = sums, features.batch.memory
        self._logits, self.carried = Shelf(memory.logit_bytes, memory.disk_bytes // 4), []
        if features.layout.dtype == torch.bfloat16:
            self.carried = [torch.zeros_like(weights), torch.empty_like(weights, dtype=torch.bfloat16)]
            for block in rows:
                self._logits.put(block.key, bias.new_zeros((*bias.shape, block.places.shape[1])))
                if self._logits.holds(block.key):
                    self.carried.append(self._logits.get(block.key))  # type: ignore[arg-type]

    @property
    def stays(self) -> bool:
        """Whether every pass reads the same memory, and allocates none."""
        kept = not self.carried or all(self._logits.holds(block.key) for block in self._rows)
        return kept and self.features.stay(self._rows)

    def __call__(self, active: Tensor, runs: tuple[slice, ...]) -> None:
        """`runs` are of the matrices that have an `active` problem, or more."""
        weights, bias, gradient = self._place
        if self.carried:
            applied, change = self.carried[:2]
            for run in runs:
                applied[run].add_(torch.sub(weights[run], applied[run], out=change[run]))
        layout = self.features.layout
        for block in self._rows:
            rows = self.features[block]
            if layout.skips_finished:
                layout.evaluate(rows, weights, bias, block.targets, self._sums, gradient, active=active)
                continue
            kept = self._logits.get(block.key)
            factors = weights if not self.carried else applied.bfloat16() if kept is None else change
            for run in runs:
                layout.evaluate(
                    rows[run],
                    factors[run],
                    bias[run],
                    block.targets[run],
                    self._sums[run],
                    gradient[run],
                    kept=None if kept is None else kept[run],
                    active=active[run],
                )

"""The default probe: multinomial logistic regression along a warm-started path of penalties."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tunnelprobe.devices import has_bfloat16
from tunnelprobe.probes.batch import Batch, Features, PartName, Scaling
from tunnelprobe.probes.lbfgs import Minimum, minimize
from tunnelprobe.probes.memory import FIRST_RANK
from tunnelprobe.probes.objective import Objective, join
from tunnelprobe.probes.options import DEFAULT_GRID, LogisticOptions
from tunnelprobe.probes.preconditioner import Geometry, measure_geometry
from tunnelprobe.probes.scoring import Solution
from tunnelprobe.probes.selection import SELECTION_TOLERANCE, TOLERANCE, select_and_fit
from tunnelprobe.probes.shelf import Shelf
from tunnelprobe.probes.spectrum import find_spectrum

_BFLOAT16_FROM = 2**17  # values in a problem; below it the products are not what takes the time
_BFLOAT16_DOWN_TO = 5e-5  # of the penalty
# Stiffness above which a wider basis saves iterations, and above which the gap estimate needs one.
_STIFF, _TOO_STIFF = 4, 30


def product_type(precision: str, n_rows: int, width: int, device: torch.device) -> torch.dtype:
    automatic = precision == "auto" and n_rows * width >= _BFLOAT16_FROM and has_bfloat16(device)
    return torch.bfloat16 if automatic or precision == "bfloat16" else torch.float32


def first_rank(batch: Batch) -> int:
    return batch.width if batch.width <= min(2 * FIRST_RANK, batch.memory.max_rank) else FIRST_RANK


def _shelved(batch: Batch, scaling: Scaling, dtype: torch.dtype) -> Features:
    return Features(batch, scaling, dtype, Shelf(batch.memory.spare_bytes, batch.memory.disk_bytes))


@dataclass
class LbfgsOptimizer:
    features: Features
    geometry: Geometry
    max_iterations: int
    passes: Tensor  # over train, for each problem of the whole batch
    places: Tensor  # of these problems in the whole batch
    path: list[tuple[float, Tensor]] = field(default_factory=list)  # the last two penalties and their points

    def select(self, members: list[int]) -> "LbfgsOptimizer":
        path = [(l2, point[members]) for l2, point in self.path]
        return LbfgsOptimizer(
            self.features.select(members),
            self.geometry.select(members),
            self.max_iterations,
            self.passes,
            self.places[members],
            path,
        )

    def advance(self, l2: float) -> Tensor:
        if self.path and l2 > self.path[-1][0]:
            self.path = []
        # A cold start at a weak penalty is slower than walking down to it.
        while (above := self.path[-1][0] / 10 if self.path else DEFAULT_GRID[0]) > 3 * l2:
            self._step(above, 3 * SELECTION_TOLERANCE)
        return self._step(l2, SELECTION_TOLERANCE)

    def _make_exact_for(self, l2: float) -> None:
        """Under a very weak penalty, a probe can use differences that rounding the features would erase."""
        if l2 < _BFLOAT16_DOWN_TO and self.features.dtype != torch.float32:
            self.features = _shelved(self.features.batch, self.features.scaling, torch.float32)

    def _step(self, l2: float, tolerance: float) -> Tensor:
        self._make_exact_for(l2)
        if not self.path:
            start = join(torch.zeros_like(self.geometry.offsets), self.geometry.shares.log())
        else:
            (earlier_l2, earlier), (last_l2, start) = self.path[0], self.path[-1]
            if earlier_l2 > last_l2:
                start = start + (start - earlier) * self._momentum(earlier_l2, last_l2, l2)
        penalty = start.new_full((len(start),), l2)
        point = self._descend(self.features, "fit", penalty, start, tolerance, self._limit(penalty)).point
        self.path = [*self.path[-1:], (l2, point)]
        return point

    def _momentum(self, earlier: float, last: float, l2: float) -> float:
        """The path is about straight in log l2."""
        return min(1.0, math.log(last / l2) / math.log(earlier / last))

    def _limit(self, l2: Tensor) -> Tensor:
        return torch.full_like(l2, self.max_iterations, dtype=torch.int64)

    def finish(self, l2: Tensor, start: Tensor | None) -> Minimum:
        if start is None:
            start = self.advance(float(l2[0]))
        elif self.features.batch.holds_out:  # it is too sure of itself on the rows that it has not seen
            start = 0.9 * start
        limit = self._limit(l2)
        self._make_exact_for(float(l2.min()))
        if self.features.dtype == torch.float32:
            return self._descend(self.features, "train", l2, start, TOLERANCE, limit)
        # A margin, so that the check in float32 seldom has to go on.
        rough = self._descend(self.features, "train", l2, start, 0.8 * TOLERANCE, limit - limit // 4)
        exact = Features(self.features.batch, self.features.scaling)
        final = self._descend(
            exact, "train", l2, rough.point, TOLERANCE, limit - rough.iterations, rough.trend
        )
        return replace(final, iterations=rough.iterations + final.iterations)

    def _descend(
        self,
        features: Features,
        part: PartName,
        l2: Tensor,
        start: Tensor,
        tolerance: float,
        limit: Tensor,
        trend: Tensor | None = None,
    ) -> Minimum:
        """Minimise, and widen the basis once as many iterations are spent as widening would cost."""
        batch, objective, spent = features.batch, Objective(features, part, l2), torch.zeros_like(limit)
        widening = True
        while True:
            rank = self.geometry.spectrum.rank
            wider = min(4 * rank, batch.memory.max_rank)
            widening &= rank < min(wider, batch.n_rows("fit"))
            allowed = (
                (limit - spent).clamp_max(30 + 2 * wider // batch.n_classes) if widening else limit - spent
            )
            result = minimize(objective, self.geometry, start, tolerance, allowed, trend)
            start, spent, trend = result.point, spent + result.iterations, result.trend
            self.passes[self.places] += (result.iterations + 1) * batch.n_rows(part) / batch.n_rows("train")
            stiffness = float(result.stiffness.max())
            if widening and stiffness > (_STIFF if result.exhausted else _TOO_STIFF):
                self.geometry = replace(self.geometry, spectrum=find_spectrum(self.features, wider))
            elif widening and result.exhausted:
                widening = False
            else:
                return replace(result, iterations=spent)


def solve_logistic(batch: Batch, options: LogisticOptions) -> Solution:
    dtype = product_type(options.precision, batch.n_rows("train"), batch.width, batch.device)
    features = _shelved(batch, batch.standardization, dtype)
    passes = torch.zeros(len(batch), device=batch.device)
    places = torch.arange(len(batch), device=batch.device)
    geometry = measure_geometry(features, first_rank(batch))
    optimizer = LbfgsOptimizer(features, geometry, options.max_iterations, passes, places)
    del features  # the optimizer may replace them, and the budget has room for one set
    solution = select_and_fit(optimizer, options.grid)
    solution.columns["passes"] = passes.tolist()
    return solution

"""Preconditioned L-BFGS on a batch of problems, each with its own steps and its own convergence.

An iteration is one pass over the rows. There is no inner line search: a trial point that does not lower
the loss still teaches its curvature, and the next trial is shorter. All decisions are masks on the device.
"""

from dataclasses import dataclass
from itertools import count

import torch
from torch import Tensor

from tunnelprobe.probes.objective import Evaluation, Objective
from tunnelprobe.probes.preconditioner import Geometry, Preconditioner

HISTORY = 10
_PATIENCE = 12  # iterations without a new lowest loss, after which only rounding is left
_TREND_FROM = 8  # iterations, before which the trend says little
_POLL_EVERY = {"cpu": 1, "cuda": 4}  # iterations between the host's looks at the batch


@dataclass(frozen=True)
class Minimum:
    point: Tensor
    loss: Tensor
    gap: Tensor
    iterations: Tensor
    trend: Tensor  # the part of `gap` that the recent fall of the loss vouches for
    stiffness: Tensor
    exhausted: bool  # whether the iteration limit stopped any problem


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(1)


class _History:
    """A ring of recent steps s and gradient changes y. The two-loop recursion is two triangular solves."""

    def __init__(self, like: Tensor) -> None:
        problems, size = like.shape
        self._steps, self._changes = like.new_empty((2, problems, HISTORY, size))
        self._products = like.new_zeros((problems, 0, 0))  # sᵢ · yⱼ for i ≤ j, oldest first
        self._count = 0

    def _ring(self) -> tuple[Tensor, Tensor, int]:
        """The filled slots, and the place of the oldest."""
        used = min(self._count, HISTORY)
        return self._steps[:, :used], self._changes[:, :used], self._count % used

    def keep(self, members: list[int]) -> None:
        self._steps, self._changes = self._steps[members], self._changes[members]
        self._products = self._products[members]

    def add(self, step: Tensor, change: Tensor, usable: Tensor) -> None:
        """An unusable pair becomes zeros with a product of 1, which the recursion passes over."""
        slot, zero = self._count % HISTORY, step.new_zeros(())
        torch.where(usable.unsqueeze(1), step, zero, out=self._steps[:, slot])
        torch.where(usable.unsqueeze(1), change, zero, out=self._changes[:, slot])
        self._count += 1
        steps, changes, oldest = self._ring()
        kept = self._products[:, 1:, 1:] if self._count > HISTORY else self._products
        self._products = torch.nn.functional.pad(kept, (0, 1, 0, 1))
        self._products[:, :, -1] = torch.bmm(changes[:, slot, None], steps.mT).squeeze(1).roll(-oldest, 1)
        self._products[:, -1, -1].masked_fill_(~usable, 1)

    def solve(self, gradient: Tensor, model: Preconditioner, scale: Tensor) -> Tensor:
        """The inverse Hessian's estimate times the gradient."""
        if not self._count:
            return model.apply(gradient)
        steps, changes, oldest = self._ring()
        along = torch.bmm(gradient.unsqueeze(1), steps.mT).roll(-oldest, 2)
        alpha = torch.linalg.solve_triangular(self._products.mT, along, upper=False, left=False)
        reduced = torch.baddbmm(gradient.unsqueeze(1), alpha.roll(oldest, 2), changes, alpha=-1)
        result = model.apply(reduced.squeeze(1)).mul_(scale.unsqueeze(1)).unsqueeze(1)
        target = alpha * self._products.diagonal(dim1=1, dim2=2).unsqueeze(1)
        target -= torch.bmm(result, changes.mT).roll(-oldest, 2)
        beta = torch.linalg.solve_triangular(self._products, target, upper=True, left=False)
        return result.baddbmm_(beta.roll(oldest, 2), steps).squeeze(1)


class _Descent:
    """The state of some problems of a batch. Every tensor of its own has a row for each."""

    def __init__(
        self, objective: Objective, geometry: Geometry, start: Tensor, limit: Tensor, trend: Tensor
    ) -> None:
        self.objective, self.geometry, self.history = objective, geometry, _History(start)
        self.point, self.limit, self.trend, self.at = start, limit, trend, objective(start)
        self.model = Preconditioner(geometry, objective.l2, self.at)
        self.gap = self.model.relative_gap().maximum(trend)
        self.scale, self.length = torch.ones_like(self.gap), torch.ones_like(self.gap)
        self.iterations, self.idle = torch.zeros_like(limit), torch.zeros_like(limit)
        self.lows = self.at.loss.unsqueeze(1)  # the lowest loss so far, after each turn
        self.places = torch.arange(len(start), device=start.device)

    def keep(self, members: list[int]) -> None:
        vars(self).update({name: one[members] for name, one in vars(self).items() if isinstance(one, Tensor)})
        self.objective, self.geometry = self.objective.select(members), self.geometry.select(members)
        self.at = Evaluation(self.at.loss[members], self.at.gradient[members], self.at.curvature[members])
        self.model = Preconditioner(self.geometry, self.objective.l2, self.at)
        self.history.keep(members)

    def advance(self, active: Tensor) -> None:
        """One trial step for each active problem. The others stay as they are."""
        at, length = self.at, self.length
        step = self.history.solve(at.gradient, self.model, self.scale).mul_((-length * active).unsqueeze(1))
        trial_point = self.point + step
        trial = self.objective(trial_point)
        change = trial.gradient - at.gradient
        slope, curvature, rise = _dot(step, at.gradient), _dot(step, change), (trial.loss - at.loss).float()
        # Near the optimum the loss drowns in rounding before the slopes do, and on a convex function
        # they can vouch for the step alone.
        vouched = (curvature > 0) & (curvature <= -1.8 * slope) & (rise <= 1e-5 * at.loss)
        accepted = active & ((rise <= 1e-4 * slope.clamp_max(0)) | vouched)
        usable = active & (curvature > 1e-3 * slope.abs()) & curvature.isfinite()
        self.history.add(step, change, usable)

        rows = accepted.unsqueeze(1)
        self.point = torch.where(rows, trial_point, self.point)
        self.at = at = Evaluation(
            torch.where(accepted, trial.loss, at.loss),
            torch.where(rows, trial.gradient, at.gradient),
            torch.where(rows, trial.curvature, at.curvature),
        )
        self.model = Preconditioner(self.geometry, self.objective.l2, at)
        self.scale = torch.where(usable, curvature / self.model.norm(change), self.scale)
        self.length = torch.where(accepted, 1, length / torch.where(usable & (length == 1), 1.25, 4))
        self.iterations = self.iterations + active
        self.idle = torch.where(at.loss < self.lows[:, -1], 0, self.idle + active)
        self.lows = torch.column_stack([self.lows, at.loss.minimum(self.lows[:, -1])])
        if (turn := self.lows.shape[1] - 1) >= _TREND_FROM:
            fall = (self.lows[:, turn - turn // 4] / self.lows[:, -1] - 1).float() * (self.idle < _PATIENCE)
            self.trend = torch.where(active, fall / 3, self.trend)
        self.gap = self.model.relative_gap().maximum(self.trend)

    def results(self) -> list[Tensor]:
        return [self.point, self.at.loss, self.gap, self.iterations, self.trend, self.model.stiffness()]


def minimize(
    objective: Objective,
    geometry: Geometry,
    start: Tensor,
    tolerance: float,
    limit: Tensor,
    trend: Tensor | None = None,
) -> Minimum:
    """Descend until each problem's relative gap is within `tolerance`, or it has had `limit` iterations.

    The preconditioner underrates the gap where a few rows hold most of the curvature. Descent is then slow,
    so the gap is also at least a third of the loss's fall over the last quarter of the iterations: about
    exact at a linear rate, and a ninth of the truth at 1 / t. `trend` carries that on from a past call.
    """
    descent = _Descent(
        objective, geometry, start, limit, start.new_zeros(len(start)) if trend is None else trend
    )
    results, exhausted = [column.clone() for column in descent.results()], False
    for turn in count():
        unfinished = (descent.gap > tolerance) & (descent.idle < _PATIENCE)
        active = unfinished & (descent.iterations < descent.limit)
        if turn % _POLL_EVERY[start.device.type] == 0:
            members = active.nonzero().flatten().tolist()
            if len(members) <= len(active) // 2:  # going on without the finished ones pays for its copy
                for column, values in zip(results, descent.results(), strict=True):
                    column[descent.places] = values
                exhausted |= bool((unfinished & ~active).any())
                if not members:
                    break
                descent.keep(members)
                active = active[members]
        descent.advance(active)
    point, loss, gap, iterations, trend, stiffness = results
    return Minimum(point, loss, gap, iterations, trend, stiffness, exhausted)

"""Choosing the penalty on held-out rows, then fitting all of train. Test is read once, at the end."""

from dataclasses import dataclass
from typing import Protocol, Self

import torch
from torch import Tensor

from tunnelprobe.kernels.dispatch import passes_for
from tunnelprobe.probes.batch import Features
from tunnelprobe.probes.lbfgs import Minimum
from tunnelprobe.probes.objective import split
from tunnelprobe.probes.options import DEFAULT_GRID, WIDEST_GRID
from tunnelprobe.probes.scoring import Affine, Solution, linear_scores, predict_linear

# The estimated relative gap under which a probe counts as converged, and the looser one for the fits that
# only rank penalties.
TOLERANCE = 3e-4
SELECTION_TOLERANCE = 3e-3


class Optimizer(Protocol):
    """Minimises the objective for a batch: our L-BFGS, or an outside estimator."""

    @property
    def features(self) -> Features: ...

    def select(self, members: list[int]) -> Self: ...

    def advance(self, l2: float) -> Tensor:
        """The point for the next penalty of a path, on the fit rows."""

    def finish(self, l2: Tensor, start: Tensor | None) -> Minimum:
        """The final probe on all of train, with its loss and gap measured in float32."""


@dataclass(frozen=True)
class _Candidate:
    l2: float
    point: Tensor
    correct: Tensor  # for each held row
    hits: int
    loss: float

    def beats(self, other: "_Candidate") -> bool:
        return (self.hits, -self.loss) > (other.hits, -other.loss)


def _score(features: Features, l2: float, points: Tensor) -> list[_Candidate]:
    weights, bias = split(points, features.batch.n_classes)
    correct, loss = [], points.new_zeros(len(points))
    for block in features.blocks("held"):
        # float32, since bfloat16 logits would tie.
        scores = linear_scores(block.features.float(), weights, bias)
        correct.append(scores.max(1).indices == block.labels)
        loss += passes_for(points.device).softmax_residual(scores, None, 0 * bias, block.labels, 0)[0].sum(1)
    rows = torch.cat(correct, dim=1).cpu()
    results = zip(points, rows, rows.sum(1).tolist(), loss.tolist(), strict=True)
    return [_Candidate(l2, *result) for result in results]


def _clearly_worse(candidate: _Candidate, best: _Candidate) -> bool:
    """Fewer hits, and either a higher loss too, or two standard errors fewer in a paired comparison."""
    lost = best.hits - candidate.hits
    return lost > 0 and (
        candidate.loss > best.loss or lost**2 > 4 * int((candidate.correct != best.correct).sum())
    )


def _choose(optimizer: Optimizer, grid: tuple[float, ...], extend: bool) -> list[_Candidate]:
    best: dict[int, _Candidate] = {}

    def walk(members: list[int], penalties: tuple[float, ...], sure: int) -> None:
        """Past the first `sure` penalties, a problem goes on only while it gains hits."""
        everyone = len(optimizer.features.batch)
        walker = optimizer if len(members) == everyone else optimizer.select(members)
        for number, l2 in enumerate(penalties, start=1):
            going = []
            points = walker.advance(l2)
            for place, candidate in enumerate(_score(walker.features, l2, points)):
                leader = best.get(members[place])
                gained = leader is None or candidate.hits > leader.hits
                if leader is None or candidate.beats(leader):
                    best[members[place]] = candidate
                if gained or (leader and number < sure and not _clearly_worse(candidate, leader)):
                    going.append(place)
            if not going or number == len(penalties):
                return
            if len(going) < len(members):
                walker, members = walker.select(going), [members[place] for place in going]

    weaker = tuple(l2 for l2 in WIDEST_GRID if extend and l2 < grid[-1])
    walk(list(range(len(optimizer.features.batch))), grid + weaker, sure=len(grid))
    if extend and (at_top := [member for member, chosen in best.items() if chosen.l2 == grid[0]]):
        walk(at_top, tuple(l2 for l2 in reversed(WIDEST_GRID) if l2 > grid[0]), sure=0)
    return [best[member] for member in sorted(best)]


def at_edge(l2: float, grid: tuple[float, ...] | None) -> bool:
    grid = grid or WIDEST_GRID
    return len(grid) > 1 and l2 in (grid[0], grid[-1])


def unselected_penalty(grid: tuple[float, ...] | None) -> float:
    """With no row to hold out, as with one shot, the middle of the grid serves."""
    grid = grid or DEFAULT_GRID
    return grid[len(grid) // 2]


def select_and_fit(optimizer: Optimizer, grid: tuple[float, ...] | None) -> Solution:
    batch, scaling = optimizer.features.batch, optimizer.features.scaling
    columns: dict[str, list[float] | list[int] | list[bool]] = {}
    if batch.n_rows("held"):
        chosen = _choose(optimizer, grid or DEFAULT_GRID, extend=grid is None)
        penalties, start = [one.l2 for one in chosen], torch.stack([one.point for one in chosen])
        columns["val_accuracy"] = [one.hits / batch.n_rows("held") for one in chosen]
        columns["l2_at_edge"] = [at_edge(l2, grid) for l2 in penalties]
    else:
        penalties, start = [unselected_penalty(grid)] * len(batch), None
    final = optimizer.finish(torch.tensor(penalties, device=batch.device), start)
    weights, bias = split(final.point, batch.n_classes)
    if batch.n_classes == 2:  # the second row is then the binary model's W
        weights, bias = weights - weights[:, :1], bias - bias[:, :1]
    columns |= {
        "l2": penalties,
        "converged": (final.gap <= TOLERANCE).tolist(),
        "iterations": final.iterations.tolist(),
        "objective": final.loss.tolist(),
        "gap": final.gap.tolist(),
    }
    test = predict_linear(Features(batch, scaling), "test", weights, bias)
    return Solution(test, columns, Affine(weights, bias, scaling))

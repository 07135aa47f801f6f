"""The tensors of a batch of L-BFGS descents, and its step's bookkeeping in plain torch: descent.h's twin.

A step has no line search: a trial point that does not lower the loss still teaches its curvature, and the
next trial is shorter. Every decision is made on the device, and no shape ever changes.

Gradients and steps are kept in coordinates in which the model of the inverse Hessian is diagonal. A line is

    its `rank` places in a basis | its bias, padded to 16 | its plain `width` places, if the basis is partial

The weights are the sum of both parts, so the first has its own gain less that of the last.
"""

from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

HISTORY = 6
PATIENCE = 12  # iterations without a new lowest loss, after which only rounding is left
BIAS = 16
_LOWS = 256
_TREND_FROM = 8  # iterations, before which the trend says little
DOTS = 3 * HISTORY + HISTORY * (HISTORY + 1) // 2 + 3

# The first columns of `states`. The caller sets those before `turn`, and zeroes the rest.
SCALARS = (
    *("l2", "tolerance", "limit", "entropy", "scale", "doubt", "trend", "iterations"),
    *("turn", "loss", "gap", "unsure", "idle", "length", "witness_loss", "witness_gap", "accepted"),
)
STATE_SIZE = len(SCALARS) + 3 * HISTORY + HISTORY**2 + _LOWS


@dataclass(frozen=True)
class Curvature:
    """A line's curvature is about `h · eigenvalue + l2`, where h is its mean p · (1 − p)."""

    values: Tensor  # (problems, classes, rank)
    anchors: Tensor  # (problems, classes, line): the point about which a class's curvature is centred
    turns: Tensor  # (problems, classes, 2, block, block): into a class's own leading directions, and back
    edges: Tensor  # (problems, 2): the eigenvalue to take outside the basis, for steps and for the gap


@dataclass(frozen=True, eq=False)
class DescentState:
    """In the order of the kernels' arguments. A shape starts with (problems, classes) unless it is given."""

    states: Tensor  # (problems, STATE_SIZE) float64
    active: Tensor  # (problems,) int64
    weights: Tensor
    bias: Tensor
    trial_weights: Tensor
    trial_bias: Tensor
    gradient: Tensor  # of the trial's weights; it starts as the penalty's, and a pass adds the loss's
    class_sums: Tensor
    totals: Tensor  # (problems, 3) float64
    inner: Tensor  # the gradient in the basis, and then the step
    moved: Tensor  # that step, back among the weights
    slope: Tensor  # the gradient at the point, as a line
    steps: Tensor  # a ring of lines
    changes: Tensor  # of the slope, over those steps
    h: Tensor
    dots: Tensor  # scratch
    model: Curvature

    @classmethod
    def zeros(cls, model: Curvature, width: int) -> "DescentState":
        (problems, classes, size), rank = model.anchors.shape, model.values.shape[2]

        def lines(*shape: int) -> Tensor:
            return model.values.new_zeros((problems, classes, *shape))

        def each(*shape: int, dtype: torch.dtype = torch.float64) -> Tensor:
            return model.values.new_zeros((problems, *shape), dtype=dtype)

        points = (lines(width), lines(), lines(width), lines())
        evaluation = (lines(width), lines(2), each(3), lines(rank), lines(width))
        memory = (lines(size), lines(HISTORY, size), lines(HISTORY, size), lines(), lines(DOTS))
        return cls(each(STATE_SIZE), each(dtype=torch.int64), *points, *evaluation, *memory, model)

    @property
    def tensors(self) -> list[Tensor]:
        """All that a step changes."""
        return [getattr(self, field.name) for field in fields(self)[:-1]]

    @property
    def sizes(self) -> tuple[int, ...]:
        """Problems, classes, width, rank, plain places and block."""
        rank = self.inner.shape[2]
        return (*self.weights.shape, rank, self.slope.shape[2] - rank - BIAS, self.model.turns.shape[3])


def _turned(vectors: Tensor, matrices: Tensor) -> Tensor:
    block = matrices.shape[-1]
    return torch.cat([(vectors[..., None, :block] @ matrices).squeeze(2), vectors[..., block:]], dim=2)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(2).sum(1, dtype=torch.float64)


def _gains(descent: DescentState, l2: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
    """The model's inverse along a line, and its estimate of twice the distance from the optimal loss."""
    _, _, _, rank, outer, _ = descent.sizes
    h, (edge, rest) = descent.h.unsqueeze(2), descent.model.edges[:, None, None].unbind(3)
    inside = torch.cat([h * descent.model.values + l2, h.expand(-1, -1, BIAS)], dim=2).reciprocal_()
    squares = slope.square()
    norm = _dot(squares[..., : rank + BIAS], inside)
    if not outer:
        return inside, norm
    outside = squares[..., -outer:].sum(2, keepdim=True) - squares[..., :rank].sum(2, keepdim=True)
    # The curvature is never under l2, so however the eigenvalues spread, this is at most 30 times too low.
    norm += _dot(outside.clamp_min_(0), 1 / torch.minimum(h * rest + l2, 30 * l2))
    outer_gain = 1 / (h * edge + l2)
    inside[..., :rank] -= outer_gain
    return torch.cat([inside, outer_gain.expand(-1, -1, outer)], dim=2), norm


def _direction(descent: DescentState, gain: Tensor, usable: Tensor, ages: Tensor) -> Tensor:
    """The inverse Hessian's estimate times the slope. The two-loop recursion is two triangular solves."""
    steps, changes, places = descent.steps, descent.changes, ages.argsort()
    valid = usable.index_select(1, ages).float().unsqueeze(2)

    def along(ring: Tensor, vector: Tensor) -> Tensor:
        return (ring @ vector.unsqueeze(3)).sum(1).index_select(1, ages) * valid

    def mixed(shares: Tensor, ring: Tensor) -> Tensor:
        return (shares.index_select(1, places).mT.unsqueeze(1) @ ring).squeeze(2)

    products = (steps @ changes.mT).sum(1).index_select(1, ages).index_select(2, ages)
    products = products * valid * valid.mT + torch.diag_embed(1 - valid.squeeze(2))
    alpha = torch.linalg.solve_triangular(products, along(steps, descent.slope), upper=True)
    result = gain * (descent.slope - mixed(alpha, changes))
    target = alpha * products.diagonal(dim1=1, dim2=2).unsqueeze(2) - along(changes, result)
    return result + mixed(torch.linalg.solve_triangular(products.mT, target, upper=False), steps)


def _watch(old: dict[str, Tensor], loss: Tensor, lows: Tensor, turn: Tensor) -> dict[str, Tensor]:
    """The model underrates the gap where a few rows hold most of the curvature. Descent is then slow, so the
    gap is also at least a third of the loss's fall over the last quarter of the iterations: about exact at
    a linear rate, and a ninth of the truth at 1 / t. One that goes on from another keeps that one's trend
    until it has seen so much itself.
    """
    before = lows.index_select(1, (turn - 1) % _LOWS).squeeze(1).where(turn > 0, torch.inf)
    quarter = (old["iterations"].long() + 1) // 4
    low, span = before.minimum(loss), quarter.clamp(1, _LOWS - 1)
    idle = (old["idle"] + 1) * (low >= before)
    lows.index_copy_(1, turn % _LOWS, low.unsqueeze(1))
    fall = (lows.gather(1, (turn - span).unsqueeze(1) % _LOWS).squeeze(1) / low - 1) * quarter / span
    known = turn >= span.clamp_min(_TREND_FROM)
    return {"idle": idle, "trend": torch.where(known, fall / 3 * (idle < PATIENCE), old["trend"])}


def advance_descent(descent: DescentState) -> None:
    """Take or refuse each active problem's trial point, and leave its next step in the ring and in `inner`.

    Under a strong penalty the logits are tiny and the loss barely leaves the entropy, so a small share of it
    could still hide many changed predictions. There the gap is a share of something smaller.

    The loss's fall since an earlier point, the witness, is the least that its gap can have been. `doubt` is
    the most by which that has exceeded the model's estimate, and multiplies all later ones.
    """
    _, _, _, rank, outer, _ = descent.sizes
    old: dict[str, Any] = dict(zip(SCALARS, descent.states.clone().unbind(1), strict=False))
    active, model, ring = descent.active > 0, descent.model, descent.states[:, len(SCALARS) :]
    turn = (old["turn"] * active).amax(0, keepdim=True).long()  # the active problems began together
    later, slot, l2 = turn > 0, (turn - 1) % HISTORY, old["l2"].float()[:, None, None]
    bias_slope, h = descent.class_sums.unbind(2)
    h = h.maximum(bias_slope.abs()).clamp_min(1e-14)  # a class that is confidently wrong has no curvature
    h = torch.where(later, h.clamp(descent.h / 3, descent.h * 3), h)
    descent.h.copy_(h.where(active.unsqueeze(1), descent.h))
    bias_slope = bias_slope.unsqueeze(2)
    parts = _turned(descent.inner, model.turns[:, :, 0]), pad(bias_slope, (0, BIAS - 1))
    slope = torch.cat([*parts, descent.gradient[..., :outer]], dim=2).sub_(bias_slope * model.anchors)
    change = (slope - later * descent.slope).where(active[:, None, None], 0)
    descent.changes.index_copy_(2, slot, change.unsqueeze(2))
    gain, norm = _gains(descent, l2, slope)

    step = descent.steps.index_select(2, slot).squeeze(2)
    loss = descent.totals[:, 0] + old["l2"] / 2 * _dot(descent.trial_weights, descent.trial_weights)
    curve, fall, rise = _dot(step, change), _dot(step, descent.slope), loss - old["loss"]
    # Near the optimum the loss drowns in rounding before the slopes do, and on a convex function they can
    # vouch for the step alone.
    vouched = (curve > 0) & (curve <= -1.8 * fall) & (rise <= 1e-5 * old["loss"])
    accepted = active & (~later | (rise <= 1e-4 * fall.clamp_max(0)) | vouched)
    stretch = _dot(change * gain, change)
    usable = later & (curve > 1e-3 * fall.abs()) & (stretch > 0)
    ring.index_copy_(1, slot, usable.double().unsqueeze(1))
    progress = (old["entropy"] - loss).maximum(1e-3 * old["entropy"])
    estimate = norm / 2 + 1e-300
    exposed = ((old["witness_loss"] - 1.00001 * loss) / old["witness_gap"]).where(later, 0)
    doubt, closer = old["doubt"].maximum(exposed).clamp_max(1e3), ~later | (estimate < old["witness_gap"] / 2)
    measured = {
        "loss": loss,
        "gap": doubt * estimate / loss.minimum(progress.square() / old["entropy"]),
        "unsure": descent.totals[:, 2],
        "doubt": doubt,
        "witness_loss": loss.where(closer, old["witness_loss"]),
        "witness_gap": estimate.where(closer, old["witness_gap"]),
    }
    new = {name: value.where(accepted, old[name]) for name, value in measured.items()}
    new |= _watch(old, new["loss"], ring[:, -_LOWS:], turn) | {
        "scale": torch.where(usable, curve / stretch, old["scale"]),
        "length": torch.where(
            accepted, 1, old["length"] / torch.where(usable & (old["length"] == 1), 1.25, 4)
        ),
        "iterations": old["iterations"] + later,
        "turn": old["turn"] + 1,
    }
    for name, value in new.items():
        descent.states[:, SCALARS.index(name)] = value.where(active, old[name])
    going = (new["gap"].maximum(new["trend"]) > old["tolerance"]) & (new["idle"] < PATIENCE)
    descent.active.copy_(active & going & (new["iterations"] < old["limit"]))

    taken = accepted[:, None, None]
    descent.weights.copy_(descent.trial_weights.where(taken, descent.weights))
    descent.bias.copy_(descent.trial_bias.where(taken[..., 0], descent.bias))
    descent.slope.copy_(slope.where(taken, descent.slope))
    ages = (turn + torch.arange(HISTORY, device=turn.device)) % HISTORY
    step = _direction(descent, gain * new["scale"].float()[:, None, None], ring[:, :HISTORY], ages)
    step = step.mul_(-new["length"].float()[:, None, None]).where(descent.active[:, None, None] > 0, 0)
    descent.steps.index_copy_(2, turn % HISTORY, step.unsqueeze(2))
    descent.dots[..., 0] = step[..., rank] - (step * model.anchors).sum(2)
    descent.inner.copy_(_turned(step[..., :rank], model.turns[:, :, 1]))


def place_trial(descent: DescentState) -> None:
    """Set each active problem's next trial point, and clear its sums for the pass."""
    _, classes, _, _, outer, _ = descent.sizes
    active, turn = descent.active > 0, descent.states[:, SCALARS.index("turn")]
    slot = ((turn * active).amax(0, keepdim=True).long() - 1) % HISTORY
    moved = descent.moved + descent.steps.index_select(2, slot)[:, :, 0, -outer:] if outer else descent.moved
    weights, bias = descent.weights + moved, descent.bias + descent.dots[..., 0]
    if classes > 1:  # adding the same to every class changes no probability, so the optimum has none of it
        weights, bias = weights - weights.mean(1, keepdim=True), bias - bias.mean(1, keepdim=True)
    descent.trial_weights.copy_(weights.where(active[:, None, None], descent.trial_weights))
    descent.trial_bias.copy_(bias.where(active[:, None], descent.trial_bias))
    torch.mul(descent.trial_weights, descent.states[:, :1, None].float(), out=descent.gradient)
    descent.class_sums.zero_()
    descent.totals.zero_()

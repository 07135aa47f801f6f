"""Other people's solvers of our objective, in float32, behind one signature.

    mean cross-entropy + (l2 / 2) · ‖W‖²,  with a free bias

W is (classes, width), or (1, width) for two classes. A tolerance bounds the gradient's largest entry.
"""

from dataclasses import dataclass

import torch
from sklearn.linear_model import LogisticRegression
from torch import Tensor
from torch.nn import functional
from torch.utils.dlpack import from_dlpack

from tunnelprobe.extras import require

MAX_ITERATIONS = 1000
_HISTORY = 10  # as in scikit-learn; each iteration with torch's default of 100 is far slower


@dataclass(frozen=True)
class Rows:
    features: Tensor
    labels: Tensor

    def __getitem__(self, places: Tensor) -> "Rows":
        return Rows(self.features.index_select(0, places), self.labels[places])


@dataclass(frozen=True)
class Model:
    weights: Tensor
    bias: Tensor
    converged: bool = True

    def hits(self, rows: Rows) -> Tensor:
        logits = functional.linear(rows.features, self.weights, self.bias)
        predicted = logits[:, 0] > 0 if len(self.bias) == 1 else logits.argmax(1)
        return (predicted == rows.labels).sum()

    def objective(self, rows: Rows, l2: float) -> Tensor:
        logits = functional.linear(rows.features, self.weights, self.bias)
        if len(self.bias) == 1:
            loss = functional.binary_cross_entropy_with_logits(logits[:, 0], rows.labels.float())
        else:
            loss = functional.cross_entropy(logits, rows.labels)
        return loss + l2 / 2 * self.weights.square().sum()


def model_of(estimator: LogisticRegression) -> Model:
    weights, bias = (torch.from_numpy(array).float() for array in (estimator.coef_, estimator.intercept_))
    return Model(weights, bias, bool(estimator.n_iter_.max() < MAX_ITERATIONS))


def _solve_torch(rows: Rows, l2: float, start: Model, tolerance: float) -> Model:
    weights, bias = (part.clone().requires_grad_() for part in (start.weights, start.bias))
    optimizer = torch.optim.LBFGS(
        [weights, bias],
        max_iter=MAX_ITERATIONS,
        tolerance_grad=tolerance,
        history_size=_HISTORY,
        line_search_fn="strong_wolfe",
    )

    def evaluate() -> Tensor:
        optimizer.zero_grad()
        objective = Model(weights, bias).objective(rows, l2)
        objective.backward()
        return objective.detach()

    optimizer.step(evaluate)
    return Model(weights.detach(), bias.detach(), optimizer.state[weights]["n_iter"] < MAX_ITERATIONS)


def _solve_cuml(rows: Rows, l2: float, start: Model, tolerance: float) -> Model:
    """`QN` is the solver behind cuML's `LogisticRegression`, and unlike that it can start warm."""
    lend = require("cupy", "--peers cuml").from_dlpack
    solver = require("cuml", "--peers cuml").solvers.QN(
        loss="sigmoid" if len(start.bias) == 1 else "softmax",
        l2_strength=l2,
        penalty_normalized=False,
        tol=tolerance,
        max_iter=MAX_ITERATIONS,
        lbfgs_memory=_HISTORY,
        warm_start=True,
        output_type="cupy",
    )
    solver.coef_ = lend(start.weights)
    solver.intercept_ = lend(start.bias)
    if rows.features.is_cuda:
        torch.cuda.synchronize(rows.features.device)  # cuML works on a stream of its own
    solver.fit(lend(rows.features), lend(rows.labels))
    weights, bias = map(from_dlpack, (solver.coef_, solver.intercept_))
    return Model(weights.contiguous(), bias.flatten(), solver.n_iter_ < MAX_ITERATIONS)


def solve(rows: Rows, l2: float, start: Model, *, method: str, tolerance: float) -> Model:
    """`method` is `torch`, for its `LBFGS`, `cuml`, or a solver of scikit-learn."""
    if method == "torch":
        return _solve_torch(rows, l2, start, tolerance)
    if method == "cuml":
        return _solve_cuml(rows, l2, start, tolerance)
    estimator = LogisticRegression(
        C=1 / (l2 * len(rows.labels)), solver=method, tol=tolerance, max_iter=MAX_ITERATIONS, warm_start=True
    )
    estimator.coef_, estimator.intercept_ = start.weights.numpy(), start.bias.numpy()
    return model_of(estimator.fit(rows.features.numpy(), rows.labels.numpy()))

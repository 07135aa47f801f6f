"""What a careful user would write in our place. Peers read the same caches and hold out the same rows."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.special import log_softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from torch.utils.data import DataLoader, TensorDataset

from tunnelprobe.cache.reading import CachedDataset, open_cache
from tunnelprobe.probes.adamw import Draws
from tunnelprobe.probes.options import AdamWOptions
from tunnelprobe.probes.sampling import Labelling

Matrix = NDArray[np.float32]
_MAX_ITERATIONS = 1000


@cache
def _open(path: Path, name: str) -> tuple[CachedDataset, Labelling]:
    dataset = open_cache(path).dataset(name)
    return dataset, Labelling(dataset)


@dataclass(frozen=True)
class Target:
    """One probe to fit."""

    cache: Path
    dataset: str
    layer: str

    def read(self, standardize: bool) -> tuple[dict[str, Matrix], Labelling]:
        dataset, labelling = _open(self.cache, self.dataset)
        stored = {split: dataset.split(split).features(self.layer).read() for split in labelling.labels}
        splits = {split: torch.from_numpy(rows).float().numpy() for split, rows in stored.items()}
        if standardize:
            mean, deviation = splits["train"].mean(0), splits["train"].std(0)
            for rows in splits.values():
                rows -= mean
                rows /= np.where(deviation > 0, deviation, 1)
        return splits, labelling


def scikit_learn_probe(target: Target, grid: tuple[float, ...], stop_early: bool) -> dict[str, Any]:
    """float32 and warm starts, the refit too. `stop_early` leaves the grid once accuracy falls."""
    splits, labelling = target.read(standardize=True)
    train, labels, sample = splits["train"], labelling.labels["train"], labelling.sample(None, 0)
    fit = train[sample.fit], labels[sample.fit]
    held = (
        (splits["val"], labelling.labels["val"])
        if "val" in splits
        else (train[sample.held], labels[sample.held])
    )
    model, best = LogisticRegression(max_iter=_MAX_ITERATIONS, warm_start=True), (-1.0, grid[0], None, None)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        for l2 in grid:
            accuracy = model.set_params(C=1 / (l2 * len(sample.fit))).fit(*fit).score(*held)
            if accuracy > best[0]:
                best = accuracy, l2, model.coef_.copy(), model.intercept_.copy()
            elif stop_early and accuracy < best[0]:
                break
        _, l2, model.coef_, model.intercept_ = best
        model.set_params(C=1 / (l2 * len(train))).fit(train, labels)
    return {
        "accuracy": model.score(splits["test"], labelling.labels["test"]),
        "l2": l2,
        "converged": bool(model.n_iter_.max() < _MAX_ITERATIONS),
        "model": (model.coef_, model.intercept_),
    }


def logistic_objective(target: Target, l2: float, weights: Matrix, bias: Matrix) -> float:
    splits, labelling = target.read(standardize=True)
    logits = (splits["train"] @ weights.T + bias).astype(np.float64)
    if len(weights) == 1:
        logits = np.hstack([np.zeros_like(logits), logits])
    own = np.take_along_axis(log_softmax(logits, axis=1), labelling.labels["train"][:, None], axis=1)
    return float(l2 / 2 * np.square(weights, dtype=np.float64).sum() - own.mean())


def adamw_probe(target: Target, options: AdamWOptions, device: str, resident: bool) -> dict[str, Any]:
    """`nn.Linear` and `optim.AdamW`, fed by a DataLoader or from `resident` tensors, tested each epoch."""
    splits, labelling = target.read(standardize=False)
    train, test = (
        (torch.from_numpy(splits[split]), torch.from_numpy(labelling.labels[split]))
        for split in ("train", "test")
    )
    draws = Draws(0)  # our start and batch order, so that the two results can be compared
    linear = torch.nn.Linear(train[0].shape[1], len(labelling.classes), device=device)
    weight, bias = draws.start(linear.out_features, linear.in_features, options.preset)
    linear.load_state_dict({"weight": weight, "bias": bias})
    optimizer = torch.optim.AdamW(
        linear.parameters(), options.learning_rate, weight_decay=options.weight_decay
    )
    test_rows, test_labels = (tensor.to(device) for tensor in test)
    all_rows, all_labels = (tensor.to(device) if resident else tensor for tensor in train)

    def epoch() -> Iterable[tuple[torch.Tensor, torch.Tensor]]:
        order = torch.from_numpy(draws.order(len(all_rows)))
        if not resident:
            return DataLoader(TensorDataset(*train), options.batch_size, sampler=order.tolist())
        return ((all_rows[rows], all_labels[rows]) for rows in order.to(device).split(options.batch_size))

    for _ in range(options.epochs):
        for rows, labels in epoch():
            optimizer.zero_grad()
            logits = linear(rows.to(device))
            torch.nn.functional.cross_entropy(
                logits, labels.to(device), label_smoothing=options.smoothing
            ).backward()
            optimizer.step()
        with torch.no_grad():
            accuracy = (linear(test_rows).argmax(1) == test_labels).double().mean().item()
    return {"accuracy": accuracy}

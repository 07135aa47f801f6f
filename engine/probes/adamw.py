"""The paper's probe: AdamW at a constant rate on raw features, with a batch's problems stepped together."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from tunnelprobe.kernels.dispatch import passes_for
from tunnelprobe.kernels.products import multiply
from tunnelprobe.kernels.twins import AdamWStep
from tunnelprobe.probes.batch import Batch, Features, Part
from tunnelprobe.probes.options import AdamWOptions
from tunnelprobe.probes.sampling import Indices
from tunnelprobe.probes.scoring import Affine, Solution, predict_linear
from tunnelprobe.probes.shelf import Shelf


class Draws:
    """One seed's starting point and row orders, the same on any device and in any batch."""

    def __init__(self, seed: int) -> None:
        self._generator = torch.Generator().manual_seed(seed)

    def start(self, n_classes: int, width: int, preset: str) -> tuple[Tensor, Tensor]:
        # The ViT recipe truncates at ±2, which a deviation of 0.01 never reaches.
        weights = 0.01 * torch.randn((n_classes, width), generator=self._generator)
        if preset == "cnn":
            return weights, torch.zeros(n_classes)
        return weights, (2 * torch.rand(n_classes, generator=self._generator) - 1) / width**0.5

    def order(self, n_rows: int) -> Indices:
        return torch.randperm(n_rows, generator=self._generator).numpy()


def _minibatches(
    batch: Batch, orders: list[Indices], size: int, spare: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """One epoch, shuffled over all of train.

    A streamed layer gets the same order as a resident one: as many of the coming rows as `spare` bytes hold
    are collected in one scan of the cache.
    """
    train, n_rows = [problem.parts["train"] for problem in batch.problems], batch.n_rows("train")
    block = max(1, batch.memory.block_rows // size) * size
    resident = all(part.reader.resident for part in train)
    row_bytes = len(batch) * (batch.width * train[0].reader.features.dtype.itemsize + 64)
    window = n_rows if resident else max(1, spare // row_bytes // block) * block
    for first in range(0, n_rows, window):
        parts = []
        for part, order in zip(train, orders, strict=True):
            places = order[first : first + window]
            reader = part.reader if resident else part.reader.subset(part.rows[places])
            parts.append(Part(reader, part.rows[places], part.labels[places]))
            del reader
        for start in range(0, len(parts[0].rows), block):
            batch.check_running()
            span = slice(start, start + block)
            features, labels = batch.gather(
                [replace(part, rows=part.rows[span], labels=part.labels[span]) for part in parts],
                batch.unscaled,
                torch.float32,
            )
            yield from zip(features.split(size, dim=1), labels.split(size, dim=1), strict=True)


def solve_adamw(batch: Batch, options: AdamWOptions) -> Solution:
    passes, draws = passes_for(batch.device), [Draws(problem.seed) for problem in batch.problems]
    starts = [one.start(batch.n_classes, batch.width, options.preset) for one in draws]
    weights, bias = (torch.stack(parts).to(batch.device) for parts in zip(*starts, strict=True))
    weight_moments, bias_moments = ((torch.zeros_like(one), torch.zeros_like(one)) for one in (weights, bias))
    features = Features(batch, batch.unscaled, shelf=Shelf(batch.memory.spare_bytes // 4))
    spare = batch.memory.spare_bytes * 3 // 4 if batch.device.type == "cpu" else batch.memory.host_bytes
    curve, number = [], 0
    for _ in range(options.epochs):
        orders = [one.order(batch.n_rows("train")) for one in draws]
        for rows, labels in _minibatches(batch, orders, options.batch_size, spare):
            number += 1
            product = multiply(weights, rows.mT)
            _, residual = passes.softmax_residual(product, None, bias, labels, options.smoothing)
            step = AdamWStep(number, options.learning_rate, options.weight_decay, 1 / rows.shape[1])
            passes.adamw_update(weights, multiply(residual, rows), *weight_moments, step)
            passes.adamw_update(bias, residual.sum(2), *bias_moments, step)
        test = predict_linear(features, "test", weights, bias)
        curve.append(test.accuracy)
    best = [max(accuracies) for accuracies in zip(*curve, strict=True)]
    solution = Solution(
        test,
        {
            "iterations": [number] * len(batch),
            "passes": [options.epochs] * len(batch),
            "best_test_epoch_accuracy": best,
        },
        Affine(weights, bias, batch.unscaled),
    )
    if batch.n_rows("held") and not batch.holds_out:
        solution.columns["val_accuracy"] = predict_linear(features, "held", weights, bias).accuracy
    return solution

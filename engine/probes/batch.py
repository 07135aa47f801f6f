"""What a solver sees: a batch of equal-shaped problems, and their rows in blocks.

Shapes throughout the solvers: features are (problems, rows, width), weights (problems, classes, width),
and scores (problems, classes, rows). Resident data is the case in which every block is kept.
"""

import threading
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from tunnelprobe.errors import InputError
from tunnelprobe.probes.memory import MemoryPlan
from tunnelprobe.probes.reader import LayerReader
from tunnelprobe.probes.sampling import Indices
from tunnelprobe.probes.shelf import Shelf

# `held` chooses the penalty: it is the val split, or else the part of `train` that `fit` leaves out.
PartName = Literal["train", "fit", "held", "test"]

DEAD_COLUMN = 1e-6


class Stopped(Exception):
    """The run was interrupted, or failed elsewhere."""


@dataclass(frozen=True)
class Part:
    reader: LayerReader
    rows: Indices
    labels: Indices


@dataclass(frozen=True)
class Problem:
    name: str
    parts: dict[PartName, Part]
    seed: int


@dataclass(frozen=True)
class Scaling:
    """Features become `(stored - center) * factor`. Both are (problems, width); a dead column gets 0."""

    center: Tensor
    factor: Tensor


@dataclass(frozen=True)
class Block:
    key: tuple[str, int]
    features: Tensor
    labels: Tensor


@dataclass(frozen=True)
class Batch:
    problems: Sequence[Problem]
    n_classes: int
    device: torch.device
    memory: MemoryPlan
    stop: threading.Event

    def __len__(self) -> int:
        return len(self.problems)

    @property
    def width(self) -> int:
        return self.problems[0].parts["train"].reader.features.shape[1]

    def n_rows(self, part: PartName) -> int:
        return len(self.problems[0].parts[part].rows)

    @property
    def holds_out(self) -> bool:
        """Whether the held rows come out of train, so that the final probe needs a refit."""
        return self.n_rows("fit") < self.n_rows("train")

    def check_running(self) -> None:
        if self.stop.is_set():
            raise Stopped

    def labels(self, part: PartName) -> Tensor:
        return torch.from_numpy(np.stack([one.parts[part].labels for one in self.problems])).to(self.device)

    def gather(self, parts: Sequence[Part], scaling: Scaling, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The features and labels of one part for each problem."""
        out = torch.empty((len(parts), len(parts[0].rows), self.width), dtype=dtype, device=self.device)
        for index, part in enumerate(parts):
            part.reader.standardize(part.rows, scaling.center[index], scaling.factor[index], out[index])
        return out, torch.from_numpy(np.stack([part.labels for part in parts])).to(self.device)

    @cached_property
    def unscaled(self) -> Scaling:
        zeros = torch.zeros((len(self), self.width), device=self.device)
        return Scaling(zeros, zeros + 1)

    @cached_property
    def standardization(self) -> Scaling:
        """Mean 0 and deviation 1 over train.

        Measuring from the first row keeps a large mean from swamping a small spread, and gives a constant
        column a deviation of exactly 0. Blocks are centred in float32 and merged in float64.
        """
        first = [replace(one.parts["train"], rows=one.parts["train"].rows[:1]) for one in self.problems]
        origin = self.gather(first, self.unscaled, torch.float32)[0][:, 0]
        total, squares = torch.zeros((2, *origin.shape), dtype=torch.float64, device=self.device)
        for block in Features(self, Scaling(origin, self.unscaled.factor)).blocks("train"):
            count, mean = block.features.shape[1], block.features.mean(1)
            squares += (
                block.features.sub_(mean.unsqueeze(1)).square_().sum(1) + count * mean.double().square()
            )
            total += count * mean.double()
        shift = total / self.n_rows("train")
        deviation = (squares / self.n_rows("train") - shift.square()).clamp_min(0).sqrt()
        for problem, finite in zip(self.problems, deviation.isfinite().all(1).tolist(), strict=True):
            if not finite:
                raise InputError(f"{problem.name} has values too large to square in float32. Rescale them.")
        typical = deviation.where(deviation > 0, torch.nan).nanmedian(1, keepdim=True).values
        factor = torch.where(deviation >= DEAD_COLUMN * typical, 1 / deviation, 0)
        return Scaling((origin + shift).float(), factor.float())


class Features:
    """A batch's rows, scaled and in one number format. Blocks are kept while the shelf has room."""

    def __init__(
        self, batch: Batch, scaling: Scaling, dtype: torch.dtype = torch.float32, shelf: Shelf | None = None
    ) -> None:
        self.batch, self.scaling, self.dtype, self._shelf = batch, scaling, dtype, shelf or Shelf(0)
        self._labels: dict[Hashable, Tensor] = {}  # of the kept blocks

    def blocks(self, part: PartName) -> Iterator[Block]:
        """Fit and held rows are cut at like places, so that a streamed pass reads each chunk once."""
        batch = self.batch
        if part == "train":
            names: tuple[PartName, ...] = ("fit", "held") if batch.holds_out else ("fit",)
        else:
            names = (part,)
        in_train = part in ("train", "fit") or (part == "held" and batch.holds_out)
        count = -(-batch.n_rows("train" if in_train else part) // batch.memory.block_rows)
        for number in range(count):
            for name in names:
                batch.check_running()
                start, stop = (edge * batch.n_rows(name) // count for edge in (number, number + 1))
                if start < stop:
                    yield self._block(name, number, slice(start, stop))

    def _block(self, name: PartName, number: int, span: slice) -> Block:
        if (kept := self._shelf.get((name, number))) is not None:
            return Block((name, number), kept, self._labels[name, number])
        whole = [problem.parts[name] for problem in self.batch.problems]
        parts = [Part(part.reader, part.rows[span], part.labels[span]) for part in whole]
        block = Block((name, number), *self.batch.gather(parts, self.scaling, self.dtype))
        if self._shelf.put(block.key, block.features):
            self._labels[block.key] = block.labels
        return block

    def select(self, members: list[int]) -> "Features":
        """The same for some of the problems, so that finished ones cost nothing more."""
        batch = replace(self.batch, problems=[self.batch.problems[member] for member in members])
        scaling = Scaling(self.scaling.center[members], self.scaling.factor[members])
        chosen = Features(batch, scaling, self.dtype, self._shelf.select(members))
        chosen._labels = {key: labels[members] for key, labels in self._labels.items()}
        return chosen

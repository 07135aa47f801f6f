"""What every method of the probe benchmark is given, and what it hands back."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl
import torch

from tunnelprobe.bench.timing import Timing
from tunnelprobe.bench.workloads import Search

LAYER_KEY = ("cache", "dataset", "layer")
PROBE_KEY = (*LAYER_KEY, "seed", "target")


@dataclass(frozen=True)
class Contest:
    caches: Sequence[Path]
    search: Search
    memory: int | str | None
    device: torch.device
    repeats: int  # of a short run
    scratch: Path
    warm_up: Path  # a small cache, fitted off the clock by every method


@dataclass(frozen=True)
class Result:
    method: str
    solver: str  # results are compared within a solver
    timing: Timing | None  # None if it was skipped
    probes: pl.DataFrame | None  # None if it was stopped or skipped
    tolerance: float | None = None
    status: str | None = None  # best, slower, too loose, stopped or skipped
    is_ours: bool = False
    baseline: Timing | None = None  # of the same work, beside ours

    @property
    def seconds(self) -> float:
        assert self.timing is not None
        return self.timing.seconds

    @property
    def accuracy(self) -> float:
        assert self.probes is not None
        return float(self.probes["accuracy"].to_numpy().mean())

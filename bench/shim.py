"""The folds interface of the probe engine, for an engine that lacks it. With one that has it, a no-op."""

import inspect
from types import SimpleNamespace
from typing import Any

import numpy as np

from tunnelprobe.probes import sampling
from tunnelprobe.probes.run import fit


class _Labelling(sampling.Labelling):
    def sample(self, shots: int | None, seed: int, folds: int | None = None) -> Any:
        old: Any = super().sample(shots, seed)
        pairs = [(old.fit, old.held)] if len(old.held) else []
        if pairs and folds:
            by_class = old.train[np.argsort(self.labels["train"][old.train], kind="stable")]
            helds = [np.sort(by_class[fold::folds]) for fold in range(folds)]
            pairs = [(np.setdiff1d(old.train, held), held) for held in helds]
        return SimpleNamespace(train=old.train, splits=lambda: pairs)


Labelling: Any = sampling.Labelling if hasattr(sampling.Sample, "splits") else _Labelling


def known(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in inspect.signature(fit).parameters}

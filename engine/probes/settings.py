"""What a solver is given: the options that are declared for it, with its own defaults filled in."""

from dataclasses import dataclass, fields, replace
from typing import ClassVar

from tunnelprobe.identity import added, identity
from tunnelprobe.probes.options import (
    PENALTIES,
    DescentOptions,
    EpochOptions,
    ProbeOptions,
    ProductOptions,
    SplitOptions,
    VoteOptions,
    WeightOptions,
)

# Part of every probe's key, and of a study's. Raise one when its solver's results change, so that the kept
# ones are fitted again.
REVISIONS = {"logistic": 3, "ridge": 3, "knn": 3, "adamw": 3, "cuml": 3}
DEFAULT_GRID = (1.0, 0.1, 0.01, 1e-3, 1e-4)
# Every penalty that the default grid can grow to.
WIDEST_GRID = (1000.0, 100.0, 10.0, *DEFAULT_GRID, 1e-5, 1e-6, 1e-7)


@dataclass(frozen=True, kw_only=True)
class LogisticOptions(WeightOptions, ProductOptions, DescentOptions):
    name: str = "logistic"  # or "cuml"
    grid: tuple[float, ...] | None = None  # strongest first; None is the default grid, which may grow
    max_iterations: int = 1000
    precision: str = "auto"  # of the products; the result is checked in float32 either way
    search: str = added("auto")


@dataclass(frozen=True, kw_only=True)
class RidgeOptions(WeightOptions):
    name: ClassVar[str] = "ridge"
    grid: tuple[float, ...] | None = None


@dataclass(frozen=True, kw_only=True)
class NeighborOptions(WeightOptions, VoteOptions):
    name: ClassVar[str] = "knn"
    metric: str = "cosine"
    neighbors: int = 20


@dataclass(frozen=True, kw_only=True)
class AdamWOptions(EpochOptions):
    name: ClassVar[str] = "adamw"
    preset: str = "cnn"
    learning_rate: float = 1e-3
    weight_decay: float = 0.0
    batch_size: int = 128
    epochs: int = 30
    smoothing: float = 0.1


SolverOptions = LogisticOptions | RidgeOptions | NeighborOptions | AdamWOptions

PRESETS = {
    "cnn": AdamWOptions(),
    "vit": AdamWOptions(preset="vit", learning_rate=1e-2, weight_decay=1e-4, batch_size=512),
}
_ALWAYS_SHOWN = ("metric", "neighbors", "preset", "learning_rate", "weight_decay", "batch_size", "epochs")


def solver_options(options: ProbeOptions, solver: str, family: str | None) -> SolverOptions:
    """A backbone's family decides the AdamW preset."""
    given = options.given_to(solver)
    if "l2" in given:
        given["grid"] = tuple(sorted(PENALTIES.read(given.pop("l2")), reverse=True))
    match solver:
        case "ridge":
            return RidgeOptions(**given)
        case "knn":
            metric = given.setdefault("metric", options.conventions.knn_metric)
            given.setdefault("neighbors", 20 if metric == "cosine" else 1)
            return NeighborOptions(**given)
        case "adamw":
            return replace(PRESETS[options.preset or family or "cnn"], **given)
        case "cuml":
            return LogisticOptions(name="cuml", precision="float32", **given)
    return LogisticOptions(**given)


def solver_identity(options: SolverOptions) -> list[object]:
    """All of a solver that decides its results."""
    return [options.name, REVISIONS[options.name], identity(options)]


def describe(options: SolverOptions, asked: SplitOptions | None = None, group: str | None = None) -> str:
    """The table's `settings`: the penalties, and each option that tells this probe from a default one."""
    words = []
    if isinstance(options, LogisticOptions | RidgeOptions):
        words.append("l2=" + ",".join([f"{l2:.12g}" for l2 in options.grid or ()] or ["auto"]))
    for field in fields(options):
        value, hidden = getattr(options, field.name), field.name in ("name", "grid", "precision")
        if not hidden and (value != field.default or field.name in _ALWAYS_SHOWN):
            words.append(f"{field.name}={value:g}" if isinstance(value, float) else f"{field.name}={value}")
    splits = {"group": group, "folds": asked.folds if asked and isinstance(asked.folds, str) else None}
    return " ".join([*words, *(f"{name}={column}" for name, column in splits.items() if column)])

"""Each solver's options, checked once. Nothing here imports torch."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from tunnelprobe.errors import InputError
from tunnelprobe.identity import added, identity
from tunnelprobe.names import as_names, check_choice

SOLVERS = ("logistic", "ridge", "knn", "adamw", "cuml")
# Part of every probe's key, and of a study's. Raise one when its solver's results change, so that the kept
# ones are fitted again.
REVISIONS = {"logistic": 2, "ridge": 2, "knn": 2, "adamw": 2, "cuml": 2}
DEFAULT_GRID = (1.0, 0.1, 0.01, 1e-3, 1e-4)
# Every penalty that the default grid can grow to.
WIDEST_GRID = (1000.0, 100.0, 10.0, *DEFAULT_GRID, 1e-5, 1e-6, 1e-7)


def _describe_grid(grid: tuple[float, ...] | None) -> str:
    return "l2=" + ("auto" if grid is None else ",".join(f"{value:.12g}" for value in grid))


@dataclass(frozen=True)
class LogisticOptions:
    name: str = "logistic"  # or "cuml"
    grid: tuple[float, ...] | None = None  # strongest first; None is the default grid, which may grow
    max_iterations: int = 1000
    precision: str = "auto"  # of the products; the result is checked in float32 either way
    inner_folds: int | None = added(None)  # None leaves it to the size of train
    search: str = added("auto")  # "full" solves every penalty

    @property
    def settings(self) -> str:
        names = ("max_iterations", "inner_folds", "search")
        changed = [name for name in names if getattr(self, name) != getattr(LogisticOptions, name)]
        return _describe_grid(self.grid) + "".join(f" {name}={getattr(self, name)}" for name in changed)


@dataclass(frozen=True)
class RidgeOptions:
    name: ClassVar[str] = "ridge"
    grid: tuple[float, ...] | None = None

    @property
    def settings(self) -> str:
        return _describe_grid(self.grid)


@dataclass(frozen=True)
class NeighborOptions:
    name: ClassVar[str] = "knn"
    metric: str = "cosine"
    neighbors: int = 20

    @property
    def settings(self) -> str:
        return f"metric={self.metric} neighbors={self.neighbors}"


@dataclass(frozen=True)
class AdamWOptions:
    name: ClassVar[str] = "adamw"
    preset: str = "cnn"
    learning_rate: float = 1e-3
    weight_decay: float = 0.0
    batch_size: int = 128
    epochs: int = 30
    smoothing: float = 0.1

    @property
    def settings(self) -> str:
        return (
            f"preset={self.preset} learning_rate={self.learning_rate:g} weight_decay={self.weight_decay:g} "
            f"batch_size={self.batch_size} epochs={self.epochs}"
        )


SolverOptions = LogisticOptions | RidgeOptions | NeighborOptions | AdamWOptions

PRESETS = {"cnn": AdamWOptions(), "vit": AdamWOptions("vit", 1e-2, 1e-4, 512)}
_MOST_FOLDS = 100
_NEIGHBORS = {"cosine": 20, "euclidean": 1}
_USED_BY = {
    "l2": ("logistic", "ridge", "cuml"),
    "max_iterations": ("logistic", "cuml"),
    "inner_folds": ("logistic", "cuml"),
    "search": ("logistic", "cuml"),
    "precision": ("logistic",),
    "metric": ("knn",),
    "neighbors": ("knn",),
    **dict.fromkeys(("preset", "learning_rate", "weight_decay", "batch_size", "epochs"), ("adamw",)),
}


def solver_identity(options: SolverOptions) -> list[object]:
    """All of a solver that decides its results."""
    return [options.name, REVISIONS[options.name], identity(options)]


def check_count(flag: str, value: object) -> None:
    if value is not None and (isinstance(value, bool) or not hasattr(value, "__index__") or value < 1):  # type: ignore[operator]
        raise InputError(f"{flag} {value} is not a count. Give a whole number, 1 or more.")


def parse_shots(shots: int | str | Sequence[int | None] | None) -> list[int | None]:
    """Distinct counts, with None for all rows."""
    counts: list[int | None]
    if isinstance(shots, str):
        try:
            counts = [None if count == "all" else int(count) for count in as_names(shots)]
        except ValueError:
            raise InputError(
                f"--shots {shots} is not a list of counts. Write it like 5 or 1,10,all."
            ) from None
    else:
        counts = list(shots) if isinstance(shots, Iterable) else [shots]
    for count in counts:
        check_count("--shots", count)
    return list(dict.fromkeys(counts)) or [None]


def parse_penalties(l2: float | str | Sequence[float]) -> tuple[float, ...]:
    try:
        values = l2.split(",") if isinstance(l2, str) else l2
        return tuple(map(float, values)) if isinstance(values, Iterable) else (float(values),)
    except (TypeError, ValueError):
        raise InputError(f"--l2 {l2} is not a list of numbers. Write it like 1,0.1,0.01.") from None


@dataclass(frozen=True)
class SolverRequest:
    """The solver flags as the user gave them; None stands for the solver's own default."""

    solvers: tuple[str, ...]
    l2: tuple[float, ...] | None = None
    max_iterations: int | None = None
    precision: str | None = None
    metric: str | None = None
    neighbors: int | None = None
    preset: str | None = None
    learning_rate: float | None = None
    weight_decay: float | None = None
    batch_size: int | None = None
    epochs: int | None = None
    inner_folds: int | None = None
    search: str | None = None

    def __post_init__(self) -> None:
        for solver in self.solvers or ("''",):
            check_choice("--solver", solver, SOLVERS)
        for name, solvers in _USED_BY.items():
            if getattr(self, name) is not None and not set(solvers) & set(self.solvers):
                raise InputError(
                    f"--{name.replace('_', '-')} has no effect on --solver {','.join(self.solvers)}. "
                    f"Leave it out, or use --solver {solvers[0]}."
                )
        check_choice("--precision", self.precision, ("auto", "float32", "bfloat16"))
        check_choice("--metric", self.metric, tuple(_NEIGHBORS))
        check_choice("--preset", self.preset, tuple(PRESETS))
        check_choice("--search", self.search, ("auto", "full"))
        for name in ("max_iterations", "neighbors", "batch_size", "epochs", "inner_folds"):
            check_count(f"--{name.replace('_', '-')}", getattr(self, name))
        if (self.inner_folds or 1) > _MOST_FOLDS:
            raise InputError(f"--inner-folds {self.inner_folds} is too many. Give {_MOST_FOLDS} or fewer.")
        if self.l2 is not None and not (self.l2 and all(1e-12 <= value <= 1e6 for value in self.l2)):
            raise InputError(f"--l2 {list(self.l2)}: give penalties from 1e-12 to 1e6, such as 1,0.1,0.01.")
        if self.learning_rate is not None and not 0 < self.learning_rate < math.inf:
            raise InputError(f"--learning-rate {self.learning_rate} must be above 0.")
        if self.weight_decay is not None and not 0 <= self.weight_decay < math.inf:
            raise InputError(f"--weight-decay {self.weight_decay} must be 0 or more.")

    def for_family(self, family: str | None, paper: bool = False) -> tuple[SolverOptions, ...]:
        """The options for a backbone of this family, which decides the AdamW preset."""
        grid = None if self.l2 is None else tuple(sorted(set(self.l2), reverse=True))
        limit = int(self.max_iterations or LogisticOptions.max_iterations)
        selection = self.inner_folds and int(self.inner_folds), self.search or "auto"
        metric = self.metric or ("euclidean" if paper else "cosine")
        recipe = ("learning_rate", "weight_decay", "batch_size", "epochs")
        given = {name: getattr(self, name) for name in recipe if getattr(self, name) is not None}
        changes = {name: type(getattr(AdamWOptions, name))(value) for name, value in given.items()}
        options: dict[str, SolverOptions] = {
            "logistic": LogisticOptions("logistic", grid, limit, self.precision or "auto", *selection),
            "cuml": LogisticOptions("cuml", grid, limit, "float32", *selection),
            "ridge": RidgeOptions(grid),
            "knn": NeighborOptions(metric, int(self.neighbors or _NEIGHBORS[metric])),
            "adamw": replace(PRESETS[self.preset or family or "cnn"], **changes),
        }
        return tuple(options[solver] for solver in dict.fromkeys(self.solvers))

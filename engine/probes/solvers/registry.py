"""One record for each solver, with the facts that `fit`, `predict` and the analyses ask about it.

To add a solver:

1. Write a module in this folder with two functions. neighbors.py is the simplest example.

       solve(batch, options) -> Solution                from features and labels to each probe's outputs
       needs(shape, options, device) -> MemoryNeeds     what one matrix asks of memory

   batch.py describes `Batch` and `Solution`. `batch.blocks` serves rows from memory, a GPU or the cache
   alike, `score_held_out` scores held-out outputs, and `linear_solution` turns weights into a solution. If
   the outputs are logits, `find_temperatures` in temperature.py gives the column that calibrates them.
2. In options.py, write the class of options that it receives, with its `name`, and add it to `SolverOptions`.
   The user's `l2` arrives there as `grid`. Declare any new options for the user in a group in that file, and
   add the group to the bases of `ProbeOptions`, in probes/options.py.
3. Add its record to `SOLVERS`, below, under the same name. `--solver` then accepts it.
4. If it chooses a penalty or may fail to converge, add its class to `describe` in options.py, and to
   `_fit_caveats` in store/table.py, which report those things.
5. Test it against an independent solver in tests/probes/solvers/, and run `make docs`.

A solver's module is imported at first use, so that `--help` needs no torch.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from tunnelprobe.options.declaring import Options, identity
from tunnelprobe.options.protocols import Conventions
from tunnelprobe.probes.solvers.options import (
    PRESETS,
    AdamWOptions,
    DescentOptions,
    EpochOptions,
    LogisticOptions,
    MeanDifferenceOptions,
    NeighborOptions,
    PenaltyOptions,
    ProductOptions,
    RidgeOptions,
    SolverOptions,
    VoteOptions,
    WeightOptions,
)

if TYPE_CHECKING:
    import torch

    from tunnelprobe.probes.runtime.memory import MatrixShape, MemoryNeeds
    from tunnelprobe.probes.solvers.batch import Batch, Solution

TASKS = ("classes", "multilabel", "regression")


@dataclass(frozen=True)
class Solver:
    """Where a solver is, what it can fit, and which of its problems may be solved together."""

    module: str
    # The revision is part of every probe's key, and of a study's. Raise it when the solver's results change
    # beyond its tolerance, so that the kept ones are fitted again.
    revision: int
    tasks: tuple[str, ...]
    options: tuple[type[Options], ...]  # the groups of the user's options that it takes
    # It returns what the solver receives, from the options that were given, the protocol's conventions, and
    # the backbone's family.
    with_defaults: Callable[[dict[str, Any], Conventions, str | None], SolverOptions]

    has_weights: bool = True  # Its probes are linear, and can be exported.
    has_probabilities: bool = True  # Its outputs for classes are logits.
    # Its bias follows the classes' shares of train, so unlike outer folds can be evened afterwards.
    follows_shares: bool = False

    # The rest say which problems may share a matrix or a batch. By default, those on a matrix have the same
    # rows and the same folds.
    is_random: bool = False  # Its results follow the seed, so each probe needs a matrix by itself.
    weighs_rows: bool = False  # Folds and unused rows are row weights, so each problem may have its own.
    leaves_one_out: bool = False  # It uses no folds, unless the rows have groups.
    mixes_scores: bool = False  # Two-class probes that are chosen by different scores can share a matrix.
    pads_features: bool = True  # Features of zeros change no result, so unlike widths can share a batch.

    def needs(self, shape: "MatrixShape", options: SolverOptions, device: "torch.device") -> "MemoryNeeds":
        """Return what one matrix of this shape asks of memory."""
        needs: MemoryNeeds = import_module(self.module).needs(shape, options, device)
        return needs

    def solve(self, batch: "Batch", options: SolverOptions) -> "Solution":
        """Fit every probe of the batch."""
        solution: Solution = import_module(self.module).solve(batch, options)
        return solution


def _neighbor_defaults(
    given: dict[str, Any], conventions: Conventions, _family: str | None
) -> NeighborOptions:
    """Return knn's options. The protocol sets the default metric, and the metric sets the default count."""
    metric = given.get("metric", conventions.knn_metric)
    defaults = {"metric": metric, "neighbors": 20 if metric == "cosine" else 1}
    return NeighborOptions(**defaults | given)


def _adamw_defaults(given: dict[str, Any], _conventions: Conventions, family: str | None) -> AdamWOptions:
    """Return adamw's options, on the preset that was given or else that of the backbone's family."""
    return replace(PRESETS[given.get("preset") or family or "cnn"], **given)


SOLVERS = {
    "logistic": Solver(
        module="tunnelprobe.probes.solvers.logistic",
        revision=5,
        tasks=("classes", "multilabel"),
        options=(PenaltyOptions, DescentOptions, ProductOptions, WeightOptions),
        with_defaults=lambda given, *_: LogisticOptions(**given),
        weighs_rows=True,
        mixes_scores=True,
        follows_shares=True,
    ),
    "ridge": Solver(
        module="tunnelprobe.probes.solvers.ridge",
        revision=5,
        tasks=TASKS,
        options=(PenaltyOptions, WeightOptions),
        with_defaults=lambda given, *_: RidgeOptions(**given),
        has_probabilities=False,
        leaves_one_out=True,
        follows_shares=True,
    ),
    "mean-difference": Solver(
        module="tunnelprobe.probes.solvers.mean_difference",
        revision=1,
        tasks=("classes", "multilabel"),
        options=(),
        with_defaults=lambda *_: MeanDifferenceOptions(),
        has_probabilities=False,
        weighs_rows=True,
    ),
    "knn": Solver(
        module="tunnelprobe.probes.solvers.neighbors",
        revision=5,
        tasks=TASKS,
        options=(VoteOptions, WeightOptions),
        with_defaults=_neighbor_defaults,
        has_weights=False,
    ),
    "adamw": Solver(
        module="tunnelprobe.probes.solvers.adamw",
        revision=5,
        tasks=("classes",),
        options=(EpochOptions,),
        with_defaults=_adamw_defaults,
        is_random=True,
        pads_features=False,
    ),
    "cuml": Solver(
        module="tunnelprobe.probes.solvers.cuml",
        revision=5,
        tasks=("classes", "multilabel"),
        options=(PenaltyOptions, DescentOptions, WeightOptions),
        with_defaults=lambda given, *_: LogisticOptions(name="cuml", precision="float32", **given),
        weighs_rows=True,
        mixes_scores=True,
        follows_shares=True,
        pads_features=False,
    ),
}


def solver_identity(options: SolverOptions) -> list[object]:
    """Return all that decides a solver's results, as JSON values for a key."""
    return [options.name, SOLVERS[options.name].revision, identity(options)]

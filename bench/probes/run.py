"""`bench probes`: `fit` beside its peers, timed in one run.

A probe is one layer of one dataset. Its time covers reading the layer from the cache, choosing a penalty,
refitting and testing. Each method runs in fresh processes, and its clock starts after its imports and a small
fit to warm up. A run under 15 s is repeated, three times by default, and the median is reported.
"""

import logging
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import cast

import polars as pl
import torch

from tunnelprobe.bench.options import BenchProbesOptions
from tunnelprobe.bench.paper_workload import write_paper
from tunnelprobe.bench.probes.contest import Contest, MethodResult, find_baseline, run_fit
from tunnelprobe.bench.probes.peer_runs import ADAMW_LOOPS, PeerRunner, adamw_peer
from tunnelprobe.bench.probes.race import LOGISTIC_PEERS, TOLERANCES, RaceEntry, list_entries, mark_best, race
from tunnelprobe.bench.probes.table import tabulate
from tunnelprobe.bench.workloads import WORKLOADS, Search, Workload, write_workload
from tunnelprobe.cache.reading import open_cache
from tunnelprobe.devices import resolve_device
from tunnelprobe.errors import InputError
from tunnelprobe.extras import is_installed, require
from tunnelprobe.options.declaring import takes
from tunnelprobe.options.kinds import choice
from tunnelprobe.options.parsing import Names, as_names
from tunnelprobe.progress import Tally

# The peers of each workload when none is named. The other workloads have none.
_DEFAULT_PEERS = {
    "resnet": ("best", "adamw", "cuml"),
    "small": ("best", "cuml"),
    "wide": ("best", "cuml"),
    "heads": ("best", "cuml"),
    "paper": ("best", "cuml"),
    "folds": ("scikit-learn-cv",),
    "targets": ("best",),
    "few-shot": ("best",),
}
_WORKLOADS_FOR_ANY_CACHE = (None, "folds", "few-shot")
_MOST_WARM_UP_CLASSES = 10

_log = logging.getLogger(__name__)

# A function that writes caches in a folder, and returns their paths.
CacheWriter = Callable[[Path], list[Path]]


@dataclass(frozen=True)
class _Lineup:
    """The methods that are timed."""

    our_solvers: dict[str, str | None]  # each solver of ours, with its precision
    baseline: Path | None  # the folder of another version, which runs the same solvers
    race_entries: list[RaceEntry]  # the peers of the logistic solver
    adamw_loops: list[str]  # the names of the peers of the AdamW solver

    def __len__(self) -> int:
        return len(self.our_solvers) + len(self.race_entries) + len(self.adamw_loops)


@takes(BenchProbesOptions)
def bench_probes(options: BenchProbesOptions) -> pl.DataFrame:
    """Time each method on the caches, or on a workload, and return a row for each.

    Reading the cache is on the clock, and imports are not. probes/table.py explains the columns.
    """
    _check_sizes(options)
    workload_name = options.workload or "resnet"
    device = resolve_device(options.device)
    search = _choose_search(workload_name, options)
    lineup = _choose_lineup(workload_name, options, device)
    given_caches = [open_cache(path).path for path in options.caches]
    writers: list[CacheWriter]
    if workload_name == "paper":
        workloads = []
        writers = [partial(write_paper, options.scale or 1)]
    else:
        workloads = _resize_workload(workload_name, options.probes, options.rows)
        writers = [partial(write_workload, workload) for workload in workloads]
    _note_loose_reference(lineup.race_entries)

    tables = []
    tally = Tally(options.progress, "bench probes", len(writers) * len(lineup), "methods")
    with tempfile.TemporaryDirectory(prefix="tunnelprobe-bench-") as folder:
        scratch = Path(folder)
        warm_up = _write_warm_up(workloads, search, scratch / "warm-up")
        for index, write in enumerate(writers):
            caches = given_caches or write(scratch / str(index))
            contest = Contest(caches, search, options.memory, device, options.repeats, scratch, warm_up)
            tables.append(_run_contest(contest, lineup, tally))
    return pl.concat(tables)


def _run_contest(contest: Contest, lineup: _Lineup, tally: Tally) -> pl.DataFrame:
    """Time our solvers and then the peers on one set of caches, and return their table."""
    ours = []
    for solver, precision in lineup.our_solvers.items():
        for result in run_fit(contest, solver, precision, lineup.baseline):
            _note_result(result)
            ours.append(result)
        tally.add()
    single_target = _time_single_target(contest, lineup) if contest.search.n_targets else None

    assert ours[0].probes is not None
    runner = PeerRunner(contest, ours[0].probes)
    peers = []

    def record(result: MethodResult) -> None:
        """Log and keep a peer's result, and count it as progress."""
        _note_result(result)
        peers.append(result)
        tally.add()

    for result in race(lineup.race_entries, runner):
        record(result)
    for name in lineup.adamw_loops:
        peer = adamw_peer(name, contest.device)
        record(runner.repeat(peer, runner.run_once(peer)))

    table = tabulate(ours, mark_best(peers), contest.device)
    if single_target is None:
        return table
    return pl.concat([table, tabulate([single_target], [], contest.device)])


def _time_single_target(contest: Contest, lineup: _Lineup) -> MethodResult:
    """Time our first solver on the first target alone, to show what the other targets add."""
    solver, precision = next(iter(lineup.our_solvers.items()))
    smaller = replace(contest, search=replace(contest.search, n_targets=1))
    (result,) = run_fit(smaller, solver, precision, baseline=None)
    return replace(result, method=f"{result.method}, one target")


def _check_sizes(options: BenchProbesOptions) -> None:
    """Raise InputError if an option that sizes the work does not apply to the workload or the caches."""
    is_resized = bool(options.probes or options.rows)
    if options.caches and (options.workload not in _WORKLOADS_FOR_ANY_CACHE or is_resized):
        raise InputError(
            "--probes, --rows and every --workload but folds and few-shot make up their own features. "
            "Leave them or --cache out."
        )
    is_paper = options.workload == "paper"
    if (is_paper and is_resized) or (not is_paper and options.scale):
        raise InputError("--scale sizes --workload paper, and --probes and --rows size the others.")


def _choose_search(workload_name: str, options: BenchProbesOptions) -> Search:
    """Return what the workload fits on each layer, with the penalties of `--l2` if there are any."""
    search = Search() if workload_name == "paper" else WORKLOADS[workload_name].search
    if options.l2 is None:
        return search
    penalties = cast(tuple[float, ...], options.l2)  # as its kind reads it
    return replace(search, grid=tuple(sorted(penalties, reverse=True)))


def _choose_lineup(workload_name: str, options: BenchProbesOptions, device: torch.device) -> _Lineup:
    """Return the peers, and each solver of ours that has a peer. With no peer, ours is the logistic one."""
    if options.peers is None:
        names = _default_peers(workload_name, device)
    else:
        names = _check_peers(options.peers, device)
    adamw_loops = [name for name in names if name in ADAMW_LOOPS]
    logistic_peers = [name for name in names if name not in ADAMW_LOOPS]
    race_entries = list_entries(logistic_peers, device)

    our_solvers: dict[str, str | None] = {}
    if logistic_peers or not adamw_loops:
        our_solvers["logistic"] = options.precision
    if adamw_loops:
        our_solvers["adamw"] = None
    baseline = None if options.baseline is None else find_baseline(options.baseline)
    return _Lineup(our_solvers, baseline, race_entries, adamw_loops)


def _default_peers(workload_name: str, device: torch.device) -> list[str]:
    """Return the names of a workload's peers, without cuML if it cannot run here."""
    has_cuml = device.type == "cuda" and is_installed("cuml")
    return [name for name in _DEFAULT_PEERS.get(workload_name, ()) if name != "cuml" or has_cuml]


def _check_peers(peers: Names, device: torch.device) -> list[str]:
    """Return the names in `--peers`. Raise an error if one is unknown or cannot run here."""
    names = [name for name in as_names(peers) if name != "none"]
    for name in names:
        if ":" not in name:  # a setting, such as lbfgs:1e-3, is checked when it is parsed
            choice(*LOGISTIC_PEERS, *ADAMW_LOOPS).check("peers", name)
        if name.partition(":")[0] == "cuml":
            require("cuml", "--peers cuml")
            if device.type != "cuda":
                raise InputError("--peers cuml needs a CUDA device. On a CPU, use --peers best.")
    return names


def _resize_workload(name: str, n_layers: int | None, n_rows: int | None) -> list[Workload]:
    """Return a workload with these sizes. For `scaling`, also return it with ten times the rows."""
    workload = WORKLOADS[name]
    if n_layers is not None:
        workload = replace(workload, widths=tuple(islice(cycle(workload.widths), n_layers)))
    if n_rows is not None:
        workload = replace(workload, n_train=n_rows)
    if workload.n_train < 2 * workload.n_classes:
        raise InputError(
            f"--rows {workload.n_train} is too few for {workload.n_classes} classes. "
            "Give two a class or more."
        )
    if name == "scaling":
        return [workload, replace(workload, n_train=10 * workload.n_train)]
    return [workload]


def _write_warm_up(workloads: list[Workload], search: Search, folder: Path) -> Path:
    """Write the small cache that every method fits off the clock, and return its path."""
    n_classes = min([_MOST_WARM_UP_CLASSES, *(workload.n_classes for workload in workloads)])
    small = Workload(widths=(300,), n_train=250, n_test=100, n_classes=n_classes, search=search)
    (cache,) = write_workload(small, folder)
    return cache


def _note_loose_reference(entries: list[RaceEntry]) -> None:
    """Log a note if peers of several tolerances are held to the accuracy of one that has not converged."""
    tolerances = {entry.tolerance for entry in entries}
    if len(tolerances) > 1 and min(tolerances) > min(TOLERANCES):
        _log.info(f"No peer runs to convergence, so accuracy is held to that at {min(tolerances):g}.")


def _note_result(result: MethodResult) -> None:
    """Log a method's time and accuracy, so that a long benchmark shows what it has found so far."""
    if result.timing is None:
        return
    name = result.method
    if result.tolerance:
        name += f" at {result.tolerance:g}"
    outcome = "stopped" if result.probes is None else f"accuracy {result.accuracy:.2%}"
    _log.info(f"{name} ({result.solver}): {result.seconds:.3g} s, {outcome}")

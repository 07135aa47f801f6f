"""How each peer is arranged on the cores or the GPU, and timed there."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import polars as pl
import sklearn
import torch
from joblib import parallel_config
from joblib.externals.loky import get_reusable_executor

from tunnelprobe.bench import probe_peers
from tunnelprobe.bench.contest import LAYER_KEY, Contest, Result
from tunnelprobe.bench.peer_solvers import solve
from tunnelprobe.bench.probe_peers import PeerLayer, Record
from tunnelprobe.bench.timing import Timing, median, needs_repeat, time_calls
from tunnelprobe.bench.workloads import Search
from tunnelprobe.cache.reading import open_cache
from tunnelprobe.devices import exact_float32, usable_cores
from tunnelprobe.probes.settings import PRESETS

_NAMES = {
    "lbfgs": "scikit-learn lbfgs",
    "newton-cg": "scikit-learn newton-cg",
    "torch": "torch LBFGS",
    "cuml": "cuML QN",
}
LOOPS = {"adamw": "DataLoader loop", "adamw-tensors": "tensor loop"}
_PRELOAD = (__name__, "torch._dynamo")  # an optimizer imports the second
_CV_TOLERANCE = 1e-3
_CV_JOBS = 5  # one a fold


@dataclass(frozen=True)
class Peer:
    method: str
    probes: Callable[[PeerLayer, Search], list[Record]]
    solver: str = "logistic"
    tolerance: float | None = None
    device: str = "cpu"
    backend: str | None = None  # of joblib, for a peer that shares a layer's work among the cores itself
    jobs: int = 1
    one_thread: bool = False  # NumPy's and SciPy's BLAS threads get in each other's way


def path_peer(method: str, tolerance: float, device: torch.device, stop_early: bool = True) -> Peer:
    where = str(device) if method in ("torch", "cuml") else "cpu"
    solver = partial(solve, method=method, tolerance=tolerance)
    probes = partial(probe_peers.path_probes, solve=solver, device=where, stop_early=stop_early)
    return Peer(_NAMES[method], probes, tolerance=tolerance, device=where, one_thread=method != "torch")


def adamw_peer(name: str, device: torch.device) -> Peer:
    resident, where = name == "adamw-tensors", str(device)
    probes = partial(probe_peers.adamw_probes, options=PRESETS["cnn"], device=where, resident=resident)
    return Peer(LOOPS[name], probes, "adamw", device=where)


def cross_validating_peers() -> list[Peer]:
    """`LogisticRegressionCV` in each arrangement that may be its fastest."""

    def arranged(words: str, backend: str | None, jobs: int) -> Peer:
        probes = partial(probe_peers.cross_validated_probes, tolerance=_CV_TOLERANCE, jobs=jobs)
        name = f"LogisticRegressionCV, folds in {words}"
        return Peer(name, probes, tolerance=_CV_TOLERANCE, backend=backend, jobs=jobs, one_thread=jobs > 1)

    peers, jobs = [arranged("turn", None, 1)], min(usable_cores(), _CV_JOBS)
    if jobs > 1:
        peers += [arranged("processes", "loky", jobs), arranged("threads", "threading", _CV_JOBS)]
    return peers


@contextmanager
def _prepared(peer: Peer, search: Search, warm_up: PeerLayer) -> Iterator[None]:
    """Everything that a worker does off the clock."""
    with ExitStack() as stack:
        stack.enter_context(exact_float32())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(sklearn.config_context(assume_finite=True, skip_parameter_validation=True))
        if peer.backend == "loky":
            stack.enter_context(parallel_config("loky", inner_max_num_threads=1))
            stack.callback(lambda: get_reusable_executor(reuse=True).shutdown())
        elif peer.backend:
            stack.enter_context(parallel_config(peer.backend))
        # Pays for late imports, a forked process's page faults, and the start of CUDA or of joblib's pool.
        peer.probes(warm_up, replace(search, grid=search.grid[:1], seeds=1))
        if peer.device != "cpu":
            torch.cuda.reset_peak_memory_stats(peer.device)
        yield


def _run(peer: Peer, target: PeerLayer, search: Search) -> tuple[list[Record], int]:
    """The records, and the peak of GPU memory so far."""
    records = peer.probes(target, search)
    return records, 0 if peer.device == "cpu" else torch.cuda.max_memory_allocated(peer.device)


class PeerRunner:
    """Times peers on the layers of our table."""

    def __init__(self, contest: Contest, probes: pl.DataFrame) -> None:
        # Widest first, so that the processes end together.
        layers = probes.sort("n_features", descending=True, maintain_order=True).select(LAYER_KEY)
        keys = layers.unique(maintain_order=True).rows()
        parts = max(1, min(contest.search.targets, usable_cores() // len(keys)))  # so that no core idles
        self._keys = [key for key in keys for _ in range(parts)]
        self._targets = [
            PeerLayer(Path(key[0]), key[1], key[2], n, parts) for key in keys for n in range(parts)
        ]
        self._contest = contest

    def once(self, peer: Peer, limit: float = math.inf) -> Result:
        """One run, which is stopped after `limit` seconds. Objectives are worked out off the clock."""
        timing = self._time(peer, limit)
        if timing.stopped:
            return Result(peer.method, peer.solver, timing, None, peer.tolerance, "stopped")
        rows = []
        for key, target, records in zip(self._keys, self._targets, timing.values, strict=True):
            if peer.solver == "logistic":
                reached = probe_peers.objectives(target, self._contest.search, records)
                for record, objective in zip(records, reached, strict=True):
                    del record["model"]
                    record["objective"] = objective
            rows += [dict(zip(LAYER_KEY, key, strict=True)) | record for record in records]
        return Result(peer.method, peer.solver, timing, pl.DataFrame(rows), peer.tolerance)

    def repeated(self, peer: Peer, first: Result) -> Result:
        """The first result, with the median time if it was short."""
        assert first.timing is not None
        timings = [first.timing]
        while needs_repeat(timings, self._contest.repeats):
            timings.append(replace(self._time(peer, math.inf), values=[]))
        return replace(first, timing=median(timings))

    def _time(self, peer: Peer, limit: float) -> Timing:
        """A process for each core, which is a peer's fastest arrangement on a CPU, or one on a GPU."""
        cores, search, small = usable_cores(), self._contest.search, open_cache(self._contest.warm_up)
        processes = 1 if peer.device != "cpu" or peer.backend else min(cores, len(self._targets))
        threads = 1 if peer.one_thread else cores // processes
        setup = partial(_prepared, peer, search, PeerLayer(small.path, small.datasets[0], small.layers[0]))
        calls = [partial(_run, peer, target, search) for target in self._targets]
        preload = _PRELOAD if peer.device == "cpu" else ()
        timing = time_calls(
            calls, processes=processes, threads=threads, setup=setup, limit=limit, preload=preload
        )
        gpu_bytes = max((peak for _, peak in timing.values), default=0)
        values = [records for records, _ in timing.values]
        return replace(timing, values=values, peak_bytes=gpu_bytes or timing.peak_bytes)

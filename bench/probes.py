"""The probe benchmark: `fit` beside its peers, in one run. One probe is one layer of one dataset."""

import tempfile
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl
import torch

from tunnelprobe.bench import probe_peers
from tunnelprobe.bench.timing import Timing, median_timing, product_rate, time_calls
from tunnelprobe.bench.workloads import WORKLOADS, write_workload
from tunnelprobe.cache.reading import open_cache
from tunnelprobe.devices import has_bfloat16, resolve_device, usable_cores
from tunnelprobe.errors import InputError, TunnelprobeWarning
from tunnelprobe.extras import is_installed
from tunnelprobe.files import PathLike
from tunnelprobe.names import check_choice
from tunnelprobe.probes.logistic import product_type
from tunnelprobe.probes.options import DEFAULT_GRID, PRESETS, check_count, parse_penalties
from tunnelprobe.probes.run import fit
from tunnelprobe.progress import Progress, Tally

PEERS = ("scikit-learn", "scikit-learn-full", "adamw", "adamw-tensors", "cuml")
_LOOPS = {"adamw": "DataLoader loop", "adamw-tensors": "tensor loop"}
_PEER_MODULES = ("tunnelprobe.bench.probe_peers", "torch._dynamo")  # an optimizer imports the second
_KEY = ("cache", "dataset", "layer")


@dataclass(frozen=True)
class _Contest:
    caches: Sequence[Path]
    grid: tuple[float, ...]
    memory: int | str | None
    device: torch.device
    scratch: Path


@dataclass(frozen=True)
class _Result:
    method: str
    solver: str  # results are compared within a solver
    timing: Timing
    probes: pl.DataFrame
    product_type: torch.dtype | None = None  # ours only


def _fit(caches: Sequence[Path], scratch: Path, options: dict[str, Any]) -> tuple[pl.DataFrame, int]:
    """The table, and the peak of GPU memory. A new `out` each time, so that nothing is reused."""
    with warnings.catch_warnings(action="ignore", category=TunnelprobeWarning):
        table = fit(caches, out=Path(tempfile.mkdtemp(dir=scratch)) / "probes.parquet", **options)
    return table, torch.cuda.max_memory_allocated(options["device"]) if "cuda" in options["device"] else 0


def _run_ours(contest: _Contest, solver: str, precision: str | None = None) -> _Result:
    options: dict[str, Any] = {"solver": solver, "memory": contest.memory, "device": str(contest.device)}
    options |= {"preset": "cnn"} if solver == "adamw" else {"l2": contest.grid, "precision": precision}
    call = partial(_fit, contest.caches, contest.scratch, options)
    timing = median_timing(
        partial(time_calls, [call], modules=[__name__], processes=1, threads=usable_cores())
    )
    table, gpu_bytes = timing.values[0]
    opened = [open_cache(path) for path in contest.caches]
    paths = {(one.backbone, dataset): str(one.path) for one in opened for dataset in one.datasets}
    table = table.with_columns(cache=pl.Series([paths[key] for key in table["backbone", "dataset"].rows()]))
    timing = replace(timing, peak_bytes=gpu_bytes or timing.peak_bytes)
    if solver == "cuml":
        return _Result("cuML", "logistic", timing, table)
    rows, width = table.select("n_train", "n_features").max().row(0)
    dtype = product_type(precision or "float32", rows, width, contest.device)
    return _Result(f"tunnelprobe {str(dtype).removeprefix('torch.')}", solver, timing, table, dtype)


def _run_peer(contest: _Contest, peer: str, probes: pl.DataFrame) -> _Result:
    """A process per core with one thread each, widest layers first: a peer's fastest arrangement on a CPU."""
    if peer == "cuml":
        return _run_ours(contest, "cuml")
    keys = probes.sort("n_features", descending=True, maintain_order=True).select(_KEY)
    targets = [probe_peers.Target(Path(cache), dataset, layer) for cache, dataset, layer in keys.rows()]
    on_gpu = peer in _LOOPS and contest.device.type == "cuda"
    processes = 1 if on_gpu else min(usable_cores(), len(targets))
    if peer in _LOOPS:
        recipe: dict[str, Any] = {"options": PRESETS["cnn"], "resident": peer == "adamw-tensors"}
        probe = partial(probe_peers.adamw_probe, device=str(contest.device), **recipe)
    else:
        probe = partial(probe_peers.scikit_learn_probe, grid=contest.grid, stop_early="full" not in peer)
    calls = [partial(probe, target) for target in targets]
    threads = usable_cores() // processes if peer in _LOOPS else 1
    timing = median_timing(
        partial(time_calls, calls, modules=_PEER_MODULES, processes=processes, threads=threads)
    )
    for target, row in zip(targets, timing.values, strict=True):
        if "model" in row:
            row["objective"] = probe_peers.logistic_objective(target, row["l2"], *row.pop("model"))
    table = keys.hstack(pl.DataFrame(timing.values))
    return _Result(_LOOPS.get(peer, peer), "adamw" if peer in _LOOPS else "logistic", timing, table)


def _row(result: _Result, results: Sequence[_Result], device: torch.device) -> dict[str, Any]:
    """Ratios and gaps are to this solver's first peer; the objective's where both chose one penalty."""
    probes, seconds = result.probes, result.timing.seconds
    rivals = [one for one in results if one.solver == result.solver]
    peer = next((one for one in rivals if one.product_type is None), None)
    row: dict[str, Any] = {
        "solver": result.solver,
        "method": result.method,
        "n_train": rivals[0].probes["n_train"].max(),
        "probes": probes.height,
        "seconds": seconds,
        "probes_per_second": probes.height / seconds,
        "speedup": peer and peer.timing.seconds / seconds,
        "accuracy": probes["accuracy"].mean(),
        "largest_accuracy_gap": None,
        "objective_gap": None,
        "converged": probes["converged"].mean() if "converged" in probes else None,
        "peak_mb": result.timing.peak_bytes / 1e6,
        "product_share": None,
    }
    if peer is not None:
        paired = probes.join(peer.probes, on=_KEY)
        row["largest_accuracy_gap"] = (paired["accuracy"] - paired["accuracy_right"]).abs().max()
    if result.solver == "logistic" and peer is not None:
        paired = probes.join(peer.probes, on=[*_KEY, "l2"])
        row["objective_gap"] = (paired["objective"] / paired["objective_right"] - 1).max()
    if result.product_type is not None:
        operations = (
            4 * (probes["passes"] * probes["n_train"] * probes["n_features"] * probes["n_classes"]).sum()
        )
        row["product_share"] = float(operations) / seconds / product_rate(device, result.product_type)
    return row


def _contests(
    contest: _Contest, workload: str | None, n_probes: int | None, n_rows: int | None
) -> Iterator[_Contest]:
    if contest.caches:
        yield contest
        return
    chosen = WORKLOADS[workload or "resnet"]
    widths = chosen.widths if n_probes is None else (chosen.widths * n_probes)[:n_probes]
    n_train = n_rows or chosen.n_train
    if n_train < 2 * chosen.n_classes:
        raise InputError(
            f"--rows {n_train} is too few for {chosen.n_classes} classes. Give two a class or more."
        )
    for rows in (n_train, 10 * n_train) if workload == "scaling" else (n_train,):
        sized = replace(chosen, widths=widths, n_train=rows)
        yield replace(contest, caches=write_workload(sized, contest.scratch / str(rows)))


def bench_probes(
    caches: Sequence[PathLike] = (),
    *,
    workload: str | None = None,
    probes: int | None = None,
    rows: int | None = None,
    peers: Sequence[str] | None = None,
    l2: str | Sequence[float] = DEFAULT_GRID,
    memory: int | str | None = None,
    device: str = "auto",
    progress: Progress | None = None,
) -> pl.DataFrame:
    """A row for each method, on the caches or on a built-in workload. Cache reads count; imports do not."""
    check_choice("--workload", workload, tuple(WORKLOADS))
    check_count("--probes", probes)
    check_count("--rows", rows)
    grid = tuple(sorted(parse_penalties(l2), reverse=True))
    if caches and (workload or probes or rows):
        raise InputError(
            "--workload, --probes and --rows make up their own features. Leave them or --cache out."
        )
    chosen = resolve_device(device)
    if peers is None:
        cuml = ["cuml"] if chosen.type == "cuda" and is_installed("cuml") else []
        peers = {"scaling": [], "small": ["scikit-learn", *cuml]}.get(
            workload or "", ["scikit-learn", "adamw", *cuml]
        )
    for peer in peers:
        check_choice("--peers", peer, PEERS)
    ours: list[tuple[str, str | None]] = [("adamw", None)] if set(peers) & set(_LOOPS) else []
    if not peers or set(peers) - set(_LOOPS):
        ours[:0] = [("logistic", name) for name in ("bfloat16", "float32")[not has_bfloat16(chosen) :]]
    table = []
    with tempfile.TemporaryDirectory(prefix="tunnelprobe-bench-") as scratch:
        given = _Contest([Path(path) for path in caches], grid, memory, chosen, Path(scratch))
        tally = Tally(
            progress, "bench probes", (len(ours) + len(peers)) * (1 + (workload == "scaling")), "methods"
        )
        for contest in _contests(given, workload, probes, rows):
            results = []
            for solver, precision in ours:
                results.append(_run_ours(contest, solver, precision))
                tally.add()
            for peer in peers:
                results.append(_run_peer(contest, peer, results[0].probes))
                tally.add()
            table += [
                _row(result, results, chosen)
                for result in sorted(results, key=lambda one: one.solver != "logistic")
            ]
    return pl.DataFrame(table)

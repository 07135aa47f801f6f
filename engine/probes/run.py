"""`fit`: from caches to a table of probes."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from os import PathLike as OsPathLike
from pathlib import Path

import polars as pl

from tunnelprobe.cache.reading import Cache, open_cache
from tunnelprobe.cluster import Job, open_cluster
from tunnelprobe.columns import PROBE_SCHEMA
from tunnelprobe.devices import resolve_device
from tunnelprobe.errors import InputError, warn
from tunnelprobe.extras import require
from tunnelprobe.files import PathLike
from tunnelprobe.names import match_names
from tunnelprobe.options import takes
from tunnelprobe.probes.options import FitOptions
from tunnelprobe.probes.scheduling import GPU_JOBS, Resources, run_jobs
from tunnelprobe.probes.settings import (
    DEFAULT_GRID,
    LogisticOptions,
    RidgeOptions,
    SolverOptions,
    solver_options,
)
from tunnelprobe.probes.store import Record, Store, store_beside
from tunnelprobe.probes.tasks import Task, group_jobs, list_tasks
from tunnelprobe.progress import Progress, Tally
from tunnelprobe.tables import check_table_path, read_table, write_table

_log = logging.getLogger(__name__)


@takes(FitOptions)
def fit(options: FitOptions) -> pl.DataFrame:
    """Fit a probe for each cache, dataset, layer, solver, number of shots and seed; return a row for each.

    `layers` and `datasets` are names or globs; None means all. The solver is `logistic`, or `adamw` under
    `protocol="paper"`. With `out`, the table is written there and each probe is kept beside it as it
    finishes, so that a later call computes only what is missing. `export` keeps weights for `load_probe`.
    """
    caches, out, scheduler = options.caches, options.out, options.scheduler
    if options.seeds > 1 and None in options.shot_counts and options.solvers != ["adamw"]:
        warn(
            "With all rows, a seed changes at most the choice of penalty, except for adamw. Such seeds are "
            "not independent repeats, so do not pair by them. For repeats, use --shots."
        )
    # A scheduler's workers may have devices that this machine lacks.
    device_type = resolve_device(options.device).type if scheduler is None else None
    if "cuml" in options.solvers and scheduler is None:
        require("cuml", "--solver cuml")
        if device_type != "cuda":
            raise InputError("--solver cuml needs a CUDA device. On a CPU, use --solver logistic.")
    if options.export and (out is None or options.solvers == ["knn"]):
        raise InputError(
            "--export needs --out, beside which the probes are kept, and a solver other than knn."
        )

    opened = _open_caches([caches] if isinstance(caches, str | OsPathLike) else caches)
    where = opened[0].path if len(opened) == 1 else "any of the caches"
    layers = match_names(options.layers, [name for one in opened for name in one.layers], "layer", where)
    datasets = match_names(options.datasets, [n for one in opened for n in one.datasets], "dataset", where)
    tasks: list[Task] = []
    for cache in opened:
        solvers = [solver_options(options, solver, cache.family) for solver in options.solvers]
        for name in cache.datasets:
            if name in datasets:
                tasks += list_tasks(cache, name, layers, solvers, options.shot_counts, options.seeds)
    if not tasks:
        raise InputError("No cache has those layers and datasets together. See them with `tunnelprobe info`.")

    store = None if out is None else _open_store(Path(out), opened)
    resources = Resources(options.device, int(options.memory or 0) or None, options.export)
    tasks = [replace(task, store=store) for task in tasks]
    results = _solve_missing(tasks, resources, options.workers, scheduler, options.progress)
    table = _tabulate(tasks, results, opened, store)
    if out is not None:
        write_table(table, out)
    _warn_of_doubts(tasks, results)
    return table


def _open_caches(paths: Sequence[PathLike]) -> list[Cache]:
    """Several caches may hold one backbone's datasets, but two backbones may not share a name."""
    if not paths:
        raise InputError("Give at least one cache.")
    caches = list({cache.path.resolve(): cache for cache in map(open_cache, paths)}.values())
    for number, cache in enumerate(caches):
        if not cache.datasets:
            raise InputError(f"{cache.path} has no datasets yet. Add one with extract or import.")
        if taken := sorted(set(cache.variables) & set(PROBE_SCHEMA)):
            raise InputError(f'{cache.path} has a variable "{taken[0]}", a name that the probes table uses.')
        for other in caches[:number]:
            if other.backbone != cache.backbone:
                continue
            if other.identity != cache.identity:
                raise InputError(
                    f'{other.path} and {cache.path} hold different backbones, both named "{cache.backbone}". '
                    "Rename one cache, or give it another --name."
                )
            if shared := sorted(set(other.datasets) & set(cache.datasets)):
                raise InputError(
                    f'{other.path} and {cache.path} both hold "{shared[0]}". Give only one of them.'
                )
    return caches


def _open_store(out: Path, caches: Sequence[Cache]) -> Store:
    for cache in caches:
        if out.resolve().is_relative_to(cache.path.resolve()):
            raise InputError(f"--out {out} is inside the cache {cache.path}. Choose a place outside it.")
    check_table_path(out)
    store = Store(store_beside(out.absolute()))
    if out.exists() and out.stat().st_size and not store.check_version():
        try:
            read_table(out, required=("probe_key",))
        except InputError:
            raise InputError(
                f"--out {out} exists and is not a table from fit. Choose another name."
            ) from None
    store.create()
    return store


def _solve_missing(
    tasks: Sequence[Task],
    resources: Resources,
    workers: int | None,
    scheduler: str | None,
    progress: Progress | None,
) -> dict[str, Record]:
    results: dict[str, Record] = {}
    distinct = list({task.key: task for task in tasks}.values())
    for task in distinct:
        with_weights = resources.export and task.options.name != "knn"
        if task.store and (record := task.store.finished(task.key, with_weights)):
            results[task.key] = record
    if results:
        _log.info(f"{len(results):,} of {len(distinct):,} probes were already fitted, and are reused.")
    tally = Tally(progress, "fit", len(distinct), "probes", done=len(results))
    if len(results) == len(distinct):
        return results
    with open_cluster(workers, scheduler, resources.device) as cluster:
        # Grouping comes first, so that a resumed run solves the same batches as an uninterrupted one.
        device_type = cluster.device_type(resources.device)
        jobs = [
            [task for task in job if task.key not in results] for job in group_jobs(distinct, device_type)
        ]
        jobs = [job for job in jobs if job]
        if cluster.in_process:
            return results | run_jobs(jobs, resources, tally.add)
        resources, errors = replace(resources, neighbors=workers or 1), []
        # A GPU reads ahead only among the jobs that it gets at once.
        step = 1 if device_type == "cpu" else max(1, min(2 * GPU_JOBS, len(jobs) // (4 * cluster.size)))
        remote = [
            Job(str(n), run_jobs, {"jobs": jobs[n : n + step], "resources": resources})
            for n in range(0, len(jobs), step)
        ]
        for outcome in cluster.run(remote):
            if outcome.error is None:
                results |= outcome.value
                tally.add(len(outcome.value))
            else:
                errors.append(outcome.error)
    if errors:
        _log.info(
            f"{len(errors)} of {len(remote)} jobs failed; the others finished. The first failure follows."
        )
        raise errors[0]
    return results


def _tabulate(
    tasks: Sequence[Task], results: dict[str, Record], caches: Sequence[Cache], store: Store | None
) -> pl.DataFrame:
    folder = {"store": None if store is None else str(store.folder)}
    table = pl.DataFrame([task.row | results[task.key] | folder for task in tasks], schema=PROBE_SCHEMA)
    variables: dict[str, Record] = {}
    for cache in caches:
        variables.setdefault(cache.backbone, {"backbone": cache.backbone}).update(cache.variables)
    described = pl.DataFrame(list(variables.values()), infer_schema_length=None, strict=False)
    return table.join(described, on="backbone", how="left", maintain_order="left")


def _doubts(options: SolverOptions, record: Record) -> Iterator[str]:
    if not isinstance(options, LogisticOptions | RidgeOptions):
        return
    if isinstance(options, LogisticOptions) and not record["converged"]:
        yield (
            "did not converge ({}). Raise --max-iterations, or use a stronger --l2."
            if record["iterations"] >= options.max_iterations
            else "did not converge ({}): float32 rounding ended their descent, so more iterations will not "
            "help. Use a stronger --l2."
        )
    if options.grid is not None and record.get("l2_at_edge"):
        yield "chose a penalty at the edge of the grid ({}). A wider --l2 may do better."
    if len(options.grid or DEFAULT_GRID) > 1 and record.get("val_accuracy") is None:
        yield "had no row to hold out ({}), and took the middle penalty of the grid."


def _warn_of_doubts(tasks: Sequence[Task], results: dict[str, Record]) -> None:
    places = defaultdict(list)
    for task in tasks:
        for text in _doubts(task.options, results[task.key]):
            places[text].append(f"{task.row['dataset']} {task.row['layer']}")
    for text, names in places.items():
        where = ", ".join(dict.fromkeys(names[:3])) + (", ..." if len(names) > 3 else "")
        warn(f"{len(names)} of {len(tasks)} probes {text.format(where)}")

"""`fit`: from caches to a table of probes."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike as OsPathLike
from pathlib import Path

import polars as pl

from tunnelprobe.cache.reading import Cache, open_cache
from tunnelprobe.cluster import Job, open_cluster
from tunnelprobe.devices import resolve_device
from tunnelprobe.errors import InputError, warn
from tunnelprobe.extras import require
from tunnelprobe.files import PathLike
from tunnelprobe.names import as_names, check_choice, match_names
from tunnelprobe.probes.columns import PROBE_SCHEMA
from tunnelprobe.probes.options import (
    LogisticOptions,
    SolverRequest,
    check_count,
    parse_penalties,
    parse_shots,
)
from tunnelprobe.probes.scheduling import GPU_JOBS, Resources, run_jobs
from tunnelprobe.probes.store import Record, Store, store_beside
from tunnelprobe.probes.tasks import Task, group_jobs, list_tasks
from tunnelprobe.progress import Progress, Tally
from tunnelprobe.sizes import parse_size
from tunnelprobe.tables import check_table_path, read_table, write_table

_log = logging.getLogger(__name__)


def fit(
    caches: PathLike | Sequence[PathLike],
    *,
    layers: str | Sequence[str] | None = None,
    datasets: str | Sequence[str] | None = None,
    solver: str | Sequence[str] | None = None,
    l2: float | str | Sequence[float] | None = None,
    shots: int | str | Sequence[int | None] | None = None,
    seeds: int = 1,
    protocol: str | None = None,
    max_iterations: int | None = None,
    precision: str | None = None,
    metric: str | None = None,
    neighbors: int | None = None,
    preset: str | None = None,
    learning_rate: float | None = None,
    weight_decay: float | None = None,
    batch_size: int | None = None,
    epochs: int | None = None,
    inner_folds: int | None = None,
    search: str | None = None,
    memory: int | str | None = None,
    device: str = "auto",
    out: PathLike | None = None,
    export: bool = False,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
) -> pl.DataFrame:
    """Fit a probe for each cache, dataset, layer, solver, number of shots and seed; return a row for each.

    `layers` and `datasets` are names or globs; None means all. The solver is `logistic`, or `adamw` under
    `protocol="paper"`. With `out`, the table is written there and each probe is kept beside it as it
    finishes, so that a later call computes only what is missing. `export` keeps weights for `load_probe`.
    """
    check_choice("--protocol", protocol, ("paper",))
    request = SolverRequest(
        solvers=tuple(as_names(solver) or ["adamw" if protocol else "logistic"]),
        l2=None if l2 is None else parse_penalties(l2),
        max_iterations=max_iterations,
        precision=precision,
        metric=metric,
        neighbors=neighbors,
        preset=preset,
        learning_rate=learning_rate,
        weight_decay=weight_decay,
        batch_size=batch_size,
        epochs=epochs,
        inner_folds=inner_folds,
        search=search,
    )
    shot_counts = parse_shots(shots)
    check_count("--seeds", seeds)
    if seeds > 1 and None in shot_counts and set(request.solvers) != {"adamw"}:
        warn(
            "With all rows, a seed changes at most the choice of penalty, except for adamw. Such seeds are "
            "not independent repeats, so do not pair by them. For repeats, use --shots."
        )
    budget = None if memory is None else parse_size(memory, "--memory")
    # A scheduler's workers may have devices that this machine lacks.
    device_type = resolve_device(device).type if scheduler is None else None
    if "cuml" in request.solvers and scheduler is None:
        require("cuml", "--solver cuml")
        if device_type != "cuda":
            raise InputError("--solver cuml needs a CUDA device. On a CPU, use --solver logistic.")
    if export and (out is None or request.solvers == ("knn",)):
        raise InputError(
            "--export needs --out, beside which the probes are kept, and a solver other than knn."
        )

    opened = _open_caches([caches] if isinstance(caches, str | OsPathLike) else caches)
    where = opened[0].path if len(opened) == 1 else "any of the caches"
    layer_names = match_names(layers, [name for one in opened for name in one.layers], "layer", where)
    dataset_names = match_names(datasets, [name for one in opened for name in one.datasets], "dataset", where)
    tasks: list[Task] = []
    for cache in opened:
        solvers = request.for_family(cache.family, paper=protocol is not None)
        for name in cache.datasets:
            if name in dataset_names:
                tasks += list_tasks(cache, name, layer_names, solvers, shot_counts, seeds)
    if not tasks:
        raise InputError("No cache has those layers and datasets together. See them with `tunnelprobe info`.")

    store = None if out is None else _open_store(Path(out).expanduser(), opened)
    resources = Resources(str(device), budget, export)
    tasks = [replace(task, store=store) for task in tasks]
    results = _solve_missing(tasks, resources, workers, scheduler, progress)
    table = _tabulate(tasks, results, opened, store)
    if out is not None:
        write_table(table, Path(out).expanduser())
    _warn_of_doubts(table, max_iterations or LogisticOptions.max_iterations)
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


def _warn_of_doubts(table: pl.DataFrame, limit: int) -> None:
    selecting = pl.col("l2").is_not_null() & pl.col("settings").str.contains("auto|,")
    unconverged, spent = ~pl.col("converged"), pl.col("iterations") >= limit
    doubts = {
        "did not converge ({}). Raise --max-iterations, or use a stronger --l2.": unconverged & spent,
        "did not converge ({}): float32 rounding ended their descent, so more iterations will not help. "
        "Use a stronger --l2.": unconverged & ~spent,
        "chose a penalty at the edge of the grid ({}). A wider --l2 may do better.": pl.col("l2_at_edge")
        & ~pl.col("settings").str.contains("l2=auto"),
        "had no row to hold out ({}), and took the middle penalty of the grid.": selecting
        & pl.col("val_accuracy").is_null(),
    }
    for text, condition in doubts.items():
        if (rows := table.filter(condition)).height:
            names = [
                f"{dataset} {layer}" for dataset, layer in rows.select("dataset", "layer").head(3).rows()
            ]
            where = ", ".join(dict.fromkeys(names)) + (", ..." if rows.height > 3 else "")
            message = f"{rows.height} of {table.height} probes {text.format(where)}"
            warn(message)

"""The table that `fit` writes: its place, its rows, and what the user should hear about them."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import polars as pl

from tunnelprobe.cache.reading import Cache
from tunnelprobe.columns import PROBE_SCHEMA, variable_column
from tunnelprobe.errors import Flag, InputError, warn
from tunnelprobe.files import printable
from tunnelprobe.locks import locked
from tunnelprobe.probes.settings import DEFAULT_GRID, LogisticOptions, RidgeOptions, SolverOptions
from tunnelprobe.probes.store import Record, Store, store_beside
from tunnelprobe.probes.tasks import Task
from tunnelprobe.tables import check_output, read_table, write_table

_log = logging.getLogger(__name__)

# What tells one probe of a table from another.
_NAMING = ("backbone", "dataset", "layer", "solver", "settings", "shots", "seed")
_NAMING_LATER = ("target", "task", "folds", "score_name", "test_on", "control")


@contextmanager
def only_fit(out: Path, caches: Sequence[Cache], inputs: Sequence[object]) -> Iterator[Store]:
    """The store of a table that may be written. A second `fit` into it waits, and then reuses its probes."""
    for cache in caches:
        if out.resolve().is_relative_to(cache.path.resolve()):
            raise InputError(
                Flag("out"), f" {out} is inside the cache {cache.path}. Choose a place outside it."
            )
    check_output(out, "fit", inputs)
    store = Store(store_beside(out.absolute()))
    if out.exists() and out.stat().st_size and not store.check_version():
        try:
            read_table(out, required=("probe_key",))
        except InputError:
            raise InputError(
                Flag("out"), f" {out} exists and is not a table from fit. Choose another."
            ) from None
    store.create()
    with locked(store.folder / ".lock", out):
        yield store


def tabulate(
    tasks: Sequence[Task], results: dict[str, Record], caches: Sequence[Cache], store: Store | None
) -> pl.DataFrame:
    folder = {"store": None if store is None else printable(store.folder)}
    table = pl.DataFrame([task.row | results[task.key] | folder for task in tasks], schema=PROBE_SCHEMA)
    variables: dict[str, Record] = {}
    for cache in caches:
        own = variables.setdefault(cache.backbone, {"backbone": cache.backbone})
        for name, value in cache.variables.items():
            if (column := variable_column(name, cache.variables)) != name:
                _log.info(f'{cache.path}: "{name}" is a column of the table, so that variable is "{column}".')
            own[column] = value
    described = pl.DataFrame(list(variables.values()), infer_schema_length=None, strict=False)
    return table.join(described, on="backbone", how="left", maintain_order="left")


def replace_table(table: pl.DataFrame, out: Path) -> None:
    """Write it, and say which probes the table had that it now lacks."""
    lost = table.clear()
    with suppress(InputError):  # there is none, or it is damaged
        before = read_table(out, required=_NAMING, text_columns=(*_NAMING, *_NAMING_LATER))
        names = [*_NAMING, *(_NAMING_LATER if "score_name" in before else ())]
        names = [name for name in names if name in before]
        lost = before.join(
            table.select(pl.col(names).cast(pl.String)), on=names, how="anti", nulls_equal=True
        )
    write_table(table, out)
    if lost.height:
        example = " ".join(str(cell) for cell in lost.select("backbone", "dataset", "layer", "solver").row(0))
        warn(
            f"{out} had {lost.height:,} probes that this call did not ask for, such as {example}, and no "
            "longer lists them. Their results are kept: ask for them too, or give each call its own --out."
        )


def warn_of_other_rows(tasks: Sequence[Task]) -> None:
    """Caches that hold different test rows under one name would pass for rivals on one dataset."""
    seen: dict[tuple[str, ...], dict[str, str]] = defaultdict(dict)
    for row in (task.row for task in tasks if task.row["test_rows"] and not task.row["test_on"]):
        seen[row["dataset"], row["target"]].setdefault(row["test_rows"], row["backbone"])
    sides = {name: list(own.values()) for (name, _), own in seen.items() if len(own) > 1}
    for name, backbones in sides.items():
        warn(
            f'"{name}" has different test rows for {" against ".join(backbones[:3])}, so `rank` will refuse '
            "them. Extract it with the same source, --seed and --per-class for each."
        )


def _doubts(options: SolverOptions, record: Record) -> Iterator[str]:
    if record["score"] is None:
        yield "have no score ({}), since their test rows all have one class or value. Test on more rows."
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
    if len(options.grid or DEFAULT_GRID) > 1 and record.get("l2_at_edge") is None:
        yield "had no row to hold out ({}), and took the middle penalty of the grid."


def warn_of_doubts(tasks: Sequence[Task], results: dict[str, Record]) -> None:
    places = defaultdict(list)
    for task in tasks:
        for text in _doubts(task.options, results[task.key]):
            places[text].append(f"{task.row['dataset']} {task.row['layer']}")
    for text, names in places.items():
        where = ", ".join(dict.fromkeys(names[:3])) + (", ..." if len(names) > 3 else "")
        warn(f"{len(names)} of {len(tasks)} probes {text.format(where)}")

"""Which of a backbone's ID curves goes with each run, for `pearson` and `alignment`."""

from collections import defaultdict
from typing import Any

import polars as pl

from tunnelprobe.analysis.recipes import FIRST_AIM, RUN
from tunnelprobe.scores import SCORES

Run = dict[str, Any]

_LINEAR = {"logistic", "cuml", "adamw", "ridge"}


def _solver(run: Run) -> tuple[str | None, str | None]:
    return run["solver"], run["solver_settings"]


def _likeness(run: Run, other: Run) -> tuple[bool, ...] | None:
    """None if the two were not probed alike. A solver may differ only as far as another task needs."""
    solvers, tasks = {run["solver"], other["solver"]}, {run["task"], other["task"]}
    related = len(solvers) == 1 or (solvers <= _LINEAR and "regression" in tasks)
    if _solver(run) != _solver(other) and not (len(tasks) > 1 and related):
        return None
    same = [run[name] == other[name] for name in ("target", "task", "score_name", "folds", "settings")]
    own_labels = other["target"] == FIRST_AIM["target"]
    return same[0], own_labels, _solver(run) == _solver(other), len(solvers) == 1, *same[1:]


def pair_with_id(probes: pl.DataFrame) -> pl.DataFrame:
    """For each run, `id_run`, which numbers its ID curve, and `id_note` if that was probed another way."""
    runs = probes.group_by(RUN, maintain_order=True).agg(
        pl.col("is_id").any(), pl.col("solver_settings").first()
    )
    runs = runs.with_row_index("run")
    shared, candidates = ("backbone", "shots", "seed", "control"), defaultdict(list)
    for run in runs.filter("is_id").iter_rows(named=True):
        candidates[tuple(map(run.get, shared))].append(run)
    found = [
        (run["run"], None) if run["is_id"] else _nearest(run, candidates[tuple(map(run.get, shared))])
        for run in runs.iter_rows(named=True)
    ]
    pairs = pl.DataFrame(found, {"id_run": runs.schema["run"], "id_note": pl.String}, orient="row")
    return runs.drop("is_id", "run", "solver_settings").hstack(pairs)


def _nearest(run: Run, candidates: list[Run]) -> tuple[int | None, str | None]:
    alike = [(likeness, other) for other in candidates if (likeness := _likeness(run, other))]
    if not alike:
        return None, None
    most = max(likeness for likeness, _ in alike)
    first, *rivals = (other for likeness, other in alike if likeness == most)
    if rivals:
        return None, f"{len(rivals) + 1} ID curves suit this one equally, so no pearson or alignment"
    if all(first[name] == run[name] for name in RUN if name != "test_on"):
        return first["run"], None
    how = ", ".join(filter(None, [first["solver"], SCORES[first["score_name"]].words]))
    return first["run"], f"the ID curve is that of {first['target']} ({how})"

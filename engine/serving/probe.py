"""The probe of a table's row: its cache, and its weights, which are fitted again if they were not kept."""

import logging
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl
import torch

from tunnelprobe.cache.reading import Cache, open_cache
from tunnelprobe.columns import SHUFFLED
from tunnelprobe.errors import Flag, InputError, TunnelprobeError, TunnelprobeWarning
from tunnelprobe.files import PathLike
from tunnelprobe.probes.calls import origins_of
from tunnelprobe.probes.options import FitOptions
from tunnelprobe.probes.requests import list_tasks
from tunnelprobe.probes.scheduling import Resources, run_jobs
from tunnelprobe.probes.store import Arrays, Record, Store, read_entry, store_beside
from tunnelprobe.probes.tasks import Task
from tunnelprobe.progress import Progress, Tally, without_notes
from tunnelprobe.serving.choosing import Row, choose_row, named
from tunnelprobe.serving.linear import LinearProbe
from tunnelprobe.serving.options import ChoiceOptions

_log = logging.getLogger(__name__)

_SAME_SCORE = 0.005  # or one test row: a probe that is solved beside others stops at a slightly other point
# `train_rows` and `test_rows` are fingerprints of the rows' ids and targets.
_SAME_PROBE = (
    *("layer", "target", "task", "solver", "solver_settings", "shots", "seed", "folds", "control"),
    *("score_name", "test_on", "n_train", "n_test", "train_rows", "test_rows"),
)
_KEEP = "Run fit again with --out and --export."


def load_probe(
    probes: PathLike | pl.DataFrame,
    *,
    layer: str | int | None = None,
    dataset: str | None = None,
    backbone: str | None = None,
    solver: str | None = None,
    shots: int | str | None = None,
    seed: int | None = None,
    target: str | None = None,
    where: str | Sequence[str] | None = None,
    cache: PathLike | None = None,
    dtype: torch.dtype = torch.float32,
) -> LinearProbe:
    """A probe as a `torch.nn.Linear` on raw pooled features: the standardisation is folded in.

    `probes` is the table, with enough of the other arguments to leave one curve, or an exported file itself.
    `layer` is a name or a `layer_index`, and by default the chosen one. Weights that `fit` did not keep are
    fitted again from the cache. The result's `classes` names its outputs: a logit for each class or label, or
    a regression's one value, as its `task` tells. From a table, its `layer` is the name to give `embed`.
    `dtype` is that of its parameters and logits. It sums in float64, as `predict` does, and returns a
    regression's values in float64.
    """
    if not isinstance(probes, pl.DataFrame) and Path(probes).suffix == ".safetensors":
        if (entry := _weights_in(Path(probes))) is None:
            raise InputError(f"{probes} is not an exported probe, or is damaged. {_KEEP}")
        return LinearProbe(*entry, None, dtype)
    choice = ChoiceOptions(
        probes,
        layer=layer,
        dataset=dataset,
        backbone=backbone,
        solver=solver,
        shots=shots,
        seed=seed,
        target=target,
        where=where,
        cache=cache,
    )
    return ListedProbe(choose_row(choice), choice).linear(dtype)


@dataclass(frozen=True)
class ListedProbe:
    row: Row
    options: ChoiceOptions

    def linear(
        self, dtype: torch.dtype, device: str = "auto", progress: Progress | None = None
    ) -> LinearProbe:
        if self.row["solver"] == "knn":
            raise InputError("A knn probe has no weights. Fit and choose another ", Flag("solver"), ".")
        kept = (_weights_in(store.path("probes", self.row["probe_key"])) for store in self._stores)
        arrays, record = next(filter(None, kept), None) or self._refit(device, progress)
        return LinearProbe(arrays, record, self.row["layer"], dtype)

    @cached_property
    def cache(self) -> Cache:
        """One of the same backbone and settings; by choice, one that has the dataset."""
        row, given = self.row, self.options.cache
        if given is not None:
            if (cache := open_cache(given)).identity != row["backbone_id"]:
                problem = f" {given} has another backbone, or other settings, than the probe of {named(row)}."
                raise InputError(Flag("cache"), f"{problem} Give the one that it was fitted on.")
            return cache
        places, found = [place for caches, _ in self._origins for place in caches], []
        for place in dict.fromkeys(places):
            with suppress(TunnelprobeError):
                if (cache := open_cache(place)).identity == row["backbone_id"]:
                    found.append(cache)
        if not found:
            lost = "has moved, is gone, or was made anew" if places else "is not recorded beside the table"
            raise InputError(
                f"The cache behind the probe of {named(row)} {lost}. Give it as ", Flag("cache"), "."
            )
        return max(found, key=lambda cache: row["dataset"] in cache.datasets)

    @cached_property
    def _stores(self) -> list[Store]:
        table = self.options.probes
        folders = [] if isinstance(table, pl.DataFrame) else [store_beside(Path(table).expanduser())]
        folders += [Path(self.row["store"])] if self.row["store"] else []
        return [store for store in map(Store, folders) if store.check_version()]

    @cached_property
    def _origins(self) -> list[tuple[list[Path], dict[str, Any]]]:
        return [one for store in self._stores for one in origins_of(store, self.row["probe_key"])]

    def _refit(self, device: str, progress: Progress | None) -> tuple[Arrays, Record]:
        """The results that the table was made of stay as they are; only the weights join them."""
        row, lacking = self.row, f"The weights of the probe of {named(self.row)} were not kept"
        try:
            task = self._task()
        except TunnelprobeError as error:
            raise InputError(
                f"{lacking}, and it cannot be fitted again. ", *error.parts, f" Or: {_KEEP}"
            ) from error
        _log.info("%s, so it is fitted again.", lacking)
        with TemporaryDirectory() as folder:
            scratch, tally = Store(Path(folder)), Tally(progress, "fit", 1, "probes")
            results = run_jobs([[task]], Resources(device, None), scratch, tally.add)
            entry = _weights_in(scratch.path("probes", task.key))
        assert entry is not None
        if (score := results[task.key]["score"]) is not None and row["score"] is not None:
            unit = abs(score) if row["score_name"] == "mae" else max(1, abs(score))
            if abs(score - row["score"]) > unit * max(_SAME_SCORE, 1.01 / task.row["n_test"]):
                problem = f"Fitted again it scores {score:.4g}, and the table has {row['score']:.4g}."
                raise InputError(f"{lacking}. {problem} {_KEEP}")
        for store in self._stores[:1]:
            with suppress(OSError):  # it may be read-only
                store.write("probes", row["probe_key"], *entry)
        return entry

    def _task(self) -> Task:
        """Return the row's probe as a task, from the options of a call that asked for it."""
        row, cache = self.row, self.cache
        own = {
            "layers": [row["layer"]],
            "datasets": [row["dataset"]],
            "test_on": row["test_on"],
            "export": True,
        }
        failure = InputError(f"{cache.path} or the targets have changed, or its options are unknown.")
        for given in [options for _, options in self._origins] or _options_in(row):
            try:
                with without_notes(), warnings.catch_warnings(action="ignore", category=TunnelprobeWarning):
                    tasks = list_tasks([cache], FitOptions(cache.path, **given | own))
            except InputError as error:
                failure = error
                continue
            for task in tasks:
                if _is_probe_of(row, task):
                    return task
        raise failure


def _is_probe_of(row: Row, task: Task) -> bool:
    """A key changes with its solver's revision, so after an upgrade the rows and settings must tell."""
    if task.key == row["probe_key"]:
        return True
    if row.get("train_rows") is None:
        return False
    return all(task.row[name] == row.get(name) for name in _SAME_PROBE)


def _options_in(row: Row) -> list[dict[str, Any]]:
    """Return the sets of options that a row's columns allow, for when no call is recorded."""
    options = {
        "solver": row["solver"],
        "shots": row["shots"],
        "seeds": (row["seed"] or 0) + 1,
        "target": None if row["target"] == "label" else row["target"],
        "task": row["task"],
        "score": row["score_name"],
        "shuffle_labels": SHUFFLED in (row["control"] or ""),
    }
    # The row's folds were either asked for, or put in the place of a split by `fit` itself.
    return [options | {"folds": folds} for folds in dict.fromkeys([row["folds"], None])]


def _weights_in(path: Path) -> tuple[Arrays, Record] | None:
    entry = read_entry(path)
    return entry if entry is not None and "weight" in entry[0] else None

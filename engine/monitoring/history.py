"""A monitor's folder: the table of all its steps, and the settings that they share.

    OUT/probes.parquet         the columns of `fit`, with `step`, `failure` and those of `compression`
    OUT/probes.parquet.store/  as beside any table of `fit`, and in signs/ a sample of each step's weights
    OUT/monitor.json           the settings; rows made with others do not join the table
    OUT/set-aside/             a whole copy of the table from each time that steps were about to leave it

The table holds one run of training. What becomes of its steps depends on what a new monitor does:

- If it goes on from the last step, or repeats steps with the same features, they all stay.
- If it goes back to a checkpoint, and so starts earlier with new features, the steps before that one stay.
- If it repeats a step, such as 0, and then parts from the old run, the steps up to the repeated one stay.
- If its weights do not descend from the table's, as with another seed, none stays.
- If it has other data, layers or probes, it is refused. With `overwrite`, none stays.
- If the table tests a small dataset on its split, where folds are the default, the monitor does so too.

Descent is judged by signs. Training keeps a weight on the same side of its layer's median more often than
not, while two runs with different seeds agree only as often as coins do. So a few thousand such signs are
kept for each step. They cannot tell apart two runs from the same initial weights. `resume` is for that.
"""

import json
import math
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray
from torch import nn

from tunnelprobe.cache.writing import differences
from tunnelprobe.errors import Flag, InputError, some_of, warn
from tunnelprobe.extraction.options import PRECISIONS
from tunnelprobe.files import fingerprint, write_file, write_json
from tunnelprobe.locks import locked
from tunnelprobe.probes.store.entries import DiskStore, store_beside
from tunnelprobe.tables.upgrading import with_place_variables_renamed
from tunnelprobe.tables.writer import write_table

TABLE_FILE = "probes.parquet"
_SETTINGS_FILE = "monitor.json"
_FORMAT_VERSION = 1

# The columns that say which probes a step has, and on which rows. They are the same in every step.
_DESIGN_COLUMNS = (
    *("dataset", "layer", "layer_index", "n_features", "id_dataset", "last_layer", "n_layers"),
    *("target", "task", "n_classes", "control", "score_name", "solver", "settings", "solver_settings"),
    *("shots", "seed", "folds", "test_on", "n_train", "n_test", "n_groups", "train_rows", "test_rows"),
)

_SAMPLED_WEIGHTS = 4096
_FEWEST_SIGNS_TO_JUDGE = 256
_STANDARD_ERRORS = 3  # by which the signs of related weights must agree more than by chance

Signs = NDArray[np.bool_]  # for a sample of a model's weights, whether each lies above its layer's median


class _ProbedStep(NamedTuple):
    """A step of some run. Two runs' steps with one number are equal only if they had the same features."""

    number: int
    features_id: str | None  # the hash of its features, which is None if the step failed


class History:
    """The table of one run. Rows of any other run leave it before this one's join it.

    `design` has the rows that each step will have, before they are solved. `resume` says whether this run
    continues the table's, and None leaves that to the weights.
    """

    def __init__(
        self,
        folder: Path,
        settings: dict[str, Any],
        design: pl.DataFrame,
        *,
        overwrite: bool,
        resume: bool | None,
    ) -> None:
        self.path = folder / TABLE_FILE
        self._folder = folder
        self._resume = resume
        # The steps that are known to be of this run. That is first judged when its first step is written.
        self._run_steps: set[_ProbedStep] | None = None
        self._unwritten: list[tuple[pl.DataFrame, Signs]] = []
        if folder.is_file():
            raise InputError(Flag("out"), f" {folder} is a file. Name a folder.")
        changes = _changes(folder, settings, design) if self.path.exists() else []
        if changes and not overwrite:
            raise InputError(
                f"{self.path} was made with other settings: {'; '.join(changes)}. Choose another ",
                Flag("out"), ", or give ", Flag("overwrite"), " to set it aside.",
            )  # fmt: skip
        if changes:
            set_aside(folder)
        self.store = DiskStore(store_beside(self.path.absolute()))
        self.store.create()
        write_json(folder / _SETTINGS_FILE, {"tunnelprobe_monitor": _FORMAT_VERSION, "settings": settings})

    def add(self, rows: pl.DataFrame, signs: Signs) -> None:
        """Add a step's rows. Any that cannot be written, as on a full disk, wait for the next step."""
        self._unwritten.append((rows, signs))
        try:
            with locked(self.store.folder / ".lock", self.path):
                while self._unwritten:
                    self._write_step(*self._unwritten[0])
                    self._unwritten.pop(0)
        except (OSError, InputError) as error:
            steps = some_of(str(waiting["step"][0]) for waiting, _ in self._unwritten)
            warn(
                f"{self.path} cannot be written: {error}. Training goes on, and the next step tries again. "
                f"Until then these steps are only in memory: {steps}."
            )

    def _write_step(self, rows: pl.DataFrame, signs: Signs) -> None:
        """Write the table with a step's rows, less those of any steps that prove to be another run's."""
        step = _steps_in(rows)[0]
        table = _read_table(self._folder)
        if table is None:
            table = rows.clear()
        # A step that failed says nothing of which run it was in, so another try simply replaces it.
        table = table.filter((pl.col("step") != step.number) | pl.col("backbone_id").is_not_null())
        table_steps = _steps_in(table)
        run_steps, kept = self._judge_steps(table_steps, step, signs)
        dropped = set(table_steps) - kept

        if step.features_id is not None:
            write_file(self._signs_file(step.features_id), signs.tobytes())
        kept_numbers = [earlier.number for earlier in kept if earlier.number != step.number]
        joined = _join_steps(table.filter(pl.col("step").is_in(kept_numbers)), rows)
        copy = None
        if dropped:
            copy = self._write_table_and_keep_copy(joined)
        else:
            write_table(joined, self.path)
        self._run_steps = run_steps | {step}  # only now, since a failed write is tried again

        if dropped:
            numbers = sorted(earlier.number for earlier in dropped)
            warn(
                f"{self.path} had steps of another run, or of one that this run has gone back on: "
                f"{some_of(map(str, numbers))}. "
                f"They have left it, and the whole table as it was is now {copy}."
            )

    def _judge_steps(
        self, table_steps: list[_ProbedStep], step: _ProbedStep, signs: Signs
    ) -> tuple[set[_ProbedStep], set[_ProbedStep]]:
        """Return, in the light of a new step, the steps known to be this run's, and those to keep."""
        run_steps = self._run_steps
        if run_steps is None:
            run_steps = self._inherited_steps(table_steps, step.number, signs)

        if step in table_steps and self._resume is not False:
            # The same features show that this is the table's run so far. Its later steps may yet repeat too.
            up_to_here = {other for other in table_steps if other.number <= step.number}
            return run_steps | up_to_here, set(table_steps)

        has_number = any(other.number == step.number for other in table_steps)
        if has_number and step not in run_steps:
            # The run went back to a checkpoint, so the later steps no longer follow from its weights.
            run_steps = {other for other in run_steps if other.number < step.number}
        return run_steps, run_steps.intersection(table_steps)

    def _inherited_steps(
        self, table_steps: list[_ProbedStep], first_number: int, signs: Signs
    ) -> set[_ProbedStep]:
        """Return the steps of the table that led up to this run's first, whose weights have these signs."""
        resumes = self._resume
        if resumes is None:
            earlier_signs = self._latest_signs(table_steps, first_number)
            resumes = earlier_signs is None or not are_unrelated(earlier_signs, signs)
        if not resumes:
            return set()
        return {step for step in table_steps if step.number < first_number}

    def _latest_signs(self, table_steps: list[_ProbedStep], last_number: int) -> Signs | None:
        """Return the signs of the last step up to this number that did not fail, if they were kept."""
        for step in reversed(table_steps):
            if step.number <= last_number and step.features_id is not None:
                try:
                    return np.frombuffer(self._signs_file(step.features_id).read_bytes(), bool)
                except FileNotFoundError:
                    return None
        return None

    def _signs_file(self, features_id: str) -> Path:
        return self.store.folder / "signs" / fingerprint(features_id)

    def _write_table_and_keep_copy(self, table: pl.DataFrame) -> Path:
        """Copy the present table into set-aside/, replace it with this one, and return the copy's path."""
        copy = _new_aside_path(self._folder)
        write_file(copy, self.path.read_bytes())
        try:
            write_table(table, self.path)
        except OSError:
            copy.unlink()  # the next try makes it again
            raise
        return copy


def can_join(folder: Path, settings: dict[str, Any], design: pl.DataFrame) -> bool:
    """Return whether steps with these settings, and the rows of `design`, may join the table in a folder."""
    return not _changes(folder, settings, design)


def _changes(folder: Path, settings: dict[str, Any], design: pl.DataFrame) -> list[str]:
    """Return a phrase for each thing that keeps this run's rows from being compared with the table's."""
    recorded = _read_settings(folder)
    recorded.pop("probes", None)  # an earlier release's hash of the design; the table tells that better
    changes = differences(recorded, settings)
    if changes:
        return changes
    table = _read_table(folder)
    if table is None or table.is_empty():
        return []
    last_step = table.filter(pl.col("step") == pl.col("step").max())
    return _design_changes(last_step, design)


def _read_settings(folder: Path) -> dict[str, Any]:
    """Return the table's settings, or raise InputError if they are lost or in a newer format."""
    try:
        record = json.loads((folder / _SETTINGS_FILE).read_bytes())
        is_newer = record["tunnelprobe_monitor"] > _FORMAT_VERSION
        settings = dict(record["settings"])
    except (OSError, ValueError, KeyError, TypeError):
        raise InputError(
            Flag("out"),
            f" {folder} has a {TABLE_FILE}, and no {_SETTINGS_FILE} from a monitor. Choose another.",
        ) from None
    if is_newer:
        raise InputError(f"{folder} was written in a newer format. Upgrade tunnelprobe.")
    return settings


def _read_table(folder: Path) -> pl.DataFrame | None:
    """Return the table, or None if there is none yet. A damaged one is an InputError."""
    path = folder / TABLE_FILE
    if not path.exists():
        return None
    try:
        return with_place_variables_renamed(pl.read_parquet(path.read_bytes()))
    except pl.exceptions.PolarsError as error:
        raise InputError(f"{path} is damaged ({error}). Restore it, or move it away.") from error


def _steps_in(table: pl.DataFrame) -> list[_ProbedStep]:
    """Return the steps that have rows in a table, in order."""
    steps = table.select("step", "backbone_id").unique(maintain_order=True).sort("step")
    return [_ProbedStep(*row) for row in steps.iter_rows()]


def _join_steps(others: pl.DataFrame, rows: pl.DataFrame) -> pl.DataFrame:
    """Return other steps' rows joined with a new step's, whose backbone name and order of columns win."""
    joined = pl.concat([others, rows], how="diagonal_relaxed").sort("step", maintain_order=True)
    joined = joined.select(*rows.columns, pl.exclude(rows.columns))
    return joined.with_columns(backbone=pl.lit(rows["backbone"][0]))


def _design_changes(old_step: pl.DataFrame, design: pl.DataFrame) -> list[str]:
    """Return phrases for the first probe of a step that is not as this run's would be."""
    if old_step.height != design.height:
        return [f"a step had {old_step.height} probes and now has {design.height}"]
    columns = [name for name in _DESIGN_COLUMNS if name in old_step]
    for before, now in zip(old_step[columns].to_dicts(), design[columns].to_dicts(), strict=True):
        changes = differences(before, now)
        if changes:
            return changes
    return []


def set_aside(folder: Path) -> None:
    """Make way for another run, if a monitor has a table in this folder."""
    if (folder / TABLE_FILE).exists() and (folder / _SETTINGS_FILE).exists():
        (folder / TABLE_FILE).rename(_new_aside_path(folder))


def _new_aside_path(folder: Path) -> Path:
    (folder / "set-aside").mkdir(exist_ok=True)
    return folder / "set-aside" / f"probes-{time.time_ns()}.parquet"


def recorded_precision(folder: Path) -> str | None:
    """Return the precision of a monitor's table, if there is one. `History` reports damaged settings."""
    if (folder / TABLE_FILE).exists():
        with suppress(OSError, ValueError, KeyError, TypeError):
            precision = json.loads((folder / _SETTINGS_FILE).read_bytes())["settings"]["precision"]
            return precision if precision in PRECISIONS else None
    return None


def weight_signs(model: nn.Module) -> Signs:
    """Return, for an even sample of the model's matrices and kernels, which lie above their median."""
    # Biases and the gains of normalisations are left out, since every run starts them alike.
    matrices = [weight.detach() for weight in model.parameters() if weight.ndim > 1 and weight.numel()]
    signs = [np.zeros(0, bool)]
    for matrix in matrices:
        count = min(matrix.numel(), math.ceil(_SAMPLED_WEIGHTS / len(matrices)))
        positions = torch.arange(count, device=matrix.device) * matrix.numel() // count
        sample = matrix.take(positions).float().cpu()
        signs.append((sample > sample.median()).numpy())
    return np.concatenate(signs)


def are_unrelated(earlier: Signs, later: Signs) -> bool:
    """Return whether two sets of weights agree no more than those of independent runs would."""
    if len(earlier) != len(later):
        return True
    if len(later) < _FEWEST_SIGNS_TO_JUDGE:
        return False
    standard_error = 0.5 / math.sqrt(len(later))  # of the share of fair coins that agree
    return bool(np.mean(earlier == later) < 0.5 + _STANDARD_ERRORS * standard_error)

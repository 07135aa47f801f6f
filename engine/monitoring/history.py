"""A monitor's folder: the table of all its steps, and the settings that they share.

OUT/probes.parquet         the columns of `fit`, with `step`, `failure` and those of `compression`
OUT/probes.parquet.store/  as beside any table of `fit`
OUT/monitor.json           the settings; rows made with others do not join the table
OUT/set-aside/             rows that a resumed or a different run took the place of
"""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import polars as pl

from tunnelprobe.cache.writing import differences
from tunnelprobe.errors import Flag, InputError, warn
from tunnelprobe.extraction.options import PRECISIONS
from tunnelprobe.files import write_json
from tunnelprobe.locks import locked
from tunnelprobe.probes.store import Store, store_beside
from tunnelprobe.tables import write_table

TABLE, SETTINGS = "probes.parquet", "monitor.json"
FORMAT_VERSION = 1


def _aside(folder: Path) -> Path:
    (folder / "set-aside").mkdir(exist_ok=True)
    return folder / "set-aside" / f"probes-{time.time_ns()}.parquet"


def set_aside(folder: Path) -> None:
    """Make way for another run, if a monitor has a table here."""
    if (folder / TABLE).exists() and (folder / SETTINGS).exists():
        (folder / TABLE).rename(_aside(folder))


def recorded_precision(folder: Path) -> str | None:
    """Return the precision of a monitor's table, if there is one. `History` reports damaged settings."""
    if (folder / TABLE).exists():
        with suppress(OSError, ValueError, KeyError, TypeError):
            precision = json.loads((folder / SETTINGS).read_bytes())["settings"]["precision"]
            return precision if precision in PRECISIONS else None
    return None


class History:
    def __init__(self, folder: Path, settings: dict[str, Any], *, overwrite: bool) -> None:
        self._folder, self.path, self._is_new = folder, folder / TABLE, True
        self._overwrite = overwrite
        if folder.is_file():
            raise InputError(Flag("out"), f" {folder} is a file. Name a folder.")
        if self.path.exists() and (changes := differences(self._settings(), settings)):
            if not overwrite:
                raise InputError(
                    f"{self.path} was made with other settings: {'; '.join(changes)}. Choose another ",
                    Flag("out"), ", or give ", Flag("overwrite"), " to set it aside.",
                )  # fmt: skip
            set_aside(folder)
        self.store = Store(store_beside(self.path.absolute()))
        self.store.create()
        write_json(folder / SETTINGS, {"tunnelprobe_monitor": FORMAT_VERSION, "settings": settings})
        self._read()  # a damaged table shows now, and not after an epoch

    def _settings(self) -> dict[str, Any]:
        try:
            record = json.loads((self._folder / SETTINGS).read_bytes())
            newer, settings = record["tunnelprobe_monitor"] > FORMAT_VERSION, dict(record["settings"])
        except (OSError, ValueError, KeyError, TypeError):
            problem = f" {self._folder} has a {TABLE}, and no {SETTINGS} from a monitor. Choose another."
            raise InputError(Flag("out"), problem) from None
        if newer:
            raise InputError(f"{self._folder} was written in a newer format. Upgrade tunnelprobe.")
        return settings

    def _read(self) -> pl.DataFrame | None:
        try:
            return pl.read_parquet(self.path.read_bytes()) if self.path.exists() else None
        except pl.exceptions.PolarsError as error:
            raise InputError(f"{self.path} is damaged ({error}). Restore it, or move it away.") from error

    def add(self, rows: pl.DataFrame) -> None:
        """A step that comes again replaces its rows. If it now has other features, the run has gone back to
        a checkpoint, and the steps after it were of weights that no longer follow from these."""
        step, identity = rows["step"][0], rows["backbone_id"][0]
        with locked(self.store.folder / ".lock", self.path):
            table = rows.clear() if (before := self._read()) is None else before
            same, later = table.filter(step=step), table.filter(pl.col("step") > step)
            differs = same.height and same["backbone_id"][0] != identity
            goes_back = self._is_new and later.height and same.is_empty()
            if differs or (goes_back and self._overwrite):
                write_table(pl.concat([same, later]), aside := _aside(self._folder))
                table = table.filter(pl.col("step") < step)
                cause = "has other features than before" if differs else "is before the table's last"
                warn(f"Step {step} {cause}. The old rows from it on are in {aside}.")
            elif goes_back:
                warn(
                    f"{self.path} already goes on to step {later['step'][-1]}. If that was another run, or "
                    "one that was resumed from before it, its rows now mix with these."
                )
            table = pl.concat([table.filter(pl.col("step") != step), rows], how="diagonal_relaxed")
            named = table.with_columns(backbone=pl.lit(rows["backbone"][0]))
            write_table(named.sort("step", maintain_order=True), self.path)
        self._is_new &= bool(same.height)  # runs with one seed start alike

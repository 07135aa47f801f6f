"""A study file as a `Study`, with its grids expanded and its keys checked. No data or model is opened."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tunnelprobe.cache.layout import check_name
from tunnelprobe.data.options import DataOptions
from tunnelprobe.errors import InputError
from tunnelprobe.files import PathLike
from tunnelprobe.options.declaring import ProtocolOptions
from tunnelprobe.options.kinds import COUNT, FLAG, NAMES, PATH, TEXT, whole
from tunnelprobe.probes.design.unions import members_of
from tunnelprobe.report.options import MOST_MISTAKES
from tunnelprobe.study.fits import StudyFit, read_fits
from tunnelprobe.study.grids import MAX_BACKBONES, BackboneGrid, StudyBackbone, stage_settings
from tunnelprobe.study.keys import (
    TABLE,
    TABLES,
    VALUES,
    Table,
    at_key,
    check_keys,
    keys_of,
    keywords,
    numbered,
    read_toml,
)

MAX_PAIRS = 100_000  # of a backbone and a dataset

_TOP_KEYS = {
    **keys_of(ProtocolOptions, "protocol"),
    "title": TEXT,
    "drop_caches": FLAG,
    **dict.fromkeys(["datasets", "train", "extract", "report"], TABLE),
    **dict.fromkeys(["backbones", "fit", "compare", "shap"], TABLES),
}
_DATASET_KEYS = {"source": TEXT, **keys_of(DataOptions), "images": COUNT}
_COMPARE_KEYS = {"vary": TEXT, "levels": VALUES, **dict.fromkeys(["match", "metric", "where", "unit"], NAMES)}
_SHAP_KEYS = {
    **dict.fromkeys(["variables", "target", "group", "categorical", "where"], NAMES),
    "resamples": whole(0),
}
_REPORT_KEYS = {"by": TEXT, "mistakes": whole(0, MOST_MISTAKES)}


@dataclass(frozen=True)
class StudyDataset:
    """One entry of `[datasets]`."""

    name: str
    source: str
    options: Table  # keywords of `DataOptions`
    n_inputs: int | None  # the file's `images`, which stands in for absent data in a dry run


@dataclass(frozen=True)
class Study:
    """All that a study file asks for. The last three fields hold keywords of their commands."""

    title: str | None
    protocol: str | None
    drop_caches: bool
    datasets: dict[str, StudyDataset]
    backbones: list[StudyBackbone]
    fits: list[StudyFit]
    comparisons: list[Table]
    slopes: list[Table]
    report: Table

    def members_of(self, dataset: str) -> list[str]:
        """Return the datasets that a fit's dataset stands for: itself, or the members of a union."""
        return members_of(dataset, self.datasets)

    def fitted_datasets(self, backbone: StudyBackbone) -> list[str]:
        """Return a backbone's datasets, and then each of the fits' unions whose members it all has."""
        unions = [name for fit in self.fits for name in fit.datasets if name not in self.datasets]
        its_unions = [name for name in unions if set(self.members_of(name)) <= set(backbone.datasets)]
        return [*backbone.datasets, *dict.fromkeys(its_unions)]

    @cached_property
    def id_datasets(self) -> frozenset[str]:
        """The datasets that are some backbone's ID dataset."""
        return frozenset(backbone.id for backbone in self.backbones if backbone.id is not None)


def read_study(path: PathLike) -> Study:
    """Return the study in a TOML file. Paths in the file are taken from the file's own folder."""
    path = Path(path).expanduser()
    document = read_toml(path)
    try:
        return _read_document(document, path.absolute().parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _read_document(document: Table, folder: Path) -> Study:
    """Return the study that a parsed file describes."""
    top = check_keys(document, _TOP_KEYS, "")
    for section, example in (("datasets", "[datasets.NAME]"), ("backbones", "[[backbones]]")):
        if not top.get(section):
            raise InputError(f"{section} is missing or empty. Add a {example} table.")
    datasets = {name: _read_dataset(name, value, folder) for name, value in top["datasets"].items()}
    _check_distinct(list(datasets), "datasets", "Rename one.")
    backbones = _read_backbones(top, list(datasets), folder)
    fits = read_fits(top.get("fit") or {}, top.get("protocol"), folder, list(datasets))

    comparisons = []
    for key, table in numbered("compare", top.get("compare", [])):
        comparisons.append(check_keys(table, _COMPARE_KEYS, key, "vary", "match"))
    slopes = []
    for key, table in numbered("shap", top.get("shap", [])):
        slopes.append(check_keys(table, _SHAP_KEYS, key, "variables"))
    return Study(
        title=top.get("title"),
        protocol=top.get("protocol"),
        drop_caches=top.get("drop_caches", False),
        datasets=datasets,
        backbones=backbones,
        fits=fits,
        comparisons=comparisons,
        slopes=slopes,
        report=check_keys(top.get("report", {}), _REPORT_KEYS, "report"),
    )


def _read_dataset(name: str, value: Any, folder: Path) -> StudyDataset:
    """Return a dataset that the file gives as a table, or as just its source."""
    key = f"datasets.{name}"
    with at_key(key):
        check_name(name, "dataset")
    table = value if isinstance(value, dict) else {"source": value}
    options = keywords(check_keys(table, _DATASET_KEYS, key, "source"), _DATASET_KEYS, folder)
    source = options.pop("source")
    n_inputs = options.pop("images", None)
    is_built_in = re.fullmatch(r"digits(:\d-\d)?", source)
    return StudyDataset(name, source if is_built_in else str(folder / PATH.read(source)), options, n_inputs)


def _read_backbones(top: Table, datasets: list[str], folder: Path) -> list[StudyBackbone]:
    """Return the backbones of all the `[[backbones]]` tables, which must have distinct names."""
    shared = stage_settings(top, "")
    backbones: list[StudyBackbone] = []
    n_pairs = 0
    for key, table in numbered("backbones", top["backbones"]):
        grid = BackboneGrid(key, table, shared, datasets, folder)
        for backbone in grid.backbones(room=MAX_BACKBONES - len(backbones)):
            backbones.append(backbone)
            n_pairs += len(backbone.datasets)
            if n_pairs > MAX_PAIRS:
                raise InputError(
                    f"{key} takes the study past the limit of {MAX_PAIRS:,} pairs of a backbone and a "
                    "dataset. Split the study."
                )

    remedy = "Remove the repeat, or give each its own `name`."
    _check_distinct([backbone.name for backbone in backbones], "backbones", remedy)
    # Checkpoints may share a run's name only if they come from one table, and differ in nothing but the step.
    runs = {(backbone.run, repr(backbone.variables | {"step": backbone.key})) for backbone in backbones}
    _check_distinct([run for run, _ in runs], "backbones", remedy)
    return backbones


def _check_distinct(names: list[str], section: str, remedy: str) -> None:
    """Raise InputError if two names differ at most in case. As folders, a disk may ignore case."""
    for name, count in Counter(name.casefold() for name in names).items():
        if count > 1:
            raise InputError(f'{section}: {count} are called "{name}". {remedy}')

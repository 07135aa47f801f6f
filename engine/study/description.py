"""A study file as a `Study`: its grids expanded and its keys checked. No data or model is opened here."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from tunnelprobe.cache.layout import check_name
from tunnelprobe.errors import InputError, suggest
from tunnelprobe.files import PathLike
from tunnelprobe.study import keys
from tunnelprobe.study.keys import (
    COUNT,
    FLAG,
    NAMES,
    NUMBER,
    SEED,
    TABLE,
    TABLES,
    TEXT,
    Kind,
    Table,
    as_list,
    at_key,
    axis,
    check_keys,
    numbered,
    one_of,
)
from tunnelprobe.study.probing import read_fits
from tunnelprobe.training.recipe import make_recipe

MAX_BACKBONES = 10_000
MAX_PAIRS = 100_000  # of a backbone and a dataset

_SECTIONS = {
    "title": TEXT,
    "protocol": one_of("paper"),
    "drop_caches": FLAG,
    **dict.fromkeys(["datasets", "train", "extract", "report"], TABLE),
    **dict.fromkeys(["backbones", "fit", "compare", "shap"], TABLES),
}
_DATASET = {
    "source": TEXT,
    "per_class": COUNT,
    "classes": Kind("a count or a list of names", lambda v: COUNT.accepts(v) or NAMES.accepts(v)),
    "seed": SEED,
    "images": COUNT,
}
_BACKBONE = {
    "name": TEXT,
    **dict.fromkeys(["model", "weights", "id"], axis(TEXT)),
    "random_init": axis(FLAG),
    "seed": axis(SEED),
    "ood": NAMES,
    **dict.fromkeys(["train", "extract", "variables"], TABLE),
}
_TRAIN = {
    **dict.fromkeys(["size", "depth", "stem", "epochs", "batch_size"], axis(COUNT)),
    **dict.fromkeys(["crop_pct", "width", "spatial_reduction", "lr"], axis(NUMBER)),
    **dict.fromkeys(["weight_decay", "warmup_epochs"], axis(NUMBER)),
    **dict.fromkeys(["keep", "precision"], axis(TEXT)),
    "augment": axis(FLAG),
    "seed": axis(SEED),
}
_EXTRACT = {
    "layers": NAMES,
    "size": axis(COUNT),
    "crop_pct": axis(NUMBER),
    "pool": axis(TEXT),
    "layout": TEXT,
    "precision": axis(one_of("float32", "bfloat16")),
    "store": axis(one_of("float16", "float32", "uint8")),
    "loader": one_of("auto", "dali", "torch"),
    "on_error": one_of("stop", "skip"),
    "batch_size": COUNT,
    "compile": FLAG,
}
_COMPARE = {"vary": TEXT, "levels": keys.VALUES} | dict.fromkeys(["match", "metric", "where", "unit"], NAMES)
_SHAP = {"target": NAMES, "resamples": SEED} | dict.fromkeys(
    ["variables", "group", "categorical", "where"], NAMES
)
HUBS = ("paper", "timm", "torchvision", "hf")
# These reach the tables as a trained backbone's own variables.
_RECORDED = {f"train.{key}" for key in ("size", "augment", "width", "depth", "stem", "spatial_reduction")}


@dataclass(frozen=True)
class Dataset:
    """`subset` is `per_class`, `classes` and `seed`. `images` stands in for absent data in a dry run."""

    name: str
    source: str
    subset: Table
    images: int | None


@dataclass(frozen=True)
class StudyBackbone:
    """One point of a grid. `train` is None unless the study trains it. `key` is its table in the file."""

    name: str
    key: str
    model: str
    weights: str | None
    random_init: bool
    seed: int
    id: str | None
    datasets: tuple[str, ...]
    train: Table | None
    extract: Table
    variables: Table


@dataclass(frozen=True)
class Study:
    title: str | None
    protocol: str | None
    drop_caches: bool
    datasets: dict[str, Dataset]
    backbones: list[StudyBackbone]
    fits: list[Table]  # keyword arguments of `fit`
    runs: list[Table]  # the solver, settings, shots and seed of each probe that a layer gets
    comparisons: list[Table]
    slopes: list[Table]
    report: Table


def read_study(path: PathLike) -> Study:
    """Paths in the file are taken from the file's own folder."""
    path = Path(path).expanduser()
    document = keys.read_toml(path)
    try:
        return _study(document, path.absolute().parent)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def _study(document: Table, folder: Path) -> Study:
    top = check_keys(document, _SECTIONS, "")
    for section, example in (("datasets", "[datasets.NAME]"), ("backbones", "[[backbones]]")):
        if not top.get(section):
            raise InputError(f"{section} is missing or empty. Add a {example} table.")
    datasets = {name: _dataset(name, value, folder) for name, value in top["datasets"].items()}
    _check_distinct(list(datasets), "datasets", "Rename one.")
    shared = {
        "train": check_keys(top.get("train", {}), _TRAIN, "train"),
        "extract": check_keys(top.get("extract", {}), _EXTRACT, "extract"),
    }
    backbones: list[StudyBackbone] = []
    pairs = 0
    for key, table in numbered("backbones", top["backbones"]):
        for backbone in _grid(key, table, shared, datasets, folder, room=MAX_BACKBONES - len(backbones)):
            backbones.append(backbone)
            if (pairs := pairs + len(backbone.datasets)) > MAX_PAIRS:
                raise InputError(
                    f"{key} takes the study past the limit of {MAX_PAIRS:,} pairs of a backbone and a "
                    "dataset. Split the study."
                )
    _check_distinct(
        [b.name for b in backbones], "backbones", "Remove the repeat, or give each its own `name`."
    )
    fits, runs = read_fits(top.get("fit") or {}, top.get("protocol"))
    return Study(
        top.get("title"),
        top.get("protocol"),
        top.get("drop_caches", False),
        datasets,
        backbones,
        fits,
        runs,
        [
            check_keys(t, _COMPARE, k, ("vary", "match"))
            for k, t in numbered("compare", top.get("compare", []))
        ],
        [check_keys(t, _SHAP, k, ("variables",)) for k, t in numbered("shap", top.get("shap", []))],
        check_keys(top.get("report", {}), {"by": TEXT}, "report"),
    )


def _check_distinct(names: list[str], section: str, remedy: str) -> None:
    """Names become folders, and some file systems ignore case."""
    for name, count in Counter(name.casefold() for name in names).items():
        if count > 1:
            raise InputError(f'{section}: {count} are called "{name}". {remedy}')


def _located(path: str, folder: Path) -> str:
    return str(folder / (Path.home() / path[2:] if path.startswith("~/") else path))


def _dataset(name: str, value: Any, folder: Path) -> Dataset:
    key = f"datasets.{name}"
    with at_key(key):
        check_name(name, "dataset")
    table = check_keys(value if isinstance(value, dict) else {"source": value}, _DATASET, key, ("source",))
    source, images = table.pop("source"), table.pop("images", None)
    built_in = re.fullmatch(r"digits(:\d-\d)?", source)
    return Dataset(name, source if built_in else _located(source, folder), table, images)


def _model(spec: str, folder: Path) -> str:
    """A hub model or `module:factory` as it is; `FILE.py:factory` or a trained folder from `folder`."""
    scheme, colon, _ = spec.partition(":")
    is_path = not colon or spec.rpartition(":")[0].endswith(".py") or "/" in scheme
    return _located(spec, folder) if is_path and scheme not in HUBS else spec


def _grid(
    key: str, table: Table, shared: dict[str, Table], datasets: dict[str, Dataset], folder: Path, room: int
) -> Iterator[StudyBackbone]:
    """One backbone for every combination of the listed values."""
    table = check_keys(table, _BACKBONE, key, ("model",))
    fixed = table.get("variables", {})
    for name, value in fixed.items():
        if not keys.VALUE.accepts(value):
            raise InputError(f"{key}.variables.{name} must be {keys.VALUE.words}.")
    own = {name: value for name, value in table.items() if _BACKBONE[name].axis}
    inherited: Table = {}
    for section, kinds in (("train", _TRAIN), ("extract", _EXTRACT)):
        given = check_keys(table.get(section, {}), kinds, f"{key}.{section}")
        own |= {f"{section}.{name}": value for name, value in given.items()}
        inherited |= {f"{section}.{name}": value for name, value in shared[section].items()}
    settings = inherited | own
    axes = {n: v for n, v in settings.items() if isinstance(v, list) and n != "extract.layers"}
    if (count := math.prod(map(len, axes.values()))) > room:
        raise InputError(
            f"{key} is a grid of {count:,}, which takes the study past the limit of {MAX_BACKBONES:,} "
            "backbones. Shorten its lists, or split the study."
        )
    ids = as_list(table.get("id", []))
    ood = as_list(table.get("ood", [name for name in datasets if name not in ids]))
    for field, names in (("id", ids), ("ood", ood)):
        for name in names:
            if name not in datasets:
                raise InputError(f'{key}.{field}: "{name}" is not in [datasets]. {suggest(name, datasets)}')

    seen = set()
    any_trained = False
    for values in product(*axes.values()):
        point = settings | dict(zip(axes, values, strict=True))
        trained = point["model"].startswith("paper:") and not (
            point.get("weights") or point.get("random_init")
        )
        any_trained |= trained
        if not trained:
            point = {name: value for name, value in point.items() if not name.startswith("train.")}
        if not point.get("random_init"):
            point.pop("seed", None)
        if repr(point) not in seen:  # a list of training options does not multiply pretrained models
            seen.add(repr(point))
            telling = {name: point[name] for name in sorted({*own, *axes}) if name in point}
            name = _name(key, table.get("name"), point, telling)
            variables = {
                "init_seed" if setting == "seed" else setting.replace(".", "_"): value
                for setting, value in telling.items()
                if setting not in (*_RECORDED, "id", "extract.layers")
            }
            yield _backbone(name, key, point, trained, ood, variables | fixed, folder)
    if table.get("train") and not any_trained:
        raise InputError(
            f"{key}.train has no effect: only paper: models with no weights are trained. Remove it."
        )
    if "seed" in table and not any(as_list(table.get("random_init", False))):
        raise InputError(f"{key}.seed is the seed of random_init. For training, write train.seed.")


def _backbone(
    name: str, key: str, point: Table, trained: bool, ood: list[str], variables: Table, folder: Path
) -> StudyBackbone:
    train, extract = (
        {
            setting.removeprefix(prefix): value
            for setting, value in point.items()
            if setting.startswith(prefix)
        }
        for prefix in ("train.", "extract.")
    )
    id = point.get("id")
    if trained:
        if id is None:
            raise InputError(f"{key}.id is missing. Name the dataset to train on, or give weights.")
        with at_key(f"{key}, training {name}"):
            make_recipe(point["model"], **train)
    elif point.get("weights") and point.get("random_init"):
        raise InputError(
            f"{key}.weights and random_init contradict each other. Use two [[backbones]] tables."
        )
    if all(other == id for other in ood):
        raise InputError(f"{key}.ood leaves {name} with no OOD dataset. List a dataset that is not its id.")
    return StudyBackbone(
        name,
        key,
        _model(point["model"], folder),
        _located(point["weights"], folder) if "weights" in point else None,
        point.get("random_init", False),
        point.get("seed", 0),
        id,
        tuple(dict.fromkeys(ood if id is None else [id, *ood])),
        train if trained else None,
        extract,
        variables,
    )


def _word(setting: str, value: Any) -> str:
    """A setting's value as a part of a backbone's name."""
    if isinstance(value, bool):
        word = setting.rpartition(".")[2].replace("_", "-")
        return word if value else f"no-{word}"
    if setting == "model":
        scheme, _, rest = value.partition(":")
        value = rest if scheme in HUBS else value.rstrip("/").rpartition("/")[2].replace(".py:", "-")
    elif setting == "weights":
        value = re.sub(r"\.\w+$", "", value)
    text = (
        "+".join(value)
        if isinstance(value, list)
        else f"{value:g}"
        if isinstance(value, float)
        else str(value)
    )
    return re.sub(r"[^\w.+]+", "-", text).strip("-.")


def _name(key: str, template: str | None, point: Table, telling: Table) -> str:
    """By default, the model, the ID set and the table's other settings: a longer list renames nothing."""

    def fill(field: re.Match[str]) -> str:
        setting = field[1].replace("-", "_")
        if setting not in point:
            raise InputError(f"{key}.name has {field[0]}, which is not set. {suggest(setting, point)}")
        return _word(setting, point[setting])

    if template is not None:
        name = re.sub(r"\{([^{}]*)\}", fill, template)
    else:
        words = [_word(setting, point[setting]) for setting in ("model", "weights", "id") if setting in point]
        for setting, value in telling.items():
            if setting not in ("model", "weights", "id"):
                label = setting.removeprefix("train.").replace("_", "-").replace(".", "-")
                words.append(("" if isinstance(value, bool) else label) + _word(setting, value))
        name = "_".join(words)
    with at_key(f"{key}.name"):
        check_name(name, "backbone")
    return name

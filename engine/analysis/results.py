"""Probes tables, ours or another tool's, checked and brought to one shape."""

import logging
import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import polars as pl

from tunnelprobe.analysis.following import Asked, follow_own, follow_plain
from tunnelprobe.analysis.recipes import AIM, CURVE, FIRST_AIM, has_aim, in_order
from tunnelprobe.analysis.steps import MONITORED, check_runs, part_steps
from tunnelprobe.cells import check_one_spelling, numbers
from tunnelprobe.columns import LATER_COLUMNS, PROBE_COLUMNS, UNTRAINED, variable_column
from tunnelprobe.depth_order import GIVEN, why_no_depth_order
from tunnelprobe.errors import Flag, InputError, suggest, warn
from tunnelprobe.files import printable
from tunnelprobe.probes.store import store_beside
from tunnelprobe.scores import SCORES
from tunnelprobe.tables import TableSource, describe, read_table

Tables = TableSource | Sequence[TableSource]

_NAMES = ["backbone", "dataset", "layer", "id_dataset", "last_layer"]
_TEXT = [*_NAMES, "solver", "settings", "backbone_id", "probe_key", "store"]
_LATER_TEXT = [
    *(name for name in AIM if name != "folds"),
    *("solver_settings", "train_rows", "test_rows", "caveats", "layer_order"),
]
_LATER_INTEGERS = ["folds", "n_groups"]
_INTEGERS = ["layer_index", "n_features", "n_classes", "n_train", "n_test", "n_layers", "shots", "seed"]
_SCORES = ["accuracy", "val_accuracy", "score", "val_score", "val_loss", "chance"]
_NEWEST = ["caveats", "val_loss"]  # `fit` began to write these together
_ADDED = ["beside", "plain", "share_right"]
_LATER = [name for name in PROBE_COLUMNS if name in LATER_COLUMNS]
_FIRST = [name for name in PROBE_COLUMNS if name not in LATER_COLUMNS]

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Results:
    """`probes` has a row per curve and layer, in order; `variables` has a row per backbone.

    Added to `probes`: `is_id`; `last_index`, the backbone's last layer (null if it was not probed);
    `disorder`, why a curve's layers are not in depth order, and so have no last;
    `place`, a layer's depth from 1; `depth`, the number of places; `beside`, the table's own store; and
    `share_right`, a probe's plain accuracy whatever its score.
    `joined` has the probes of layers side by side, which lie on no curve. Each step of a training is a
    backbone here, and `steps` leads from its name to its `run` and `step`.
    """

    probes: pl.DataFrame
    joined: pl.DataFrame
    variables: pl.DataFrame
    steps: pl.DataFrame


def as_list(tables: Tables | None) -> list[TableSource]:
    if tables is None:
        return []
    return list(tables) if isinstance(tables, Sequence) and not isinstance(tables, str) else [tables]


def composed(table: pl.DataFrame) -> pl.DataFrame:
    """Text in one spelling: macOS writes an accent apart from its letter."""
    return table.with_columns(pl.col(pl.String).str.normalize("NFC"))


def read_results(sources: Tables, id: str | None, asked: Asked) -> Results:
    renamed: dict[str, str] = {}
    tables = [_read_one(source, asked, renamed) for source in as_list(sources)]
    if not tables:
        raise InputError("no probes table was given. Name at least one.")
    check_runs(tables)
    probes, steps = part_steps(pl.concat(tables, how="diagonal_relaxed"))
    _check_identity(probes)
    joined = probes.filter(pl.col("layer_index").is_null()).unique([*CURVE, "layer"], maintain_order=True)
    if (probes := _drop_repeats(probes.drop_nulls("layer_index"))).is_empty():
        raise InputError("every probe is of layers side by side, which make no curve. Fit single layers too.")
    if id is not None:
        id = unicodedata.normalize("NFC", id)
        if id not in probes["dataset"]:
            raise InputError(
                Flag("id"),
                f" {id} is not a dataset of the probes. {suggest(id, probes['dataset'].unique().sort())}",
            )
        probes = probes.with_columns(id_dataset=pl.lit(id))
    elif (clash := _varying(probes, ["backbone"], "id_dataset")) is not None:
        raise InputError(f'the backbone "{clash["backbone"]}" has two ID datasets. Name one with --id.')

    extra = [c for c in probes.columns if c not in (*PROBE_COLUMNS, *_TEXT, *_INTEGERS, *_ADDED)]
    extra = [name for name in extra if not ("step" in probes and name in MONITORED)]
    flat = [c.name for c in probes[extra] if not c.dtype.is_nested() and c.count()]
    by_backbone = composed(probes[["backbone", *flat]]).group_by("backbone")
    n_values = by_backbone.agg(pl.all().drop_nulls().n_unique()).drop("backbone")
    constant = [column.name for column in n_values if column.max() == 1]
    variables = by_backbone.agg(pl.all().drop_nulls().first())[["backbone", *constant]].sort(
        in_order("backbone")
    )
    for name in (name for name in constant if name in renamed):
        _logger.info('"%s" is a column of the results, so that variable is "%s".', renamed[name], name)
    return Results(_locate_layers(probes.drop(extra)), joined.drop(extra), variables, steps)


def _read_columns(source: TableSource, asked: Asked) -> pl.DataFrame:
    """Later columns are looked for only in our own tables, since any other's are variables."""
    wanted = [*_FIRST, "score_name", *filter(None, [asked.column])]
    table = read_table(source, required=["dataset"], optional=wanted, text_columns=_TEXT)
    if "score_name" not in table.columns or not has_aim(named := read_table(table, optional=_LATER)):
        return table
    if any(named[name].dtype != pl.String and named[name].count() for name in _LATER_TEXT if name in named):
        named = read_table(source, optional=[*wanted, *_LATER], text_columns=[*_TEXT, *_LATER_TEXT])  # "007"
    return read_table(named, text_columns=_LATER_TEXT)


def _read_one(source: TableSource, asked: Asked, renamed: dict[str, str]) -> pl.DataFrame:
    """`renamed` gains the variables that had to make way, by their new names."""
    where, table = describe(source), _read_columns(source, asked)
    ours, is_file = has_aim(table), not isinstance(source, pl.DataFrame)
    measured = asked.column or ("score" if ours and "score" in table.columns else "accuracy")
    if measured == "score" and measured not in table.columns:
        measured, asked = "accuracy", Asked()
    if measured not in table.columns:
        raise InputError(f'{where} has no column "{measured}". {suggest(measured, table.columns)}')
    if "layer" not in table.columns and "layer_index" not in table.columns:
        raise InputError(f'{where} has no column "layer" or "layer_index". Add one, in depth order.')
    moved = {name: variable_column(name, table.columns) for name in _variables_named_as_columns(table)}
    table, given = table.rename(moved), [moved.get(name, name) for name in table.columns]
    renamed |= {new: old for old, new in moved.items()}
    if "backbone" not in given:
        table = table.with_columns(backbone=pl.lit(printable(Path(where).stem) if is_file else "backbone"))
    if table.schema.get("shots") == pl.String:
        table = table.with_columns(pl.col("shots").replace("all", None))
    table = table.with_columns(
        *(pl.lit(None, pl.String).alias(name) for name in (*_TEXT, *_LATER_TEXT) if name not in table),
        *(pl.lit(None, pl.Int64).alias(name) for name in (*_INTEGERS, *_LATER_INTEGERS) if name not in given),
        *(pl.lit(None, pl.Float64).alias(name) for name in _SCORES if name not in given),
        *(_integers(table, name, where) for name in (*_INTEGERS, *_LATER_INTEGERS) if name in given),
        *(table[name].str.normalize("NFC") for name in (*_NAMES, "target", "test_on") if name in table),
        plain=pl.lit("last_layer" not in given),
        beside=pl.lit(os.fsencode(store_beside(Path(where).expanduser())) if is_file else None, pl.Binary),
    ).with_columns(
        *(pl.col(name).fill_null(value) for name, value in FIRST_AIM.items()),
        pl.col("solver_settings").fill_null(pl.col("settings")),
    )
    if "random_init" in table and not table.schema["random_init"].is_nested():  # a study's variable
        untrained = (
            pl.col("random_init").cast(pl.String, strict=False).str.to_lowercase().is_in(["true", "1"])
        )
        table = table.with_columns(pl.col("control").fill_null(pl.when(untrained).then(pl.lit(UNTRAINED))))
    _check_cells(table, "layer_index" if "layer_index" in given else "layer", where, ours=ours)
    if "layer_index" not in given:
        table = _number_layers(table, where).with_columns(pl.col("layer_order").fill_null(GIVEN))
    if ours:
        table = table.with_columns(numbers(table, "val_loss", where))
        accuracy = pl.col("accuracy").cast(pl.Float64, strict=False)
        table = follow_own(table, asked, where).with_columns(share_right=accuracy)
    else:
        column, replaces = moved.get(measured, measured), measured != "accuracy" and "accuracy" in given
        table = follow_plain(
            table.with_columns(table[column].alias(measured)), asked, measured, where, replaces
        )
        table = table if replaces else table.drop(column)
        table = table.with_columns(share_right=pl.lit(None, pl.Float64))
    if not table["score"].count():
        raise InputError(f'{where}: the column "{measured}" is empty. Fill it in, or name another.')
    if (empty := table.filter(pl.col("score").is_null())).height:
        first = empty.row(0, named=True)
        step = "" if first.get("step") is None else f" at step {first['step']}"
        warn(
            f'{where}: "{measured}" is empty for layer {first["layer_index"] or first["layer"] or 0} of '
            f"{first['dataset']} ({first['backbone']}{step}). Rows left out for that: {empty.height}."
        )
    return table.drop("accuracy", "val_accuracy", strict=False)


def _variables_named_as_columns(table: pl.DataFrame) -> list[str]:
    """Return the columns that are a backbone's variables, though `fit` has since taken their names."""
    if not has_aim(table):
        return [name for name in _LATER if name in table]
    newest = [name for name in _NEWEST if name in table]
    written_by_fit = "test_rows" in table
    return newest if written_by_fit and newest != _NEWEST else []


def _check_cells(table: pl.DataFrame, layer: str, where: str, *, ours: bool) -> None:
    side_by_side = table["layer"].str.contains("+", literal=True).fill_null(False) & ours
    for name in ("backbone", "dataset", layer):
        if (empty := table[name].is_null() & ~(side_by_side & (name == layer))).any():
            row = empty.arg_true()[0] + 1
            raise InputError(f'{where}, data row {row}: "{name}" is empty. Fill it in or remove the row.')
    for name in ("backbone", "dataset"):
        check_one_spelling(table, name, layer, where)
    if (unknown := ~table["score_name"].is_in(list(SCORES))).any():
        name = table["score_name"][row := unknown.arg_true()[0]]
        raise InputError(f'{where}, data row {row + 1}: "{name}" is no score_name. {suggest(name, SCORES)}')


def _integers(table: pl.DataFrame, name: str, where: str) -> pl.Series:
    if table.schema[name].is_integer():
        return table[name].cast(pl.Int64, strict=False)
    values = numbers(table, name, where)
    if (bad := (values % 1 != 0) | (values.abs() > 2**53)).any():
        row = bad.arg_true()[0]
        raise InputError(
            f'{where}, data row {row + 1}: "{name}" is {values[row]}. It must be a whole number.'
        )
    return values.cast(pl.Int64)


def _number_layers(table: pl.DataFrame, where: str) -> pl.DataFrame:
    if table["layer"].str.contains(r"^[0-9]{1,9}(\.0)?$").all():
        return table.with_columns(layer_index=pl.col("layer").cast(pl.Float64).cast(pl.Int64))
    _logger.info('%s has no "layer_index", so its rows are taken to be in depth order.', where)
    # The fullest curve sets the order, and every other one must agree with it.
    fullest_first = table.sort(pl.len().over(CURVE), descending=True, maintain_order=True)
    order = fullest_first.select("backbone", "layer").unique(maintain_order=True)
    order = order.with_columns(layer_index=pl.int_range(1, pl.len() + 1).over("backbone"))
    table = table.drop("layer_index").join(order, on=["backbone", "layer"], maintain_order="left")
    backward = (pl.col("layer_index").diff() < 0) & pl.col("layer").is_first_distinct()
    if (odd := table.filter(backward.over(CURVE))).height:
        raise InputError(
            f'{where}: the datasets disagree on where the layer "{odd["layer"][0]}" comes. '
            'Add a column "layer_index" that counts from 1.'
        )
    return table


def _varying(probes: pl.DataFrame, keys: list[str], name: str) -> dict[str, object] | None:
    """The first group in which a column has two values, if any."""
    counts = probes.group_by(keys, maintain_order=True).agg(pl.col(name).drop_nulls().n_unique())
    clashes = counts.filter(pl.col(name) > 1)
    return clashes.row(0, named=True) if clashes.height else None


def _check_identity(probes: pl.DataFrame) -> None:
    if (clash := _varying(probes, ["backbone"], "backbone_id")) is not None:
        raise InputError(
            f'two different backbones are both called "{clash["backbone"]}". Rename one in its table, '
            "or extract it with another --name."
        )
    for keys, name in ((["backbone", "layer_index"], "layer"), (["backbone", "layer"], "layer_index")):
        if (clash := _varying(probes.drop_nulls(["layer", "layer_index"]), keys, name)) is not None:
            raise InputError(
                f'the backbone "{clash["backbone"]}" has two values of "{name}" for layer {clash[keys[1]]}. '
                "Give each set of layers its own backbone name."
            )
    for name in ("n_test", "n_classes"):
        if (clash := _varying(probes, CURVE, name)) is not None:
            raise InputError(
                f'the layers of {clash["dataset"]} ({clash["backbone"]}) differ in "{name}", so they were '
                "not probed on the same data. Fit them again together, or give each version its own name."
            )


def _drop_repeats(probes: pl.DataFrame) -> pl.DataFrame:
    """The same probe may be listed twice, but not with two results."""
    keys = [*CURVE, "layer_index"]
    probes = probes.unique([*keys, "score"], keep="first", maintain_order=True)
    repeats = probes.filter(pl.len().over(keys) > 1)
    if repeats.is_empty():
        return probes
    first = repeats.join(repeats.head(1), on=keys, how="semi", nulls_equal=True)
    differing = [
        c.name for c in first if c.name not in (*PROBE_COLUMNS, "beside", "share_right") and c.n_unique() > 1
    ]
    noun = "accuracies" if first["score_name"][0] == "accuracy" else "scores"
    hint = f" They differ in {', '.join(differing)}." if differing else ""
    raise InputError(
        f"layer {first['layer_index'][0]} of {first['dataset'][0]} ({first['backbone'][0]}) has "
        f'{first.height} different {noun}.{hint} Keep one, or tell them apart by "backbone", "solver", '
        '"shots" or "seed".'
    )


def _locate_layers(probes: pl.DataFrame) -> pl.DataFrame:
    index, plain = pl.col("layer_index"), pl.col("plain").all().over("backbone")
    named_last = index.filter(pl.col("layer") == pl.col("last_layer").drop_nulls().first()).first()
    # Another tool may count from 0 or in steps, and does not say where the backbone ends.
    probes = probes.with_columns(
        pl.col("id_dataset").drop_nulls().first().over("backbone"),
        last_index=pl.when(plain).then(index.max().over("backbone")).otherwise(named_last.over("backbone")),
        place=pl.when(plain).then(index.rank("dense").over("backbone").cast(pl.Int64)).otherwise(index),
    ).with_columns(
        pl.col("layer").fill_null(index.cast(pl.String)),
        is_id=(pl.col("dataset") == pl.col("id_dataset")).fill_null(False) & pl.col("test_on").is_null(),
        depth=pl.max_horizontal(pl.col("n_layers").max(), pl.col("place").max()).over("backbone"),
    )
    probes = probes.drop_nulls("score").sort(in_order(*CURVE, "layer_index"))
    curves = probes.group_by(CURVE).agg("layer", pl.col("layer_order").first())
    disorder = cache(why_no_depth_order)  # most curves have the same layers
    reasons = [disorder(tuple(names), order) for names, order in curves["layer", "layer_order"].iter_rows()]
    curves = curves.select(*CURVE, disorder=pl.Series(reasons, dtype=pl.String))
    probes = probes.join(curves, on=CURVE, nulls_equal=True, maintain_order="left")
    return probes.with_columns(last_index=pl.when(pl.col("disorder").is_null()).then("last_index"))

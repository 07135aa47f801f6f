"""Probes tables, ours or another tool's, checked and brought to one shape."""

import logging
import os
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from tunnelprobe.cells import numbers
from tunnelprobe.columns import PROBE_COLUMNS
from tunnelprobe.errors import Flag, InputError, suggest, warn
from tunnelprobe.files import printable
from tunnelprobe.probes.store import store_beside
from tunnelprobe.tables import TableSource, describe, read_table

Tables = TableSource | Sequence[TableSource]

RECIPE = ["solver", "shots", "seed", "settings"]  # rows that differ in these are never mixed
RUN = ["backbone", *RECIPE]
CURVE = [*RUN, "dataset"]

_NAMES = ["backbone", "dataset", "layer", "id_dataset", "last_layer"]
_TEXT = [*_NAMES, "solver", "settings", "backbone_id", "probe_key", "store"]
_INTEGERS = ["layer_index", "n_classes", "n_train", "n_test", "n_layers", "shots", "seed"]
_ACCURACIES = ["accuracy", "val_accuracy"]

_logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Results:
    """`probes` has a row per curve and layer, in order; `variables` has a row per backbone.

    Added to `probes`: `is_id`; `last_index`, the backbone's last layer (null if it was not probed);
    `place`, a layer's depth from 1; `depth`, the number of places; and `beside`, the table's own store.
    """

    probes: pl.DataFrame
    variables: pl.DataFrame


def as_list(tables: Tables | None) -> list[TableSource]:
    if tables is None:
        return []
    return list(tables) if isinstance(tables, Sequence) and not isinstance(tables, str) else [tables]


def composed(table: pl.DataFrame) -> pl.DataFrame:
    """Text in one spelling: macOS writes an accent apart from its letter."""
    return table.with_columns(pl.col(pl.String).str.normalize("NFC"))


def read_results(sources: Tables, id: str | None = None, accuracy: str = "accuracy") -> Results:
    tables = [_read_one(source, accuracy) for source in as_list(sources)]
    if not tables:
        raise InputError("no probes table was given. Name at least one.")
    probes = pl.concat(tables, how="diagonal_relaxed")
    _check_identity(probes)
    probes = _drop_repeats(probes)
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

    extra = [c for c in probes.columns if c not in (*PROBE_COLUMNS, *_TEXT, *_INTEGERS, "beside", "plain")]
    flat = [c.name for c in probes[extra] if not c.dtype.is_nested() and c.count()]
    by_backbone = composed(probes[["backbone", *flat]]).group_by("backbone")
    n_values = by_backbone.agg(pl.all().drop_nulls().n_unique()).drop("backbone")
    constant = [column.name for column in n_values if column.max() == 1]
    variables = by_backbone.agg(pl.all().drop_nulls().first())[["backbone", *constant]].sort("backbone")
    return Results(_locate_layers(probes.drop(extra)), variables)


def _read_one(source: TableSource, accuracy: str) -> pl.DataFrame:
    where = describe(source)
    table = read_table(
        source,
        required=["dataset", accuracy],
        optional=[*PROBE_COLUMNS, *_INTEGERS, *_ACCURACIES],
        text_columns=_TEXT,
    )
    if "layer" not in table.columns and "layer_index" not in table.columns:
        raise InputError(f'{where} has no column "layer" or "layer_index". Add one, in depth order.')
    if accuracy != "accuracy":
        table = _score_by(table, accuracy)
    is_file = not isinstance(source, pl.DataFrame)
    if "backbone" not in table.columns:
        table = table.with_columns(backbone=pl.lit(printable(Path(where).stem) if is_file else "backbone"))
    if table.schema.get("shots") == pl.String:
        table = table.with_columns(pl.col("shots").replace("all", None))
    given = table.columns
    table = table.with_columns(
        *(pl.lit(None, pl.String).alias(name) for name in _TEXT if name not in given),
        *(pl.lit(None, pl.Int64).alias(name) for name in _INTEGERS if name not in given),
        *(pl.lit(None, pl.Float64).alias(name) for name in _ACCURACIES if name not in given),
        *(_integers(table, name, where) for name in _INTEGERS if name in given),
        *(table[name].str.normalize("NFC") for name in _NAMES if name in given),
        plain=pl.lit("last_layer" not in given),
        beside=pl.lit(os.fsencode(store_beside(Path(where).expanduser())) if is_file else None, pl.Binary),
    )
    for name in ("backbone", "dataset", "layer_index" if "layer_index" in given else "layer"):
        if table[name].has_nulls():
            row = table[name].is_null().arg_true()[0] + 1
            raise InputError(f'{where}, data row {row}: "{name}" is empty. Fill it in or remove the row.')
    if "layer_index" not in given:
        table = _number_layers(table, where)
    table = table.with_columns(_fractions(table, name, where) for name in _ACCURACIES if name in given)
    if not table["accuracy"].count():
        raise InputError(f'{where}: the column "{accuracy}" is empty. Fill it in, or name another.')
    if (empty := table.filter(pl.col("accuracy").is_null())).height:
        first = empty.row(0, named=True)
        warn(
            f'{where}: "accuracy" is empty for layer {first["layer_index"]} of {first["dataset"]} '
            f"({first['backbone']}). Rows left out for that: {empty.height}."
        )
    return table


def _score_by(table: pl.DataFrame, name: str) -> pl.DataFrame:
    """Use another column as the accuracy, without what was recorded about the one that it replaces."""
    if "accuracy" not in table.columns:
        return table.rename({name: "accuracy"})
    before = [pl.col("settings")] if "settings" in table.columns else []
    settings = pl.concat_str(*before, pl.lit(f"accuracy={name}"), separator=" ", ignore_nulls=True)
    stale = ["val_accuracy", "probe_key", *(["n_classes"] if name == "top5" else [])]  # chance is not 1/K
    return table.with_columns(accuracy=name, settings=settings).drop(stale, strict=False)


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


def _fractions(table: pl.DataFrame, name: str, where: str) -> pl.Series:
    """Accuracies as fractions. They are percentages only if every curve says so, and not for one typo."""
    column, percent = table[name], False
    if column.dtype == pl.String and column.str.ends_with("%").all():
        column, percent = column.str.strip_suffix("%").str.replace(",", ".", literal=True), True
    values = numbers(column.to_frame(), name, where)
    if not percent and (values > 1).sum() > values.count() / 2:
        peaks = table.with_columns(values).group_by(CURVE).agg(pl.col(name).max())[name]
        if percent := bool((peaks > 1).all()):
            _logger.info('%s: "%s" is read as percentages.', where, name)
    if (bad := ~values.is_between(0, 100 if percent else 1)).any():
        row = bad.arg_true()[0]
        raise InputError(
            f'{where}, data row {row + 1}: "{name}" is {values[row]:g}. '
            "Give every accuracy as a fraction from 0 to 1, or every one as a percentage."
        )
    return values / 100 if percent else values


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
        if (clash := _varying(probes.drop_nulls("layer"), keys, name)) is not None:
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
    probes = probes.unique([*keys, "accuracy"], keep="first", maintain_order=True)
    repeats = probes.filter(pl.len().over(keys) > 1)
    if repeats.is_empty():
        return probes
    first = repeats.join(repeats.head(1), on=keys, how="semi", nulls_equal=True)
    differing = [c.name for c in first if c.name not in (*PROBE_COLUMNS, "beside") and c.n_unique() > 1]
    hint = f" They differ in {', '.join(differing)}." if differing else ""
    raise InputError(
        f"layer {first['layer_index'][0]} of {first['dataset'][0]} ({first['backbone'][0]}) has "
        f'{first.height} different accuracies.{hint} Keep one, or tell them apart by "backbone", "solver", '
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
        is_id=(pl.col("dataset") == pl.col("id_dataset")).fill_null(False),
        depth=pl.max_horizontal(pl.col("n_layers").max(), pl.col("place").max()).over("backbone"),
    )
    return probes.drop_nulls("accuracy").sort([*CURVE, "layer_index"])

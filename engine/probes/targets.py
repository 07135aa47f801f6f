"""What a probe predicts: columns of text, read as classes, as several labels, or as a number."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import polars as pl

from tunnelprobe.cells import MISSING, infer_types
from tunnelprobe.errors import Flag, InputError, warn
from tunnelprobe.names import as_names
from tunnelprobe.probes.options import ProbeOptions
from tunnelprobe.probes.rows import LABEL, CachedRows, Column
from tunnelprobe.scores import Array, is_known

_log = logging.getLogger(__name__)

MAX_LABEL_CELLS = 500_000_000
_MANY_CLASSES = 15  # whole numbers; more, with uneven counts, look like a measurement
_NUMBER = r"^[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?$"
_INFINITE = r"(?i)^[+-]?(inf|infinity|∞)$"


@dataclass(frozen=True, eq=False)
class Target:
    """`values` is (labels, rows), for all rows of the dataset, as scores.py has them.

    `names` are those of the classes, of the labels, or of the one number. `numbering` is each class's number
    in the cache, for the cache's own labels.
    """

    name: str
    task: str
    names: tuple[str, ...]
    values: Array
    rows: CachedRows
    columns: Sequence[Column] = ()
    numbering: Array | None = None

    @property
    def n_classes(self) -> int:
        return {"classes": len(self.names), "multilabel": 2, "regression": 1}[self.task]

    @property
    def known(self) -> Array:
        return np.asarray(is_known(self.values).any(0))

    def __str__(self) -> str:
        return str(self.columns[0]) if len(self.columns) == 1 else str(self.rows.dataset.path)

    def at(self, row: int) -> str:
        return self.columns[0].at(row) if self.columns else f"{self}, {self.rows.describe(row)}"

    def named_as(self, other: "Target") -> "Target":
        """With another dataset's classes or labels. What that lacks, or this does, is not known."""
        if self.task == "regression":
            return self
        if self.task == "multilabel":
            own, blank = dict(zip(self.names, self.values, strict=True)), np.full_like(self.values[0], -1)
            values = np.stack([own.get(name, blank) for name in other.names])
        else:
            places = {name: place for place, name in enumerate(other.names)}
            values = np.array([*(places.get(name, -1) for name in self.names), -1])[self.values]
        return replace(self, names=other.names, values=values, numbering=other.numbering)


def read_targets(rows: CachedRows, options: ProbeOptions, task: str | None = None) -> list[Target]:
    """The targets that the options name. With none named, the cache's own classes."""
    task, patterns = task or options.task, as_names(options.target)
    if not patterns and options.targets is None and task in (None, "classes") and rows.dataset.classes:
        present, labels = np.unique(rows.labels, return_inverse=True)
        names = tuple(rows.dataset.classes[label] for label in present)
        return [Target(LABEL, "classes", names, labels[None], rows, numbering=present)]
    columns = (
        rows.find(patterns, "target") if patterns else rows.default_targets([options.group, options.folds])
    )
    typed = _typed(columns)
    if len(columns) > 1 and task in (None, "multilabel") and (found := _flags(typed, strict=bool(task))):
        names = tuple(column.name for column in columns)
        return [Target(",".join(patterns) or LABEL, "multilabel", names, np.stack(found), rows, columns)]
    return [_read_column(one, task) for one in typed]


def announce(targets: Sequence[Target]) -> None:
    """Say how each was read, since a guess decides it."""
    for target in targets[:5]:
        if not target.columns:
            return
        count = {"classes": f"{len(target.names)} classes", "multilabel": f"{len(target.names)} labels"}
        empty = int((~is_known(target.values)).sum())
        left_out = f" Empty, and so left out: {empty:,} of {target.values.size:,} cells." if empty else ""
        what = f"{target.task}, with {count[target.task]}" if target.task in count else target.task
        _log.info(f'{target.rows.dataset.name}: the task for "{target.name}" is {what}.{left_out}')
    if more := targets[5:]:
        tasks, empty = ", ".join(dict.fromkeys(one.task for one in more)), sum((~t.known).sum() for t in more)
        _log.info(f"The {len(more)} other targets are {tasks}. Empty cells in them: {empty:,}.")


class _Typed(NamedTuple):
    column: Column
    text: pl.Series
    numbers: Array | None  # or truth values, with NaN for what is missing; None if it holds other text


def _typed(columns: Sequence[Column]) -> list[_Typed]:
    """By their distinct cells and all at once, since a call into Polars costs more than a column does."""
    tidy = pl.all().str.normalize("NFC").str.replace_all(r"\s+", " ").str.strip_chars().replace("", None)
    distinct, found = [column.cells.drop_nulls().unique(maintain_order=True) for column in columns], []
    height = max(map(len, distinct)) + 1
    texts = pl.DataFrame([own.extend_constant(None, height - len(own)) for own in distinct]).select(tidy)
    typed = infer_types(texts, keep=(), separator=",", where=columns[0].table)
    for column, own, *both in zip(columns, distinct, texts, typed, strict=True):
        places = column.cells.cast(pl.Enum(own)).to_physical().cast(pl.UInt32)
        text, values = (one.gather(places) for one in both)
        numbers = None if values.dtype == pl.String else values.cast(pl.Float64).to_numpy()
        if numbers is not None:
            infinite = np.isinf(numbers)
        else:
            infinite = (
                text.str.contains(_INFINITE).fill_null(False).to_numpy() & text.str.contains(_NUMBER).any()
            )
        if infinite.any():
            raise InputError(
                f"{column.at(int(infinite.argmax()))} is infinite. Give a number, or leave it empty."
            )
        found.append(_Typed(column, text, numbers))
    return found


def _flags(typed: Sequence[_Typed], *, strict: bool) -> list[Array] | None:
    """Columns of 0 and 1, or all of −1 and 1, as labels."""
    no = 0 if any(one.numbers is None or (one.numbers == 0).any() for one in typed) else -1
    labels = []
    for column, text, values in typed:
        if values is None:
            odd = ~text.is_in(["0", "1"]).fill_null(True).to_numpy()
        else:
            odd = ~(np.isin(values, (no, 1)) | np.isnan(values))
            labels.append(np.where(np.isnan(values), -1, values == 1))
        if not strict and (values is None or odd.any()):
            return None
        if odd.any():
            raise InputError(
                f'{column.at(row := int(odd.argmax()))} is "{column.cells[row]}". A label of a multilabel '
                "target is 0 or 1: leave the cell empty where it is not known."
            )
        if values is None:
            raise InputError(f"{column} is empty. Leave it out of ", Flag("target"), ".")
    return labels


def _looks_measured(numbers: Array) -> bool:
    counts = np.unique(numbers[~np.isnan(numbers)], return_counts=True)[1]
    return len(counts) > _MANY_CLASSES and bool(counts.max() > 4 * counts.min() or counts.min() == 1)


def _guess_task(text: pl.Series, numbers: Array | None) -> str:
    if numbers is not None:
        # Whole numbers with a point may be classes that a table with gaps has made floats of.
        measured = _looks_measured(numbers) and text.str.contains(".", literal=True).all()
        return "regression" if measured or (numbers % 1 > 0).any() else "classes"
    if text.str.contains("|", literal=True).any():
        return "multilabel"
    decimals = text.str.contains(_NUMBER) & text.str.contains(r"[.,]0*[1-9]")
    return (
        "regression" if decimals.sum() > text.count() / 2 else "classes"
    )  # with a slip, which is then named


def _read_column(typed: _Typed, asked: str | None) -> Target:
    column, text, numbers = typed
    if not text.count():
        raise InputError(f"{column} is empty. Fill it in, or name another ", Flag("target"), ".")
    task = asked or _guess_task(text, numbers)
    if task == "regression":
        if numbers is None:
            odd = ~text.str.contains(_NUMBER) & ~text.str.to_lowercase().is_in(MISSING)
            odd = odd if odd.any() else text.str.contains(r",|^[+-]?0\d")
            row = int(odd.fill_null(False).to_numpy().argmax())
            raise InputError(
                f'{column.at(row)} is "{text[row]}", which is not a plain number. Write it like 1234.5, or '
                "leave the cell empty."
            )
        return Target(column.name, task, (column.name,), numbers[None], column.rows, [column])
    if task == "multilabel":
        one_label = numbers is not None and not (abs(numbers) > 1).any()  # or else labels that are numbers
        if one_label and (flags := _flags([typed], strict=True)):
            return Target(column.name, task, (column.name,), np.stack(flags), column.rows, [column])
        return _listed_labels(column, text)
    return _classes(column, text, numbers, guessed=asked is None)


def _listed_labels(column: Column, text: pl.Series) -> Target:
    """An empty cell is a row with no label."""
    for split, span in column.rows.spans.items():
        if not text.gather(span).count():
            raise InputError(
                f"{column} is empty in every row of {split}, which would mean no label at all. Fill it in."
            )
    pairs = pl.DataFrame({"name": text.str.split("|")}).with_row_index("row").explode("name")
    pairs = pairs.with_columns(pl.col("name").str.strip_chars()).filter(pl.col("name") != "")
    names = _spelled_once(column, pairs["name"], pairs["row"].to_numpy())
    if not 0 < len(names) * len(text) <= MAX_LABEL_CELLS:
        raise InputError(
            f"{column} has {len(names):,} labels on {len(text):,} rows. A multilabel target takes from 1 to "
            f"{MAX_LABEL_CELLS:,} cells: keep the labels that are common."
        )
    values = np.zeros((len(names), len(text)), np.int8)
    values[pairs["name"].cast(pl.Enum(names)).to_physical().to_numpy(), pairs["row"].to_numpy()] = 1
    return Target(column.name, "multilabel", names, values, column.rows, [column])


def _spelled_once(column: Column, names: pl.Series, rows: Array) -> tuple[str, ...]:
    distinct, seen = names.drop_nulls().unique().sort().to_list(), dict[str, str]()
    for name in distinct:
        if (other := seen.setdefault(name.casefold() if len(name) > 1 else name, name)) != name:
            raise InputError(
                f'{column.at(rows[(names == name).arg_true()[0]])} has "{name}", and another row "{other}". '
                "Spell them alike, or rename one if they are two."
            )
        if name.lower() in MISSING and name != "-":
            warn(
                f'{column.at(rows[(names == name).arg_true()[0]])} has "{name}", which is read as a name. If '
                "it stands for a missing value, leave such cells empty."
            )
    return tuple(distinct)


def _classes(column: Column, text: pl.Series, numbers: Array | None, *, guessed: bool) -> Target:
    if numbers is None or (numbers % 1 > 0).any() or (abs(numbers) >= 2**53).any():  # 250.1 is not 250.10
        names = _spelled_once(column, text, np.arange(len(text)))
        labels = text.cast(pl.Enum(names)).to_physical().cast(pl.Int64).fill_null(-1).to_numpy()
        if guessed and 0 < (words := ~text.str.contains(_NUMBER)).sum() < text.count() / 5:
            row = words.arg_true()[0]
            warn(f'{column.at(row)} is "{text[row]}" among numbers, and is read as a class of its own.')
        elif guessed and len(names) > max(_MANY_CLASSES, text.count() / 2):
            warn(
                f'{column} has {len(names):,} classes in {text.count():,} rows, such as "{names[0]}". '
                "If they are measurements, write them as plain numbers."
            )
    else:
        known, labels = ~np.isnan(numbers), np.full(len(text), -1)
        values, labels[known] = np.unique(numbers[known], return_inverse=True)
        names = tuple(str(int(value)) for value in values)
        if text[int(known.argmax())].isalpha():
            names = tuple("true" if value else "false" for value in values)
        if guessed and _looks_measured(numbers):
            warn(
                f"{column} has {len(values)} whole numbers, and each is read as a class. If they are counts "
                "or measurements, give --task regression; --task classes ends this warning."
            )
    return Target(column.name, "classes", names, labels[None], column.rows, [column])

"""Drawing the test split of a source that has none. It divides no group, no fold and no set of copies."""

import logging
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tunnelprobe.data import drawing, groups
from tunnelprobe.data.copies import first_copies
from tunnelprobe.data.dataset import ListedRows, Selection
from tunnelprobe.data.groups import NONE, Grouping, Indices
from tunnelprobe.errors import Flag, InputError, some_of, warn

logger = logging.getLogger(__name__)

Mask = NDArray[np.bool_]


@dataclass(frozen=True)
class Draw:
    """How to draw. `group` is a column, `NONE`, or None where one is to be looked for.

    `recorded` is the recipe of an earlier draw that is to be repeated. A cache can then be resumed even if
    its split was drawn by older rules, and `fit` makes up for whatever that split divides.
    """

    seed: int
    group: str | None
    recorded: Selection | None
    where: str
    noun: str
    has_sizes: bool  # whether the source knows each input's own size


@dataclass
class HeldOut:
    """The two splits, and what a cache records so that they can be drawn again."""

    train: ListedRows
    test: ListedRows
    recipe: Selection = field(default_factory=dict)


def hold_out(whole: ListedRows, draw: Draw) -> HeldOut:
    labels = np.unique(np.array(whole.names, object), return_inverse=True)[1]
    group = _group(whole, labels, draw)
    folds = _folds(whole, labels, group, draw)
    recipe: Selection = {"test": "held out", "test_share": drawing.TEST_SHARE, "seed": draw.seed}
    share = f"{drawing.TEST_SHARE:.0%} of {'each class' if whole.names[0] else 'the rows'}"

    if group is not None:
        recipe["group"] = group.name
    if folds is not None:
        recipe["folds"] = folds.name
    if (kept_whole := folds or group) is None:
        held = _as_mask(drawing.held_rows(whole, draw.seed), whole)
    else:
        held = _held_units(whole, _unit_names(whole, kept_whole), draw.seed)
        share = f"about {share}, in whole {'folds' if folds else 'groups'} of {kept_whole.name}"
        if not held.any():
            raise InputError(
                Flag("group"),
                f" {kept_whole.name}: no group of {draw.where} can be tested on and leave each class in "
                f"train. Name a column with several groups in a class, or give {NONE}.",
            )

    if draw.recorded is None or draw.recorded.get("copies"):
        first_copy = first_copies(whole, has_sizes=draw.has_sizes)
        if (held != held[first_copy]).any():
            undivided = _without_divided_copies(whole, held, first_copy, group, folds, draw.seed)
            # If copies link all rows, no split can keep them apart, and `fit` refuses to score any.
            if undivided.any():
                held = undivided
                recipe["copies"] = "together"
                share = f"{share}, with copies kept together"

    train = whole.take(np.flatnonzero(~held).tolist())
    test = whole.take(np.flatnonzero(held).tolist())
    logger.info(
        "%s has no test split, so %s is held out (seed %d): %d train and %d test %ss.",
        *(draw.where, f"{share}," if "," in share else share, draw.seed),
        *(len(train.ids), len(test.ids), draw.noun),
    )
    untested = sorted(set(train.names) - set(test.names))
    if untested and kept_whole is not None:
        warn(
            f"{draw.where}: no group of {kept_whole.name} can be spared to test the classes "
            f"{some_of(untested, 5)}."
        )
    return HeldOut(
        replace(train, origin=f"the rest of {whole.origin}"),
        replace(test, origin=f"{share}, drawn with seed {draw.seed}"),
        recipe,
    )


def _columns(whole: ListedRows) -> list[pl.Series]:
    return [] if whole.columns is None else whole.columns.get_columns()


def _recorded_column(whole: ListedRows, name: str | None) -> Grouping | None:
    for cells in _columns(whole):
        if cells.name == name:
            return Grouping(cells.name, groups.number_groups(cells))
    return None


def _group(whole: ListedRows, labels: Indices, draw: Draw) -> Grouping | None:
    if draw.group == NONE:
        return None
    if draw.group is not None:
        cells = whole.column(draw.group)
        if cells.has_nulls():
            raise InputError(
                Flag("group"),
                f" {draw.group}: in {draw.where}, {whole.ids[cells.is_null().arg_true()[0]]} has no "
                f"{draw.group}. Fill it in, with a new value if the row is a group of its own.",
            )
        return Grouping(draw.group, groups.number_groups(cells))
    if draw.recorded is not None:
        return _recorded_column(whole, draw.recorded.get("group"))
    candidates = groups.likely_groups(_columns(whole), labels)
    candidates = [one for one in candidates if not groups.names_the_classes(one.numbers, labels)]
    group = groups.choose_group(candidates, draw.where)
    if group is not None:
        logger.info(
            '%s: rows that share their "%s" stay on one side. If they are unrelated, give %s %s.',
            *(draw.where, group.name, Flag("group"), NONE),
        )
    return group


def _folds(whole: ListedRows, labels: Indices, group: Grouping | None, draw: Draw) -> Grouping | None:
    """Return the table's own folds, unless they divide its groups or hold one class each."""
    if draw.recorded is not None:
        return _recorded_column(whole, draw.recorded.get("folds"))
    folds = None if draw.group == NONE else groups.likely_folds(_columns(whole))
    if folds is None or groups.names_the_classes(folds.numbers, labels):
        return None
    if group is not None and not groups.lies_within(group.numbers, folds.numbers):
        return None
    return folds


def _unit_names(whole: ListedRows, grouping: Grouping) -> list[str]:
    """Return a name for each row's group, which a seeded draw can sort by: its cell, or else the row's id."""
    cells = whole.column(grouping.name).to_list()
    return _least_of_each([cell or id for cell, id in zip(cells, whole.ids, strict=True)], grouping.numbers)


def _least_of_each(names: list[str], units: Indices) -> list[str]:
    """Return, for each row, the least name in its unit. That does not depend on the order of the rows."""
    least: dict[int, str] = {}
    for unit, name in zip(units.tolist(), names, strict=True):
        least[unit] = min(name, least.get(unit, name))
    return [least[unit] for unit in units.tolist()]


def _held_units(whole: ListedRows, unit_names: list[str], seed: int) -> Mask:
    return _as_mask(drawing.held_groups(whole.names, unit_names, seed), whole)


def _as_mask(rows: set[int], whole: ListedRows) -> Mask:
    mask = np.zeros(len(whole.ids), bool)
    mask[list(rows)] = True
    return mask


def _without_divided_copies(
    whole: ListedRows,
    held: Mask,
    first_copy: Indices,
    group: Grouping | None,
    folds: Grouping | None,
    seed: int,
) -> Mask:
    units = first_copy if group is None else groups.joined(group.numbers, first_copy)
    if folds is not None:  # joining folds would leave few or one, so what they divide goes to train
        return held & ~np.isin(units, units[~held])
    names = list(whole.ids) if group is None else _unit_names(whole, group)
    return _held_units(whole, _least_of_each(names, units), seed)

"""Whether a target can be learnt from the rows at hand, and tested on another dataset."""

import numpy as np

from tunnelprobe.errors import Flag, InputError, warn
from tunnelprobe.probes.sampling import Indices
from tunnelprobe.probes.targets import Target


def matched(target: Target, other: Target) -> Target:
    """Another dataset's target, in this one's classes."""
    named, test = other.named_as(target), other.rows.spans["test"]
    lost, where = other.known[test] & ~named.known[test], f"{other.rows.dataset.path}/test"
    if not named.known[test].any():
        raise InputError(
            *(Flag("test_on"), f": {where} has no row with a class or label of {target}. They are "),
            f'matched by name, and it has "{other.names[0]}" where that has "{target.names[0]}".',
        )
    if lost.any():
        name = other.names[other.values[0, test[lost.argmax()]]]
        warn(f'{where}: {lost.sum():,} rows are left out, as {target} lacks their class, such as "{name}".')
    return named


def check_target(target: Target, train: Indices, *, folded: bool) -> None:
    """`train` is the rows that may be trained on, and whose target is known."""
    values, spans = target.values[:, train], target.rows.spans
    where = "" if folded else " in train"
    for split in () if folded else spans:
        if not target.known[spans[split]].any():
            raise InputError(
                f"{target} is empty in every row of {split}. Fill it in, or give ", Flag("folds"), "."
            )
    if target.task == "multilabel":
        for label, (name, own) in enumerate(zip(target.names, values, strict=True)):
            if not (own == 1).any() or not (own == 0).any():
                column, kind = (
                    target.columns[label % len(target.columns)],
                    "negative" if 1 in own else "positive",
                )
                raise InputError(f'{column}: the label "{name}" has no {kind} row{where}. Leave it out.')
        return
    if (values == values[0, 0]).all():
        what = "one class only" if target.task == "classes" else f"the constant value {values[0, 0]:g}"
        raise InputError(
            f"{target} has {what}{where}, as in {target.at(train[0])}. A probe needs two or more."
        )
    if target.task == "classes" and (odd := target.known & ~np.isin(target.values[0], values)).any():
        row = int(odd.argmax())
        name, split = target.names[target.values[0, row]], target.rows.split_of(row)
        counts = (" If it is a number to predict, give ", Flag("task"), " regression.") * name.isdecimal()
        raise InputError(
            f'{target.at(row)} has the class "{name}", of which train has no row. Add it to train or '
            f"remove it from {split}.",
            *counts,
        )

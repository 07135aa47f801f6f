"""From a source's labels to class names, and the signs that they are no classes at all."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tunnelprobe.errors import InputError, warn

NO_LABEL = ""

_INTEGER = re.compile(r"(-?[0-9]+)([.,]0)?")
_NUMBER = re.compile(r"[-+]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_ODD_SHARE = 0.2  # of the rows; past it, words among numbers look intended


def label_names(labels: NDArray[Any], where: object) -> list[str]:
    """One name a row, from an array of numbers or text."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1 or labels.dtype.kind not in "iubfUS":
        raise InputError(
            f"{where}: the labels are {labels.dtype} of shape {labels.shape}. Give one number or name each. "
            "Several labels each go in a table, for `fit --targets`."
        )
    if labels.dtype.kind == "f" and np.isfinite(labels).all() and (labels == labels.round()).all():
        labels = labels.astype(np.int64)
    values = labels.tolist()
    if labels.dtype.kind == "f":
        return [NO_LABEL if np.isnan(value) else str(value) for value in values]
    return [v.decode(errors="backslashreplace") if isinstance(v, bytes) else str(v) for v in values]


def typed_names(labels: Sequence[str], where: object) -> list[str]:
    """Labels that people typed, less the differences that they cannot have meant."""
    names = {label: " ".join(unicodedata.normalize("NFC", label).split()) for label in dict.fromkeys(labels)}
    if all(_INTEGER.fullmatch(name) for name in names.values() if name):  # a spreadsheet makes 7 into 7.0
        names = {label: _INTEGER.sub(r"\1", name) for label, name in names.items()}
    spellings: dict[str, str] = {}
    for name in names.values():
        key = unicodedata.normalize("NFKC", name.casefold() if len(name) > 1 else name)  # "a" is not "A"
        if (other := spellings.setdefault(key, name)) != name:
            raise InputError(
                f'{where} has the labels "{other}" and "{name}", which differ only in case or typeface. '
                "Spell them alike, or rename one if they are two classes."
            )
    return [names[label] for label in labels]


def labels_of(table: pl.DataFrame, column: str | None, where: object) -> list[str]:
    """Each row's class, by a column that people typed."""
    if column is None:
        return [NO_LABEL] * table.height
    names = typed_names(table[column].str.strip_chars().fill_null("").to_list(), where)
    check_labels(names, where, "data row", 1)
    return names


def check_labels(names: Sequence[str], where: object, row_name: str = "row", first: int = 0) -> None:
    """Among classes, a row that has none is an error, and a value that may stand for none is a warning."""
    counts = Counter(names)
    if set(counts) <= {NO_LABEL} or other_task(counts):
        return
    if NO_LABEL in counts:
        raise InputError(
            f"{where}: {row_name} {names.index(NO_LABEL) + first} has no label. Fill it in or remove the "
            "row. A column that is not read as the label may have gaps, and is kept for `fit --target`."
        )
    words = [name for name in counts if not _INTEGER.fullmatch(name)]
    negative = [name for name in counts if name.startswith("-")]
    if words:
        odd = words[0] if sum(counts[word] for word in words) < _ODD_SHARE * len(names) else None
    else:  # -1 and 1 are two classes, and so is each of -2 to 2
        odd = negative[0] if len(negative) == 1 and len(counts) > 2 else None
    if odd is not None:
        warn(
            f'{where}: {row_name} {names.index(odd) + first} has "{odd}" among {"" if words else "other "}'
            "integer labels, and it is read as a class of its own. If it stands for a missing label, remove "
            "such rows, or leave them empty in a column for `fit --target`."
        )


def other_task(counts: Counter[str]) -> tuple[str, str] | None:
    """The task that labels with these counts look meant for, if not classes, and a label that shows it."""
    names = [name for name in counts if name]
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    if sum(counts[name] for name in numbers) > (1 - _ODD_SHARE) * sum(counts[name] for name in names):
        values = [float(name.replace(",", ".")) for name in numbers]
        decimals = [name for name, value in zip(numbers, values, strict=True) if value % 1 > 0]
        if decimals and len(numbers) > 2:
            return "regression", decimals[0]
        gapped = max(values) - min(values) >= len(numbers)  # classes are numbered one after another
        if gapped and len(numbers) > 10 and sum(counts[name] == 1 for name in numbers) > len(numbers) / 2:
            return "regression", numbers[0]
        return None
    # A space or a comma may be part of a name, so those count only between words that are labels themselves.
    pieces = {name: re.findall(r"[^\s,;+\[\]'\"]+", name) for name in names}
    lone = {found[0] for found in pieces.values() if len(found) == 1}
    joined = [name for name, found in pieces.items() if len(found) > 1 and lone.issuperset(found)]
    common = len(joined) > 1 and len(joined) >= (len(names) - len(lone)) / 2
    lists = [name for name in names if "|" in name.strip("|")] or (joined if common else [])
    return ("multilabel", lists[0]) if lists else None


def check_classes(names: Mapping[str, Iterable[str]], known: Sequence[str], where: object) -> None:
    """Refuse a split that has a class which train lacks, and a train of one class."""
    for split, own in names.items():
        if extra := sorted(set(own).difference(known)):
            more = f" (and {len(extra) - 1} more)" if len(extra) > 1 else ""
            raise InputError(
                f'{where}: {split} has the class "{extra[0]}"{more}, which train lacks. '
                f"Add it to train or remove it from {split}."
            )
    if len(known) < 2:
        found = f'only one class, "{known[0]}"' if known else "no class in use"
        raise InputError(f"{where} has {found}. A probe needs at least two classes to tell apart.")

"""From a source's listing to a dataset: the test split, seeded subsets, and labels mapped by class name."""

import hashlib
import logging
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tunnelprobe.data.dataset import ImageDataset, ImageSplit, ListedRows, Listing
from tunnelprobe.errors import InputError, suggest

logger = logging.getLogger(__name__)

TEST_SHARE = 0.2
SPLIT_WORDS = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def split_named_in(name: str) -> str | None:
    """The split that a name such as `Train`, `seg_test` or `validation-00001` stands for."""
    found = {SPLIT_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_WORDS}
    return found.pop() if len(found) == 1 else None


def by_split_column(whole: ListedRows, column: Sequence[str], where: object) -> dict[str, ListedRows]:
    rows: dict[str, list[int]] = defaultdict(list)
    for row, word in enumerate(column):
        if word.lower() not in SPLIT_WORDS:
            raise InputError(f'{where}: data row {row + 1} has the split "{word}". Use train, val or test.')
        rows[SPLIT_WORDS[word.lower()]].append(row)
    return {split: whole.take(found) for split, found in rows.items()}


def assemble(
    listing: Listing, where: str, *, per_class: int | None, classes: int | Sequence[str] | None, seed: int
) -> ImageDataset:
    parts = {split: _with_clean_names(part) for split, part in listing.parts.items() if len(part.indices)}
    if "train" not in parts:
        found = f"only {' and '.join(parts)} images" if parts else "no images"
        raise InputError(f"{where} has {found}. Probes need labelled training images: add a train split.")
    known = _in_order(set(parts["train"].names), listing.class_order)
    recipe: dict[str, Any] = {}

    if classes is not None:
        known = recipe["classes"] = _choose_classes(known, classes, seed, where)
        parts = {split: _only_classes(part, set(known)) for split, part in parts.items()}
    _check_classes(parts, known, where)

    if "test" not in parts and "val" in parts:
        parts["test"] = parts.pop("val")
        recipe["test"] = "val"
        logger.info("%s has no labelled test split, so val serves as test.", where)
    elif "test" not in parts:
        parts["train"], parts["test"] = _hold_out(parts["train"], seed)
        recipe |= {"test": "held out", "test_share": TEST_SHARE, "seed": seed}
        logger.info(
            "%s has no test split, so 20%% of each class is held out (seed %d): %d train and %d test images.",
            *(where, seed, len(parts["train"].ids), len(parts["test"].ids)),
        )
    if not parts["test"].ids:
        raise InputError(
            f"{where} has no test image of the classes in use. Add images, or use other classes."
        )

    if per_class is not None:
        groups = _shuffled_by_class(parts["train"], f"subset {seed}")
        parts["train"] = parts["train"].take(sorted(row for rows in groups for row in rows[:per_class]))
        recipe |= {"per_class": per_class, "seed": seed}

    label_of = {name: label for label, name in enumerate(known)}
    splits = {
        split: ImageSplit(
            part.images, part.indices, part.ids, np.array([label_of[n] for n in part.names], np.int64)
        )
        for split in ("train", "val", "test")
        if (part := parts.get(split)) is not None and part.ids
    }
    return ImageDataset(listing.kind, tuple(known), splits, recipe)


def _clean(name: str) -> str:
    """macOS decomposes accents in file names, and Linux allows names that are not UTF-8."""
    if name.isascii():
        return name
    return unicodedata.normalize(
        "NFC", name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    )


def _with_clean_names(part: ListedRows) -> ListedRows:
    return replace(part, ids=list(map(_clean, part.ids)), names=list(map(_clean, part.names)))


def _in_order(names: set[str], order: Sequence[str] | None) -> list[str]:
    if order is not None:
        return [name for name in dict.fromkeys([*map(_clean, order), *sorted(names)]) if name in names]
    if all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in names):
        return sorted(sorted(names), key=int)
    return sorted(names)


def _choose_classes(known: list[str], wanted: int | Sequence[str], seed: int, where: str) -> list[str]:
    if isinstance(wanted, int):
        if not 2 <= wanted <= len(known):
            raise InputError(
                f"--classes {wanted}: {where} has {len(known)} classes. Ask for 2 to {len(known)}."
            )
        chosen = set(sorted(known, key=lambda name: _rank(f"classes {seed}", name))[:wanted])
    else:
        chosen = set(map(_clean, wanted))
        if missing := sorted(chosen.difference(known)):
            raise InputError(f'--classes: {where} has no class "{missing[0]}". {suggest(missing[0], known)}')
    return [name for name in known if name in chosen]


def _only_classes(part: ListedRows, names: set[str]) -> ListedRows:
    return part.take([row for row, name in enumerate(part.names) if name in names])


def _check_classes(parts: dict[str, ListedRows], known: list[str], where: str) -> None:
    for split, part in parts.items():
        if extra := sorted(set(part.names).difference(known)):
            more = f" (and {len(extra) - 1} more)" if len(extra) > 1 else ""
            raise InputError(
                f'{where}: {split} has the class "{extra[0]}"{more}, which train lacks. '
                f"Add it to train or remove it from {split}."
            )
    if len(known) < 2:
        found = f'only one class, "{known[0]}"' if known else "no class in use"
        raise InputError(f"{where} has {found}. A probe needs at least two classes to tell apart.")


def _hold_out(part: ListedRows, seed: int) -> tuple[ListedRows, ListedRows]:
    """A stratified split. A class with two or more images is on both sides; a lone image stays in train."""
    held: set[int] = set()
    for rows in _shuffled_by_class(part, f"split {seed}"):
        if len(rows) > 1:
            held.update(rows[: max(1, round(TEST_SHARE * len(rows)))])
    return part.take([row for row in range(len(part.ids)) if row not in held]), part.take(sorted(held))


def _shuffled_by_class(part: ListedRows, salt: str) -> Iterable[list[int]]:
    groups: dict[str, list[int]] = defaultdict(list)
    for row in sorted(range(len(part.ids)), key=lambda row: _rank(salt, part.ids[row])):
        groups[part.names[row]].append(row)
    return groups.values()


def _rank(salt: str, name: str) -> bytes:
    """Sorting by a hash shuffles alike on every machine, and smaller subsets lie inside larger ones."""
    return hashlib.sha256(f"{salt}:{name}".encode()).digest()

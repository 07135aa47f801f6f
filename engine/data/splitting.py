"""From a source's listing to a dataset: the test split, seeded subsets, and labels mapped by class name."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from tunnelprobe.data import drawing, groups
from tunnelprobe.data.columns import as_text, find_column
from tunnelprobe.data.dataset import ImageDataset, ImageSplit, ListedRows, Listing
from tunnelprobe.data.labels import NO_LABEL, check_classes, other_task
from tunnelprobe.data.options import SourceRequest
from tunnelprobe.errors import Flag, InputError, some_of, suggest, warn

logger = logging.getLogger(__name__)

Parts = dict[str, ListedRows]


def assemble(listing: Listing, where: str, options: SourceRequest) -> ImageDataset:
    noun = options.modality.noun
    parts = {
        split: _with_clean_names(part, split) for split, part in listing.parts.items() if len(part.indices)
    }
    if "train" not in parts:
        found = f"only {' and '.join(parts)} {noun}s" if parts else f"no {noun}s"
        raise InputError(f"{where} has {found}. Probes need labelled training {noun}s: add a train split.")
    if listing.kind != "folders":
        parts = _with_targets(parts, listing.label_column, where)
    listing = replace(listing, parts=parts)
    known = _in_order(set(parts["train"].names) - {NO_LABEL}, listing.class_order)
    recipe: dict[str, Any] = {}
    seed = options.seed

    for option in ("classes", "per_class", "test_per_class"):
        if not known and getattr(options, option) is not None:
            raise InputError(Flag(option), f" needs classes, and {where} has none. ", *_remedy(listing))
    if options.classes is not None:
        known = recipe["classes"] = _choose_classes(known, options.classes, seed, where)
        parts = {split: _only_classes(part, set(known)) for split, part in parts.items()}
    if listing.labelled or not listing.column_names:
        _check_classes(parts, known, where)

    if group := find_column(listing.column_names, options.group) if "group" in listing.followed else None:
        recipe["group"] = group
        groups.warn_of_divided(parts, group, where)
    if "test" not in parts and "val" in parts:
        parts["test"] = parts.pop("val")
        recipe["test"] = "val"
        logger.info("%s has no labelled test split, so val serves as test.", where)
    elif "test" not in parts:
        if listing.unread_split:
            warn(f"{where} gets a new test split, though {listing.unread_split}.")
        parts = _hold_out(parts["train"], group, seed, where, noun)
        recipe |= {"test": "held out", "test_share": drawing.TEST_SHARE, "seed": seed}
    if not parts["test"].ids:
        raise InputError(f"{where} has no test {noun} of the classes in use. Add some, or use other classes.")

    for split, option in (("train", "per_class"), ("test", "test_per_class")):
        if (count := getattr(options, option)) is not None:
            origin = f"{parts[split].origin}; at most {count} a class"
            subset = drawing.first_of_each_class(parts[split], count, f"subset {seed}")
            parts[split] = replace(subset, origin=origin)
            recipe |= {option: count, "seed": seed}
    if not known:
        logger.info("%s has no classes. %s", where, "".join(map(str, _remedy(listing))))

    label_of = {name: label for label, name in enumerate(known or [NO_LABEL])}
    parts = {split: parts[split] for split in ("train", "val", "test") if split in parts and parts[split].ids}
    splits = {
        split: ImageSplit(
            part.images,
            part.indices,
            part.ids,
            np.array([label_of[name] for name in part.names], np.int64),
            part.all_columns(listing.column_names),
        )
        for split, part in parts.items()
    }
    origins = {split: part.origin for split, part in parts.items()}
    return ImageDataset(listing.kind, tuple(known), splits, recipe, origins)


def thinned(dataset: ImageDataset, most: int, seed: int) -> ImageDataset:
    """About `most` rows of each larger split, drawn as `per_class` draws them."""
    count, splits, origins = max(2, most // max(1, len(dataset.classes))), {}, dict(dataset.origins)
    for name, split in dataset.splits.items():
        splits[name] = split
        if len(split) > most:
            listed = ListedRows(
                split.images, split.indices, split.ids, list(map(str, split.labels)), split.columns
            )
            own = drawing.first_of_each_class(listed, count, f"subset {seed}")
            labels = np.array(list(map(int, own.names)), np.int64)
            splits[name] = ImageSplit(own.images, own.indices, own.ids, labels, own.columns)
            origins[name] = f"{origins.get(name, name)}; at most {count} a class"
    return replace(dataset, splits=splits, origins=origins)


def _remedy(listing: Listing) -> tuple[object, ...]:
    kept = f"Its columns ({some_of(listing.column_names)}) are kept for `fit --target`."
    table = listing.parts["train"].columns
    if table is None or listing.kind not in ("manifest", "parquet"):
        return (kept,)
    repeating = [c.name for c in table if 1 < c.n_unique() <= len(c) / 2 and c.name != listing.label_column]
    choice = f" {repeating[0]} makes that one" if len(repeating) == 1 else " makes one of them"
    return f"{kept} ", Flag("label_column"), f"{choice} the classes."


def _with_targets(parts: Parts, column: str | None, where: str) -> Parts:
    """Measurements and lists of names become a column, and stay classes only where they can work as such."""
    counts = Counter(name for part in parts.values() for name in part.names)
    if (found := other_task(counts)) is None:
        return parts
    task, example = found
    usable = (
        NO_LABEL not in counts
        and set(counts) == set(parts["train"].names)
        and sum(n == 1 for n in counts.values()) <= len(counts) / 2
    )
    warn(
        f"{where}: the labels look like {'measurements' if task == 'regression' else 'lists of names'}, such "
        f'as "{example}", and {"each is read as a class" if usable else "they are not read as classes"}. '
        f"Probe them with `fit --target {column or 'label'} --task {task}`."
    )

    def kept(part: ListedRows) -> ListedRows:
        if column is None:
            labels = as_text(pl.DataFrame({"label": part.names}))
            part = replace(
                part, columns=labels if part.columns is None else part.columns.with_columns(labels)
            )
        return part if usable else replace(part, names=[NO_LABEL] * len(part.ids))

    return {split: kept(part) for split, part in parts.items()}


def _hold_out(whole: ListedRows, group: str | None, seed: int, where: str, noun: str) -> Parts:
    share = f"{drawing.TEST_SHARE:.0%} of {'each class' if whole.names[0] else 'the rows'}"
    if group is None:
        held = drawing.held_rows(whole, seed)
    else:
        held = drawing.held_groups(whole.names, groups.groups_of(whole, group, where), seed)
        share = f"about {share}, in whole groups of {group}"
        if not held:
            raise InputError(
                Flag("group"),
                f" {group}: no group of {where} can be tested on and leave each class in train. "
                "Name a column with several groups in a class.",
            )
    train = whole.take([row for row in range(len(whole.ids)) if row not in held])
    test = whole.take(sorted(held))
    logger.info(
        "%s has no test split, so %s is held out (seed %d): %d train and %d test %ss.",
        *(where, f"{share}," if group else share, seed, len(train.ids), len(test.ids), noun),
    )
    if group is None:
        groups.warn_of_unnamed(train, test, where)
    elif untested := sorted(set(train.names) - set(test.names)):
        warn(f"{where}: no group of {group} can be spared to test the classes {some_of(untested, 5)}.")
    return {
        "train": replace(train, origin=f"the rest of {whole.origin}"),
        "test": replace(test, origin=f"{share}, drawn with seed {seed}"),
    }


def _clean(name: str) -> str:
    """macOS decomposes accents in file names, and Linux allows names that are not UTF-8."""
    if name.isascii():
        return name
    return unicodedata.normalize(
        "NFC", name.encode(errors="surrogateescape").decode(errors="backslashreplace")
    )


def _with_clean_names(part: ListedRows, split: str) -> ListedRows:
    ids, names = list(map(_clean, part.ids)), list(map(_clean, part.names))
    return replace(part, ids=ids, names=names, origin=_clean(part.origin) or f"its own {split} split")


def _in_order(names: set[str], order: Sequence[str] | None) -> list[str]:
    if order is not None:
        return [name for name in dict.fromkeys([*map(_clean, order), *sorted(names)]) if name in names]
    if all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in names):
        return sorted(sorted(names), key=int)
    return sorted(names)


def _choose_classes(known: list[str], wanted: int | Sequence[str], seed: int, where: str) -> list[str]:
    if isinstance(wanted, int):
        if not 2 <= wanted <= len(known):
            problem = f" {wanted}: {where} has {len(known)} classes. Ask for 2 to {len(known)}."
            raise InputError(Flag("classes"), problem)
        chosen = set(drawing.shuffled(known, f"classes {seed}")[:wanted])
    else:
        chosen = set(map(_clean, wanted))
        if missing := sorted(chosen.difference(known)):
            problem = f': {where} has no class "{missing[0]}". {suggest(missing[0], known)}'
            raise InputError(Flag("classes"), problem)
    return [name for name in known if name in chosen]


def _only_classes(part: ListedRows, names: set[str]) -> ListedRows:
    return part.take([row for row, name in enumerate(part.names) if name in names])


def _check_classes(parts: Parts, known: list[str], where: str) -> None:
    for part in parts.values():
        if NO_LABEL in part.names:
            raise InputError(f"{where}: {part.ids[part.names.index(NO_LABEL)]} has no label. Give it one.")
    check_classes({split: part.names for split, part in parts.items()}, known, where)

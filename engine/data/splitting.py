"""From a source's listing to a dataset: the test split, seeded subsets, and labels mapped by class name."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import combinations

import numpy as np

from tunnelprobe.data import drawing
from tunnelprobe.data.columns import find_column
from tunnelprobe.data.dataset import ImageDataset, ImageSplit, ListedRows, Listing, Selection
from tunnelprobe.data.groups import NONE
from tunnelprobe.data.holding_out import Draw, hold_out
from tunnelprobe.data.labels import NO_LABEL, check_classes
from tunnelprobe.data.options import SourceRequest
from tunnelprobe.data.untested import large_untested_class
from tunnelprobe.errors import Flag, InputError, noted_warnings, some_of, suggest, warn

logger = logging.getLogger(__name__)

Parts = dict[str, ListedRows]


def assemble(
    listing: Listing, where: str, options: SourceRequest, recorded: Selection | None = None
) -> ImageDataset:
    """Return the dataset. `recorded` is its recipe in a cache or a training that is being resumed."""
    noun = options.modality.noun
    parts = {
        split: _with_clean_names(part, split) for split, part in listing.parts.items() if len(part.indices)
    }
    if "train" not in parts:
        found = f"only {' and '.join(parts)} {noun}s" if parts else f"no {noun}s"
        raise InputError(f"{where} has {found}. Probes need labelled training {noun}s: add a train split.")
    listing = replace(listing, parts=parts)
    known = _in_order(set(parts["train"].names) - {NO_LABEL}, listing.class_order)
    recipe: Selection = {}
    seed = options.seed

    for option in ("classes", "per_class", "test_per_class"):
        if not known and getattr(options, option) is not None:
            raise InputError(Flag(option), f" needs classes, and {where} has none. ", *_remedy(listing))
    if options.classes is not None:
        known = recipe["classes"] = _choose_classes(known, options.classes, seed, where)
        parts = {split: _only_classes(part, set(known)) for split, part in parts.items()}
    if listing.labelled or not listing.column_names:
        _check_classes(parts, known, where)

    group = _named_group(listing, options)
    if _records_group(group, listing, recorded):
        recipe["group"] = group or NONE
    if group not in (None, NONE):
        _warn_of_divided_groups(parts, group, where)
    caveats: list[str] = []
    if "test" not in parts and "val" in parts:
        parts["test"] = parts.pop("val")
        recipe["test"] = "val"
        logger.info("%s has no labelled test split, so val serves as test.", where)
    if "test" not in parts:
        draw = Draw(seed, group, recorded, where, noun, has_sizes=listing.kind != "parquet")
        with noted_warnings() as caveats:
            if listing.unread_split:
                warn(f"{where} gets a new test split, though {listing.unread_split}.")
            held_out = hold_out(parts["train"], draw)
        parts = {"train": held_out.train, "test": held_out.test}
        recipe |= held_out.recipe
    elif recorded is None and (options.classes is None or isinstance(options.classes, int)):
        _check_untested(parts, known, where)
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
    return ImageDataset(listing.kind, tuple(known), splits, recipe, origins, (*listing.caveats, *caveats))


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


def _named_group(listing: Listing, options: SourceRequest) -> str | None:
    """Return the column that `--group` names in this dataset, `NONE`, or None if it names none."""
    if options.group == NONE:
        return NONE
    return find_column(listing.column_names, options.group) if "group" in listing.followed else None


def _records_group(group: str | None, listing: Listing, recorded: Selection | None) -> bool:
    """Return whether the recipe tells `fit` what `--group` said. A resumed one has "none" only if it had."""
    if group not in (None, NONE):
        return True
    if recorded is not None:
        return recorded.get("group") == NONE
    return group == NONE and bool(listing.column_names)


def _warn_of_divided_groups(parts: Parts, column: str, where: str) -> None:
    for one, other in combinations(parts, 2):
        cells = parts[other].column(column).drop_nulls()
        shared = cells.filter(cells.is_in(parts[one].column(column).implode()))
        if len(shared):
            warn(
                f"{where}: its own split divides {shared.n_unique()} of the groups in {column}, such as "
                f'"{shared[0]}", between {one} and {other}. `fit` will test by folds of whole groups in its '
                "place. Remove the split to have one drawn by group."
            )


def _check_untested(parts: Parts, known: list[str], where: str) -> None:
    train = Counter(parts["train"].names)
    test = Counter(parts["test"].names)
    name = large_untested_class(train, test)
    if name is None or not test:
        return
    tested = [one for one in known if one in test]
    keep = ",".join(tested) if len(tested) <= 20 else "with the classes of test"
    raise InputError(
        f'{where}: the class "{name}" is {train[name] / train.total():.0%} of train, and test has none of '
        "it. If it holds unlabelled rows or noise, it would spoil every score: leave it out with ",
        Flag("classes"),
        f" {keep}. To keep it, name it there too.",
    )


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

"""Signs that class folders are misread: the class lies deeper, or masks lie among images."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tunnelprobe.data.dataset import ListedRows
from tunnelprobe.data.given_splits import SPLIT_WORDS
from tunnelprobe.data.spellings import words_of
from tunnelprobe.errors import warn

MASK_WORDS = {
    "mask",
    "masks",
    "seg",
    "segmentation",
    "segmentations",
    "gt",
    "groundtruth",
    "trimap",
    "trimaps",
}

_ABBREVIATIONS = {"seg", "gt"}
_PLAIN_WORDS = {"image", "images", "img", "imgs"}
_WORD = re.compile(r"[^\W\d_]+|\d+")


def is_mask_folder(name: str) -> bool:
    """Return whether a folder's name says that it holds masks. In "Mustang GT", an abbreviation does not."""
    words = set(words_of(name))
    if (words & MASK_WORDS) - _ABBREVIATIONS:
        return True
    return bool(words & _ABBREVIATIONS) and words <= _ABBREVIATIONS | _PLAIN_WORDS | SPLIT_WORDS.keys()


def _mask_words_in(file: str) -> tuple[bool, bool]:
    """Return whether a word such as `mask` marks a file, and whether that word is surely no class's."""
    *folders, name = file.split("/")
    marked_folders = list(filter(is_mask_folder, folders))
    of_folders = {word for folder in folders for word in words_of(folder)}
    in_name = bool(MASK_WORDS.intersection(words_of(name)) - of_folders)
    fillers = MASK_WORDS | _PLAIN_WORDS | SPLIT_WORDS.keys()
    has_own_folder = any(fillers.issuperset(words_of(folder)) for folder in marked_folders)
    return in_name or bool(marked_folders), in_name or has_own_folder


def find_masks(ids: Sequence[str], where: str) -> set[str]:
    """Return the files that are masks, to be left out.

    A mask is a file whose path is an image's but for a word such as `mask`. Where that word may be part of
    a class's name, as in "ski mask" beside "ski", the files stay.
    """
    everything = "\n".join(ids).lower()
    if not re.search(rf"(?<![a-z])({'|'.join(MASK_WORDS)})(?![a-z])", everything):
        return set()
    marks = {file: _mask_words_in(file) for file in ids}
    images = {_key(file): file for file in ids if not marks[file][0]}
    masks = [file for file in ids if marks[file][0] and _key(file) in images]
    if not masks:
        return set()
    sure = {file for file in masks if marks[file][1]}
    example = min(sure) if sure else masks[0]
    outcome = "are left out" if sure else "each is read as an image. If they are masks, move them away"
    warn(
        f"{where}: {len(sure or masks)} of the files look like masks of others, as {example} of "
        f"{images[_key(example)]}, and {outcome}. A manifest lists exactly the files to read."
    )
    return sure


def _key(file: str) -> tuple[str, ...]:
    words = _WORD.findall(file.rpartition(".")[0].lower())
    return tuple(word for word in words if word not in MASK_WORDS and word not in _PLAIN_WORDS)


def warn_of_subfolders(parts: Mapping[str, ListedRows], prefixes: Mapping[str, str], where: str) -> None:
    """`prefixes` are the splits' folders, with which their ids begin."""
    folders = {
        split: {file[len(prefixes[split]) :].rpartition("/")[0] for file in part.ids}
        for split, part in parts.items()
    }
    below = defaultdict(set)
    for folder in folders["train"]:
        name, _, rest = folder.partition("/")
        below[name].add(rest)
    nested = {name: found for name, found in below.items() if "" not in found}
    if len(nested) < len(below) / 2 or len(set().union(*nested.values())) < 2:  # not CLASS/images/
        return
    deeper = {f"{name}/{rest}" for name, found in nested.items() for rest in found}
    held = set().union(*(found for split, found in folders.items() if split != "train"))
    if not held or held & deeper:  # else they are patients or videos, which the given split keeps whole
        warn(
            f"{where}: the files lie in {len(deeper)} subfolders, such as {min(deeper)}, and the class is "
            f'read from the upper folder, "{min(deeper).partition("/")[0]}". If the subfolders are the '
            "classes, or groups such as patients, give a manifest with a column for them, or the one folder "
            "that holds the classes."
        )

"""Signs that class folders are misread: the class lies deeper, or masks lie among images."""

import re
from collections import defaultdict
from collections.abc import Mapping

from tunnelprobe.data.dataset import ListedRows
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

_PLAIN_WORDS = {"image", "images", "img", "imgs"}
_WORD = re.compile(r"[^\W\d_]+|\d+")


def warn_of_masks(ids: list[str], where: str) -> bool:
    """A mask is a file whose path is an image's but for a word such as `mask`."""
    everything = "\n".join(ids).lower()
    present = [word for word in MASK_WORDS if word in everything]
    marked = re.compile(rf"(?<![a-z])({'|'.join(present)})(?![a-z])")
    if not present or not marked.search(everything):
        return False
    keys = {file: _key(file) for file in ids}
    plain = {key: file for file, key in keys.items() if not marked.search(file.lower())}
    masks = [file for file, key in keys.items() if key in plain and marked.search(file.lower())]
    if masks:
        warn(
            f"{where}: {len(masks)} of the files look like masks of others, as {masks[0]} of "
            f"{plain[keys[masks[0]]]}, and each is read as an image. Move them away, or write a manifest."
        )
    return bool(masks)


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

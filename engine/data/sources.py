"""Opening a dataset: tell what kind of source it is, and hand it to that kind's reader."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import numpy as np

from tunnelprobe.data.archives import TAR_SUFFIXES, list_tar, list_zip
from tunnelprobe.data.arrays import IDX_IMAGES, list_idx, list_npz
from tunnelprobe.data.containers import chain
from tunnelprobe.data.dataset import ImageDataset, ListedRows, Listing
from tunnelprobe.data.folders import is_image_name, list_folder, walk
from tunnelprobe.data.images import ArrayImages
from tunnelprobe.data.layouts import find_layout
from tunnelprobe.data.manifest import list_manifest
from tunnelprobe.data.options import DataOptions
from tunnelprobe.data.parquet import image_column, list_parquet
from tunnelprobe.data.splitting import SPLIT_WORDS, assemble, split_named_in
from tunnelprobe.errors import InputError

logger = logging.getLogger(__name__)

Source = Any  # a path, "digits", a torch Dataset, or a mapping from each split to one of those

_TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", ".pq")


def open_dataset(source: Source, **given: Any) -> ImageDataset:
    """List a source's images and labels. The keywords are those of `DataOptions`."""
    options = DataOptions(**given)
    where = os.fspath(source) if isinstance(source, str | os.PathLike) else "The dataset"
    try:
        listing = _list_splits(source) if isinstance(source, Mapping) else _list(source, "train")
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or where}: {error.strerror or error}.") from error
    if listing.kind in options.conventions.tested_on_val:
        listing = replace(listing, parts={split: listing.parts[split] for split in ("train", "val")})
    return assemble(listing, where, per_class=options.per_class, classes=options.classes, seed=options.seed)


def _list(source: Source, split: str) -> Listing:
    if not isinstance(source, str | os.PathLike):
        from tunnelprobe.data.live import list_live

        return list_live(source, split)
    if isinstance(source, str) and (match := re.fullmatch(r"digits(?::(\d)-(\d))?", source)):
        if Path(source).exists():
            raise InputError(
                f"{source} is both a path and the built-in digits. Write ./{source} or digits:0-9."
            )
        return _list_digits(int(match[1] or 0), int(match[2] or 9))
    path = Path(source).expanduser()
    if not os.fspath(source) or not path.exists():
        near = get_close_matches(path.name, [sibling.name for sibling in path.parent.glob("*")], n=1)
        remedy = f"Did you mean {path.parent / near[0]}?" if near else "Give a local folder or file."
        raise InputError(f'The data source "{source}" does not exist. {remedy}')
    return _list_directory(path) if path.is_dir() else _list_file(path)


def _list_splits(sources: Mapping[str, Source]) -> Listing:
    listings: dict[str, Listing] = {}
    for name, source in sources.items():
        split = SPLIT_WORDS.get(str(name).lower())
        if split is None or split in listings:
            raise InputError(f'"{name}" is not a split, or is given twice. Use train, val and test.')
        listings[split] = _list(source, split)
        if len(listings[split].parts) != 1:
            raise InputError(
                f"The source given for {name} must hold one labelled split. Give {source} alone."
            )
    if "train" not in listings:
        raise InputError(
            "The dataset has no train split. Give a mapping with train, and test if there is one."
        )
    parts = {split: next(iter(listing.parts.values())) for split, listing in listings.items()}
    return replace(listings["train"], parts=parts)


def _list_file(path: Path) -> Listing:
    name = path.name.lower()
    if name.endswith(TAR_SUFFIXES):
        return list_tar(path)
    if name.endswith(".zip"):
        return list_zip(path)
    if name.endswith(".npz"):
        return list_npz(path)
    if name.endswith((".parquet", ".pq")) and image_column(path) is not None:
        return list_parquet(path)
    if name.endswith(_TABLE_SUFFIXES):
        return list_manifest(path)
    raise InputError(
        f"{path} is not a kind of file that holds a dataset. Give its folder, a .csv or .parquet manifest, "
        "or a .npz, .tar, .tar.gz or .zip file."
    )


def _list_directory(folder: Path) -> Listing:
    if (listing := find_layout(folder)) is not None:
        return listing
    files = sorted(walk(folder))
    images = [file for file in files if is_image_name(file)]
    if len({image.rpartition("/")[0] for image in images} - {""}) > 1:  # shards may have a figure beside them
        return list_folder(folder, images)
    if idx_folders := sorted({Path(file).parent for file in files if IDX_IMAGES.fullmatch(file)}):
        if len(idx_folders) > 1:
            raise InputError(f"{folder} holds several datasets. Give one, such as {folder / idx_folders[0]}.")
        inside = [Path(file).name for file in files if Path(file).parent == idx_folders[0]]
        return list_idx(folder / idx_folders[0], inside)
    for suffixes in ((".parquet",), (".tar",), (".npz",), TAR_SUFFIXES, (".zip",)):
        if shards := [file for file in files if file.lower().endswith(suffixes)]:
            return _list_shards(folder, shards)
    return list_folder(folder, images)


def _list_shards(folder: Path, shards: list[str]) -> Listing:
    """Files that each hold part of a split, which is named by the file or by a folder above it."""
    splits = {
        shard: next(filter(None, map(split_named_in, reversed(shard.split("/")))), None) for shard in shards
    }
    if any(splits.values()) and not all(splits.values()):
        unnamed = next(shard for shard in shards if splits[shard] is None)
        raise InputError(
            f"{folder}: {unnamed} is in no split. Put train, val or test in its name, or move it away."
        )
    places: dict[str | None, Path] = {}
    for shard, split in splits.items():
        if (place := places.setdefault(split, Path(shard).parent)) != Path(shard).parent:
            raise InputError(
                f"{folder} has {split or 'data'} files in both {place} and {Path(shard).parent}. "
                "Give the folder of one dataset."
            )
    listings = {shard: _list_file(folder / shard) for shard in shards}
    if len(shards) == 1 and splits[shards[0]] is None:
        return listings[shards[0]]
    parts: dict[str, list[ListedRows]] = defaultdict(list)
    for shard, listing in listings.items():
        if not listing.parts:
            logger.info("%s is unlabelled and left out.", folder / shard)
        elif len(listing.parts) > 1 and listing.kind != "parquet":
            raise InputError(f"{folder / shard} is a whole dataset. Give that file in place of its folder.")
        for split, part in listing.parts.items():  # a file that names no split lists its rows as train
            named = splits[shard] if set(listing.parts) == {"train"} else None
            parts[named or split].append(part)
    first = next((listing for listing in listings.values() if listing.parts), listings[shards[0]])
    return replace(first, parts={split: chain(found) for split, found in parts.items()})


def _list_digits(first: int, last: int) -> Listing:
    from sklearn.datasets import load_digits

    digits = load_digits()
    pixels = ArrayImages("digits", np.rint(digits.images * (255 / 16)).astype(np.uint8))
    rows = [row for row, digit in enumerate(digits.target) if first <= digit <= last]
    part = ListedRows(pixels, rows, [str(row) for row in rows], [str(digits.target[row]) for row in rows])
    return Listing("digits", {"train": part})

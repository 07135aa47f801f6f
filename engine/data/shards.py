"""Several files that each hold part of a dataset."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tunnelprobe.data.containers import chain
from tunnelprobe.data.dataset import ListedRows, Listing
from tunnelprobe.data.given_splits import split_of_file
from tunnelprobe.errors import InputError, some_of, warn

logger = logging.getLogger(__name__)


def list_shards(folder: Path, shards: Sequence[str], list_file: Callable[[Path], Listing]) -> Listing:
    """A shard's split is named by the file or by a folder above it."""
    splits = {shard: split_of_file(shard) for shard in shards}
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
    listings = {shard: list_file(folder / shard) for shard in shards}
    for shard, listing in listings.items():
        if len(listing.parts) > 1 and not listing.column_names and (len(shards) > 1 or splits[shard]):
            raise InputError(f"{folder / shard} is a whole dataset. Give that file in place of its folder.")
    return join(folder, listings, splits)


def join(folder: Path, listings: Mapping[str, Listing], splits: Mapping[str, str | None]) -> Listing:
    """One listing from those of files. A file that names no split itself belongs to its entry in `splits`."""
    labelled = [file for file, listing in listings.items() if listing.labelled]
    model = listings[min(labelled or listings, key=lambda file: splits[file] not in ("train", None))]
    found: dict[str, dict[str, ListedRows]] = defaultdict(dict)
    for file, listing in listings.items():
        lacking = [] if labelled else sorted(model.filled_columns - listing.filled_columns)
        if (labelled and not listing.labelled) or (lacking and len(listing.filled_columns) < 2):
            logger.info("%s is unlabelled and left out.", folder / file)
            continue
        if lacking and splits[file] != "train":
            warn(f"{folder / file} has no values of {some_of(lacking)}. If it is unlabelled, move it away.")
        for split, part in listing.parts.items():
            named = splits[file] if set(listing.parts) == {"train"} else None
            found[named or split][file] = part
    parts = {
        split: replace(chain(list(shards.values())), origin=_origin(shards, listings))
        for split, shards in found.items()
    }
    followed = frozenset().union(*(listing.followed for listing in listings.values()))
    return replace(model, parts=parts, followed=followed)


def _origin(shards: Mapping[str, ListedRows], listings: Mapping[str, Listing]) -> str:
    file, part = next(iter(shards.items()))
    files = f"the files {some_of(shards, 1)}" if len(shards) > 1 else f"the file {file}"
    return f"{part.origin} of {files}" if len(listings[file].parts) > 1 and part.origin else files

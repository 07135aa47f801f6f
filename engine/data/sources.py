"""Opening a dataset: tell what kind of source it is, and hand it to that kind's reader."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tunnelprobe.data.dataset import ImageDataset, Listing, Part
from tunnelprobe.data.folders import list_folder, walk
from tunnelprobe.data.splitting import assemble
from tunnelprobe.data.stores import ArrayStore
from tunnelprobe.errors import InputError

Source = Any  # a path, "digits", a torch Dataset, or a mapping from split to torch Dataset


def open_dataset(
    source: Source,
    *,
    per_class: int | None = None,
    classes: int | str | Sequence[str] | None = None,
    seed: int = 0,
    protocol: str | None = None,
) -> ImageDataset:
    """List a source's images and labels. `classes` is a number of classes to draw, or their names."""
    if per_class is not None and per_class < 1:
        raise InputError(f"--per-class {per_class} would keep no images. Give 1 or more.")
    if isinstance(classes, str):
        classes = int(classes) if classes.isdecimal() else [name.strip() for name in classes.split(",")]
    where = os.fspath(source)
    if match := re.fullmatch(r"digits(?::(\d)-(\d))?", where):
        listing = _list_digits(int(match[1] or 0), int(match[2] or 9))
    else:
        listing = list_folder(Path(where), list(walk(Path(where))))
    return assemble(listing, where, per_class=per_class, classes=classes, seed=seed)


def _list_digits(first: int, last: int) -> Listing:
    from sklearn.datasets import load_digits

    digits = load_digits()
    store = ArrayStore("digits", np.rint(digits.images * (255 / 16)).astype(np.uint8))
    rows = [row for row, digit in enumerate(digits.target) if first <= digit <= last]
    part = Part(store, rows, [str(row) for row in rows], [str(digits.target[row]) for row in rows])
    return Listing("digits", {"train": part})

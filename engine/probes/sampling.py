"""Which rows a probe trains on, and which of them it holds out to choose its penalty."""

import hashlib
import logging
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tunnelprobe.cache.reading import CachedDataset
from tunnelprobe.errors import InputError
from tunnelprobe.files import fingerprint
from tunnelprobe.probes.copies import first_copies

Indices = NDArray[np.int64]

_log = logging.getLogger(__name__)

HELD_SHARE = 0.2
FOLDS = 5
FEWEST_HELD = 300  # rows; a fifth of train that is smaller gives way to cross-validation


@dataclass(frozen=True)
class Sample:
    """Sorted rows of the train split, and for each of them:"""

    train: Indices
    fold: Indices  # that holds it out, or −1 for none
    original: Indices  # the place in `train` of its first copy

    @cached_property
    def n_folds(self) -> int:
        """1 for a plain hold-out; 0 beside a val split, or where no row can be spared."""
        return int(self.fold.max()) + 1

    @cached_property
    def n_held(self) -> int:
        return int((self.fold >= 0).sum())

    def splits(self) -> list[tuple[Indices, Indices]]:
        """The rows that each fold fits, and those that it holds out."""
        return [(self.train[self.fold != n], self.train[self.fold == n]) for n in range(self.n_folds)]

    @cached_property
    def fingerprint(self) -> str:
        arrays = (self.train, self.fold, self.original)
        return fingerprint([hashlib.sha256(array.tobytes()).hexdigest() for array in arrays])


def _deal(count: int, folds: int) -> Indices:
    """The folds of a class's rows. Its only row is never held out."""
    places = np.arange(count)
    if count < 2 or not folds:
        return np.full(count, -1)
    return places % folds if folds > 1 else np.where(places < max(1, round(HELD_SHARE * count)), 0, -1)


def draw_sample(
    members: list[Indices], first_copy: Indices, shots: int | None, seed: int, folds: int | None
) -> Sample:
    """Take `shots` rows of each class, and deal them into folds: 0 of them, 1 for a hold-out, or more.

    Every class is shuffled by the same seeded keys, so the result does not depend on the order of the
    classes, and fewer shots are always a subset of more. Copies of a row count as one, and stay together.
    """
    keys = np.random.default_rng(seed).random(max(map(len, members)))
    drawn = [rows[np.argsort(keys[: len(rows)])[:shots]] for rows in members]
    train = np.sort(np.concatenate(drawn))
    _, first, kind = np.unique(first_copy[train], return_index=True, return_inverse=True)
    if folds is None:
        folds = FOLDS if HELD_SHARE * len(first) < FEWEST_HELD else 1
    fold = np.full(len(first), folds)
    for rows in drawn:
        kinds = kind[np.searchsorted(train, rows)]
        if len(first) < len(train):
            kinds = kinds[np.sort(np.unique(kinds, return_index=True)[1])]
        fold[kinds] = np.minimum(fold[kinds], _deal(len(kinds), folds))  # copies may differ in class
    used = np.unique(fold[fold >= 0])
    if len(used) == 1 and (fold >= 0).all():  # all would be held out at once
        used = used[:0]
    return Sample(train, np.where(np.isin(fold, used), np.searchsorted(used, fold), -1)[kind], first[kind])


class Labelling:
    """A dataset's labels, numbered over the classes that train has, and the samples drawn from it."""

    def __init__(self, dataset: CachedDataset) -> None:
        for split in ("train", "test"):
            if split not in dataset.splits or not dataset.split(split).n_rows:
                raise InputError(f"{dataset.path} has no {split} rows. A probe needs both train and test.")
        stored = {name: dataset.split(name).labels() for name in dataset.splits if dataset.split(name).n_rows}
        present = np.unique(stored["train"])
        if len(present) < 2:
            raise InputError(f"{dataset.path}/train has one class only. A probe needs two or more.")
        for split, labels in stored.items():
            if len(extra := np.setdiff1d(labels, present)):
                raise InputError(
                    f'{dataset.path}/{split} has the class "{dataset.classes[extra[0]]}", of which train has '
                    f"no row. Add it to train or remove it from {split}."
                )
        self.classes = tuple(dataset.classes[label] for label in present)
        self.stored_labels = present
        self.labels: dict[str, Indices] = {
            name: np.searchsorted(present, one) for name, one in stored.items()
        }
        self._train = dataset.split("train")
        self._samples: dict[tuple[int | None, int, int | None], Sample] = {}

    @cached_property
    def members(self) -> list[Indices]:
        """Each class's train rows in sample-id order, which a shuffled manifest leaves alone."""
        ids, labels = self._train.sample_ids(), self.labels["train"]
        by_id = np.array(sorted(range(len(ids)), key=ids.__getitem__))
        by_class = by_id[np.argsort(labels[by_id], kind="stable")]
        return np.split(by_class, np.cumsum(np.bincount(labels))[:-1])

    @cached_property
    def _first_copy(self) -> Indices:
        rows = np.arange(self._train.n_rows)
        if "val" in self.labels:  # nothing is held out of train
            return rows
        first = first_copies(self._train)
        if count := int((first != rows).sum()):
            _log.info(
                f"{self._train.path}: copies among the rows: {count:,}. Each is held out with its original."
            )
        return first

    def sample(self, shots: int | None, seed: int, folds: int | None = None) -> Sample:
        if (shots, seed, folds) not in self._samples:
            dealt = 0 if "val" in self.labels else folds
            self._samples[shots, seed, folds] = draw_sample(
                self.members, self._first_copy, shots, seed, dealt
            )
        return self._samples[shots, seed, folds]

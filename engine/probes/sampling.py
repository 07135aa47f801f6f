"""Which rows a probe trains on, and which of them it holds out to choose its penalty."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from tunnelprobe.cache.reading import CachedDataset
from tunnelprobe.errors import InputError
from tunnelprobe.files import fingerprint

Indices = NDArray[np.int64]

HELD_SHARE = 0.2


@dataclass(frozen=True)
class Sample:
    """Sorted rows of the train split. `fit` and `held` make up `train`; a val split empties `held`."""

    train: Indices
    fit: Indices
    held: Indices

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint([hashlib.sha256(rows.tobytes()).hexdigest() for rows in (self.fit, self.held)])


def draw_sample(members: list[Indices], shots: int | None, seed: int, hold_out: bool) -> Sample:
    """Take `shots` rows of each class, and hold a fifth of them out.

    Every class is shuffled by the same seeded keys, so the result does not depend on the order of the
    classes, and fewer shots are always a subset of more. A class's only row is never held out.
    """
    keys = np.random.default_rng(seed).random(max(map(len, members)))
    fit, held = [], []
    for rows in members:
        drawn = rows[np.argsort(keys[: len(rows)])[:shots]]
        n_held = max(1, round(HELD_SHARE * len(drawn))) if hold_out and len(drawn) > 1 else 0
        held.append(drawn[:n_held])
        fit.append(drawn[n_held:])
    return Sample(*(np.sort(np.concatenate(parts)) for parts in (fit + held, fit, held)))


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
        self._samples: dict[tuple[int | None, int], Sample] = {}

    @cached_property
    def members(self) -> list[Indices]:
        """Each class's train rows in sample-id order, which a shuffled manifest leaves alone."""
        ids, labels = self._train.sample_ids(), self.labels["train"]
        by_id = np.array(sorted(range(len(ids)), key=ids.__getitem__))
        by_class = by_id[np.argsort(labels[by_id], kind="stable")]
        return np.split(by_class, np.cumsum(np.bincount(labels))[:-1])

    def sample(self, shots: int | None, seed: int) -> Sample:
        if (shots, seed) not in self._samples:
            self._samples[shots, seed] = draw_sample(self.members, shots, seed, "val" not in self.labels)
        return self._samples[shots, seed]

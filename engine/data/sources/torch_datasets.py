"""Datasets that are handed over from Python: a torch Dataset, or any sequence of items.

An *item* is a pair (input, label), or a mapping such as {"image": ..., "label": ...}. A pair of lists,
(inputs, labels), serves as well.

Unless a Dataset stores its labels, as torchvision's do, every item is loaded once just to list them. Nothing
cheap shows that a Dataset is unchanged, so it is also read again whenever a cache is checked against it.
"""

import os
import threading
import uuid
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image

from tunnelprobe.data.containers import FileInputs, numbered_rows
from tunnelprobe.data.dataset import Listing, RawInput
from tunnelprobe.data.labels.cells import labels_of_array
from tunnelprobe.data.modalities import CHAT_KEYS, IMAGE, TEXT, Modality
from tunnelprobe.data.text_inputs import TextInput, text_input_of
from tunnelprobe.errors import InputError

# For each modality, the types that an input may have, and the same in words for an error.
_ACCEPTED_TYPES: dict[str, tuple[Any, str]] = {
    "image": (
        bytes | np.ndarray | Image.Image,
        "a Pillow image, an array, a tensor or the bytes of an image file",
    ),
    "text": (TextInput | None, "a str, a pair of them or a list of messages, since the model reads texts"),
    "sound": (bytes | Mapping, 'a path, the bytes of a sound file, or {"array", "sampling_rate"}'),
}

_dataset_lock = threading.Lock()  # a user's Dataset was written for one caller at a time


class TorchDatasetInputs:
    """The `RawInputs` for a Dataset. `labels` are those that it was listed with, and `name` is its split."""

    def __init__(self, dataset: Any, name: str, labels: Sequence[str], modality: Modality) -> None:
        self._dataset = dataset
        self._name = name
        self._labels = labels
        self._modality = modality
        self._stamp = uuid.uuid4().hex  # nothing short of reading an object shows that it is unchanged

    def read(self, index: int) -> RawInput:
        """Return an item's input. Raise InputError if its label is not the one that was listed."""
        where = self.locate(index)
        with nullcontext() if _is_from_torchvision(self._dataset) else _dataset_lock:
            value, label = _input_and_label(self._dataset[index], where, self._modality)
        if label != self._labels[index]:
            raise InputError(
                f"{where} has the label {label}, but was listed with {self._labels[index]}. "
                "A Dataset must give the same item each time."
            )
        return as_raw_input(value, self._modality, where)

    def locate(self, index: int) -> str:
        return f"item {index} of the {self._name} Dataset"

    def sizes(self, indices: Sequence[int]) -> list[int]:
        return [0] * len(indices)

    def stamp(self, indices: Sequence[int]) -> str:
        return self._stamp


def list_torch_dataset(dataset: Any, split: str, modality: Modality = IMAGE) -> Listing:
    """List a Dataset, all as train. `split` goes into its rows' ids, and into messages."""
    if _is_pair_of_lists(dataset):
        values, given_labels = dataset
        if len(values) != len(given_labels):
            counts = f"{len(values)} {modality.nouns} and {len(given_labels)} labels"
            raise InputError(f"The {split} lists have {counts}. Give one label for each.")
        dataset = list(zip(values, given_labels, strict=True))
    can_be_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, torch.utils.data.IterableDataset) or not can_be_indexed:
        raise InputError(
            f"A {type(dataset).__name__} is not a data source. Give a path, a Dataset with a length "
            "(for a DataLoader, its .dataset), or a mapping from train and test to either."
        )

    labels = _stored_labels(dataset)
    if labels is None:
        labels = []
        for row in range(len(dataset)):
            _, label = _input_and_label(dataset[row], f"item {row} of the {split} Dataset", modality)
            labels.append(label)

    classes = _class_names(dataset)
    name_of_number = {str(number): name for number, name in enumerate(classes)}
    labels_are_class_numbers = bool(classes) and set(labels) <= set(name_of_number)
    names = [name_of_number[label] for label in labels] if labels_are_class_numbers else labels
    inputs = TorchDatasetInputs(dataset, split, labels, modality)
    rows = numbered_rows(inputs, split, names, origin="the Dataset")
    return Listing("dataset", {"train": rows}, classes if labels_are_class_numbers else None)


def as_raw_input(value: Any, modality: Modality, where: str) -> RawInput:
    """Return an input from Python as a source would give it: a tensor as an array, and a path as bytes."""
    if isinstance(value, torch.Tensor):
        tensor = value.float() if value.is_floating_point() else value
        value = tensor.numpy(force=True)
    if isinstance(value, os.PathLike) or (isinstance(value, str) and modality.name == "sound"):
        return FileInputs(Path.cwd(), [os.fspath(value)]).read(0)
    if modality == TEXT:
        value = text_input_of(value)
    types, description = _ACCEPTED_TYPES[modality.name]
    if not isinstance(value, types):
        raise InputError(f"{where} is a {type(value).__name__}. Give {description}.")
    raw: RawInput = "" if value is None else value
    return raw


def _is_pair_of_lists(dataset: Any) -> bool:
    """Return whether this is a tuple (inputs, labels), and not a tuple of two items."""
    if not isinstance(dataset, tuple) or len(dataset) != 2:
        return False
    first = dataset[0]
    return not isinstance(first, tuple | Mapping | str) and hasattr(first, "__len__") and len(first) != 2


def _is_from_torchvision(dataset: Any) -> bool:
    return type(dataset).__module__.startswith("torchvision.")


def _has_target_transform(dataset: Any) -> bool:
    return getattr(dataset, "target_transform", None) is not None


def _stored_labels(dataset: Any) -> list[str] | None:
    """Return the labels if they can be had without loading every input. Each is checked when it is read."""
    if isinstance(dataset, torch.utils.data.Subset):
        all_labels = _stored_labels(dataset.dataset)
        if all_labels is None:
            return None
        return [all_labels[int(row)] for row in dataset.indices]
    if _has_target_transform(dataset) or not _is_from_torchvision(dataset):
        return None
    for attribute in ("targets", "labels", "_labels"):
        labels = getattr(dataset, attribute, None)
        if labels is not None and len(labels) == len(dataset):
            return labels_of_array(np.asarray(labels), f"the Dataset's {attribute}")
    return None


def _class_names(dataset: Any) -> list[str]:
    """Return the Dataset's `classes`, or nothing if they repeat or may not be what its labels number."""
    while isinstance(dataset, torch.utils.data.Subset):
        dataset = dataset.dataset
    classes = getattr(dataset, "classes", None)
    if not isinstance(classes, list | tuple) or _has_target_transform(dataset):
        return []
    names = list(map(str, classes))
    return names if len(set(names)) == len(names) else []


def _input_key(item: Mapping[str, Any], modality: Modality) -> str:
    """Return the first usual key of an input that an item has, or the first of all if it has none."""
    keys = modality.keys
    if modality == TEXT:
        keys = (*CHAT_KEYS, *keys) if modality.prefers_chats else (*keys, *CHAT_KEYS)
    return next((key for key in keys if key in item), keys[0])


def _input_and_label(item: Any, where: str, modality: Modality) -> tuple[Any, str]:
    """Return an item's input as it is, and its label as text."""
    if isinstance(item, Mapping):
        input_key = _input_key(item, modality)
        item = [item[key] for key in (input_key, "label") if key in item]
    if not isinstance(item, tuple | list) or len(item) < 2:
        an_input = "an image" if modality == IMAGE else f"a {modality.noun}"
        key = modality.keys[0]
        raise InputError(
            f'{where} is not {an_input} with a label. Return ({key}, label) or {{"{key}", "label"}}.'
        )
    label = item[1].numpy(force=True) if isinstance(item[1], torch.Tensor) else item[1]
    return item[0], labels_of_array(np.asarray([label]), where)[0]

"""A torch Dataset, or any sequence of (image, label) pairs, handed over from Python."""

import threading
import uuid
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from PIL import Image

from tunnelprobe.data.arrays import numbered_part
from tunnelprobe.data.dataset import Listing, RawImage
from tunnelprobe.data.labels import check_labels, label_names
from tunnelprobe.errors import InputError

_lock = threading.Lock()  # a user's Dataset was written for one caller at a time


class LiveImages:
    def __init__(self, dataset: Any, name: str, labels: Sequence[str]) -> None:
        self._dataset, self._name, self._labels = dataset, name, labels
        self._stamp = uuid.uuid4().hex  # nothing short of reading an object shows that it is unchanged

    def read(self, index: int) -> RawImage:
        with nullcontext() if type(self._dataset).__module__.startswith("torchvision.") else _lock:
            image, label = _pair(self._dataset[index], self.locate(index))
        if label != self._labels[index]:
            raise InputError(
                f"{self.locate(index)} has the label {label}, but was listed with {self._labels[index]}. "
                "A Dataset must give the same item each time."
            )
        if isinstance(image, torch.Tensor):
            image = (image.float() if image.is_floating_point() else image).numpy(force=True)
        if not isinstance(image, bytes | np.ndarray | Image.Image):
            raise InputError(
                f"{self.locate(index)} is a {type(image).__name__}. "
                "Give a Pillow image, an array, a tensor or the bytes of an image file."
            )
        return image

    def locate(self, index: int) -> str:
        return f"item {index} of the {self._name} Dataset"

    def sizes(self, indices: Sequence[int]) -> list[int]:
        return [0] * len(indices)

    def stamp(self, indices: Sequence[int]) -> str:
        return self._stamp


def list_live(dataset: Any, split: str) -> Listing:
    if isinstance(dataset, torch.utils.data.IterableDataset) or not (
        hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    ):
        raise InputError(
            f"A {type(dataset).__name__} is not a data source. Give a path, a Dataset with a length "
            "(for a DataLoader, its .dataset), or a mapping from train and test to either."
        )
    labels = _listed_labels(dataset)
    if labels is None:
        labels = [_pair(dataset[row], f"item {row} of the {split} Dataset")[1] for row in range(len(dataset))]
    classes = _class_names(dataset)
    name_of = {str(label): name for label, name in enumerate(classes)}
    if not set(labels) <= set(name_of):
        name_of = {}
    check_labels(labels, f"The {split} Dataset", "item")
    part = numbered_part(
        LiveImages(dataset, split, labels),
        split,
        [name_of.get(label, label) for label in labels],
        origin="the Dataset",
    )
    return Listing("dataset", {"train": part}, classes if name_of else None)


def _listed_labels(dataset: Any) -> list[str] | None:
    """Labels that can be had without loading every image. Each is checked when its image is read."""
    if isinstance(dataset, torch.utils.data.Subset):
        whole = _listed_labels(dataset.dataset)
        return None if whole is None else [whole[int(row)] for row in dataset.indices]
    if getattr(dataset, "target_transform", None) is None and type(dataset).__module__.startswith(
        "torchvision."
    ):
        for name in ("targets", "labels", "_labels"):
            if (labels := getattr(dataset, name, None)) is not None and len(labels) == len(dataset):
                return label_names(np.asarray(labels), f"the Dataset's {name}")
    return None


def _class_names(dataset: Any) -> list[str]:
    while isinstance(dataset, torch.utils.data.Subset):
        dataset = dataset.dataset
    classes = getattr(dataset, "classes", None)
    if not isinstance(classes, list | tuple) or getattr(dataset, "target_transform", None) is not None:
        return []
    names = [str(name) for name in classes]
    return names if len(set(names)) == len(names) else []


def _pair(item: Any, where: str) -> tuple[Any, str]:
    if isinstance(item, Mapping):
        item = [item[key] for key in ("image", "img", "label") if key in item]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise InputError(
            f'{where} is not an image with a label. Return (image, label) or {{"image", "label"}}.'
        )
    label = item[1].numpy(force=True) if isinstance(item[1], torch.Tensor) else item[1]
    return item[0], label_names(np.asarray([label]), where)[0]

"""Batches of training images, decoded only once where that is possible."""

import math
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from tunnelprobe.data.dataset import ImageSplit, Pixels
from tunnelprobe.data.decoding import decode_pixels, resize_and_crop
from tunnelprobe.data.input_options import sides
from tunnelprobe.data.preprocessing import Preprocessing
from tunnelprobe.devices import free_memory, to_device
from tunnelprobe.errors import InputError
from tunnelprobe.progress import Progress, Tally
from tunnelprobe.training.augmentation import DRAWS, crop_batch, crop_boxes, crop_image

Rows = NDArray[np.int64]

_SMALL_SIDE = 96  # images up to this side are kept whole and cropped by the batch
_MEMORY_SHARE = 0.25
_DECODED_AT_ONCE = 256


class Feed(Protocol):
    def batches(self, batches: Sequence[Rows], random: np.random.Generator) -> Iterator[torch.Tensor]:
        """The pixels of each batch of rows: NHWC, 0 to 255, on the device."""


def _decode(split: ImageSplit, row: int) -> Pixels:
    try:
        return decode_pixels(split.read(row))
    except OSError as error:
        raise InputError(
            f"Cannot read {split.locate(row)}: {error.strerror or error}. Repair or remove the image."
        ) from error


def _allocate(shape: tuple[int, ...], scratch: Path) -> Pixels:
    """Room for decoded images: in memory, or in a nameless file that vanishes with the process."""
    if math.prod(shape) <= _MEMORY_SHARE * free_memory(torch.device("cpu")):
        return np.empty(shape, np.uint8)
    with tempfile.TemporaryFile(dir=scratch) as file:
        for _ in range(shape[0]):  # a full disk is an error here, and a crash if met through the mapping
            file.write(bytes(math.prod(shape[1:])))
        file.flush()
        return np.memmap(file, np.uint8, "r+", shape=shape)


class _Decoded:
    """Images of one shape, served as they are or, given `crop_to`, randomly cropped."""

    def __init__(self, images: Pixels, device: torch.device, crop_to: int | None) -> None:
        self._images, self._device, self._crop_to = torch.from_numpy(images), device, crop_to
        if device.type == "cuda" and images.nbytes <= _MEMORY_SHARE * free_memory(device):
            self._images = self._images.to(device)

    def batches(self, batches: Sequence[Rows], random: np.random.Generator) -> Iterator[torch.Tensor]:
        for rows in batches:
            images = self._images[to_device(rows, self._images.device)]
            if images.device != self._device:
                images = to_device(images, self._device)
            if self._crop_to is not None:
                boxes = crop_boxes(random.random((len(rows), DRAWS)), images.shape[1], images.shape[2])
                images = crop_batch(images, to_device(boxes, self._device), self._crop_to)
            yield images


class _Streamed:
    """Full-size images, decoded and randomly cropped anew in each epoch, two batches ahead of their use."""

    def __init__(self, split: ImageSplit, size: int, device: torch.device) -> None:
        self._split, self._size, self._device = split, size, device

    def _crop(self, row: int, draws: NDArray[np.float64]) -> torch.Tensor:
        image = _decode(self._split, row)
        return crop_image(image, crop_boxes(draws[None], image.shape[0], image.shape[1])[0], self._size)

    def batches(self, batches: Sequence[Rows], random: np.random.Generator) -> Iterator[torch.Tensor]:
        pool = ThreadPoolExecutor(torch.get_num_threads())
        pending: deque[list[Future[torch.Tensor]]] = deque()
        try:
            for number, rows in enumerate(batches, 1):
                draws = random.random((len(rows), DRAWS))
                pending.append([pool.submit(self._crop, *pair) for pair in zip(rows, draws, strict=True)])
                while len(pending) > (2 if number < len(batches) else 0):
                    yield to_device(torch.stack([crop.result() for crop in pending.popleft()]), self._device)
        finally:
            pool.shutdown(cancel_futures=True)


def open_feed(
    split: ImageSplit,
    preprocessing: Preprocessing,
    *,
    augment: bool,
    device: torch.device,
    scratch: Path,
    progress: Progress | None,
    task: str,
) -> Feed:
    """Without `augment` the pixels are those that `extract` gives the backbone."""

    def prepare(row: int) -> Pixels:
        image = _decode(split, row)
        return image if augment else resize_and_crop(image, preprocessing)

    shape, side = prepare(0).shape, sides(preprocessing.size)[0]
    if augment and max(shape) > _SMALL_SIDE:
        return _Streamed(split, side, device)
    images = _allocate((len(split), *shape), scratch)
    tally = Tally(progress, task, len(split), "images")
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        for start in range(0, len(split), _DECODED_AT_ONCE):
            decoded = list(pool.map(prepare, range(start, min(start + _DECODED_AT_ONCE, len(split)))))
            if any(image.shape != shape for image in decoded):
                tally.add(len(split) - start)
                return _Streamed(split, side, device)
            images[start : start + len(decoded)] = decoded
            tally.add(len(decoded))
    return _Decoded(images, device, side if augment else None)

"""From arrays of any type and axis order to uint8 pixels and class names."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunnelprobe.data.dataset import Pixels
from tunnelprobe.errors import InputError


def label_names(labels: NDArray[Any], where: object) -> list[str]:
    """One class name a row, from a column of integers or text."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.dtype.kind == "f" and np.isfinite(labels).all() and (labels == labels.round()).all():
        labels = labels.astype(np.int64)
    if labels.ndim != 1 or labels.dtype.kind not in "iubUS":
        raise InputError(
            f"{where}: the labels are {labels.dtype} of shape {labels.shape}. "
            "Give one integer or name an image; for one-hot labels, that is their argmax."
        )
    return [v.decode(errors="backslashreplace") if isinstance(v, bytes) else str(v) for v in labels.tolist()]


def channels_last(shape: Sequence[int], where: object) -> tuple[int, ...]:
    """The axis order that makes an image of this shape height × width (× channels)."""
    if len(shape) == 2 or (len(shape) == 3 and 1 <= shape[2] <= 4):
        return tuple(range(len(shape)))
    if len(shape) == 3 and 1 <= shape[0] <= 4:
        return 1, 2, 0
    raise InputError(
        f"{where}: an image has the shape {tuple(shape)}. "
        "Give height × width, with 1 to 4 channels first or last."
    )


def as_uint8(image: NDArray[Any], where: object) -> Pixels:
    """White is 1 in floats, 65535 in uint16, and 255 in other integers."""
    if image.dtype == np.uint8:
        return image
    if image.dtype.kind not in "fbiu" or image.size == 0:
        raise InputError(f"{where} is {image.dtype} of shape {image.shape}. Give uint8 pixels.")
    white = 1 if image.dtype.kind in "fb" else 65535 if image.dtype.str[1:] == "u2" else 255
    if not (image.min() >= 0 and image.max() <= white):
        raise InputError(
            f"{where} is {image.dtype} from {image.min():g} to {image.max():g}. Give uint8 pixels, or floats "
            "from 0 to 1, with no normalisation: the backbone's own is applied later."
        )
    pixels: Pixels = np.rint(image.astype(np.float32) * (255 / white)).astype(np.uint8)
    return pixels

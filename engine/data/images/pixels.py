"""From arrays of any type and axis order to pixels.

An image's white is the stored value that stands for full brightness, such as 255 in 8 bits.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunnelprobe.data.limits import UnsuitedInputError
from tunnelprobe.errors import Flag, InputError

Pixels = NDArray[np.uint8]  # height × width, or height × width × channels

_USUAL_BAND_COUNTS = (1, 2, 3, 4)  # grey or RGB, each with or without alpha


class UnsuitedImageError(UnsuitedInputError):
    """An undamaged image that the options do not suit."""

    @classmethod
    def of_scale(cls, white: float) -> "UnsuitedImageError":
        """Return the error for an image with values below 0 or above the white of its type."""
        reason = f"its values lie outside 0 to {white:g}, so their scale is unknown"
        return cls(reason, "Give the value that is white as ", Flag("white_level"))


def describe_bands(count: int) -> str:
    """Return a count of bands in words, such as "1 band" or "13 bands"."""
    return f"{count} bands" if count > 1 else f"{count} band"


def channels_last(shape: Sequence[int], where: object, channels: int | None = None) -> tuple[int, ...]:
    """Return the order of axes that makes an image of this shape height × width (× channels).

    The channels are at whichever end has the model's number of `channels`, or else has four or fewer. The
    last axis is tried first. Raises InputError if neither end fits, or if both have the same large number.
    """
    if len(shape) == 2:
        return 0, 1
    if len(shape) != 3:
        raise InputError(
            f"{where}: an image has the shape {tuple(shape)}. "
            "Give height × width, with any channels first or last."
        )
    if shape[0] == shape[2] == channels and shape[0] > max(_USUAL_BAND_COUNTS):
        raise InputError(
            f"{where}: an image has the shape {tuple(shape)}, so its channels may be first or last. "
            "Crop a row and a column off, or save the images as TIFF files."
        )
    for counts in ([channels], _USUAL_BAND_COUNTS):
        if shape[2] in counts:
            return 0, 1, 2
        if shape[0] in counts:
            return 1, 2, 0
    raise InputError(
        f"{where}: an image has the shape {tuple(shape)}, and the model takes {channels or 3} channels.",
        " Give ",
        Flag("channels"),
        f" {min(shape[0], shape[2])} and a model that takes as many.",
    )


def white_of(dtype: np.dtype[Any], *, in_file: bool = False) -> float:
    """Return the value that is white in a type.

    It is 1 in floats and booleans, and 65535 in uint16 and in a file's integers of over 8 bits. In other
    integers it is 255, since an array of int64 usually holds 8-bit values.
    """
    if dtype.kind in "fb":
        return 1
    is_uint16 = dtype.str[1:] == "u2"  # in either byte order
    if is_uint16 or (in_file and dtype.itemsize > 1):
        return 65535
    return 255


def lies_within_white(values: NDArray[Any], white: float) -> bool:
    """Return whether every value is from 0 to `white`. NaN is not."""
    return bool(values.min() >= 0 and values.max() <= white)


def check_scale(image: NDArray[Any], where: object, *, any_range: bool = False) -> None:
    """Raise InputError unless an array holds real numbers that, without `any_range`, lie from 0 to white."""
    if image.dtype.kind not in "fbiu" or image.size == 0:
        raise InputError(f"{where} is {image.dtype} of shape {image.shape}. Give uint8 pixels.")
    if not any_range and not lies_within_white(image, white_of(image.dtype)):
        raise InputError(
            f"{where} is {image.dtype} from {image.min():g} to {image.max():g}. Give uint8 pixels, or floats "
            "from 0 to 1, with no normalisation: the backbone's own is applied later. ",
            "For another scale, give ",
            Flag("white_level"),
            ".",
        )


def as_uint8(image: NDArray[Any], where: object) -> Pixels:
    """Return an array of any type scaled to 8 bits, or raise InputError if its scale is unknown."""
    if image.dtype == np.uint8:
        return image
    check_scale(image, where)
    pixels: Pixels = np.rint(image.astype(np.float32) * (255 / white_of(image.dtype))).astype(np.uint8)
    return pixels

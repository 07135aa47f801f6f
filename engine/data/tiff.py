"""TIFF files with more bands or bits than Pillow holds."""

import io
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, TiffImagePlugin

from tunnelprobe.data.conversion import UnsuitedImageError
from tunnelprobe.data.limits import UnreadableImageError, check_file_size, check_pixels
from tunnelprobe.errors import Flag
from tunnelprobe.extras import require

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # the last two are BigTIFF


@dataclass(frozen=True)
class Samples:
    """What a TIFF's first page has for each pixel."""

    bands: int
    bits: int
    orientation: int = 1

    def unsuited(self, channels: int | None = None) -> UnsuitedImageError:
        clash = f"and the model takes {channels}" if channels else "which cannot be read as 8-bit RGB"
        return UnsuitedImageError(
            f"it has {self.bands} band{'s' * (self.bands > 1)} of {self.bits} bits, {clash}",
            "Give ", Flag("channels"), f" {self.bands} and a model that takes as many, or export it as RGB",
        )  # fmt: skip


def samples_of(data: bytes) -> Samples | None:
    """None for anything but a TIFF whose first page has a sound header. This needs no extra."""
    if not data.startswith(_SIGNATURES):
        return None
    try:
        tags = TiffImagePlugin.ImageFileDirectory_v2(data[: 16 if b"+" in data[:4] else 8])
        file = io.BytesIO(data)
        file.seek(tags.next)
        tags.load(file)
        bands, bits = tags.get(TiffImagePlugin.SAMPLESPERPIXEL, 1), tags[TiffImagePlugin.BITSPERSAMPLE]
        return Samples(int(bands), max(bits), int(tags.get(ExifTags.Base.Orientation, 1)))
    except Exception:  # Pillow's parser raises many types on damaged input
        return None


def count_bands(header: Image.Image) -> int:
    """Of a TIFF that Pillow has opened. Pages of the first one's size are bands, and thumbnails are not."""
    assert isinstance(header, TiffImagePlugin.TiffImageFile)
    size, bands, pages = header.size, int(header.tag_v2.get(TiffImagePlugin.SAMPLESPERPIXEL, 1)), 1
    try:
        header.seek(1)
        pages = header.n_frames if bands == 1 and header.size == size else 1
    except Exception:  # there is no second page, or none that Pillow knows
        pages = 1
    header.seek(0)
    return bands * pages


def read_bands(data: bytes, channels: int) -> NDArray[Any]:
    """The first image as height × width × bands, in its own type."""
    tifffile = require("tiff", "A TIFF of several bands at full depth")
    try:
        with tifffile.TiffFile(io.BytesIO(data)) as file:
            series, page = file.series[0], file.pages.first
            check_pixels(page.imagelength, page.imagewidth)
            check_file_size(math.prod(series.shape) * series.dtype.itemsize)
            values, axes = np.asarray(series.asarray(maxworkers=1)), series.axes
            is_colour = page.photometric in (tifffile.PHOTOMETRIC.RGB, tifffile.PHOTOMETRIC.YCBCR)
    except UnreadableImageError:
        raise
    except Exception as error:  # its codecs raise many types on damaged input
        raise UnreadableImageError(f"its TIFF data cannot be decoded ({error})") from error
    if values.ndim == 2:
        return values[:, :, None]
    if values.ndim != 3:
        raise UnsuitedImageError(f"it has the axes {axes} of {values.shape}", "Save one image to a file")
    axis = next(at for at, letter in enumerate(axes) if letter not in "YX")
    if axes[axis] == "Q":  # an array that was saved with no word of its axes: either end may be the bands
        if values.shape[0] == values.shape[2] == channels:
            raise UnsuitedImageError(
                f"its bands may be the first or the last axis of {values.shape}",
                'Save it with planarconfig="contig" or "separate"',
            )
        axis = 2 if values.shape[2] == channels else 0
    if (bands := values.shape[axis]) != channels and not (is_colour and bands in (3, 4)):
        fewest = min(bands, values.shape[2]) if axes[axis] == "Q" else bands
        raise Samples(fewest, 8 * values.itemsize).unsuited(channels)
    return np.moveaxis(values, axis, 2)

"""Warnings about a sample of images that decode without error, and yet cannot be what was meant."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from tunnelprobe.data.channels import Decoding
from tunnelprobe.data.dataset import ImageSplit
from tunnelprobe.data.decoding import open_header
from tunnelprobe.data.loading import Decoded
from tunnelprobe.data.preprocessing import Preprocessing
from tunnelprobe.data.tiff import count_bands
from tunnelprobe.errors import warn

_FAINT = 0.1  # a range of values, where white is 1. Twelve bits of sixteen reach 0.0625
_FLAT = 0.1  # a range once normalised, where an ordinary photograph spans 4
_HUGE = 100  # a value once normalised


def inspect_images(
    name: str, split: ImageSplit, sample: Iterable[Decoded], preprocessing: Preprocessing, decoding: Decoding
) -> None:
    """Images are judged by their extremes, so a few strokes on a plain ground are enough."""
    rows, extremes = [], []
    for batch in sample:
        rows += batch.rows.tolist()
        planar = np.ascontiguousarray(batch.values.numpy())  # channels-last memory reduces slowly
        extremes += [(image.min((1, 2)), image.max((1, 2))) for image in planar]
    if not rows:
        return
    if not decoding.full_depth:
        _warn_of_lost_bands(split, rows[0])
    white = 1 if decoding.full_depth else 255
    lows, highs = np.array(extremes, np.float64).transpose(1, 0, 2) / white  # each is images × channels
    mean, std = np.array(preprocessing.mean), np.array(preprocessing.std)

    def is_faint(span: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Statistics that were measured on faint images stretch them again."""
        return np.asarray(((span < _FAINT) & (span < std)).all(axis=-1))

    span = highs.max(axis=0) - lows.min(axis=0)
    blank = is_faint(highs - lows) & ((highs < _FAINT) | (lows > 1 - _FAINT)).all(axis=1)  # black, or white
    if is_faint(span):
        blank[:] = True
    if blank.sum() > 1 and blank.mean() >= 1 / 3:
        at = int(blank.argmax())
        warn(
            f"{name}: {blank.sum()} of {len(rows)} sampled images are nearly constant, such as "
            f"{split.locate(rows[at])}, from {lows[at].min():.2g} to {highs[at].max():.2g} where white is 1. "
            "If they use few of their bits, give --white-level (4095 for 12 bits). If their content is in "
            "alpha, give a --background that it shows on. --dry-run draws them."
        )
    elif (span < _FLAT * std).all() and span.any():
        warn(
            f"{name}: --std leaves the sampled images nearly constant. Give --mean and --std on the scale "
            "where white is 1, or give --white-level 1 for stored values of over 8 bits."
        )
    elif (size := np.median((np.maximum(highs - mean, mean - lows) / std).max(axis=1))) > _HUGE:
        warn(
            f"{name}: the sampled images reach {size:,.0f} once normalised, from {lows.min():.3g} to "
            f"{highs.max():.3g}. Give --white-level, or a --mean and --std on the scale of those values."
        )


def _warn_of_lost_bands(split: ImageSplit, row: int) -> None:
    with suppress(OSError):  # the pass itself reports that
        if isinstance(data := split.read(row), bytes) and (header := open_header(data)).format == "TIFF":
            bands, read = count_bands(header), len(header.getbands())
            if bands > read:
                warn(
                    f"{split.locate(row)} has {bands} bands or pages, of which RGB takes only {read}. "
                    "For all of them, give --channels and a model that takes as many."
                )

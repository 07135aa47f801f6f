"""The number formats that features are stored in, and when one is too narrow."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tunnelprobe.errors import InputError

GROUPS = ("features", "scale", "offset")  # of a layer's arrays; only uint8 has the last two
ROUNDING_SHARE = 0.1  # rounding may add 1% to a column's variance
_DEAD_SHARE = 1e-6  # probes leave out a column whose deviation is under this share of the typical one
_ROWS_TO_JUDGE = 1024
_LARGEST_RANGE = 1e38


def overflows(values: NDArray[Any], dtype: str) -> bool:
    return max(float(values.max()), -float(values.min())) > float(np.finfo(dtype).max)


def judged_rows(n_rows: int) -> slice:
    """Return the evenly spaced rows on which rounding is judged."""
    return slice(None, None, -(-n_rows // _ROWS_TO_JUDGE))


def live_columns(spread: NDArray[Any]) -> NDArray[np.bool_]:
    """Return which of a layer's columns probes use, given their standard deviations."""
    if not spread.any():
        return np.zeros(len(spread), bool)
    live: NDArray[np.bool_] = spread > _DEAD_SHARE * np.median(spread[spread > 0])
    return live


def is_blurred(spread: NDArray[Any], rounding: NDArray[Any]) -> bool:
    """Return whether rounding is large beside some live column. Both are deviations, one for each column."""
    return bool(((rounding > ROUNDING_SHARE * spread) & live_columns(spread)).any())


def blurs(values: NDArray[Any], dtype: str) -> bool:
    """Whether rounding to `dtype` would be large beside the spread of some column."""
    sample = values[judged_rows(len(values))]
    spread = (sample - sample[0]).std(axis=0)  # the shift keeps a constant column at exactly zero
    # Casting is slow, so try only the columns where the largest possible error could matter.
    limits = np.finfo(dtype)
    largest = np.maximum(sample.max(axis=0), -sample.min(axis=0))
    worst = largest * float(limits.eps) + float(limits.smallest_subnormal)
    suspect = (worst > ROUNDING_SHARE * spread) & live_columns(spread)
    columns = sample[:, suspect]
    rounding = np.zeros_like(spread)
    rounding[suspect] = (columns.astype(dtype) - columns).std(axis=0)
    return is_blurred(spread, rounding)


def check_range(values: NDArray[Any]) -> None:
    if float(values.max()) - float(values.min()) > _LARGEST_RANGE:
        raise InputError("Features with a range beyond 1e38 do not fit --store uint8. Use --store float32.")


def quantize(
    values: NDArray[Any], chunk_rows: int
) -> tuple[NDArray[np.uint8], NDArray[np.float32], NDArray[np.float32]]:
    """Codes, and a scale and an offset for each chunk and column: value = code * scale + offset."""
    check_range(values)
    starts = range(0, len(values), chunk_rows)
    codes = np.empty(values.shape, np.uint8)
    scale, offset = np.empty((2, len(starts), values.shape[1]), np.float32)
    for chunk, start in enumerate(starts):
        block = values[start : start + chunk_rows].astype(np.float32)
        offset[chunk] = block.min(axis=0)
        block -= offset[chunk]
        # Rounded up to 8 significant bits, a scale compresses to half the size.
        scale[chunk] = (((block.max(axis=0) / 255).view(np.uint32) + 0xFFFF) & 0xFFFF0000).view(np.float32)
        block /= np.where(scale[chunk] > 0, scale[chunk], 1)
        codes[start : start + chunk_rows] = np.rint(block, out=block).clip(max=255, out=block)
    return codes, scale, offset


def stored_arrays(layer: str, values: NDArray[Any], dtype: str, chunk_rows: int) -> dict[str, NDArray[Any]]:
    """The arrays that hold a layer's rows in a number format, by their paths in a split."""
    parts = quantize(values, chunk_rows) if dtype == "uint8" else [values.astype(dtype, copy=False)]
    return dict(zip((f"{group}/{layer}" for group in GROUPS), parts, strict=False))

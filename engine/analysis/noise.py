"""Is one layer really better than another? A paired bootstrap over the test images."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tunnelprobe.analysis.results import CURVE
from tunnelprobe.probes.store import read_predictions
from tunnelprobe.progress import Progress, Tally

ALPHA = 0.05

_SCHEMA = {
    "gain_low": pl.Float64,
    "gain_high": pl.Float64,
    "as_good_from": pl.Int64,
    "as_good_to": pl.Int64,
    "noise_note": pl.String,
}


def paired_interval(
    right_a: NDArray[np.bool_], right_b: NDArray[np.bool_], tail: float
) -> tuple[float, float]:
    """Percentile bootstrap interval of a's accuracy minus b's, leaving `tail` out on each side.

    An image adds +1, 0 or −1 to the difference, so the sum over a resample is an n-fold convolution.
    One FFT gives that distribution exactly: no resampling, no seed, and far tails cost nothing.
    """
    from scipy.special import bdtr

    n = len(right_a)
    wins, losses = int(np.count_nonzero(right_a & ~right_b)), int(np.count_nonzero(right_b & ~right_a))
    half = int(8 * np.sqrt(wins + losses)) + 16  # eight deviations each way hold all the mass
    step = np.zeros(2 * half)
    step[[1, -1, 0]] = wins / n, losses / n, (n - wins - losses) / n
    lowest = wins - losses - half
    mass = np.roll(np.fft.irfft(np.fft.rfft(step) ** n), -lowest)
    low, high = np.searchsorted(np.cumsum(mass.clip(0)), [tail, 1 - tail]) + lowest
    # The bootstrap is too sure of a handful of differing images, so the exact sign test must agree.
    if bdtr(min(wins, losses), wins + losses, 0.5) > tail:
        low, high = min(low, 0), max(high, 0)
    return float(low / n), float(high / n)


@dataclass(frozen=True)
class LayerNoise:
    """A gain's interval as fractions, and the first and last row of the layers as good as the best."""

    gain: tuple[float, float] | None
    as_good: tuple[int, int]


def judge_layers(
    right: NDArray[np.bool_], chosen: int, last: int | None, *, chosen_on_test: bool
) -> LayerNoise:
    """`right` is layers × test images. A layer picked on test pays for its rivals, by Bonferroni's rule."""
    rivals = max(len(right) - 1, 1)
    tail = ALPHA / 2 / (rivals if chosen_on_test else 1)
    gain = None if last is None else paired_interval(right[chosen], right[last], tail)
    best = first = final = int(right.sum(axis=1).argmax())

    def as_good(row: int) -> bool:
        return 0 <= row < len(right) and paired_interval(right[best], right[row], ALPHA / rivals)[0] <= 0

    while as_good(first - 1):
        first -= 1
    while as_good(final + 1):
        final += 1
    return LayerNoise(gain, (first, final))


def add_noise(table: pl.DataFrame, probes: pl.DataFrame | None, progress: Progress | None) -> pl.DataFrame:
    """Add the intervals to a table with a row per curve. They are null without `probes`."""
    if probes is None or not probes["probe_key"].count():
        note = None if probes is None else "no kept predictions, so no interval"
        nulls = {name: pl.lit(None, dtype) for name, dtype in _SCHEMA.items()}
        return table.with_columns(**nulls | {"noise_note": pl.lit(note, pl.String)})
    lists = probes.group_by(CURVE).agg("layer_index", "accuracy", "probe_key", "beside", "store")
    curves = table.select(*CURVE, "chosen_layer", "chosen_on", "last_index")
    curves = curves.join(lists, on=CURVE, nulls_equal=True, maintain_order="left")
    tally, rows = Tally(progress, "intervals", curves.height, "curves"), []
    for curve in curves.iter_rows(named=True):
        indices, right = curve["layer_index"], _read_right(curve)
        if isinstance(right, str):
            rows.append({"noise_note": right})
        else:
            last = indices.index(curve["last_index"]) if curve["last_index"] in indices else None
            chosen = indices.index(curve["chosen_layer"])
            noise = judge_layers(right, chosen, last, chosen_on_test=curve["chosen_on"] == "test")
            row = {"as_good_from": indices[noise.as_good[0]], "as_good_to": indices[noise.as_good[1]]}
            if noise.gain is not None:
                row |= {"gain_low": 100 * noise.gain[0], "gain_high": 100 * noise.gain[1]}
            rows.append(row)
        tally.add()
    return table.hstack(pl.DataFrame(rows, schema=_SCHEMA))


def _read_right(curve: dict[str, list]) -> NDArray[np.bool_] | str:  # type: ignore[type-arg]
    """Which test images each layer got right, or the reason that this is not known."""
    rows, truth = [], None
    for index, accuracy, key, *folders in zip(
        *(curve[name] for name in ("layer_index", "accuracy", "probe_key", "beside", "store")), strict=True
    ):
        found = (read_predictions(Path(os.fsdecode(folder)), key) for folder in folders if folder and key)
        kept = next((pair for pair in found if pair is not None), None)
        if kept is None:
            return f"no kept predictions for layer {index}, so no interval"
        predicted, labels = kept
        truth = labels if truth is None else truth
        rows.append(predicted == labels)
        # The tolerance allows for a spreadsheet having rounded the table to three decimals.
        if not np.array_equal(labels, truth) or abs(rows[-1].mean() - accuracy) > 6e-4:
            return f"the kept predictions for layer {index} do not match the table, so no interval"
    return np.stack(rows)

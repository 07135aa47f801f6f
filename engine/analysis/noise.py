"""What the kept predictions add to a curve: each outer fold's own layer, and tests against noise."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from tunnelprobe.analysis.intervals import FEWEST_GROUPS, Interval, Measured, Resampler, effective_count
from tunnelprobe.analysis.recipes import CURVE
from tunnelprobe.probes.kept import Kept, read_kept
from tunnelprobe.progress import Progress, Tally
from tunnelprobe.scores import SCORES, Predictions

ALPHA = 0.05

Row = dict[str, Any]

_SCHEMA = {
    **dict.fromkeys(["gain_low", "gain_high", "pooled_score"], pl.Float64),
    **dict.fromkeys(["as_good_from", "as_good_to", "n_groups"], pl.Int64),
    **dict.fromkeys(["fold_layers", "noise_note"], pl.String),
}
_LISTED = ("layer_index", "score", "probe_key", "beside", "store")


class _UnusableError(Exception):
    """Why a curve's kept predictions say nothing."""


@dataclass(frozen=True)
class LayerNoise:
    """A gain's interval in the score's unit, and the first and last row of the layers as good as the best."""

    gain: Interval | None
    as_good: tuple[int, int]


def judge_layers(
    resampler: Resampler, layers: Sequence[Measured], chosen: Measured, last: int | None, *, on_test: bool
) -> LayerNoise:
    """A layer that was chosen on test pays for its rivals, by Bonferroni's rule."""
    rivals = max(len(layers) - 1, 1)
    tail = ALPHA / 2 / (rivals if on_test else 1)
    gain = None if last is None else resampler.interval(chosen, layers[last], tail)
    best = first = final = int(np.argmax([layer.value for layer in layers]))

    def as_good(row: int) -> bool:
        return (
            0 <= row < len(layers) and resampler.interval(layers[best], layers[row], ALPHA / rivals)[0] <= 0
        )

    while as_good(first - 1):
        first -= 1
    while as_good(final + 1):
        final += 1
    return LayerNoise(gain, (first, final))


class _FoldChoice:
    """Each outer fold's best layer so far, by validation without its rows. A tie goes to the deeper."""

    def __init__(self, first: Kept, sign: int) -> None:
        count = len(first.fold_val_scores or ())
        self.layers, self.pooled = np.zeros(count, int), first.predictions
        self._best, self._sign = np.full(count, -np.inf), sign

    def offer(self, index: int, kept: Kept) -> None:
        merit = np.nan_to_num(self._sign * np.array(kept.fold_val_scores, float), nan=-np.inf)
        better = merit >= self._best
        self._best[better], self.layers[better] = merit[better], index
        self.pooled = kept.predictions.where(better[kept.folds], self.pooled)


def add_noise(
    table: pl.DataFrame, probes: pl.DataFrame, *, intervals: bool, progress: Progress | None
) -> pl.DataFrame:
    """Add `_SCHEMA` to a table with a row per curve. Gains are in the score's own unit."""
    if not probes["probe_key"].count() or not (intervals or probes["folds"].count()):
        note = "no kept predictions, so no interval" if intervals else None
        nulls = {name: pl.lit(None, dtype) for name, dtype in _SCHEMA.items()}
        return table.with_columns(**nulls | {"noise_note": pl.lit(note, pl.String)})
    curves = table.select(*CURVE, "chosen_layer", "chosen_on", "last_index")
    curves = curves.join(
        probes.group_by(CURVE).agg(_LISTED), on=CURVE, nulls_equal=True, maintain_order="left"
    )
    tally, rows = Tally(progress, "intervals", curves.height, "curves"), []
    for curve in curves.iter_rows(named=True):
        try:
            rows.append(_examine(curve, intervals) if intervals or curve["folds"] else {})
        except _UnusableError as reason:
            rows.append({"noise_note": f"{reason}, so no interval" if intervals else str(reason)})
        tally.add()
    return table.hstack(pl.DataFrame(rows, schema=_SCHEMA))


def _examine(curve: Row, intervals: bool) -> Row:
    """One layer's predictions are held at a time."""
    score, indices, on_test = curve["score_name"], curve["layer_index"], curve["chosen_on"] == "test"
    first, layers = _read(curve, 0, None), []
    row: Row = {}
    if first.groups is not None:
        row["n_groups"] = count = len(np.unique(first.groups))
        if intervals and (count < FEWEST_GROUPS or effective_count(first.groups) < FEWEST_GROUPS / 2):
            intervals, few = False, "few" if count < FEWEST_GROUPS else "unequal"
            row["noise_note"] = f"the test rows' groups ({count}) are too {few} for an interval"
    resampler = Resampler(score, first.predictions, first.groups)
    choice = _FoldChoice(first, SCORES[score].sign) if first.fold_val_scores and not on_test else None
    for place, index in enumerate(indices):
        kept = _read(curve, place, first) if place else first
        if intervals:
            layers.append(resampler.measure(kept.predictions))
        if choice:
            choice.offer(index, kept)
    if choice:
        row |= {"pooled_score": choice.pooled.score(score), "fold_layers": " ".join(map(str, choice.layers))}
        if len(set(choice.layers)) == 1:  # the table's own number, so that no gain is exactly 0
            row["pooled_score"] = curve["score"][indices.index(choice.layers[0])]
    if not intervals:
        return row
    chosen = resampler.measure(choice.pooled) if choice else layers[indices.index(curve["chosen_layer"])]
    if any(np.isnan(values).any() for values in chosen.left_out):
        return row | {"noise_note": "the score rests on a single row or group, so no interval"}
    last = indices.index(curve["last_index"]) if curve["last_index"] in indices else None
    noise = judge_layers(resampler, layers, chosen, last, on_test=on_test)
    row |= {"as_good_from": indices[noise.as_good[0]], "as_good_to": indices[noise.as_good[1]]}
    return row | dict(zip(("gain_low", "gain_high"), noise.gain or (), strict=False))


def _read(curve: Row, place: int, first: Kept | None) -> Kept:
    """A layer's predictions, if they give the table's score on the same rows as the first layer's."""
    index, listed, key, *folders = (curve[name][place] for name in _LISTED)
    name, kind = curve["score_name"], SCORES[curve["score_name"]]
    found = (read_kept(Path(os.fsdecode(folder)), key) for folder in folders if folder and key)
    if (kept := next((one for one in found if one is not None), None)) is None:
        raise _UnusableError(f"no kept predictions for layer {index}")
    said = kept.predictions
    if getattr(said, kind.needs) is None:
        remedy = f" (fit --score {name} keeps them, for up to 200 classes)" * (kind.needs == "scores")
        raise _UnusableError(f"the outputs that {kind.words} needs were not kept{remedy}")
    # The tolerance allows for a spreadsheet having rounded the table to three decimals.
    value, tolerance = said.score(name), 6e-4 if kind.needs == "predicted" and kind.sign > 0 else 2e-3
    if value is None or abs(value - listed) > tolerance * max(1, abs(listed)) or not _same_rows(kept, first):
        raise _UnusableError(f"the kept predictions for layer {index} do not match the table")
    needed = {kind.needs: getattr(said, kind.needs), "labels": said.labels, "predicted": said.predicted}
    return replace(kept, predictions=Predictions(said.task, **needed))


def _same_rows(kept: Kept, first: Kept | None) -> bool:
    return first is None or (
        np.array_equal(kept.predictions.labels, first.predictions.labels, equal_nan=True)
        and np.array_equal(kept.groups, first.groups)  # type: ignore[arg-type]
        and np.array_equal(kept.folds, first.folds)  # type: ignore[arg-type]
    )

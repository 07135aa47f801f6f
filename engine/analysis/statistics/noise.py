"""What the kept predictions add to a curve: each outer fold's own layer, and the tests against noise.

There are two steps. First each layer's predictions are read and resampled, one layer at a time, which gives a
`_ResampledCurve`. That is then judged: its chosen layer against its last, and its best against chance. Each
seed's curve is judged alone, and then the mean over the seeds of a case.

A curve is one backbone's scores by layer on one dataset, probed in one way, and a case is the curves that
differ only in their seed. Kept predictions are each probe's outputs on the test rows, which `fit` stores. The
chosen layer is the best on validation, and the best layer is the best on test.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
import polars as pl

from tunnelprobe.analysis.recipes import CASE, CURVE, Row
from tunnelprobe.analysis.statistics.chance import above_chance_p, below_chance_p, chance_score
from tunnelprobe.analysis.statistics.folds import (
    FoldChoice,
    with_widening,
    with_widening_for_heads,
)
from tunnelprobe.analysis.statistics.intervals import (
    ALPHA,
    Interval,
    ResampledScore,
    Resampler,
    ScorePair,
    effective_count,
    mean_over_seeds,
    pooled_seed_variance,
    score_interval,
)
from tunnelprobe.analysis.statistics.kept import (
    UnusablePredictionsError,
    find_kept,
    read_layer,
    with_needed_arrays,
)
from tunnelprobe.probes.store.predictions import StoredPredictions
from tunnelprobe.progress import Progress, Tally
from tunnelprobe.scores import SCORES, Array

# The columns that `judge_noise` adds. Scores are in their own unit, and p-values one-sided and uncorrected.
_SCHEMA = {
    "gain_low": pl.Float64,  # the interval of the chosen layer's gain over the last
    "gain_high": pl.Float64,
    "chosen_low": pl.Float64,  # the interval of the chosen layer's score
    "chosen_high": pl.Float64,
    "pooled_score": pl.Float64,  # of the layers that the outer folds chose
    "tunnel_p": pl.Float64,  # the least p-value of an earlier layer beating the last
    "chance_p": pl.Float64,  # that the best layer beats chance
    "chance_score": pl.Float64,
    "chosen_below_p": pl.Float64,  # that the chosen layer is below chance
    "any_below_p": pl.Float64,  # the least such p-value of any layer
    "as_good_from": pl.Int64,  # the range of layers round the best that are not significantly worse
    "as_good_to": pl.Int64,
    "kept_groups": pl.Int64,  # the number of groups among the test rows
    "kept_labels": pl.Int64,  # a checksum of the test rows' labels
    "fold_layers": pl.String,  # the layer that each outer fold chose, as in "3 3 4"
    "fold_heads": pl.String,  # and the head, if it had a choice of those
    "noise_note": pl.String,  # why there is no interval
    "kept_caveat": pl.String,
}

_FEWEST_GROUPS = 5  # for an interval

# Release 0.1.0 pooled the folds' outputs as they came. The tests of such a curve leave out each fold too.
_UNSCALED_FOLDS_CAVEAT = (
    "An earlier release ranked the rows of different folds against one another, which can lower a layer's "
    "score by luck. The tests allow for that, and so can miss a tunnel. Run fit again."
)


class JudgedTables(NamedTuple):
    """The curves and the cases with the columns of `_SCHEMA`, and the score of each case's chosen layer."""

    curves: pl.DataFrame
    cases: pl.DataFrame
    chosen_scores: list[ResampledScore | None]


class LayerIntervals(NamedTuple):
    """What the kept predictions of one case show of each layer's own score."""

    by_layer: dict[int, Interval]  # the 95% interval, by `layer_index`; empty if there is none
    chance: float | None
    why_none: str | None


@dataclass(frozen=True)
class LayerTests:
    """The paired tests among the layers of one curve. Layers are given by their position in it."""

    gain: Interval | None  # of the chosen layer over the last
    as_good: tuple[int, int]  # the first and last of the layers round the best that cannot be told from it
    drop_p: float | None  # the least one-sided p-value of an earlier layer beating the last


@dataclass(frozen=True)
class _ResampledCurve:
    """A curve's kept predictions, resampled. If no test can be made, it has only `cells`."""

    cells: dict[str, Any]  # the values of `_SCHEMA` that need no test
    layers: dict[int, ResampledScore] = field(default_factory=dict)  # by `layer_index`
    pooled: ResampledScore | None = None  # the score of the layers that the outer folds chose
    chance: ResampledScore | None = None
    below_p: dict[int, float] = field(default_factory=dict)  # for the layers that score under chance


class _Judgement(NamedTuple):
    """A curve's values of `_SCHEMA`, and the score of its chosen layer."""

    cells: dict[str, Any]
    chosen_score: ResampledScore | None


def judge_noise(
    curves: pl.DataFrame,
    cases: pl.DataFrame,
    probes: pl.DataFrame,
    *,
    intervals: bool,
    progress: Progress | None,
) -> JudgedTables:
    """Return the curves and cases with what the kept predictions of their `probes` show.

    `curves` and `cases` have a row for each, and gain the columns of `_SCHEMA`. `probes` has a row for each
    curve and layer. Without `intervals`, predictions are read only under outer folds, to choose each fold's
    layer.
    """
    chosen_scores: list[ResampledScore | None] = [None] * cases.height
    are_needed = intervals or probes["folds"].count()
    if not probes["probe_key"].count() or not are_needed:
        nulls = {name: pl.lit(None, dtype) for name, dtype in _SCHEMA.items()}
        if intervals:
            nulls["noise_note"] = pl.lit("no kept predictions, so no interval", pl.String)
        return JudgedTables(curves.with_columns(**nulls), cases.with_columns(**nulls), chosen_scores)

    listed = _list_layers(curves, cases, probes)
    tally = Tally(progress, "intervals", curves.height, "curves")
    curve_cells: list[dict[str, Any]] = [{}] * curves.height
    case_cells: list[dict[str, Any]] = [{}] * cases.height
    for (case_number,), curves_of_case in listed.group_by("case_number", maintain_order=True):
        seeds = []
        for curve in curves_of_case.iter_rows(named=True):
            seeds.append(_try_resampling(curve, intervals))
            judgement = _judge(seeds[-1], curve)
            curve_cells[curve["curve_number"]] = judgement.cells
            tally.add()
        if case_number is None:  # these seeds have no layer in common, and so no mean
            continue
        if len(seeds) > 1:
            judgement = _judge(_mean_curve(seeds), cases.row(case_number, named=True))
        case_cells[case_number] = judgement.cells
        chosen_scores[case_number] = judgement.chosen_score
    return JudgedTables(
        curves.hstack(pl.DataFrame(curve_cells, schema=_SCHEMA)),
        cases.hstack(pl.DataFrame(case_cells, schema=_SCHEMA)),
        chosen_scores,
    )


def layer_intervals(curves: pl.DataFrame, cases: pl.DataFrame, probes: pl.DataFrame) -> list[LayerIntervals]:
    """Return the intervals of every layer of each case, found as `judge_noise` finds the chosen layer's."""
    found = {}
    for (case_number,), curves_of_case in _list_layers(curves, cases, probes).group_by("case_number"):
        if case_number is None:  # these seeds have no layer in common, and so no mean
            continue
        seeds = [_try_resampling(curve, intervals=True) for curve in curves_of_case.iter_rows(named=True)]
        resampled = _mean_curve(seeds) if len(seeds) > 1 else seeds[0]
        score = curves_of_case["score_name"][0]
        by_layer = {index: score_interval(layer, score) for index, layer in resampled.layers.items()}
        chance = None if resampled.chance is None else SCORES[score].sign * resampled.chance.value
        found[case_number] = LayerIntervals(by_layer, chance, resampled.cells.get("noise_note"))
    return [found[case_number] for case_number in range(cases.height)]


def _list_layers(curves: pl.DataFrame, cases: pl.DataFrame, probes: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each curve, with its number, its case's, and lists with an item for each layer."""
    layers = probes.group_by(CURVE).agg(
        "layer_index",
        "score",
        "probe_key",
        "store_beside",
        "store",
        "n_features",
        "fold_heads",
        "fold_keys",
        pl.col("selected_by").first(),
    )
    listed = curves.select(*CURVE, "chosen_layer", "chosen_on", "last_index").with_row_index("curve_number")
    listed = listed.join(layers, on=CURVE, nulls_equal=True, maintain_order="left")
    case_numbers = cases[CASE].with_row_index("case_number")
    return listed.join(case_numbers, on=CASE, how="left", nulls_equal=True, maintain_order="left")


# Resampling a curve


def _try_resampling(curve: Row, intervals: bool) -> _ResampledCurve:
    """Return a row of `_list_layers` resampled, or with only a note if its predictions cannot be used."""
    if not intervals and not curve["folds"]:
        return _ResampledCurve({})
    try:
        return _resample_curve(curve, intervals)
    except UnusablePredictionsError as reason:
        return _ResampledCurve({"noise_note": f"{reason}, so no interval" if intervals else str(reason)})


def _resample_curve(curve: Row, intervals: bool) -> _ResampledCurve:
    """Read each layer's predictions, let the outer folds choose among them, and resample their scores.

    Of all the layers, only the first one's and the best one's predictions stay in memory.
    """
    score = curve["score_name"]
    first = read_layer(curve, 0, None)
    cells: dict[str, Any] = {"kept_labels": crc32(first.predictions.labels.astype(float).tobytes())}
    if first.groups is not None:
        cells["kept_groups"] = len(np.unique(first.groups))
        problem = _why_groups_give_no_interval(first.groups) if intervals else None
        if problem:
            cells["noise_note"] = problem
            intervals = False
    has_unscaled_folds = SCORES[score].needs == "scores" and not first.folds_on_one_scale
    if has_unscaled_folds:
        cells["kept_caveat"] = _UNSCALED_FOLDS_CAVEAT
    resampler = Resampler(score, first.predictions, first.groups, first.folds if has_unscaled_folds else None)
    choice = None
    if first.fold_val_scores and curve["chosen_on"] != "test":
        choice = FoldChoice(first, curve["selected_by"])

    layers: dict[int, ResampledScore] = {}
    best = first
    for position, index in enumerate(curve["layer_index"]):
        kept = read_layer(curve, position, first) if position else first
        if intervals:
            resampled = resampler.resample(kept.predictions)
            if curve["fold_keys"][position]:
                layers[index] = with_widening_for_heads(resampled)
            else:
                layers[index] = with_widening(resampled, kept, curve["n_features"][position])
            if resampled.value == max(layer.value for layer in layers.values()):
                best = kept
        if choice:
            choice.offer(index, kept)
    if choice:
        cells["pooled_score"] = _pooled_score(choice, curve)
        cells["fold_layers"] = " ".join(map(str, choice.layers))
        cells["fold_heads"] = _heads_of_folds(choice, curve)

    if not intervals:
        return _ResampledCurve(cells)
    if any(map(_is_undefined_without_a_block, layers.values())):
        cells["noise_note"] = "the score rests on a single row or group, so no interval"
        return _ResampledCurve(cells)
    pooled = None
    if choice:
        pooled = resampler.resample(choice.pooled, max(layers[index].widening for index in choice.layers))
    chance = chance_score(resampler, best.predictions, score)
    return _ResampledCurve(cells, layers, pooled, chance, _test_below_chance(curve, first, layers, chance))


def _why_groups_give_no_interval(groups: Array) -> str | None:
    """Return a note if the test rows are in under five groups, or a few groups hold nearly all of them."""
    n_groups = len(np.unique(groups))
    if n_groups < _FEWEST_GROUPS:
        return f"the test rows' groups ({n_groups}) are too few for an interval"
    if effective_count(groups) < _FEWEST_GROUPS / 2:
        return f"the test rows' groups ({n_groups}) are too unequal for an interval"
    return None


def _pooled_score(choice: FoldChoice, curve: Row) -> float | None:
    """Return the score of the outer folds' choices together.

    If they all chose one layer, it is the table's own number, so that the last layer's gain is exactly 0.
    """
    if len(set(choice.layers)) > 1:
        return choice.pooled.score(curve["score_name"])
    position = curve["layer_index"].index(choice.layers[0])
    return float(curve["score"][position])


def _heads_of_folds(choice: FoldChoice, curve: Row) -> str | None:
    """Return the head that each outer fold chose in its own layer, as in "4 4 7", or None if it had one."""
    heads = []
    for fold, index in enumerate(choice.layers):
        by_fold = curve["fold_heads"][curve["layer_index"].index(index)]
        if by_fold is None:
            return None
        heads.append(str(by_fold[fold]))
    return " ".join(heads)


def _is_undefined_without_a_block(score: ResampledScore) -> bool:
    """Say whether leaving out some block of rows makes the score NaN, so that there is no jackknife."""
    return any(np.isnan(left_out).any() for left_out in score.left_out)


def _test_below_chance(
    curve: Row, first: StoredPredictions, layers: dict[int, ResampledScore], chance: ResampledScore
) -> dict[int, float]:
    """Return `below_chance_p` of each layer that scores under chance. Their predictions are read again."""
    p_values = {}
    for position, index in enumerate(curve["layer_index"]):
        if layers[index].value < chance.value:
            kept = read_layer(curve, position, first)
            p_values[index] = below_chance_p(kept, curve["score_name"], layers[index].widening)
        if curve["test_on"] is not None and SCORES[curve["score_name"]].needs != "scores":
            p_values[index] = min(p_values.get(index, 1.0), _reversed_ranking_p(curve, position))
    return p_values


def _reversed_ranking_p(curve: Row, position: int) -> float:
    """Return the one-sided p-value that a layer's AUROC is below chance, or 1 unless it has two classes.

    On another dataset all of a probe's outputs may shift to one side of its threshold. It then gives every
    row one answer, and its accuracy is at chance even if it ranks the rows in reverse.
    """
    kept = find_kept(curve, position, curve["probe_key"][position])
    if kept is None or kept.predictions.task != "classes":
        return 1.0
    if kept.predictions.scores is None or len(kept.predictions.scores) != 1:
        return 1.0
    auroc = kept.predictions.score("auroc")
    if auroc is None or auroc >= 0.5:
        return 1.0
    return below_chance_p(with_needed_arrays(kept, "auroc"), "auroc", widening=1.0)


def _mean_curve(seeds: list[_ResampledCurve]) -> _ResampledCurve:
    """Return the mean over seeds, row by row. They share test rows, so that sampling error counts once."""
    cells: dict[str, Any] = {}
    for seed in reversed(seeds):  # the first seed's values prevail
        cells |= seed.cells
    have_folds_chosen = all("fold_layers" in seed.cells for seed in seeds)
    if have_folds_chosen:
        cells["pooled_score"] = float(np.mean([seed.cells["pooled_score"] for seed in seeds]))
        cells["fold_layers"] = " ".join(seed.cells["fold_layers"] for seed in seeds)
    else:
        cells["pooled_score"] = None
        cells["fold_layers"] = None
    fold_heads = [seed.cells.get("fold_heads") for seed in seeds]
    cells["fold_heads"] = " ".join(filter(None, fold_heads)) if all(fold_heads) else None

    chances = [seed.chance for seed in seeds if seed.chance]
    if len(chances) < len(seeds):
        return _ResampledCurve(cells)
    if not all(chance.has_same_blocks(chances[0]) for chance in chances):
        cells["noise_note"] = "the seeds were tested on different rows, so no interval"
        return _ResampledCurve(cells)

    layers = {}
    below_p = {}
    for index in seeds[0].layers:
        if all(index in seed.layers for seed in seeds):
            layers[index] = mean_over_seeds([seed.layers[index] for seed in seeds])
            below_p[index] = median(seed.below_p.get(index, 1.0) for seed in seeds)
    pooled = mean_over_seeds([seed.pooled for seed in seeds if seed.pooled]) if have_folds_chosen else None
    return _ResampledCurve(cells, layers, pooled, mean_over_seeds(chances), below_p)


# Judging a curve


def _judge(resampled: _ResampledCurve, curve: Row) -> _Judgement:
    """Make every test of one curve. `curve` is its row, which names its chosen and last layers."""
    if resampled.chance is None:
        return _Judgement(resampled.cells, None)
    score = curve["score_name"]
    indices = list(resampled.layers)
    layers = list(resampled.layers.values())
    chosen = resampled.pooled or resampled.layers[curve["chosen_layer"]]
    best = max(layers, key=lambda layer: layer.value)
    last = indices.index(curve["last_index"]) if curve["last_index"] in indices else None

    tests = judge_layers(layers, chosen, last, on_test=curve["chosen_on"] == "test")
    gain_low, gain_high = tests.gain or (None, None)
    chosen_low, chosen_high = score_interval(chosen, score)
    cells = resampled.cells | {
        "gain_low": gain_low,
        "gain_high": gain_high,
        "chosen_low": chosen_low,
        "chosen_high": chosen_high,
        "as_good_from": indices[tests.as_good[0]],
        "as_good_to": indices[tests.as_good[1]],
        "tunnel_p": tests.drop_p,
        "chance_p": above_chance_p(best, resampled.chance),
        "chosen_below_p": resampled.below_p.get(curve["chosen_layer"], 1.0),
        "any_below_p": min(resampled.below_p.values(), default=1.0),
        "chance_score": SCORES[score].sign * resampled.chance.value + 0.0,  # adding 0 turns −0.0 into 0.0
    }
    return _Judgement(cells, chosen)


def judge_layers(
    layers: Sequence[ResampledScore], chosen: ResampledScore, last: int | None, *, on_test: bool
) -> LayerTests:
    """Test the layers of a curve against one another. `last` is the position of the last, if it was probed.

    If the chosen layer was picked `on_test`, the interval of its gain is widened for the number of other
    layers, by Bonferroni's rule. Comparisons with the best layer always get that correction.
    """
    n_rivals = max(len(layers) - 1, 1)
    seed_variance = pooled_seed_variance(layers)

    gain = None
    drop_p = None
    if last is not None:
        tail = ALPHA / 2 / (n_rivals if on_test else 1)
        gain = ScorePair(chosen, layers[last], seed_variance).interval(tail)
        drops = [ScorePair(layer, layers[last], seed_variance).drop_p() for layer in layers[:last]]
        drop_p = min(drops, default=None)

    best = int(np.argmax([layer.value for layer in layers]))

    def is_as_good(position: int) -> bool:
        """Say whether a one-sided test fails to show that the best layer beats this one."""
        least_lead, _ = ScorePair(layers[best], layers[position], seed_variance).interval(ALPHA / n_rivals)
        return least_lead <= 0

    start = best
    while start > 0 and is_as_good(start - 1):
        start -= 1
    end = best
    while end + 1 < len(layers) and is_as_good(end + 1):
        end += 1
    return LayerTests(gain, (start, end), drop_p)

"""Conservative tests from the scores alone, for tables that have no kept predictions.

They apply to accuracy and top-5, if the table has `n_test` and no groups. They assume the worst about which
rows were right, so no p-value here is too small. Chance is the table's `chance`, and at least 1 / classes,
which is too low if the classes are uneven.

A case is one backbone's scores by layer on one dataset, probed in one way and averaged over seeds.
"""

import numpy as np
import polars as pl

from tunnelprobe.analysis.recipes import CASE
from tunnelprobe.analysis.scales import CHANCE, SIGN
from tunnelprobe.analysis.statistics.chance import binomial_p
from tunnelprobe.analysis.statistics.intervals import COUNTED_SCORES
from tunnelprobe.scores import Array

# The number of independent test rows where the score is a count of right answers, and otherwise null.
COUNTED_ROWS = pl.when(
    pl.col("score_name").is_in(COUNTED_SCORES), pl.col("n_groups").is_null(), pl.col("n_test") > 0
).then("n_test")


def tests_from_scores(probes: pl.DataFrame) -> pl.DataFrame:
    """Return a row for each case, with the tests that `noise.py` would make of kept predictions.

    `probes` has a row for each case and layer, with the case's `chosen_layer`. The result has `tunnel_p` (an
    earlier layer beats the last), `chance_p` (some layer beats chance), `chosen_below_p` and `any_below_p`
    (the chosen layer, or any, is below chance), and `chance_score`. The p-values are one-sided, uncorrected,
    and null where there is no test. `n_earlier` counts the probes tried before the last layer.
    """
    index = pl.col("layer_index")
    is_last = index == pl.col("last_index")
    is_earlier = index < pl.col("last_index")
    seed_variance = pl.col("seed_variance")
    probes = probes.with_columns(
        n_counted=COUNTED_ROWS,
        # A table's own `chance` knows the classes' shares, and the paper's knows only their number.
        chance=SIGN * pl.max_horizontal(SIGN * CHANCE, SIGN * pl.col("chance")),
        last_score=pl.col("score").filter(is_last).first().over(CASE),
        drop_variance=seed_variance + seed_variance.filter(is_last).first().over(CASE),
    )
    scores = _as_floats(probes["score"])
    n_rows = _as_floats(probes["n_counted"])
    drop_p = loosest_sign_test(
        scores, _as_floats(probes["last_score"]), n_rows, _as_floats(probes["drop_variance"])
    )
    above_p = binomial_p(scores, _as_floats(probes["chance"]), n_rows)
    probes = probes.with_columns(
        drop_p=_p_of_beating("last_score", drop_p),
        above_p=_p_of_beating("chance", above_p),
        below_p=_worse_than_guessing_p(probes),
    )
    return probes.group_by(CASE).agg(
        tunnel_p=_least_if_all_known(pl.col("drop_p").filter(is_earlier)),
        chance_p=_least_if_all_known(pl.col("above_p")),
        chosen_below_p=pl.col("below_p").filter(index == pl.col("chosen_layer")).first(),
        any_below_p=pl.col("below_p").min(),
        chance_score=pl.col("chance").first(),
        n_earlier=pl.col("n_tried").filter(is_earlier).sum(),
    )


def loosest_sign_test(a: Array, b: Array, n_rows: Array, seed_variance: Array) -> Array:
    """Return the one-sided p-values that the accuracies `a` are above `b`, element by element.

    The sign test is made as if the two disagreed on as many rows as they possibly can. `seed_variance`, that
    of a − b, counts as further rows on which they disagree.
    """
    from scipy.special import betainc

    lead = n_rows * (a - b)
    n_differing = n_rows * np.minimum(a + b, 2 - a - b) + n_rows**2 * seed_variance
    wins = (n_differing + lead) / 2
    losses = ((n_differing - lead) / 2).clip(0)
    return np.where(a > b, betainc(wins, losses + 1, 0.5), 1.0)


def _p_of_beating(rival: str, p_values: Array) -> pl.Expr:
    """Return the `p_values` of each score beating the column `rival`, in the rows where that test is valid.

    A score that is no better than its rival gets 1, whatever kind of score it is.
    """
    is_no_better = SIGN * pl.col("score") <= SIGN * pl.col(rival)
    is_testable = pl.col("n_counted").is_not_null() & pl.col(rival).is_not_null()
    return pl.when(is_no_better).then(1.0).when(is_testable).then(pl.Series(p_values).fill_nan(None))


def _worse_than_guessing_p(probes: pl.DataFrame) -> pl.Series:
    """Return the one-sided p-values that a probe under chance is less accurate than uniform guessing."""
    score = pl.col("score")
    is_under_chance = SIGN * score < SIGN * pl.col("chance")
    columns = probes.select(
        accuracy=pl.coalesce(pl.when(pl.col("score_name") == "accuracy").then(score), "share_right"),
        guessing=1 / pl.col("n_classes"),
        n_rows=pl.when(is_under_chance, pl.col("n_groups").is_null()).then("n_test"),
    )
    accuracy, guessing, n_rows = columns.cast(pl.Float64).to_numpy().T
    p_values = binomial_p(1 - accuracy, 1 - guessing, n_rows)
    is_unknown = np.isnan(accuracy + guessing + n_rows)
    return pl.Series(np.where(is_unknown, np.nan, p_values)).fill_nan(None)


def _least_if_all_known(p_values: pl.Expr) -> pl.Expr:
    """Return the least of the p-values, or null if any is null."""
    return pl.when(p_values.null_count() == 0).then(p_values.min())


def _as_floats(column: pl.Series) -> Array:
    return column.cast(pl.Float64).to_numpy()

"""What the scores alone prove, where no predictions were kept. No p-value here is too small."""

import numpy as np
import polars as pl

from tunnelprobe.analysis.chance import binomial_p
from tunnelprobe.analysis.intervals import COUNTED
from tunnelprobe.analysis.recipes import CASE
from tunnelprobe.analysis.scales import CHANCE, SIGN
from tunnelprobe.scores import Array

# The number of independent rows, where the score is a count of right answers.
COUNTED_ROWS = pl.when(
    pl.col("score_name").is_in(COUNTED), pl.col("n_groups").is_null(), pl.col("n_test") > 0
).then("n_test")


def loosest_sign_test(a: Array, b: Array, n_rows: Array, seed_variance: Array) -> Array:
    """One-sided, that a's accuracy is above b's, if they disagreed on as many rows as they possibly can."""
    from scipy.special import betainc

    lead, differing = n_rows * (a - b), n_rows * np.minimum(a + b, 2 - a - b) + n_rows**2 * seed_variance
    wins, losses = (differing + lead) / 2, ((differing - lead) / 2).clip(0)
    return np.where(a > b, betainc(wins, losses + 1, 0.5), 1.0)


def _worse_than_guessing(probes: pl.DataFrame) -> pl.Series:
    """Return one-sided p-values that a probe under chance is right less often than a fair die is."""
    score = pl.col("score")
    is_under = SIGN * score < SIGN * pl.col("chance")
    columns = probes.select(
        right=pl.coalesce(pl.when(pl.col("score_name") == "accuracy").then(score), "share_right"),
        guessing=1 / pl.col("n_classes"),
        n_rows=pl.when(is_under, pl.col("n_groups").is_null()).then("n_test"),
    )
    right, guessing, n_rows = columns.cast(pl.Float64).to_numpy().T
    p_values = binomial_p(1 - right, 1 - guessing, n_rows)
    return pl.Series(np.where(np.isnan(right + guessing + n_rows), np.nan, p_values)).fill_nan(None)


def bound_tests(probes: pl.DataFrame) -> pl.DataFrame:
    """For each case, as `noise.py` gives them: one-sided p-values before any correction, or null."""
    score, index, variance = pl.col("score"), pl.col("layer_index"), pl.col("seed_variance")
    merit, at_last, before = SIGN * score, index == pl.col("last_index"), index < pl.col("last_index")
    rows = probes.with_columns(
        n=COUNTED_ROWS,
        # A table's own `chance` knows the classes' shares, and the paper's knows only their number.
        chance=SIGN * pl.max_horizontal(SIGN * CHANCE, SIGN * pl.col("chance")),
        last=score.filter(at_last).first().over(CASE),
        spread=variance + variance.filter(at_last).first().over(CASE),
    )
    own, last, n, spread, chance = (
        rows[name].cast(pl.Float64).to_numpy() for name in ("score", "last", "n", "spread", "chance")
    )
    counted = pl.col("n").is_not_null()
    rows = rows.with_columns(
        drop=pl.Series(loosest_sign_test(own, last, n, spread)).fill_nan(None),
        rise=pl.Series(binomial_p(own, chance, n)).fill_nan(None),
    ).with_columns(
        drop=pl.when(merit <= SIGN * pl.col("last"))
        .then(1.0)
        .when(counted & pl.col("last").is_not_null())
        .then("drop"),
        rise=pl.when(merit <= SIGN * pl.col("chance"))
        .then(1.0)
        .when(counted & pl.col("chance").is_not_null())
        .then("rise"),
    )

    rows = rows.with_columns(fall=_worse_than_guessing(rows))

    def least(p_values: pl.Expr) -> pl.Expr:
        return pl.when(p_values.null_count() == 0).then(p_values.min())

    return rows.group_by(CASE).agg(
        tunnel_p=least(pl.col("drop").filter(before)),
        chance_p=least(pl.col("rise")),
        chosen_below_p=pl.col("fall").filter(index == pl.col("chosen_layer")).first(),
        any_below_p=pl.col("fall").min(),
        chance_score=pl.col("chance").first(),
        n_earlier=before.sum(),
    )

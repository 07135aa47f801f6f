"""When a tunnel is claimed: the column `verdict`, and the three tests on which it rests.

    tunnel_significant  some layer before the last beats the last on test
    above_chance        the best layer beats chance
    below_chance        the chosen layer scores under chance, and worse than its own predictions would
                        if shuffled among the rows; if no layer is above chance, any layer counts;
                        two classes that are tested on another dataset are judged by their AUROC too

Each test is two-sided, like the intervals, and corrected for the layers tried by Bonferroni's rule. A run's
verdict is corrected for its OOD sets too. Nothing is corrected across backbones, solvers or parts.

A case is one backbone's scores by layer on one dataset, probed in one way and averaged over seeds. A run is
one backbone probed in one way, on all its datasets. ID is the backbone's own training data, and OOD any
other.
"""

import polars as pl

from tunnelprobe.analysis.recipes import CASE
from tunnelprobe.analysis.statistics.bounds import tests_from_scores
from tunnelprobe.analysis.statistics.intervals import ALPHA

# The verdicts. A case gets the first that applies.
CONTROL = "control"  # the labels were shuffled, or the backbone is untrained
BELOW_CHANCE = "below chance"  # the answers run against the labels, as on negated statements
AT_CHANCE = "at chance"
NO_DEPTH_ORDER = "no depth order"  # so there is no last layer; see depth_order.py
NO_DROP = "no drop"  # no earlier layer scores better than the last
NOISE = "within noise"  # which is no proof that there is no tunnel
ID_FALLS = "ID falls too"  # the ID curve also drops beyond noise, as an untrained network's does
ONE_DRAW = "one draw"  # there are shots and one seed
TUNNEL = "tunnel"
UNTESTED = "untested"  # a test could not be made

# Under these verdicts a curve has no tunnel to speak of, however far it drops.
WITHOUT_STRENGTH = (CONTROL, AT_CHANCE, BELOW_CHANCE, NO_DEPTH_ORDER)

VERDICT_COLUMNS = (
    *("verdict", "tunnel_significant", "tunnel_p", "above_chance", "chance_p", "chance_score"),
    *("below_chance", "tested_from", "n_seeds"),
)

# Shots are the few training rows per class, drawn by the seed. Which are drawn moves a score more than the
# sampling of the test rows does, and one seed cannot measure that.
ONE_DRAW_OF_SHOTS = pl.col("shots").is_not_null() & (pl.col("n_seeds") == 1)

# The ID curve "falls too" if its % lost from best to last layer is at least this fraction of the OOD curve's.
# It is low, since an untrained network can lose under half as much on ten classes as on a hundred.
_LEAST_ID_LOSS = 1 / 4

_TEST_COLUMNS = ("tunnel_p", "chance_p", "chance_score", "chosen_below_p", "any_below_p")


def with_verdicts(cases: pl.DataFrame, mean_probes: pl.DataFrame) -> pl.DataFrame:
    """Return `cases`, a row for each case, with `VERDICT_COLUMNS` filled in.

    The p-values come in one-sided and uncorrected, and are null where no predictions were kept. Such cases
    are tested from `mean_probes`, which has a row for each case and layer. The p-values go out two-sided, and
    corrected for the layers tried. The main inputs are:

        tunnel_p        the least p-value of an earlier layer beating the last
        chance_p        the p-value of the best layer beating chance
        chosen_below_p  the p-value of the chosen layer being below chance
        any_below_p     the least such p-value of any layer
        n_tried         the number of layers, or more if their heads were chosen with the test rows' help
        n_heads         the number of heads in a curve of heads, and of layers in any other
        control         what kind of control the case is, such as shuffled labels, or null
        disorder        why the layers are not in depth order, or null if they are
        tunnel_share    the share of the layers from the best to the last; 0 if none beats the last
        retained        the last layer's score as a percentage of the best
        id_run          a number that a case shares with the ID case (`is_id`) that it is compared with
    """
    cases = _with_tests_from_scores(cases, mean_probes)
    # If all the outer folds choose one lucky head, its score is in effect the best of all the heads'.
    n_tried_for_chance = pl.when(pl.col("folds").is_not_null()).then("n_heads").otherwise("n_tried")
    cases = cases.with_columns(
        _corrected("tunnel_p", 2 * pl.col("n_earlier")),
        _corrected("chance_p", 2 * n_tried_for_chance),
        _corrected("chosen_below_p", 2 * pl.col("n_tried")),
        _corrected("any_below_p", 2 * pl.col("n_tried")),
    )
    cases = cases.with_columns(
        tunnel_significant=pl.col("tunnel_p") < ALPHA, above_chance=pl.col("chance_p") < ALPHA
    )
    drops = pl.col("tunnel_significant")
    is_above_chance = pl.col("above_chance")
    # A chosen layer that is below chance counts, even if another layer is above chance.
    below_p = pl.when(~is_above_chance).then("any_below_p").otherwise("chosen_below_p")
    cases = cases.with_columns(below_chance=below_p < ALPHA)

    percent_lost = 100 - pl.col("retained")
    falling_id_curves = cases.filter("is_id", drops).select("id_run", id_lost=percent_lost)
    cases = cases.join(falling_id_curves, on="id_run", how="left", maintain_order="left")
    verdict = _first_verdict(
        (pl.col("control").is_not_null(), CONTROL),
        (pl.col("below_chance"), BELOW_CHANCE),
        (~is_above_chance, AT_CHANCE),
        (pl.col("disorder").is_not_null(), NO_DEPTH_ORDER),
        (pl.col("tunnel_share") == 0, NO_DROP),
        (~drops, NOISE),
        (drops & (pl.col("id_lost") >= percent_lost * _LEAST_ID_LOSS), ID_FALLS),
        (drops & ONE_DRAW_OF_SHOTS, ONE_DRAW),
        (drops & is_above_chance, TUNNEL),
    )
    return cases.with_columns(verdict=verdict)


def verdicts_over_datasets(curves: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """Return a row for each run, with one verdict over all its datasets. The columns `keys` identify a run.

    `curves` has a row for each run and dataset, with the columns from `with_verdicts`. Its p-values are
    corrected again, for the run's number of tested datasets. The first rule that applies gives the verdict:

        1. What disqualifies the whole run: it is a control, all below chance, or nowhere above chance.
        2. A tunnel on any dataset. One is enough, since the correction allows for having tried several.
        3. The reason why a drop does not count as a tunnel, or could not be tested.
        4. No drop on any dataset, or none beyond noise.

    `tunnel_on` lists the datasets whose tunnel survives the correction, as in "cifar100, pets".
    """
    curves = curves.with_columns(
        _corrected("tunnel_p", pl.col("tunnel_p").count().over(keys)),
        _corrected("chance_p", pl.col("chance_p").count().over(keys)),
    )
    verdict = pl.col("verdict")
    still_drops = pl.col("tunnel_p") < ALPHA
    shows_tunnel = still_drops & (verdict == TUNNEL)
    # These two are null if no dataset passes and one is untested.
    any_drops = still_drops.any(ignore_nulls=False)
    any_above_chance = (pl.col("chance_p") < ALPHA).any(ignore_nulls=False)
    datasets_with_tunnel = pl.col("dataset").filter(shows_tunnel).str.join(", ").replace("", None)
    return curves.group_by(keys).agg(
        verdict=_first_verdict(
            ((verdict == CONTROL).any(), CONTROL),
            ((verdict == BELOW_CHANCE).all(), BELOW_CHANCE),
            (~any_above_chance, AT_CHANCE),
            (shows_tunnel.any() & any_above_chance, TUNNEL),
            ((verdict == NO_DEPTH_ORDER).any(), NO_DEPTH_ORDER),
            ((still_drops & (verdict == ID_FALLS)).any(), ID_FALLS),
            ((still_drops & (verdict == ONE_DRAW)).any(), ONE_DRAW),
            ((still_drops & (verdict == BELOW_CHANCE)).any(), BELOW_CHANCE),
            ((verdict == UNTESTED).any() | shows_tunnel.any(), UNTESTED),
            (any_drops, AT_CHANCE),  # by now, only datasets that are at chance can have dropped
            ((verdict == NO_DROP).all(), NO_DROP),
            (~any_drops, NOISE),
        ),
        tunnel_significant=any_drops,
        tunnel_p=pl.col("tunnel_p").min(),
        above_chance=any_above_chance,
        tunnel_on=pl.when(any_above_chance).then(datasets_with_tunnel),
        n_seeds=pl.col("n_seeds").max(),
    )


def _with_tests_from_scores(cases: pl.DataFrame, mean_probes: pl.DataFrame) -> pl.DataFrame:
    """Return the cases with each null of `_TEST_COLUMNS` filled in from the scores alone, where possible.

    Those tests are the conservative ones of `bounds.py`, and are one-sided and uncorrected. Two columns are
    added: `tested_from`, which is "predictions" or "scores", and `n_earlier`, the number of probed layers
    before the last.
    """
    # Use the case's `n_groups`: the kept predictions may show groups that the probes table does not record.
    of_cases = cases.select(*CASE, "n_groups", "chosen_layer")
    bounds = tests_from_scores(mean_probes.drop("n_groups").join(of_cases, on=CASE, nulls_equal=True))
    cases = cases.join(bounds, on=CASE, how="left", nulls_equal=True, maintain_order="left", suffix="_bound")
    had_predictions = pl.col("chance_p").is_not_null()
    return cases.with_columns(
        [pl.coalesce(name, f"{name}_bound") for name in _TEST_COLUMNS],
        tested_from=pl.when(had_predictions).then(pl.lit("predictions")).otherwise(pl.lit("scores")),
    )


def _corrected(name: str, n_tries: pl.Expr) -> pl.Expr:
    """Return the p-values of column `name` times `n_tries`, capped at 1: Bonferroni's correction."""
    return (pl.col(name) * n_tries).clip(upper_bound=1).alias(name)


def _first_verdict(*rules: tuple[pl.Expr, str]) -> pl.Expr:
    """Return the verdict of the first rule whose condition is true, and not null, or else `UNTESTED`."""
    verdicts = [pl.when(condition).then(pl.lit(verdict)) for condition, verdict in rules]
    return pl.coalesce(*verdicts, pl.lit(UNTESTED))

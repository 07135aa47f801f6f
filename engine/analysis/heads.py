"""The heads' curve: at each depth, the head that is best on validation.

A head is never chosen on test. The best of a thousand test scores is far above chance even if no head knows
anything, whereas the test score of a head that validation chose is as honest as any one layer's. So on a
split the curve is judged like any other.

Under outer folds, a row that one fold tests helps to validate the others. Each fold therefore chooses its own
head, and the curve's score is that of their predictions together. The head that is named is the best on
validation over all folds. The folds' choices are correlated, which statistics/folds.py and verdict.py allow
for.

The seeds of a case share one head at each depth, so that their mean is the score of a head with a name.
"""

import math

import polars as pl

from tunnelprobe.analysis.recipes import CASE, CURVE
from tunnelprobe.analysis.scales import ERRORS, TIE_DECIMALS
from tunnelprobe.analysis.statistics.kept import choose_heads_by_fold
from tunnelprobe.errors import InputError, some_of, warn
from tunnelprobe.tables.parts import IS_HEAD

# The validation score with the sign that makes higher better, even if another score is being measured.
_SELECTION_SIGN = pl.when(pl.col("selected_by").is_in(ERRORS)).then(-1).otherwise(1)
SELECTION_MERIT = _SELECTION_SIGN * pl.col("selection_score")

_FOLD_SCHEMA = pl.Schema(
    {"fold_heads": pl.List(pl.Int64), "fold_keys": pl.List(pl.String), "fold_score": pl.Float64()}
)
_DEPTH = [*CURVE, "layer_index"]


def with_selection(probes: pl.DataFrame) -> pl.DataFrame:
    """Return the probes with a copy of their validation: `selection_score`, and its name as `selected_by`."""
    return probes.with_columns(selection_score="val_score", selected_by="score_name")


def best_heads(probes: pl.DataFrame, case: list[str]) -> pl.DataFrame:
    """Return the probes, in order, with only the best head of each depth. The columns `case` identify a case.

    A tie goes to the lower held-out loss, and then to the first head. A case that has a choice of heads, and
    no validation score to make it by, is left out. `n_heads` counts the heads of a depth, and is 1 elsewhere.
    """
    depth = [*case, "layer_index"]
    of_head = [*depth, "head"]
    probes = probes.with_row_index(".row")
    heads = probes.filter(IS_HEAD).with_columns(n_heads=pl.col("head").n_unique().over(depth).cast(pl.Int64))
    has_no_choice = (pl.col("n_heads") == 1).all().over(case)
    heads = heads.filter(has_no_choice | pl.col("selection_score").is_not_null().all().over(case))

    ranked = heads.group_by(of_head).agg(
        n_seeds=pl.col("seed").n_unique(),
        merit=SELECTION_MERIT.mean().round(TIE_DECIMALS),
        loss=pl.col("val_loss").cast(pl.Float64).mean().fill_null(math.inf),
    )
    ranked = ranked.sort("n_seeds", "merit", "loss", "head", descending=[True, True, False, False])
    best = heads.join(ranked.unique(depth, keep="first"), on=of_head, how="semi", nulls_equal=True)
    others = probes.filter(~IS_HEAD).with_columns(n_heads=pl.lit(1, pl.Int64))
    return pl.concat([others, best]).sort(".row").drop(".row")


def with_one_head_per_depth(probes: pl.DataFrame) -> pl.DataFrame:
    """Return the probes with a row for each curve and depth.

    These columns are added:

        n_heads     the number of heads among which this one was chosen, or 1
        fold_heads  the head that each outer fold chose, or null if the folds made no choice
        fold_keys   the `probe_key` of each of those
        n_tried     the number of probes that the row's test score is in effect the best of. It is 1, unless
                    outer folds lack the kept predictions that they need to choose
    """
    if not probes.select(IS_HEAD.any()).item():
        nulls = [pl.lit(None, _FOLD_SCHEMA[name]).alias(name) for name in ("fold_heads", "fold_keys")]
        return probes.with_columns(*nulls, n_heads=pl.lit(1, pl.Int64), n_tried=pl.lit(1, pl.Int64))

    chosen = best_heads(probes, CASE)
    _tell_of_unvalidated(probes.join(chosen, on=CASE, how="anti", nulls_equal=True), chosen)
    chosen = chosen.join(
        _choices_of_folds(probes), on=_DEPTH, how="left", nulls_equal=True, maintain_order="left"
    )
    is_flattered = pl.col("folds").is_not_null() & (pl.col("n_heads") > 1) & pl.col("fold_keys").is_null()
    chosen = chosen.with_columns(
        score=pl.coalesce("fold_score", "score"),
        n_tried=pl.when(is_flattered).then("n_heads").otherwise(1),
        probe_key=pl.when(~is_flattered).then("probe_key"),  # an interval round such a score would mislead
    )
    return chosen.drop("fold_score")


def _choices_of_folds(probes: pl.DataFrame) -> pl.DataFrame:
    """Return a row of `_FOLD_SCHEMA` for each curve and depth that has outer folds and several heads."""
    heads = probes.filter(IS_HEAD, pl.col("folds").is_not_null()).sort("head")
    depths = heads.group_by(_DEPTH).agg(
        "head", "score", "probe_key", "store_beside", "store", pl.col("selected_by").first()
    )
    depths = depths.filter(pl.col("head").list.len() > 1)
    choices = []
    for depth in depths.iter_rows(named=True):
        choices.append(choose_heads_by_fold(depth) or (None, None, None))
    return depths.select(_DEPTH).hstack(pl.DataFrame(choices, _FOLD_SCHEMA, orient="row"))


def _tell_of_unvalidated(left_out: pl.DataFrame, kept: pl.DataFrame) -> None:
    """Warn of the heads that are `left_out` for want of validation. Raise InputError if nothing is `kept`."""
    if left_out.is_empty():
        return
    datasets = some_of(left_out["dataset"].unique().sort())
    problem = f"heads of {datasets} have no validation score, and a head is never chosen on test"
    remedy = "Give the dataset a val split, or fit with --solver logistic and enough rows to hold some out."
    if kept.is_empty():
        raise InputError(f"the {problem}. {remedy}")
    warn(f"Some {problem}, so they are left out. {remedy}")

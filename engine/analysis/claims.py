"""When a tunnel is claimed: the columns `tunnel_significant`, `above_chance` and `verdict`."""

import polars as pl

from tunnelprobe.analysis.bounds import bound_tests
from tunnelprobe.analysis.intervals import ALPHA
from tunnelprobe.analysis.recipes import CASE

TUNNEL, NO_DROP, NOISE, AT_CHANCE = "tunnel", "no drop", "within noise", "at chance"
CONTROL, ID_FALLS, ONE_DRAW, UNTESTED = "control", "ID falls too", "one draw", "untested"
BELOW_CHANCE = "below chance"
NO_DEPTH_ORDER = "no depth order"
# Under these verdicts a curve has no tunnel to speak of, however far it drops.
WITHOUT_STRENGTH = (CONTROL, AT_CHANCE, BELOW_CHANCE, NO_DEPTH_ORDER)

# With few shots, their draw moves a score more than that of the test rows does.
ONE_DRAW_OF_SHOTS = pl.col("shots").is_not_null() & (pl.col("n_seeds") == 1)

CLAIM_COLUMNS = (
    *("verdict", "tunnel_significant", "tunnel_p", "above_chance", "chance_p", "chance_score"),
    *("below_chance", "tested_from", "n_seeds"),
)

_VERDICT, _SIGNIFICANT, _ABOVE = map(pl.col, ("verdict", "tunnel_significant", "above_chance"))


def _corrected(name: str, tries: pl.Expr) -> pl.Expr:
    return (pl.col(name) * tries).clip(upper_bound=1).alias(name)


def _first_that_holds(*cases: tuple[pl.Expr, str]) -> pl.Expr:
    return pl.coalesce(*(pl.when(holds).then(pl.lit(name)) for holds, name in cases), pl.lit(UNTESTED))


def add_claims(cases: pl.DataFrame, probes: pl.DataFrame) -> pl.DataFrame:
    """`cases` has the one-sided p-values that kept predictions gave, and `probes` their scores by layer."""
    # Groups that only the kept predictions tell of also rule out a test over rows.
    known = cases[[*CASE, "n_groups", "chosen_layer"]]
    bounds = bound_tests(probes.drop("n_groups").join(known, on=CASE, nulls_equal=True))
    tests = ("tunnel_p", "chance_p", "chance_score", "chosen_below_p", "any_below_p")
    cases = cases.join(bounds, on=CASE, how="left", nulls_equal=True, maintain_order="left", suffix="_bound")
    cases = cases.with_columns(
        *(pl.coalesce(name, f"{name}_bound") for name in tests),
        tested_from=pl.when(pl.col("chance_p").is_not_null())
        .then(pl.lit("predictions"))
        .otherwise(pl.lit("scores")),
    ).with_columns(
        # Two-sided, like the intervals, and for every layer tried, by Bonferroni's rule.
        _corrected("tunnel_p", 2 * pl.col("n_earlier")),
        *(_corrected(name, 2 * pl.col("n_layers")) for name in ("chance_p", "chosen_below_p", "any_below_p")),
    )
    cases = cases.with_columns(
        tunnel_significant=pl.col("tunnel_p") < ALPHA, above_chance=pl.col("chance_p") < ALPHA
    )
    # An early layer that happens to be right does not redeem the layer that would be used.
    below_p = pl.when(~_ABOVE).then("any_below_p").otherwise("chosen_below_p")
    cases = cases.with_columns(below_chance=below_p < ALPHA)
    lost = 100 - pl.col("retained")
    falling = cases.filter("is_id", _SIGNIFICANT).select("id_run", id_lost=lost)
    return cases.join(falling, on="id_run", how="left", maintain_order="left").with_columns(
        verdict=_first_that_holds(
            (pl.col("control").is_not_null(), CONTROL),
            (pl.col("below_chance"), BELOW_CHANCE),
            (~_ABOVE, AT_CHANCE),
            (pl.col("disorder").is_not_null(), NO_DEPTH_ORDER),
            (pl.col("tunnel_share") == 0, NO_DROP),
            (~_SIGNIFICANT, NOISE),
            # An untrained network can lose under half the share on ten classes that it loses on a hundred.
            (_SIGNIFICANT & (pl.col("id_lost") >= lost / 4), ID_FALLS),
            (_SIGNIFICANT & ONE_DRAW_OF_SHOTS, ONE_DRAW),
            (_SIGNIFICANT & _ABOVE, TUNNEL),
        )
    )


def claims_over_datasets(table: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """The same columns for each run, corrected for its datasets too. `tunnel_on` lists those that show it."""
    table = table.with_columns(
        _corrected(name, pl.col(name).count().over(keys)) for name in ("tunnel_p", "chance_p")
    )
    survives = pl.col("tunnel_p") < ALPHA
    shown = survives & (_VERDICT == TUNNEL)

    def any_passes(name: str) -> pl.Expr:
        return (pl.col(name) < ALPHA).any(ignore_nulls=False)

    significant, above = any_passes("tunnel_p"), any_passes("chance_p")
    return table.group_by(keys).agg(
        verdict=_first_that_holds(
            ((_VERDICT == CONTROL).any(), CONTROL),
            (_VERDICT.eq(BELOW_CHANCE).all(), BELOW_CHANCE),
            (~above, AT_CHANCE),
            (shown.any() & above, TUNNEL),
            (_VERDICT.eq(NO_DEPTH_ORDER).any(), NO_DEPTH_ORDER),
            *(((survives & _VERDICT.eq(name)).any(), name) for name in (ID_FALLS, ONE_DRAW, BELOW_CHANCE)),
            (_VERDICT.eq(UNTESTED).any() | shown.any(), UNTESTED),
            (significant, AT_CHANCE),
            (_VERDICT.eq(NO_DROP).all(), NO_DROP),
            (~significant, NOISE),
        ),
        tunnel_significant=significant,
        tunnel_p=pl.col("tunnel_p").min(),
        above_chance=above,
        tunnel_on=pl.when(above).then(pl.col("dataset").filter(shown).str.join(", ").replace("", None)),
        n_seeds=pl.col("n_seeds").max(),
    )

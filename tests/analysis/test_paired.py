import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from scipy import stats

from tunnelprobe import InputError, TunnelprobeWarning
from tunnelprobe.analysis.paired import cliffs_delta, compare, holm, stars

OPTIONS = {"vary": "size", "match": ["net", "dataset"], "metric": "score"}
VALUES = np.random.default_rng(0).normal(size=(3, 7, 4)).round(4) + np.array([0, 0.3, 1.5])[:, None, None]
TABLE = pl.DataFrame(
    [
        {
            "size": size,
            "net": f"n{j}",
            "dataset": f"d{k}",
            "backbone": f"n{j}-{size}",
            "score": VALUES[i, j, k],
        }
        for i, size in enumerate([32, 64, 128])
        for j, k in np.ndindex(7, 4)
    ]
)


def test_every_pair_of_levels_equals_scipy_whatever_the_row_order():
    found = compare(TABLE.sample(fraction=1, shuffle=True, seed=1), **OPTIONS)
    assert found.select("level_a", "level_b").rows() == [("32", "64"), ("32", "128"), ("64", "128")]
    for row, (i, j) in zip(found.iter_rows(named=True), [(0, 1), (0, 2), (1, 2)], strict=True):
        a, b = VALUES[i].ravel(), VALUES[j].ravel()
        assert (row["n_pairs"], row["mean_a"], row["mean_b"]) == pytest.approx((28, a.mean(), b.mean()))
        assert row["p_value"] == pytest.approx(stats.wilcoxon(a, b).pvalue)
        assert row["cliffs_delta"] == pytest.approx(np.sign(b[:, None] - a).mean())
        assert (row["mean_a_low"], row["mean_a_high"]) == pytest.approx(
            stats.ttest_1samp(a, 0).confidence_interval()
        )
        assert (row["difference_low"], row["difference_high"]) == pytest.approx(
            stats.ttest_rel(b, a).confidence_interval()
        )
    assert found["p_holm"][1] == pytest.approx(3 * found["p_value"][1])
    assert found["magnitude"][1] == "large"


def test_cliffs_delta_counts_ties_for_neither_side():
    assert cliffs_delta(np.array([1.0, 2, 2]), np.array([2.0, 3])) == pytest.approx(4 / 6)


def test_holm_steps_down_and_stars_follow_the_papers_cuts():
    adjusted = holm(np.array([0.01, np.nan, 0.04, 0.03, 0.005, 0.9]))
    np.testing.assert_allclose(adjusted, [0.04, np.nan, 0.09, 0.09, 0.025, 0.9])
    assert [stars(p) for p in (0.05, 0.049, 0.009, 0.0009, 0.00009)] == ["ns", "*", "**", "***", "****"]


def test_named_levels_set_the_direction():
    forward, backward = (compare(TABLE, levels=levels, **OPTIONS) for levels in ("32,128.0", [128, 32]))
    assert forward["cliffs_delta"].item() == -backward["cliffs_delta"].item() > 0


def test_the_backbone_as_the_unit_averages_its_datasets_first():
    row = compare(TABLE, levels="32,64", unit="backbone", **OPTIONS).row(0, named=True)
    assert row["n_pairs"] == 7
    assert row["p_value"] == pytest.approx(
        stats.wilcoxon(VALUES[0].mean(axis=1), VALUES[1].mean(axis=1)).pvalue
    )


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ("Dataset = d0,d1", pl.col("dataset") <= "d1"),
        (["size<100", "net!=n0"], (pl.col("size") < 100) & (pl.col("net") != "n0")),
        (pl.col("net") > "n2", pl.col("net") > "n2"),
    ],
)
def test_filters_equal_polars(where, kept):
    assert_frame_equal(
        compare(TABLE, where=where, **OPTIONS).drop("where"),
        compare(TABLE.filter(kept), **OPTIONS).drop("where"),
    )


def test_unmatched_rows_and_empty_cells_are_reported():
    table = TABLE[1:].with_columns(score=pl.when(pl.int_range(pl.len()) != 3).then("score"))
    with pytest.warns(TunnelprobeWarning) as caught:
        row = compare(table, levels="32,64", **OPTIONS).row(0, named=True)
    assert (row["n_pairs"], row["n_unmatched_a"], row["n_unmatched_b"]) == (26, 0, 1)
    assert "size=64, net=n0, dataset=d0" in str(caught[0].message)
    assert 'empty "score": 1' in str(caught[1].message)


def test_pairs_across_solvers_are_flagged():
    table = TABLE.with_columns(solver=pl.when(size=32).then(pl.lit("knn")).otherwise(pl.lit("ridge")))
    with pytest.warns(TunnelprobeWarning, match='also differ in "solver"'):
        compare(table, levels="32,64", **OPTIONS)


def test_empty_shots_are_the_level_all_and_match_each_other():
    table = TABLE.with_columns(shots=pl.when(pl.col("size") < 128).then("size"))
    assert compare(table, **OPTIONS | {"vary": "shots"})["level_b"].to_list() == ["64", "all", "all"]
    found = compare(table, vary="dataset", match="net,shots", metric="score", where="shots=all")
    assert found["n_pairs"].to_list() == [7] * 6


def test_identical_sides_have_p_of_one():
    assert compare(TABLE.with_columns(score=1), **OPTIONS)["p_value"].to_list() == [1, 1, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"match": "net"}, "ambiguous: 4 rows have size=32, net=n0. They differ in dataset"),
        ({"match": "backbone,dataset"}, "no two rows differ"),
        ({"match": "size"}, "column to vary"),
        ({"levels": "32,48"}, "never 48"),
        ({"levels": "32"}, "two different levels"),
        ({"metric": "net"}, "not a plain, finite number"),
        ({"where": "size=32"}, "has 1"),
        ({"where": "sise=32"}, "Did you mean size"),
        ({"where": "size"}, "not a condition"),
        ({"where": "size>999"}, "no row"),
    ],
)
def test_a_comparison_that_cannot_be_made_is_refused(change, message):
    with pytest.raises(InputError, match=message):
        compare(TABLE, **OPTIONS | change)

import numpy as np
import polars as pl
import pytest

from tunnelprobe import InputError, TunnelprobeWarning
from tunnelprobe.analysis.slopes import shap_slope

EFFECTS = {"classes": 8.0, "family": 4.0, "idle": 0.0, "depth": -6.0}


def planted(seed, n_backbones=80, n_datasets=3, luck=0.5):
    """Each variable adds its effect between its lowest and highest rank. `luck` is a backbone's own noise."""
    rng = np.random.default_rng(seed)
    rank = {name: rng.integers(n, size=n_backbones) for name, n in zip(EFFECTS, (3, 2, 3, 4), strict=True)}
    mean = (
        70 + sum(EFFECTS[name] * r / r.max() for name, r in rank.items()) + rng.normal(0, luck, n_backbones)
    )
    backbones = pl.DataFrame(
        rank
        | {"classes": 10 ** rank["classes"], "family": np.array(["cnn", "vit"])[rank["family"]]}
        | {"backbone": np.arange(n_backbones), "score": mean}
    )
    table = backbones.join(pl.DataFrame({"dataset": list("abcdefgh"[:n_datasets])}), how="cross")
    return table.with_columns(pl.col("score") + rng.normal(0, 0.5, table.height))


def slopes(table, **options):
    return shap_slope(table, **{"target": "score", "variables": list(EFFECTS), "resamples": 0} | options)


@pytest.mark.long
def test_planted_effects_are_recovered_in_sign_order_and_size():
    found = slopes(planted(0), resamples=10)
    assert found["variable"].to_list() == list(EFFECTS)
    np.testing.assert_allclose(found["slope"], list(EFFECTS.values()), atol=0.6)
    assert found["slope_normalized"].abs().sum() == pytest.approx(1)
    assert (found["slope_low"] > 0).to_list() == [True, True, False, False]
    assert (found["slope_high"] < 0).to_list() == [False, False, False, True]
    assert found.select("level", "baseline", "group").row(1) == ("vit", "cnn", "backbone")
    assert 0.85 < found["held_out_r2"][0] < found["model_r2"][0]


def test_a_category_with_three_levels_gets_a_value_for_each():
    table = planted(1).with_columns(
        pl.col("score") + pl.col("dataset").replace_strict({"a": 0, "b": 6, "c": -3})
    )
    found = slopes(table, variables=[*EFFECTS, "dataset"]).filter(variable="dataset").sort("level")
    np.testing.assert_allclose(found["slope"], [0 - 1.5, 6 + 1.5, -3 - 3], atol=0.4)  # each against the rest


def test_holding_out_whole_backbones_exposes_a_model_that_only_memorises():
    table = planted(2, 24, 6, luck=40).with_columns(tag=pl.col("backbone") * 7 % 24)
    by_backbone, by_row = (
        slopes(t, variables="tag")["held_out_r2"][0] for t in (table, table.drop("backbone"))
    )
    assert by_backbone < 0.2
    assert by_row > 0.9


def test_companions_constants_and_empty_cells_are_named():
    table = planted(3, 30).with_columns(
        params=pl.col("depth") ** 2, stem=3, score=pl.when(pl.int_range(pl.len()) > 1).then("score")
    )
    with pytest.warns(TunnelprobeWarning) as caught:
        found = slopes(table, variables="depth,params,stem,family")
    messages = [str(w.message) for w in caught if w.category is TunnelprobeWarning]
    expected = ['empty "score": 2', '"stem" has one value', '"depth" and "params" move together']
    assert all(part in message for part, message in zip(expected, messages, strict=True))
    assert found.filter(variable="stem")["slope"].item() is None


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pl.col("dataset").alias("solver"), "--where solver=a"),
        (pl.col("depth").cast(pl.String).replace("3", "3?"), r'"3\?" in the column "depth".*--categorical'),
        (pl.lit(1).alias("score"), "varies"),
    ],
)
def test_a_table_that_would_mislead_is_refused(column, message):
    with pytest.raises(InputError, match=message):
        slopes(planted(0).with_columns(column))


@pytest.mark.slow
def test_intervals_cover_the_planted_effects_about_95_times_in_100():
    covered = []
    for seed in range(30):
        found = slopes(planted(seed, 48, 2, luck=2), resamples=12)
        covered += [
            low <= EFFECTS[name] <= high
            for name, low, high in found["variable", "slope_low", "slope_high"].rows()
        ]
    assert 0.88 <= np.mean(covered) < 1

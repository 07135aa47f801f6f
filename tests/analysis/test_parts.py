"""Each part of a transformer's blocks is a curve of its own."""

import numpy as np
import polars as pl
import pytest
from placed_caches import placed_cache, placed_table, places_of
from polars.testing import assert_frame_equal

from tunnelprobe import (
    InputError,
    compare,
    compression,
    fit,
    metrics,
    rank,
    shap_slope,
    similarity,
    summarize,
)
from tunnelprobe.analysis.effects import find_effects
from tunnelprobe.analysis.metrics import measure, read_curves

PLACES = places_of(3, 2)
SCORES = {
    "embed": 0.55,
    "blocks.0": 0.6,
    "blocks.1": 0.7,
    "blocks.2": 0.8,
    "blocks.0.attn": 0.9,
    "blocks.1.attn": 0.75,
    "blocks.2.attn": 0.6,
    "blocks.0.mlp": 0.6,
    "blocks.1.mlp": 0.85,
    "blocks.2.mlp": 0.84,
    "blocks.1.attn.heads.1": 0.95,
    "blocks.2.attn.heads.0": 0.7,
}
TABLE = placed_table(PLACES, SCORES)
WITHOUT_PARTS = TABLE.filter(part="residual").drop("part", "head")


def test_each_part_has_its_own_chosen_layer_last_layer_and_verdict():
    found = metrics(TABLE)
    assert found["part", "chosen_layer", "chosen_head", "last_score", "n_layers", "verdict"].rows() == [
        ("residual", 4, None, 0.8, 4, "no drop"),
        ("attention", 2, None, 0.6, 3, "tunnel"),
        ("mlp", 3, None, 0.84, 3, "within noise"),
        ("head", 3, 1, 0.7, 3, "tunnel"),
    ]
    assert not found["note"].str.contains("missing").any()
    for table in (metrics(TABLE, per="backbone"), summarize(found)):
        assert table["part", "retained"].equals(found["part", "retained"])
    assert metrics(TABLE, per="layer").height == 4 + 3 + 3 + 3


def test_the_residual_curve_is_that_of_a_table_without_parts():
    old = metrics(WITHOUT_PARTS)
    assert old["part"].to_list() == [None]
    assert_frame_equal(metrics(TABLE).filter(part="residual").drop("part"), old.drop("part"))


def test_an_old_table_competes_with_a_new_ones_residual_stream():
    old = WITHOUT_PARTS.with_columns(backbone=pl.lit("old"))
    contests = rank([TABLE, old]).group_by("part", maintain_order=True).agg(pl.col("backbone").sort())
    assert contests.rows() == [("residual", ["net", "old"])] + [
        (p, ["net"]) for p in ("attention", "mlp", "head")
    ]

    both = pl.concat([metrics(TABLE), metrics(old)])
    test = compare(both, vary="backbone", match="dataset,part", metric="retained", where="part=residual")
    assert test["n_pairs"].to_list() == [1]


def test_one_backbones_old_and_new_tables_make_one_residual_run():
    old = WITHOUT_PARTS.with_columns(dataset=pl.lit("cars"))
    runs = metrics([TABLE, old], per="backbone")
    assert runs["part", "n_datasets"].rows() == [("residual", 2), ("attention", 1), ("mlp", 1), ("head", 1)]


def test_a_part_is_correlated_with_the_same_part_on_the_id_set():
    tables = [TABLE, TABLE.with_columns(dataset=pl.lit("id"))]
    assert metrics(tables, id="id")["pearson"].to_list() == pytest.approx([1, 1, 1, 1])


@pytest.mark.parametrize("parts", [("residual",), ("residual", "head")])
def test_a_layer_of_no_part_joins_no_curve_that_it_would_bend(parts):
    places = list(places_of(3, 2, parts).items())
    places.insert(2, ("blocks.0.norm", None))
    found = metrics(placed_table(dict(places), SCORES | {"blocks.0.norm": 0.99}))
    assert found["part"].to_list() == [*parts, "other"]
    assert found["verdict"][-1] == "no depth order"
    assert_frame_equal(found[0].drop("part"), metrics(WITHOUT_PARTS).drop("part"))


def test_a_layer_past_the_residual_streams_last_stays_on_its_curve():
    found = metrics(placed_table(places_of(3, 2, ["residual"]) | {"pooler": None}, SCORES | {"pooler": 0.9}))
    assert found["part", "chosen_layer_name", "last_score"].rows() == [("residual", "pooler", 0.8)]


def study_of(variable):
    """Twelve backbones, in pairs that differ in a variable."""
    tables = []
    for size in range(6):
        for level in ("linear", "mlp"):
            last = {"blocks.2": 0.5 + 0.01 * size + 0.1 * (level == "mlp")}
            table = placed_table(PLACES, SCORES | last, backbone=f"{level}{size}", size=size)
            tables.append(table.with_columns(pl.lit(level).alias(variable)))
    return pl.concat(tables)


def test_no_paired_test_or_slope_counts_a_backbone_once_for_each_part():
    probes = study_of("kind")
    found = metrics(probes)
    with pytest.raises(InputError, match=r"several parts.*part=residual"):
        compare(found, vary="kind", match="size,part", metric="retained")
    with pytest.raises(InputError, match=r'mixes several values of "part".*part=residual'):
        shap_slope(found, target="retained", variables="kind,size")
    test = compare(found, vary="kind", match="size", metric="retained", where="part=residual")
    assert test["n_pairs", "difference"].row(0) == (6, pytest.approx(100 * 0.1 / 0.7))
    assert (
        compare(found, vary="part", levels="residual,mlp", match="backbone", metric="gain")["n_pairs"][0]
        == 12
    )

    measures = measure(read_curves(probes), bootstrap=False)
    effects = find_effects(measures.curves, measures.results, paired=True, shap=False, progress=None)
    assert effects.comparisons[-1]["n_pairs", "difference"].equals(test["n_pairs", "difference"])
    assert "part residual" in effects.remarks[0]


@pytest.mark.parametrize("name", ["part", "head"])
def test_a_stored_variable_called_part_or_head_is_renamed_and_still_answers_to_its_name(
    name, tmp_path, caplog
):
    old = study_of("kind").filter(part="residual").drop("part", "head").rename({"kind": name})
    old.write_csv(tmp_path / "old.csv")
    with caplog.at_level("INFO", "tunnelprobe"):
        found = metrics(tmp_path / "old.csv")
    assert f'that variable is "{name}_variable"' in caplog.text
    assert found[f"{name}_variable"].to_list() == ["linear"] * 6 + ["mlp"] * 6
    assert found["part"].null_count() == 12
    assert compare(found, vary=name, match="size", metric="retained")["n_pairs"][0] == 6
    assert summarize(found, where=f"{name}=mlp").height == 6


def test_the_geometry_of_a_cache_is_by_depth_and_part(tmp_path):
    cache = placed_cache(tmp_path / "c.zarr", PLACES, {"pets": {}})
    ranks = compression(cache)
    assert ranks["layer", "layer_index", "part", "head"].rows() == [(n, *p[:3]) for n, p in PLACES.items()]
    assert compression(cache, part="mlp").equals(ranks.filter(part="mlp"))

    assert set(similarity(cache)["layer_a"]) == {"embed", "blocks.0", "blocks.1", "blocks.2"}
    heads = similarity(cache, part="head", out=tmp_path / "h.md", figure=tmp_path / "h.svg")
    assert np.array_equal(heads["cka"] > 0.999, heads["layer_a"] == heads["layer_b"])
    assert heads.height == 36 and "3 head 1" in (tmp_path / "h.md").read_text()


def test_the_words_of_extract_choose_a_part_to_fit(tmp_path):
    cache = placed_cache(tmp_path / "c.zarr", places_of(2, 2), {"pets": {}})
    for words, parts in (("auto", ["residual"] * 3), ("heads,mlp", ["head", "head", "mlp"] * 2)):
        assert fit(cache, layers=words, solver="mean-difference")["part"].to_list() == parts
    only_heads = placed_cache(tmp_path / "h.zarr", places_of(2, 2, ["head"]), {"pets": {}})
    with pytest.raises(InputError, match='no layer "mlp"'):
        fit(only_heads, layers="mlp")

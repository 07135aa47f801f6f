"""Which probe is meant, in a table of several parts."""

import polars as pl
import pytest
from placed_caches import placed_cache, placed_table, places_of

from tunnelprobe import InputError, fit, load_probe, mistakes
from tunnelprobe.serving.choosing import find_row
from tunnelprobe.serving.options import ChoiceOptions

PLACES = places_of(2, 2)
HEAD = "blocks.0.attn.heads.1"
VALIDATION = {"blocks.0": 0.7, "blocks.1.mlp": 0.8, HEAD: 0.9, "blocks.1.attn.heads.1": 0.6}
TABLE = placed_table(PLACES, {"blocks.0.attn.heads.0": 0.99}, VALIDATION, probe_key="key", store="store")


def chosen(table, **options):
    return find_row(ChoiceOptions(table, **options))[0]["layer"]


@pytest.mark.parametrize(
    ("options", "layer"),
    [
        ({}, "blocks.0"),
        ({"layer": 3}, "blocks.1"),
        ({"part": "mlp"}, "blocks.1.mlp"),
        ({"part": "head"}, HEAD),
        ({"part": "heads"}, HEAD),
        ({"part": "head", "layer": 3}, "blocks.1.attn.heads.1"),
        ({"layer": "blocks.0.attn.heads.0"}, "blocks.0.attn.heads.0"),
        ({"where": "head=0", "layer": 3}, "blocks.1.attn.heads.0"),
    ],
)
def test_the_residual_stream_is_meant_unless_a_part_or_a_name_is_given(options, layer):
    assert chosen(TABLE, **options) == layer


def test_no_part_is_guessed_among_several_and_no_head_on_test():
    assert chosen(TABLE.filter(part="head")) == HEAD
    with pytest.raises(InputError, match=r"Choose one by .*part.*attention"):
        chosen(TABLE.filter(pl.col("part") != "residual"))
    with pytest.raises(InputError, match="never chosen on test"):
        chosen(TABLE.with_columns(val_score=None), part="head")


def test_a_seeds_head_is_the_one_that_all_seeds_choose():
    other_seed = placed_table(
        PLACES, {HEAD: 0.8, "blocks.0.attn.heads.0": 0.85}, seed=1, probe_key="k", store="s"
    )
    assert chosen(pl.concat([TABLE, other_seed]), part="head", seed=1) == HEAD


def test_the_best_head_is_loaded_from_a_cache_whose_variable_is_called_head(tmp_path):
    signals = {"pets": {HEAD: 3, "blocks.1": 2}}
    cache = placed_cache(tmp_path / "c.zarr", PLACES, signals, variables={"head": "mlp"})
    probes = fit(cache, folds="none", out=tmp_path / "p.csv")
    assert set(probes["head_variable"]) == {"mlp"}
    assert load_probe(tmp_path / "p.csv", where="head=1").layer == HEAD
    assert load_probe(tmp_path / "p.csv").layer == "blocks.1"
    assert load_probe(tmp_path / "p.csv", part="head").layer == HEAD
    n_wrong = round(200 * (1 - probes.filter(layer=HEAD)["score"][0]))
    assert mistakes(tmp_path / "p.csv", part="head").height == n_wrong

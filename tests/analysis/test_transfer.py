"""The matrix of trained on by tested on."""

import numpy as np
import polars as pl
import pytest
from placed_caches import placed_table, places_of
from sklearn.metrics import roc_auc_score

from tunnelprobe import InputError, fit, import_features, metrics, transfer
from tunnelprobe.cli.main import run
from tunnelprobe.probes.store.predictions import read_predictions

PLACES = places_of(2, 2, ["residual"])


def cell(dataset, test_on, early, late, **columns):
    """Validation prefers the early block for a, and the late one for any other dataset."""
    validation = {"blocks.0" if dataset == "a" else "blocks.1": 0.9}
    scores = {"blocks.0": early, "blocks.1": late}
    return placed_table(PLACES, scores, validation, dataset=dataset, test_on=test_on, **columns)


TABLE = pl.concat(
    [
        *(cell("a", None, 0.85, 0.95), cell("a", "b", 0.1, 0.7)),
        *(cell("b", None, 0.9, 0.8), cell("b", "a", 0.99, 0.6)),
        *(cell("a+b", None, 0.5, 0.75), cell("a+b", "a", 0.5, 0.78), cell("a+b", "b", 0.5, 0.72)),
    ],
    how="vertical_relaxed",
)
MATRIX = [
    ("a", "blocks.0", 0.85, 0.1, None),
    ("b", "blocks.1", 0.6, 0.8, None),
    ("a+b", "blocks.1", 0.78, 0.72, 0.75),
]


def test_each_row_is_at_the_layer_that_its_own_validation_chooses():
    wide = transfer(TABLE, wide=True)
    assert wide.columns == ["trained_on", "layer", "a", "b", "a+b"]
    assert wide.rows() == MATRIX
    assert transfer(TABLE).filter("below_chance")["trained_on", "tested_on"].rows() == [("a", "b")]
    assert transfer(TABLE.with_columns(auroc="score"), score="auroc", wide=True).rows() == MATRIX


def test_the_layer_is_the_one_given_or_without_validation_the_last():
    assert transfer(TABLE, layer="blocks.0", wide=True)["a"].to_list() == [0.85, 0.99, 0.5]
    assert transfer(TABLE, layer=2, wide=True)["a"].to_list() == [0.85, 0.99, 0.5]
    unvalidated = TABLE.with_columns(val_score=None)
    assert transfer(unvalidated, wide=True)["a"].to_list() == [0.95, 0.6, 0.78]


def test_each_part_and_backbone_has_its_own_matrix():
    head = "blocks.0.attn.heads.1"
    tables = [TABLE.with_columns(backbone=pl.lit("plain"))]
    for test_on, score in ((None, 0.9), ("b", 0.7)):
        tables.append(placed_table(places_of(2, 2), {head: score}, dataset="a", test_on=test_on))
    assert transfer(tables)["matrix"].max() == 5
    assert transfer(tables, part="head", wide=True).rows() == [("a", head, 0.9, 0.7)]
    assert transfer(tables, layer="blocks.0.attn.heads.0")["score"].to_list() == [0.5, 0.5]
    with pytest.raises(InputError, match="is not a layer"):
        transfer(tables, layer=head, part="residual")


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (cell("a", None, 0.8, 0.9), {}, "no probe was tested on another dataset"),
        (TABLE, {"layer": "block.0"}, "not a layer of the probes.*blocks.0"),
        (TABLE, {"part": "mlp"}, "the part of no layer"),
    ],
)
def test_a_matrix_that_cannot_be_made_is_an_error(table, options, message):
    with pytest.raises(InputError, match=message):
        transfer(table, **options)


def test_the_command_prints_the_matrix_and_replaces_its_own_table(tmp_path, capsys):
    TABLE.write_csv(tmp_path / "p.csv")
    for flags in ([], ["--wide"], []):
        assert run(["transfer", str(tmp_path / "p.csv"), "--out", str(tmp_path / "t.csv"), *flags]) == 0
    transfer(TABLE, out=tmp_path / "t.md")
    assert "a+b" in next(
        line for line in (tmp_path / "t.md").read_text().splitlines() if "Trained on" in line
    )
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["a", "blocks.0", "85.0%", "*10.0%", "-"] in lines
    assert ["a+b", "blocks.1", "78.0%", "72.0%", "75.0%"] in lines


def test_a_reversed_ranking_is_below_chance_even_if_every_row_gets_one_answer(tmp_path):
    rng = np.random.default_rng(0)
    labels = np.arange(300) % 2
    for name, (signal, shift) in {"plain": (2, 0), "negated": (-2, 20), "unrelated": (0, 20)}.items():
        splits = {}
        for split in ("train", "test"):
            splits[split] = {"labels": labels, "x": (rng.normal(size=300) + signal * labels + shift)[:, None]}
        import_features(tmp_path / "c.zarr", name, **splits)
    probes = fit(tmp_path / "c.zarr", datasets="plain", test_on="*", folds="none", out=tmp_path / "p.csv")
    kept = read_predictions(tmp_path / "p.csv.store", probes.filter(test_on="negated")["probe_key"][0])
    assert roc_auc_score(labels, kept.predictions.scores[0]) < 0.15

    found = metrics(probes).drop_nulls("test_on")
    assert found["chosen_score", "verdict"].rows() == [(0.5, "below chance"), (0.5, "at chance")]
    assert transfer(probes).filter("below_chance")["tested_on"].to_list() == ["negated"]

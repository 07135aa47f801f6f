"""Heads are chosen on validation, and the choice among many makes no false claims."""

import numpy as np
import polars as pl
import pytest
from placed_caches import placed_cache, placed_table, places_of
from probe_tables import said
from simulated_heads import simulated_heads

from tunnelprobe import InputError, TunnelprobeWarning, fit, metrics
from tunnelprobe.probes.store.predictions import read_predictions

PLACES = places_of(2, 3, ["head"])
GOOD = "blocks.0.attn.heads.2"
LUCKY = "blocks.0.attn.heads.1"


def test_the_head_is_chosen_on_validation_however_well_another_tests():
    table = placed_table(PLACES, {GOOD: 0.8, LUCKY: 0.99}, {GOOD: 0.9, LUCKY: 0.85})
    found = metrics(table).row(0, named=True)
    assert (found["chosen_head"], found["chosen_score"], found["best_score"]) == (2, 0.8, 0.8)
    assert said(table)[0].startswith(f"pets: use head 2 of layer 2 ({GOOD}).")

    by_another_score = metrics(table.with_columns(auroc="score"), score="auroc")
    assert by_another_score["chosen_head", "best_score"].row(0) == (2, 0.8)


def test_the_head_with_the_lowest_error_is_chosen():
    table = placed_table(PLACES, {GOOD: 0.2, LUCKY: 0.9}, score_name="log_loss")
    assert metrics(table)["chosen_layer_name"][0] == GOOD


def test_seeds_choose_one_head_together():
    first = placed_table(PLACES, {GOOD: 0.8, LUCKY: 0.82})
    second = placed_table(PLACES, {GOOD: 0.9, LUCKY: 0.6}, seed=1)
    assert metrics([first, second])["chosen_head", "chosen_score"].rows() == [(2, 0.8), (2, 0.9)]


def test_without_validation_no_head_is_chosen():
    table = placed_table(places_of(2, 3), {LUCKY: 0.9}, val_score=None)
    with pytest.warns(TunnelprobeWarning, match="never chosen on test"):
        assert metrics(table)["part"].to_list() == ["residual", "attention", "mlp"]
    with pytest.raises(InputError, match="never chosen on test"):
        metrics(table.filter(part="head"))
    assert metrics(table.filter(head=1))["chosen_layer_name"][0] == LUCKY  # one head leaves no choice


def test_each_outer_fold_chooses_its_own_head(tmp_path):
    cache = placed_cache(tmp_path / "c.zarr", PLACES, {"pets": dict.fromkeys(PLACES, 1.0)}, n_rows=(80, 40))
    probes = fit(cache, folds=4, out=tmp_path / "p.csv")
    kept = [read_predictions(tmp_path / "p.csv.store", key) for key in probes["probe_key"]]
    right = []
    chosen = []
    for fold in range(4):
        best = max(range(6), key=lambda i: (kept[i].fold_val_scores[fold], -kept[i].fold_val_losses[fold]))
        answers = kept[best].predictions
        right += list((answers.predicted == answers.labels)[0, kept[best].folds == fold])
        chosen.append(probes["layer_index", "head"].row(best))
    assert len(set(chosen)) > 1

    found = metrics(tmp_path / "p.csv").row(0, named=True)
    assert found["chosen_score"] == pytest.approx(np.mean(right))
    assert found["chosen_low"] < found["chosen_score"] < found["chosen_high"]
    by_fold = zip(found["fold_layers"].split(), found["fold_heads"].split(), strict=True)
    assert [(int(layer), int(head)) for layer, head in by_fold] == chosen
    assert metrics(tmp_path / "p.csv", score="auroc")["chosen_low"].count()

    without_predictions = probes.with_columns(store=None)
    assert any("heads are chosen by the mean over folds" in text for text in said(without_predictions))


@pytest.mark.long
@pytest.mark.parametrize("by_folds", [False, True])
@pytest.mark.parametrize("signal", [0, 1.5], ids=["noise", "equal heads"])
def test_the_choice_among_many_heads_makes_few_false_claims(kept, signal, by_folds):
    shape = {"n_depths": 16, "n_heads": 16, "width": 2}
    tables = [simulated_heads(kept, trial, signal, by_folds=by_folds, **shape) for trial in range(100)]
    found = metrics(pl.concat(tables))
    assert found["tunnel_significant"].mean() <= 0.05
    assert found["gain_significant"].mean() <= 0.05
    assert found["below_chance"].mean() <= 0.05
    assert found["above_chance"].mean() == pytest.approx(1 if signal else 0, abs=0.05)

    truth = pl.concat(tables)["score"].mean()  # every head is as good as any other
    assert found["chosen_score"].mean() == pytest.approx(truth, abs=0.02)
    assert ((found["chosen_low"] <= truth) & (truth <= found["chosen_high"])).mean() >= 0.9

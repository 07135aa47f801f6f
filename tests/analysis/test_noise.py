import shutil

import numpy as np
import polars as pl
import pytest
from probe_tables import curves, right_answers, save_with_predictions
from scipy import stats

from tunnelprobe.analysis.noise import judge_layers, paired_interval
from tunnelprobe.analysis.tunnel import metrics
from tunnelprobe.analysis.verdict import verdict
from tunnelprobe.tables import read_table, write_table

TABLE = curves({"pets": [0.4, 0.795, 0.8, 0.6], "cars": [0.3, 0.4, 0.505, 0.5]})


@pytest.mark.parametrize(("accuracies", "n"), [((0.8, 0.7), 300), ((0.1, 0.9), 150), ((0.5, 0.5), 12)])
def test_the_exact_bootstrap_equals_scipys_resampling(accuracies, n):
    a, b = right_answers(accuracies, n, np.random.default_rng(0))
    reference = stats.bootstrap(
        (a * 1.0 - b,), np.mean, n_resamples=20_000, method="percentile", random_state=0
    )
    assert paired_interval(a, b, 0.025) == pytest.approx(reference.confidence_interval, abs=1.01 / n)


@pytest.mark.parametrize(("wins", "losses"), [(4, 0), (5, 0), (6, 0), (7, 1), (8, 1), (30, 10)])
def test_a_few_differing_images_are_judged_as_the_sign_test_does(wins, losses):
    a, b = np.ones((2, 1000), bool)
    b[:wins] = a[wins : wins + losses] = False
    assert (paired_interval(a, b, 0.025)[0] > 0) == (stats.binomtest(wins, wins + losses).pvalue < 0.05)


def test_unanimous_images_leave_no_doubt():
    right = np.ones(5000, bool)
    assert paired_interval(right, right, 0.025) == (0, 0)
    assert paired_interval(right, ~right, 0.025) == (1, 1)
    assert paired_interval(~right, right, 0.025) == (-1, -1)


@pytest.mark.parametrize("n", [200, 2000])
def test_intervals_cover_the_true_gain_95_times_in_100(n):
    rng = np.random.default_rng(n)
    intervals = np.array([paired_interval(*right_answers([0.7531, 0.7], n, rng), 0.025) for _ in range(2000)])
    assert 0.93 < np.mean((intervals[:, 0] <= 0.0531) & (intervals[:, 1] >= 0.0531)) < 0.97


@pytest.mark.parametrize("on_test", [False, True])
def test_a_flat_curve_is_rarely_called_significant(on_test):
    rng, called, naive = np.random.default_rng(0), [], []
    for _ in range(500):
        val, test = (right_answers([0.7] * 12, 500, rng) for _ in range(2))
        chosen = int((test if on_test else val).sum(axis=1).argmax())
        called.append(judge_layers(test, chosen, 11, chosen_on_test=on_test).gain[0] > 0)
        naive.append(test.sum(axis=1).max() > test[-1].sum())
    assert np.mean(called) < 0.04
    assert np.mean(naive) > 0.8  # the paper's rule sees a tunnel in most of them


def test_the_range_holds_the_equal_layers_and_not_the_worse_ones():
    rng, truth = np.random.default_rng(0), [0.5, 0.6, 0.8, 0.8, 0.8, 0.6]
    ranges = [
        judge_layers(right_answers(truth, 1000, rng), 3, 5, chosen_on_test=False).as_good for _ in range(200)
    ]
    assert np.mean([found == (2, 4) for found in ranges]) > 0.9


def test_metrics_use_the_predictions_beside_the_table_wherever_it_moves(tmp_path):
    save_with_predictions(TABLE, tmp_path / "here" / "probes.csv")
    shutil.move(tmp_path / "here", tmp_path / "there")
    table = metrics(tmp_path / "there" / "probes.csv")
    cars, pets = table.iter_rows(named=True)
    assert 10 < pets["gain_low"] < pets["gain"] < pets["gain_high"] < 30
    assert (pets["gain_significant"], pets["as_good_from"], pets["as_good_to"]) == (True, 2, 3)
    assert (cars["tunnel_start"], cars["gain_significant"]) == (3, False)
    assert verdict(table)[0].startswith("cars: no clear gain")
    assert verdict(table)[1].startswith("pets: use layer 3 (block3)")
    assert metrics(tmp_path / "there" / "probes.csv", bootstrap=False)["gain_low"].count() == 0


def test_absent_or_foreign_predictions_give_no_interval_and_say_so(tmp_path):
    path = save_with_predictions(TABLE, tmp_path / "probes.csv")
    copy = metrics(shutil.copy(path, tmp_path / "copy.csv"))
    assert copy["gain_significant"].count() == 0
    assert "no kept predictions" in copy["note"][0]
    write_table(read_table(path).with_columns(pl.col("accuracy") + 0.01), path)
    assert "do not match the table" in metrics(path)["note"][0]

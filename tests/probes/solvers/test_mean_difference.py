"""The mean-difference solver, against NumPy's means in float64 and scikit-learn's nearest centroid."""

import numpy as np
import pytest
import torch
from probe_problems import make_data
from sklearn.metrics import average_precision_score, roc_auc_score
from sklearn.neighbors import NearestCentroid
from target_problems import N_ROWS, TEST, TRAIN, kept, make_rows, write_rows

from tunnelprobe import InputError, fit, import_features, load_probe, metrics, probe
from tunnelprobe.cache.reading import open_cache
from tunnelprobe.probes.design.designs import open_designs
from tunnelprobe.probes.options import FitOptions

pytestmark = pytest.mark.filterwarnings("ignore::tunnelprobe.TunnelprobeWarning")

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SOLVER = {"solver": "mean-difference"}
FEATURES, COLUMNS = make_rows()
LABELS = COLUMNS["labels"]


def distances(train, is_positive, test):
    """Each test row's signed distance from the plane midway between the two means."""
    train = train.astype(np.float64)
    positive = train[is_positive].mean(0)
    negative = train[~is_positive].mean(0)
    difference = positive - negative
    return (test - (positive + negative) / 2) @ difference / np.linalg.norm(difference)


def nearest_mean(train, labels, test):
    return NearestCentroid().fit(train.astype(np.float64), labels).predict(test.astype(np.float64))


def with_outliers(features):
    """A few dimensions with a huge offset or spread, and a first row far from the others."""
    features = features.copy()
    features[:, 3] += 1e6
    features[:, 5] = 300 * features[:, 5] - 2e4
    features[:, 7] = 12345.678
    features[0, 9] = 3e4
    return features


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("means") / "c.zarr", FEATURES, COLUMNS)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("change", [np.copy, with_outliers, lambda x: x + 1e5, lambda x: x * 1e-12])
def test_two_uneven_classes_get_the_distance_from_the_plane_midway(tmp_path, change, device):
    data = make_data(counts=(400, 60)).changed(change)
    options = {"out": tmp_path / "p.csv", "export": True, "device": device, "score": "auroc"}
    table = fit(data.write(tmp_path / "c.zarr"), **SOLVER, **options)
    expected = distances(data.train, data.train_labels == 1, data.test)
    tolerance = 1e-5 * np.abs(expected).max()
    np.testing.assert_allclose(kept(table).predictions.scores[0], expected, atol=tolerance)
    assert table["auroc"][0] == pytest.approx(roc_auc_score(data.test_labels, expected), abs=1e-4)
    outputs = load_probe(table, dtype=torch.float64)(data.test).detach().numpy()
    np.testing.assert_allclose(outputs[:, 1] - outputs[:, 0], expected, atol=tolerance)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("counts", "shots"), [((90, 20, 50, 9), None), ((900, 500, 400), None), ((60,) * 5, 4)]
)
def test_the_nearest_mean_wins_and_held_out_rows_are_in_no_mean(tmp_path, counts, shots, device):
    data = make_data(counts).changed(lambda features: features + 1e4)
    cache = data.write(tmp_path / "c.zarr")
    table = fit(cache, **SOLVER, shots=shots, out=tmp_path / "p.csv", device=device)
    sample = open_designs(open_cache(cache), "data", FitOptions(cache))[0].sample(shots)
    expected = nearest_mean(data.train[sample.train], data.train_labels[sample.train], data.test)
    np.testing.assert_array_equal(kept(table).predictions.predicted[0], expected)

    is_right = []
    for train, held_out in sample.splits():
        predicted = nearest_mean(data.train[train], data.train_labels[train], data.train[held_out])
        is_right += list(predicted == data.train_labels[held_out])
    assert table["val_score"][0] == pytest.approx(np.mean(is_right))


def test_a_val_split_gives_the_held_out_score(tmp_path):
    spans = {"train": slice(300), "val": slice(300, 400), "test": TEST}
    splits = {name: {"labels": LABELS[rows], "x": FEATURES[rows]} for name, rows in spans.items()}
    import_features(tmp_path / "c.zarr", "data", **splits)
    expected = nearest_mean(FEATURES[:300], LABELS[:300], FEATURES[300:400]) == LABELS[300:400]
    assert fit(tmp_path / "c.zarr", **SOLVER)["val_score"][0] == pytest.approx(expected.mean())


@pytest.mark.parametrize("device", DEVICES)
def test_each_outer_fold_has_the_means_of_the_others(cache, tmp_path, device):
    options = {"target": "has_b", "folds": 4, "group": "patient", "score": "auroc", "device": device}
    table = fit(cache, **SOLVER, **options, out=tmp_path / "p.csv")
    folds = kept(table).folds
    is_positive = COLUMNS["has_b"] == 1
    expected = np.zeros(N_ROWS)
    for fold in range(4):
        trains = folds != fold
        expected[~trains] = distances(FEATURES[trains], is_positive[trains], FEATURES[~trains])
    np.testing.assert_allclose(kept(table).predictions.scores[0], expected, atol=1e-4)
    assert table["score"][0] == pytest.approx(roc_auc_score(is_positive, expected), abs=1e-5)


def test_each_label_has_its_own_two_means_of_the_rows_that_know_it(cache, tmp_path):
    flags = np.stack([COLUMNS["has_a"], COLUMNS["has_c"]]).astype(float)
    flags[1, :100] = np.nan
    targets = {"first": flags[0], "second": flags[1]}
    table = fit(cache, **SOLVER, targets=targets, target="first,second", out=tmp_path / "p.csv", export=True)
    expected = []
    for label in flags[:, TRAIN]:
        is_known = ~np.isnan(label)
        expected.append(distances(FEATURES[TRAIN][is_known], label[is_known] == 1, FEATURES[TEST]))
    expected = np.transpose(expected)
    np.testing.assert_allclose(load_probe(table)(FEATURES[TEST]).detach(), expected, atol=1e-4)
    assert table["score"][0] == pytest.approx(average_precision_score(flags[:, TEST].T, expected), abs=1e-5)


def test_a_class_that_an_inner_fold_lacks_is_never_its_answer(tmp_path):
    """The rare class lies in one group, between the others, where a class with no weights would win."""
    labels = np.r_[np.arange(200) % 2, [2] * 10]
    patients = np.r_[np.arange(200) // 10, [20] * 10]
    features = np.random.default_rng(0).normal(size=(210, 4)) / 100 + np.array([-1, 1, 0])[labels, None]
    features[0] = 0
    train = {"labels": labels, "patient": patients, "x": features.astype(np.float32)}
    test = train | {"patient": patients + 100, "x": train["x"] + np.float32(1e-3)}
    import_features(tmp_path / "c.zarr", "data", train=train, test=test)
    table = fit(tmp_path / "c.zarr", **SOLVER, group="patient", score="balanced_accuracy")
    assert table["val_score"][0] == pytest.approx(2 / 3, abs=0.005)


def test_arrays_get_their_layer_chosen_without_test_rows_and_noise_scores_chance():
    random = np.random.default_rng(0)
    labels = np.arange(400) % 2
    noise = random.normal(size=(400, 2000)).astype(np.float32)  # on which training rows would score 100%
    signal = random.normal(size=(400, 8)) + labels[:, None]
    table = probe({"constant": np.ones((400, 3)), "signal": signal, "noise": noise}, labels, **SOLVER)
    assert table["val_score"].to_list() == pytest.approx([0.5, 0.92, 0.5], abs=0.06)
    assert metrics(table)["chosen_layer_name", "chosen_on"].row(0) == ("signal", "validation")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "age"}, "mean-difference cannot fit .* Give ridge or knn"),
        ({"class_weight": "balanced"}, "--class-weight has no effect on --solver mean-difference"),
        ({"l2": 0.1}, "--l2 has no effect"),
        ({"score": "log_loss"}, "needs probabilities, which mean-difference lacks"),
    ],
)
def test_what_means_cannot_do_is_refused(cache, options, message):
    with pytest.raises(InputError, match=message):
        fit(cache, **SOLVER, **options)

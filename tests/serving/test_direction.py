"""A probe's direction, against scikit-learn's coefficients and against steering with a plain hook."""

import numpy as np
import polars as pl
import pytest
import torch
from sequence_models import WORDS, text_model
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.preprocessing import StandardScaler, normalize
from target_problems import N_ROWS, TRAIN, make_rows, write_rows

from tunnelprobe import InputError, TunnelprobeWarning, extract, fit, load_probe

pytestmark = pytest.mark.filterwarnings("ignore::tunnelprobe.TunnelprobeWarning")

FEATURES, COLUMNS = make_rows()
FEATURES[:, 2] = 1000 + 200 * FEATURES[:, 2]
FEATURES[:, 4] = 7
L2 = 0.05


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    layers = {"left": FEATURES[:, :5], "right": FEATURES[:, 5:], "x": FEATURES, "flat": FEATURES[:, [4, 4]]}
    return write_rows(tmp_path_factory.mktemp("direction") / "c.zarr", layers, COLUMNS)


def coefficients(solver, values, rows=TRAIN, features=FEATURES):
    """scikit-learn's weights of the raw features, each row of length 1."""
    features = features[rows].astype(float)
    scaler = StandardScaler().fit(features)
    penalty = L2 * len(features)
    model = Ridge(penalty) if solver == "ridge" else LogisticRegression(C=1 / penalty, tol=1e-8)
    model.fit(scaler.transform(features), values[rows])
    return normalize(np.atleast_2d(model.coef_) / scaler.scale_)


def direction(cache, tmp_path, layers="x", **options):
    table = fit(cache, layers=layers, group="none", out=tmp_path / "p.csv", **options)
    return load_probe(table).direction.numpy()


@pytest.mark.parametrize(
    ("solver", "target", "values"),
    [
        ("logistic", "has_a", COLUMNS["has_a"]),
        ("logistic", "label", COLUMNS["labels"]),
        ("ridge", "has_a", COLUMNS["has_a"]),
        ("ridge", "label", np.eye(3)[COLUMNS["labels"]]),
        ("ridge", "age", COLUMNS["age"]),
        ("ridge", "has_a,has_b", np.c_[COLUMNS["has_a"], COLUMNS["has_b"]]),
    ],
)
def test_it_is_scikit_learns_coefficients_over_the_scales(cache, tmp_path, solver, target, values):
    found = direction(cache, tmp_path, solver=solver, target=target, l2=L2)
    expected = coefficients(solver, values)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, atol=1e-5 if solver == "ridge" else 0.01)
    np.testing.assert_allclose(np.linalg.norm(found, axis=1), 1, atol=1e-6)
    assert not found[:, 4].any()


def test_under_folds_it_is_of_all_rows_and_joined_layers_keep_their_order(cache, tmp_path):
    found = direction(cache, tmp_path, "right+left", target="age", folds=3, l2=L2)
    expected = coefficients("ridge", COLUMNS["age"], slice(N_ROWS), np.roll(FEATURES, -5, axis=1))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_class_mean_is_measured_from_the_mean_of_the_others(cache, tmp_path):
    labels = COLUMNS["labels"][TRAIN]
    means = np.array([FEATURES[TRAIN][labels == label].mean(0, dtype=float) for label in range(3)])
    expected = [means[label] - np.delete(means, label, 0).mean(0) for label in range(3)]
    np.testing.assert_allclose(
        direction(cache, tmp_path, solver="mean-difference"), normalize(expected), atol=1e-6
    )


@pytest.mark.parametrize("target", ["has_a", "label"])
def test_adamw_loses_what_all_its_classes_share(cache, tmp_path, target):
    linear = load_probe(
        fit(cache, layers="x", target=target, solver="adamw", epochs=1, out=tmp_path / "p.csv")
    )
    slopes = torch.func.jacrev(lambda row: linear(row) - linear(row).mean())(torch.zeros(12))
    expected = normalize(slopes.detach())
    np.testing.assert_allclose(linear.direction, expected[1:] if target == "has_a" else expected, atol=1e-6)


@pytest.mark.parametrize("solver", ["logistic", "ridge", "mean-difference"])
def test_constant_features_give_zeros_and_a_warning(cache, tmp_path, solver):
    linear = load_probe(fit(cache, layers="flat", target="has_a", solver=solver, out=tmp_path / "p.csv"))
    with pytest.warns(TunnelprobeWarning, match="at flat has no direction"):
        assert linear.direction.tolist() == [[0, 0]]


def test_neighbours_have_none(cache, tmp_path):
    with pytest.raises(InputError, match="knn probe has no weights, and so no direction"):
        direction(cache, tmp_path, solver="knn")


@pytest.mark.parametrize("solver", ["logistic", "mean-difference"])
def test_adding_it_in_a_hook_moves_the_probe_towards_the_second_class(tmp_path, solver):
    """The model is an object that no cache can load again, so the direction needs no backbone."""
    model, tokenizer = text_model("llama")
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice(WORDS[:8], 5)) for _ in range(120)]
    labels = ["true" if "river" in text else "false" for text in texts]
    pl.DataFrame({"text": texts, "label": labels}).write_csv(tmp_path / "texts.csv")
    options = {"tokenizer": tokenizer, "layers": "layers.0", "pool": "mean", "store": "float32"}
    extract(model, {"texts": tmp_path / "texts.csv"}, tmp_path / "c.zarr", **options)
    linear = load_probe(fit(tmp_path / "c.zarr", solver=solver, out=tmp_path / "p.csv"))
    assert linear.classes == ["false", "true"]
    assert linear.direction.shape == (1, 16)

    def margin(text, strength):
        block = model.layers[0]
        with block.register_forward_hook(lambda _, __, out: out + strength * linear.direction[0]):
            # The next block's input is what the rest of the model sees.
            seen = []
            with model.layers[1].register_forward_pre_hook(lambda _, given: seen.append(given[0])):
                model(tokenizer(text, return_tensors="pt")["input_ids"])
        logits = linear(seen[0][0].mean(0))
        return (logits[1] - logits[0]).item()

    steepest = (linear.weight[1] - linear.weight[0]).norm().item()
    for text in texts[:3]:
        assert margin(text, 2) - margin(text, 0) == pytest.approx(2 * steepest, rel=1e-4)
        assert margin(text, -50) < 0 < margin(text, 50)

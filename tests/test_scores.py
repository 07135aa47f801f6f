"""The scorer against scikit-learn and SciPy, plain and under resampling."""

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics

from tunnelprobe.probes.options import SCORE_NAMES
from tunnelprobe.scores import SCORES, predict

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def drawn(seed, *shape, ties=False):
    values = np.random.default_rng(seed).normal(size=shape)
    return (values.round() if ties else values).astype(np.float32)


def check(found, reference, seed=0):
    """`reference` gives each score from the rows that were drawn, so a weight of 2 is a row twice."""
    n_rows = found.labels.shape[1]
    draws = np.random.default_rng(seed).integers(n_rows, size=(3, n_rows))
    weights = np.array([np.bincount(rows, minlength=n_rows) for rows in draws], float)
    expected = reference(np.arange(n_rows))
    assert {name for name in SCORES if found.score(name) is not None} == set(expected)
    for name, value in expected.items():
        assert found.score(name) == pytest.approx(value, abs=1e-5), name
        resampled = [reference(rows)[name] for rows in draws]
        assert found.resampled(name, weights) == pytest.approx(resampled, abs=1e-5), name


def test_the_options_offer_every_score():
    assert tuple(SCORES) == SCORE_NAMES


@pytest.mark.parametrize("n_classes", [2, 3, 8])
def test_classes(n_classes):
    labels = np.random.default_rng(0).choice(n_classes, 400, p=special.softmax(np.linspace(0, 2, n_classes)))
    logits = drawn(1, n_classes, 400) + 1.5 * (labels == np.arange(n_classes)[:, None]).astype(np.float32)

    def reference(rows):
        true, shares = labels[rows], special.softmax(logits.T[rows].astype(float), axis=1)
        ranked, said = shares[:, 1] if n_classes == 2 else shares, shares.argmax(1)
        top5 = {"top5": metrics.top_k_accuracy_score(true, shares, k=5)} if n_classes > 5 else {}
        return top5 | {
            "accuracy": metrics.accuracy_score(true, said),
            "balanced_accuracy": metrics.balanced_accuracy_score(true, said),
            "macro_f1": metrics.f1_score(true, said, average="macro"),
            "auroc": metrics.roc_auc_score(true, ranked, multi_class="ovr"),
            "average_precision": metrics.average_precision_score(true, ranked),
            "log_loss": metrics.log_loss(true, shares),
        }

    check(predict("classes", labels[None], logits[None], probabilistic=True), reference)


@pytest.mark.parametrize("ties", [False, True])
def test_labels_leave_out_what_is_not_known(ties):
    labels = (drawn(0, 5, 300) > 0.7).astype(np.int8)
    margins = drawn(1, 5, 300, ties=ties) + labels
    labels[drawn(2, 5, 300) > 1] = -1

    def reference(rows):
        pairs = [
            (true[true >= 0], said[true >= 0])
            for true, said in zip(labels[:, rows], margins[:, rows], strict=True)
        ]
        measures = {
            "auroc": metrics.roc_auc_score,
            "average_precision": metrics.average_precision_score,
            "macro_f1": lambda true, said: metrics.f1_score(true, said > 0),
            "log_loss": lambda true, said: metrics.log_loss(true, special.expit(said.astype(float))),
        }
        return {name: np.mean([measure(*pair) for pair in pairs]) for name, measure in measures.items()}

    check(predict("multilabel", labels, margins[:, None], probabilistic=True), reference)


def test_values_with_a_mean_far_above_their_spread():
    true = 1e9 + drawn(0, 200).astype(float)
    said = true + drawn(1, 200)

    def reference(rows):
        return {
            "r2": metrics.r2_score(true[rows], said[rows]),
            "mae": metrics.mean_absolute_error(true[rows], said[rows]),
            "correlation": stats.pearsonr(true[rows], said[rows]).statistic,
        }

    check(predict("regression", true[None], said[None, None], probabilistic=False), reference)


def test_rows_that_are_all_but_certain_keep_their_order():
    logits = np.zeros((3, 4), np.float32)
    logits[0] = 30, 32, 34, 36
    found = predict("classes", np.array([[1, 2, 0, 0]]), logits[None], probabilistic=True)
    assert list(found.scores[0].argsort()) == [0, 1, 2, 3] and len(set(found.scores[0])) == 4


def test_what_is_not_defined_is_left_out_of_a_mean_or_is_none():
    labels, margins = np.array([[0, 1, 1], [0, 0, 0]]), np.array([[[-1.0, 1, 2]], [[1, 2, 3]]])
    assert predict("multilabel", labels, margins, probabilistic=False).score("auroc") == 1
    assert predict("multilabel", labels[1:], margins[1:], probabilistic=False).score("auroc") is None
    assert predict("multilabel", labels, margins, probabilistic=False).score("log_loss") is None
    assert predict("regression", np.full((1, 3), 0.1), margins[:1], probabilistic=False).score("r2") is None

"""Many backbones' heads, probed by the difference of the class means in NumPy, to count false claims."""

import numpy as np
import polars as pl

from tunnelprobe.probes.store.predictions import StoredPredictions
from tunnelprobe.scores import Predictions

N_FOLDS = 5


def _outputs(features, signs, learnt, tested):
    """Heads × tested rows: the outputs of probes that learn from the `learnt` rows."""
    weights = np.einsum("hrw,r->hw", features[:, learnt], signs[learnt])
    weights /= np.linalg.norm(weights, axis=1, keepdims=True)
    return np.einsum("hrw,hw->hr", features[:, tested], weights)


def _validation(features, signs, folds, left_out):
    """Each head's accuracy by cross-validation over all the folds but one."""
    right = []
    for fold in set(range(N_FOLDS)) - {left_out}:
        outputs = _outputs(features, signs, (folds != fold) & (folds != left_out), folds == fold)
        right.append(outputs * signs[folds == fold] > 0)
    return np.hstack(right).mean(1)


def simulated_heads(kept, trial, signal, *, by_folds, n_depths=4, n_heads=32, n_rows=200, width=4):
    """One trial's table. The classes are `signal` apart in every head. `kept` gains the predictions."""
    rng = np.random.default_rng(trial)
    n_rows *= 1 if by_folds else 2
    labels = np.arange(n_rows) % 2
    signs = 2.0 * labels - 1
    folds = np.arange(n_rows) // 2 % N_FOLDS
    features = rng.normal(size=(n_depths * n_heads, n_rows, width))
    features[:, :, 0] += signal / 2 * signs

    tested_folds = range(N_FOLDS) if by_folds else [0]
    is_tested = np.isin(folds, tested_folds)
    outputs = np.zeros(features.shape[:2])
    for fold in tested_folds:
        outputs[:, folds == fold] = _outputs(features, signs, folds != fold, folds == fold)
    predicted = (outputs[:, is_tested] > 0).astype(int)
    validation = np.transpose([_validation(features, signs, folds, fold) for fold in tested_folds])

    keys = [f"{trial}-{number}" for number in range(len(features))]
    for key, answers, of_folds in zip(keys, predicted, validation.tolist(), strict=True):
        predictions = Predictions("classes", labels[None, is_tested], answers[None])
        kept[key] = StoredPredictions(predictions, *((None, folds, of_folds) if by_folds else ()))
    depths, heads = np.divmod(np.arange(len(features)), n_heads)
    table = pl.DataFrame({"layer_index": depths + 2, "head": heads, "probe_key": keys})
    return table.with_columns(
        layer=pl.format("{}.heads.{}", "layer_index", "head"),
        last_layer=pl.format(f"{n_depths + 1}.heads.{{}}", "head"),
        score=pl.Series((predicted == labels[is_tested]).mean(1)),
        val_score=pl.Series(validation.mean(1)),
        folds=pl.lit(N_FOLDS if by_folds else None, pl.Int64),
        n_test=is_tested.sum(),
        n_features=width,
        n_classes=2,
        backbone=pl.lit(f"net{trial}"),
        dataset=pl.lit("pets"),
        part=pl.lit("head"),
        task=pl.lit("classes"),
        score_name=pl.lit("accuracy"),
        store=pl.lit("."),
    )

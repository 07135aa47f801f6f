"""A probe's predictions for its test rows, as its entry in the store holds them."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tunnelprobe.files import PathLike
from tunnelprobe.probes.store import Arrays, Record, Store, read_entry
from tunnelprobe.scores import SCORES, Array, Predictions

_ALWAYS_WHOLE = 10  # classes; of more, each row's five best are kept
_WHOLE_IF_RANKED = 200  # classes, where the score needs them all
_FLOAT32_UP_TO = 200  # labels; the losses of more are float16. Rounded scores would tie, and rank otherwise


@dataclass(frozen=True)
class Kept:
    """`groups` and `folds` number each test row's own from 0, where the probe had any."""

    predictions: Predictions
    groups: Array | None = None
    folds: Array | None = None
    fold_val_scores: list[float | None] | None = None  # each found without that fold's rows
    fold_val_losses: list[float | None] | None = None
    folds_on_one_scale: bool = True  # if not, a row's rank depends on its fold's penalty


def keeps_every_score(n_classes: int, score: str) -> bool:
    """Return whether a row's score for each class is kept. If not, its best five are."""
    return n_classes <= (_WHOLE_IF_RANKED if SCORES[score].needs == "scores" else _ALWAYS_WHOLE)


def to_arrays(
    task: str, predictions: Arrays, groups: Array | None, folds: Array | None, numbering: Array | None
) -> Arrays:
    """Return an entry's arrays. `numbering` gives the cache's own number for each class."""
    arrays = dict(predictions)
    if task == "multilabel":
        for name in ("labels", "predicted"):
            arrays[name] = arrays[name].astype(np.int8)
        if "losses" in arrays and len(arrays["labels"]) > _FLOAT32_UP_TO:
            arrays["losses"] = arrays["losses"].astype(np.float16)
    else:
        for name in arrays.keys() & {"labels", "predicted", "losses", "in_top5"}:
            arrays[name] = arrays[name][0]
    if task == "classes":
        renumbered = numbering is not None and numbering[-1] != len(numbering) - 1
        for name in arrays.keys() & {"labels", "predicted", "top_classes"}:
            classes = numbering[arrays[name]] if numbering is not None and renumbered else arrays[name]
            arrays[name] = classes.astype(np.int32)
    optional = {"groups": groups, "folds": folds, "numbering": numbering}
    return arrays | {name: array for name, array in optional.items() if array is not None}


def _from_arrays(arrays: Arrays, record: Record) -> Kept:
    names = arrays.keys() & {"labels", "predicted", "scores", "losses", "in_top5"}
    found = Predictions(
        record.get("task", "classes"), **{name: np.atleast_2d(arrays[name]) for name in names}
    )
    if "numbering" in arrays:
        place = arrays["numbering"].searchsorted
        found = replace(found, labels=place(found.labels), predicted=place(found.predicted))
    return Kept(
        found,
        groups=arrays.get("groups"),
        folds=arrays.get("folds"),
        fold_val_scores=record.get("fold_val_scores"),
        fold_val_losses=record.get("fold_val_losses"),
        folds_on_one_scale=record.get("folds_on_one_scale", "folds" not in arrays),
    )


def read_kept(folder: PathLike, probe_key: str) -> Kept | None:
    """None if it is missing or damaged. Those of the first release have only `labels` and `predicted`."""
    store = Store(Path(folder))
    entry = read_entry(store.path("results", probe_key)) if store.check_version() else None
    return None if entry is None else _from_arrays(*entry)

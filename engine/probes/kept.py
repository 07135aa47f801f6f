"""A probe's predictions for its test rows, as its entry in the store holds them."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tunnelprobe.files import PathLike
from tunnelprobe.probes.store import Arrays, Record, Store, read_entry
from tunnelprobe.scores import SCORES, Array, Predictions

_ALWAYS_WHOLE = 10  # classes; of more, each row's five best are kept
_WHOLE_IF_RANKED = 200  # classes, where the score needs them all
_FLOAT32_UP_TO = 200  # labels


@dataclass(frozen=True)
class Kept:
    """`groups` and `folds` number each test row's own from 0, where the probe had any."""

    predictions: Predictions
    groups: Array | None = None
    folds: Array | None = None
    fold_val_scores: list[float | None] | None = None  # each found without that fold's rows


def to_arrays(kept: Kept, score: str, numbering: Array | None) -> Arrays:
    """`numbering` gives the cache's own number for each class."""
    found = kept.predictions
    named = vars(found) | {"task": None, "groups": kept.groups, "folds": kept.folds}
    arrays = {name: array for name, array in named.items() if array is not None}
    if found.task == "multilabel":
        arrays |= {name: arrays[name].astype(np.int8) for name in ("labels", "predicted")}
        if len(found.labels) > _FLOAT32_UP_TO:
            arrays |= {
                n: a.clip(-6e4, 6e4).astype(np.float16) for n, a in arrays.items() if a.dtype.kind == "f"
            }
        return arrays
    arrays |= {
        name: arrays[name][0] for name in ("labels", "predicted", "losses", "in_top5") if name in arrays
    }
    if found.scores is None:
        return arrays
    if len(found.scores) > (_WHOLE_IF_RANKED if SCORES[score].needs == "scores" else _ALWAYS_WHOLE):
        by_row = np.ascontiguousarray(arrays.pop("scores").T)
        top = np.argpartition(by_row, -5)[:, -5:]
        arrays |= {"top_classes": top.T, "top_scores": np.take_along_axis(by_row, top, 1).T}
    if numbering is not None:
        arrays["numbering"] = numbering
    for name in arrays.keys() & {"labels", "predicted", "top_classes"}:
        arrays[name] = (arrays[name] if numbering is None else numbering[arrays[name]]).astype(np.int32)
    return arrays


def _from_arrays(arrays: Arrays, record: Record) -> Kept:
    names = arrays.keys() & {"labels", "predicted", "scores", "losses", "in_top5"}
    found = Predictions(
        record.get("task", "classes"), **{name: np.atleast_2d(arrays[name]) for name in names}
    )
    if "numbering" in arrays:
        place = arrays["numbering"].searchsorted
        found = replace(found, labels=place(found.labels), predicted=place(found.predicted))
    return Kept(found, arrays.get("groups"), arrays.get("folds"), record.get("fold_val_scores"))


def read_kept(folder: PathLike, probe_key: str) -> Kept | None:
    """None if it is missing or damaged. Those of the first release have only `labels` and `predicted`."""
    store = Store(Path(folder))
    entry = read_entry(store.path("results", probe_key)) if store.check_version() else None
    return None if entry is None else _from_arrays(*entry)

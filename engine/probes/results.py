"""From a batch's solution to each probe's record, and its files in the store."""

from collections.abc import Sequence

import numpy as np

from tunnelprobe.devices import to_host
from tunnelprobe.errors import InputError
from tunnelprobe.probes.scoring import Solution
from tunnelprobe.probes.settings import NeighborOptions
from tunnelprobe.probes.store import Record
from tunnelprobe.probes.tasks import Task


def keep_results(
    tasks: Sequence[Task], solution: Solution, seconds: float, export: bool
) -> dict[str, Record]:
    test, raw = solution.test, solution.affine.on_raw_features() if export and solution.affine else ()
    predicted, in_top5, finite, *exported = to_host(test.predicted, test.in_top5, test.finite.all(), *raw)
    if not finite:
        raise InputError("A probe's scores overflowed. Rescale the features, or lower --learning-rate.")
    records = {}
    for index, task in enumerate(tasks):
        labelling = task.layer.labelling
        labels = labelling.labels["test"]
        correct, counts = predicted[index] == labels, np.bincount(labels)
        few_votes = isinstance(task.options, NeighborOptions) and task.options.neighbors < 5
        records[task.key] = record = {name: values[index] for name, values in solution.columns.items()} | {
            "accuracy": float(correct.mean()),
            "top5": float(in_top5[index].mean()) if len(labelling.classes) > 5 and not few_votes else None,
            "balanced_accuracy": float(
                np.mean(np.bincount(labels, correct)[counts > 0] / counts[counts > 0])
            ),
            "seconds": seconds,
        }
        if task.store is None:
            continue
        if exported:
            weight, bias = (one.reshape(len(tasks), -1, *one.shape[2:])[index] for one in exported)
            task.store.write(
                "probes", task.key, {"weight": weight, "bias": bias}, {"classes": labelling.classes}
            )
        numbering = labelling.stored_labels.astype(np.int32)
        arrays = {"predicted": numbering[predicted[index]], "labels": numbering[labels]}
        task.store.write("results", task.key, arrays, record)
    return records

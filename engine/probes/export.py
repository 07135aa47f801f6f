"""Loading an exported probe as a plain torch layer."""

from pathlib import Path

import polars as pl
import torch

from tunnelprobe.errors import InputError, suggest
from tunnelprobe.files import PathLike
from tunnelprobe.probes.store import Store, read_entry, store_beside
from tunnelprobe.tables import read_table

_NAMES = ("backbone", "dataset", "layer", "solver")


def _only_row(table: pl.DataFrame, wanted: dict[str, str | int | None]) -> dict[str, object]:
    for column, value in wanted.items():
        if value is not None:
            known = table[column].cast(pl.String).fill_null("all")
            table = table.filter(known == str(value))
            if table.is_empty():
                hint = suggest(str(value), known.unique(maintain_order=True))
                raise InputError(f'No probe has {column} "{value}". {hint}')
    if table.height != 1:
        differing = [column for column in wanted if table[column].n_unique() > 1]
        raise InputError(
            f"{table.height} probes match. Choose one by {' and '.join(differing) or 'its row'}."
        )
    return table.row(0, named=True)


def load_probe(
    probes: PathLike | pl.DataFrame,
    *,
    layer: str | int | None = None,
    dataset: str | None = None,
    backbone: str | None = None,
    solver: str | None = None,
    shots: int | str | None = None,
    seed: int | None = None,
    target: str | None = None,
    dtype: torch.dtype = torch.float32,
) -> torch.nn.Linear:
    """A probe that `fit` exported, as a layer on raw pooled features: the standardisation is folded in.

    `probes` is the table, with enough of the other arguments to leave one row, or an exported file itself.
    `layer` is a name, or a `layer_index`.
    The layer's `classes` attribute names its outputs: a logit for each class or label, or a regression's
    one value, as its `task` tells. Use float64 if a feature's mean dwarfs its spread.
    """
    if not isinstance(probes, pl.DataFrame) and Path(probes).suffix == ".safetensors":
        places = [Path(probes)]
    else:
        wanted = {"backbone": backbone, "dataset": dataset, "solver": solver, "shots": shots, "seed": seed}
        wanted["layer_index" if isinstance(layer, int) else "layer"] = layer
        text = (*_NAMES, "probe_key", "store")
        table = read_table(
            probes, required=(*text, "layer_index", "shots", "seed"), text_columns=(*text, "target")
        )
        if "score_name" in table:  # a probe that was also tested on other datasets has a row for each
            own = table.filter(pl.col("test_on").is_null())
            table, wanted["target"] = own if own.height else table, target
        row = _only_row(table, wanted)
        folders = [] if isinstance(probes, pl.DataFrame) else [store_beside(probes)]
        folders += [Path(str(row["store"]))] if row["store"] else []
        stores = [store for store in map(Store, folders) if store.check_version()]
        places = [store.path("probes", str(row["probe_key"])) for store in stores]
    entry = next(filter(None, map(read_entry, places)), None)
    if entry is None or "weight" not in entry[0]:
        raise InputError(
            "That probe was not exported, or its file is damaged. Run fit with --out and --export."
        )
    arrays, record = entry
    n_classes, width = arrays["weight"].shape
    linear: torch.nn.Linear = torch.nn.utils.skip_init(torch.nn.Linear, width, n_classes, dtype=dtype)
    linear.load_state_dict({name: torch.from_numpy(array) for name, array in arrays.items()})
    linear.classes, linear.task = record["classes"], record.get("task", "classes")
    return linear

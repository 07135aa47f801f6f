"""The columns that came with a split's rows, such as a manifest's. They are in no fingerprint.

They are text, in the attributes of the split's group `columns`, beside the sample ids that they belong to.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from tunnelprobe.cache.layout import METADATA, REPAIR, read_attributes, write_group
from tunnelprobe.data.columns import as_text
from tunnelprobe.errors import CacheError, InputError
from tunnelprobe.files import fingerprint

_GROUP = "columns"


def write_columns(split: Path, sample_ids: Sequence[str], columns: pl.DataFrame | None) -> None:
    if columns is not None and columns.width:
        content = [list(sample_ids), columns.columns, [column.to_list() for column in columns]]
        named = dict(zip(("sample_ids", "names", "values"), content, strict=True))
        write_group(split / _GROUP, named | {"checksum": fingerprint(content)})
    elif (split / _GROUP).exists():
        (split / _GROUP / METADATA).unlink(missing_ok=True)
        (split / _GROUP).rmdir()


def read_columns(split: Path, ids: Callable[[], list[str]]) -> dict[str, pl.Series]:
    """Each column for the rows with these ids, in their order."""
    if not (split / _GROUP).exists():
        return {}
    stored = read_attributes(split / _GROUP) or {}
    sample_ids, names, values = content = [stored.get(key, []) for key in ("sample_ids", "names", "values")]
    places, wanted = {one: place for place, one in enumerate(sample_ids)}, ids()
    if stored.get("checksum") != fingerprint(content) or not all(one in places for one in wanted):
        raise CacheError(f"{split / _GROUP / METADATA} is missing or damaged. {REPAIR}")
    rows = np.array([places[one] for one in wanted])
    return {
        name: pl.Series(name, own, pl.String).gather(rows) for name, own in zip(names, values, strict=True)
    }


def array_columns(arrays: Mapping[str, Any], n_rows: int, where: str) -> pl.DataFrame:
    """Arrays as columns of text. One of rows × k values gives the columns NAME_0 to NAME_k-1."""
    columns = []
    for name, given in arrays.items():
        values = given.detach().cpu() if hasattr(given, "detach") else given
        if hasattr(values, "__array__") and not isinstance(values, pl.Series):
            values = np.asanyarray(values)  # a masked cell becomes None
            values = (
                np.char.decode(values, "utf-8", "backslashreplace") if values.dtype.kind == "S" else values
            )
            values = values.tolist()
        if not hasattr(values, "__len__") or len(values) != n_rows:
            raise InputError(f'{where}: "{name}" must have a value for each of the {n_rows:,} rows.')
        cells = [None if isinstance(cell, float) and np.isnan(cell) else cell for cell in values]
        column = pl.Series(str(name), cells, strict=False)
        # Lists that differ in length, or that hold names, are each a row's labels.
        is_numbers = isinstance(column.dtype, pl.List) and column.dtype.inner != pl.String
        is_ragged = is_numbers and column.list.len().n_unique() > 1
        if is_ragged and not column.explode().dtype.is_integer():
            raise InputError(f'{where}: the rows of "{name}" differ in length. Give each as many numbers.')
        if is_numbers and not is_ragged:
            columns += [column.list.get(n).alias(f"{name}_{n}") for n in range(column.list.len()[0])]
        else:
            columns.append(column)
    return as_text(pl.DataFrame({column.name: column for column in columns}))

"""Targets that come as pandas objects, whose index may hold the rows' ids. pandas is never imported."""

from collections.abc import Collection, Mapping
from typing import Any

from tunnelprobe.errors import Flag, InputError
from tunnelprobe.tables import column_key

ID_COLUMNS = ("sample_id", "path")
KEY_COLUMNS = (*ID_COLUMNS, "split", "dataset")


def without_pandas(given: Any, splits: Collection[str], *, are_numbered: bool) -> Any:
    """Return `targets` with each frame or series as a mapping of lists, and its ids as a column.

    `are_numbered` says that the cache's ids are only the rows' places, as an import's are.
    """
    if isinstance(given, Mapping) and given.keys() & set(splits):
        # The features of an import came split by split too, and lost their index on the way.
        return {split: _plain(part, by_position=are_numbered) for split, part in given.items()}
    return _plain(given, are_numbered=are_numbered)


def _is_pandas(value: Any) -> bool:
    return hasattr(value, "iloc")


def _plain(given: Any, *, by_position: bool = False, are_numbered: bool = False) -> Any:
    if _is_pandas(given) and given.ndim == 1:
        columns = {given.name if isinstance(given.name, str) else "target": given}
    elif _is_pandas(given):
        columns = {name if isinstance(name, str) else f"target_{name}": one for name, one in given.items()}
    elif isinstance(given, Mapping):
        columns = dict(given)
    else:
        return given
    indexes = [column.index for column in columns.values() if _is_pandas(column)]
    if not indexes:
        return given
    if not all(index.equals(indexes[0]) for index in indexes):
        raise InputError(Flag("targets"), " has series whose indexes differ. Join them in one frame.")

    index = indexes[0]
    levels = {name: index.get_level_values(name).to_series() for name in index.names if _is_key(name)}
    plain = {
        column_key(name) if _is_key(name) else name: _values(column)
        for name, column in (levels | columns).items()
    }
    if by_position or plain.keys() & set(ID_COLUMNS) or _is_default(index):
        return plain
    if are_numbered or index.nlevels > 1 or (index.name is None and index.dtype.kind in "iuf"):
        raise InputError(
            Flag("targets"),
            f" has an index that begins with {index[0]}, and may or may not hold the rows' ids. To join by "
            'it, give .rename_axis("sample_id"). To join by position, give .reset_index(drop=True).',
        )
    return plain | {"sample_id": index.tolist()}


def _is_key(name: object) -> bool:
    return isinstance(name, str) and column_key(name) in KEY_COLUMNS


def _is_default(index: Any) -> bool:
    return index.name is None and index.tolist() == list(range(len(index)))


def _values(column: Any) -> Any:
    if not _is_pandas(column) or column.ndim > 1:
        return column
    return [
        None if is_empty else value for value, is_empty in zip(column.tolist(), column.isna(), strict=True)
    ]

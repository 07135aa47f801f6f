"""A table's columns as text, which is how they are kept, and which of them an option names."""

import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

import polars as pl

from tunnelprobe.data.options import SourceOptions
from tunnelprobe.errors import InputError, TunnelprobeWarning
from tunnelprobe.progress import without_notes
from tunnelprobe.tables import column_key, read_table

COLUMN_OPTIONS = ("input_column", "label_column", "group")


def read_cells(path: Path, known: Sequence[str]) -> pl.DataFrame:
    """Every column as it was typed. A row that has the `known` names is the header."""
    if path.suffix.lower() == ".jsonl":
        try:
            with path.open("rb") as file:
                return as_text(read_table(pl.read_ndjson(file, infer_schema_length=None)))
        except (pl.exceptions.PolarsError, InputError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{path} cannot be read ({cause}). Write one JSON object a line.") from error
    if path.suffix.lower() in (".parquet", ".pq"):
        return as_text(read_table(path, optional=known))
    with warnings.catch_warnings(action="ignore", category=TunnelprobeWarning):  # about numbers
        table = read_table(path, text_columns=known)
    if set(table.columns) <= set(known):
        return table
    with without_notes():  # now that all of their names are known
        return read_table(path, text_columns=table.columns)


def as_text(table: pl.DataFrame) -> pl.DataFrame:
    """Typed columns as a CSV file would have them, less bytes, and nesting other than lists of names."""
    return pl.DataFrame([text for column in table if (text := _text(column)) is not None])


def _text(column: pl.Series) -> pl.Series | None:
    if isinstance(column.dtype, pl.List) and column.dtype.inner in (pl.String, pl.Categorical, pl.Enum):
        column = column.cast(pl.List(pl.String)).list.join("|")
    elif column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object):
        return None
    elif column.dtype.is_float():  # the point tells a measurement from a class's number
        column = column.fill_nan(None).cast(pl.String).str.replace(r"^(-?[0-9]+)e", "${1}.0e")
    elif column.dtype == pl.Duration:
        column = column.dt.to_string()
    return column.cast(pl.String).replace("", None)


def find_column(columns: Sequence[str], *names: str | None) -> str | None:
    """The column that has the first of these names; failing that, in another case or spacing."""
    spellings = {column_key(column): column for column in columns}
    exact = [name for name in names if name in columns]
    return next(filter(None, [*exact, *(spellings.get(column_key(name)) for name in names if name)]), None)


def named_columns(columns: Sequence[str], options: SourceOptions) -> Mapping[str, str]:
    """For each option that names one of these columns, that column."""
    found = {option: find_column(columns, getattr(options, option)) for option in COLUMN_OPTIONS}
    return {option: column for option, column in found.items() if column}


def words_of(name: str) -> list[str]:
    """`PatientID`, `patient_id` and `Patient ID` are the same two words."""
    return re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())

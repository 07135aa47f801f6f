"""Texts that lie in the cells of a table."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from tunnelprobe.data.arrays import numbered_part
from tunnelprobe.data.columns import find_column, header_advice, named_columns
from tunnelprobe.data.dataset import Listing, RawImage
from tunnelprobe.data.given_splits import split_by_columns
from tunnelprobe.data.labels import labels_of
from tunnelprobe.data.modalities import MODALITIES, TEXT, mismatch
from tunnelprobe.data.options import SourceRequest
from tunnelprobe.errors import Flag, InputError, some_of, suggest
from tunnelprobe.files import fingerprint, printable

FILE_COLUMNS = ("path", "file_name")


@dataclass(frozen=True, eq=False)
class TableTexts:
    path: Path
    cells: pl.Series

    def read(self, index: int) -> RawImage:
        return self.cells[index] or ""

    def locate(self, index: int) -> str:
        return f"data row {index + 1} of {printable(self.path)}"

    def sizes(self, indices: Sequence[int]) -> list[int]:
        return self.cells.str.len_bytes().gather(list(indices)).fill_null(0).to_list()

    def stamp(self, indices: Sequence[int]) -> str:
        return fingerprint(self.cells.gather(list(indices)).to_list())


def text_column(head: pl.DataFrame, path: Path, options: SourceRequest) -> str | None:
    """The column of a table that holds the texts themselves. None if it names files of them."""
    names = head.columns
    column = find_column(names, options.input_column, *TEXT.keys, *FILE_COLUMNS)
    if column is None:
        if (wanted := options.input_column) is not None:
            problem = f" {wanted}: {path} has no such column. {suggest(wanted, names)}"
            raise InputError(Flag("input_column"), problem, *header_advice(head, path))
        found = mismatch(filter(None, head.row(0)), TEXT) if head.height else ""
        if not found and (advice := header_advice(head, path)):
            first_row = some_of([name[:40] for name in names], 4)
            raise InputError(f"{path} has no column text, and seems to have no header: {first_row}.", *advice)
        raise InputError(
            f"{path} has no column text. {found}Give ", Flag("input_column"),
            f" the one of {some_of(names)} that holds the texts.",
        )  # fmt: skip
    cells = head[column].drop_nulls().head(100).str.strip_chars().to_list()
    files = [cell for cell in cells if any(one.names_file(cell) for one in MODALITIES.values())]
    # The names of files, taken for texts, would give their labels away.
    if len(files) > 0.9 * len(cells) and not any("://" in file for file in files):
        if found := mismatch(files, TEXT):
            raise InputError(f"{path}: the column {column} holds no texts. {found}Give a model for them.")
        return None
    return None if column != find_column(names, options.input_column, *TEXT.keys) else column


def list_texts(table: pl.DataFrame, column: str, path: Path, prefix: str, options: SourceRequest) -> Listing:
    """A row's id is `prefix` and its number. The texts are not among the columns that are kept."""
    named = named_columns(table.columns, options)
    label = named.get("label_column") or find_column(table.columns, "label")
    if label == column:
        raise InputError(
            Flag("label_column"), f" {label} is the column of texts. Name that of their classes."
        )
    rest = pl.DataFrame([cells for cells in table if cells.name != column])
    texts, names = TableTexts(path, table[column]), labels_of(table, label)
    whole = numbered_part(texts, prefix, names, rest if rest.width else None, path.name)
    listing = split_by_columns("manifest", whole, path, [label])
    return replace(listing, label_column=label, followed=frozenset(named))

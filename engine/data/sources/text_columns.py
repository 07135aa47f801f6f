"""The inputs of a table of texts: which columns hold them, and how a row's cells become one input.

One column holds texts or chats. Two, named as `A,B`, hold pairs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import polars as pl

from tunnelprobe.data.columns import FILE_COLUMNS, find_column, header_advice, no_such_input_column
from tunnelprobe.data.dataset import RawInput
from tunnelprobe.data.modalities import CHAT_KEYS, MODALITIES, TEXT, describe_mismatch
from tunnelprobe.data.options import SourceRequest, halves_of
from tunnelprobe.data.text_inputs import (
    Chat,
    TextInput,
    TextPair,
    as_written,
    pair_of,
    read_chat,
    spells_messages,
    spells_objects,
)
from tunnelprobe.errors import Flag, InputError, some_of
from tunnelprobe.files import fingerprint, printable

TEXT_SAMPLE_ROWS = 100  # so many cells are looked at to tell texts from chats, and from the names of files

_SHARE_OF_FILE_NAMES = 0.9  # a column with more than this share of file names holds no texts


@dataclass(frozen=True)
class TextColumns:
    """The one or two columns that hold a table's inputs."""

    names: tuple[str, ...]
    of_chats: frozenset[str] = frozenset()  # those in which a cell that is no chat is a damaged one

    def input_of(self, cells: Sequence[Any]) -> TextInput:
        """Return the input in a row's cells, one for each name. Raise OSError for a malformed chat."""
        values: list[str | Chat] = []
        for name, cell in zip(self.names, cells, strict=True):
            is_chat = name in self.of_chats or not isinstance(cell, str | None) or spells_messages(cell or "")
            values.append(read_chat(cell) if is_chat else cell or "")
        return values[0] if len(values) == 1 else pair_of(*values)


class TableTexts:
    """The `RawInputs` for texts, pairs or chats that are the cells of a table."""

    def __init__(self, path: Path, table: pl.DataFrame, columns: TextColumns) -> None:
        self._path = path
        self._columns = columns
        self._cells = [table[name] for name in columns.names]

    def read(self, index: int) -> RawInput:
        return self._columns.input_of([column[index] for column in self._cells])

    def locate(self, index: int) -> str:
        return f"data row {index + 1} of {printable(self._path)}"

    def sizes(self, indices: Sequence[int]) -> list[int]:
        if self._columns.of_chats:
            return [0] * len(indices)  # cells of other sizes may spell the same chat
        sizes = [column.str.len_bytes().gather(list(indices)).fill_null(0) for column in self._cells]
        return sum(sizes[1:], sizes[0]).to_list()

    def stamp(self, indices: Sequence[int]) -> str:
        cells = []
        for column in self._cells:
            cells += column.gather(list(indices)).to_list()
        return fingerprint(cells)

    def as_written(self) -> list[str]:
        """Return each row's cell, or its two cells as a list in JSON."""
        columns = [column.fill_null("").to_list() for column in self._cells]
        if len(columns) == 1:
            return columns[0]
        return [as_written(TextPair(*cells)) for cells in zip(*columns, strict=True)]


def find_text_columns(table: pl.DataFrame, path: Path, options: SourceRequest) -> TextColumns | None:
    """Return the columns that hold the inputs themselves, or None if the table names files of them.

    The first `TEXT_SAMPLE_ROWS` rows of the table are enough.
    """
    named = columns_named_by(options.input_column, table.columns)
    # A usual column stands in for one that is named and absent, since the option may be for another dataset.
    names = named or tuple(filter(None, [_usual_column(table, options)]))
    if options.input_column is not None and not named and (not names or "," in options.input_column):
        raise no_such_input_column(table, options.input_column, path)
    if not names:
        raise _no_text_column(table, path)

    for name in names:
        if _names_files(table[name], path):
            if len(names) == 1:
                return None
            raise InputError(
                Flag("input_column"),
                f" {options.input_column}: the column {name} of {path} names files. The two texts of a pair "
                "must be in the table itself.",
            )
    if not named and names[0] == find_column(table.columns, *FILE_COLUMNS):
        return None
    return TextColumns(names, frozenset(name for name in names if _holds_chats(table[name], options)))


def columns_named_by(input_column: str | None, columns: Sequence[str]) -> tuple[str, ...]:
    """Return the column of that name or, if there is none, the two that it names as A,B, or else nothing."""
    if input_column is None:
        return ()
    if column := find_column(columns, input_column):
        return (column,)
    for first_name, second_name in halves_of(input_column):
        first = find_column(columns, first_name)
        second = find_column(columns, second_name)
        if first and second:
            return (first, second)
    return ()


def is_column_of_chats(column: pl.Series, options: SourceRequest) -> bool:
    """Return whether a column has a usual name for chats, and holds them."""
    return find_column([column.name], *CHAT_KEYS) is not None and _holds_chats(column, options)


def _holds_chats(column: pl.Series, options: SourceRequest) -> bool:
    """Return whether most of a column's first cells are messages.

    Where chats are expected, any objects count. Those with other keys are then refused, and not read as text.
    """
    expects_chats = options.modality.prefers_chats or find_column([column.name], *CHAT_KEYS)
    looks_like_chat = spells_objects if expects_chats else spells_messages
    cells = column.drop_nulls().head(TEXT_SAMPLE_ROWS)
    return 2 * sum(map(looks_like_chat, cells)) > len(cells)


def _usual_column(table: pl.DataFrame, options: SourceRequest) -> str | None:
    """Return the column with a usual name for inputs. Chats come first only under a chat template."""
    of_chats = next((column.name for column in table if is_column_of_chats(column, options)), None)
    of_texts = find_column(table.columns, *TEXT.keys, *FILE_COLUMNS)
    return (of_chats or of_texts) if options.modality.prefers_chats else (of_texts or of_chats)


def _names_files(column: pl.Series, path: Path) -> bool:
    """Return whether a column's cells are the names of files. Raise InputError if those hold no texts."""
    cells = column.drop_nulls().head(TEXT_SAMPLE_ROWS).str.strip_chars().to_list()
    files = list(filter(_is_file_name, cells))
    # The names of files, taken for texts, would give their labels away. URLs may well be the texts.
    if len(files) <= _SHARE_OF_FILE_NAMES * len(cells) or any("://" in file for file in files):
        return False
    if other_modality := describe_mismatch(files, TEXT):
        raise InputError(
            f"{path}: the column {column.name} holds no texts. {other_modality}Give a model for them."
        )
    return True


def _is_file_name(cell: str) -> bool:
    return any(modality.names_file(cell) for modality in MODALITIES.values())


def _no_text_column(table: pl.DataFrame, path: Path) -> InputError:
    """Return the error for a table that has no column of texts, with its likeliest cause."""
    other_modality = describe_mismatch(filter(None, table.row(0)), TEXT) if table.height else ""
    advice = header_advice(table, path)
    if advice and not other_modality:
        first_row = some_of([name[:40] for name in table.columns], 4)
        return InputError(f"{path} has no column text, and seems to have no header: {first_row}.", *advice)
    return InputError(
        f"{path} has no column text. {other_modality}Give ",
        Flag("input_column"),
        f" the one of {some_of(table.columns)} that holds the texts, or two as A,B for pairs.",
    )

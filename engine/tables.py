"""The one reader and writer of tables: Parquet, and CSV as people and spreadsheets save it.

LaTeX and Markdown are written for people, and never read back.
"""

import csv
import io
import re
import unicodedata
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import polars as pl

from tunnelprobe.cells import escape_formulas, infer_types, unescape_formulas
from tunnelprobe.columns import WRITERS, writer_of
from tunnelprobe.errors import Flag, InputError, suggest
from tunnelprobe.files import PathLike, decode_text, replacing, spare_inputs
from tunnelprobe.progress import without_notes
from tunnelprobe.sheets import as_sheet
from tunnelprobe.sizes import format_size
from tunnelprobe.typesetting import SUFFIXES, signed_by, typeset

TableSource = PathLike | pl.DataFrame

MAX_BYTES = 2_000_000_000
MAX_CELLS = 200_000_000
MAX_COLUMNS = 10_000

_PARQUET = (".parquet", ".pq")
_SEPARATORS = ",;\t|"
_HEAD_ROWS, _HEAD_CHARACTERS = 100, 1_000_000  # the header is looked for within these
_BATCH_CELLS = 200_000


def read_table(
    source: TableSource,
    *,
    required: Sequence[str] = (),
    optional: Sequence[str] = (),
    text_columns: Sequence[str] = (),
) -> pl.DataFrame:
    """Read a table with at least one row.

    The columns named here are found whatever their case and spacing, and come back spelled as given.
    `text_columns` need not be present; they stay strings, such as "007". Empty cells are null.
    """
    where = describe(source)
    wanted = list(dict.fromkeys([*required, *optional, *text_columns]))
    separator = None
    if isinstance(source, pl.DataFrame):
        table = source
    elif not isinstance(source, str) and not hasattr(source, "__fspath__"):
        raise InputError(f"a {type(source).__name__} is not a table. Give a file name or a Polars frame.")
    elif _is_parquet(path := Path(source).expanduser()):
        table = _read_parquet(path)
    else:
        table, separator = _read_text(path, wanted)

    table = table.rename(_spellings(table.columns, wanted, where))
    for name in required:
        if name not in table.columns:
            raise InputError(f'{where} has no column "{name}". {suggest(name, table.columns)}')
    if table.is_empty():
        raise InputError(f"{where} has a header but no rows. Check that it was written in full.")
    text = [name for name in text_columns if name in table.columns]
    if separator is not None:
        return infer_types(table, keep=text, separator=separator, where=where)
    for name in text:
        if table.schema[name].is_nested() or table.schema[name] in (pl.Binary, pl.Object):
            raise InputError(f'{where}: the column "{name}" holds {table.schema[name]}. It must hold text.')
    return table.with_columns(table[name].cast(pl.String) for name in text)


def describe(source: TableSource) -> str:
    """What an error message calls a table."""
    return "the table" if isinstance(source, pl.DataFrame) else str(source)


def column_key(name: str) -> str:
    """What two spellings of one column name have in common."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).casefold().strip())


def check_table_path(path: PathLike) -> Path:
    """Refuse a path that `write_table` could not use, before any long work."""
    path = Path(path).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a folder. Name a file, such as {path / 'table.csv'}.")
    if path.suffix.lower() not in (".csv", ".tsv", *_PARQUET, *SUFFIXES):
        raise InputError(
            f"{path}: a table's format follows its suffix. End the name in .csv or .parquet or, for a "
            "document, in .tex or .md."
        )
    parent = next(folder for folder in path.absolute().parents if folder.exists())
    if not parent.is_dir():
        raise InputError(f"{path} cannot be written, since {parent} is a file. Choose another place.")
    return path


def check_output(out: PathLike | None, command: str, inputs: Iterable[object] = ()) -> None:
    """Before any work: a command may replace a table of its own kind, unless it is an input."""
    if out is None:
        return
    path = check_table_path(out)
    spare_inputs(path, inputs)
    if command == "fit" and path.suffix.lower() in SUFFIXES:
        raise InputError(
            Flag("out"),
            f" {path}: other commands read this table, so end its name in .csv or .parquet. For a document, "
            f"save the table of `rank` or `metrics` as {path.suffix}.",
        )
    if path.is_file() and _is_foreign(path, command):
        problem = f" {path} exists and is not a table from {command}. Choose another name, or remove it."
        raise InputError(Flag("out"), problem)


def _is_foreign(path: Path, command: str) -> bool:
    if path.suffix.lower() in SUFFIXES:
        return path.stat().st_size > 0 and signed_by(path) != command
    try:
        with without_notes(), warnings.catch_warnings(action="ignore"):
            held = read_table(path, optional=list(WRITERS)).columns
    except InputError:
        return False  # no table, such as an empty or damaged file
    return writer_of(held) != command


def write_table(table: pl.DataFrame, path: PathLike, shown: pl.DataFrame | None = None) -> None:
    """Write the format that the suffix names. A crash leaves the old file or the new one.

    LaTeX and Markdown get `shown`, or else the table's main columns.
    """
    path = check_table_path(path)
    # Through a buffer, so that a full disk is an ordinary OSError and not one of Polars' own.
    buffer, suffix = io.BytesIO(), path.suffix.lower()
    if suffix in _PARQUET:
        table.write_parquet(buffer)
    elif suffix in SUFFIXES:
        sheet = as_sheet(table if shown is None else shown)
        buffer.write(typeset(sheet, suffix, writer_of(table.columns) or "").encode())
    else:
        escape_formulas(table).write_csv(buffer, separator="\t" if suffix == ".tsv" else ",")
    with replacing(path) as temporary:
        temporary.write_bytes(buffer.getbuffer())


def _spellings(columns: list[str], wanted: list[str], where: str) -> dict[str, str]:
    renames: dict[str, str] = {}
    others = defaultdict(list)
    for column in sorted(set(columns) - set(wanted)):
        others[column_key(column)].append(column)
    for name in wanted:
        found = [] if name in columns else others[column_key(name)]
        if len(found) > 1:
            raise InputError(f'{where}: both "{found[0]}" and "{found[1]}" could be "{name}". Rename one.')
        if found:
            renames.setdefault(found[0], name)
    return renames


def _is_parquet(path: Path) -> bool:
    if path.is_dir():
        hint = " For a cache, run `fit` first and name its table." if path.suffix == ".zarr" else ""
        raise InputError(f"{path} is a folder, not a table. Name a .csv or .parquet file.{hint}")
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the table's path.")
    if path.suffix.lower() in SUFFIXES and (command := signed_by(path)):
        raise InputError(f"{path} holds a few rounded columns, for people. Save a .csv from `{command}` too.")
    if path.stat().st_size > MAX_BYTES:
        raise _too_large(path, format_size(MAX_BYTES))
    return path.suffix.lower() in _PARQUET


def _too_large(path: Path, limit: str) -> InputError:
    return InputError(f"{path} is past the limit of {limit} for a table. Split it or drop columns.")


def _check_shape(path: Path, n_rows: int, n_columns: int) -> None:
    if n_columns > MAX_COLUMNS:
        raise _too_large(path, f"{MAX_COLUMNS:,} columns")
    if n_rows * n_columns > MAX_CELLS:
        raise _too_large(path, f"{MAX_CELLS:,} cells")


def _read_parquet(path: Path) -> pl.DataFrame:
    try:
        with path.open("rb") as file:  # Polars takes a path for a glob, and wants it in UTF-8
            scan = pl.scan_parquet(file)
            _check_shape(path, scan.select(pl.len()).collect().item(), len(scan.collect_schema()))
            return scan.collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path} cannot be read as Parquet ({cause}). Write or copy it again.") from error


def _rows(lines: Iterable[str], separator: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row that is neither blank nor a comment, with the number of its last line."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    for row in reader:
        if any(map(str.strip, row)) and not (len(row) == 1 and row[0].startswith(("# ", "```"))):
            yield reader.line_num, row


def _find_header(head: str, wanted: list[str]) -> tuple[str, int] | None:
    """The separator and the header's line: the row with most wanted names, else the first full one."""
    keys = {column_key(name) for name in wanted}
    declared = re.match(r'"?sep=(.)"?\s*\n', head)
    best, best_score = None, (-1, -1, -1)
    for separator in declared[1] if declared and declared[1] in _SEPARATORS else _SEPARATORS:
        try:
            rows = list(islice(_rows(io.StringIO(head), separator, strict=False), bool(declared), _HEAD_ROWS))
        except csv.Error:
            continue
        widths = Counter(len(row) for _, row in rows)
        filled = [sum(bool(cell.strip()) for cell in row) for _, row in rows]
        for (line, row), n_filled in zip(rows, filled, strict=True):
            n_wanted = len(keys & set(map(column_key, row[:MAX_COLUMNS])))
            is_full = n_filled >= max(filled) - 1 and n_filled > 1  # pandas leaves its index unnamed
            score = (n_wanted, is_full * widths[len(row)], is_full * len(row))
            if score > best_score:
                best, best_score = (separator, line), score
    return best


def _read_text(path: Path, wanted: list[str]) -> tuple[pl.DataFrame, str]:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1 if not path.is_file() else -1)  # a pipe has no size
    if len(data) > MAX_BYTES:
        raise _too_large(path, format_size(MAX_BYTES))
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"PAR1\x15")):
        raise InputError(
            f"{path} is a workbook, an archive or misnamed Parquet. Save it as CSV, or name Parquet .parquet."
        )
    text = decode_text(data, path)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # a cell may hold a whole document
    found = _find_header(text[:_HEAD_CHARACTERS], wanted)
    if found is None:
        raise InputError(f"{path} is empty or is not a table. Give a CSV file with a header row.")
    separator, above = found[0], found[1] - 1
    lines = (line[0] for line in re.finditer(r".*\n|.+", text))  # a StringIO takes 4 bytes a character
    return _collect(path, _rows(islice(lines, above, None), separator, strict=True), above), separator


def _collect(path: Path, rows: Iterator[tuple[int, list[str]]], lines_above: int) -> pl.DataFrame:
    line, n_rows, batches = 0, 0, []
    try:
        line, header = next(rows, (0, [""]))
        _check_shape(path, 0, len(header))
        names = [name.strip() for name in header]
        while names and not names[-1]:
            names.pop()
        width = len(names)
        schema = {str(index): pl.String for index in range(width)}
        batch: list[list[str]] = []
        for line, row in rows:
            if len(row) != width:
                if len(row) < width or any(map(str.strip, row[width:])):
                    raise InputError(
                        f"{path}, line {line + lines_above}: {len(row)} cells under a header of {width}. "
                        "Complete or remove the line, and put quotes round any cell that holds a separator."
                    )
                row = row[:width]
            if row != header[:width]:  # files joined end to end repeat their header
                batch.append(row)
            if len(batch) * width >= _BATCH_CELLS:
                n_rows += len(batch)
                _check_shape(path, n_rows, width)
                batches.append(pl.DataFrame(list(zip(*batch, strict=True)), schema=schema, orient="col"))
                batch = []
    except csv.Error as error:
        raise InputError(
            f"{path}, after line {line + lines_above}: {error}. Check the quotes there."
        ) from error
    _check_shape(path, n_rows + len(batch), width)
    batches.append(pl.DataFrame(list(zip(*batch, strict=True)) or None, schema=schema, orient="col"))
    table = pl.concat(batches).select(pl.all().str.strip_chars().str.strip_chars("\0").replace("", None))
    return unescape_formulas(_name_columns(path, table, names))


def _name_columns(path: Path, table: pl.DataFrame, names: list[str]) -> pl.DataFrame:
    for name, count in Counter(names).items():
        if name and count > 1:
            raise InputError(f'{path} has {count} columns called "{name}". Rename or remove all but one.')
    for index, (name, column) in enumerate(zip(names, table, strict=True)):
        if index and not name and column.count():  # an unnamed first column is a row index
            raise InputError(f"{path}: column {index + 1} has values but no name. Name it in the header.")
    return pl.DataFrame([column.alias(name) for name, column in zip(names, table, strict=True) if name])

"""The one reader of tables: Polars frames, Parquet files, and CSV files.

A probes table that is still exactly as `fit` wrote it is read by its schema. Any other CSV file goes through
delimited.py, which finds its header and separator, and then through cells.py, which types its columns.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from tunnelprobe.errors import InputError, suggest
from tunnelprobe.files import PathLike, local_path
from tunnelprobe.tables.cells import infer_types, respell_unclear_numbers, tidy_text, unescape_names
from tunnelprobe.tables.delimited import read_delimited
from tunnelprobe.tables.limits import MAX_BYTES, check_shape, check_size
from tunnelprobe.tables.schemas import PROBE_SCHEMA, column_key
from tunnelprobe.tables.typesetting import SUFFIXES, signed_by

TableSource = PathLike | pl.DataFrame

PARQUET_SUFFIXES = (".parquet", ".pq")

_PROBES_HEADER = ",".join(PROBE_SCHEMA).encode()


def read_table(
    source: TableSource,
    *,
    required: Sequence[str] = (),
    optional: Sequence[str] = (),
    text_columns: Sequence[str] = (),
) -> pl.DataFrame:
    """Return a table with at least one row. Empty cells are null.

    The columns named here are found whatever their case and spacing, and come back spelled as given.
    `text_columns` need not be present. They stay strings, so that "007" keeps its zeros.
    """
    where = describe(source)
    wanted = list(dict.fromkeys([*required, *optional, *text_columns]))
    if isinstance(source, pl.DataFrame):
        return _with_text(_with_names(source, wanted, required, where), text_columns, where)
    if not isinstance(source, str) and not hasattr(source, "__fspath__"):
        raise InputError(f"a {type(source).__name__} is not a table. Give a file name or a Polars frame.")

    path = local_path(source)
    check_table_file(path)
    if path.suffix.lower() in PARQUET_SUFFIXES:
        return _with_text(_with_names(_read_parquet(path), wanted, required, where), text_columns, where)

    content = _read_bytes(path)
    probes = _read_untouched_probes(path, content)
    if probes is not None:
        probes = _with_names(probes, wanted, required, where)
        typed = [*PROBE_SCHEMA, *text_columns]
        probes = infer_types(probes, keep=typed, separator=",", where=where, known_marks=["."])
        return _with_text(probes, text_columns, where)

    table, separator = read_delimited(path, content, wanted)
    table = _with_names(table, wanted, required, where)
    return infer_types(table, keep=text_columns, separator=separator, where=where)


def read_text_table(
    path: Path, known: Sequence[str], *, texts: Sequence[str] = (), column_names: Sequence[str] = ()
) -> pl.DataFrame:
    """Return a CSV or TSV file with every column as text.

    Columns in `known` are optional, match in any case or spacing, and come back spelled as given. Quoted
    cells of the columns `texts` keep their outer spaces. `column_names` serve as the header if the first row
    holds none of them and none of `known`. Unless commas separate the cells, ambiguous numbers such as
    6,096 are rewritten plainly where the table shows what they mean.
    """
    check_table_file(path)
    table, separator = read_delimited(path, _read_bytes(path), known, texts, column_names)
    table = _with_names(table, known, (), str(path))
    return respell_unclear_numbers(table, keep=known, separator=separator, where=str(path))


def describe(source: TableSource) -> str:
    """Return what an error message calls a table."""
    return "the table" if isinstance(source, pl.DataFrame) else str(source)


def check_table_file(path: Path) -> None:
    """Raise InputError if a path holds no table that can be read."""
    if path.is_dir():
        hint = " For a cache, run `fit` first and name its table." if path.suffix == ".zarr" else ""
        raise InputError(f"{path} is a folder, not a table. Name a .csv or .parquet file.{hint}")
    if not path.exists():
        raise InputError(f"{path} does not exist. Check the table's path.")
    command = signed_by(path) if path.suffix.lower() in SUFFIXES else None
    if command:
        raise InputError(f"{path} holds a few rounded columns, for people. Save a .csv from `{command}` too.")
    check_size(path, path.stat().st_size)


def _read_bytes(path: Path) -> bytes:
    """Return the content of a file or of a pipe. A pipe's size shows only as it is read."""
    with path.open("rb") as file:
        content = file.read(-1 if path.is_file() else MAX_BYTES + 1)
    check_size(path, len(content))
    return content


def _read_parquet(path: Path) -> pl.DataFrame:
    """Return a Parquet file's table, once its metadata shows that it is not too large."""
    try:
        with path.open("rb") as file:  # Polars takes a path for a glob, and wants it in UTF-8
            scan = pl.scan_parquet(file)
            n_rows = scan.select(pl.len()).collect().item()
            check_shape(path, n_rows, len(scan.collect_schema()))
            return scan.collect()
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path} cannot be read as Parquet ({cause}). Write or copy it again.") from error


def _read_untouched_probes(path: Path, content: bytes) -> pl.DataFrame | None:
    """Return a probes table that is as `fit` wrote it, with its variables as text, or None for another file.

    Writing the table again must give the same bytes. So a file that was cut short, edited or saved by a
    spreadsheet is left to the reader that knows what to say about it.
    """
    if not content.startswith(_PROBES_HEADER):
        return None
    try:
        table = pl.read_csv(content, infer_schema=False, schema_overrides=PROBE_SCHEMA)
    except pl.exceptions.PolarsError:
        return None
    if table.write_csv().encode() != content or "" in table.columns:
        return None
    check_shape(path, table.height, table.width)
    columns = [tidy_text(column) if column.dtype == pl.String else column for column in table]
    return pl.DataFrame(dict(zip(unescape_names(table.columns), columns, strict=True)))


def _with_names(
    table: pl.DataFrame, wanted: Sequence[str], required: Sequence[str], where: str
) -> pl.DataFrame:
    """Return the table with its `wanted` columns spelled as given. It must have rows, and the `required`."""
    renames = _respellings(table.columns, wanted, where)
    if renames:
        table = table.rename(renames)
    for name in required:
        if name not in table.columns:
            raise InputError(f'{where} has no column "{name}". {suggest(name, table.columns)}')
    if table.is_empty():
        raise InputError(f"{where} has a header but no rows. Check that it was written in full.")
    return table


def _respellings(columns: Sequence[str], wanted: Sequence[str], where: str) -> dict[str, str]:
    """Return the wanted name of each column that spells one in another case or spacing."""
    columns_by_key = defaultdict(list)
    for column in sorted(set(columns) - set(wanted)):
        columns_by_key[column_key(column)].append(column)
    renames: dict[str, str] = {}
    for name in wanted:
        if name in columns:
            continue
        found = columns_by_key[column_key(name)]
        if len(found) > 1:
            raise InputError(f'{where}: both "{found[0]}" and "{found[1]}" could be "{name}". Rename one.')
        if found:
            renames.setdefault(found[0], name)
    return renames


def _with_text(table: pl.DataFrame, text_columns: Sequence[str], where: str) -> pl.DataFrame:
    """Return a typed table with those of the `text_columns` that it has cast to strings."""
    present = [table[name] for name in text_columns if name in table.columns]
    for column in present:
        if column.dtype.is_nested() or column.dtype in (pl.Binary, pl.Object):
            raise InputError(f'{where}: the column "{column.name}" holds {column.dtype}. It must hold text.')
    return table.with_columns(column.cast(pl.String) for column in present)

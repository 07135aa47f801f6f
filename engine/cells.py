"""What the text in a table's cells means: numbers in either decimal style, booleans, and never formulas."""

from collections.abc import Collection

import polars as pl

from tunnelprobe.errors import InputError

_MISSING = ["na", "n/a", "#n/a", "<na>", "nan", "null", "-"]
_FORMULA = r"'*[=+\-@\t\r]"


def _number_pattern(point: str, group: str) -> str:
    whole = rf"(0|[1-9][0-9]*|[1-9][0-9]{{0,2}}([{group} ][0-9]{{3}})+)"  # "007" is a name
    return rf"^[+-]?({whole}([{point}][0-9]*)?|[{point}][0-9]+)([eE][+-]?[0-9]+)?$"


_PLAIN = r"^[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?$"
_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


def _tidy(column: pl.Series) -> pl.Series:
    """Plain digits, signs and spaces, and null for the usual spellings of a missing number."""
    text = column.str.strip_chars()
    if text.str.len_bytes().sum() != text.str.len_chars().sum():
        text = text.str.normalize("NFKC").str.replace_all("−", "-", literal=True)
    return text.set(text.str.to_lowercase().is_in([*_MISSING, ""]).fill_null(False), None)


def _decimal_marks(text: pl.Series) -> str:
    """The decimal marks under which every cell is a number: none, one, or both as for "1,234" or "12"."""
    return "".join(
        mark
        for mark, pattern in _PATTERNS.items()
        if text.head(20).str.contains(pattern).all() and text.str.contains(pattern).all()
    )


def _parse(text: pl.Series, mark: str) -> pl.Series:
    if text.str.contains("[, ]" if mark == "." else "[,. ]").any():
        text = text.str.replace_all("[, ]" if mark == "." else "[. ]", "").str.replace(",", ".", literal=True)
    if text.str.contains("[.eE]").any():
        return text.cast(pl.Float64)
    integers = text.cast(pl.Int64, strict=False)
    return integers if integers.null_count() == text.null_count() else text  # too long: an identifier


def infer_types(table: pl.DataFrame, *, keep: Collection[str], separator: str) -> pl.DataFrame:
    """Type each text column by all of its cells. "1,234" follows the decimal mark of the other columns."""
    tidied = {column.name: _tidy(column) for column in table if column.name not in keep}
    marks = {name: _decimal_marks(text) for name, text in tidied.items() if text.count()}
    evidence = {mark for mark in marks.values() if len(mark) == 1}
    typed = []
    for name, mark in marks.items():
        text = tidied[name]
        if len(mark) == 2:
            if len(evidence) == 1:
                (mark,) = evidence
            elif not text.str.contains(",", literal=True).any():
                mark = "."
            else:
                mark = "," if separator == ";" and not evidence else ""
        elif mark == "," and separator == "," and "." in evidence:
            mark = ""  # a quoted list, such as "1,2"
        if mark:
            typed.append(_parse(text, mark))
        elif (lower := text.str.to_lowercase()).is_in(["true", "false"]).all():
            typed.append(lower == "true")
    return table.with_columns(typed)


def numbers(table: pl.DataFrame, name: str, where: str) -> pl.Series:
    """A column as Float64 with null for what is missing, or an error that names the cell at fault."""
    column = table[name]
    if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null):
        values = column.cast(pl.Float64).fill_nan(None)
        bad = values.is_infinite()
    elif column.dtype in (pl.String, pl.Categorical, pl.Enum):
        text = _tidy(column.cast(pl.String))
        values = text.cast(pl.Float64, strict=False)
        bad = ~text.str.contains(_PLAIN) | values.is_infinite()
        # In a column of decimal commas, the cell to blame is the one that is no number in any style.
        if (worse := bad & ~text.str.contains(_PATTERNS[","])).any():
            bad = worse
    else:
        raise InputError(f'{where}: the column "{name}" holds {column.dtype}. It must hold numbers.')
    if bad.any():
        row = bad.arg_true()[0]
        raise InputError(
            f'{where}, data row {row + 1}: "{column[row]}" in the column "{name}" is not a plain, finite '
            "number. Write it like 1234.5, or leave the cell empty."
        )
    return values


def escape_formulas(table: pl.DataFrame) -> pl.DataFrame:
    """Put an apostrophe before text that a spreadsheet would run. `unescape_formulas` takes it off."""

    def escape(text: pl.Series) -> pl.Series:
        return text.zip_with(
            text.str.contains(_PLAIN).fill_null(True), text.str.replace(f"^({_FORMULA})", "'${1}")
        )

    names = escape(pl.Series(table.columns, dtype=pl.String))
    return pl.DataFrame(
        (escape(c.cast(pl.String)) if c.dtype in (pl.String, pl.Categorical, pl.Enum) else c).alias(name)
        for name, c in zip(names, table, strict=True)
    )


def unescape_formulas(table: pl.DataFrame) -> pl.DataFrame:
    """For a table that is all text."""

    def unescape(text: pl.Series) -> pl.Series:
        return text.str.replace(f"^'({_FORMULA})", "${1}") if text.str.starts_with("'").any() else text

    names = unescape(pl.Series(table.columns, dtype=pl.String))
    if names.is_duplicated().any():
        names = pl.Series(table.columns)
    return pl.DataFrame([unescape(column).alias(name) for name, column in zip(names, table, strict=True)])

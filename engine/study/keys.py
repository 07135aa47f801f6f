"""Reading a TOML file and checking its keys and their types. Every error names the key."""

import codecs
import math
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunnelprobe.errors import InputError, suggest
from tunnelprobe.sizes import format_size

MAX_BYTES = 1_000_000

Table = dict[str, Any]


@dataclass(frozen=True)
class Kind:
    """What a key may hold, in words and as a test. With `axis`, a list of such values is allowed too."""

    words: str
    accepts: Callable[[Any], bool]
    axis: bool = False


def _list_of(kind: Kind) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(kind.accepts, value))


def one_of(*choices: str) -> Kind:
    return Kind(f"one of {', '.join(choices)}", lambda value: value in choices)


def axis(kind: Kind) -> Kind:
    return Kind(f"{kind.words}, or a list of such", kind.accepts, axis=True)


TEXT = Kind(
    "one line of text in quotes, not empty",
    lambda v: isinstance(v, str) and v.strip() != "" and not re.search(r"[\x00-\x1f]", v),
)
FLAG = Kind("true or false", lambda v: isinstance(v, bool))
SEED = Kind("a whole number from 0", lambda v: type(v) is int and 0 <= v < 2**32)
COUNT = Kind("a whole number from 1", lambda v: type(v) is int and 1 <= v < 2**32)
NUMBER = Kind("a number", lambda v: type(v) in (int, float) and abs(v) < 2**63 and math.isfinite(v))
NAMES = Kind("a name in quotes or a list of names", lambda v: TEXT.accepts(v) or _list_of(TEXT)(v))
VALUE = Kind("text, a number, true or false", lambda v: any(k.accepts(v) for k in (TEXT, NUMBER, FLAG)))
VALUES = Kind("a list of values", _list_of(VALUE))
TABLE = Kind("a table", lambda v: isinstance(v, dict))
TABLES = Kind("a table or several", lambda v: TABLE.accepts(v) or _list_of(TABLE)(v))


def read_toml(path: Path) -> Table:
    """TOML is UTF-8 by its standard, but Windows editors add a BOM or save UTF-16."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Give a study file in TOML.") from error
    if len(data) > MAX_BYTES:
        raise InputError(f"{path} is past the limit of {format_size(MAX_BYTES)}. Use a grid, or split it.")
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = re.sub(r"\r\n?", "\n", data.decode(encoding))
        if "\0" in text:
            raise UnicodeError
        return tomllib.loads(text)
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{path} nests lists or tables too deeply. Check its brackets.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}.{_syntax_hint(text, str(error))}") from None


def _syntax_hint(text: str, problem: str) -> str:
    place = re.search(r"at line (\d+)", problem)
    line = text.split("\n")[int(place[1]) - 1].strip() if place else ""
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        remedy = "Use straight quotes."
    elif line.startswith("```"):
        remedy = "Remove the code fence above and below."
    elif "\\" in line:
        remedy = "Write paths with / or in 'single quotes'."
    elif "\xa0" in line:
        remedy = "Replace its no-break spaces with plain ones."
    else:
        remedy = (
            "Text needs quotes, true and false are lower case, decimals take a point, and no key repeats."
        )
    return f" The line is: {line[:120]}  {remedy}" if line else ""


def check_keys(table: Table, kinds: Mapping[str, Kind], where: str, required: tuple[str, ...] = ()) -> Table:
    """The table with its keys spelled as in `kinds`. A key may also be spelled as its flag is: per-class."""
    checked: Table = {}
    for written, value in table.items():
        key, place = written.replace("-", "_"), f"{where}.{written}".lstrip(".")
        if key not in kinds:
            raise InputError(f"{place} is not a known key. {suggest(key.lower(), kinds)}")
        if key in checked:
            raise InputError(f"{place} is given twice. Remove one spelling.")
        values = as_list(value) if kinds[key].axis else [value]
        if not values or not all(map(kinds[key].accepts, values)):
            raise InputError(f"{place} is {_shown(value)}. It must be {kinds[key].words}.")
        if any(values.index(item) != index for index, item in enumerate(values[:1000])):
            raise InputError(f"{place} lists a value twice. Remove the repeat.")
        checked[key] = value
    for key in required:
        if key not in checked:
            raise InputError(f"{f'{where}.{key}'.lstrip('.')} is missing. Give {kinds[key].words}.")
    return checked


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def numbered(section: str, tables: Any) -> Iterator[tuple[str, Table]]:
    for number, table in enumerate(as_list(tables), 1):
        yield f"{section}[{number}]", table


def _shown(value: object) -> str:
    text = str(value).lower() if isinstance(value, bool) else repr(value)
    return "a table" if isinstance(value, dict) else text if len(text) < 60 else f"{text[:57]}..."


@contextmanager
def at_key(where: str) -> Iterator[None]:
    """Put a key before the errors of a command's own checks, and spell their flags as keys."""
    try:
        yield
    except InputError as error:
        message = re.sub(r"(?<![\w/-])--([a-z][a-z\d-]*)", lambda flag: flag[1].replace("-", "_"), str(error))
        raise InputError(f"{where}: {message}") from error

"""Reading text as people save it, and writing files so that a crash leaves the old content or the new."""

import hashlib
import json
import logging
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tunnelprobe.errors import Flag, InputError

PathLike = str | os.PathLike[str]
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def decode_text(data: bytes, source: object) -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32 or Windows-1252, with "\\n" for every line end."""
    import chardet

    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS, compat_names=False)
    try:
        text = data.decode(found["encoding"] or "utf-8")
    except UnicodeDecodeError:
        problem = f"{source} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8."
        raise InputError(problem) from None
    if found["encoding"] == "cp1252":
        note = "%s is not UTF-8, so it is read as Windows-1252. Check the accents in names."
        logging.getLogger(__name__).info(note, source)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def printable(path: PathLike) -> str:
    """A path as text that a table can hold: bytes that are not UTF-8 are spelled out."""
    return os.fsencode(path).decode(errors="backslashreplace")


def spare_inputs(out: Path, inputs: Iterable[object]) -> None:
    """Refuse to write over one of the files among `inputs`, by whatever path or link it is named."""
    paths = [Path(one).expanduser() for one in inputs if isinstance(one, str | os.PathLike)]
    if out.exists() and any(path.exists() and out.samefile(path) for path in paths):
        raise InputError(Flag("out"), f" {out} is a table that this command reads. Choose another name.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which replaces `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".partial-{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_file(path: PathLike, content: bytes) -> None:
    """Write a whole file or none of it, as `replacing` does. Thousands are written, so it makes no `Path`."""
    folder = os.path.dirname(path) or "."  # noqa: PTH120
    temporary = f"{folder}/.partial-{os.urandom(16).hex()}"
    try:
        if not os.path.isdir(folder):  # noqa: PTH112
            Path(folder).mkdir(parents=True, exist_ok=True)
        with open(temporary, "wb") as file:  # noqa: PTH123
            file.write(content)
        os.replace(temporary, path)  # noqa: PTH105
    except BaseException as error:
        with suppress(OSError):
            Path(temporary).unlink()
        if isinstance(error, OSError):  # a failed write names no file, and a failed open the temporary one
            raise OSError(error.errno, error.strerror, os.fspath(path)) from error
        raise


def write_json(path: Path, value: object) -> None:
    write_file(path, json.dumps(value, indent=1).encode())


_sorted_json = json.JSONEncoder(sort_keys=True, check_circular=False).encode


def fingerprint(value: object) -> str:
    """A stable 128-bit hash of anything that JSON can hold."""
    return hashlib.sha256(_sorted_json(value).encode()).hexdigest()[:32]

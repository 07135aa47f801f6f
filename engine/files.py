"""Reading text as people save it, and writing files so that a crash leaves the old content or the new."""

import hashlib
import json
import logging
import math
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tunnelprobe.errors import Flag, InputError

PathLike = str | os.PathLike[str]


def decode_text(data: bytes, source: object) -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32 or Windows-1252, with "\\n" for every line end."""
    return _decode(data, source).replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes, source: object) -> str:
    from charset_normalizer import from_bytes

    # Left to rank every encoding by how natural its text looks, the library misreads or refuses one small
    # table in nine, valid UTF-8 among them. So it gets only the likely ones, and separators pick byte order.
    wide = data.count(0, 0, 4096) > min(len(data), 4096) / 4
    if not wide:
        with suppress(UnicodeDecodeError):
            return data.decode("utf-8-sig")
    likely = ["utf_16", "utf_32", *(["utf_16_le", "utf_16_be"] if wide else ["cp1252"])]
    readings = from_bytes(data, cp_isolation=likely, threshold=math.inf, preemptive_behaviour=False)
    if not readings:
        raise InputError(f"{source} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    best = max(readings, key=lambda reading: len(str(reading).encode("ascii", "ignore")))
    if best.encoding == "cp1252":
        note = "%s is not UTF-8, so it is read as Windows-1252. Check the accents in names."
        logging.getLogger(__name__).info(note, source)
    return str(best)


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


def write_json(path: Path, value: object) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(value, indent=1), encoding="utf-8")


def fingerprint(value: object) -> str:
    """A stable 128-bit hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]

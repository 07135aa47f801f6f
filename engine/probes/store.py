"""The folder beside a probes table that keeps each finished probe: its results, predictions and weights.

    TABLE.store/format.json
    TABLE.store/results/KEY.safetensors   the test rows' predictions; the table's values in the metadata
    TABLE.store/probes/KEY.safetensors    `weight` and `bias`, if exported
    TABLE.store/calls/KEY.json            how a call of `fit` was made; see calls.py

A key covers the features, labels and options, so an entry is never stale. Files appear whole or not at all.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zlib import crc32

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from tunnelprobe.errors import InputError
from tunnelprobe.files import PathLike, fingerprint, write_file, write_json

FORMAT_VERSION = 1
_MARKER = "format.json"
_KEY = re.compile(r"[0-9a-f]+")

Arrays = dict[str, NDArray[Any]]
Record = dict[str, Any]


def store_beside(table: PathLike) -> Path:
    return Path(f"{table}.store")


def _checksum(arrays: Arrays, record: Record) -> str:
    return fingerprint([record, {name: crc32(array.data) for name, array in arrays.items()}])


def read_entry(path: Path) -> tuple[Arrays, Record] | None:
    """None if the file is missing or damaged."""
    try:
        with safe_open(path, "np") as file:
            arrays, metadata = {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118
        record = json.loads(metadata["record"])
        return (arrays, record) if metadata["checksum"] == _checksum(arrays, record) else None
    except (OSError, SafetensorError, KeyError, TypeError, ValueError):
        return None


@dataclass(frozen=True)
class Store:
    folder: Path

    def check_version(self) -> bool:
        """Whether the folder is a store; an error if it is one that this release cannot read."""
        try:
            version = json.loads((self.folder / _MARKER).read_text(encoding="utf-8"))["tunnelprobe_store"]
        except (OSError, ValueError, KeyError, TypeError):
            return False
        if not isinstance(version, int) or version > FORMAT_VERSION:
            raise InputError(
                f"{self.folder} has format {version}, from a newer tunnelprobe. Upgrade to read it."
            )
        return True

    def create(self) -> None:
        if self.check_version():
            return
        ours = re.compile(rf"\.partial-.*|\.lock|results|probes|calls|{_MARKER}")
        if self.folder.exists() and not all(ours.fullmatch(path.name) for path in self.folder.iterdir()):
            raise InputError(
                f"{self.folder} holds other files, and fit needs that name. Choose another --out."
            )
        write_json(self.folder / _MARKER, {"tunnelprobe_store": FORMAT_VERSION})

    def path(self, kind: str, key: str) -> Path:
        return Path(self._file(kind, key))

    def _file(self, kind: str, key: str) -> str:
        if not _KEY.fullmatch(key):
            raise InputError(f'"{key}" is not a probe_key. Use the table as fit wrote it.')
        return f"{self.folder}/{kind}/{key}.safetensors"

    def keys(self) -> set[str]:
        """Return the keys that have results, whether or not those are intact."""
        return {path.stem for path in self.folder.glob("results/*.safetensors")}

    def write(self, kind: str, key: str, arrays: Arrays, record: Record) -> None:
        arrays = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        metadata = {"record": json.dumps(record), "checksum": _checksum(arrays, record)}
        write_file(self._file(kind, key), save(arrays, metadata))

    def adopt(self, other: "Store", keys: Iterable[str]) -> None:
        """Move results here from another store."""
        self.create()
        (self.folder / "results").mkdir(exist_ok=True)
        for key in keys:
            other.path("results", key).replace(self.path("results", key))

    def finished(self, key: str, with_weights: bool) -> Record | None:
        entry = read_entry(self.path("results", key))
        if entry is None or (with_weights and read_entry(self.path("probes", key)) is None):
            return None
        return entry[1]

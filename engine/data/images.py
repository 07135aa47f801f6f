"""Images that lie in files of their own, or in memory."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tunnelprobe.data.dataset import Pixels, RawImage
from tunnelprobe.data.limits import check_file_size
from tunnelprobe.files import PathLike, fingerprint


def file_status(path: PathLike) -> tuple[int, int, int]:
    """Size, and both times: a copy can set the modification time back, but not the change time."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each of a million files takes seconds)
    except (OSError, ValueError):
        return -1, 0, 0
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def stamp_files(paths: Iterable[PathLike]) -> str:
    return fingerprint([file_status(path) for path in paths])


@dataclass(frozen=True)
class FileImages:
    """One file an image. `paths` are absolute, or relative to `root`, which is absolute."""

    root: Path
    paths: Sequence[str]

    def read(self, index: int) -> RawImage:
        try:
            file = os.open(self.locate(index), os.O_RDONLY)  # a file object costs more than the read
        except ValueError as error:  # a manifest's path that the locale cannot encode
            raise OSError(f"its name is not valid here ({error})") from error
        try:
            size = os.fstat(file).st_size
            check_file_size(size)
            content = os.read(file, size)
            while len(content) < size and (rest := os.read(file, size - len(content))):
                content += rest
            return content
        finally:
            os.close(file)

    def locate(self, index: int) -> str:
        path = self.paths[index]
        return path if path.startswith(os.sep) else self._prefix + path

    @cached_property
    def _prefix(self) -> str:
        return os.path.join(self.root, "")  # noqa: PTH118 (it ends in one separator)

    def sizes(self, indices: Sequence[int]) -> list[int]:
        return [file_status(self.locate(index))[0] for index in indices]

    def stamp(self, indices: Sequence[int]) -> str:
        return stamp_files(map(self.locate, indices))


@dataclass(frozen=True, eq=False)
class ArrayImages:
    """Images along the first axis of an array in memory."""

    name: str
    array: Pixels

    def read(self, index: int) -> RawImage:
        image: Pixels = self.array[index]
        return image

    def locate(self, index: int) -> str:
        return f"image {index} of {self.name}"

    def sizes(self, indices: Sequence[int]) -> list[int]:
        return [self.array[0].nbytes] * len(indices)

    def stamp(self, indices: Sequence[int]) -> str:
        return hashlib.sha256(self.array[list(indices)].tobytes()).hexdigest()[:32]

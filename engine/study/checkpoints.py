"""A glob of weights as the steps of one training."""

import glob
import re
from pathlib import Path

from tunnelprobe.errors import InputError, some_of
from tunnelprobe.kinds import PATH


def checkpoints(pattern: str | None, folder: Path) -> dict[int, Path]:
    """The files by step, in order. Empty unless `pattern` is a glob with matches.

    The step is a number that differs in every path: the one after the word step, or else the first.
    """
    if pattern is None or (folder / (given := PATH.read(pattern))).exists():
        return {}
    paths = sorted(glob.glob(str(given), root_dir=folder, recursive=True))  # noqa: PTH207 (it may be absolute)
    start = len(re.split(r"\d*[*?\[]", str(given))[0].rpartition("/")[0])
    found = [re.findall(r"(?i)(step[\W_]?)?(\d{1,18})", path[start:]) for path in paths]
    columns = [
        (not column[0][0], place if paths[1:] else -place, steps)
        for place, column in enumerate(zip(*found, strict=False))
        if len(set(steps := [int(number) for _, number in column])) == len(paths)
    ]
    if paths and not columns:
        odd = [
            path for path, numbers in zip(paths, found, strict=True) if len(numbers) < max(map(len, found))
        ]
        raise InputError(
            f"no number tells the files of {pattern} apart, such as {some_of(odd or paths, 2)}. Narrow it to "
            "the checkpoints of one training, as in epoch-*.pt."
        )
    steps = min(columns)[2] if paths else []
    return {step: folder / path for step, path in sorted(zip(steps, paths, strict=True))}

"""A glob of weights as the steps of one training."""

import glob
import re
from pathlib import Path

from tunnelprobe.errors import InputError, some_of
from tunnelprobe.kinds import PATH

_NUMBER = re.compile(
    r"(?:(?<![a-z])(?:(steps?)|(iter(?:ation)?|epoch|ep?|checkpoint|ckpt))[\W_]?)?"
    r"(\d{1,15}(?:\.\d{1,9})?)([km](?![a-z]))?"
)
_SCALES = {"": 1, "k": 10**3, "m": 10**6}
_UNNAMED = 2


def _numbers(path: str) -> list[tuple[int, int | None]]:
    """For each, how surely its word makes it the step, 0 being surest, and its value unless it is a score."""
    return [
        (
            0 if step else 1 if word else _UNNAMED,
            None if "." in digits and not unit else round(float(digits) * _SCALES[unit]),
        )
        for step, word, digits, unit in _NUMBER.findall(path.lower())
    ]


def checkpoints(pattern: str | None, folder: Path) -> dict[int, Path]:
    """The files by step, in order. Empty unless `pattern` is a glob with matches.

    The step is a whole number that differs in every path, and if possible follows a word such as epoch.
    """
    if pattern is None or (folder / (given := PATH.read(pattern))).exists():
        return {}
    paths = sorted(glob.glob(str(given), root_dir=folder, recursive=True))  # noqa: PTH207 (it may be absolute)
    if not paths:
        return {}
    start = len(re.split(r"\d*[*?\[]", str(given))[0].rpartition("/")[0])
    found = [_numbers(path[start:]) for path in paths]
    columns = sorted(
        (column[0][0], place if paths[1:] else -place, steps)
        for place, column in enumerate(zip(*found, strict=False))
        if len(set(steps := [value for _, value in column if value is not None])) == len(paths)
    )
    rivals = [steps for rank, _, steps in columns if rank < _UNNAMED] or [steps for *_, steps in columns]
    orders = [[path for _, path in sorted(zip(steps, paths, strict=True))] for steps in rivals]
    if not orders:
        odd = [path for path, own in zip(paths, found, strict=True) if len(own) < max(map(len, found))]
        raise InputError(
            f"no number tells the files of {pattern} apart, such as {some_of(odd or paths, 2)}. Narrow it to "
            "the checkpoints of one training, as in epoch-*.pt."
        )
    if any(order != orders[0] for order in orders):
        raise InputError(
            f"the numbers in {some_of(paths, 2)} put the files of {pattern} in different orders. Name them "
            "by their step alone, as in step-100.pt."
        )
    return {step: _weights_in(folder / path) for step, path in zip(sorted(rivals[0]), orders[0], strict=True)}


def _weights_in(path: Path) -> Path:
    """transformers' Trainer saves a folder for each step."""
    return inner if (inner := path / "model.safetensors").exists() else path

"""The kinds of input, as far as listing and naming them goes. What decodes each is its `Encoder`."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Modality:
    name: str
    noun: str  # of one input
    suffixes: tuple[str, ...]
    keys: tuple[str, ...]  # the names of its column, or of its entry in an item
    also: str = "(?!)"  # matches the other file names that are listed

    @property
    def nouns(self) -> str:
        return f"{self.noun}s"

    def names_file(self, path: str) -> bool:
        name = path.lower()
        return name.endswith(self.suffixes) or bool(re.search(self.also, name))


# Formats that cannot be decoded are listed too, so that they are named as unreadable and not left out.
IMAGE = Modality(
    "image",
    "image",
    (
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif"),
        *(".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif"),
    ),
    ("image", "img"),
    r"\.(heic|heif|jxl)$",
)
SOUND = Modality(
    "sound",
    "clip",
    (".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au"),
    ("audio", "sound", "clip"),
    r"\.(m4a|aac|wma|amr)$",
)
TEXT = Modality("text", "text", (".txt", ".text", ".md"), ("text",), r"/[0-9]+$")  # as mail folders have them

MODALITIES = {one.name: one for one in (IMAGE, TEXT, SOUND)}


def stored_modality(identity: Mapping[str, Any]) -> Modality:
    """That of an encoder's identity."""
    return MODALITIES[identity.get("input", IMAGE.name)]


def mismatch(files: Iterable[str], wanted: Modality) -> str:
    """A sentence on the first file that is another kind of input, if there is one."""
    files = [file for file in files if "/" in file or not TEXT.names_file(file)]  # a README is no dataset
    for other in (IMAGE, SOUND, TEXT):
        if other != wanted and (file := next(filter(other.names_file, files), None)):
            return f"It has {other.nouns}, such as {file}, and the model reads {wanted.nouns}. "
    return ""

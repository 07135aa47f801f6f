"""The modalities, or kinds of input: images, texts and sound.

A `Modality` has only what is needed to list inputs and to name them in messages. Its `Encoder` decodes them.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Modality:
    """A kind of input, with the names that its files and columns go by."""

    name: str
    noun: str  # the word for one input
    suffixes: tuple[str, ...]
    keys: tuple[str, ...]  # the usual names of its column in a table, or of its key in a dataset's item
    other_files: str  # a regular expression for the files that count as well, whatever `suffixes` has
    # The option that gives the model's tokenizer or feature extractor. It is None if there is no such object,
    # and the encoder can therefore be made again from its stored identity alone.
    processor_option: str | None = None
    prefers_chats: bool = field(default=False, compare=False)  # to texts, where a source has both

    @property
    def nouns(self) -> str:
        """The word for several inputs."""
        return f"{self.noun}s"

    def names_file(self, path: str) -> bool:
        """Return whether a path looks like a file of this modality."""
        name = path.lower()
        return name.endswith(self.suffixes) or bool(re.search(self.other_files, name))


# Formats that cannot be decoded, such as HEIC and AAC, are listed too. They are then reported as unreadable,
# and not left out in silence.
IMAGE = Modality(
    name="image",
    noun="image",
    suffixes=(
        ".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif",
        ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif",
    ),
    keys=("image", "img"),
    other_files=r"\.(heic|heif|jxl)$",
)  # fmt: skip
SOUND = Modality(
    name="sound",
    noun="clip",
    suffixes=(".wav", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au"),
    keys=("audio", "sound", "clip"),
    other_files=r"\.(m4a|aac|wma|amr)$",
    processor_option="feature_extractor",
)
TEXT = Modality(
    name="text",
    noun="text",
    suffixes=(".txt", ".text", ".md"),
    keys=("text",),
    other_files=r"/[0-9]+$",  # a mail folder names its messages by number
    processor_option="tokenizer",
)
# Texts that a chat template will render. They are the same modality, so this equals `TEXT`.
CHAT = replace(TEXT, prefers_chats=True)
CHAT_KEYS = ("messages", "conversations", "conversation")  # the usual names of a column of chats

MODALITIES = {modality.name: modality for modality in (IMAGE, TEXT, SOUND)}


def stored_modality(identity: Mapping[str, Any]) -> Modality:
    """Return the modality that an encoder's identity records. That of an image encoder names none."""
    if "chat_template" in identity:
        return CHAT
    return MODALITIES[identity.get("input", IMAGE.name)]


def describe_mismatch(files: Iterable[str], wanted: Modality) -> str:
    """Return a sentence that names a file of another modality than the model's, or "" if there is none."""
    # A text at the top level, such as a README, does not make a dataset of texts.
    files = [file for file in files if "/" in file or not TEXT.names_file(file)]
    for other in (IMAGE, SOUND, TEXT):
        if other == wanted:
            continue
        for file in files:
            if other.names_file(file):
                return f"It has {other.nouns}, such as {file}, and the model reads {wanted.nouns}. "
    return ""

"""The largest inputs that are read.

Each limit is checked against a header or a file's size, before the content is touched. So a damaged or
hostile file is refused before it can fill the memory or the disk. Pillow also applies its own limit of 179
million pixels as it decodes a TIFF.
"""

from tunnelprobe.errors import InputError
from tunnelprobe.options.parsing import format_size

MAX_PIXELS = 250_000_000  # of one image, before and after resizing
MAX_FILE_BYTES = 1_000_000_000  # of one input's file, archive member or pickle
MAX_CHARACTERS = 1_000_000  # of one text
MAX_SECONDS = 3600  # of one clip
MAX_MEMBERS = 5_000_000  # of one archive
MAX_ROWS = 50_000_000  # of one array file
MAX_EXPANSION = 200  # unpacked over packed size, for files that unpack to more than MAX_FILE_BYTES


class UnreadableInputError(OSError):
    """One input cannot be used. The message is only the reason: the caller adds the input's name."""


class UnsuitedInputError(UnreadableInputError):
    """An undamaged input that the options do not suit.

    `remedy` holds the parts of a sentence, with no full stop, that says which options would.
    """

    def __init__(self, reason: str, *remedy: object) -> None:
        super().__init__(reason)
        self.remedy = remedy


def check_pixels(height: int, width: int, state: str = "it is") -> None:
    """Raise UnreadableInputError if an image is too large, or empty. `state` begins the message."""
    if height * width > MAX_PIXELS:
        raise UnreadableInputError(f"{state} {width} × {height} pixels, over the limit of {MAX_PIXELS:,}")
    if height * width == 0:
        raise UnreadableInputError("it has no pixels")


def check_file_size(n_bytes: int) -> None:
    """Raise UnreadableInputError if one input's file is too large."""
    if n_bytes > MAX_FILE_BYTES:
        raise UnreadableInputError(
            f"it is {format_size(n_bytes)}, over the limit of {format_size(MAX_FILE_BYTES)} for one input"
        )


def check_expansion(name: object, packed: int, unpacked: int) -> None:
    """Raise InputError if a file of `packed` bytes unpacks to far more, as a zip bomb does."""
    if unpacked > max(MAX_FILE_BYTES, MAX_EXPANSION * packed):
        raise InputError(
            f"{name} unpacks from {format_size(packed)} to {format_size(unpacked)} or more, over the limit "
            f"of {MAX_EXPANSION} times. If it is sound, store it without compression."
        )

"""Finding a tested row's input again, so that a report can show it: a small picture, or the start of a text.

A cache records its source as it was typed, so that is looked for from several folders. Whatever is found is
shown only if it has the digest that the cache recorded for the row. A file that has changed, or another of
the same name, is therefore never taken for the input.
"""

import base64
import io
import logging
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tunnelprobe.data.containers import FileInputs
from tunnelprobe.data.dataset import RawInput, SourceDataset, digest
from tunnelprobe.data.encoders.images import ImageEncoder
from tunnelprobe.data.modalities import IMAGE, TEXT, stored_modality
from tunnelprobe.data.options import DataOptions
from tunnelprobe.data.sources.opening import reopen_dataset
from tunnelprobe.data.text_inputs import Chat, TextInput, read_input, text_content, texts_in
from tunnelprobe.errors import Flag, InputError, TunnelprobeError, TunnelprobeWarning
from tunnelprobe.options.declaring import declared
from tunnelprobe.probes.store.entries import Record
from tunnelprobe.progress import without_notes

logger = logging.getLogger(__name__)

_LONGEST_SIDE = 160  # pixels
_LONGEST_LOSSLESS_SIDE = 48  # a larger picture is saved as a JPEG
_JPEG_QUALITY = 80
_LONGEST_TEXT = 400  # characters
_MOST_MESSAGES = 4  # of a chat, whose last ones are shown


class Preview(NamedTuple):
    """What a page shows of one input: a picture as a `data:` URL, or else a text."""

    picture: str | None = None
    text: str | None = None


class FoundInputs(NamedTuple):
    """The previews of some rows by their ids, and a sentence on why any are missing."""

    previews: dict[str, Preview]
    remark: str = ""


# Given an input and the digest that it must have, this returns its preview, or None if it has another.
_Previewer = Callable[[RawInput, bytes], Preview | None]
_Reader = Callable[[], RawInput]


@dataclass(frozen=True)
class Whereabouts:
    """What a report knows of a dataset's place, beyond the `origin` of its tested rows."""

    dataset: str
    stores: list[Path]  # where the probe's store is now
    given: Any = None  # the source that `--data` names


def find_inputs(origin: Record | None, digests: Mapping[str, bytes], whereabouts: Whereabouts) -> FoundInputs:
    """Return the previews of the inputs that have these ids and digests. `origin` is as in `TestedRows`."""
    if origin is None:
        return FoundInputs(
            {}, "The features were imported or given as arrays, so there are only ids to show."
        )
    modality = stored_modality(origin["preprocessing"])
    if modality.name not in _PREVIEWERS:
        return FoundInputs({})
    previewer = partial(_PREVIEWERS[modality.name], origin["preprocessing"])

    problems = []
    for source, options in _likely_sources(origin, whereabouts):
        previews = _matching(_files_named_by_ids(source, options, digests), digests, previewer)
        problem = "They have changed since their features were extracted, or are gone."
        missing = {name: value for name, value in digests.items() if name not in previews}
        try:
            if missing:
                dataset = _open_quietly(source, origin, options)
                previews |= _matching(_rows_with_ids(dataset, missing), missing, previewer)
        except (TunnelprobeError, OSError) as error:
            if whereabouts.given is not None and not previews:
                raise InputError(Flag("data"), f" {whereabouts.dataset}: {error}") from error
            problem = f"Their source cannot be read: {error}"
        if len(previews) == len(digests):
            return FoundInputs(previews)
        if previews:  # so this is the source, and no other is tried
            n_missing = len(digests) - len(previews)
            return FoundInputs(previews, f"Not shown: {n_missing} of these {modality.nouns}. {problem}")
        problems.append(problem)

    problem = problems[0] if problems else _why_no_source(origin["source"])
    remedy = f"Give the source as {Flag('data')} {whereabouts.dataset}=SOURCE."
    logger.info("The report shows no %s of %s. %s %s", modality.nouns, whereabouts.dataset, problem, remedy)
    return FoundInputs({}, f"The {modality.nouns} are not shown. {problem} {remedy}")


# Finding the source


def _is_path(source: str | None) -> bool:
    """Return whether a recorded source was a path. An object is recorded as <its type>."""
    return source is not None and not source.startswith("<")


def _why_no_source(source: str | None) -> str:
    """Return a sentence on why a recorded source leads nowhere."""
    if source is None:
        return "Their cache does not record where they came from."
    if not _is_path(source):
        return "They were given as a Python object."
    return f"Their source, {source}, has moved or is gone."


def _likely_sources(origin: Record, whereabouts: Whereabouts) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield each place where the source may be, with the options to read it by. A place comes only once."""
    options = _data_options(origin["flags"])
    typed_root = options.pop("root", None)
    folders = list(_likely_folders(origin, whereabouts.stores))
    roots = [] if typed_root is None else _existing(typed_root, folders, origin, whereabouts.stores)
    if roots:
        options["root"] = roots[0]

    typed = origin["source"]
    if whereabouts.given is not None:
        yield whereabouts.given, options
    elif _is_path(typed):
        paths = _existing(typed, folders, origin, whereabouts.stores)
        for path in paths:
            yield path, options
        if not paths and typed.partition(":")[0] == "digits":  # which is built in
            yield typed, options


def _data_options(flags: list[str]) -> dict[str, Any]:
    """Return, as keywords, those of the flags of `extract` that say how its source was read."""
    by_flag = {str(Flag(field.name)): (field.name, option.kind) for field, option in declared(DataOptions)}
    options = {}
    for flag, value in pairwise(flags):
        if flag in by_flag:
            name, kind = by_flag[flag]
            options[name] = int(value) if kind.shell is int else value
    return options


def _likely_folders(origin: Record, stores: list[Path]) -> Iterator[Path]:
    """Yield the folders in which `extract` may have been run, the likeliest first."""
    for recorded in (origin["folder"], Path(origin["cache"]).parent):
        yield from _moved_with_store(Path(recorded), origin, stores)
    yield Path.cwd()


def _moved_with_store(path: Path, origin: Record, stores: list[Path]) -> Iterator[Path]:
    """Yield where an absolute path leads if it has moved with the store, and then the path itself."""
    if origin["store"] is not None:
        from_store = os.path.relpath(path, origin["store"])
        for store in stores:
            yield Path(os.path.normpath(store.absolute() / from_store))
    yield path


def _existing(typed: str, folders: list[Path], origin: Record, stores: list[Path]) -> list[Path]:
    """Return the existing paths that a typed one may have meant."""
    path = Path(os.path.expanduser(typed))  # noqa: PTH111 (Path.expanduser raises for an unknown "~name")
    if path.is_absolute():
        candidates = list(_moved_with_store(path, origin, stores))
    elif path.name in ("", ".."):  # from any other folder too, such a path would lead somewhere
        candidates = [folders[0] / path]
    else:
        candidates = [folder / path for folder in (*folders, *Path(origin["cache"]).parents)]
    # Unlike Path.exists, os.path.exists raises no error for a path that may not be read.
    return [path for path in dict.fromkeys(candidates) if os.path.exists(path)]  # noqa: PTH110


def _open_quietly(source: Any, origin: Record, options: Mapping[str, Any]) -> SourceDataset:
    """Open a source as `extract` did, without repeating its notes and warnings."""
    if isinstance(source, SourceDataset):
        return source
    modality = stored_modality(origin["preprocessing"])
    with without_notes(), warnings.catch_warnings(action="ignore", category=TunnelprobeWarning):
        return reopen_dataset(source, origin["selection"], modality=modality, **options)


# Finding the inputs in it


def _files_named_by_ids(
    source: Any, options: Mapping[str, Any], ids: Mapping[str, bytes]
) -> Iterator[tuple[str, _Reader]]:
    """Yield a reader for each id that is the path of a file, which spares listing a large source."""
    if not isinstance(source, str | os.PathLike):
        return
    path = Path(source).absolute()
    names = list(ids)
    files = FileInputs(options.get("root") or (path if os.path.isdir(path) else path.parent), names)  # noqa: PTH112
    for index, name in enumerate(names):
        if os.path.isfile(files.locate(index)):  # noqa: PTH113 (an id may be too long for a path)
            yield name, partial(files.read, index)


def _rows_with_ids(dataset: SourceDataset, ids: Mapping[str, bytes]) -> Iterator[tuple[str, _Reader]]:
    """Yield a reader for each of a dataset's rows that has one of these ids, in whichever split."""
    for split in dataset.splits.values():
        for row, name in enumerate(split.ids):
            if name in ids:
                yield name, partial(split.read, row)


def _matching(
    readers: Iterator[tuple[str, _Reader]], digests: Mapping[str, bytes], previewer: _Previewer
) -> dict[str, Preview]:
    """Return, by id, the previews of those inputs that can be read and have their recorded digest."""
    previews = {}
    for name, read in readers:
        with suppress(OSError, TunnelprobeError):
            preview = previewer(read(), digests[name])
            if preview is not None:
                previews[name] = preview
    return previews


# Previews


def _preview_image(preprocessing: Record, raw: RawInput, recorded_digest: bytes) -> Preview | None:
    """Return the whole of an image as a small picture. It is encoded anew, so it holds no metadata."""
    decoding = ImageEncoder.from_identity(preprocessing).decoding
    content = decoding.content(raw, "the image")
    if digest(content) != recorded_digest:
        return None
    pixels = decoding.pixels(content)
    picture = Image.fromarray(_stretched(pixels) if decoding.full_depth else pixels).convert("RGB")
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    kind = "png" if max(picture.size) <= _LONGEST_LOSSLESS_SIDE else "jpeg"
    file = io.BytesIO()
    picture.save(file, kind, quality=_JPEG_QUALITY)
    return Preview(picture=f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}")


def _stretched(pixels: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Return the first three channels of an image at full depth, or else its first, from black to white."""
    shown = pixels[:, :, :3] if pixels.shape[2] >= 3 else pixels[:, :, 0]
    levels: NDArray[np.float32] = 255 * (shown - shown.min()) / (np.ptp(shown) or 1)
    return levels.round().astype(np.uint8)


def _preview_text(preprocessing: Record, raw: RawInput, recorded_digest: bytes) -> Preview | None:
    """Return the start of a text, of each text of a pair, or of each of a chat's last messages."""
    if not isinstance(raw, bytes | TextInput):
        return None
    content = raw if isinstance(raw, bytes) else text_content(raw)
    if digest(content) != recorded_digest:
        return None
    given = read_input(raw)
    if isinstance(given, OSError):
        return None
    paragraphs = [
        text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…" for text in texts_in(given)
    ]
    if isinstance(given, Chat):
        roles = [message["role"] for message in given.messages]
        paragraphs = [f"{role}: {text}" for role, text in zip(roles, paragraphs, strict=True)]
    if len(paragraphs) > _MOST_MESSAGES:
        paragraphs = ["…", *paragraphs[-_MOST_MESSAGES:]]
    return Preview(text="\n\n".join(paragraphs))


# By the name of the modality. A clip has no preview, and is shown by its name.
_PREVIEWERS = {IMAGE.name: _preview_image, TEXT.name: _preview_text}

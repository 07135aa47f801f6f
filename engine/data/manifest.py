"""A table of image paths and labels, with an optional split."""

import re
import unicodedata
from collections import Counter
from pathlib import Path

from tunnelprobe.data.dataset import ListedRows, Listing
from tunnelprobe.data.images import FileImages
from tunnelprobe.data.splitting import SPLIT_WORDS, by_split_column
from tunnelprobe.errors import InputError, warn
from tunnelprobe.tables import column_key, read_table

_COLUMNS = ("path", "label", "split")
_ODD_SHARE = 0.2  # of the rows; past it, words among integer labels look intended


def list_manifest(path: Path) -> Listing:
    table = read_table(path, required=_COLUMNS[:2], text_columns=_COLUMNS)
    if "split" not in table.columns:
        for name in table.columns:  # ignoring such a column would mix the user's test images into train
            values = {str(value).strip().lower() for value in table[name].unique()}
            if name not in _COLUMNS and (len(values & set(SPLIT_WORDS)) > 1 or "split" in column_key(name)):
                raise InputError(
                    f'{path}: the column "{name}" looks like a split. Name it split, or remove it.'
                )
    cells = {}
    for name in (name for name in _COLUMNS if name in table.columns):
        cells[name] = table[name].str.strip_chars().fill_null("").to_list()
        if "" in cells[name]:
            raise InputError(
                f"{path}: data row {cells[name].index('') + 1} has no {name}. Fill it in or remove the row."
            )

    root = path.absolute().parent
    files = [_on_disk(root, file) for file in cells["path"]]
    images = FileImages(root, files)
    if not any(Path(images.locate(row)).is_file() for row in range(min(len(files), 1000))):
        raise InputError(
            f"{path} lists {cells['path'][0]}, but there is no {images.locate(0)}, nor any after it. "
            "Paths are read from the manifest's folder: move the manifest, or correct them."
        )
    file, count = Counter(files).most_common(1)[0]
    if count > 1:
        raise InputError(f"{path} lists {file} {count} times. Give each image one row, with one label.")

    whole = ListedRows(images, range(len(files)), files, _class_names(cells["label"], path))
    return Listing(
        "manifest", by_split_column(whole, cells["split"], path) if "split" in cells else {"train": whole}
    )


def _on_disk(root: Path, file: str) -> str:
    """The spelling that exists: a manifest may come from Windows, or its accents from macOS."""
    if "\\" in file or not file.isascii():
        forward = file.replace("\\", "/")
        spellings = (
            file,
            forward,
            unicodedata.normalize("NFC", forward),
            unicodedata.normalize("NFD", forward),
        )
        file = next((spelling for spelling in spellings if (root / spelling).exists()), file)
    return file.removeprefix("./")


def _class_names(labels: list[str], path: Path) -> list[str]:
    names = {label: " ".join(unicodedata.normalize("NFC", label).split()) for label in dict.fromkeys(labels)}
    words = {label for label in names if not re.fullmatch(r"-?[0-9]+([.,]0)?", label)}
    if not words:  # integers, which a spreadsheet may have turned into floats
        names = {label: re.sub(r"[.,]0$", "", label) for label in names}
    odd_rows = [row for row, label in enumerate(labels) if label in words]
    if 0 < len(odd_rows) < _ODD_SHARE * len(labels):
        warn(
            f'{path}: most labels are integers, but data row {odd_rows[0] + 1} has "{labels[odd_rows[0]]}", '
            "which is read as a class of its own. If it stands for a missing label, remove such rows."
        )
    spellings: dict[str, str] = {}
    for name in names.values():
        key = unicodedata.normalize("NFKC", name.casefold() if len(name) > 1 else name)  # "a" is not "A"
        if (other := spellings.setdefault(key, name)) != name:
            raise InputError(
                f'{path} has the labels "{other}" and "{name}", which differ only in case or typeface. '
                "Spell them alike, or rename one if they are two classes."
            )
    return [names[label] for label in labels]

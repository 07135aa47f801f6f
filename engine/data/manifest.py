"""A table with a row for each file or text: which column gives it, its label, and its split."""

import logging
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import polars as pl

from tunnelprobe.data.columns import (
    JSON_SUFFIXES,
    find_column,
    header_advice,
    named_columns,
    read_cells,
)
from tunnelprobe.data.dataset import ListedRows, Listing
from tunnelprobe.data.finding import Finder
from tunnelprobe.data.folder_checks import MASK_WORDS
from tunnelprobe.data.given_splits import split_by_columns, split_of_file
from tunnelprobe.data.images import FileImages
from tunnelprobe.data.labels import NO_LABEL, labels_of
from tunnelprobe.data.lists import read_list
from tunnelprobe.data.modalities import TEXT, mismatch
from tunnelprobe.data.options import SourceRequest
from tunnelprobe.data.spellings import words_of
from tunnelprobe.data.texts import FILE_COLUMNS, list_texts, text_column
from tunnelprobe.errors import Flag, InputError, some_of, suggest
from tunnelprobe.names import as_names
from tunnelprobe.progress import without_notes

logger = logging.getLogger(__name__)

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *JSON_SUFFIXES, ".parquet", ".pq")


def list_manifest(path: Path, options: SourceRequest, dataset: Finder | None = None) -> Listing:
    """`dataset` holds the files of the folder in which the table was found, if it was not given itself."""
    own = Finder(path.absolute().parent, options.modality)
    finders = [own] if dataset is None else [dataset] if dataset.root == own.root else [own, dataset]
    if options.root is not None:
        finders.insert(0, Finder(Path(options.root).absolute(), options.modality))
    table = read_manifest(path, options, finders)
    within = path.absolute().relative_to(dataset.root).as_posix() if dataset else path.name
    companion = None if dataset else _companion(path, table, finders, options)
    if options.modality == TEXT and (texts := text_column(table, path, options)):
        listing = list_texts(table, texts, path, within, options)
        return replace(listing, unread_split=listing.unread_split or companion)
    named = named_columns(table.columns, options)
    column, finder = find_input(table, named.get("input_column"), finders, path, options)
    cells = _stripped(table[column])
    if "" in cells:
        raise InputError(
            f"{path}: data row {cells.index('') + 1} has no {column}. Fill it in or remove the row."
        )
    label = named.get("label_column") or find_column(table.columns, "label")
    names = labels_of(table, label)

    whole = ListedRows(FileImages(finder.root, cells), range(len(cells)), cells, names, table, path.name)
    listing = split_by_columns("manifest", whole, path, [column, label])
    files = list(cells)
    own_split = split_of_file(within)
    for split, part in listing.parts.items():
        found = finder.find(part.ids, own_split or (split if len(listing.parts) > 1 else None), path)
        for row, file in zip(part.indices, found, strict=True):
            files[row] = file
    file, count = Counter(files).most_common(1)[0]
    if count > 1:
        noun = options.modality.noun
        raise InputError(f"{path} lists {file} {count} times. Give each {noun} one row, with one label.")
    inside = own.root.relative_to(dataset.root) if dataset and finder is own else Path()
    ids = [f"{inside}/{file}" for file in files] if inside.name else files
    if table.width == 1 and label is None:  # a bare list: each file's folder is its class
        names = [file.rpartition("/")[0].rpartition("/")[2] for file in files]
        names = names if all(names) and len(set(names)) > 1 else [NO_LABEL] * len(files)

    whole = replace(whole, images=FileImages(finder.root, files), ids=ids, names=names)
    parts = {split: replace(whole.take(p.indices), origin=p.origin) for split, p in listing.parts.items()}
    followed = {*named, *(["root"] if options.root is not None and finder is finders[0] else [])}
    unread = listing.unread_split or companion or _split_by_folders(files)
    return replace(
        listing, parts=parts, label_column=label, followed=frozenset(followed), unread_split=unread
    )


def _companion(path: Path, table: pl.DataFrame, finders: list[Finder], options: SourceRequest) -> str | None:
    """A test.csv beside train.csv. One with fewer columns is a competition's, and has no labels."""
    for word in ("test", "val", "valid"):
        other = path.with_name(path.name.replace("train", word))
        with suppress(InputError), without_notes():
            if (
                other != path
                and other.is_file()
                and read_manifest(other, options, finders).columns == table.columns
            ):
                return f"{other.name} lies beside it. To test on that, give their folder"
    return None


def _split_by_folders(files: list[str]) -> str | None:
    folders = {file.rpartition("/")[0] for file in files}
    splits = {split_of_file(folder) for folder in folders}
    if None in splits or len(splits) < 2:
        return None
    return "its files lie in folders that are named for splits. To follow those, add a column named split"


def _stripped(column: pl.Series) -> list[str]:
    return column.str.strip_chars().fill_null("").to_list()


def read_manifest(path: Path, options: SourceRequest, finders: list[Finder]) -> pl.DataFrame:
    failure, table = None, pl.DataFrame()
    texts = [options.texts_column] if options.texts_column else []
    try:
        table = read_cells(
            path,
            (*FILE_COLUMNS, "label", "split", *texts),
            texts=options.texts_column,
            column_names=as_names(options.column_names),
        )
    except InputError as error:
        failure = error
    if not options.column_names and not find_column(
        table.columns, options.input_column, *FILE_COLUMNS, *texts
    ):
        for finder in finders:
            if (listed := read_list(path, table.columns, finder)) is not None:
                return listed
    if failure:
        raise failure
    return table


def find_input(
    table: pl.DataFrame, given: str | None, finders: list[Finder], path: Path, options: SourceRequest
) -> tuple[str, Finder]:
    """The column that is named for it, or else the only one whose cells name files, and where they lie."""
    named = given or find_column(table.columns, *FILE_COLUMNS)
    columns = [named] if named else [c for c in table.columns if not MASK_WORDS.intersection(words_of(c))]
    heads = {name: _stripped(table[name].drop_nulls().head(1000)) for name in columns}
    # Labels 0 and 1 are not the images 0.png and 1.png.
    heads = {name: cells for name, cells in heads.items() if named or len(set(cells)) > len(cells) / 2}
    rooted = options.root is not None
    for stage in (finders[:rooted], finders[rooted:]):
        for names_files, finder in [(test, f) for test in (Finder.has_paths, Finder.has_ids) for f in stage]:
            found = [name for name, cells in heads.items() if names_files(finder, cells)]
            if len(found) > 1:
                problem = f"{path}: each of the columns {some_of(found)} names files. Choose one with "
                raise InputError(problem, Flag("input_column"), ".")
            if found:
                if not named:
                    logger.info("%s: the column %s names the files.", path, found[0])
                return found[0], finder
    root, remedy = finders[0].root, (Flag("root"), " the folder that holds them.")
    if named:
        raise InputError(
            f"{path} lists {next(iter(heads[named]), 'nothing')}, but neither that nor those after it are in "
            f"{root}. Paths are read from the manifest's folder: correct them, or give ",
            *remedy,
        )
    if wanted := options.input_column:
        problem = f" {wanted}: {path} has no such column. {suggest(wanted, table.columns)}"
        raise InputError(Flag("input_column"), problem, *header_advice(table, path))
    other = mismatch(filter(None, table.row(0)), options.modality)
    if find_column(table.columns, *TEXT.keys):
        other = f"It has texts, and the model reads {options.modality.nouns}. "
    raise InputError(
        f"{path} has no column path, and none of {some_of(table.columns)} names files in {root}. "
        f"{other}Give ",
        *(Flag("input_column"), " the column that names them, and ", *remedy),
    )

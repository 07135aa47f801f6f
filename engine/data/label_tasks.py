"""Telling lists of labels, and counts, from the names of classes."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tunnelprobe.data.columns import words_of

Evidence = Literal["yes", "no", "unclear"]

_BRACKETED = re.compile(r"\[.*\]|\((['\"].*|[0-9, ]*)\)|\{(['\"].*|[0-9, ]*)\}")
_QUOTED_ITEM = re.compile(r"'((?:[^'\\]|\\.)*)'|\"((?:[^\"\\]|\\.)*)\"")
_SPACED_INTEGERS = re.compile(r"[0-9]+( [0-9]+)*")
_CLASS_WORDS = {"label", "labels", "class", "classes", "category", "id", "target", "y"}
_FEW_VALUES = 10


def _bracketed_items(text: str) -> list[str]:
    inside = text[1:-1]
    if quoted := _QUOTED_ITEM.findall(inside):
        return [re.sub(r"\\(['\"])", r"\1", single or double).strip() for single, double in quoted]
    return _split(inside, "," if "," in inside or not _SPACED_INTEGERS.fullmatch(inside.strip()) else " ")


def _split(text: str, separator: str) -> list[str]:
    return [item for piece in text.split(separator) if (item := piece.strip())]


def split_lists(texts: Collection[str]) -> dict[str, list[str]]:
    """Return the items of each text, in a column that is known to hold lists."""
    if any("|" in text for text in texts):
        return {text: _split(text, "|") for text in texts}
    present = [mark for mark in ";,+ " if any(mark in text for text in texts)]
    # A plus or a space is often part of one name, so it divides only where the column shows that it does.
    likely = [mark for mark in present if mark in ";," or _divides(texts, mark) != "no"]
    separator = likely[0] if likely else "|"
    return {
        text: _bracketed_items(text) if _BRACKETED.fullmatch(text) else _split(text, separator)
        for text in texts
    }


def holds_lists(texts: Collection[str]) -> tuple[Evidence, str]:
    """Return whether these distinct cells are lists of labels, and a cell that shows it."""
    for text in texts:
        if "|" in text and text.strip("|"):
            return "yes", text
    for text in texts:
        if _BRACKETED.fullmatch(text) and len(_bracketed_items(text)) != 1:
            if sum(bool(_BRACKETED.fullmatch(other)) for other in texts) > len(texts) / 2:
                return "yes", text
            break
    for separator in ";,+ ":
        if (evidence := _divides(texts, separator)) != "no":
            return evidence, next(text for text in texts if len(_split(text, separator)) > 1)
    return "no", ""


def _divides(texts: Collection[str], separator: str) -> Evidence:
    """Return whether a separator lies between labels, or inside names such as "tench, Tinca tinca".

    The items of lists come back in other cells: alone, or in other company and at other places.
    """
    lists = [items for text in texts if separator in text and len(items := _split(text, separator)) > 1]
    if not lists:
        return "no"
    alone = {text for text in texts if separator not in text}
    n_cells_with = Counter(item for items in lists for item in set(items)) + Counter(alone)
    n_recurring = sum(all(n_cells_with[item] > 1 for item in items) for items in lists)
    n_all_alone = sum(alone.issuperset(items) for items in lists)
    half = len(lists) / 2

    if separator in "+ ":
        if separator == " " and all(map(_SPACED_INTEGERS.fullmatch, texts)) and n_recurring >= half:
            return "yes"
        are_combinations = len(lists) > 2 * len(n_cells_with) and len(set(map(len, lists))) > 2
        if are_combinations and n_recurring >= half:
            return "yes"
        return "unclear" if n_all_alone > 1 and n_all_alone >= half else "no"

    firsts = {items[0] for items in lists}
    laters = {item for items in lists for item in items[1:]}
    if n_recurring >= half:
        return "yes" if alone & (firsts | laters) or firsts & laters else "unclear"
    n_any_alone = sum(not alone.isdisjoint(items) for items in lists)
    has_combinations = n_all_alone >= len(lists) / 10 or (n_any_alone >= half and len(lists) > 1)
    return "unclear" if has_combinations or (separator == ";" and n_any_alone) else "no"


def decimals_may_be_lists(texts: Collection[str]) -> bool:
    """Return whether numbers such as 0,2 are mostly made of whole numbers that also stand alone."""
    pairs = [text.split(",") for text in texts if "," in text]
    n_all_alone = sum(all(item in texts for item in items) for items in pairs)
    return n_all_alone > 0 and n_all_alone >= len(pairs) / 2


def are_numbered(values: Collection[float]) -> bool:
    """Return whether distinct whole numbers run from 0 or 1, with none left out."""
    return min(values) in (0, 1) and max(values) - min(values) == len(values) - 1


def may_be_counts(n_rows_of: Mapping[float, int], column: str) -> bool:
    """Return whether whole numbers, each with its number of rows, may be amounts and not classes' numbers.

    Classes are numbered in a row, and how common one is says nothing of the next. A column
    whose name says that it holds classes needs stronger signs than another.
    """
    values = sorted(n_rows_of)
    if len(values) < 6:
        return False
    n_rows = np.array([n_rows_of[value] for value in values])
    are_many = len(values) > _FEW_VALUES
    numbered = are_numbered(values)
    spread = n_rows.max() / n_rows.min()
    are_smooth = spread > 4 and (_has_one_peak(n_rows) or _neighbours_agree(np.log(n_rows)))
    if _CLASS_WORDS.intersection(words_of(column)):
        # Long-tailed datasets number their classes from the commonest down.
        has_peak = are_smooth and n_rows[0] < n_rows.max() / 2
        are_scattered = not numbered and (spread > 2 or np.median(n_rows) == 1)
        return bool(are_many and (has_peak or are_scattered))
    return bool(are_smooth or (are_many and (not numbered or spread > 4)))


def _has_one_peak(heights: NDArray[np.int64]) -> bool:
    """Return whether a histogram rises to a peak and then dwindles to a thin tail."""
    tail = heights.max() / 10
    steps = np.diff(np.maximum(heights, tail))  # the order of the lowest bars is chance
    peak = heights.argmax()
    dwindles = heights[-1] <= tail and len(np.unique(heights)) > 4
    return bool(dwindles and (steps[:peak] >= 0).all() and (steps[peak:] <= 0).all())


def _neighbours_agree(heights: NDArray[np.float64]) -> bool:
    """Return whether a histogram changes much less from one bar to the next than it does in all."""
    return bool(np.mean(np.diff(heights) ** 2) < 0.6 * heights.var())

"""Seeded draws of rows. They depend on nothing but the seed and the names, so they are the same anywhere."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from tunnelprobe.data.dataset import ListedRows

TEST_SHARE = 0.2


def shuffled(names: Iterable[str], salt: str) -> list[str]:
    return sorted(names, key=lambda name: _rank(salt, name))


def first_of_each_class(part: ListedRows, count: int, salt: str) -> ListedRows:
    return part.take(sorted(row for rows in _shuffled_by_class(part, salt) for row in rows[:count]))


def held_count(n_rows: int) -> int:
    """Of a class. One with two or more rows is on both sides; a lone row stays in train."""
    return max(1, round(TEST_SHARE * n_rows)) if n_rows > 1 else 0


def held_rows(part: ListedRows, seed: int) -> set[int]:
    classes = _shuffled_by_class(part, f"split {seed}")
    return {row for rows in classes for row in rows[: held_count(len(rows))]}


def held_groups(names: Sequence[str], groups: Sequence[str], seed: int) -> set[int]:
    """The rows of whole groups, as near to that share of each class as they come. Every class stays in train.

    Not scikit-learn's StratifiedGroupKFold: it may put all of a class in test, it refuses small classes, and
    its draws may change with its version, which would orphan a cache.
    """
    counts: dict[str, Counter[str]] = {group: Counter() for group in shuffled(set(groups), f"split {seed}")}
    for name, group in zip(names, groups, strict=True):
        counts[group][name] += 1
    total, held, chosen = Counter(names), Counter[str](), set()

    def hold(group: str) -> None:
        if all(held[name] + n < total[name] for name, n in counts[group].items()):
            held.update(counts[group])
            chosen.add(group)

    for group, own in counts.items():  # if it lowers the sum over classes of (held − wanted)² / total
        if sum(n * (2 * (held[c] - TEST_SHARE * total[c]) + n) / total[c] for c, n in own.items()) < 0:
            hold(group)
    for group in sorted(counts, key=lambda group: counts[group].total()):  # for the classes that got none
        if not all(held[name] for name in counts[group]):
            hold(group)
    return {row for row, group in enumerate(groups) if group in chosen}


def _shuffled_by_class(part: ListedRows, salt: str) -> Iterable[list[int]]:
    classes: dict[str, list[int]] = defaultdict(list)
    for row in sorted(range(len(part.ids)), key=lambda row: _rank(salt, part.ids[row])):
        classes[part.names[row]].append(row)
    return classes.values()


def _rank(salt: str, name: str) -> bytes:
    """Sorting by a hash shuffles alike on every machine, and smaller subsets lie inside larger ones."""
    return hashlib.sha256(f"{salt}:{name}".encode()).digest()

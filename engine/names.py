"""Names as users give them: lists with commas, and globs."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from tunnelprobe.errors import InputError, suggest

Names = str | Sequence[str]


def as_names(names: Names | None) -> list[str]:
    """Distinct names from a list, or from one string with commas."""
    parts = names.split(",") if isinstance(names, str) else names or ()
    return list(dict.fromkeys(part.strip() for part in parts if part.strip()))


def match_names(patterns: Names | None, names: Sequence[str], kind: str, where: object) -> list[str]:
    """The names that equal, or else match, the patterns; all for None. Every pattern must find something."""
    chosen = set(names if patterns is None else ())
    for pattern in as_names(patterns):
        found = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
        if not found:
            hint = suggest(pattern, dict.fromkeys(names))
            raise InputError(f'There is no {kind} "{pattern}" in {where}. {hint}')
        chosen.update(found)
    return [name for name in dict.fromkeys(names) if name in chosen]

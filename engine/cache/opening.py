"""Opening several caches for one table, in which a name must mean one backbone."""

import os
from collections.abc import Iterable

from tunnelprobe.cache.reading import Cache, open_cache
from tunnelprobe.errors import Flag, InputError
from tunnelprobe.files import PathLike

Caches = PathLike | Iterable[PathLike]


def open_caches(paths: Caches, *, disjoint: bool = False) -> list[Cache]:
    """Each cache once. Several may hold one backbone's datasets: with `disjoint`, each dataset once."""
    given = [paths] if isinstance(paths, str | os.PathLike) else paths
    caches = list({cache.path.resolve(): cache for cache in map(open_cache, given)}.values())
    named: dict[str, list[Cache]] = {}
    for cache in caches:
        for other in named.setdefault(cache.backbone, []):
            both = f"{other.path} and {cache.path}"
            if other.identity != cache.identity:
                raise InputError(
                    f'{both} hold different backbones, both named "{cache.backbone}". '
                    "Rename one cache, or give it another ",
                    Flag("name"),
                    ".",
                )
            if disjoint and (shared := sorted(set(other.datasets) & set(cache.datasets))):
                raise InputError(f'{both} both hold "{shared[0]}". Give only one of them.')
        named[cache.backbone].append(cache)
    return caches

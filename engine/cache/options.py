"""The options that say what a cache calls its backbone, and how it holds features."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from tunnelprobe.kinds import FLAG, PATH, TEXT, choice
from tunnelprobe.options import Option, Options

STORE = choice("float16", "float32", "uint8")
CACHE = Option(PATH.named("CACHE.zarr"), "The cache to make or to add to.", study=False)


@dataclass(frozen=True, kw_only=True)
class CacheOptions(Options):
    """`extract` and `import` share these."""

    title = "Cache"

    name: Annotated[
        str | None,
        Option(
            TEXT.named("BACKBONE"), "The backbone's name in tables. Default: the cache's stem.", study=False
        ),
    ] = None
    id: Annotated[str | None, Option(TEXT, "The dataset that the backbone was trained on.", study=False)] = (
        None
    )
    overwrite: Annotated[
        bool, Option(FLAG, "Replace rows that were made from other inputs or settings.", study=False)
    ] = False
    variables: Mapping[str, Any] | None = None

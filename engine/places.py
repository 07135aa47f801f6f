"""Where a layer lies in its backbone: at a depth, in a part of the block there, and perhaps in one head.

    residual    the stream that runs through a transformer: its embedding, and each block's output
    attention   what a block's attention adds to that stream
    mlp         what its feed-forward network adds
    head        one head's slice of the input of the attention's output projection

A *curve* follows one part along depth. All parts share one axis, that of `--layers auto`: the embedding has
depth 1, and everything inside the first block has depth 2, as its output has.

A layer of no such part, such as a ResNet's, has no place. Its depth is its position among the cache's layers.
"""

from collections.abc import Mapping
from typing import NamedTuple

from tunnelprobe.options.parsing import Names, as_names, match_names

RESIDUAL = "residual"
ATTENTION = "attention"
MLP = "mlp"
HEAD = "head"
PARTS = (RESIDUAL, ATTENTION, MLP, HEAD)
# The words by which `--layers` takes a part from inside each block.
PART_OF_WORD = {"attention": ATTENTION, "mlp": MLP, "heads": HEAD}
_WORDS_FOR_STORED_LAYERS = PART_OF_WORD | {"auto": RESIDUAL, "residual": RESIDUAL}


class Place(NamedTuple):
    """A layer's place. A cache stores these fields under their names."""

    depth: int  # counted from 1; it is the `layer_index` of tables
    part: str  # one of `PARTS`
    head: int | None = None  # counted from 0, as a model's own code counts them
    is_last: bool = False  # whether no deeper block of the backbone has this part


def match_layers(patterns: Names | None, places: Mapping[str, Place | None], where: object) -> list[str]:
    """Return the layers that some patterns name, as `match_names` does. A word such as "heads" takes a part.

    `places` has every layer, with its place if it has one. A layer that has such a word for its name wins.
    """
    if patterns is None:
        return list(places)
    expanded: list[str] = []
    for pattern in as_names(patterns):
        part = None if pattern in places else _WORDS_FOR_STORED_LAYERS.get(pattern)
        expanded += [name for name, place in places.items() if place and place.part == part] or [pattern]
    return match_names(expanded, list(places), "layer", where)

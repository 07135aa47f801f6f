"""Whether some layers lie one after another in depth. Only then can a drop along them be a tunnel.

Heads lie side by side, attention and MLP outputs alternate, and arrays that were saved in alphabetical order
put the tenth layer before the second. The probes table's `layer_order` says how far the order is known:

    traced     the trial pass found the layers along the model's main path, as for `auto`, `convs` and parts
    run        they were chosen by name, and are in the order in which they run
    given      they are in the order of an import, or of another tool's table

Unless the layers were traced, their names are all there is to go by. A name's pattern is the name with "#"
for each number, which it shares with the same layer of other blocks: "blocks.3.mlp" has "blocks.#.mlp".
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

TRACED = "traced"
RUN = "run"
GIVEN = "given"

_NUMBER = re.compile(r"\d+")
_NEGATIVE_NUMBER = re.compile(r"-\d")
_HEAD = re.compile(r"head[\W_]*s?[\W_]*\d|\d[\W_]*h[\W_]*\d+$", re.IGNORECASE)  # "heads.2", or "L3H2"
_ATTENTION = re.compile(r"att(n|ention)", re.IGNORECASE)
_PART_OF_A_BLOCK = re.compile(r"att(n|ention)|mlp|ffn|feed_?forward|resid", re.IGNORECASE)


def layer_order(attributes: Mapping[str, Any]) -> str | None:
    """Return how the order of a cache's layers is known, or None if its attributes do not say."""
    if attributes.get("settings", {}).get("origin") == "import":
        return GIVEN
    selectors = attributes.get("provenance", {}).get("layers")
    if selectors is None:
        return None
    is_traced = len(selectors) == 1 and selectors[0].partition("@")[0] in ("auto", "convs")
    all_have_places = len(attributes.get("places", {})) == len(attributes["layers"])
    return TRACED if is_traced or all_have_places else RUN


def why_no_depth_order(names: Sequence[str], order: str | None) -> str | None:
    """Return a clause that says why these layers are not in depth order, or None if nothing shows that."""
    if order == TRACED:
        return None
    checks = [_find_heads, _find_nested_layers]
    # Layers of unknown order may be those of `convs`, whose patterns can alternate along the main path.
    may_be_convs = order is None and not any(map(_ATTENTION.search, names))
    if not may_be_convs:
        checks.append(_find_parts_of_a_block)
    if order == GIVEN:
        checks.append(_find_numbers_out_of_sequence)
    for check in checks:
        reason = check(names)
        if reason:
            return reason
    return None


def _find_heads(names: Sequence[str]) -> str | None:
    """Return a clause that names two heads of one block, or None. One head of each block makes a curve."""
    first_of_block: dict[tuple[str, tuple[int, ...]], str] = {}
    for name in filter(_HEAD.search, names):
        block = (_pattern(name), _numbers(name)[:-1])  # the last number is the head's
        first = first_of_block.setdefault(block, name)
        if first != name:
            return f"{first} and {name} are heads, which lie side by side"
    return None


def _find_nested_layers(names: Sequence[str]) -> str | None:
    """Return a clause that names a module and one of its own parts, or None."""
    known = set(names)
    for name in names:
        for dot in re.finditer(r"\.", name):
            parent = name[: dot.start()]
            if parent in known:
                return f"{name} is a part of {parent}"
    return None


def _find_parts_of_a_block(names: Sequence[str]) -> str | None:
    """Return a clause that names two different parts of the same blocks, or None.

    Two patterns are such parts if their layers alternate, or if they have the same numbers and one is named
    like a part, as "mlp" is.
    """
    positions = defaultdict(list)
    for position, name in enumerate(names):
        positions[_pattern(name)].append(position)
    repeated = [pattern for pattern in positions if len(positions[pattern]) > 1]
    for first, second in pairwise(repeated):
        first_names = [names[position] for position in positions[first]]
        second_names = [names[position] for position in positions[second]]
        alternate = positions[second][0] < positions[first][-1]
        have_same_numbers = set(map(_numbers, first_names)) == set(map(_numbers, second_names))
        if alternate or (have_same_numbers and _PART_OF_A_BLOCK.search(f"{first} {second}")):
            return f"{first_names[0]} and {second_names[0]} are different parts of a block"
    return None


def _find_numbers_out_of_sequence(names: Sequence[str]) -> str | None:
    """Return a clause that names two layers of one pattern whose numbers go backwards, or None."""
    latest_of_pattern: dict[str, str] = {}
    for name in names:
        previous = latest_of_pattern.get(_pattern(name), name)
        counts_from_the_end = _NEGATIVE_NUMBER.search(name)
        if _numbers(previous) > _numbers(name) and not counts_from_the_end:
            return f"{previous} comes before {name}"
        latest_of_pattern[_pattern(name)] = name
    return None


def _pattern(name: str) -> str:
    return _NUMBER.sub("#", name)


def _numbers(name: str) -> tuple[int, ...]:
    return tuple(int(number) for number in _NUMBER.findall(name))

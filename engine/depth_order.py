"""Whether some layers lie one after another in depth. Only then can a drop along them be a tunnel.

Heads lie side by side, attention and MLP outputs alternate, and arrays that were saved in alphabetical order
put the tenth layer before the second. The probes table's `layer_order` says how far the order is known:

    traced     the trial pass found the layers along the model's main path, as for `auto` and `convs`
    run        they were chosen by name, and are in the order in which they run
    given      they are in the order of an import, or of another tool's table
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

TRACED, RUN, GIVEN = "traced", "run", "given"

_NUMBER = re.compile(r"\d+")
_HEAD = re.compile(r"head[\W_]*s?[\W_]*\d|\d[\W_]*h[\W_]*\d+$", re.IGNORECASE)
_ATTENTION = re.compile(r"att(n|ention)", re.IGNORECASE)
_PART = re.compile(r"att(n|ention)|mlp|ffn|feed_?forward|resid", re.IGNORECASE)


def layer_order(attributes: Mapping[str, Any]) -> str | None:
    """Return how the order of a cache's layers is known, or None if its attributes do not say."""
    if attributes.get("settings", {}).get("origin") == "import":
        return GIVEN
    selectors = attributes.get("provenance", {}).get("layers")
    if selectors is None:
        return None
    return TRACED if len(selectors) == 1 and selectors[0].partition("@")[0] in ("auto", "convs") else RUN


def why_no_depth_order(names: Sequence[str], order: str | None) -> str | None:
    """Return a clause that says why these layers are not in depth order, or None if nothing shows that.

    Layers whose `order` is not known may be those of `convs`, whose kinds can alternate along the main path.
    """
    if order == TRACED:
        return None
    may_alternate = order is None and not any(map(_ATTENTION.search, names))
    return (
        _heads(names)
        or _nested(names)
        or (None if may_alternate else _several_parts(names))
        or (_out_of_sequence(names) if order == GIVEN else None)
    )


def _kind(name: str) -> str:
    """Return what a name has in common with its like in other blocks."""
    return _NUMBER.sub("#", name)


def _numbers(name: str) -> tuple[int, ...]:
    return tuple(int(number) for number in _NUMBER.findall(name))


def _heads(names: Sequence[str]) -> str | None:
    """One head of each block would be a curve, so two must differ in their last number alone."""
    by_block: dict[tuple[str, tuple[int, ...]], str] = {}
    for name in filter(_HEAD.search, names):
        other = by_block.setdefault((_kind(name), _numbers(name)[:-1]), name)
        if other != name:
            return f"{other} and {name} are heads, which lie side by side"
    return None


def _nested(names: Sequence[str]) -> str | None:
    known = set(names)
    for name in names:
        for dot in re.finditer(r"\.", name):
            if name[: dot.start()] in known:
                return f"{name} is a part of {name[: dot.start()]}"
    return None


def _several_parts(names: Sequence[str]) -> str | None:
    """Two kinds of layer are parts of the same blocks if they share numbers, and alternate or say so."""
    places = defaultdict(list)
    for place, name in enumerate(names):
        places[_kind(name)].append(place)
    repeated = [kind for kind in places if len(places[kind]) > 1]
    for first, second in pairwise(repeated):
        alternate = places[second][0] < places[first][-1]
        numbers = [{_numbers(names[place]) for place in places[kind]} for kind in (first, second)]
        are_parts = numbers[0] == numbers[1] and _PART.search(first + " " + second)
        if alternate or are_parts:
            return f"{names[places[first][0]]} and {names[places[second][0]]} are different parts of a block"
    return None


def _out_of_sequence(names: Sequence[str]) -> str | None:
    latest: dict[str, str] = {}
    for name in names:
        before = latest.get(_kind(name), name)
        if _numbers(before) > _numbers(name) and not re.search(r"-\d", name):  # some count from the end
            return f"{before} comes before {name}"
        latest[_kind(name)] = name
    return None

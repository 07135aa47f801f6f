"""The places in a checkpoint that have a module's names, and how `--weights-key` chooses among them."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

from torch import nn

from tunnelprobe.backbones.checkpoints import CONTAINERS, Checkpoint, State

_WRAPPERS = ("module", "_orig_mod")
_OLDER_NAMES = (
    (r"(denselayer\d+\.(?:norm|conv))\.([12])\.", r"\1\2."),  # DenseNet, when a name could hold a dot
    (r"^blocks\.\d+\.(\d+\.(?:norm[12]|attn|ls[12]|mlp)\.)", r"blocks.\1"),  # DINOv2 trains blocks in chunks
)

_Spelling = Callable[[str], str]


@dataclass(frozen=True, eq=False)
class Place:
    """What lies under one prefix. `keys` are the checkpoint's own, by the names that the module uses."""

    prefix: str
    keys: dict[str, str]

    def state(self, checkpoint: Checkpoint) -> State:
        return {name: checkpoint.tensors[key] for name, key in self.keys.items()}


def find_places(
    checkpoint: Checkpoint, module: nn.Module, names: Collection[str], body: Collection[str]
) -> list[Place]:
    """The places with over half as many names of the `body` as the best has, the fullest first.

    One with fewer counts too if it is large enough, since a library may have renamed the rest.
    """
    found: dict[tuple[str, _Spelling], set[str]] = defaultdict(set)
    for spelling in _spellings(module, names):
        for key in checkpoint.tensors:
            for start in (0, *(dot.end() for dot in re.finditer(r"\.", key))):
                if spelling(key[start:]) in body:
                    found[key[:start], spelling].add(key)
    most = max(map(len, found.values()), default=0)
    kept: dict[tuple[str, _Spelling], set[str]] = {}
    for where, keys in sorted(found.items(), key=lambda item: -len(item[1])):
        large = 2 * sum(key.startswith(where[0]) for key in checkpoint.tensors) > len(body)
        if (2 * len(keys) > most or large) and not any(keys <= other for other in kept.values()):
            kept[where] = keys
    strong = [prefix for (prefix, _), keys in kept.items() if 2 * len(keys) > most]
    places = []
    for (prefix, spelling), keys in kept.items():
        entries = {checkpoint.entries[key] for key in keys}
        inner = tuple(other for other in strong if len(other) > len(prefix))
        named: dict[str, str] = {}
        for key, entry in checkpoint.entries.items():
            name = spelling(key.removeprefix(prefix))
            if key.startswith(prefix) and entry in entries and (name in names or not key.startswith(inner)):
                named[key if name in named else name] = key
        places.append(Place(prefix, named))
    return places


def whole_entry(checkpoint: Checkpoint, entry: str) -> Place:
    keys = [key for key, its in checkpoint.entries.items() if its == entry]
    return Place(entry, {key.removeprefix(entry): key for key in keys})


def _spellings(module: nn.Module, names: Collection[str]) -> list[_Spelling]:
    """From a key to the module's name for it: as it is, in a Sequential of its children, in its features."""
    children = {str(index): name for index, (name, _) in enumerate(module.named_children())}

    def plain(key: str) -> str:
        for older, newer in _OLDER_NAMES:
            key = key if key in names else re.sub(older, newer, key)
        return key

    def numbered(key: str) -> str:
        first, dot, rest = key.partition(".")
        return children.get(first, first) + dot + rest

    return [plain, numbered, lambda key: plain(f"features.{key}")]


def selected(weights_key: str, prefixes: Collection[str]) -> list[str]:
    """The prefix that a key names or, failing that, all those under it."""
    if (whole := f"{weights_key.rstrip('.')}.") in prefixes:
        return [whole]
    given = [part for part in _parts(weights_key) if part not in _WRAPPERS]
    path = _path(weights_key)
    under = [
        prefix
        for prefix in prefixes
        if _path(prefix)[: len(path)] == path and Counter(given) <= Counter(_parts(prefix))
    ]
    exact = {prefix: len(_parts(prefix)) for prefix in under if _path(prefix) == path}
    return [prefix for prefix, length in exact.items() if length == min(exact.values())] or under


def key_of(prefix: str, prefixes: Sequence[str]) -> str:
    """The `--weights-key` that names one of these prefixes: without containers, unless it needs them."""
    short = ".".join(_path(prefix))
    return short if short and selected(short, prefixes) == [prefix] else prefix.rstrip(".") or "."


def branches(keys: Iterable[str], prefix: str = "") -> list[str]:
    """Keys in brief: each is cut where it leaves the path to `prefix`."""
    trunk, names = _parts(prefix), []
    for parts in map(_parts, keys):
        shared = next((n for n, part in enumerate(parts) if trunk[n : n + 1] != [part]), len(parts))
        cut = ".".join(parts[: shared + 1])
        names.append(".".join(_path(cut)) or cut)
    return list(dict.fromkeys(names))


def _parts(key: str) -> list[str]:
    return [part for part in key.split(".") if part]


def _path(key: str) -> list[str]:
    return [part for part in _parts(key) if part not in (*CONTAINERS, *_WRAPPERS)]

"""The peer at its best: the fastest setting whose mean test accuracy is that of a converged run.

Every method minimises the same objective, so one run at the tightest tolerance gives that accuracy for all.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from tunnelprobe.bench.contest import Result
from tunnelprobe.bench.peer_runs import Peer, PeerRunner, cross_validating_peers, path_peer
from tunnelprobe.errors import InputError

METHODS = ("lbfgs", "newton-cg", "torch")
TOLERANCES = (1e-2, 1e-3, 1e-4)
_NAMED = (*METHODS, "cuml")
NAMES = ("best", "all", *_NAMED, "scikit-learn", "scikit-learn-full", "scikit-learn-cv")

_ACCURACY_MARGIN = 0.003 + 1e-9  # exactly 0.3 points is within it, whatever the rounding
_NOISE_MARGIN = 1.1  # on the time after which a setting has lost


@dataclass(frozen=True)
class Entry:
    peer: Peer
    optional: bool = False  # it is stopped or skipped once it cannot be the best
    field: str = "best"  # of the entries that it competes with: all, or those of a method that was named

    @property
    def tolerance(self) -> float:
        assert self.peer.tolerance is not None
        return self.peer.tolerance


def _parse_setting(name: str) -> tuple[str, float]:
    method, _, text = name.partition(":")
    try:
        if method in _NAMED and 0 < float(text) < 1:
            return method, float(text)
    except ValueError:
        pass
    raise InputError(
        f"--peers {name} is not a setting. Write it like lbfgs:1e-3, with one of {', '.join(_NAMED)} "
        "and a tolerance between 0 and 1."
    )


def _expand(name: str, device: torch.device) -> list[Entry]:
    if ":" in name:
        return [Entry(path_peer(*_parse_setting(name), device))]
    if name == "scikit-learn-cv":
        return [Entry(peer) for peer in cross_validating_peers()]
    if name.startswith("scikit-learn"):
        peer = path_peer("lbfgs", TOLERANCES[-1], device, stop_early=name == "scikit-learn")
        return [Entry(replace(peer, method=name))]
    # The likely winner goes first, since its time then limits the others'.
    likely = ("torch", "lbfgs", "newton-cg") if device.type == "cuda" else METHODS
    return [
        Entry(path_peer(method, tolerance, device), optional=name != "all", field=name)
        for method in ([name] if name in _NAMED else likely)
        for tolerance in TOLERANCES
    ]


def list_entries(names: Sequence[str], device: torch.device) -> list[Entry]:
    """Each setting once, in the order of running: the converged run first."""
    entries: dict[tuple[str, float], Entry] = {}
    for entry in (entry for name in names for entry in _expand(name, device)):
        key = entry.peer.method, entry.tolerance
        if key not in entries or not entry.optional:
            entries[key] = entry
    tightest = min(entries.values(), key=lambda entry: entry.tolerance, default=None)
    return sorted(entries.values(), key=lambda entry: entry is not tightest)


def race(entries: Sequence[Entry], runner: PeerRunner) -> Iterator[Result]:
    """A result for each entry. Those that qualify are all `slower`, until `mark_best` has seen them."""
    fastest: dict[str, float] = defaultdict(lambda: math.inf)  # in each field
    floor = None
    settled: dict[str, float] = {}  # for a method, a tolerance that qualified or was too slow
    for entry in entries:
        peer = entry.peer
        if entry.optional and entry.tolerance < settled.get(peer.method, 0):  # a tighter one only adds work
            yield Result(peer.method, peer.solver, None, None, peer.tolerance, "skipped")
            continue
        result = runner.once(peer, _NOISE_MARGIN * fastest[entry.field] if entry.optional else math.inf)
        if result.status != "stopped":
            floor = result.accuracy - _ACCURACY_MARGIN if floor is None else floor
            if result.accuracy < floor:
                yield replace(result, status="too loose")  # no ratio uses its time, so one run serves
                continue
            result = replace(runner.repeated(peer, result), status="slower")
            for field in (entry.field, "best"):
                fastest[field] = min(fastest[field], result.seconds)
        settled[peer.method] = max(entry.tolerance, settled.get(peer.method, 0))
        yield result


def mark_best(results: Sequence[Result]) -> list[Result]:
    """Gives the fastest of those that qualified the status `best`."""
    best = min((one for one in results if one.status == "slower"), key=lambda one: one.seconds, default=None)
    return [replace(one, status="best") if one is best else one for one in results]

"""Reading weight files safely, and loading them only where they match."""

import argparse
import logging
import pathlib
import pickle
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from tunnelprobe.errors import InputError

State = dict[str, Tensor]

_CONTAINERS = ("state_dict", "model", "model_state_dict", "model_state", "net", "network", "module")
_HEAD = re.compile(r"(fc|heads?|head_dist|classifier|projection_head|projector|prototypes|AuxLogits|aux\d)\.")

logger = logging.getLogger(__name__)


def _harmless_classes() -> list[Any]:
    """What training scripts keep beside the weights: their arguments, and scores as NumPy numbers."""
    scalar, array = np.float64().__reduce__()[0], np.empty(0).__reduce__()[0]
    numpy_1 = [(scalar, "numpy.core.multiarray.scalar"), (array, "numpy.core.multiarray._reconstruct")]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}
    paths = (pathlib.PurePosixPath, "pathlib.PosixPath"), (pathlib.PureWindowsPath, "pathlib.WindowsPath")
    return [argparse.Namespace, np.dtype, np.ndarray, scalar, array, *numpy_1, *dtypes, *paths]


def read_checkpoint(path: Path) -> State:
    """The weights in a file, on the CPU, without wrapper prefixes. No code in the file is run."""
    if not path.is_file():
        raise InputError(f"--weights {path} is not a file. Give a .pt, .pth, .bin or .safetensors file.")
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    try:
        with torch.serialization.safe_globals(_harmless_classes()):
            content = load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
    except Exception as error:
        needed = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and needed:
            raise InputError(
                f"--weights {path} is a pickle that would run {needed[1]}, so it is refused. If you trust "
                "it, load it yourself and save only the weights: torch.save(model.state_dict(), FILE)."
            ) from error
        raise InputError(
            f"--weights {path} is damaged, or is not a torch or safetensors file of weights "
            f"({type(error).__name__}). Copy it again, or save one with torch.save(model.state_dict(), FILE)."
        ) from error
    while isinstance(content, Mapping) and (
        inner := [key for key in _CONTAINERS if isinstance(content.get(key), Mapping)]
    ):
        content = content[inner[0]]
    items = content.items() if isinstance(content, Mapping) else ()
    state = {_unwrapped(str(key)): value for key, value in items if isinstance(value, Tensor)}
    if not state:
        has = f"the entries {_some(map(str, content))}" if isinstance(content, Mapping) else "no dictionary"
        raise InputError(
            f"--weights {path} has {has}, and no weights at the top or under state_dict or model. "
            "Save the ones to probe with torch.save(model.state_dict(), FILE)."
        )
    return state


def _unwrapped(key: str) -> str:
    """A key without what DataParallel and torch.compile put into it."""
    return re.sub(r"(?<![^.])(module|_orig_mod)\.", "", key)


def load_weights(module: nn.Module, state: State, source: str) -> tuple[str, ...]:
    """Load every weight or none. Only the classifier may differ; returns the keys that stay untrained."""
    own = module.state_dict()
    keys = {_unwrapped(key): key for key in own}
    head = _head_keys(module)
    optional = {key for key in keys if key.endswith("num_batches_tracked")}
    state = _under_prefix(state, set(keys) - head - optional, source)
    untrained = {key for key in head if key not in state or state[key].shape != own[keys[key]].shape}
    problems = {
        "lacks": [key for key in keys if key not in state and key not in head | optional],
        "has no place for": [key for key in state if key not in keys and not _HEAD.match(key)],
        "has other shapes for": [
            f"{key} ({tuple(state[key].shape)}, not {tuple(own[keys[key]].shape)})"
            for key in keys
            if key in state and key not in head and state[key].shape != own[keys[key]].shape
        ],
    }
    if any(problems.values()):
        raise mismatch(source, problems)
    loaded = {key: state.get(plain, own[key]) for plain, key in keys.items()}
    loaded |= {keys[key]: torch.zeros_like(own[keys[key]]) for key in untrained}  # a stable fingerprint
    module.load_state_dict(loaded)
    return tuple(sorted(keys[key] for key in untrained))


def mismatch(source: str, problems: Mapping[str, Iterable[str]]) -> InputError:
    wording = {"has no place for": "has weights that the model has no place for:"}
    found = [f"{wording.get(what, what)} {_some(keys)}" for what, keys in problems.items() if keys]
    return InputError(f"{source}: the file {'; it '.join(found)}. Check that --model is their architecture.")


def is_head(key: str) -> bool:
    return _HEAD.match(key) is not None


def _head_keys(module: nn.Module) -> set[str]:
    """What has a classifier's usual name, and the last linear layer unless a block holds it."""
    linear = [path for path, part in module.named_modules() if isinstance(part, nn.Linear)]
    last = tuple(f"{path}." for path in linear[-1:] if path.count(".") <= 1)
    return {_unwrapped(key) for key in module.state_dict() if is_head(key) or key.startswith(last)}


def _under_prefix(state: State, needed: set[str], source: str) -> State:
    """The part of a larger model's weights that is this backbone, such as `backbone.` or `model.`."""
    if not needed or needed <= set(state):
        return state
    sample = min(needed)
    candidates = [key.removesuffix(sample) for key in state if key.endswith(f".{sample}")]
    prefixes = [prefix for prefix in candidates if all(prefix + key in state for key in needed)]
    if len(prefixes) > 1:
        raise InputError(
            f"{source}: the file holds this model more than once, under {_some(map(repr, prefixes))}. "
            "Save the one to probe in a file of its own."
        )
    if not prefixes:
        return state
    logger.info("Using the weights under the prefix %r.", prefixes[0])
    return {
        key.removeprefix(prefixes[0]): value for key, value in state.items() if key.startswith(prefixes[0])
    }


def _some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")

"""The hashes by which a cache recognises its backbone.

The *exact fingerprint* covers everything that a module holds and prints. But another version of a library
may print the same model in another way. So a cache also stores a *signature*, which knows a backbone by
what it holds and computes. A signature is JSON with two keys:

- `weights` is the *portable fingerprint*, which leaves out what the modules print.
- `trial` has a few numbers for each layer, which sum up its features of one fixed input.

All of these are stored in caches, so nothing that enters one may change.
"""

import ast
import hashlib
import inspect
import json
import re
import textwrap
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tunnelprobe.backbones.backbone import Backbone
from tunnelprobe.backbones.lazy_weights import LazyWeight

Signature = dict[str, Any]

# A module class from any other package is the user's, and its source code is hashed.
_LIBRARIES = ("torch", "torchvision", "timm", "transformers", "tunnelprobe")
_HEX_DIGITS = 32
# A layer's summary has the products of its features with cosine waves of these frequencies.
_FREQUENCIES = np.array([0.7, 1.3, 2.1, 2.9])
# How far two summaries may differ, as a share of the features' norm. Between devices, float32 differs by
# under a tenth of this.
_TOLERANCE = 1e-4


class Fingerprints(NamedTuple):
    """Two hashes, both of the weights' values, the model's arguments and the code of the user's classes.

    `exact` also covers the settings that the modules print, so it may change with a library's version.
    `portable` covers the classes of torch's modules instead, and leaves their settings to a trial pass.
    """

    exact: str
    portable: str


def fingerprints(module: nn.Module, arguments: Mapping[str, Any]) -> Fingerprints:
    """Return both hashes of a module that was built with these arguments.

    The arguments count because they may set a plain attribute, which a module does not print.
    """
    arguments_text = json.dumps(arguments, sort_keys=True, default=repr) if arguments else ""
    exact = hashlib.sha256(_without_addresses(repr(module) + arguments_text))
    portable = hashlib.sha256(_without_addresses(_torch_classes(module) + arguments_text))
    for source in _user_sources(module):
        exact.update(source)
        portable.update(source)
    for name, value in module.state_dict().items():
        if isinstance(value, torch.Tensor):
            label = f"{name} {value.dtype} {tuple(value.shape)}"
            exact.update(label.encode())
            checksum = 0
            for block in value.blocks() if isinstance(value, LazyWeight) else [value]:
                content = block.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data
                exact.update(content)
                checksum = zlib.crc32(content, checksum)  # far quicker than a second SHA-256
            portable.update(f"{label} {checksum}".encode())
    return Fingerprints(exact.hexdigest()[:_HEX_DIGITS], portable.hexdigest()[:_HEX_DIGITS])


def signature_of(backbone: Backbone, trial: Mapping[str, Tensor]) -> Signature:
    """Return a backbone's signature. `trial` has each layer's features of the encoder's first example."""
    summaries = {layer: _summary(features) for layer, features in trial.items()}
    return {"weights": backbone.portable_fingerprint, "trial": summaries}


def signatures_agree(stored: Signature | None, found: Signature) -> bool:
    """Return whether a stored signature is of the same backbone, as judged by the layers of `found`."""
    if stored is None or stored["weights"] != found["weights"]:
        return False
    for layer, summary in found["trial"].items():
        stored_summary = stored["trial"].get(layer)
        if stored_summary is None:
            return False
        norm = stored_summary[0]
        if not np.allclose(summary, stored_summary, rtol=0, atol=_TOLERANCE * norm):
            return False
    return True


def _without_addresses(text: str) -> bytes:
    """Encode a text without the memory addresses in it, which differ from run to run."""
    return re.sub(r" at 0x[0-9a-fA-F]+", "", text).encode()


def _torch_classes(module: nn.Module) -> str:
    """Return the path and class of each of torch's modules. A trial pass may not tell ReLU from ReLU6."""
    entries = []
    for path, part in module.named_modules():
        if type(part).__module__.startswith("torch."):
            entries.append(f"{path}:{type(part).__name__}")
    return " ".join(entries)


def _user_sources(module: nn.Module) -> list[bytes]:
    """Return the source code of each of the user's module classes, without comments and layout."""
    sources = []
    for module_class in dict.fromkeys(map(type, module.modules())):
        package = module_class.__module__.partition(".")[0]
        if package not in _LIBRARIES:
            with suppress(OSError, TypeError, SyntaxError):  # a class typed in at a prompt has no source
                tree = ast.parse(textwrap.dedent(inspect.getsource(module_class)))
                sources.append(ast.unparse(tree).encode())
    return sources


def _summary(features: Tensor) -> list[float]:
    """Return the features' norm, and then their products with some fixed waves, to six digits."""
    values = np.nan_to_num(features.cpu().numpy()).astype(np.float64).ravel()
    waves = np.cos(np.outer(_FREQUENCIES, np.arange(len(values))))
    numbers = (np.linalg.norm(values), *(waves @ values))
    return [float(f"{number:.6g}") for number in numbers]

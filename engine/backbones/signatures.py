"""Knowing a backbone by what it holds and computes, whatever a library's version prints for its modules.

A signature is JSON: under `weights` a portable hash, and under `trial` a few numbers for each layer, which
sum up its features for one fixed input.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from tunnelprobe.backbones.backbone import Backbone

Signature = dict[str, Any]

_FREQUENCIES = np.array([0.7, 1.3, 2.1, 2.9])
_TOLERANCE = 1e-4  # of the features' norm; float32 differs between devices by under a tenth of it


def signature_of(backbone: Backbone, trial: Mapping[str, Tensor]) -> Signature:
    """`trial` has each layer's features of the encoder's first example."""
    summaries = {layer: _summary(features) for layer, features in trial.items()}
    return {"weights": backbone.portable_fingerprint, "trial": summaries}


def agrees(stored: Signature | None, found: Signature) -> bool:
    """Whether a stored signature is of the same backbone, as judged by the layers of `found`."""
    if stored is None or stored["weights"] != found["weights"]:
        return False
    for layer, summary in found["trial"].items():
        before = stored["trial"].get(layer)
        if before is None or not np.allclose(summary, before, rtol=0, atol=_TOLERANCE * before[0]):
            return False
    return True


def _summary(features: Tensor) -> list[float]:
    """Return the features' norm, and then their products with some fixed waves."""
    values = np.nan_to_num(features.cpu().numpy()).astype(np.float64).ravel()
    waves = np.cos(np.outer(_FREQUENCIES, np.arange(len(values))))
    return [float(f"{number:.6g}") for number in (np.linalg.norm(values), *(waves @ values))]

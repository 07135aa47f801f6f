"""Telling a resumed run from another run, by whether its weights descend from those of an earlier step.

Training keeps a weight on the same side of its layer's median more often than not. Two runs that were drawn
with different seeds agree only as often as coins do. So a few thousand such signs are kept for each step.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

Signs = NDArray[np.bool_]

_SAMPLED_WEIGHTS = 4096
_FEWEST_TO_JUDGE = 256
_STANDARD_ERRORS = 3


def weight_signs(module: nn.Module) -> Signs:
    """Return, for an even sample of the module's matrices and kernels, which lie above their median."""
    # Biases and the gains of normalisations are left out, since every run starts them alike.
    matrices = [weight.detach() for weight in module.parameters() if weight.ndim > 1 and weight.numel()]
    signs = [np.zeros(0, bool)]
    for matrix in matrices:
        count = min(matrix.numel(), math.ceil(_SAMPLED_WEIGHTS / len(matrices)))
        places = torch.arange(count, device=matrix.device) * matrix.numel() // count
        sample = matrix.take(places).float().cpu()
        signs.append((sample > sample.median()).numpy())
    return np.concatenate(signs)


def are_unrelated(earlier: Signs, later: Signs) -> bool:
    """Return whether two sets of weights agree no more than those of independent runs would."""
    if len(earlier) != len(later):
        return True
    if len(later) < _FEWEST_TO_JUDGE:
        return False
    standard_error = 0.5 / math.sqrt(len(later))
    return bool(np.mean(earlier == later) < 0.5 + _STANDARD_ERRORS * standard_error)

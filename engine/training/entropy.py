"""The entropy term of Harun et al. 2025, which works against the collapse of a network's features."""

import torch
from torch import Tensor

from tunnelprobe.errors import InputError

_NEAREST = 1e-8  # a squared distance; it keeps the loss and its gradient finite for equal rows


def entropy_loss(features: Tensor) -> Tensor:
    """Minus the mean log distance from each normalised row to its nearest neighbour in the batch.

    `features` is batch × features. Add it to a loss, with a weight such as 0.05. It is worked out in at least
    float32, under autocast too, and is 0 for a batch of one.
    """
    if features.ndim != 2:
        raise InputError(
            f"entropy_loss takes batch × features, not {tuple(features.shape)}. Pool them first."
        )
    with torch.autocast(features.device.type, enabled=False):
        wide = features.to(torch.promote_types(features.dtype, torch.float32))
        if len(wide) < 2:
            return 0 * wide.sum()
        rows = torch.nn.functional.normalize(wide, dim=1)
        with torch.no_grad():
            centred = rows - rows.mean(0)  # collapsed rows differ by less than their products' rounding
            nearest = torch.cdist(centred, centred).fill_diagonal_(torch.inf).argmin(1)
        squared = (rows - rows.index_select(0, nearest)).square().sum(1)
        return -0.5 * (squared + _NEAREST).log().mean()

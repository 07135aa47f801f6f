"""Which axis of a tensor holds what. Sizes cannot tell when H = W = C, so the channel axis is followed.

A layout spells the axes: B is the batch, C the channels, H and W a map's sides, and T tokens. A few
models of texts have S, several streams for each token.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

TRIAL_IMAGES = 2
LAYOUTS = ("BCHW", "BHWC", "BTC", "TBC", "BCT")

_CHANNELS_FIRST = ("conv1d", "conv2d", "conv_transpose", "batch_norm", "group_norm", "instance_norm")
_CHANNELS_LAST = ("linear", "multi_head_attention_forward", "embedding")
_MAY_MOVE_AXES = ("reshape", "flatten", "einsum", "matmul", "__matmul__", "bmm", "unfold")


def channel_axis(
    op: str, arguments: Sequence[object], output: Tensor, source: Tensor, axis: int | None
) -> int | None:
    """The channel axis of an operation's output, given that of the tensor it came from. None is unknown."""
    last = output.ndim - 1
    if (known := axis_read_by(op, output)) is not None:
        return known
    if op in ("layer_norm", "rms_norm") and torch.as_tensor(arguments[1]).numel() == 1:
        return last
    if axis is None:
        return None
    channels = source.shape[axis]
    if channels > 1 and output.untyped_storage().data_ptr() == source.untyped_storage().data_ptr():
        found = [
            a for a in range(last + 1) if output.shape[a] > 1 and output.stride(a) == source.stride(axis)
        ]
    elif output.ndim == source.ndim and op not in _MAY_MOVE_AXES:
        return axis
    elif op in ("reshape", "flatten") and axis == source.ndim - 1 and output.shape[-1] == channels:
        return last
    else:
        found = [a for a in range(1, last + 1) if output.shape[a] == channels]
    return found[0] if len(found) == 1 else None


def axis_read_by(op: str, tensor: Tensor) -> int | None:
    """The channel axis that an operation takes for granted."""
    if op.startswith(_CHANNELS_FIRST):
        return 1
    return tensor.ndim - 1 if op in _CHANNELS_LAST else None


def layout_of(shape: Sequence[int], axis: int | None) -> str | None:
    """The layout of a trial tensor with this channel axis, if it is one that can be pooled."""
    for layout in ("BC", *LAYOUTS):
        if fits(layout, shape) and (layout == "BC" or layout.index("C") == axis):
            return layout
    return None


def fits(layout: str, shape: Sequence[int]) -> bool:
    return len(layout) == len(shape) and shape[layout.index("B")] == TRIAL_IMAGES


def added_tokens(tokens: Tensor, layout: str, pieces: Sequence[Tensor]) -> tuple[int, ...]:
    """Positions that are not patches, in a sequence that has just been put together from `pieces`.

    A learned token is still the same for both trial images. One that has passed through an earlier stage
    is not, but it arrives as a piece of one or two tokens beside a longer one.
    """
    first, second = tokens.permute([layout.index(letter) for letter in "BTC"])
    added = (first == second).all(dim=1).tolist()
    lengths = [piece.shape[layout.index("T")] for piece in pieces if piece.ndim == 3]
    if sum(lengths) == len(added):
        short = [length <= 2 and length < max(lengths) for length in lengths for _ in range(length)]
        added = [constant or apart for constant, apart in zip(added, short, strict=True)]
    return () if all(added) else tuple(position for position, flag in enumerate(added) if flag)

"""From a layer's maps or tokens to one float32 row for each example."""

import torch
from torch import Tensor
from torch.nn import functional

_BLOCK_VALUES = 1 << 18  # a megabyte of float32


def pooled_width(pooling: str, channels: int) -> int:
    return channels * (2 if pooling == "both" else _grid_side(pooling) ** 2)


def _grid_side(pooling: str) -> int:
    return int(pooling.partition(":")[2] or 1)


def pool(
    tensor: Tensor,
    layout: str,
    pooling: str,
    added_tokens: tuple[int, ...] = (),
    mask: Tensor | None = None,
    token_rows: int = 1,
) -> Tensor:
    """Batch × width in new memory, which no later in-place operation can reach. Sums are in float32.

    `mask` is batch × tokens, and leaves out those where it is false. The patches are `token_rows` rows.
    """
    if layout == "BC":
        return tensor.to(torch.float32, copy=True)
    is_map = "H" in layout
    tensor = tensor.permute([layout.index(letter) for letter in ("BHWC" if is_map else "BTC")])
    if pooling == "cls":
        return tensor[:, added_tokens[0] if added_tokens else 0].to(torch.float32, copy=True)
    if pooling == "last":
        if mask is None:
            return tensor[:, -1].to(torch.float32, copy=True)
        ends = (mask.sum(1) - 1)[:, None, None].expand(-1, 1, tensor.shape[2])
        return tensor.gather(1, ends)[:, 0].float()
    patches = tensor if is_map else _patches(tensor, added_tokens)
    real = None if mask is None or is_map else _patches(mask, added_tokens)[:, :, None]
    if pooling == "max":
        patches = patches if real is None else patches.masked_fill(~real, -torch.inf)
        return patches.amax((1, 2) if is_map else 1).float()
    side = _grid_side(pooling)
    if pooling == "mean" and not is_map and real is None:
        return patches.mean(1, dtype=torch.float32)
    if real is not None:  # filled and not multiplied, since padding may hold NaN
        averages = patches.masked_fill(~real, 0).sum(1, dtype=torch.float32) / real.sum(1)
    elif is_map:
        averages = _average(patches, side)
    else:
        averages = _average(patches.unflatten(1, (token_rows, -1)), side)
    return torch.cat([tensor[:, added_tokens[0]].float(), averages], dim=1) if pooling == "both" else averages


def _patches(tokens: Tensor, added: tuple[int, ...]) -> Tensor:
    if added == tuple(range(len(added))):
        return tokens[:, len(added) :]
    return tokens[:, [position for position in range(tokens.shape[1]) if position not in added]]


def _average(maps: Tensor, side: int) -> Tensor:
    """Adaptive average pooling of batch × H × W × C maps, flattened channel-major."""
    if maps.device.type != "cpu":
        return average_in_one_pass(maps, side)
    if maps.dtype == torch.float32:
        return _adaptive_average(maps, side)
    # On a CPU every float32 sum of bfloat16 starts with a float32 copy, which is cheap only while in cache.
    step = max(1, _BLOCK_VALUES // maps[0].numel())
    return torch.cat([_adaptive_average(block.float(), side) for block in maps.split(step)])


def average_in_one_pass(maps: Tensor, side: int) -> Tensor:
    """For a GPU, which widens the values as it sums them."""
    if maps.shape[1] % side or maps.shape[2] % side:  # the cells overlap
        return _adaptive_average(maps.float(), side)
    cells: Tensor = maps.unflatten(2, (side, -1)).unflatten(1, (side, -1))
    return cells.mean((2, 4), dtype=torch.float32).permute(0, 3, 1, 2).flatten(1)


def _adaptive_average(maps: Tensor, side: int) -> Tensor:
    return functional.adaptive_avg_pool2d(maps.permute(0, 3, 1, 2), side).flatten(1)

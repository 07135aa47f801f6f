"""From a layer's maps or tokens to one float32 row for each image."""

import re
from math import isqrt

import torch
from torch import Tensor

from tunnelprobe.errors import InputError

POOLINGS = ("auto", "grid:N", "mean", "max", "cls", "patch-mean", "both")
_BLOCK_BYTES = 1 << 19  # of float32, converted and reduced while it is in a core's cache


def check_pooling(pool: str) -> None:
    if pool == "grid:N" or not (pool in POOLINGS or re.fullmatch(r"grid:[1-9]\d{0,3}", pool)):
        raise InputError(f"--pool {pool} is not a pooling. Use {', '.join(POOLINGS)}, with N as in grid:2.")


def pooled_width(pooling: str, channels: int) -> int:
    return channels * (2 if pooling == "both" else _grid_side(pooling) ** 2)


def _grid_side(pooling: str) -> int:
    return int(pooling.partition(":")[2] or 1)


def pool(tensor: Tensor, layout: str, pooling: str, added_tokens: tuple[int, ...] = ()) -> Tensor:
    """Batch × width in new memory, which no later in-place operation can reach. Sums are in float32."""
    if layout == "BC":
        return tensor.to(torch.float32, copy=True)
    is_map = "H" in layout
    tensor = tensor.permute([layout.index(letter) for letter in ("BHWC" if is_map else "BTC")])
    if pooling == "cls":
        return tensor[:, added_tokens[0]].to(torch.float32, copy=True)
    patches = tensor if is_map else _patches(tensor, added_tokens)
    if pooling == "max":
        return patches.amax((1, 2) if is_map else 1).float()
    side = _grid_side(pooling)
    if not is_map:
        rows = isqrt(patches.shape[1]) if side > 1 else 1
        patches = patches.unflatten(1, (rows, -1))
    averages = _average(patches, side)
    return torch.cat([tensor[:, added_tokens[0]].float(), averages], dim=1) if pooling == "both" else averages


def _patches(tokens: Tensor, added: tuple[int, ...]) -> Tensor:
    if added == tuple(range(len(added))):
        return tokens[:, len(added) :]
    return tokens[:, [position for position in range(tokens.shape[1]) if position not in added]]


def _average(maps: Tensor, side: int) -> Tensor:
    """Adaptive average pooling of batch × H × W × C maps, flattened channel-major."""
    n_images, height, width, _ = maps.shape
    return torch.nn.functional.adaptive_avg_pool2d(maps.permute(0, 3, 1, 2).float(), side).flatten(1).clone()

"""torchvision's random resized crop and horizontal flip, for a whole batch at once.

The random numbers are drawn apart from their use, so an image's crop does not depend on threads or device.
"""

import numpy as np
import torch
from numpy.typing import NDArray

_AREAS = (0.08, 1.0)
_WIDEST = 4 / 3
_ATTEMPTS = 10
DRAWS = 2 * _ATTEMPTS + 3  # uniform numbers an image: area and aspect for each attempt, top, left, flip


def crop_boxes(draws: NDArray[np.float64], height: int, width: int) -> NDArray[np.int64]:
    """Rows of top, left, height, width and flip (0 or 1), from rows of `DRAWS` numbers in [0, 1)."""
    areas = height * width * (_AREAS[0] + (_AREAS[1] - _AREAS[0]) * draws[:, :_ATTEMPTS])
    aspects = _WIDEST ** (2 * draws[:, _ATTEMPTS:-3] - 1)
    heights, widths = np.rint(np.sqrt(areas / aspects)), np.rint(np.sqrt(areas * aspects))
    fits = (heights > 0) & (heights <= height) & (widths > 0) & (widths <= width)
    first, found = (np.arange(len(draws)), fits.argmax(axis=1)), fits.any(axis=1)
    # Where no attempt fits, the crop is the largest central one of an allowed aspect.
    tall = np.where(found, heights[first], min(height, round(width * _WIDEST)))
    wide = np.where(found, widths[first], min(width, round(height * _WIDEST)))
    top = np.where(found, draws[:, -3] * (height - tall + 1), (height - tall) / 2)
    left = np.where(found, draws[:, -2] * (width - wide + 1), (width - wide) / 2)
    return np.stack([top, left, tall, wide, draws[:, -1] < 0.5], axis=1).astype(np.int64)


def _resampling(start: torch.Tensor, length: torch.Tensor, side: int, size: int) -> torch.Tensor:
    """Pillow's antialiased bilinear weights from `side` pixels to `size`, for each image's span."""
    start, length = start[:, None, None], length[:, None, None]
    sources = torch.arange(side, device=start.device) + 0.5 - start
    centres = (torch.arange(size, device=start.device)[:, None] + 0.5) * length / size
    weights = (1 - (sources - centres).abs() / (length / size).clamp(min=1)).clamp_(min=0)
    weights *= (sources > 0) & (sources < length)
    return weights / weights.sum(dim=2, keepdim=True)  # batch × size × side


def crop_batch(images: torch.Tensor, boxes: torch.Tensor, size: int) -> torch.Tensor:
    """Crop small NHWC images of one shape, as two batched products. The result is float32 NHWC, 0 to 255."""
    count, height, width, _ = images.shape
    top, left, tall, wide, flip = boxes.unbind(1)
    down, across = _resampling(top, tall, height, size), _resampling(left, wide, width, size)
    across = torch.where(flip.bool()[:, None, None], across.flip(1), across)
    rows = (down @ images.flatten(2).float()).view(count, size, width, 3)
    return torch.einsum("nxw,nywc->nyxc", across, rows).contiguous()


def crop_image(image: NDArray[np.uint8], box: NDArray[np.int64], size: int) -> torch.Tensor:
    """Crop one HWC image of any shape. The result is uint8 HWC."""
    top, left, tall, wide, flip = box
    crop = torch.from_numpy(image[top : top + tall, left : left + wide].copy())[None].permute(0, 3, 1, 2)
    resized = torch.nn.functional.interpolate(crop, (size, size), mode="bilinear", antialias=True)
    pixels: torch.Tensor = resized[0].permute(1, 2, 0)
    return pixels.flip(1) if flip else pixels

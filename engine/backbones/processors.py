"""The preprocessing that a transformers repository's image processor describes."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from tunnelprobe.data.decoding import resize_and_crop
from tunnelprobe.data.input_options import Size, as_size
from tunnelprobe.data.preprocessing import Preprocessing, paper_preprocessing
from tunnelprobe.errors import InputError, warn
from tunnelprobe.extras import require


def native_size(tower: nn.Module) -> Size | None:
    """Return the input size that a transformers model's configuration names, if it names one."""
    size = getattr(getattr(tower, "config", None), "image_size", None)
    if isinstance(size, list | tuple) and len(size) == 2:
        return as_size(*size)
    return size if isinstance(size, int) else None


def repository_preprocessing(name: str, tower: nn.Module) -> tuple[Preprocessing | None, str]:
    """That of its processor. Where it has none: the paper's at the model's size, and why to doubt it."""
    config = getattr(tower, "config", None)
    try:
        processor = require("hf", name).AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError, ImportError):
        size = native_size(tower)
        doubt = (
            f"{name} has no image processor that can be loaded, such as save_pretrained puts beside a "
            "model, so it gets the paper's crop and ImageNet's statistics."
        )
        return (None if size is None else paper_preprocessing(size)), doubt
    return _preprocessing(processor, name, getattr(config, "num_channels", 3), native_size(tower)), ""


def _preprocessing(processor: Any, repository: str, channels: int, native: Size | None) -> Preprocessing:
    def setting(name: str) -> Any:
        return getattr(processor, name, None)

    sizes = setting("size") or {}
    squash = not sizes.get("shortest_edge")
    size = resize = int(sizes.get("height" if squash else "shortest_edge") or 0)
    if not size:
        raise InputError(
            f"{repository} has no fixed image size in its {type(processor).__name__}. "
            "Wrap it in a factory that takes a batch of square images."
        )
    if setting("do_center_crop") and setting("crop_size"):
        size = setting("crop_size")["height"]
    if setting("crop_pct"):
        squash = not setting("do_center_crop") and size >= 384  # as ConvNeXt and ResNet were evaluated
        resize = size if squash else int(resize / setting("crop_pct"))
    scale = 1 / (255 * setting("rescale_factor")) if setting("do_rescale") else 1 / 255
    mean, std = (setting("image_mean"), setting("image_std")) if setting("do_normalize") else (0.0, 1.0)
    channels = channels if np.size(mean) in (1, channels) else np.size(mean)
    preprocessing = Preprocessing(
        size=size,
        resize=max(size, resize),
        interpolation=Image.Resampling(setting("resample")).name.lower(),
        mean=tuple(round(float(value) * scale, 9) for value in np.broadcast_to(mean, channels)),
        std=tuple(round(float(value) * scale, 9) for value in np.broadcast_to(std, channels)),
        squash=squash,
        floor_crop=True,
    )
    if isinstance(native, tuple) and native == (sizes.get("height"), sizes.get("width")):
        preprocessing = replace(preprocessing, size=native, resize=native)
    if channels == 3 and not _agrees(processor, preprocessing):
        warn(
            f"The {type(processor).__name__} of {repository} does more than resize, crop and normalise, so "
            f"features will differ from transformers' own. tunnelprobe uses {preprocessing}."
        )
    return preprocessing


def _agrees(processor: Any, preprocessing: Preprocessing) -> bool:
    """Whether the processor turns a test card into the pixels that its settings promise."""
    blobs = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    card = Image.fromarray(blobs).resize((400, 300), Image.Resampling.BICUBIC)
    ours = torch.from_numpy(resize_and_crop(np.array(card), preprocessing)).permute(2, 0, 1) / 255
    theirs = processor(images=card, return_tensors="pt")["pixel_values"][0]
    mean, std = (torch.tensor(values)[:, None, None] for values in (preprocessing.mean, preprocessing.std))
    return bool(theirs.shape == ours.shape and (theirs * std + mean - ours).abs().mean() < 3 / 255)

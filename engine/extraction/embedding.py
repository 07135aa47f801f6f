"""Features of new, unlabelled images, made exactly as those in a cache were."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from tunnelprobe.backbones.forward import tapped
from tunnelprobe.backbones.layers import plan_layers
from tunnelprobe.backbones.loading import Model, load_backbone
from tunnelprobe.cache.reading import Cache, open_cache
from tunnelprobe.data.dataset import ImageSplit
from tunnelprobe.data.image_encoder import ImageEncoder
from tunnelprobe.data.images import FileImages
from tunnelprobe.devices import resolve_device
from tunnelprobe.errors import InputError, suggest
from tunnelprobe.files import PathLike


def embed(
    cache: PathLike,
    images: PathLike | Sequence[PathLike],
    *,
    layer: str,
    model: Model | None = None,
    weights: PathLike | None = None,
    dataset: str | None = None,
    device: str = "auto",
) -> torch.Tensor:
    """One layer's float32 features for image files, a row each, ready for a probe from `load_probe`.

    The model, preprocessing and pooling are the cache's. Give `model` or `weights` as they were given to
    `extract` if the recorded spec does not find them. `dataset` matters only if preprocessing differs by it.
    """
    opened, target = open_cache(cache), resolve_device(device)
    settings = opened.settings
    if settings["origin"] != "extract":
        raise InputError(f"{opened.path} holds imported features, so its backbone is unknown. Use that tool.")
    if layer not in opened.layers:
        raise InputError(f'{opened.path} has no layer "{layer}". {suggest(str(layer), opened.layers)}')
    paths = [os.fspath(Path(one).expanduser()) for one in _listed(images)]
    encoder = _encoder(opened, dataset)
    backbone = load_backbone(
        settings["model"] if model is None else model,
        weights=weights,
        **encoder.options(),
        protocol=opened.protocol,
    )
    if backbone.fingerprint != settings["weights"]:
        raise InputError(
            f"{backbone.spec} is not the backbone that made {opened.path}. Give the same model and weights."
        )
    backbone = replace(backbone, encoder=encoder)
    pooling, layout = settings["pooling"][layer], settings["layouts"][layer]
    plan = plan_layers(
        backbone,
        layers=[layer],
        pool="auto" if pooling == "none" else pooling,
        layout=None if pooling == "none" else layout,
        protocol=opened.protocol,
    )
    split = ImageSplit(
        FileImages(Path.cwd(), paths), range(len(paths)), paths, np.zeros(len(paths), np.int64)
    )
    size = encoder.batch_size(target)
    rows = [torch.empty((0, settings["widths"][layer]))]
    with tapped(backbone, plan, device=target, precision=settings["precision"]) as forward:
        for batch in encoder.decode(split, range(len(paths)), loader="torch", device=target, batch_size=size):
            for row in batch.skipped:
                raise batch.refusal(split, row)
            rows.append(forward(encoder.collate([batch.values.to(target)]))[layer].cpu())
    return torch.cat(rows)


def _listed(images: PathLike | Sequence[PathLike]) -> list[PathLike]:
    listed = [images] if isinstance(images, str | os.PathLike) else list(images)
    if not all(isinstance(one, str | os.PathLike) for one in listed):
        raise InputError(
            "embed takes the paths of image files. Save the images, or use extract on a Dataset."
        )
    return listed


def _encoder(cache: Cache, dataset: str | None) -> ImageEncoder:
    recipes = {
        ImageEncoder.from_identity(cache.dataset(name).attributes["settings"]["preprocessing"])
        for name in (cache.datasets if dataset is None else [dataset])
    }
    if len(recipes) != 1:
        raise InputError(
            f"The datasets of {cache.path} differ in preprocessing, or there are none. Give `dataset`."
        )
    return recipes.pop()

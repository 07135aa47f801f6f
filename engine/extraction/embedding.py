"""Features of new, unlabelled images, made exactly as those in a cache were."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tunnelprobe.backbones.forward import tapped
from tunnelprobe.backbones.layers import plan_layers
from tunnelprobe.backbones.loading import Backbone, Model, is_built_by_name, load_backbone
from tunnelprobe.cache.reading import Cache, open_cache
from tunnelprobe.data.dataset import ImageSplit
from tunnelprobe.data.image_encoder import ImageEncoder
from tunnelprobe.data.images import FileImages
from tunnelprobe.devices import resolve_device
from tunnelprobe.errors import InputError, suggest
from tunnelprobe.extraction.provenance import recorded_options
from tunnelprobe.files import PathLike
from tunnelprobe.progress import without_notes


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

    The model, weights, preprocessing and pooling are the cache's. Give `model` if it was a live module, and
    `model` or `weights` if they have moved. `dataset` matters only if preprocessing differs by it.
    """
    opened, target = open_cache(cache), resolve_device(device)
    settings = opened.settings
    if settings["origin"] != "extract":
        raise InputError(f"{opened.path} holds imported features, so its backbone is unknown. Use that tool.")
    if layer not in opened.layers:
        raise InputError(f'{opened.path} has no layer "{layer}". {suggest(str(layer), opened.layers)}')
    paths = [os.fspath(Path(one).expanduser()) for one in _listed(images)]
    encoder = _encoder(opened, dataset)
    backbone = replace(_backbone(opened, encoder, model, weights), encoder=encoder)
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


def _backbone(cache: Cache, encoder: ImageEncoder, model: Model | None, weights: PathLike | None) -> Backbone:
    failures = []
    for options in _ways(cache, model, weights):
        try:
            with without_notes():
                backbone = load_backbone(**options, **encoder.options(), protocol=cache.protocol)
        except InputError as error:
            failures.append(error)
            continue
        if backbone.fingerprint == cache.settings["weights"]:
            return backbone
        problem = f"{backbone.spec} is not the backbone that made {cache.path}."
        failures.append(InputError(f"{problem} Give the same model and weights."))
    raise failures[-1]


def _ways(cache: Cache, model: Model | None, weights: PathLike | None) -> Iterator[dict[str, Any]]:
    """Keywords that may make the cache's backbone. Those that download nothing come first."""
    recorded = recorded_options(cache.path)
    given = {name: value for name, value in (("model", model), ("weights", weights)) if value is not None}
    plain: dict[str, Any] = {"model": cache.settings["model"]} | given
    if recorded is not None:
        if model is None and "model" not in recorded and ":" not in plain["model"]:
            raise InputError(f"{cache.path} was made with a live {plain['model']}. Give it as `model`.")
        yield plain | recorded | given
    elif weights is None:  # the first release drew random weights from the seed of its splits
        selections = [cache.dataset(name).attributes["settings"]["selection"] for name in cache.datasets]
        for seed in dict.fromkeys([*(one.get("seed", 0) for one in selections), 0]):
            if is_built_by_name(plain["model"]):
                yield plain | {"random_init": True, "init_seed": seed}
    # Another file, or a live module, may hold just the weights that the record has to choose or load.
    if recorded is None or weights is not None or not is_built_by_name(plain["model"]):
        yield plain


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

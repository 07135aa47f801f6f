"""The layers that `extract` would store, before any image is read."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from tunnelprobe.backbones.layers import plan_layers
from tunnelprobe.backbones.loading import Model, is_built_by_name, load_backbone
from tunnelprobe.cache.stores import check_store
from tunnelprobe.errors import InputError
from tunnelprobe.files import PathLike


def list_layers(
    model: Model,
    *,
    weights: PathLike | None = None,
    size: int | None = None,
    layers: str | Sequence[str] = "auto",
    pool: str = "auto",
    layout: str | None = None,
    protocol: str | None = None,
    store: str = "float16",
    images: int = 10_000,
) -> pl.DataFrame:
    """One row for each layer, in the order they run. No weights are needed, and none are downloaded.

    The columns are `layer_index` (from 1), `layer`, `shape` and `layout` (of one image's tensor), `pooling`,
    `n_features`, `is_last` (the layer that metrics take as the backbone's last), and `cache_bytes`: what
    that many `images` take as `store` values, before compression.
    """
    check_store(store)
    if images < 1:
        raise InputError(f"--images {images} is not a number of images. Give 1 or more.")
    random_init = weights is None and is_built_by_name(model)
    backbone = load_backbone(model, weights=weights, random_init=random_init, size=size, protocol=protocol)
    plan = plan_layers(backbone, layers=layers, pool=pool, layout=layout, protocol=protocol)
    return pl.DataFrame(
        {
            "layer_index": index,
            "layer": layer.name,
            "shape": "×".join(map(str, layer.shape)),
            "layout": layer.layout.replace("B", ""),
            "pooling": layer.pooling,
            "n_features": layer.width,
            "is_last": layer.name == plan.last_layer,
            "cache_bytes": images * layer.width * np.dtype(store).itemsize,
        }
        for index, layer in enumerate(plan.layers, start=1)
    )

"""`layers`: the layers that `extract` would store, listed before any input is read."""

from dataclasses import replace

import numpy as np
import polars as pl

from tunnelprobe.backbones.loading.load import is_built_by_name
from tunnelprobe.backbones.tracing.plan import Layer
from tunnelprobe.extraction.options import ListingOptions
from tunnelprobe.extraction.planning import load_planned
from tunnelprobe.options.declaring import takes


@takes(ListingOptions)
def list_layers(options: ListingOptions) -> pl.DataFrame:
    """Return one row for each layer, in the order they run. No weights are needed, and none are downloaded.

    The columns are `layer_index` (from 1), `layer`, `shape` and `layout` (of one input's tensor), `pooling`,
    `n_features`, `is_last` (the layer that metrics take as the backbone's last), and `cache_bytes`: what
    that many `images` take as `store` values, before compression. `inputs` is images, texts or clips.
    """
    needs_no_weights = options.weights is None and is_built_by_name(options.model)
    backbone, plan = load_planned(replace(options, random_init=needs_no_weights), shapes_only=True)
    rows = []
    for index, layer in enumerate(plan.layers, start=1):
        row = {
            "layer_index": index,
            "layer": layer.name,
            "shape": _describe_shape(layer),
            "layout": layer.layout.replace("B", ""),
            "pooling": layer.pooling,
            "n_features": layer.width,
            "is_last": layer.name == plan.last_layer,
            "cache_bytes": options.images * layer.width * np.dtype(options.store).itemsize,
            "inputs": backbone.encoder.modality.nouns,
        }
        rows.append(row)
    return pl.DataFrame(rows)


def _describe_shape(layer: Layer) -> str:
    """Return the shape of one input's tensor, such as 64×56×56. A length that varies is shown as T."""
    sizes = []
    for axis, size in zip(layer.layout.replace("B", ""), layer.shape, strict=True):
        sizes.append("T" if axis == "T" and layer.any_length else str(size))
    return "×".join(sizes)

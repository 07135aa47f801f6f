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

    A part of a transformer has a `part`, and perhaps a `head`. Its `layer_index` is then its block's, and
    `is_last` marks the last block that has the part.
    """
    needs_no_weights = options.weights is None and is_built_by_name(options.model)
    backbone, plan = load_planned(replace(options, random_init=needs_no_weights), shapes_only=True)
    rows = []
    for index, layer in enumerate(plan.layers, start=1):
        place = layer.place
        row = {
            "layer_index": index if place is None else place.depth,
            "layer": layer.name,
            "shape": _describe_shape(layer),
            "layout": layer.layout.replace("B", ""),
            "pooling": layer.pooling,
            "n_features": layer.width,
            "is_last": layer.name == plan.last_layer if place is None else place.is_last,
            "cache_bytes": options.images * layer.width * np.dtype(options.store).itemsize,
            "inputs": backbone.encoder.modality.nouns,
            "part": None if place is None else place.part,
            "head": None if place is None else place.head,
        }
        rows.append(row)
    return pl.DataFrame(rows, schema_overrides={"part": pl.String, "head": pl.Int64})


def _describe_shape(layer: Layer) -> str:
    """Return the shape of one input's tensor, such as 64×56×56. A length that varies is shown as T."""
    sizes = []
    for axis, size in zip(layer.layout.replace("B", ""), layer.shape, strict=True):
        if axis == "T" and layer.any_length:
            sizes.append("T")
        elif axis == "C" and layer.channels is not None:
            sizes.append(str(len(layer.channels)))
        else:
            sizes.append(str(size))
    return "×".join(sizes)

"""Caches and probes tables of a made-up transformer, whose layers have parts and heads."""

import numpy as np
import polars as pl

from tunnelprobe import import_features
from tunnelprobe.cache.layout import read_attributes, write_group
from tunnelprobe.places import Place


def places_of(n_blocks, n_heads, parts=("residual", "attention", "mlp", "head")):
    """Each layer's place by its name, in the order in which a model runs them."""
    places = {"embed": Place(1, "residual")}
    for block in range(n_blocks):
        depth = block + 2
        is_last = block == n_blocks - 1
        for head in range(n_heads):
            places[f"blocks.{block}.attn.heads.{head}"] = Place(depth, "head", head, is_last)
        places[f"blocks.{block}.attn"] = Place(depth, "attention", None, is_last)
        places[f"blocks.{block}.mlp"] = Place(depth, "mlp", None, is_last)
        places[f"blocks.{block}"] = Place(depth, "residual", None, is_last)
    return {name: place for name, place in places.items() if place.part in parts}


def placed_cache(path, places, signals, n_rows=(200, 200), width=3, seed=0, **options):
    """A cache of two classes. `signals` has, by dataset, how far apart they lie in each layer, or else 0.

    A layer whose place is None has none.
    """
    rng = np.random.default_rng(seed)
    for dataset, signal in signals.items():
        splits = {}
        for split, n in zip(("train", "test"), n_rows, strict=True):
            labels = np.arange(n) % 2
            splits[split] = {"labels": labels}
            for name in places:
                features = rng.normal(size=(n, width)).astype(np.float32)
                features[:, 0] += signal.get(name, 0) * labels
                splits[split][name] = features
        import_features(path, dataset, **splits, **options)
    stored = {name: place._asdict() for name, place in places.items() if place}
    write_group(path, read_attributes(path) | {"places": stored})
    return path


def placed_table(places, scores, val_scores=None, **columns):
    """A table as `fit` writes it, from accuracies by layer, which are 0.5 where they are not given."""
    last = {(place.part, place.head): name for name, place in places.items() if place and place.is_last}
    rows = []
    for position, (name, place) in enumerate(places.items(), start=1):
        row = {"backbone": "net", "dataset": "pets", "layer": name, "layer_index": position, "n_classes": 2}
        row |= {"n_test": 400, "solver": "logistic", "shots": None, "seed": 0, "last_layer": None}
        row |= {"task": "classes", "score_name": "accuracy", "score": scores.get(name, 0.5)}
        row |= {"val_score": (val_scores or scores).get(name, 0.5), "part": None, "head": None}
        if place:
            row |= {"layer_index": place.depth, "part": place.part, "head": place.head}
            row["last_layer"] = last.get((place.part, place.head))
        rows.append(row | columns)
    table = pl.DataFrame(rows, infer_schema_length=None)
    return table.with_columns(n_layers=pl.col("layer_index").max())

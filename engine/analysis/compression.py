"""How far each layer has compressed its features: rank, neural collapse, and t-SNE maps."""

from collections.abc import Sequence

import numpy as np
import polars as pl
from numpy.typing import NDArray

from tunnelprobe.cache.opening import Caches, open_caches
from tunnelprobe.cache.reading import Cache, StoredFeatures
from tunnelprobe.errors import InputError, warn
from tunnelprobe.files import PathLike
from tunnelprobe.kinds import number, whole
from tunnelprobe.names import Names, as_names, match_names
from tunnelprobe.progress import Progress, Tally
from tunnelprobe.tables import check_output, write_table

IntArray = NDArray[np.int64]

_MAX_ROWS, _THRESHOLD = 10_000, 1e-3
_MAX_FEATURES = 8000  # as in Masarczyk et al. 2023
_TSNE_CLASSES, _TSNE_ROWS = 8, 800
MEASURES = {
    "numerical_rank": pl.Int64,
    "effective_rank": pl.Float64,
    "within_between": pl.Float64,
    "nc1": pl.Float64,
}
_SCHEMA = {
    **dict.fromkeys(["backbone", "dataset", "split", "layer"], pl.String),
    **dict.fromkeys(["layer_index", "n_features", "n_rows"], pl.Int64),
    **MEASURES,
}


def default_datasets(cache: Cache, id: str | None = None) -> list[str]:
    """The ID dataset, on which the paper measures rank, or every dataset if that is not in the cache."""
    name = id or cache.id_dataset
    return [name] if name is not None and name in cache.datasets else list(cache.datasets)


def compression(
    caches: Caches,
    *,
    datasets: Names | None = None,
    layers: Names | None = None,
    split: str = "train",
    max_rows: int = _MAX_ROWS,
    threshold: float = _THRESHOLD,
    seed: int = 0,
    out: PathLike | None = None,
    progress: Progress | None = None,
) -> pl.DataFrame:
    """Numerical rank, effective rank and within- over between-class variance of each cached layer.

    It uses each cache's ID dataset unless `datasets` names others, and a seeded sample of `max_rows` rows.
    `threshold` is the share of the covariance's largest eigenvalue that counts toward numerical rank.
    """
    check_output(out, "compression")
    max_rows, seed = whole(2).check("max_rows", max_rows), whole(0).check("seed", seed)
    number("a number between 0 and 1", lambda share: 0 < share < 1).check("threshold", threshold)
    table = measure_caches(open_caches(caches), datasets, layers, split, max_rows, threshold, seed, progress)
    if out is not None:
        write_table(table, out)
    return table


def measure_caches(
    caches: Sequence[Cache],
    datasets: Names | None = None,
    layers: Names | None = None,
    split: str = "train",
    max_rows: int = _MAX_ROWS,
    threshold: float = _THRESHOLD,
    seed: int = 0,
    progress: Progress | None = None,
) -> pl.DataFrame:
    jobs = [
        (
            cache,
            name,
            cache.dataset(name).split(split),
            match_names(layers, cache.layers, "layer", cache.path),
        )
        for cache in caches
        for name in as_names(datasets) or default_datasets(cache)
    ]
    if not jobs:
        raise InputError("there is no cached dataset to measure. Name a cache that `extract` has filled.")
    tally, found = Tally(progress, "compression", sum(len(job[3]) for job in jobs), "layers"), []
    for cache, name, part, chosen in jobs:
        rows = _sample(np.arange(part.n_rows), max_rows, seed)
        labels, capped = part.labels()[rows] if cache.dataset(name).classes else None, False
        for layer in chosen:
            stored = part.features(layer)
            measures = measure_layer(_read_sample(stored, rows, seed), labels, threshold)
            capped |= measures["numerical_rank"] == len(rows) - 1 < stored.shape[1]
            place = {"layer": layer, "layer_index": cache.layers.index(layer) + 1}
            shape = {"n_features": stored.shape[1], "n_rows": len(rows)}
            found.append(
                {"backbone": cache.backbone, "dataset": name, "split": split} | place | shape | measures
            )
            tally.add()
        if capped:
            warn(
                f"{name} ({cache.backbone}): the rank of some layers is capped by the {len(rows)} rows used."
            )
    return pl.DataFrame(found, schema=_SCHEMA)


def measure_layer(
    features: NDArray[np.float64], labels: IntArray | None, threshold: float
) -> dict[str, float | None]:
    """`features` is rows × features, and is centred in place. With no `labels` there is no collapse."""
    n, width = features.shape
    features -= features.mean(axis=0)
    spectrum = np.linalg.eigvalsh(features.T @ features if width <= n else features @ features.T)
    if spectrum[-1] <= 0:
        return dict.fromkeys(MEASURES) | {"numerical_rank": 0}
    singular = np.sqrt(spectrum[spectrum > 1e-13 * spectrum[-1]])  # below this is rounding
    shares = singular / singular.sum()
    ranks: dict[str, float | None] = {
        "numerical_rank": int(np.count_nonzero(spectrum > threshold * spectrum[-1])),
        "effective_rank": float(np.exp(-shares @ np.log(shares))),
    }
    if labels is None:
        return dict.fromkeys(MEASURES) | ranks

    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    members = np.split(np.argsort(classes, kind="stable"), np.cumsum(counts)[:-1])
    means = np.stack([features[rows].mean(axis=0) for rows in members])
    for rows, mean in zip(members, means, strict=True):
        features[rows] -= mean
    # Σ_B = V diag(s²) Vᵀ, so tr(Σ_W Σ_B⁺) is the residuals' variance along V, in units of s.
    _, scales, directions = np.linalg.svd(means * np.sqrt(counts / n)[:, None], full_matrices=False)
    kept = scales > 1e-6 * np.sqrt(spectrum[-1] / n)
    within = float(np.vdot(features, features)) / n
    whitened = features @ (directions[kept].T / scales[kept])
    return ranks | {
        "within_between": within / float(scales @ scales) if kept.any() else None,
        "nc1": float(np.vdot(whitened, whitened)) / n / len(counts) if kept.any() else None,
    }


def tsne_maps(
    cache: Cache, dataset: str, layers: Sequence[str], progress: Progress | None = None
) -> pl.DataFrame:
    """`layer`, `class`, `x` and `y` for the same seeded sample of test rows, from a few classes if any."""
    from sklearn.manifold import TSNE

    data = cache.dataset(dataset)
    part = data.split("test")
    labels = part.labels() if data.classes else np.zeros(part.n_rows, np.int64)
    shown = _sample(np.unique(labels), _TSNE_CLASSES, 0)
    rows = _sample(np.flatnonzero(np.isin(labels, shown)), _TSNE_ROWS, 0)
    if len(rows) < 5:
        raise InputError(f"--tsne needs at least 5 test rows, and {dataset} has {len(rows)}. Leave it out.")
    names = pl.Series(
        [data.classes[label] if data.classes else None for label in labels[rows]], dtype=pl.String
    )
    maps = []
    tally = Tally(progress, f"t-SNE of {cache.backbone}", len(layers), "layers")
    for layer in layers:
        features, points = _read_sample(part.features(layer), rows, 0), np.zeros((len(rows), 2))
        if np.ptp(features, axis=0).any():
            start = "pca" if features.shape[1] > 1 else "random"
            points = TSNE(perplexity=min(30, (len(rows) - 1) / 3), init=start, random_state=0).fit_transform(
                features
            )
        x, y = points.astype(float).T
        maps.append(pl.DataFrame({"layer": layer, "class": names, "x": x, "y": y}))
        tally.add()
    return pl.concat(maps)


def _sample(items: IntArray, most: int, seed: int) -> IntArray:
    return (
        items
        if len(items) <= most
        else np.sort(np.random.default_rng(seed).choice(items, most, replace=False))
    )


def _read_sample(stored: StoredFeatures, rows: IntArray, seed: int) -> NDArray[np.float64]:
    """The sorted `rows`, read a block at a time, with a seeded subset of a very wide layer's columns."""
    columns = _sample(np.arange(stored.shape[1]), _MAX_FEATURES, seed)
    sample = np.empty((len(rows), len(columns)))
    blocks = rows // stored.block_rows
    for block in np.unique(blocks):
        start, inside = int(block) * stored.block_rows, blocks == block
        values = stored.read(start, start + stored.block_rows)[rows[inside] - start]
        sample[inside] = values[:, columns] if len(columns) < stored.shape[1] else values
    return sample

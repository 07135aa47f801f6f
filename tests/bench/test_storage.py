import numpy as np
import pytest

from tunnelprobe import TunnelprobeWarning
from tunnelprobe.bench.storage import bench_cache
from tunnelprobe.cache.importing import import_features


def separable(n_rows, seed):
    labels = np.arange(n_rows) % 3
    noise = np.random.default_rng(seed).normal(size=(n_rows, 64))
    return {"labels": labels, "x": (noise + 8 * np.eye(3, 64)[labels]).astype(np.float32)}


def test_narrower_stores_are_smaller_and_keep_a_clear_margin(tmp_path):
    import_features(tmp_path / "a.zarr", "blobs", train=separable(900, 0), test=separable(300, 1))
    table = bench_cache(tmp_path / "a.zarr", solver="ridge")
    assert table["store"].to_list() == ["float32", "float16", "uint8"]
    # Noise hardly compresses, so the ratios are close to those of the number formats.
    np.testing.assert_allclose(table["times_smaller"], [1, 2, 4], rtol=0.2)
    assert table.select("accuracy", "largest_change").rows() == [(1, 0)] * 3


def test_a_rounded_source_is_a_warning(tmp_path):
    import_features(tmp_path / "a.zarr", "blobs", train=separable(60, 0), test=separable(9, 1), store="uint8")
    with pytest.warns(TunnelprobeWarning, match="already rounded"):
        bench_cache(tmp_path / "a.zarr", solver="ridge")

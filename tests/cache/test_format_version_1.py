"""Every release must read the cache in tests/fixtures, which release 0.1.0 wrote. Never make it again.

It has a float16 dataset with a widened layer and a skipped image, and a uint8 one. The `.npz` beside it holds
the same features as float32.
"""

from pathlib import Path

import numpy as np
import pytest
from small_caches import plain_arrays

from tunnelprobe.cache.info import cache_info
from tunnelprobe.cache.reading import open_cache

FIXTURES = Path(__file__).parents[1] / "fixtures"
CACHE = FIXTURES / "cache-v1.zarr"


def test_it_opens_and_verifies():
    cache = open_cache(CACHE)
    assert (cache.backbone, cache.id_dataset, cache.variables) == ("tiny", "pets", {"depth": 2})
    assert (cache.layers, cache.last_layer, cache.family) == (("first", "second"), "second", "cnn")
    assert cache.dataset("pets").classes == ("ant", "bee", "cat")
    assert cache.dataset("pets").split("train").sample_ids()[:2] == ["train/ant/00.bmp", "train/ant/02.bmp"]
    assert cache_info(CACHE, verify=True).select(
        "dataset", "split", "n_rows", "n_skipped", "store"
    ).rows() == [
        ("codes", "train", 12, 0, "uint8"),
        ("codes", "test", 6, 0, "uint8"),
        ("pets", "train", 11, 1, "float16+float32"),
        ("pets", "test", 6, 0, "float16+float32"),
    ]


@pytest.mark.parametrize(("dataset", "tolerance"), [("pets", 0.0005), ("codes", 0.004)])
@pytest.mark.parametrize("split", ["train", "test"])
def test_its_values_are_unchanged(dataset, tolerance, split):
    stored, plain = open_cache(CACHE).dataset(dataset).split(split), plain_arrays(CACHE)
    with np.load(FIXTURES / "cache-v1-values.npz") as expected:
        np.testing.assert_array_equal(stored.labels(), expected[f"{dataset}/{split}/labels"])
        for layer in ("first", "second"):
            name, features = f"{dataset}/{split}/features/{layer}", stored.features(layer)
            assert np.abs(features.read() - expected[name]).max() <= tolerance * np.abs(expected[name]).max()
            np.testing.assert_array_equal(features.read_stored()[0], plain[name], strict=True)

import numpy as np
import pytest
from small_caches import plain_arrays, random_split, write_times

from tunnelprobe import CacheError, InputError, TunnelprobeWarning
from tunnelprobe.cache.importing import import_features
from tunnelprobe.cache.reading import open_cache


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "net.zarr"


def test_the_command_keeps_layer_order_and_precision(cli, tmp_path, cache):
    values = random_split(12)["layer0"]
    layers = {"z": values.astype("f2"), "m": values.astype(">f4"), "a": values.astype("f8") / 3}
    np.savez(tmp_path / "a.npz", labels=np.arange(12) % 2, **layers)
    files = ("--train", tmp_path / "a.npz", "--test", tmp_path / "a.npz", "--val", tmp_path / "a.npz")
    assert cli("import", "--cache", cache, "--dataset", "pets", *files, "--name", "mine").status == 0
    opened = open_cache(cache)
    assert (opened.backbone, opened.layers, opened.last_layer) == ("mine", ("z", "m", "a"), "a")
    assert opened.dataset("pets").splits == ("train", "val", "test")
    stored = plain_arrays(cache)
    for layer, given in layers.items():
        assert stored[f"pets/val/features/{layer}"].dtype.name == given.dtype.name
        np.testing.assert_array_equal(stored[f"pets/val/features/{layer}"], given)
    read = opened.dataset("pets").split("val").features("a").read()
    np.testing.assert_array_equal(read, layers["a"].astype("f4"), strict=True)


@pytest.mark.parametrize(
    ("train", "test", "classes"),
    [
        (["pug", "cat", "owl"], ["pug", "owl", "pug"], ("cat", "owl", "pug")),
        ([100, 2, 30], [100.0, 30.0, 100.0], ("2", "30", "100")),
        ([[b"c"], [b"a"], [b"b"]], np.array(["c", "b", "c"], object), ("a", "b", "c")),
    ],
)
def test_labels_are_matched_by_name(cache, train, test, classes):
    rows = np.eye(3)
    import_features(cache, "pets", train={"labels": train, "x": rows}, test={"labels": test, "x": rows})
    dataset = open_cache(cache).dataset("pets")
    assert dataset.classes == classes
    assert [dataset.split(name).labels().tolist() for name in dataset.splits] == [[2, 0, 1], [2, 1, 2]]


def test_tensors_and_integers_are_taken(cache):
    import torch

    live = torch.tensor([[1.5], [3e38]], requires_grad=True).bfloat16()
    split = {"labels": torch.tensor([0, 1]), "live": live, "counts": np.array([[1], [2**24 + 1]])}
    import_features(cache, "pets", train=split, test=split)
    stored = plain_arrays(cache)
    assert stored["pets/test/features/live"].tolist() == live.tolist()
    assert stored["pets/test/features/counts"].tolist() == [[1], [2**24 + 1]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": None}, 'must hold "labels"'),
        ({"labels": np.arange(9)}, 'class "3" .* which train lacks'),
        ({"age": np.ones(8)}, "a value for each of the 9 rows"),
        ({"labels": np.ones((9, 2, 2))}, "a class for each row"),
        ({"layer1": None}, 'has the layer "layer1"'),
        ({"layer1": np.ones((8, 3))}, r"shape \(8, 3\), with 9 labels"),
        ({"layer1": np.ones((9, 3, 2))}, "pool or flatten"),
        ({"layer1": np.ones((9, 4))}, "3 features in train and 4 in"),
        ({"layer1": np.full((9, 3), "x")}, "Give real numbers"),
        ({"layer1": np.full((9, 3), None)}, "cannot be read"),
        ({"layer1": np.where(np.eye(9, 3, -4), np.nan, 0)}, '"layer1" has NaN.*row 4'),
        ({"layer1": np.full((9, 3), 1e300)}, "beyond float32"),
        ({"../x": np.ones((9, 3))}, "cannot name a layer"),
    ],
)
def test_bad_arrays_are_named_and_nothing_is_written(tmp_path, cache, change, message):
    arrays = {key: value for key, value in (random_split(9) | change).items() if value is not None}
    np.savez(tmp_path / "test.npz", **arrays)
    with pytest.raises(InputError, match=message):
        import_features(cache, "pets", train=random_split(12), test=tmp_path / "test.npz")
    assert not cache.exists()


def test_bad_files_are_named(tmp_path, cache):
    np.savez(tmp_path / "whole.npz", **random_split(9))
    whole = (tmp_path / "whole.npz").read_bytes()
    (tmp_path / "half.npz").write_bytes(whole[:400])
    (tmp_path / "spoilt.npz").write_bytes(whole[:500] + b"xx" + whole[502:])
    for name in ("half.npz", "spoilt.npz", "absent.npz"):
        with pytest.raises(InputError, match=name):
            import_features(cache, "pets", train=tmp_path / name, test=tmp_path / "whole.npz")


def test_one_class_is_refused(cache):
    with pytest.raises(InputError, match="at least two"):
        import_features(cache, "pets", train=random_split(1), test=random_split(1))


def test_other_features_replace_a_dataset_only_when_asked(cache):
    import_features(cache, "pets", train=random_split(12), test=random_split(9))
    before = write_times(cache)
    import_features(cache, "pets", train=random_split(12), test=random_split(9))
    with pytest.raises(CacheError, match=r"features changed.*--overwrite"):
        import_features(cache, "pets", train=random_split(12, seed=1), test=random_split(9))
    with pytest.raises(CacheError, match="layer1 was 3 and is now 4"):
        import_features(cache, "cars", train=random_split(9, 0, (6, 4)), test=random_split(9, 0, (6, 4)))
    assert write_times(cache) == before
    import_features(cache, "pets", train=random_split(6, seed=1), test=random_split(9), overwrite=True)
    np.testing.assert_array_equal(
        plain_arrays(cache)["pets/train/features/layer0"], random_split(6, 1)["layer0"]
    )


def test_float64_that_float32_would_blur_is_a_warning(cache):
    split = {"labels": np.arange(12) % 2, "x": random_split(12)["layer0"].astype("f8") + 1e9}
    with pytest.warns(TunnelprobeWarning, match="lost in float32"):
        import_features(cache, "pets", train=split, test=split)

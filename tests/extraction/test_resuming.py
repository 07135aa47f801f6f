import os
import shutil

import polars as pl
import pytest
from small_caches import DAMAGE, files_of, flip_bit, write_times
from small_extractions import run, save_image

from tunnelprobe import CacheError, InputError, TunnelprobeWarning
from tunnelprobe.cache.info import cache_info
from tunnelprobe.cache.reading import open_cache
from tunnelprobe.extras import is_installed


def equals_a_clean_run(images, cache, **options):
    clean = cache.with_name("clean.zarr")
    shutil.rmtree(clean, ignore_errors=True)
    run(images, clean, **options)
    return files_of(cache) == files_of(clean)


def replace_keeping_size_and_time(path):
    before = path.stat()
    save_image(path, 99)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


@pytest.mark.parametrize(
    ("change", "named", "redone"),
    [
        (lambda root: replace_keeping_size_and_time(root / "train/bee/01.bmp"), "bee/01.bmp was replaced", 8),
        (lambda root: save_image(root / "train/cat/01a.bmp", 99), "cat/01a.bmp was added", 12),
        (lambda root: save_image(root / "test/cat/99.bmp", 99), "cat/99.bmp was added", 2),
        (lambda root: (root / "train/cat/01.bmp").unlink(), "cat/01.bmp was removed", 10),
        (lambda root: (root / "test/cat/02.bmp").unlink(), "cat/02.bmp was removed", 0),
    ],
)
def test_a_changed_image_is_named_and_only_its_shards_are_redone(images, cache, change, named, redone):
    run(images, cache)
    change(images)
    before = files_of(cache)
    with pytest.raises(CacheError, match=f"{named}.*--overwrite"):
        run(images, cache)
    assert files_of(cache) == before
    assert run(images, cache, overwrite=True)["n_computed"].sum() == redone
    assert equals_a_clean_run(images, cache)


def test_an_image_added_after_a_full_last_shard_is_noticed(images, cache):
    (images / "test/cat/02.bmp").unlink()
    run(images, cache)
    save_image(images / "test/cat/02.bmp", 99)
    with pytest.raises(CacheError, match=r"cat/02.bmp was added"):
        run(images, cache)


@pytest.mark.parametrize("remedy", ["repair", "remove", "skip"])
@pytest.mark.filterwarnings("ignore:.*leaves out")
def test_an_unreadable_image_stops_the_run_and_finished_work_is_kept(images, cache, remedy):
    broken = images / "train/cat/03.bmp"
    broken.write_bytes(b"")
    with pytest.raises(InputError, match=r"cat/03.bmp.*--on-error skip"):
        run(images, cache)
    with pytest.raises(CacheError, match="unfinished"):
        open_cache(cache).dataset("pets")
    assert cache_info(cache).select("n_done", "finished").rows() == [(16, False), (0, False)]
    if remedy == "repair":
        save_image(broken, 99)
    elif remedy == "remove":
        broken.unlink()
    options = {"on_error": "skip" if remedy == "skip" else "stop"}
    assert run(images, cache, **options)["n_computed"][0] == (11 if remedy == "repair" else 10)
    assert equals_a_clean_run(images, cache, **options)


def test_a_skipped_image_that_was_repaired_is_noticed(images, cache):
    (images / "train/bee/01.bmp").write_bytes(b"")
    with pytest.warns(TunnelprobeWarning, match="train/bee/01.bmp"):
        run(images, cache, on_error="skip")
    save_image(images / "train/bee/01.bmp", 99)
    with pytest.raises(CacheError, match=r"bee/01.bmp was skipped and has been replaced"):
        run(images, cache)
    run(images, cache, overwrite=True)
    assert equals_a_clean_run(images, cache)


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_shard_is_named_and_repaired_alone(cli, images, cache, damage):
    run(images, cache)
    before, shard = files_of(cache), cache / "pets/train/features/second/c/1/0"
    DAMAGE[damage](shard)
    fit = ("fit", cache, "--all-layers", "--solver", "ridge", "--out", cache.with_name("p.csv"))
    for command in (("info", cache, "--verify"), fit):
        result = cli(*command)
        assert result.status == 2
        assert str(shard) in result.err
    assert run(images, cache)["n_computed"].to_list() == [8, 0]
    assert files_of(cache) == before


@pytest.mark.parametrize("damage", ["deleted", "emptied"])
@pytest.mark.filterwarnings("ignore:.*leaves out")
@pytest.mark.long
def test_any_lost_file_is_repaired(images, cache, damage):
    (images / "train/ant/03.bmp").write_bytes(b"")
    options = {"store": "uint8", "on_error": "skip", "layers": ["first"]}
    run(images, cache, **options)
    before = files_of(cache)
    for name in sorted(before):
        if name == "pets/zarr.json" or (name.startswith("pets/train/") and not {"2", "3"} & set(name)):
            DAMAGE[damage](cache / name)
            assert run(images, cache, **options)["n_computed"].sum() <= 8, name
            assert files_of(cache) == before, name


def test_a_flipped_bit_in_a_record_voids_it(images, cache):
    run(images, cache)
    record = cache / "pets/train/shards/2/zarr.json"
    flip_bit(record, record.read_bytes().index(b'"width": 24') + 10)
    with pytest.raises(CacheError, match="shards/2"):
        cache_info(cache, verify=True)
    assert run(images, cache)["n_computed"].to_list() == [8, 0]


@pytest.mark.skipif(not is_installed("dali"), reason="needs DALI")
def test_a_split_is_not_resumed_with_another_loader_unasked(images, cache):
    def loaders():
        return {
            record.source["loader"] for record in open_cache(cache).dataset("pets").split("train").records
        }

    run(images, cache, loader="dali")
    before = write_times(cache)
    run(images, cache, loader="torch")
    assert write_times(cache) == before
    (cache / "pets/train/labels/c/1").unlink()
    with pytest.raises(CacheError, match="begun with --loader dali"):
        run(images, cache, loader="torch")
    run(images, cache, loader="auto")
    assert loaders() == {"dali"}
    run(images, cache, loader="torch", overwrite=True)
    assert loaders() == {"torch"}


def test_another_column_of_a_parquet_files_images_is_a_change(tmp_path):
    files = [tmp_path / f"{seed}.png" for seed in range(20)]
    for seed, file in enumerate(files):
        save_image(file, seed)
    contents = [file.read_bytes() for file in files]
    table = pl.DataFrame({"front": contents[:10], "back": contents[10:], "label": ["a", "b"] * 5})
    table.write_parquet(tmp_path / "t.parquet")

    run(tmp_path / "t.parquet", tmp_path / "c.zarr", input_column="front")
    with pytest.raises(CacheError, match="was replaced"):
        run(tmp_path / "t.parquet", tmp_path / "c.zarr", input_column="back")

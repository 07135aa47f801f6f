"""Real processes, real signals and real disks."""

import os
import random
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import small_extractions
from small_caches import files_of
from small_extractions import (
    make_images,
    run,
    run_and_report,
    run_command,
    run_until_killed,
    save_image,
    start,
    status_of,
    wait_for,
)

from tunnelprobe import CacheError, InputError
from tunnelprobe.cache.info import cache_info
from tunnelprobe.cache.reading import open_cache

pytestmark = pytest.mark.filterwarnings("ignore:.*leaves out")

MODEL = ("--size", 8, "--layers", "first,second", "--batch-size", 4, "--device", "cpu")


def served(cache):
    """All that a reader gets from the cache, or None if it refuses."""
    with suppress(CacheError, InputError):
        splits = [open_cache(cache).dataset("pets").split(name) for name in ("train", "test")]
        return [(split.labels().tolist(), split.features("second").read().tolist()) for split in splits]
    return None


def kill_and_resume(images, tmp_path, scenario, moments):
    """Returns how many of the runs were still going at their moment."""
    base, clean, cache = (tmp_path / f"{name}.zarr" for name in ("base", "clean", "net"))
    options = {"on_error": "skip", "overwrite": scenario != "fresh"}
    (images / "train/bee/02.bmp").write_bytes(b"")
    if scenario != "fresh":
        run(images, base, **options)
    if scenario == "changed images":
        save_image(images / "train/ant/01.bmp", 99)
        save_image(images / "train/cat/00a.bmp", 98)
    options |= {"size": 12} if scenario == "changed size" else {}
    run(images, clean, **options)
    # Splits are replaced one after the other, so a reader may find either version of each.
    allowed = list(zip(served(clean), served(base) or served(clean), strict=True))
    for killed, moment in enumerate(moments):
        shutil.rmtree(cache, ignore_errors=True)
        if base.exists():
            shutil.copytree(base, cache)
        status = status_of(start(run_until_killed, images, cache, moment, **options))
        if status == 0:
            return killed
        assert status == -signal.SIGKILL
        assert all(split in both for split, both in zip(served(cache) or (), allowed, strict=False)), moment
        run(images, cache, **options)
        assert files_of(cache) == files_of(clean), moment
    return len(moments)


SCENARIOS = ["fresh", "changed images", "changed size"]


@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.long
def test_a_killed_run_resumes_to_equal_a_clean_one(images, tmp_path, scenario):
    moments = sorted(random.Random(0).sample(range(40), 6))
    assert kill_and_resume(images, tmp_path, scenario, moments) == 6


@pytest.mark.slow
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_a_kill_at_every_moment_resumes_to_equal_a_clean_run(images, tmp_path, scenario):
    assert 40 < kill_and_resume(images, tmp_path, scenario, range(1000)) < 1000


@pytest.mark.long
def test_ctrl_c_stops_within_seconds_and_fit_refuses_until_resumed(cli, images, cache, tmp_path):
    make_images(images, train=200)  # 45 s of sleep in the forward pass
    flags = (*MODEL, "--data", f"pets={images}")
    process = start(run_command, "extract", "--model", "small_extractions:slow_net", *flags, "--cache", cache)
    wait_for(cache / "pets/train/shards/0/zarr.json")
    os.kill(process.pid, signal.SIGINT)
    assert status_of(process, seconds=15) == 130
    refused = cli("fit", cache, "--all-layers", "--out", tmp_path / "p.csv")
    assert refused.status == 2
    assert "unfinished" in refused.err
    assert 0 < run(images, cache)["n_computed"][0] < 600
    run(images, tmp_path / "clean.zarr")
    name = "pets/train/features/second/c/0/0"
    assert files_of(cache).keys() == files_of(tmp_path / "clean.zarr").keys()
    assert served(cache) == served(tmp_path / "clean.zarr") is not None
    assert (cache / name).read_bytes() == (tmp_path / "clean.zarr" / name).read_bytes()


def test_writers_of_different_datasets_both_finish(images, cache, tmp_path):
    writers = [
        start(run_and_report, images, cache, tmp_path / name, dataset=name, pause=0.05) for name in ("a", "b")
    ]
    assert [status_of(writer) for writer in writers] == [0, 0]
    assert cache_info(cache, verify=True)["n_rows"].to_list() == [27, 9, 27, 9]


def test_the_second_writer_of_the_same_rows_waits(images, cache, tmp_path):
    first = start(run_and_report, images, cache, tmp_path / "first", pause=0.1)
    wait_for(tmp_path / "first")
    assert run(images, cache)["n_computed"].sum() == 0
    assert status_of(first) == 0
    assert (tmp_path / "first").read_text() == "36"


def test_a_cache_that_is_being_written_is_not_overwritten(images, cache, tmp_path):
    first = start(run_and_report, images, cache, tmp_path / "first", pause=30)
    try:
        wait_for(tmp_path / "first")
        with pytest.raises(CacheError, match="Another process is writing"):
            run(images, cache, size=12, overwrite=True)
    finally:
        first.kill()
        first.join()
    run(images, cache, size=12)  # the lock died with its holder


def test_a_write_that_fails_names_its_file_and_resumes(images, cache, tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def shrink(event):
        if event.done == 20:
            resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))

    with pytest.raises(OSError, match="File too large") as failure:
        try:
            run(images, cache, progress=shrink)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert failure.value.filename.startswith(str(cache / "pets/train"))
    assert served(cache) is None
    assert run(images, cache)["n_computed"][0] < 27
    run(images, tmp_path / "clean.zarr")
    assert files_of(cache) == files_of(tmp_path / "clean.zarr")


ON_A_SMALL_DISK = """
import subprocess, sys
from pathlib import Path
from small_extractions import SHARD_ROWS, resuming
from tunnelprobe.cli.main import run

resuming.CHUNK_ROWS = SHARD_ROWS
disk, copy, *flags = sys.argv[1:]
cache = f"{disk}/net.zarr"
subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64k", "none", disk], check=True)
for size in ("100k", "140k", "4m"):
    print("status", run(["extract", *flags, "--cache", cache]), run(["info", cache, "--verify"]))
    subprocess.run(["mount", "-o", f"remount,size={size}", disk], check=True)
print("status", run(["extract", *flags, "--cache", cache]), run(["info", cache, "--verify"]))
subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
fit = ["fit", cache, "--all-layers", "--solver", "ridge", "--out", f"{copy}.csv"]
print("status", run(fit), run(["info", cache, "--verify"]))
subprocess.run(["cp", "-r", cache, copy], check=True)
"""


@pytest.mark.long
def test_a_full_disk_resumes_and_a_read_only_one_can_be_fitted(cli, images, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    private = ["unshare", "--map-root-user", "--mount"]
    mount = [*private, "mount", "-t", "tmpfs", "none", disk]
    if not shutil.which("unshare") or subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs a mount namespace for a small file system")
    flags = ["--model", "small_extractions:Net", *map(str, MODEL), "--data", f"pets={images}"]
    result = subprocess.run(
        [*private, sys.executable, "-c", ON_A_SMALL_DISK, disk, tmp_path / "copy.zarr", *flags],
        capture_output=True,
        text=True,
        cwd=Path(small_extractions.__file__).parent,
    )
    statuses = [line for line in result.stdout.splitlines() if line.startswith("status")]
    assert statuses == ["status 2 2"] * 3 + ["status 0 0"] * 2, result.stderr
    assert "No space left on device. Free some space" in result.stderr
    assert cli("extract", *flags, "--cache", tmp_path / "clean.zarr").status == 0
    assert files_of(tmp_path / "copy.zarr") == files_of(tmp_path / "clean.zarr")

import os
import pickle
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import small_extractions
import torch
from small_caches import files_of, plain_arrays
from small_extractions import run

from tunnelprobe import InputError, TunnelprobeWarning
from tunnelprobe.cache.info import cache_info
from tunnelprobe.cache.reading import open_cache
from tunnelprobe.cluster import Cluster

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.filterwarnings("ignore:.*leaves out")

FACTORY = """
import os, signal, sys
from pathlib import Path

sys.path.insert(0, {support!r})
from small_extractions import Net


def fatal():
    net, mark = Net(), Path(__file__).with_name("killed")

    def die(*_):
        begun = any(Path({cache!r}).glob("*/*/shards/*/zarr.json"))
        if begun and os.getpid() != {caller} and not mark.exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)

    net.second.register_forward_hook(die)
    return net
"""


@pytest.fixture(scope="module")
def scheduler():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1, "silence_logs": 50}
    with distributed.LocalCluster(n_workers=2, processes=True, **options) as cluster:
        yield cluster.scheduler_address


@pytest.mark.long
def test_workers_run_in_the_precision_of_the_cache(images, cache, scheduler):
    with pytest.warns(TunnelprobeWarning, match="emulates float16"):
        run(images, cache, model="small_extractions:Net", precision="float16", store="float32")
    run(images, cache, model="small_extractions:Net", dataset="shared", store="float32", scheduler=scheduler)
    stored = plain_arrays(cache)
    np.testing.assert_array_equal(
        stored["shared/train/features/second"], stored["pets/train/features/second"]
    )


@pytest.mark.gpu
def test_one_worker_holds_the_trial_for_all(images, cache, monkeypatch):
    class Pickling(Cluster):
        """It runs jobs in this process, where the simulated device is, on what a worker would be sent."""

        def run(self, jobs):
            names.extend(job.name for job in jobs)
            return super().run(pickle.loads(pickle.dumps(jobs)))

    names = []
    monkeypatch.setattr("tunnelprobe.extraction.run.open_cluster", lambda *_: nullcontext(Pickling()))
    run(images, cache, model="small_extractions:Net", device="auto", workers=2)
    assert names.count("choose a precision") == 1
    assert open_cache(cache).settings["precision"] == "float16"


@pytest.mark.long
def test_workers_write_what_one_process_does(images, cache, tmp_path, scheduler):
    (images / "train/ant/05.bmp").write_bytes(b"")  # moves the rows of every later job
    events = []
    run(images, cache, on_error="skip", scheduler=scheduler, progress=events.append)
    run(images, tmp_path / "clean.zarr", on_error="skip")
    assert files_of(cache) == files_of(tmp_path / "clean.zarr")
    assert [event.done for event in events if event.task == "pets/train"][-1] == 26


def test_a_failed_job_is_named_and_the_others_are_kept(images, cache, scheduler):
    (images / "train/bee/01.bmp").write_bytes(b"")
    with pytest.raises(InputError, match=r"bee/01.bmp"):
        run(images, cache, scheduler=scheduler)
    assert cache_info(cache)["n_done"].to_list() == [19, 9]


@pytest.mark.slow
def test_local_workers_survive_the_death_of_one(images, cache, tmp_path):
    support = str(Path(small_extractions.__file__).parent)
    (tmp_path / "model.py").write_text(FACTORY.format(support=support, caller=os.getpid(), cache=str(cache)))
    model = f"{tmp_path}/model.py:fatal"
    run(images, cache, model=model, workers=2)
    assert (tmp_path / "killed").exists()
    run(images, tmp_path / "clean.zarr", model=model)
    assert files_of(cache) == files_of(tmp_path / "clean.zarr")


def test_workers_read_bands_as_one_process_does(tmp_path, scheduler, small_shards):
    bands = np.random.default_rng(0).integers(0, 4096, (30, 9, 14, 5), dtype=np.uint16)
    np.savez(source := tmp_path / "bands.npz", images=bands, labels=[0, 1] * 15)
    model = torch.nn.Sequential(torch.nn.Conv2d(5, 4, 3))
    options = {"size": "6x10", "channels": 5, "white_level": 4095, "mean": 0.5, "std": 0.3, "layers": "0"}
    run(source, tmp_path / "one.zarr", model=model, **options)
    run(source, tmp_path / "two.zarr", model=model, scheduler=scheduler, **options)
    assert files_of(tmp_path / "two.zarr") == files_of(tmp_path / "one.zarr")

from functools import partial

import numpy as np
import polars as pl
import pytest
import torch
from sequence_models import saved, sentences, text_model
from torch.utils.data import DataLoader

from tunnelprobe.bench import extraction
from tunnelprobe.bench.extraction import BARE, PEER, TAPPED, TUNED_PEER, bench_extract
from tunnelprobe.errors import InputError


@pytest.mark.long
def test_every_timed_method_computes_the_same_features():
    events = []
    table = bench_extract(n_images=8, size=32, device="cpu", progress=events.append)
    assert table.filter(method=PEER, precision="float32")["error"].item() == 0
    assert {BARE, TAPPED, "extract --loader torch"} <= set(table["method"])
    assert events[-1].done == events[-1].total == len(table)
    for precision, error in table.filter(pl.col("method").str.starts_with("extract"))[
        "precision", "error"
    ].rows():
        assert 0 < error < {"float32": 0.01, "bfloat16": 0.05}[precision]


def test_each_precision_leads_with_its_best_peer_and_is_compared_with_that(monkeypatch):
    features = [np.ones(2)]
    peers = {("float32", False): 20, ("float32", True): 40, ("bfloat16", False): 80, ("bfloat16", True): 60}

    def peer(job, precision, *, channels_last):
        return "", float(peers[precision, channels_last]), features

    monkeypatch.setattr(extraction, "has_bfloat16", lambda _: True)
    monkeypatch.setattr(extraction, "is_installed", lambda _: False)
    monkeypatch.setattr(extraction, "_best_peer", peer)
    monkeypatch.setattr(extraction, "_forward_rates", lambda *_: {BARE: 200.0})
    monkeypatch.setattr(extraction, "_extract", lambda *_: (100.0, features))
    table = bench_extract(n_images=8, size=32, device="cpu")
    assert table.columns == [
        "method",
        "precision",
        "settings",
        "images_per_s",
        "speedup",
        "forward_share",
        "error",
    ]
    assert table.select("method", "precision", "speedup").rows() == [
        (TUNED_PEER, "float32", 1),
        (PEER, "float32", 0.5),
        (BARE, "float32", 5),
        ("extract --loader torch", "float32", 2.5),
        (PEER, "bfloat16", 1),
        (TUNED_PEER, "bfloat16", 0.75),
        (BARE, "bfloat16", 2.5),
        ("extract --loader torch", "bfloat16", 1.25),
    ]


@pytest.mark.gpu
def test_on_a_gpu_no_method_gets_tf32_or_is_timed_on_a_shape_that_it_has_not_met(monkeypatch):
    timing, warm, timed, modes = [], set(), [], set()
    time, convolve = extraction._Setup.timed, torch.nn.functional.conv2d

    def watched_time(job, work):
        timing.append(set())
        result = time(job, work)
        if len(shapes := timing.pop()) and isinstance(work, partial) and work.func.__name__ == "run":
            timed.append(shapes - warm)
        return result

    def watched_convolve(images, *arguments):
        if images.is_cuda:
            (timing[-1] if timing else warm).add((images.shape, images.stride()))
            modes.add((torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision))
        return convolve(images, *arguments)

    monkeypatch.setattr(extraction._Setup, "timed", watched_time)
    monkeypatch.setattr(torch.nn.functional, "conv2d", watched_convolve)
    monkeypatch.setattr(extraction, "has_bfloat16", lambda _: False)
    monkeypatch.setattr(extraction, "is_installed", lambda _: False)
    monkeypatch.setattr(extraction, "DataLoader", lambda images, size, **_: DataLoader(images, size))
    monkeypatch.setattr(extraction, "_forward_rates", lambda *_: {BARE: 1.0})
    bench_extract(n_images=12, size=32, device="cuda")
    assert modes == {("ieee", "ieee")}
    assert timed == [set()] * 3  # two peers, and extract


def test_a_folder_with_no_images_is_refused(tmp_path):
    with pytest.raises(InputError, match="not a folder of images"):
        bench_extract(tmp_path)


def test_every_timed_method_computes_the_same_features_of_texts(tmp_path):
    pl.DataFrame(sentences(60), ["text", "label"], orient="row").write_csv(tmp_path / "t.csv")
    table = bench_extract(texts=tmp_path / "t.csv", model=saved(text_model(), tmp_path / "m"), device="cpu")
    in_order, *by_length, ours = table["error"]
    assert in_order == 0
    assert max(by_length) < 1e-5 < ours < 1e-3  # stored as float16
    assert table["speedup"][0] == table["over_sorted"][1:-1].max() == 1

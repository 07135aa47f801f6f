"""Models that do not fit their device: what is spared, what is refused, and how a device map runs them."""

import logging
import re
from collections import Counter

import numpy as np
import pytest
import torch
import transformers as hf
from sequence_models import saved, sentences, stored, text_model, text_states, tokenizer

import tunnelprobe
from tunnelprobe import devices
from tunnelprobe.backbones import lazy_weights
from tunnelprobe.backbones.loading.load import load_backbone
from tunnelprobe.backbones.running import forward
from tunnelprobe.backbones.running.forward import tapped
from tunnelprobe.backbones.running.placement import Placement
from tunnelprobe.backbones.tracing.layers import plan_layers
from tunnelprobe.errors import InputError

DATA = {"d": {"train": sentences(12, longest=5), "test": sentences(4, seed=1, longest=5)}}
SIZES = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 6}
N_BYTES = 6 * 4 * (4 * 256 * 256 + 3 * 256 * 512)  # of the blocks in float32: 15.7 MB

pytestmark = pytest.mark.filterwarnings("ignore:.*only emulates")


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    model, own = text_model("llama", **SIZES)
    with torch.no_grad():
        for weight in model.layers.parameters():
            weight /= 4 if weight.ndim == 2 else 1
    return saved((model, own), tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="module")
def expected(spec):
    """Rows × layers × width, by transformers alone."""
    model = hf.AutoModel.from_pretrained(spec.removeprefix("hf:"))
    return np.stack(
        [text_states(model, tokenizer(marks=False), text).mean(1) for text, _ in DATA["d"]["train"]]
    )


@pytest.fixture(autouse=True)
def _all_large(monkeypatch):
    monkeypatch.setattr(lazy_weights, "LARGE_BYTES", 0)


@pytest.fixture
def limit_host(monkeypatch):
    """Call it with the bytes that are left in the process's control group."""
    return lambda n_bytes: monkeypatch.setattr(devices, "cgroup_headroom", lambda: [int(n_bytes)])


def extracted(spec, cache, **options):
    tunnelprobe.extract(spec, DATA, cache, store="float32", **{"device": "cpu"} | options)
    return stored(cache)[0]


def test_only_the_trace_runs_the_layers_after_the_last(tmp_path, spec):
    backbone = load_backbone(spec)
    n_calls = Counter()
    for index, block in enumerate(backbone.module.layers):
        block.register_forward_pre_hook(lambda *_, index=index: n_calls.update([index]))
    extracted(backbone, tmp_path / "c.zarr", layers="layers.1")
    assert n_calls[1] > 2
    assert [n_calls[index] for index in range(2, 6)] == [1] * 4


def test_each_remedy_for_a_model_too_large_for_the_host_works(tmp_path, spec, expected, limit_host):
    limit_host(0.7 * N_BYTES)
    with pytest.raises(InputError, match=r"take 16.3 MB for a run in float32, and 11 MB is free") as refusal:
        extracted(spec, tmp_path / "c.zarr")
    assert not (tmp_path / "c.zarr").exists()
    message = str(refusal.value)
    assert "--device cpu" not in message
    assert "--device-map auto" in message

    half = re.search(r"--precision (\w+), which takes 8.4\d? MB", message)[1]
    np.testing.assert_allclose(extracted(spec, tmp_path / "c.zarr", precision=half), expected, atol=0.1)
    last_layer = re.search(r"no --layers after (layers.2)\.", message)[1]
    found = extracted(spec, tmp_path / "early.zarr", layers=last_layer)
    np.testing.assert_allclose(found[:, 0], expected[:, 3], atol=1e-4)


def test_a_precision_that_would_not_fit_either_is_not_advised(tmp_path, spec, limit_host):
    limit_host(0.3 * N_BYTES)
    with pytest.raises(InputError, match="--device-map auto") as refusal:
        extracted(spec, tmp_path / "c.zarr")
    assert "--precision" not in str(refusal.value)


def test_random_weights_that_cannot_fit_are_refused_and_their_layers_listed(tmp_path, spec, limit_host):
    limit_host(0.5 * N_BYTES)
    with pytest.raises(InputError, match=r"--random-init, .* takes 15.8 MB, and 7.86 MB of memory is free"):
        extracted(spec, tmp_path / "c.zarr", random_init=True)
    assert len(tunnelprobe.list_layers(spec)) == 7


def test_a_device_map_leaves_on_the_disk_what_the_host_cannot_hold(
    tmp_path, spec, expected, limit_host, caplog
):
    cache = tmp_path / "c.zarr"
    whole = extracted(spec, tmp_path / "whole.zarr")
    probes = tmp_path / "probes.parquet"
    tunnelprobe.fit([tmp_path / "whole.zarr"], out=probes)
    texts = [text for text, _ in DATA["d"]["train"]]
    predictions = tunnelprobe.predict(probes, texts, layer="norm", device="cpu")

    limit_host(0.7 * N_BYTES)
    with caplog.at_level(logging.INFO, "tunnelprobe"):
        found = extracted(spec, cache, device_map="auto")
    assert re.search(r"MB on cpu, [\d.]+ MB on disk", caplog.text)
    assert np.array_equal(found, whole)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    assert tunnelprobe.extract(spec, DATA, cache, store="float32", device="cpu")["n_computed"].sum() == 0

    with pytest.raises(InputError, match="--device-map auto"):
        tunnelprobe.embed(cache, texts, layer="norm", device="cpu")
    embedded = tunnelprobe.embed(cache, texts, layer="norm", device="cpu", device_map="auto")
    np.testing.assert_allclose(embedded, expected[:, -1], atol=1e-4)
    assert tunnelprobe.predict(probes, texts, layer="norm", device="cpu", device_map="auto").equals(
        predictions
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 2}, "cannot go with --workers"),
        ({"compile": True}, "cannot go with --compile"),
        ({"device": "cuda:1"}, "--device cuda:1 names one"),
        ({"model": "torchvision:resnet18", "random_init": True, "size": 32}, "is for hf: models"),
    ],
)
def test_options_that_cannot_go_with_a_device_map_are_named(tmp_path, spec, options, message):
    given = {"model": spec, "data": {"d": "digits:0-1"}, "cache": tmp_path / "c.zarr"} | options
    with pytest.raises(InputError, match=message):
        tunnelprobe.extract(**given, device_map="auto")


@pytest.mark.parametrize(("precision", "share"), [("float32", 1), ("float16", 0.5)])
def test_a_gpu_gets_the_weights_once_in_the_runs_precision_and_none_after_the_last_layer(
    spec, simulated_gpu, precision, share
):
    backbone = load_backbone(spec)
    plan = plan_layers(backbone, layers="layers.2")
    with tapped(backbone, plan, device=torch.device("cuda", 0), precision=precision) as run:
        run(backbone.encoder.example(1))
        assert simulated_gpu.allocated == pytest.approx(share * N_BYTES / 2, rel=0.05)
        simulated_gpu.reset()
        run(backbone.encoder.example(1))
        assert simulated_gpu.launches["upload"] < 7  # a block has 7 matrices


def test_a_gpu_too_small_for_float32_holds_the_trial_and_then_half_precision(
    tmp_path, spec, expected, simulated_gpu
):
    simulated_gpu.capacity = int(0.8 * N_BYTES)
    with pytest.raises(InputError, match=r"--precision bfloat16.*--device-map auto.*--device cpu"):
        extracted(spec, tmp_path / "c.zarr", device="cuda", precision="float32")
    np.testing.assert_allclose(extracted(spec, tmp_path / "c.zarr", device="cuda"), expected, atol=0.02)


def test_a_device_map_fills_the_gpu_then_the_host_and_then_the_disk(
    tmp_path, spec, expected, simulated_gpu, limit_host, caplog
):
    simulated_gpu.capacity = int(0.6 * N_BYTES)
    limit_host(0.6 * N_BYTES)
    with caplog.at_level(logging.INFO, "tunnelprobe"):
        found = extracted(spec, tmp_path / "c.zarr", device="cuda", precision="float32", device_map="auto")
    assert re.search(r"on cuda:0, .* on cpu, .* on disk", caplog.text)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_blocks_on_another_device_than_the_inputs_get_their_tensors(spec, simulated_gpu, monkeypatch):
    """With one GPU, the CPU stands for the first of two."""
    backbone = load_backbone(spec)
    plan = plan_layers(backbone)
    inputs = backbone.encoder.example(3)
    with tapped(backbone, plan, device=torch.device("cpu")) as run:
        whole = run(inputs)
    gpu = torch.device("cuda", 0)
    second = dict.fromkeys(("layers.3", "layers.4", "layers.5", "norm"), gpu)
    keepings = dict.fromkeys(name for name, weight in backbone.module.named_parameters() if weight.ndim == 2)
    monkeypatch.setattr(forward, "spread_placement", lambda *_: Placement(keepings, second))
    with tapped(backbone, plan, device=torch.device("cpu"), device_map="auto") as run:
        spread = run(inputs)
    assert simulated_gpu.downloaded > 0
    torch.testing.assert_close(spread, whole)


def test_a_study_is_planned_without_room_for_its_model_in_float32(tmp_path, spec, limit_host):
    (tmp_path / "t.csv").write_text(
        "text,label\n" + "".join(f"{text},{label}\n" for text, label in sentences(40))
    )
    (tmp_path / "study.toml").write_text(f'datasets.d = "t.csv"\n[[backbones]]\nmodel = "{spec}"')
    limit_host(0.5 * N_BYTES)
    assert (
        tunnelprobe.run_study(tmp_path / "study.toml", tmp_path / "out", dry_run=True)["n_probes"].max() > 1
    )

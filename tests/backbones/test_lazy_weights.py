"""Tiny models that are taken for large ones, against transformers' own float32 models of the same files."""

import copy
import subprocess
import sys

import numpy as np
import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from sequence_models import extracted_features, saved, sentences, text_model, text_states, tokenizer
from tapping import features, noise

import tunnelprobe
from tunnelprobe.backbones import lazy_weights
from tunnelprobe.backbones.lazy_weights import LazyWeight, WeightSource
from tunnelprobe.backbones.loading.load import load_backbone

DATA = {"d": {"train": sentences(8), "test": sentences(2, seed=1)}}
FAMILIES = {
    "llama": {},
    "gpt2": {},
    "bert": {},
    "t5": {},  # it casts its activations to the type of its weights
    "gemma": {"head_dim": 8, "num_key_value_heads": 1},  # it makes a buffer in the default type
    "mixtral": {"num_key_value_heads": 1, "num_local_experts": 3},  # its experts are stacked on loading
    "mamba": {"state_size": 4},  # it reads the weights of its children
    "rwkv": {"num_hidden_layers": 3, "rescale_every": 1},  # it divides some of its weights in its first pass
}


@pytest.fixture
def all_large(monkeypatch):
    """Call it to have every model count as large from then on."""
    return lambda: monkeypatch.setattr(lazy_weights, "LARGE_BYTES", 0)


def checkpoint(folder, kind="llama", dtype=torch.bfloat16, auto=hf.AutoModel, **settings):
    model, own = text_model(kind, auto, **FAMILIES.get(kind, {}) | settings)
    return saved((model.to(dtype), own), folder)


def is_lazy(backbone):
    return any(isinstance(weight, LazyWeight) for weight in backbone.module.parameters())


def identity(backbone):
    return backbone.fingerprint, backbone.portable_fingerprint


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_large_checkpoint_has_the_fingerprint_and_features_of_float32(tmp_path, all_large, kind):
    spec = checkpoint(tmp_path / "model", kind)
    whole = load_backbone(spec)
    of_whole = extracted_features(whole, DATA, tmp_path / "whole.zarr")
    all_large()
    lazy = load_backbone(spec)
    assert is_lazy(lazy)
    assert not is_lazy(whole)
    assert identity(lazy) == identity(whole)

    model = hf.AutoModel.from_pretrained(tmp_path / "model", dtype=torch.float32)
    own = hf.AutoTokenizer.from_pretrained(tmp_path / "model")
    found = extracted_features(lazy, DATA, tmp_path / "c.zarr")
    np.testing.assert_allclose(found, of_whole, atol=1e-6)
    for rows, (text, _) in zip(found, DATA["d"]["train"], strict=True):
        np.testing.assert_allclose(rows[-1], text_states(model, own, text).mean(1)[-1], atol=2e-5)


@pytest.mark.parametrize("form", ["mixed types", "shards", "pickle", "tied head"])
def test_checkpoints_as_they_ship_keep_their_fingerprint(tmp_path, all_large, form):
    spec = checkpoint(tmp_path, auto=hf.AutoModelForCausalLM, tie_word_embeddings=form == "tied head")
    file = tmp_path / "model.safetensors"
    state = {key: value.clone() for key, value in load_file(file).items()}
    if form == "mixed types":  # its config.json says bfloat16, which cannot hold these values
        state = {key: value.float() * 1.001 if ".1." in key else value for key, value in state.items()}
        save_file(state, file)
    elif form == "tied head":
        save_file(state | {"lm_head.weight": state["model.embed_tokens.weight"].clone()}, file)
    elif form == "pickle":
        file.unlink()
        torch.save(state, tmp_path / "pytorch_model.bin")
    else:
        file.unlink()
        model, _ = text_model("llama", hf.AutoModelForCausalLM)
        model.half().save_pretrained(tmp_path, max_shard_size="2KB")
    expected = identity(load_backbone(spec))
    all_large()
    assert is_lazy(load_backbone(spec))
    assert identity(load_backbone(spec)) == expected


@pytest.mark.filterwarnings("ignore:.*only emulates")
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_half_precision_is_that_of_autocast(tmp_path, all_large, dtype, precision):
    spec = checkpoint(tmp_path / "model", dtype=dtype)
    model = hf.AutoModel.from_pretrained(tmp_path / "model", dtype=torch.float32)
    own = tokenizer(marks=False)
    exact = np.stack([text_states(model, own, text).mean(1) for text, _ in DATA["d"]["train"]])
    with torch.autocast("cpu", getattr(torch, precision)):
        rounded = np.stack([text_states(model, own, text).mean(1) for text, _ in DATA["d"]["train"]])
    all_large()
    found = extracted_features(spec, DATA, tmp_path / "c.zarr", precision=precision)
    assert np.linalg.norm(found - rounded) < 0.5 * np.linalg.norm(exact - rounded)


@pytest.mark.parametrize("options", [{}, {"use_dora": True}], ids=["lora", "dora"])
def test_an_adapter_on_a_large_model_is_merged_as_peft_does(tmp_path, all_large, options):
    checkpoint(tmp_path / "base")
    base = hf.AutoModel.from_pretrained(tmp_path / "base", dtype=torch.float32)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **options)
    model = peft.get_peft_model(base, config).eval()
    model.save_pretrained(tmp_path / "adapter")
    spec = f"hf:{tmp_path / 'adapter'}"
    expected = identity(load_backbone(spec))
    all_large()
    lazy = load_backbone(spec)
    assert is_lazy(lazy)
    assert identity(lazy) == expected
    found = extracted_features(lazy, DATA, tmp_path / "c.zarr")[0]
    states = text_states(model, tokenizer(marks=False), DATA["d"]["train"][0][0])
    np.testing.assert_allclose(found, states.mean(1), atol=2e-5)


def test_a_large_model_of_images_runs_at_another_size(tmp_path, all_large):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    model = hf.ViTModel(hf.ViTConfig(**sizes, image_size=32, patch_size=8)).half()
    spec = saved((model, hf.ViTImageProcessor(size={"height": 32, "width": 32})), tmp_path)
    with torch.no_grad():
        tokens = model.float()(noise(48), output_hidden_states=True, interpolate_pos_encoding=True)
    all_large()
    *_, found = features(spec, noise(48)).values()
    torch.testing.assert_close(found, tokens.hidden_states[-1][:, 1:].mean(1))


@pytest.mark.filterwarnings("ignore:.*only emulates")
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_large_live_model_in_half_precision_is_left_as_it_was(tmp_path, all_large, precision):
    model, own = text_model("llama")
    model.bfloat16().train()
    before = {name: (weight, weight.data_ptr(), weight.clone()) for name, weight in model.named_parameters()}
    expected = text_states(copy.deepcopy(model).float().eval(), own, DATA["d"]["train"][0][0]).mean(1)
    all_large()
    found = extracted_features(model, DATA, tmp_path / "c.zarr", tokenizer=own, precision=precision)
    np.testing.assert_allclose(found[0], expected, atol=2e-5 if precision == "float32" else 1e-2)
    assert model.training
    for name, weight in model.named_parameters():
        original, address, values = before[name]
        assert weight is original
        assert weight.data_ptr() == address
        assert torch.equal(weight, values)


def test_a_live_model_that_rescales_itself_keeps_its_weights(tmp_path):
    model, own = text_model("rwkv", **FAMILIES["rwkv"])
    before = copy.deepcopy(model)
    found = extracted_features(model, DATA, tmp_path / "c.zarr", tokenizer=own)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    expected = text_states(before, own, DATA["d"]["train"][0][0]).mean(1)
    np.testing.assert_allclose(found[0, -1], expected[-1], atol=2e-5)


def test_values_that_are_still_in_use_are_not_overwritten_by_the_next_weights():
    stored = torch.randn(2, 4, 3).bfloat16()
    first, second = (LazyWeight.of(WeightSource.of(values), (4, 3), torch.device("cpu")) for values in stored)
    view = first.T[1:]
    assert torch.equal(second.T, stored[1].float().T)
    assert torch.equal(view, stored[0].float().T[1:])
    assert torch.equal(torch.nn.functional.linear(first, second), stored[0].float() @ stored[1].float().T)


def test_what_is_written_to_a_lazy_weight_is_kept():
    stored = torch.randn(4, 3).bfloat16()
    layer = torch.nn.Linear(3, 4, bias=False)
    layer.weight = torch.nn.Parameter(LazyWeight.of(WeightSource.of(stored), (4, 3), torch.device("cpu")))
    with torch.no_grad():
        layer.weight.div_(2)
        layer.weight.data += 1
    assert torch.equal(layer(torch.eye(3)), stored.float().T / 2 + 1)
    assert torch.equal(copy.deepcopy(layer).double().weight, (stored.float() / 2 + 1).double())
    assert layer.double()(torch.eye(3).double()).dtype == torch.float64


@pytest.mark.parametrize("kind", ["llama", "mixtral", "t5"])
def test_a_sketch_has_the_layers_of_the_real_model(tmp_path, all_large, kind):
    spec = checkpoint(tmp_path, kind)
    expected = tunnelprobe.list_layers(spec)
    all_large()
    assert is_lazy(load_backbone(spec, random_init=True, shapes_only=True))
    assert not is_lazy(load_backbone(spec, random_init=True))
    assert tunnelprobe.list_layers(spec).equals(expected)


def test_a_large_model_is_exported_with_plain_weights(tmp_path, all_large):
    spec = checkpoint(tmp_path / "model")
    all_large()
    tunnelprobe.extract(spec, {"d": {"train": sentences(24), "test": sentences(8, 1)}}, tmp_path / "c.zarr")
    probes = tmp_path / "probes.parquet"
    tunnelprobe.fit([tmp_path / "c.zarr"], out=probes)
    assert tunnelprobe.export(probes, out=tmp_path / "out", layer="norm")["difference"][0] < 1e-3


MEASURE = """
import sys, warnings
import tunnelprobe, tunnelprobe.extraction.run, accelerate
from transformers import AutoTokenizer, LlamaModel

def kilobytes(key):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(key))

warnings.simplefilter("ignore")
spec, cache = sys.argv[1:]
data = {"d": {"train": [("a river", 0), ("b the old shop", 1)], "test": [("a", 0), ("b", 1)]}}
imports = kilobytes("VmRSS")
tunnelprobe.list_layers(spec)
print(kilobytes("VmHWM") - imports)
for precision in ("auto", "float16"):
    tunnelprobe.extract(spec, data, f"{cache}.{precision}", precision=precision, device="cpu")
print(kilobytes("VmHWM") - imports)
"""


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_peak_of_memory_is_near_the_checkpoints_size(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 14, "vocab_size": 64}
    with torch.device("meta"):
        model = hf.LlamaModel(hf.LlamaConfig(**sizes, num_attention_heads=8))
    values = (0.02 * torch.randn(1024 * 4096)).bfloat16()
    state = {key: values[: like.numel()].view(like.shape).clone() for key, like in model.state_dict().items()}
    spec = saved((model.config, tokenizer(marks=False)), tmp_path)
    file = tmp_path / "model.safetensors"
    save_file(state, file)
    size = file.stat().st_size
    command = [sys.executable, "-c", MEASURE, spec, tmp_path / "cache"]
    listing, extracting = map(int, subprocess.check_output(command, text=True).split())
    file.unlink()
    assert 1024 * listing < 0.3 * size
    assert 1024 * extracting < 1.25 * size

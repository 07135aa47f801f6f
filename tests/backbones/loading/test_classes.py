"""Repositories that need another class or tower than the usual, against the saved models' outputs."""

import json

import numpy as np
import peft
import pytest
import soundfile
import torch
import transformers as hf
from sequence_models import (
    IDS,
    SIZES,
    TEXT_MODELS,
    WAVE,
    clip_folders,
    extracted_features,
    saved,
    sentences,
    text_model,
    text_states,
    tokenizer,
)
from tapping import assert_same, features, names, noise

import tunnelprobe
from tunnelprobe.backbones.loading.load import load_backbone
from tunnelprobe.cache.reading import open_cache
from tunnelprobe.errors import InputError

DATA = {"d": {"train": sentences(4), "test": sentences(2, seed=1)}}
TEXT = DATA["d"]["train"][0][0]
VISION = SIZES | {"image_size": 32, "patch_size": 8}
PROCESSOR = hf.ViTImageProcessor(size={"height": 32, "width": 32})


@pytest.mark.parametrize(
    "build",
    [
        lambda: hf.T5EncoderModel(hf.T5Config(**TEXT_MODELS["t5"], **IDS)),
        lambda: hf.DPRContextEncoder(hf.DPRConfig(**SIZES, **IDS)),
    ],
    ids=["t5 encoder", "dpr context encoder"],
)
def test_the_class_in_the_config_is_used_where_the_usual_one_does_not_fit(tmp_path, build):
    model = build().eval()
    found = extracted_features(saved((model, tokenizer()), tmp_path / "model"), DATA, tmp_path / "c.zarr")
    np.testing.assert_allclose(found[0], text_states(model, tokenizer(), TEXT).mean(1), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "saved_as", "task", "trained_as"),
    [
        ("bert", hf.AutoModelForMaskedLM, "FEATURE_EXTRACTION", hf.AutoModel),
        ("bert", hf.AutoModel, "SEQ_CLS", hf.AutoModelForSequenceClassification),
        ("llama", hf.AutoModelForCausalLM, "FEATURE_EXTRACTION", hf.AutoModel),
        ("llama", hf.AutoModelForCausalLM, "SEQ_CLS", hf.AutoModelForSequenceClassification),
        ("llama", hf.AutoModel, "CAUSAL_LM", hf.AutoModelForCausalLM),
    ],
)
def test_an_adapter_with_a_task_is_merged(tmp_path, kind, saved_as, task, trained_as):
    base, own = text_model(kind, saved_as)
    saved((base, own), tmp_path / "base")
    config = peft.LoraConfig(r=2, task_type=task, init_lora_weights=False)
    model = peft.get_peft_model(trained_as.from_pretrained(tmp_path / "base", num_labels=3), config).eval()
    found = extracted_features(saved([model], tmp_path / "adapter"), DATA, tmp_path / "c.zarr")[0]
    np.testing.assert_allclose(found, text_states(model, own, TEXT).mean(1), atol=1e-5)
    assert not np.allclose(found, text_states(base, own, TEXT).mean(1), atol=1e-3)


@pytest.mark.parametrize("kind", ["llava", "gemma3"])
def test_a_language_model_with_vision_runs_the_tower_that_the_data_calls_for(tmp_path, kind):
    if kind == "llava":
        vision = VISION | {"model_type": "clip_vision_model"}
        config = hf.LlavaConfig(vision_config=vision, text_config=SIZES | IDS | {"model_type": "llama"})
    else:
        text = SIZES | IDS | {"head_dim": 8, "num_key_value_heads": 1}
        config = hf.Gemma3Config(vision_config=VISION, text_config=text, mm_tokens_per_image=4)
    model = hf.AutoModelForImageTextToText.from_config(config).eval()
    spec = saved((model, PROCESSOR, tokenizer()), tmp_path / "model")

    tokens = model.model.vision_tower(noise(32), output_hidden_states=True).hidden_states[1]
    for given in (spec, model):
        assert_same(list(features(given, noise(32)).values())[1], tokens[:, -16:].mean(1))

    table = tmp_path / "texts.csv"
    rows = [f"{text},{label},{split}\n" for split, pairs in DATA["d"].items() for text, label in pairs]
    table.write_text("text,label,split\n" + "".join(rows))
    expected = text_states(model, tokenizer(), TEXT).mean(1)
    for name, source in (("table", table), ("lists", DATA["d"])):
        found = extracted_features(spec, {"d": source}, tmp_path / f"{name}.zarr")
        np.testing.assert_allclose(found[0], expected, atol=1e-5)
    embedded = tunnelprobe.embed(tmp_path / "table.zarr", [TEXT], layer="language_model.norm")
    np.testing.assert_allclose(embedded[0], expected[-1], atol=1e-5)

    with pytest.raises(InputError, match="As texts: --group cty"):
        tunnelprobe.extract(spec, {"d": table}, tmp_path / "slip.zarr", group="cty")
    study = tmp_path / "study.toml"
    study.write_text(f'datasets.d = "texts.csv"\n[[backbones]]\nmodel = "{spec}"\nextract.pool = "last"')
    assert tunnelprobe.run_study(study, tmp_path / "out", dry_run=True)["n_probes"].max() == 3


def test_auto_ends_at_the_encoder_where_an_adapter_then_shortens_the_frames(tmp_path):
    model = hf.Wav2Vec2Model(hf.Wav2Vec2Config(**WAVE, add_adapter=True, num_adapter_layers=2)).eval()
    extractor = hf.Wav2Vec2FeatureExtractor()
    clips = clip_folders(tmp_path / "clips")
    found = extracted_features(
        saved((model, extractor), tmp_path / "model"), {"d": clips}, tmp_path / "c.zarr"
    )
    cache = open_cache(tmp_path / "c.zarr")
    assert cache.last_layer == cache.layers[-1] == "encoder.layers.1"

    samples, rate = soundfile.read(clips / next(iter(cache.dataset("d").split("train").sample_ids())))
    model.adapter = None
    with torch.no_grad():
        frames = model(**extractor(samples, sampling_rate=rate, return_tensors="pt")).last_hidden_state
    np.testing.assert_allclose(found[0, -1], frames[0].mean(0), atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (
            {"auto_map": {"AutoConfig": "code.Config", "AutoModel": "code.Model"}},
            r"own model code \(code.Model",
        ),
        ({}, "the type novel, which transformers .* does not know"),
    ],
)
def test_a_model_that_transformers_lacks_is_not_blamed_on_the_connection(tmp_path, settings, cause):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "novel"} | settings))
    with pytest.raises(InputError, match=cause) as refusal:
        load_backbone(f"hf:{tmp_path}")
    assert "connection" not in str(refusal.value)


@pytest.mark.parametrize("kind", ["videomae", "timesformer", "vjepa2"])
def test_a_model_of_videos_is_called_one(tmp_path, kind):
    spec = saved((hf.AutoConfig.for_model(kind, **VISION, num_frames=4), PROCESSOR), tmp_path)
    with pytest.raises(InputError, match="reads videos"):
        tunnelprobe.list_layers(spec)


def test_a_tower_that_needs_more_than_pixels_says_what():
    vision = {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2}
    config = hf.Qwen2VLConfig(vision_config=vision, text_config=SIZES | IDS | {"num_key_value_heads": 1})
    with pytest.raises(InputError, match="needs grid_thw beside each image"):
        names(hf.Qwen2VLModel(config), 28)


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("mixtral", {"num_key_value_heads": 1, "num_local_experts": 3}, "its mixture of experts calls"),
        ("mamba", {"state_size": 4}, "only one length"),
    ],
)
@pytest.mark.long
def test_blocks_that_cannot_be_exported_do_not_advise_an_earlier_one(tmp_path, kind, settings, cause):
    spec = saved(text_model(kind, **settings), tmp_path / "model")
    tunnelprobe.extract(spec, {"d": {"train": sentences(24), "test": sentences(8, 1)}}, tmp_path / "c.zarr")
    tunnelprobe.fit([tmp_path / "c.zarr"], out=tmp_path / "probes.parquet")
    with pytest.raises(InputError, match=cause) as refusal:
        tunnelprobe.export(tmp_path / "probes.parquet", out=tmp_path / "out", layer="layers.0")
    assert "--layer" not in str(refusal.value)

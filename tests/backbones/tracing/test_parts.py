"""Attention, feed-forward networks and heads, against plain hooks on modules that are named here by hand."""

import numpy as np
import polars as pl
import pytest
import sequence_models
import timm
import torch
import torchvision
import transformers
from sequence_models import IDS, sentences, text_model, tokenizer
from tapping import assert_same, features, hooked, noise, small_resnet

import tunnelprobe
from tunnelprobe.backbones.loading.load import load_backbone
from tunnelprobe.backbones.tracing.layers import plan_layers
from tunnelprobe.cache.reading import open_cache
from tunnelprobe.errors import InputError

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 24}
GROUPED = SIZES | {"num_key_value_heads": 2, "head_dim": 6}  # the heads together are narrower than the stream
EXPERTS = GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2}
LATENT = SIZES | {
    "num_key_value_heads": 4,
    "first_k_dense_replace": 2,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "v_head_dim": 6,
}
LLAMA = ("layers.{}.self_attn", "layers.{}.mlp", "layers.{}.self_attn.o_proj")
# The settings of each family, and the paths of its attention, its feed-forward network and its projection.
FAMILIES = {
    "llama": (GROUPED, *LLAMA),
    "qwen3": (GROUPED, *LLAMA),
    "mixtral": (EXPERTS, *LLAMA),
    "llama4_text": (
        EXPERTS | {"intermediate_size_mlp": 24},
        "layers.{}.self_attn",
        "layers.{}.feed_forward",
        "layers.{}.self_attn.o_proj",
    ),
    "deepseek_v3": (LATENT, *LLAMA),
    "gemma2": (
        GROUPED,
        "layers.{}.post_attention_layernorm",
        "layers.{}.post_feedforward_layernorm",
        "layers.{}.self_attn.o_proj",
    ),
    "gpt2": (SIZES, "h.{}.attn", "h.{}.mlp", "h.{}.attn.c_proj"),
    "gpt_neox": (SIZES, "layers.{}.attention", "layers.{}.mlp", "layers.{}.attention.dense"),
    "falcon": (SIZES, "h.{}.self_attention", "h.{}.mlp", "h.{}.self_attention.dense"),
    "bloom": (SIZES, "h.{}.self_attention.dense", "h.{}.mlp.dense_4h_to_h", "h.{}.self_attention.dense"),
    "opt": (
        SIZES | {"ffn_dim": 24, "word_embed_proj_dim": 16, "do_layer_norm_before": False},
        "decoder.layers.{}.self_attn",
        "decoder.layers.{}.fc2",
        "decoder.layers.{}.self_attn.out_proj",
    ),
    "bert": (
        SIZES,
        "encoder.layer.{}.attention.output.dense",
        "encoder.layer.{}.output.dense",
        "encoder.layer.{}.attention.output.dense",
    ),
    "t5": (
        {"d_model": 32, "d_kv": 6, "d_ff": 24, "num_layers": 2, "num_heads": 4},
        "block.{}.layer.0.SelfAttention",
        "block.{}.layer.1.DenseReluDense",
        "block.{}.layer.0.SelfAttention.o",
    ),
}


def family(kind, settings=None, **model_options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **(settings or FAMILIES[kind][0]), **IDS)
    model = transformers.AutoModel.from_config(config, **model_options).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model.get_encoder() if kind == "t5" else model


def planned(model, layers, **options):
    return plan_layers(load_backbone(model, tokenizer=tokenizer()), layers=layers, **options).layers


@pytest.fixture
def table(tmp_path):
    texts, labels = zip(*sentences(40), strict=True)
    pl.DataFrame({"text": texts, "label": labels}).write_csv(tmp_path / "texts.csv")
    return {"d": tmp_path / "texts.csv"}


def by_place(model, table, cache, **options):
    """Train's features by (part, depth, head), and its texts."""
    tunnelprobe.extract(model, table, cache, tokenizer=tokenizer(), store="float32", device="cpu", **options)
    opened = open_cache(cache)
    train = opened.dataset("d").split("train")
    found = {
        (place.part, place.depth, place.head): torch.from_numpy(train.features(name).read())
        for name, place in opened.places.items()
    }
    assert len(found) == len(opened.layers)
    texts = pl.read_csv(table["d"])["text"]
    return found, [texts[int(sample_id.rpartition("/")[2])] for sample_id in train.sample_ids()]


def mean_by_hook(model, texts, path, side):
    rows = []
    for text in texts:
        ids = tokenizer()(text, return_tensors="pt")["input_ids"]
        rows.append(hooked(model, ids, [path], side)[path].flatten(0, -2).mean(0))
    return torch.stack(rows)


@pytest.mark.parametrize(
    ("kind", "implementation"),
    [(kind, None) for kind in FAMILIES] + [(kind, "eager") for kind in ("mixtral", "gpt2", "deepseek_v3")],
)
def test_the_parts_of_each_family_equal_plain_hooks(kind, implementation, table, tmp_path):
    model = family(kind, attn_implementation=implementation)
    found, texts = by_place(model, table, tmp_path / "c.zarr", layers="attention,mlp,heads")
    assert len(found) == 2 * (1 + 1 + 4)

    _, attention, mlp, projection = FAMILIES[kind]
    texts = texts[:4]
    for block in range(2):
        depth = block + 2
        for part, path in (("attention", attention), ("mlp", mlp)):
            assert_same(
                found[part, depth, None][:4], mean_by_hook(model, texts, path.format(block), "output")
            )
        heads = mean_by_hook(model, texts, projection.format(block), "input").chunk(4, dim=1)
        for head in range(4):
            assert_same(found["head", depth, head][:4], heads[head])


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_neox"])
def test_a_blocks_input_and_its_parts_sum_to_its_output(kind, table, tmp_path):
    found, _ = by_place(family(kind), table, tmp_path / "c.zarr", layers="auto,attention,mlp", pool="last")
    total = found["residual", 1, None] + found["attention", 2, None] + found["mlp", 2, None]
    assert_same(total, found["residual", 2, None])


def test_a_head_is_its_attention_weights_times_the_values_of_its_group(table, tmp_path):
    model = family("llama", attn_implementation="eager")
    found, texts = by_place(model, table, tmp_path / "c.zarr", layers="heads", pool="last")
    ids = tokenizer()(texts[0], return_tensors="pt")["input_ids"]
    path = "layers.1.self_attn.v_proj"
    values = hooked(model, ids, [path])[path][0].chunk(2, dim=1)
    with torch.no_grad():
        weights = model(ids, output_attentions=True).attentions[1][0]
    for head in range(4):
        assert_same(found["head", 3, head][0], weights[head, -1] @ values[head // 2])


def test_a_low_rank_adapter_leaves_the_parts_where_they_were():
    import peft

    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = peft.inject_adapter_in_model(config, family("llama"))
    with_adapter = planned(model, "attention,mlp,heads")
    assert with_adapter == planned(family("llama"), "attention,mlp,heads")


def test_a_block_that_is_run_twice_has_heads_at_each_depth():
    layers = planned(text_model("albert")[0], "heads")
    assert [(layer.place.depth, layer.place.head, layer.call) for layer in layers] == [
        (2, 0, 1),
        (2, 1, 1),
        (3, 0, 2),
        (3, 1, 2),
    ]
    assert planned(text_model("albert")[0], layers[3].name) == layers[3:]


def test_a_hybrid_has_attention_only_in_the_blocks_that_attend():
    model = family("lfm2", GROUPED | {"layer_types": ["full_attention", "conv"]})
    places = {layer.name: layer.place for layer in planned(model, "attention,mlp")}
    assert {name: (place.depth, place.is_last) for name, place in places.items()} == {
        "layers.0.self_attn": (2, True),
        "layers.0.feed_forward": (2, False),
        "layers.1.feed_forward": (3, True),
    }


def test_heads_are_selected_by_name_and_by_glob():
    model = family("llama")
    assert [layer.name for layer in planned(model, "*.heads.1,layers.0.self_attn.heads.3")] == [
        "layers.0.self_attn.heads.1",
        "layers.0.self_attn.heads.3",
        "layers.1.self_attn.heads.1",
    ]
    with pytest.raises(InputError, match=r"heads\.4 matches no head.*layers\.0\.self_attn\.heads"):
        planned(model, "layers.0.self_attn.heads.4")


def test_layers_that_are_only_named_keep_their_numbers_in_the_order_that_they_run():
    model = family("llama")
    for layers in ("layers.*.mlp", "auto,layers.0.mlp.up_proj"):
        assert {layer.place for layer in planned(model, layers)} == {None}


def test_the_last_block_is_on_the_residual_curve_unless_its_closing_norm_is():
    named = planned(family("llama"), "layers.0,layers.1,mlp")
    assert [layer.place[:2] for layer in named if layer.place.part != "mlp"] == [
        (2, "residual"),
        (3, "residual"),
    ]
    places = {layer.name: layer.place for layer in planned(family("llama"), "layers.1,norm,mlp")}
    assert (places["layers.1"], places["norm"].depth) == (None, 3)


def test_the_listing_gives_each_parts_depth_and_a_heads_own_width():
    listed = tunnelprobe.list_layers(family("llama"), tokenizer=tokenizer(), layers="auto,heads")
    assert listed.filter(pl.col("part") == "residual")["layer_index"].to_list() == [1, 2, 3]
    heads = listed.filter(pl.col("part") == "head")
    assert heads.select("layer_index", "head", "is_last").rows() == [
        (depth, head, depth == 3) for depth in (2, 3) for head in range(4)
    ]
    assert set(heads["shape"]) == {"T×6"}


@pytest.mark.filterwarnings("ignore:.*--mean and --std")
def test_the_parts_of_a_vision_transformer_equal_plain_hooks():
    model = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=2, embed_dim=12, init_values=0.5)
    images = noise(32)
    found = features(model, images, layers="attention,mlp,heads", pool="cls")
    outputs = hooked(model, images, ["blocks.1.ls1", "blocks.1.ls2"])
    for name, tokens in outputs.items():
        assert_same(found[name], tokens[:, 0])
    heads = hooked(model, images, ["blocks.1.attn.proj"], "input")["blocks.1.attn.proj"]
    assert_same(found["blocks.1.attn.heads.2"], heads[:, 0, 8:])


def test_a_model_of_sound_has_heads():
    model, extractor = sequence_models.sound_model("whisper")
    layers = plan_layers(load_backbone(model, feature_extractor=extractor), layers="heads").layers
    assert [layer.name for layer in layers[-2:]] == [
        "layers.1.self_attn.heads.0",
        "layers.1.self_attn.heads.1",
    ]


def test_a_model_with_no_heads_to_find_says_why():
    with pytest.raises(InputError, match="heads: ResNet has no attention"):
        plan_layers(load_backbone(small_resnet(), size=32), layers="heads")
    with pytest.raises(InputError, match="mlp: MambaModel has no attention"):
        planned(family("mamba", {"hidden_size": 16, "num_hidden_layers": 2}), "mlp")

    fused = torchvision.models.VisionTransformer(32, 16, 2, 2, 8, 8)
    with pytest.raises(InputError, match=r"MultiheadAttention.*Use attention\."):
        plan_layers(load_backbone(torch.nn.Sequential(fused), size=32), layers="heads")
    attention = plan_layers(load_backbone(fused, size=32), layers="attention").layers
    assert [layer.name for layer in attention] == [
        f"encoder.layers.encoder_layer_{block}.self_attention" for block in range(2)
    ]


def test_a_module_that_is_called_heads_is_still_selected_by_its_name():
    model = torchvision.models.VisionTransformer(32, 16, 2, 2, 8, 8, num_classes=5)
    (layer,) = plan_layers(load_backbone(model, size=32), layers="heads").layers
    assert (layer.name, layer.width, layer.place) == ("heads", 5, None)


@pytest.mark.parametrize(
    ("kind", "layer"), [("llama", "layers.1.self_attn.heads.2"), ("opt", "decoder.layers.0.fc2")]
)
def test_new_texts_get_the_features_that_the_cache_has_of_a_part(kind, layer, table, tmp_path):
    spec = sequence_models.saved((family(kind), tokenizer()), tmp_path / "model")
    cache = tmp_path / "c.zarr"
    tunnelprobe.extract(spec, table, cache, layers="mlp,heads", store="float32", device="cpu")
    train = open_cache(cache).dataset("d").split("train")
    texts = pl.read_csv(table["d"])["text"]
    again = [texts[int(sample_id.rpartition("/")[2])] for sample_id in train.sample_ids()]
    found = tunnelprobe.embed(cache, again, layer=layer)
    np.testing.assert_allclose(found, train.features(layer).read(), atol=1e-5)

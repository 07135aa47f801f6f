"""Which sets of layers lie along depth."""

import pytest

from tunnelprobe.depth_order import GIVEN, RUN, TRACED, why_no_depth_order


def each(template, numbers=range(3)):
    return [name.format(number) for number in numbers for name in template.split()]


@pytest.mark.parametrize(
    "names",
    [
        ["early", "middle", "late"],
        ["embeddings", *each("h.{}", range(12)), "ln_f"],
        ["conv1", "conv2", "conv3", "fc1", "fc2", "head"],
        each("layer{0}.0 layer{0}.1"),
        each("layer1.{0}.conv1 layer1.{0}.conv2"),
        each("blocks.{}.attn"),
        each("L{}H5"),
        [*each("encoder_{}"), *each("decoder_{}")],
        each("layer-{}", (3, 2, 1)),
    ],
    ids=lambda names: names[1],
)
@pytest.mark.parametrize("order", [RUN, GIVEN])
def test_layers_along_depth(names, order):
    assert why_no_depth_order(names, order) is None


@pytest.mark.parametrize(
    ("names", "reason"),
    [
        (each("head_{}"), "head_0 and head_1 are heads"),
        (each("L{0}H0 L{0}H1"), "L0H0 and L0H1 are heads"),
        (each("blocks.{0}.attn blocks.{0}.mlp"), "blocks.0.attn and blocks.0.mlp are different parts"),
        ([*each("attn_{}"), *each("mlp_{}")], "attn_0 and mlp_0 are different parts"),
        (each("q{0} k{0} v{0}"), "q0 and k0 are different parts"),
        (["blocks.2.attn", "blocks.2"], "blocks.2.attn is a part of blocks.2"),
        (sorted(each("layer{}", range(12))), "layer11 comes before layer2"),
        (each("layer{}", (3, 2, 1)), "layer3 comes before layer2"),
    ],
)
def test_layers_with_no_depth_order(names, reason):
    assert why_no_depth_order(names, GIVEN).startswith(reason)
    assert why_no_depth_order(names, TRACED) is None


def test_a_decoder_may_count_down_if_it_is_known_to_run_so():
    assert why_no_depth_order([*each("down{}"), *each("up{}", (2, 1, 0))], RUN) is None


def test_where_the_order_is_not_recorded_only_attention_shows_parts():
    assert why_no_depth_order(each("blocks.{0}.conv_dw blocks.{0}.conv_pw"), None) is None
    assert "different parts" in why_no_depth_order(each("blocks.{0}.attn blocks.{0}.mlp"), None)

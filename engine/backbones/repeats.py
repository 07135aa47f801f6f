"""Layers that repeat the one before, or that are blind to the text: a flat curve would pass for a finding."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise

import torch

from tunnelprobe.backbones.backbone import Backbone
from tunnelprobe.backbones.forward import tapped
from tunnelprobe.backbones.layers import LayerPlan
from tunnelprobe.data.modalities import TEXT
from tunnelprobe.errors import Flag, InputError, some_of, warn

_SAME = 1e-4  # of the largest feature: less than float16 can tell apart
_ROUNDING = 1e-5
_FULL_BRANCHES = {  # the arguments by which libraries start a block's branch at or near zero
    "zero_init_last": False,
    "ls_init_value": 1.0,
    "init_values": 1.0,
    "layer_scale": 1.0,
    "layer_scale_init_value": 1.0,
    "layerscale_value": 1.0,
}


def check_first_token(backbone: Backbone, plan: LayerPlan) -> None:
    """The trial's texts begin alike, so a first token that sees nothing after it is the same in each."""
    if backbone.encoder.modality == TEXT and plan.layers[-1].pooling == "cls":
        rows = trial_features(backbone, plan, 2)[plan.layers[-1].name]
        if (rows[0] - rows[1]).abs().max() < _ROUNDING * rows.abs().max():
            raise InputError(
                Flag("pool"), f" cls: at {plan.layers[-1].name} of {backbone.spec}, the first token has seen "
                "none of the others. Use mean or last.",
            )  # fmt: skip


def trial_features(backbone: Backbone, plan: LayerPlan, count: int = 1) -> dict[str, torch.Tensor]:
    """Return each layer's features of the encoder's examples, computed where the backbone is."""
    device = next((parameter.device for parameter in backbone.module.parameters()), torch.device("cpu"))
    with tapped(backbone, replace(plan, folds=()), device=device) as run:
        return run(backbone.encoder.example(count).mapped(lambda tensor: tensor.to(device)))


def warn_of_repeats(backbone: Backbone, plan: LayerPlan, rows: Mapping[str, torch.Tensor]) -> None:
    """`rows` are the plan's `trial_features`."""
    pairs = [(before, layer) for before, layer in pairwise(plan.layers) if before.width == layer.width]
    repeats = [
        f"{layer.name} repeats {before.name}"
        for before, layer in pairs
        if (rows[layer.name] - rows[before.name]).abs().max() < _SAME * rows[before.name].abs().max()
    ]
    if not repeats:
        return
    remedy = f"Leave such layers out of {Flag('layers')}."
    if backbone.weights_origin.startswith("random"):
        module = backbone.module
        known = {*inspect.signature(type(module)).parameters, *dir(getattr(module, "config", None))}
        names = [name for name in _FULL_BRANCHES if name in known]
        if names and backbone.spec.startswith(("timm:", "torchvision:", "hf:")):
            remedy = f"Give {Flag('model_arg')} {names[0]}={_FULL_BRANCHES[names[0]]}."
        remedy = f"Untrained blocks whose branches start at zero pass their input on. {remedy}"
    warn(f"In {backbone.spec}, {some_of(repeats, 3)}, so their probes will be equal. {remedy}")

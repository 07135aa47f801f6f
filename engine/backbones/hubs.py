"""`timm:` and `torchvision:` models, with their own weights and preprocessing."""

import math
from collections import OrderedDict
from typing import Any

from torch import nn

from tunnelprobe.backbones.building import Built, Request
from tunnelprobe.backbones.checkpoints import load_weights, read_checkpoint
from tunnelprobe.data.input_options import Size, sides
from tunnelprobe.data.preprocessing import Preprocessing
from tunnelprobe.errors import InputError, suggest, warn


def unavailable(request: Request, error: Exception) -> InputError:
    cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    return InputError(
        f"{request.spec} could not be loaded ({cause}). Check its name, --size and the connection, "
        "or give --weights FILE or --random-init."
    )


def build_timm(request: Request) -> Built:
    import timm
    from timm.data.config import resolve_data_config

    name, sizing = request.name, {}
    if ":" not in name:  # hf-hub: and local-dir: names bring their own configuration
        if not timm.is_model(name):
            raise InputError(f"{request.spec} is not a timm model. {suggest(name, timm.list_models())}")
        tags = [tag for tag in timm.list_pretrained() if tag.partition(".")[0] == name.partition(".")[0]]
        if "." in name and name not in tags:
            raise InputError(f"{request.spec} is not one of timm's sets of weights. {suggest(name, tags)}")

    def create(*, pretrained: bool, **options: Any) -> Any:
        try:
            return timm.create_model(name, pretrained=pretrained, **options)
        except Exception as error:
            raise unavailable(request, error) from error

    known = timm.get_pretrained_cfg(name) if ":" not in name else None
    native = known.to_dict() if known else create(pretrained=False).pretrained_cfg
    if native.get("fixed_input_size") and request.size not in (None, native["input_size"][-1]):
        sizing = {"img_size": request.size}
    module = create(pretrained=request.pretrained, **sizing)
    untrained: tuple[str, ...] = ()
    if request.weights is not None:
        state = read_checkpoint(request.weights)
        try:
            untrained = load_weights(module, state, request.source)
        except InputError:
            if not (sizing and hasattr(module, "set_input_size")):
                raise
            module = create(pretrained=False)  # the weights may be for the native size
            untrained = load_weights(module, state, request.source)
            module.set_input_size(img_size=sides(request.size or 0))
    config = resolve_data_config(pretrained_cfg=native)
    size = config["input_size"][-1]
    if config["crop_mode"] == "border" or config["input_size"][-2] != size:
        warn(f"timm pads images for {name} or does not make them square; tunnelprobe crops their centre.")
    preprocessing = Preprocessing(
        size=size,
        resize=max(size, math.floor(size / config["crop_pct"])),
        interpolation=config["interpolation"],
        mean=tuple(config["mean"]),
        std=tuple(config["std"]),
        squash=config["crop_mode"] == "squash",
    )
    return Built(module, preprocessing, untrained, crop_pct=min(1.0, config["crop_pct"]))


def build_torchvision(request: Request) -> Built:
    from torchvision import models

    name, _, tag = request.name.partition(".")
    known = models.list_models(models)
    if name not in known:
        raise InputError(f"{request.spec} is not a torchvision classifier. {suggest(name, known)}")
    choices = models.get_model_weights(name).__members__
    weights = choices.get(tag.upper() or "DEFAULT")
    if weights is None:
        raise InputError(f"{request.spec}: {name} has no weights {tag}. {suggest(tag.upper(), choices)}")
    transform = weights.transforms()
    native, size = transform.crop_size[0], request.size
    options: dict[str, Any] = {}
    state = None if request.weights is None else read_checkpoint(request.weights)
    if name.startswith("vit_") and not request.pretrained:
        positions = next(
            (v for key, v in (state or {}).items() if key.endswith("encoder.pos_embedding")), None
        )
        patch = int(name.rpartition("_")[2])
        options["image_size"] = native if positions is None else math.isqrt(positions.shape[1]) * patch
    try:
        module = models.get_model(
            name, weights=weights if request.pretrained else None, progress=False, **options
        )
    except Exception as error:
        raise unavailable(request, error) from error
    untrained = () if state is None else load_weights(module, state, request.source)
    if isinstance(module, models.VisionTransformer) and (size or native) != module.image_size:
        _resize_positions(module, size or native)
    preprocessing = Preprocessing(
        size=native,
        resize=transform.resize_size[0],
        interpolation=transform.interpolation.value,
        mean=tuple(transform.mean),
        std=tuple(transform.std),
    )
    return Built(module, preprocessing, untrained)


def _resize_positions(vit: Any, size: Size) -> None:
    from torchvision.models.vision_transformer import interpolate_embeddings

    if not isinstance(size, int) or size % vit.patch_size:
        raise InputError(f"--size {size} does not suit this ViT. Use a multiple of {vit.patch_size}.")
    key = "encoder.pos_embedding"
    state = interpolate_embeddings(size, vit.patch_size, OrderedDict({key: vit.encoder.pos_embedding.data}))
    vit.encoder.pos_embedding, vit.image_size = nn.Parameter(state[key]), size

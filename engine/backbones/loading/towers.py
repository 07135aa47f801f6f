"""Which modality a model reads, and which part of it does the reading.

That part is its *tower*: the image or the text half of CLIP, or the encoder of an encoder-decoder. For most
models it is the whole. Only the tower becomes the backbone.
"""

import inspect
from typing import Any

from torch import nn

from tunnelprobe.backbones.transformers_models import VIDEO_REFUSAL, is_transformers
from tunnelprobe.data.modalities import IMAGE, MODALITIES, SOUND, TEXT, Modality
from tunnelprobe.errors import Flag, InputError

# The arguments by which transformers takes each modality. A model that takes several gets the first.
_ARGUMENT_NAMES = {IMAGE: ("pixel_values",), SOUND: ("input_values", "input_features"), TEXT: ("input_ids",)}
# The attributes that hold a model's tower, and the part of its configuration that is for that tower.
_TOWER_NAMES = {IMAGE: "vision_model", SOUND: "audio_model", TEXT: "text_model"}
_CONFIG_NAMES = {IMAGE: "vision_config", SOUND: "audio_config", TEXT: "text_config"}


def class_modality(model_class: type[nn.Module], asked: str | None, spec: str) -> Modality:
    """Return the modality that a class of transformers is to read: the one `asked` for, or else its first."""
    accepted = modalities_taken_by(model_class.forward)
    if not accepted and "pixel_values_videos" in inspect.signature(model_class.forward).parameters:
        raise InputError(f"{spec} ", *VIDEO_REFUSAL)
    if not accepted:
        raise InputError(f"{spec} is a {model_class.__name__}, which takes no images, texts or clips.")
    if asked is None:
        return accepted[0]
    if MODALITIES[asked] not in accepted:
        nouns = " and ".join(modality.nouns for modality in accepted)
        raise InputError(
            f"{spec} reads {nouns}, and no {MODALITIES[asked].nouns}. Check ", Flag("model"), "."
        )
    return MODALITIES[asked]


def module_modality(module: nn.Module, asked: str | None, spec: str) -> Modality:
    """Return the modality that a module is to read. One that the user wrote reads images by default."""
    module = _without_peft(module)
    if is_transformers(module) and modalities_taken_by(module.forward):
        return class_modality(type(module), asked, spec)
    return MODALITIES[asked or IMAGE.name]


def tower_of(module: nn.Module, modality: Modality) -> nn.Module:
    """Return the part of a model that reads this modality.

    For texts and clips, that part has no decoder and gives no logits.
    """
    if modality == IMAGE:
        return _image_tower(module)

    model: Any = _without_peft(module)
    if not is_transformers(model):
        return module
    if model is not module and getattr(module.active_peft_config, "is_prompt_learning", False):
        raise InputError(
            "An adapter of learned prompts adds tokens, which cannot be pooled. Give its base model."
        )
    base = model.base_model
    tower = getattr(base, _TOWER_NAMES[modality], None)
    if isinstance(tower, nn.Module):
        return tower
    encoder: nn.Module = base.get_encoder() if base.config.is_encoder_decoder else base
    return encoder


def tower_config(config: Any, modality: Modality) -> Any:
    """Return the part of a transformers configuration that is for this modality's tower, or the whole."""
    return getattr(config, _CONFIG_NAMES[modality], config)


def key_prefix(tower: nn.Module, model: nn.Module) -> str:
    """Return how a tower's keys begin in its model's state dict, such as `vision_model.`, or with nothing."""
    path = next(path for path, part in model.named_modules() if part is tower)
    return f"{path}." if path else ""


def modalities_taken_by(forward: Any) -> list[Modality]:
    """Return the modalities for which a `forward` method has one of transformers' arguments."""
    parameters = inspect.signature(forward).parameters.keys()
    return [modality for modality, names in _ARGUMENT_NAMES.items() if parameters & names]


def _image_tower(module: Any) -> nn.Module:
    """Return the part of a model that reads images, if the model also reads texts, and else the whole."""
    tower = module
    if "input_ids" in inspect.signature(module.forward).parameters:
        tower = getattr(module, _TOWER_NAMES[IMAGE], None)
        if tower is None and is_transformers(module):  # as in LLaVA, where it feeds a language model
            tower = module.get_encoder(modality="image")
    is_part = isinstance(tower, nn.Module) and tower is not getattr(module, "base_model", None)
    found: nn.Module = tower if is_part else module
    return found


def _without_peft(module: Any) -> nn.Module:
    """Return the model inside a wrapper of peft, or the module itself if it is no such wrapper."""
    model: nn.Module = module.get_base_model() if hasattr(type(module), "get_base_model") else module
    return model

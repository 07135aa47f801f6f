"""What a model reads, and the part of it that does: a tower of CLIP, or the encoder of an encoder-decoder."""

import inspect
from typing import Any

from torch import nn

from tunnelprobe.data.modalities import IMAGE, MODALITIES, SOUND, TEXT, Modality
from tunnelprobe.errors import Flag, InputError

# By modality, in the order of preference: the arguments that transformers has for it, and its tower's name.
_ARGUMENTS = {IMAGE: ("pixel_values",), SOUND: ("input_values", "input_features"), TEXT: ("input_ids",)}
_TOWERS = {IMAGE: "vision_model", SOUND: "audio_model", TEXT: "text_model"}


def is_transformers(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def has_sparse_blocks(module: nn.Module) -> bool:
    """Whether it attends in blocks, as BigBird does. It then pads a long text on the right, to fill one."""
    return any(getattr(part, "attention_type", None) == "block_sparse" for part in module.modules())


def class_modality(kind: type[nn.Module], asked: str | None, spec: str) -> Modality:
    """Of a transformers model's class."""
    taken = inspect.signature(kind.forward).parameters
    found = [modality for modality, names in _ARGUMENTS.items() if any(name in taken for name in names)]
    if not found:
        raise InputError(f"{spec} is a {kind.__name__}, which takes no images, texts or clips.")
    if asked is not None and MODALITIES[asked] not in found:
        reads = " and ".join(modality.nouns for modality in found)
        raise InputError(
            f"{spec} reads {reads}, and no {MODALITIES[asked].nouns}. Check ", Flag("model"), "."
        )
    return found[0] if asked is None else MODALITIES[asked]


def module_modality(module: nn.Module, asked: str | None, spec: str) -> Modality:
    """A module of the user's own reads images, unless told otherwise."""
    module = _without_peft(module)
    names = [name for names in _ARGUMENTS.values() for name in names]
    if is_transformers(module) and inspect.signature(module.forward).parameters.keys() & names:
        return class_modality(type(module), asked, spec)
    return MODALITIES[asked or IMAGE.name]


def tower(module: nn.Module, modality: Modality) -> nn.Module:
    """The part that reads this modality. For texts and clips it has no decoder and gives no logits."""
    if modality == IMAGE:
        part = getattr(module, _TOWERS[IMAGE], None)
        reads_text = "input_ids" in inspect.signature(module.forward).parameters
        return part if reads_text and isinstance(part, nn.Module) else module
    model: Any = _without_peft(module)
    if not is_transformers(model):
        return module
    if model is not module and getattr(module.active_peft_config, "is_prompt_learning", False):
        raise InputError(
            "An adapter of learned prompts adds tokens, which cannot be pooled. Give its base model."
        )
    base = model.base_model
    if isinstance(own := getattr(base, _TOWERS[modality], None), nn.Module):
        return own
    found: nn.Module = base.get_encoder() if base.config.is_encoder_decoder else base
    return found


def path_of(part: nn.Module, whole: nn.Module) -> str:
    """The prefix of a part's keys."""
    return next(f"{path}.".lstrip(".") for path, one in whole.named_modules() if one is part)


def _without_peft(module: Any) -> nn.Module:
    found: nn.Module = module.get_base_model() if hasattr(type(module), "get_base_model") else module
    return found

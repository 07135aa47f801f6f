"""Adapters, such as LoRA, in a folder that the peft library saved.

An adapter is merged into the model's weights, so the model has the same layers with it as without.
The merged weights are float32. In a large model they would take twice the checkpoint, so there a plain LoRA
is added to a weight each time that the weight is read.
"""

import warnings
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tunnelprobe.backbones.lazy_weights import LazyWeight, WeightSource, float32_bytes
from tunnelprobe.backbones.loading.building import first_line
from tunnelprobe.backbones.loading.checkpoints import StateDict, read_checkpoint
from tunnelprobe.backbones.loading.matching import is_spare
from tunnelprobe.devices import exact_float32, free_memory
from tunnelprobe.errors import InputError, some_of
from tunnelprobe.extras import require
from tunnelprobe.options.parsing import format_size

ADAPTER_CONFIG_FILE = "adapter_config.json"
ADAPTER_WEIGHTS_FILES = ("adapter_model.safetensors", "adapter_model.bin")  # the first is preferred


class MisfitError(InputError):
    """Published weights, or an adapter, do not fit a model. They may fit another class of it."""


def adapter_folder(path: Path) -> Path | None:
    """Return the adapter's folder if `path` is such a folder or one of its files, and else None."""
    is_adapter_file = path.name in (*ADAPTER_WEIGHTS_FILES, ADAPTER_CONFIG_FILE)
    folder = path.parent if is_adapter_file else path
    return folder if (folder / ADAPTER_CONFIG_FILE).is_file() else None


def merge_adapter(module: nn.Module, folder: Path, heads: Collection[str] = ()) -> None:
    """Merge the adapter in a folder into a module's weights. Raise MisfitError unless all of it fits.

    `heads` names the module's children that will be dropped, whose weights therefore need not fit.
    """
    saved = _read_adapter_weights(folder)
    peft = require("peft", f"The adapter in {folder}")
    try:
        with warnings.catch_warnings(action="ignore"):  # peft warns of the keys that are checked below
            adapted = peft.PeftModel.from_pretrained(
                module, str(folder), torch_device="cpu", ignore_mismatched_sizes=True
            )
        lost = _keys_not_loaded(saved, adapted, heads)
        if lost:
            raise ValueError(f"the model has no place for {some_of(lost, 3)}")
        _defer_merging(peft, adapted)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "All adapters are already merged")
            adapted.merge_and_unload()
    except Exception as error:
        raise MisfitError(
            f"The adapter in {folder} cannot be merged into this model ({first_line(error)}). "
            "Load it with peft, call merge_and_unload(), and save that model."
        ) from error


def _read_adapter_weights(folder: Path) -> StateDict:
    """Return the tensors in an adapter's folder."""
    for name in ADAPTER_WEIGHTS_FILES:
        if (folder / name).is_file():
            return read_checkpoint(folder / name).tensors
    raise InputError(
        f"{folder} has an adapter's {ADAPTER_CONFIG_FILE} but not its {ADAPTER_WEIGHTS_FILES[0]}. "
        "Copy that too."
    )


def _defer_merging(peft: Any, adapted: nn.Module) -> None:
    """Make each lazy weight with a plain LoRA add that as it is read, and tell peft that it is merged.

    Raise MemoryError if the lazy weights that peft is left to merge would not fit in float32.
    """
    n_bytes = 0
    for layer in adapted.modules():
        if not isinstance(layer, peft.tuners.tuners_utils.BaseTunerLayer):
            continue
        weight = getattr(layer.get_base_layer(), "weight", None)
        if not isinstance(weight, LazyWeight):
            continue
        if type(layer) is not peft.tuners.lora.Linear or layer.lora_variant or any(layer.lora_bias.values()):
            n_bytes += float32_bytes(layer.get_base_layer())
            continue
        for name in layer.lora_A:
            read = partial(_add_lora, weight.source, layer, name)
            weight.source = WeightSource(read, torch.float32, weight.source.mapped, is_computed=True)
            layer.merged_adapters.append(name)
    free = free_memory(torch.device("cpu"))
    if n_bytes > free:
        raise MemoryError(f"that takes {format_size(n_bytes)}, and {format_size(free)} of memory is free")


def _add_lora(source: WeightSource, layer: Any, name: str) -> Tensor:
    """Return a weight with a layer's LoRA added, exactly as peft merges it, in the middle of any pass."""
    with torch.no_grad(), torch.autocast("cpu", enabled=False), exact_float32():
        merged: Tensor = layer.get_delta_weight(name).contiguous().add_(source.read())
    return merged


def _keys_not_loaded(saved: StateDict, adapted: nn.Module, heads: Collection[str]) -> list[str]:
    """Return the keys of the adapter's tensors that the adapted model does not hold, but for spare ones.

    peft skips any key that fits nowhere. The tensors are compared by their values, since both peft and
    transformers rename keys.
    """
    sizes = {tensor.numel() for tensor in saved.values()}
    loaded = {_hash_of_values(tensor) for tensor in adapted.state_dict().values() if tensor.numel() in sizes}
    lost = []
    for key, tensor in saved.items():
        name = key.removeprefix("base_model.model.")
        is_needed = not is_spare(name) and name.partition(".")[0] not in heads
        if is_needed and _hash_of_values(tensor) not in loaded:
            lost.append(key)
    return lost


def _hash_of_values(tensor: Tensor) -> int:
    return hash(tensor.detach().to("cpu", torch.float32).numpy().tobytes())

"""A folder that peft saved: its adapter is merged into the weights, so the layers stay the same."""

import warnings
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import Tensor, nn

from tunnelprobe.backbones.checkpoints import read_checkpoint
from tunnelprobe.backbones.matching import is_spare
from tunnelprobe.errors import InputError, some_of
from tunnelprobe.extras import require

CONFIG = "adapter_config.json"
FILES = ("adapter_model.safetensors", "adapter_model.bin")
_REMEDY = "Load it with peft, call merge_and_unload(), and save that model."


def adapter_folder(path: Path | None) -> Path | None:
    """The adapter's folder, given that or its file of weights."""
    folder = path.parent if path and path.name in (*FILES, CONFIG) else path
    return folder if folder and (folder / CONFIG).is_file() else None


def merge(module: nn.Module, folder: Path) -> None:
    file = next((folder / name for name in FILES if (folder / name).is_file()), None)
    if file is None:
        raise InputError(f"{folder} has an adapter's {CONFIG} but not its {FILES[0]}. Copy that too.")
    saved, peft = read_checkpoint(file).tensors, require("peft", f"The adapter in {folder}")
    try:
        with warnings.catch_warnings(action="ignore"):  # of the keys that are checked below
            adapted = peft.PeftModel.from_pretrained(
                module, str(folder), torch_device="cpu", ignore_mismatched_sizes=True
            )
        # By value, since peft and transformers both rename keys, and peft skips those that fit nowhere.
        held = _values(adapted.state_dict().values())
        lost = [
            key
            for key, value in saved.items()
            if not is_spare(key.removeprefix("base_model.model.")) and not _values([value]) <= held
        ]
        if lost:
            raise ValueError(f"the model has no place for {some_of(lost, 3)}")
        adapted.merge_and_unload()
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"The adapter in {folder} cannot be merged into this model ({cause}). {_REMEDY}"
        ) from error


def _values(tensors: Iterable[Tensor]) -> set[int]:
    return {hash(tensor.detach().to("cpu", torch.float32).numpy().tobytes()) for tensor in tensors}

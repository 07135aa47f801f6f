"""The folder that `train` leaves: weights, and a record of the network, its preprocessing and variables."""

import json
from collections.abc import Mapping
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor, nn

from tunnelprobe.backbones.paper import Architecture
from tunnelprobe.data.preprocessing import Preprocessing
from tunnelprobe.errors import InputError
from tunnelprobe.files import PathLike, replacing, write_json
from tunnelprobe.identity import identity

FORMAT_VERSION = 1
RECORD = "backbone.json"  # written last: its presence means that training finished
WEIGHTS = "model.safetensors"
CHECKPOINT = "checkpoint.safetensors"

Variables = dict[str, str | int | float]


def save_trained(
    folder: Path,
    state: Mapping[str, Tensor],
    *,
    architecture: Architecture,
    classes: tuple[str, ...],
    preprocessing: Preprocessing,
    variables: Variables,
    training: Mapping[str, Any],
) -> None:
    weights = save({key: value.cpu().contiguous() for key, value in state.items()})
    with replacing(folder / WEIGHTS) as temporary:
        temporary.write_bytes(weights)
    record = {
        "format_version": FORMAT_VERSION,
        "architecture": identity(architecture),
        "classes": classes,
        "preprocessing": preprocessing.to_json(),
        "variables": variables,
        "weights_sha256": sha256(weights).hexdigest(),
        "training": training,
    }
    write_json(folder / RECORD, record)


def read_record(folder: PathLike) -> dict[str, Any]:
    path = Path(folder) / RECORD
    if not path.exists():
        if (path.parent / CHECKPOINT).exists():
            raise InputError(f"{folder} has not finished training. Run the same `train` command to resume.")
        raise InputError(f"{folder} has no {RECORD}. Give a folder that `tunnelprobe train` wrote.")
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        newer = record["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it, or train again.") from error
    if newer:
        raise InputError(f"{path} has format version {record['format_version']}. Upgrade tunnelprobe.")
    return record


def load_trained(folder: PathLike) -> tuple[nn.Module, Preprocessing, Variables]:
    """A trained backbone in eval mode, the preprocessing that it expects, and its variables."""
    record = read_record(folder)
    try:
        weights = (Path(folder) / WEIGHTS).read_bytes()
        if sha256(weights).hexdigest() != record["weights_sha256"]:
            raise ValueError(f"{WEIGHTS} is not the file that training wrote")
        with torch.device("meta"):
            module = Architecture(**record["architecture"]).build(len(record["classes"]))
        module.load_state_dict(load(weights), assign=True)
        return module.eval(), Preprocessing.from_json(record["preprocessing"]), record["variables"]
    except (FileNotFoundError, SafetensorError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise InputError(f"{folder} is damaged ({error}). Restore it, or train again.") from error

"""A monitor's keywords, shared out between the options of `extract` and those of `fit`."""

from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from torch import nn

from tunnelprobe.backbones.backbone import Backbone
from tunnelprobe.errors import Flag, InputError, suggest
from tunnelprobe.extraction.options import ExtractOptions
from tunnelprobe.probes.options import FitOptions

# A live model is read as it is, in this process, into memory.
_UNUSED = {
    *("model", "data", "out", "cache", "caches", "workers", "scheduler", "dry_run", "compile"),
    *("weights", "weights_key", "model_arg", "random_init", "init_seed"),
}
OF_EXTRACT = {field.name for field in fields(ExtractOptions)} - _UNUSED
# Both also have `layers`, `precision`, `batch_size` and `classes`, which are those of `extract` here.
_OF_EXTRACT_ALONE = {"layers", "precision", "batch_size", "classes"}
OF_FIT = {field.name for field in fields(FitOptions)} - _UNUSED - _OF_EXTRACT_ALONE


def share_options(
    model: nn.Module | Backbone, data: Mapping[str, Any], out: Path, given: Mapping[str, Any]
) -> tuple[ExtractOptions, FitOptions]:
    if not isinstance(model, nn.Module | Backbone):
        raise InputError(
            Flag("model"), " must be the torch.nn.Module that is being trained. For a saved one, use extract."
        )
    for name in sorted(given.keys() - OF_EXTRACT - OF_FIT):
        hint = "Leave it out." if name in _UNUSED else suggest(name, sorted(OF_EXTRACT | OF_FIT))
        raise InputError(f"A monitor has no option {name}. {hint}")
    extract, fit = ({name: given[name] for name in given.keys() & own} for own in (OF_EXTRACT, OF_FIT))
    return ExtractOptions(model, data, out, **extract), FitOptions((), **fit)

"""How a cache's backbone was made, for `info` to show and `embed` to follow. It is in no fingerprint."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from tunnelprobe.backbones.backbone import Backbone
from tunnelprobe.backbones.options import ModelOptions
from tunnelprobe.data.input_options import InputOptions


def provenance(backbone: Backbone, options: ModelOptions) -> dict[str, Any]:
    """`options` are the keywords that make the backbone again, less those that its encoder implies."""
    kept: dict[str, Any] = {}
    for name, value in options.changed(ModelOptions).items():
        if name not in options.values(InputOptions):
            with suppress(TypeError, ValueError):  # a live module, or an argument that JSON cannot hold
                kept[name] = json.loads(
                    json.dumps(_absolute(value) if name in ("model", "weights") else value)
                )
    return {"weights": backbone.weights_origin, "input": dict(backbone.encoder.origins), "options": kept}


def _absolute(given: Any) -> str:
    """A file, a folder or a factory's file as it is found from any directory, and any other spec as it is."""
    text = os.fspath(given)
    for start, place in (("", text), ("hf:", text.removeprefix("hf:"))):
        file = place.rpartition(":")[0]
        if os.path.exists(place) or (file.endswith(".py") and os.path.exists(file)):  # noqa: PTH110 (any text)
            return f"{start}{Path(place).absolute()}"
    return str(text)

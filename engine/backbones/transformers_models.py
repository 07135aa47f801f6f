"""What loading, tracing and running all need to know about the models of the transformers library.

The library is optional, so nothing here imports it.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from tunnelprobe.errors import Flag

VIDEO_REFUSAL = (
    "reads videos, and tunnelprobe gives a model single images. Use a model of images on the frames, or make "
    "the features yourself and give them to `tunnelprobe import`.",
)


def is_transformers(module: nn.Module) -> bool:
    """Return whether a module is a whole model of transformers."""
    return any(base.__name__ == "PreTrainedModel" for base in type(module).__mro__)


def has_sparse_blocks(module: nn.Module) -> bool:
    """Return whether a model attends in blocks of tokens, as BigBird does.

    Such a model pads a long text on the right, to fill its last block.
    """
    return any(getattr(part, "attention_type", None) == "block_sparse" for part in module.modules())


def self_rescaling_parts(module: nn.Module) -> list[Any]:
    """Return the RWKV models within a module. Each divides some of its own weights in its first pass."""
    return [part for part in module.modules() if getattr(part, "layers_are_rescaled", None) is False]


def why_no_image_serves(module: nn.Module) -> tuple[object, ...]:
    """Return the end of the message for a model that fails on an image of any size, or else nothing."""
    if not is_transformers(module):
        return ()
    if getattr(module.config, "num_frames", None):
        return VIDEO_REFUSAL
    _, *others = inspect.signature(module.forward).parameters.values()
    for parameter in others:
        if parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            return (
                f"needs {parameter.name} beside each image, and tunnelprobe gives only pixels. Write a "
                "module that takes a batch of images and calls it, and give ",
                Flag("model"), " FILE.py:factory.",
            )  # fmt: skip
    return ()


@contextmanager
def quiet(transformers: Any) -> Iterator[None]:
    """Hide the library's progress bars and warnings, such as its table of unused classifier weights."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    had_progress_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bars:
            logging.enable_progress_bar()

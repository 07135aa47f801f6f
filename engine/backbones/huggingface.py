"""`hf:` models: transformers' vision models, and the image tower of one that also reads text."""

import inspect
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from tunnelprobe.backbones.building import Built, Request
from tunnelprobe.backbones.checkpoints import is_head, mismatch, read_checkpoint
from tunnelprobe.backbones.hubs import unavailable
from tunnelprobe.data.decoding import resize_and_crop
from tunnelprobe.data.input_options import Size
from tunnelprobe.data.preprocessing import Preprocessing
from tunnelprobe.errors import InputError, warn
from tunnelprobe.extras import require

_TOWER = "vision_model"
_NOT_THE_BACKBONE = re.compile(
    r"(.*classifier|decoder|lm_head|pooler|text_\w+|visual_projection|logit_\w+)\b"
)
_NEVER_USED = ("mask_token", "num_batches_tracked", "position_ids")


def build_huggingface(request: Request) -> Built:
    transformers = require("hf", request.spec)
    state = None if request.weights is None else read_checkpoint(request.weights)
    report: dict[str, Any] = {}
    try:
        with _quiet(transformers):
            config = transformers.AutoConfig.from_pretrained(request.name, trust_remote_code=False)
            kind = transformers.MODEL_MAPPING[type(config)]
            kind = kind[0] if isinstance(kind, tuple) else kind
            if "pixel_values" not in inspect.signature(kind.forward).parameters:
                raise InputError(
                    f"{request.spec} is a {kind.__name__}, which takes no images. Give a vision model."
                )
            processor = transformers.AutoImageProcessor.from_pretrained(request.name, trust_remote_code=False)
            if request.random_init:
                model = kind(config)
            else:
                model, report = kind.from_pretrained(
                    request.name if state is None else None,
                    config=config,
                    state_dict=state,
                    dtype=torch.float32,
                    output_loading_info=True,
                    ignore_mismatched_sizes=True,  # reported below, by name
                )
    except InputError:
        raise
    except Exception as error:
        raise unavailable(request, error) from error
    tower = image_tower(model)
    for part in tower.modules():
        if hasattr(part, "random_masking"):  # a masked autoencoder would shuffle the patches and hide most
            vars(part)["random_masking"] = _keep_every_patch
    prefix = "" if tower is model else f"{_TOWER}."
    lacking = [key for key in sorted(report.get("missing_keys", ())) if key.startswith(prefix)]
    untrained = [key.removeprefix(prefix) for key in lacking]
    problems = {
        "lacks": [key for key in untrained if not _is_spare(key)],
        "has no place for": [
            key for key in sorted(report.get("unexpected_keys", ())) if state and not _is_spare(key)
        ],
        "has other shapes for": sorted(key for key, *_ in report.get("mismatched_keys", ())),
    }
    if any(problems.values()):
        raise mismatch(
            request.source if state else f"The weights of {request.spec} do not match it", problems
        )
    own = tower.state_dict()
    for key in untrained:
        own[key].zero_()  # a stable fingerprint
    used = tuple(key for key in untrained if not key.endswith(_NEVER_USED))
    return Built(tower, _preprocessing(processor, request), used)


def _keep_every_patch(patches: Tensor, noise: object = None) -> tuple[Tensor, None, None]:
    return patches, None, None


def _is_spare(key: str) -> bool:
    return is_head(key) or key.endswith(_NEVER_USED) or _NOT_THE_BACKBONE.match(key) is not None


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """Without transformers' progress bars, and its table of the classifier weights that go unused."""
    logging = transformers.utils.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def image_tower(module: nn.Module) -> nn.Module:
    """The part that reads images, of a transformers model that reads text too; any other module itself."""
    tower = getattr(module, _TOWER, None)
    reads_text = "input_ids" in inspect.signature(module.forward).parameters
    return tower if reads_text and isinstance(tower, nn.Module) else module


def call_options(module: nn.Module, size: Size) -> dict[str, Any]:
    """What a transformers model needs to be told, to run at a size other than its own."""
    native = getattr(getattr(module, "config", None), "image_size", size)
    accepted = "interpolate_pos_encoding" in inspect.signature(module.forward).parameters
    return {"interpolate_pos_encoding": True} if accepted and native != size else {}


def _preprocessing(processor: Any, request: Request) -> Preprocessing:
    def setting(name: str) -> Any:
        return getattr(processor, name, None)

    sizes = setting("size") or {}
    squash = not sizes.get("shortest_edge")
    size = resize = int(sizes.get("height" if squash else "shortest_edge") or 0)
    if not size:
        raise InputError(
            f"{request.spec} has no fixed image size in its {type(processor).__name__}. "
            "Wrap it in a factory that takes a batch of square images."
        )
    if setting("do_center_crop") and setting("crop_size"):
        size = setting("crop_size")["height"]
    if setting("crop_pct"):
        squash = not setting("do_center_crop") and size >= 384  # as ConvNeXt and ResNet were evaluated
        resize = size if squash else int(resize / setting("crop_pct"))
    scale = 1 / (255 * setting("rescale_factor")) if setting("do_rescale") else 1 / 255
    mean, std = (setting("image_mean"), setting("image_std")) if setting("do_normalize") else (0.0, 1.0)
    preprocessing = Preprocessing(
        size=size,
        resize=max(size, resize),
        interpolation=Image.Resampling(setting("resample")).name.lower(),
        mean=tuple(round(float(value) * scale, 9) for value in np.broadcast_to(mean, 3)),
        std=tuple(round(float(value) * scale, 9) for value in np.broadcast_to(std, 3)),
        squash=squash,
        floor_crop=True,
    )
    if not _agrees(processor, preprocessing):
        warn(
            f"The {type(processor).__name__} of {request.spec} does more than resize, crop and normalise, so "
            f"features will differ from transformers' own. tunnelprobe uses {preprocessing}."
        )
    return preprocessing


def _agrees(processor: Any, preprocessing: Preprocessing) -> bool:
    """Whether the processor turns a test card into the pixels that its settings promise."""
    blobs = np.random.default_rng(0).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    card = Image.fromarray(blobs).resize((400, 300), Image.Resampling.BICUBIC)
    ours = torch.from_numpy(resize_and_crop(np.array(card), preprocessing)).permute(2, 0, 1) / 255
    theirs = processor(images=card, return_tensors="pt")["pixel_values"][0]
    mean, std = (torch.tensor(values)[:, None, None] for values in (preprocessing.mean, preprocessing.std))
    return bool(theirs.shape == ours.shape and (theirs * std + mean - ours).abs().mean() < 3 / 255)

"""`hf:` models: those of transformers, each cut down to the part that reads one kind of input."""

import copy
import inspect
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from math import isqrt
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tunnelprobe.backbones import adapters
from tunnelprobe.backbones.building import Built, Request
from tunnelprobe.backbones.checkpoints import Checkpoint, State, read_checkpoint
from tunnelprobe.backbones.hubs import published, unavailable
from tunnelprobe.backbones.matching import Convert, MismatchError, is_spare, load_weights, problems_text
from tunnelprobe.backbones.processors import native_size, repository_preprocessing
from tunnelprobe.backbones.towers import class_modality, is_transformers, path_of, tower
from tunnelprobe.data.input_options import Size, size_text
from tunnelprobe.data.modalities import IMAGE, MODALITIES, SOUND, TEXT, Modality
from tunnelprobe.errors import Flag, InputError, TunnelprobeError, suggest
from tunnelprobe.extras import require

_CONFIGS = {IMAGE: "vision_config", TEXT: "text_config", SOUND: "audio_config"}
_POSITIONS = ("embeddings.position_embeddings", "embeddings.position_embedding.weight")


def build_huggingface(request: Request) -> Built:
    transformers = require("hf", request.spec)
    checkpoint = None if request.weights is None else read_checkpoint(request.weights)
    try:
        with quiet(transformers):
            name, adapter = _base_and_adapter(transformers, request)
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            _refuse_own_code(config, name)
            kind = transformers.MODEL_MAPPING[type(config)]
            kind = kind[0] if isinstance(kind, tuple) else kind
            modality = class_modality(kind, request.modality, request.spec)
            request = replace(request, modality=modality.name)
            changed, keywords = _configured(kind, config, request)
            if request.random_init:
                built = Built(tower(kind(changed, **keywords), modality))
            elif checkpoint is not None:
                built = _with_weights(kind, changed, keywords, checkpoint, request)
            else:
                differs = keywords or changed.to_dict() != config.to_dict()
                whole = kind if adapter is None else _adapted_class(transformers, adapter, config, kind)
                built = _pretrained(whole, name, config, adapter, request)
                if differs:
                    checkpoint = published(request, built.module, built.untrained)
                    built = _with_weights(kind, changed, keywords, checkpoint, request)
            if modality != IMAGE:
                return replace(built, modality=modality, repositories=(request.name, name))
            preprocessing, doubt = repository_preprocessing(request.name, built.module)
            if doubt and name != request.name:
                preprocessing, doubt = repository_preprocessing(name, built.module)
    except TunnelprobeError:
        raise
    except Exception as error:
        raise unavailable(request, error) from error
    for part in built.module.modules():
        if hasattr(part, "random_masking"):  # a masked autoencoder would shuffle the patches and hide most
            vars(part)["random_masking"] = _keep_every_patch
    return replace(built, preprocessing=preprocessing, doubt=doubt)


def _refuse_own_code(config: Any, name: str) -> None:
    """transformers would load its stock class for a known `model_type`, though the code may differ."""
    own_classes = getattr(config, "auto_map", None) or {}
    loaders = sorted(loader for loader in own_classes if loader.startswith("AutoModel"))
    if loaders:
        loader = loaders[0]
        raise InputError(
            f"hf:{name} comes with its own model code ({own_classes[loader]}), which tunnelprobe never runs, "
            f"and transformers' stock {config.model_type} may compute something else. If you trust the code, "
            f'write a function that returns transformers.{loader}.from_pretrained("{name}", '
            "trust_remote_code=True), and give ", Flag("model"), " FILE.py:function. With "
            "trust_remote_code=False, that function gives the stock class.",
        )  # fmt: skip


def _base_and_adapter(transformers: Any, request: Request) -> tuple[str, Path | None]:
    """The repository that holds the whole model, and the folder of any adapter that goes on top."""
    found = transformers.utils.find_adapter_config_file(request.name)
    if found is None:
        return request.name, request.adapter
    base = json.loads(Path(found).read_bytes()).get("base_model_name_or_path")
    if not base or request.adapter or any(Path(request.name).glob("model*.safetensors")):
        raise InputError(
            f"{request.spec} holds an adapter, and it is not clear which model that is for. Give a folder or "
            "repository of that model alone, and the adapter's folder as ",
            Flag("weights"),
            ".",
        )
    if request.weights is not None:
        raise InputError(
            f"{request.spec} holds an adapter, which ", Flag("weights"), f" would leave out. Give hf:{base} "
            "for those weights alone, or merge the adapter into them with peft.",
        )  # fmt: skip
    if request.pretrained and not Path(request.name).is_dir():
        transformers.utils.cached_file(request.name, adapters.FILES[0])
    return base, Path(found).parent


def _adapted_class(transformers: Any, adapter: Path, config: Any, plain: Any) -> Any:
    """An adapter's keys are those of the class that it was trained in, which may have a classifier."""
    recorded = json.loads((adapter / adapters.CONFIG).read_bytes()).get("auto_mapping") or {}
    names = [recorded.get("base_model_class", ""), *(config.architectures or ())]
    return next((getattr(transformers, name) for name in names if hasattr(transformers, name)), plain)


def _configured(kind: Any, config: Any, request: Request) -> tuple[Any, dict[str, Any]]:
    """A copy of the configuration with the request's changes, and those that are the class's own keywords."""
    config, keywords = copy.deepcopy(config), {}
    own = getattr(config, _CONFIGS[_modality(request)], config)
    bands = {"num_channels": request.channels} if request.channels and hasattr(own, "num_channels") else {}
    for name, value in (bands | request.model_arg).items():
        if name in inspect.signature(kind).parameters:
            keywords[name] = value
        elif hasattr(own, name):
            setattr(own, name, value)
        else:  # transformers would ignore it
            known = suggest(name, own.to_dict())
            raise InputError(Flag("model_arg"), f" {name} is not a setting of {request.spec}. {known}")
    return config, keywords


def _modality(request: Request) -> Modality:
    return MODALITIES[request.modality or IMAGE.name]


def _from_pretrained(kind: Any, name: str | None, config: Any, state: State | None = None) -> tuple[Any, Any]:
    loaded: tuple[Any, Any] = kind.from_pretrained(
        name,
        config=config,
        state_dict=state,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # reported by name
    )
    return loaded


def _pretrained(kind: Any, name: str, config: Any, adapter: Path | None, request: Request) -> Built:
    model, report = _from_pretrained(kind, name, config)
    part = tower(model if adapter is None else model.base_model, _modality(request))
    prefix = path_of(part, model)

    def inside(keys: list[str]) -> list[str]:
        return sorted(key.removeprefix(prefix) for key in keys if key.startswith(prefix))

    untrained = inside(report["missing_keys"])
    problems = {
        "lacks": [key for key in untrained if not is_spare(key)],
        "has other shapes for": inside([key for key, *_ in report["mismatched_keys"]]),
    }
    if any(problems.values()):
        raise InputError(
            f"The weights of {request.spec} do not match its config.json: the file {problems_text(problems)}."
        )
    own = part.state_dict()
    for key in untrained:
        own[key].zero_()  # a stable fingerprint
    if adapter is None:
        return Built(part, untrained=tuple(untrained))
    adapters.merge(model, adapter)
    origin = f"those of hf:{name}, with the adapter {request.adapter or request.name}"
    return Built(model.get_submodule(prefix[:-1]), untrained=tuple(untrained), weights_origin=origin)


def _with_weights(
    kind: Any, config: Any, keywords: dict[str, Any], checkpoint: Checkpoint, request: Request
) -> Built:
    """Built for the size that the weights were trained at, from which transformers interpolates."""
    model = kind(config, **keywords)
    part = tower(model, _modality(request))
    try:
        return load_weights(part, checkpoint, request, transformers_converter(model, _modality(request)))
    except MismatchError as error:
        own, vision = part.state_dict(), getattr(config, "vision_config", config)
        more = [
            error.closest[k].shape[-2] - own[k].shape[-2]
            for k in _POSITIONS
            if k in own and k in error.closest
        ]
        if (
            not any(more)
            or "image_size" in request.model_arg
            or not isinstance(getattr(vision, "image_size", None), int)
        ):
            raise
        side = isqrt(max(0, (vision.image_size // vision.patch_size) ** 2 + more[0]))
        sized = replace(request, model_arg=request.model_arg | {"image_size": side * vision.patch_size})
        return _with_weights(kind, *_configured(kind, config, sized), checkpoint, sized)


def transformers_converter(model: Any, modality: Modality) -> Convert | None:
    """From the names in files, which transformers changes as it loads, to those of its tower."""
    prefix = path_of(tower(model, modality), model)

    def convert(state: State) -> State:
        if not any(key.startswith(prefix) for key in state):
            state = {prefix + key: value for key, value in state.items()}
        with quiet(require("hf", type(model).__name__)):
            loaded, report = _from_pretrained(type(model), None, model.config, state)
        found = {
            key: value for key, value in loaded.state_dict().items() if key not in report["missing_keys"]
        }
        found |= {key: torch.empty(shape) for key, shape, _ in report["mismatched_keys"]}
        found |= {key: torch.empty(0) for key in report["unexpected_keys"]}
        return {key.removeprefix(prefix): value for key, value in found.items()}

    return convert if is_transformers(model) else None


def _keep_every_patch(patches: Tensor, noise: object = None) -> tuple[Tensor, None, None]:
    return patches, None, None


@contextmanager
def quiet(transformers: Any) -> Iterator[None]:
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


def call_options(module: nn.Module, size: Size | None, spec: str) -> dict[str, Any]:
    """What a transformers model must be told: that an image is not of its own size, or to keep no keys."""
    if size is None:
        return {"use_cache": False} if "use_cache" in inspect.signature(module.forward).parameters else {}
    native = native_size(module) or size
    if native == size or "interpolate_pos_encoding" not in inspect.signature(module.forward).parameters:
        return {}
    if not isinstance(native, int):
        raise InputError(
            f"{spec} is made for {size_text(native)} px, and transformers can resize only a square of "
            "positions. Give ", Flag("size"), f" {native[0]}x{native[1]}.",
        )  # fmt: skip
    return {"interpolate_pos_encoding": True}

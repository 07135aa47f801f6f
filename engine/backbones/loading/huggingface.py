"""`hf:` models: those of the transformers library, each cut down to the tower that reads one modality.

A *repository* is a name on the Hugging Face hub, or a local folder with the same files. It may hold a whole
model, or only an adapter that names its base model. Code that comes with a repository is never run.

A ViT runs at another size through `interpolate_pos_encoding`, which resizes only a square of positions. So
one that was made for an oblong input runs only at that size. Other channels are set by `num_channels`.
"""

import copy
import inspect
import json
from contextlib import suppress
from dataclasses import dataclass, replace
from math import isqrt
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tunnelprobe.backbones.lazy_weights import float32_bytes
from tunnelprobe.backbones.loading.adapters import (
    ADAPTER_CONFIG_FILE,
    ADAPTER_WEIGHTS_FILES,
    MisfitError,
    merge_adapter,
)
from tunnelprobe.backbones.loading.building import BuiltModel, ModelRequest, loading_error, seeded
from tunnelprobe.backbones.loading.checkpoints import Checkpoint, StateDict, read_checkpoint
from tunnelprobe.backbones.loading.image_processors import native_size, repository_preprocessing
from tunnelprobe.backbones.loading.mapping import finish_loading, is_small, map_checkpoint, sketch
from tunnelprobe.backbones.loading.matching import (
    HAS_OTHER_SHAPES,
    LACKS,
    Converter,
    MismatchError,
    describe_problems,
    is_spare,
    load_weights,
)
from tunnelprobe.backbones.loading.towers import (
    class_modality,
    key_prefix,
    modalities_taken_by,
    tower_config,
    tower_of,
)
from tunnelprobe.backbones.transformers_models import is_transformers, quiet
from tunnelprobe.data.modalities import IMAGE, Modality
from tunnelprobe.data.options import Size, size_text
from tunnelprobe.devices import free_memory
from tunnelprobe.errors import Flag, InputError, TunnelprobeError, suggest
from tunnelprobe.extras import require
from tunnelprobe.options.parsing import format_size

# The keys under which a ViT keeps the embedding that it has learned for each position.
_POSITION_KEYS = ("embeddings.position_embeddings", "embeddings.position_embedding.weight")
# The classes of transformers in which an adapter of each of peft's tasks is trained.
_TASK_MAPPINGS = {
    "FEATURE_EXTRACTION": "MODEL_MAPPING",
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
}


@dataclass(frozen=True)
class _Blueprint:
    """How to build a model: `model_class(config, **keywords)`, of which the tower for `modality` is kept."""

    model_class: Any
    config: Any
    keywords: dict[str, Any]
    modality: Modality

    def build(self) -> nn.Module:
        """Return the whole model, with random weights."""
        model: nn.Module = self.model_class(self.config, **self.keywords)
        return model

    def build_for(self, request: ModelRequest) -> nn.Module:
        """Return the whole model with random weights, or a sketch of a large one if that serves the request.

        Raise InputError if the weights would not fit in memory.
        """
        with seeded(0), torch.device("meta"):  # the request's own random numbers are left for the weights
            n_bytes = float32_bytes(copy.deepcopy(self).build())
        if request.shapes_only and not is_small(n_bytes):
            return sketch(self.build)
        free = free_memory(torch.device("cpu"))
        if n_bytes > free:
            cause = "random_init" if request.random_init else "weights" if request.weights else "model_arg"
            remedy = "Save that model with save_pretrained where it fits, and give its folder as hf:FOLDER"
            raise InputError(
                "With ", Flag(cause), f", {request.spec} is built whole in float32, which takes "
                f"{format_size(n_bytes)}, and {format_size(free)} of memory is free. {remedy}, which is read "
                "a weight at a time. Or free some memory.",
            )  # fmt: skip
        return self.build()

    def changed_by(self, request: ModelRequest) -> "_Blueprint":
        """Return the blueprint with the request's `--channels` and `--model-arg`.

        Each argument is either a keyword of the class, or a setting in the tower's configuration.
        """
        config = copy.deepcopy(self.config)
        settings = tower_config(config, self.modality)
        changes: dict[str, Any] = {}
        if request.channels and hasattr(settings, "num_channels"):
            changes["num_channels"] = request.channels
        changes |= request.model_arg

        keywords = {}
        for name, value in changes.items():
            if name in inspect.signature(self.model_class).parameters:
                keywords[name] = value
            elif hasattr(settings, name):
                setattr(settings, name, value)
            else:  # transformers would ignore it
                hint = suggest(name, settings.to_dict())
                raise InputError(Flag("model_arg"), f" {name} is not a setting of {request.spec}. {hint}")
        return replace(self, config=config, keywords=keywords)


def build_huggingface(request: ModelRequest) -> BuiltModel:
    """Build an `hf:` model, with its published weights, those of a file, or random ones."""
    transformers = require("hf", request.spec)
    checkpoint = None if request.weights is None else read_checkpoint(request.weights)
    try:
        with quiet(transformers):
            base_repository, adapter = _base_and_adapter(transformers, request)
            blueprint = _read_blueprint(transformers, base_repository, request)
            changed = blueprint.changed_by(request)
            if request.random_init:
                built = BuiltModel(tower_of(changed.build_for(request), changed.modality))
            elif checkpoint is not None:
                built = _with_checkpoint(changed, checkpoint, request)
            else:
                is_changed = changed.keywords or changed.config.to_dict() != blueprint.config.to_dict()
                built = _with_published_weights(blueprint, base_repository, adapter, request)
                if is_changed:
                    published = Checkpoint.of_module(request.spec, built.module, built.untrained)
                    built = _with_checkpoint(changed, published, request)

            if blueprint.modality != IMAGE:
                repositories = (request.name, base_repository)
                return replace(built, modality=blueprint.modality, repositories=repositories)
            preprocessing, caveat = repository_preprocessing(request.name, built.module)
            if caveat and base_repository != request.name:
                preprocessing, caveat = repository_preprocessing(base_repository, built.module)
    except TunnelprobeError:
        raise
    except Exception as error:
        raise loading_error(request, error) from error
    _switch_off_masking(built.module)
    return replace(built, preprocessing=preprocessing, caveat=caveat)


def hub_modalities(spec: str) -> list[Modality]:
    """Return the modalities that an `hf:` model can read, from its configuration alone.

    A repository that cannot be read has none. Loading it then says why.
    """
    transformers = require("hf", spec)
    request = ModelRequest(spec, weights=None, random_init=True, seed=0, size=None)
    with suppress(Exception), quiet(transformers):
        repository, _ = _base_and_adapter(transformers, request)
        return modalities_taken_by(_read_blueprint(transformers, repository, request).model_class.forward)
    return []


def transformers_converter(model: Any, modality: Modality) -> Converter | None:
    """Return a function from the names in a file to those of a model's tower, if it is a transformers model.

    transformers renames weights as it loads them. So the function has it load them, and sees what it made.
    """
    prefix = key_prefix(tower_of(model, modality), model)

    def convert(state: StateDict) -> StateDict:
        """Return the weights under the tower's names."""
        if not any(key.startswith(prefix) for key in state):
            state = {prefix + key: value for key, value in state.items()}
        with quiet(require("hf", type(model).__name__)):
            loaded, report = _from_pretrained(type(model), None, model.config, state)
        converted = {}
        for key, value in loaded.state_dict().items():
            if key not in report["missing_keys"]:
                converted[key] = value
        # Empty tensors stand for those that were not loaded, so that they are still seen not to fit.
        for key, shape_in_file, _ in report["mismatched_keys"]:
            converted[key] = torch.empty(shape_in_file)
        for key in report["unexpected_keys"]:
            converted[key] = torch.empty(0)
        return {key.removeprefix(prefix): value for key, value in converted.items()}

    return convert if is_transformers(model) else None


def call_options(module: nn.Module, image_size: Size | None, spec: str) -> dict[str, Any]:
    """Return the keywords that a transformers model needs in each forward pass.

    A model of texts or clips, for which `image_size` is None, is told to keep no attention keys. A model of
    images is told to interpolate its positions, if the images are not of its native size.
    """
    if image_size is None:
        return {"use_cache": False} if _takes_keyword(module, "use_cache") else {}
    native = native_size(module) or image_size
    if native == image_size or not _takes_keyword(module, "interpolate_pos_encoding"):
        return {}
    if not isinstance(native, int):
        raise InputError(
            f"{spec} is made for {size_text(native)} px, and transformers can resize only a square of "
            "positions. Give ", Flag("size"), f" {native[0]}x{native[1]}.",
        )  # fmt: skip
    return {"interpolate_pos_encoding": True}


def _takes_keyword(module: nn.Module, name: str) -> bool:
    return name in inspect.signature(module.forward).parameters


# Reading a repository


def _base_and_adapter(transformers: Any, request: ModelRequest) -> tuple[str, Path | None]:
    """Return the repository that holds the whole model, and the folder of any adapter that goes on top."""
    adapter_config = transformers.utils.find_adapter_config_file(request.name)
    if adapter_config is None:
        return request.name, request.adapter
    base = json.loads(Path(adapter_config).read_bytes()).get("base_model_name_or_path")
    if not base or request.adapter or any(Path(request.name).glob("model*.safetensors")):
        raise InputError(
            f"{request.spec} holds an adapter, and it is not clear which model that is for. Give a folder or "
            "repository of that model alone, and the adapter's folder as ", Flag("weights"), ".",
        )  # fmt: skip
    if request.weights is not None:
        raise InputError(
            f"{request.spec} holds an adapter, which ", Flag("weights"), f" would leave out. Give hf:{base} "
            "for those weights alone, or merge the adapter into them with peft.",
        )  # fmt: skip
    if request.pretrained and not Path(request.name).is_dir():
        # This downloads the adapter's weights, to lie beside its configuration.
        transformers.utils.cached_file(request.name, ADAPTER_WEIGHTS_FILES[0])
    return base, Path(adapter_config).parent


def _read_blueprint(transformers: Any, repository: str, request: ModelRequest) -> _Blueprint:
    """Return the blueprint of a repository's model as it was published, without any classifier."""
    settings, _ = transformers.PreTrainedConfig.get_config_dict(repository)
    _check_model_is_known(transformers, settings, repository)
    config = transformers.AutoConfig.from_pretrained(repository, trust_remote_code=False)
    model_class = _class_for(transformers.MODEL_MAPPING, config)
    has_decoder = model_class and "decoder_input_ids" in inspect.signature(model_class.forward).parameters
    # A T5EncoderModel has the configuration of a whole T5, which then says that it has no decoder.
    if model_class is None or (has_decoder and not config.is_encoder_decoder):
        model_class = next(iter(_saved_classes(transformers, config)), model_class)
    if model_class is None:
        raise InputError(
            f"transformers has no base model for {config.model_type}, and the config.json of hf:{repository} "
            "names none of its classes. Write a function that returns the model, and give ", Flag("model"),
            " FILE.py:function.",
        )  # fmt: skip
    return _Blueprint(model_class, config, {}, class_modality(model_class, request.modality, request.spec))


def _class_for(mapping: Any, config: Any) -> Any:
    """Return the class that one of transformers' mappings has for a configuration, or None."""
    model_class = mapping.get(type(config), None)
    return model_class[0] if isinstance(model_class, tuple) else model_class


def _saved_classes(transformers: Any, config: Any) -> list[Any]:
    """Return the classes of transformers that a configuration was saved from. There is usually one."""
    return [getattr(transformers, name) for name in config.architectures or () if hasattr(transformers, name)]


def _check_model_is_known(transformers: Any, settings: dict[str, Any], repository: str) -> None:
    """Raise InputError if a repository comes with code for its model, or transformers has none for it.

    If it knows the `model_type`, transformers would load its stock class, though the code may differ.
    """
    model_type = settings.get("model_type")
    is_known = model_type in transformers.CONFIG_MAPPING
    custom_classes = settings.get("auto_map") or {}
    loaders = sorted(loader for loader in custom_classes if loader.startswith("AutoModel"))
    if loaders:
        loader = loaders[0]
        stock = f"transformers' stock {model_type} may compute something else"
        raise InputError(
            f"hf:{repository} comes with its own model code ({custom_classes[loader]}), which tunnelprobe "
            f"never runs, and {stock if is_known else 'transformers has no such model'}. If you "
            "trust the code, write a function that returns "
            f'transformers.{loader}.from_pretrained("{repository}", trust_remote_code=True), and give ',
            Flag("model"),
            " FILE.py:function.",
            " With trust_remote_code=False, that function gives the stock class." if is_known else "",
        )
    if model_type and not is_known:
        raise InputError(
            f"hf:{repository} is a model of the type {model_type}, which transformers "
            f"{transformers.__version__} does not know. Upgrade transformers. If the model is another "
            "library's, write a function that returns it, and give ", Flag("model"), " FILE.py:function.",
        )  # fmt: skip


# Loading weights


def _with_published_weights(
    blueprint: _Blueprint, repository: str, adapter: Path | None, request: ModelRequest
) -> BuiltModel:
    """Return a repository's tower with its published weights, and with any adapter merged into them.

    The class decides the weights' keys, so each likely class is tried until one takes them all.
    """
    transformers = require("hf", request.spec)
    if adapter is None:
        classes = [blueprint.model_class, *_saved_classes(transformers, blueprint.config)]
    else:
        classes = _adapted_classes(transformers, blueprint, adapter)
    messages = []  # and not the errors, whose tracebacks would keep each model in memory
    for model_class in dict.fromkeys(classes):
        try:
            return _load_as(replace(blueprint, model_class=model_class), repository, adapter, request)
        except MisfitError as error:
            messages.append(error.parts)
    raise InputError(*messages[0])


def _load_as(
    blueprint: _Blueprint, repository: str, adapter: Path | None, request: ModelRequest
) -> BuiltModel:
    """Load a repository's tower through the blueprint's class. Raise MisfitError if weights do not fit it."""
    model, report = _load_repository(blueprint.model_class, repository, blueprint.config)
    tower = tower_of(model if adapter is None else model.base_model, blueprint.modality)
    prefix = key_prefix(tower, model)

    untrained = _names_under(prefix, report["missing_keys"])
    misshapen = _names_under(prefix, [key for key, *_ in report["mismatched_keys"]])
    problems = {LACKS: [name for name in untrained if not is_spare(name)], HAS_OTHER_SHAPES: misshapen}
    if any(problems.values()):
        raise MisfitError(
            f"The weights of {request.spec} do not match its config.json: the file "
            f"{describe_problems(problems)}."
        )
    state = tower.state_dict()
    for name in untrained:
        state[name].zero_()  # so that the fingerprint is the same each time
    if adapter is None:
        return BuiltModel(tower, untrained=tuple(untrained))

    heads = [name for name, _ in model.named_children() if prefix and not prefix.startswith(f"{name}.")]
    merge_adapter(model, adapter, heads)
    merged_tower = model.get_submodule(prefix.removesuffix("."))
    origin = f"those of hf:{repository}, with the adapter {request.adapter or request.name}"
    return BuiltModel(merged_tower, untrained=tuple(untrained), weights_origin=origin)


def _adapted_classes(transformers: Any, blueprint: _Blueprint, adapter: Path) -> list[Any]:
    """Return the classes that an adapter may have been trained in. A classifier changes the keys.

    peft records the class only if the adapter has no task, and a task need not be that of the class.
    """
    settings = json.loads((adapter / ADAPTER_CONFIG_FILE).read_bytes())
    recorded = (settings.get("auto_mapping") or {}).get("base_model_class", "")
    classes = [getattr(transformers, recorded, None), *_saved_classes(transformers, blueprint.config)]
    if not any(classes):
        classes.append(blueprint.model_class)
    for task in (settings.get("task_type"), "FEATURE_EXTRACTION", "SEQ_CLS"):
        if task in _TASK_MAPPINGS:
            classes.append(_class_for(getattr(transformers, _TASK_MAPPINGS[task]), blueprint.config))
    return [model_class for model_class in classes if model_class is not None]


def _load_repository(model_class: Any, repository: str, config: Any) -> tuple[Any, Any]:
    """Return a float32 model with a repository's weights, which are lazy if they are large, and a report."""
    state = map_checkpoint(repository, config)
    if state is None:
        return _from_pretrained(model_class, repository, config)
    model, report = _from_pretrained(model_class, None, config, state)
    finish_loading(model)
    model.name_or_path = model.config.name_or_path = repository
    return model, report


def _from_pretrained(
    model_class: Any, repository: str | None, config: Any, state: StateDict | None = None
) -> tuple[Any, Any]:
    """Return a float32 model with the weights of a repository or of `state`, and a report of the misfits."""
    model_and_report: tuple[Any, Any] = model_class.from_pretrained(
        repository,
        config=config,
        state_dict=state,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # the report then names them
    )
    return model_and_report


def _names_under(prefix: str, keys: list[str]) -> list[str]:
    return sorted(key.removeprefix(prefix) for key in keys if key.startswith(prefix))


def _with_checkpoint(blueprint: _Blueprint, checkpoint: Checkpoint, request: ModelRequest) -> BuiltModel:
    """Return a model's tower with the weights of a checkpoint.

    A ViT is rebuilt for the size that those were trained at. transformers interpolates from there.
    """
    model = blueprint.build_for(request)
    tower = tower_of(model, blueprint.modality)
    try:
        return load_weights(tower, checkpoint, request, transformers_converter(model, blueprint.modality))
    except MismatchError as error:
        trained_size = _trained_image_size(tower, blueprint.config, error, request)
        if trained_size is None:
            raise
        resized = replace(request, model_arg=request.model_arg | {"image_size": trained_size})
        return _with_checkpoint(blueprint.changed_by(resized), checkpoint, resized)


def _trained_image_size(
    tower: nn.Module, config: Any, mismatch: MismatchError, request: ModelRequest
) -> int | None:
    """Return the image size that a file's positions are for, if the model may be rebuilt for another."""
    state = tower.state_dict()
    surpluses = []  # how many more positions the file has than the model
    for key in _POSITION_KEYS:
        if key in state and key in mismatch.closest:
            surpluses.append(mismatch.closest[key].shape[-2] - state[key].shape[-2])
    settings = tower_config(config, IMAGE)
    is_square = isinstance(getattr(settings, "image_size", None), int)
    if not any(surpluses) or not is_square or "image_size" in request.model_arg:
        return None
    n_patches = (settings.image_size // settings.patch_size) ** 2 + surpluses[0]
    size: int = isqrt(max(0, n_patches)) * settings.patch_size
    return size


def _switch_off_masking(tower: nn.Module) -> None:
    """Make a masked autoencoder keep every patch in its place. It would shuffle them and hide most."""
    for part in tower.modules():
        if hasattr(part, "random_masking"):
            vars(part)["random_masking"] = _keep_every_patch


def _keep_every_patch(patches: Tensor, noise: object = None) -> tuple[Tensor, None, None]:
    return patches, None, None

"""From a model spec, a trained folder or a live module to a `Backbone`.

A spec's *scheme* is what stands before its colon, as `timm` does in `timm:resnet18`. It chooses the source
that builds the module. The module is then given an encoder for the modality that it reads. After that, no
stage needs to know the modality.
"""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from tunnelprobe.backbones.backbone import Backbone, Model
from tunnelprobe.backbones.fingerprints import Fingerprints, fingerprints
from tunnelprobe.backbones.loading.adapters import adapter_folder, merge_adapter
from tunnelprobe.backbones.loading.building import BuiltModel, ModelRequest, seeded, set_channels
from tunnelprobe.backbones.loading.checkpoints import read_checkpoint
from tunnelprobe.backbones.loading.factories import adopt_module, build_from_factory
from tunnelprobe.backbones.loading.hubs import build_timm, build_torchvision
from tunnelprobe.backbones.loading.huggingface import build_huggingface, call_options, hub_modalities
from tunnelprobe.backbones.loading.matching import MismatchError, find_match, load_weights
from tunnelprobe.backbones.loading.paper_models import build_paper_model, check_vgg_form, count_head_classes
from tunnelprobe.backbones.loading.sentence_models import SentenceModel, read_sentence_model
from tunnelprobe.backbones.loading.tokenizers import sound_encoder, text_encoder
from tunnelprobe.backbones.loading.towers import modalities_taken_by
from tunnelprobe.backbones.loading.trained import load_trained, read_record
from tunnelprobe.backbones.options import ModelOptions
from tunnelprobe.backbones.transformers_models import is_transformers
from tunnelprobe.data.encoders.encoder import Encoder
from tunnelprobe.data.encoders.images import ImageEncoder
from tunnelprobe.data.modalities import IMAGE, TEXT, Modality
from tunnelprobe.data.options import InputOptions, SequenceOptions
from tunnelprobe.errors import Flag, InputError, warn


def load_backbone(model: Model, *, shapes_only: bool = False, **given: Any) -> Backbone:
    """Build a model and load its weights. The other keywords are those of `ModelOptions`.

    With `shapes_only` the backbone serves only to find layers. It has no fingerprint, and any random weights
    may be a mere sketch.
    """
    options = ModelOptions(model, **given)
    if isinstance(model, Backbone):
        return _with_input_options(model, options)

    spec = type(model).__name__ if isinstance(model, nn.Module) else os.fspath(model)
    request = replace(_request_for(spec, options), shapes_only=shapes_only)
    with seeded(request.seed):
        built = _build(model, request)
        # An hf: model has merged its adapter already, since that needs the classifier around the tower.
        if request.adapter and not spec.startswith("hf:"):
            merge_adapter(built.module, request.adapter)
            origin = built.weights_origin or request.weights_origin
            built = replace(built, weights_origin=f"{origin}, with the adapter {request.adapter}")
    _check_options_suit(built.modality, options, spec)

    sentence_model = None
    # A module that the user has written around a sentence model decides for itself how to read and pool.
    if built.modality == TEXT and is_transformers(built.module):
        sentence_model = read_sentence_model(built.repositories)
    encoder = _make_encoder(built, options, spec, sentence_model)
    arguments = built.implied_arguments | request.model_arg
    hashes = Fingerprints("", "") if shapes_only else fingerprints(built.module, arguments)
    return Backbone(
        module=built.module,
        spec=spec,
        encoder=encoder,
        fingerprint=hashes.exact,
        portable_fingerprint=hashes.portable,
        sentence_model=sentence_model,
        variables=built.variables,
        trained_classes=built.trained_classes,
        untrained=built.untrained,
        call_options=call_options(built.module, encoder.image_size, spec),
        weights_origin=built.weights_origin or request.weights_origin,
    )


def reads_only_images(model: Model) -> bool:
    """Return whether a model is known, without loading it, to read images."""
    return isinstance(model, str) and model.startswith(("timm:", "torchvision:", "paper:"))


def known_modalities(model: Model) -> list[Modality]:
    """Return the modalities that a model of transformers can read, without loading it. Others have none."""
    if isinstance(model, nn.Module):
        return modalities_taken_by(model.forward) if is_transformers(model) else []
    return hub_modalities(model) if isinstance(model, str) and model.startswith("hf:") else []


def is_built_by_name(model: Model) -> bool:
    """Return whether a model is built from a spec, and is no live module, loaded backbone or trained folder.

    Such a model can be built with `--random-init` where only its architecture matters.
    """
    return not isinstance(model, nn.Module | Backbone) and not Path(model).is_dir()


def _with_input_options(backbone: Backbone, options: ModelOptions) -> Backbone:
    """Return a backbone that is already loaded, with any options that change how its images are prepared."""
    if options.weights is not None or options.random_init or options.model_arg:
        raise InputError(
            f"{backbone.spec} is already loaded. Give its spec with ", Flag("weights"), ", ",
            Flag("random_init"), " or ", Flag("model_arg"), ".",
        )  # fmt: skip
    _check_options_suit(backbone.encoder.modality, options, backbone.spec)
    if not isinstance(backbone.encoder, ImageEncoder):
        if options.changed(SequenceOptions):
            raise InputError(f"{backbone.spec} is already loaded, with its own settings. Give its spec.")
        return backbone
    encoder = backbone.encoder.with_options(options)
    keywords = call_options(backbone.module, encoder.image_size, backbone.spec)
    return replace(backbone, encoder=encoder, call_options=keywords)


def _request_for(spec: str, options: ModelOptions) -> ModelRequest:
    """Return what to ask of a model's source. `--weights` is either a file of weights or an adapter."""
    weights = None if options.weights is None else Path(options.weights)
    adapter = None if weights is None else adapter_folder(weights)
    return ModelRequest(
        spec=spec,
        weights=None if adapter else weights,
        random_init=options.random_init,
        seed=options.init_seed or 0,
        size=options.size,
        channels=options.channels,
        weights_key=options.weights_key,
        model_arg=dict(options.model_arg or {}),
        adapter=adapter,
        modality=options.modality,
        weights_size=options.weights_size,
    )


def _build(model: Model, request: ModelRequest) -> BuiltModel:
    """Have the right source build the module."""
    builders = {
        "timm": build_timm,
        "torchvision": build_torchvision,
        "hf": build_huggingface,
        "paper": _build_paper,
    }
    scheme, _, name = request.spec.partition(":")
    if request.model_arg and (scheme == "paper" or not is_built_by_name(model)):
        hint = f"Write them as in {request.spec},width=0.5." if scheme == "paper" else "Leave it out."
        raise InputError(
            Flag("model_arg"), f" is for factories and hub models, and {request.spec} is neither. {hint}"
        )
    if isinstance(model, nn.Module):
        return adopt_module(model, request)
    if scheme in builders and name:
        return builders[scheme](request)
    if Path(request.spec).is_dir():
        return _build_trained(request)
    if name:
        return build_from_factory(request)
    raise _not_a_model_error(request.spec)


def _build_paper(request: ModelRequest) -> BuiltModel:
    """Build a `paper:` model, with random weights or with those of a file."""
    module = set_channels(build_paper_model(request.spec), request)
    if request.random_init:
        return BuiltModel(module)
    if request.weights is None:
        raise InputError(
            f"{request.spec} has no published weights. Give ", Flag("weights"), " FILE, make some with "
            "`tunnelprobe train`, or give ", Flag("random_init"), " for an untrained control.",
        )  # fmt: skip
    checkpoint = read_checkpoint(request.weights)
    try:
        match = find_match(module, checkpoint, request)
    except MismatchError as error:
        check_vgg_form(request.spec, error.closest)
        raise
    # The head is rebuilt for the file's classes if the model is a whole entry of the file. Under a further
    # prefix it keeps its 100 classes, since existing caches know the backbone by them.
    if match.location.prefix in checkpoint.entry_of.values():
        n_classes = count_head_classes(request.spec, match.state)
        module = set_channels(build_paper_model(request.spec, n_classes=n_classes), request)
    return load_weights(module, checkpoint, request)


def _build_trained(request: ModelRequest) -> BuiltModel:
    """Load the backbone in a folder that `train` wrote."""
    if not request.pretrained:
        raise InputError(
            f"{request.spec} is a trained backbone with weights of its own. Use paper:NAME with ",
            Flag("weights"), " or ", Flag("random_init"), ".",
        )  # fmt: skip
    trained = load_trained(request.spec)
    classes = tuple(read_record(request.spec)["classes"])
    return BuiltModel(
        trained.module, trained.preprocessing, variables=trained.variables, trained_classes=classes
    )


def _not_a_model_error(spec: str) -> InputError:
    """Return the error for a spec that no source knows."""
    parts = [
        Flag("model"),
        f" {spec} is not a model. Give timm:NAME, torchvision:NAME, hf:REPO, paper:NAME, "
        "FILE.py:factory, module:factory, or a folder that `tunnelprobe train` wrote.",
    ]
    if Path(spec).suffix not in ("", ".py") and Path(spec).is_file():
        parts += [" A file of weights goes in ", Flag("weights"), "."]
    return InputError(*parts)


def _check_options_suit(modality: Modality, options: ModelOptions, spec: str) -> None:
    """Raise InputError for an option of another modality, which would otherwise be ignored in silence."""
    unsuited = options.changed(SequenceOptions if modality == IMAGE else InputOptions)
    if unsuited.get("modality") == modality.name:
        del unsuited["modality"]
    if unsuited:
        has_towers = len(known_modalities(options.model)) > 1
        remedy = (", or choose another tower with ", Flag("modality")) if has_towers else ()
        problem = f" is not for {spec}, which reads {modality.nouns}. Leave it out"
        raise InputError(Flag(list(unsuited)[-1]), problem, *remedy, ".")


def _make_encoder(
    built: BuiltModel, options: ModelOptions, spec: str, sentence_model: SentenceModel | None
) -> Encoder:
    """Return the encoder for the modality that a model reads."""
    if built.modality == IMAGE:
        return _image_encoder(built, options)
    if built.modality == TEXT:
        return text_encoder(built.module, built.repositories, options, spec, sentence_model)
    return sound_encoder(built.module, built.repositories, options, spec)


def _image_encoder(built: BuiltModel, options: ModelOptions) -> ImageEncoder:
    """Return the model's way to prepare images, as the options change it. Warn if that is a guess."""
    encoder = ImageEncoder.of_model(built.preprocessing)
    if built.caveat:
        guessed = dict.fromkeys(("crop_pct", "mean", "std"), "assumed")
        encoder = replace(encoder, origins={**encoder.origins, **guessed})
    encoder = encoder.with_options(options, built.crop_pct)
    if built.caveat and encoder.origins["mean"] == "assumed" and encoder.preprocessing.channels == 3:
        warn(f"{built.caveat} Give {Flag('mean')} and {Flag('std')} to change or confirm them.")
    return encoder

"""From a model spec, a trained folder or a live module to a backbone."""

import ast
import hashlib
import inspect
import os
import re
import textwrap
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tunnelprobe.backbones.backbone import Backbone, Model
from tunnelprobe.backbones.building import Built, Request, seeded
from tunnelprobe.backbones.checkpoints import load_weights, read_checkpoint
from tunnelprobe.backbones.factories import adopt, build_from_factory
from tunnelprobe.backbones.hubs import build_timm, build_torchvision
from tunnelprobe.backbones.huggingface import build_huggingface, call_options
from tunnelprobe.backbones.options import ModelOptions
from tunnelprobe.backbones.paper import adapt_state, build_paper_model, head_classes
from tunnelprobe.backbones.trained import load_trained
from tunnelprobe.data.image_encoder import ImageEncoder
from tunnelprobe.data.preprocessing import Preprocessing
from tunnelprobe.errors import InputError, warn

__all__ = ["Backbone", "Model", "load_backbone"]

_LIBRARIES = ("torch", "torchvision", "timm", "transformers", "tunnelprobe")


def load_backbone(model: Model, **given: Any) -> Backbone:
    """Build a model and load its weights. The keywords are those of `ModelOptions`."""
    options = ModelOptions(model, **given)
    if isinstance(model, Backbone):
        if options.weights is not None or options.random_init:
            raise InputError(
                f"{model.spec} is already loaded. Give its spec with --weights or --random-init."
            )
        assert isinstance(model.encoder, ImageEncoder)
        encoder = model.encoder.with_options(options)
        return replace(
            model, encoder=encoder, call_options=call_options(model.module, encoder.preprocessing.size)
        )
    spec = type(model).__name__ if isinstance(model, nn.Module) else os.fspath(model)
    weights = None if options.weights is None else Path(options.weights)
    request = Request(
        spec,
        weights,
        options.random_init,
        options.init_seed or 0,
        options.size,
        options.channels,
        options.mean,
        options.std,
    )
    with seeded(request.seed):
        built = adopt(model, request) if isinstance(model, nn.Module) else _build(request)
    encoder = ImageEncoder.of_model(built.preprocessing).with_options(options, built.crop_pct)
    if built.preprocessing is None and options.mean is None and encoder.preprocessing.channels == 3:
        _warn_of_other_statistics(built.module, spec, encoder.preprocessing)
    return Backbone(
        module=built.module,
        spec=spec,
        encoder=encoder,
        fingerprint=_fingerprint(built.module),
        variables=built.variables,
        untrained=built.untrained,
        call_options=call_options(built.module, encoder.preprocessing.size),
        weights_origin=built.weights_origin or request.weights_origin,
    )


def is_built_by_name(model: Model) -> bool:
    """Whether `--random-init` can stand in for the weights, where only the architecture matters."""
    return not isinstance(model, nn.Module | Backbone) and not Path(model).is_dir()


def _build(request: Request) -> Built:
    builders = {
        "timm": build_timm,
        "torchvision": build_torchvision,
        "hf": build_huggingface,
        "paper": _build_paper,
    }
    scheme, _, name = request.spec.partition(":")
    if scheme in builders and name:
        return builders[scheme](request)
    if Path(request.spec).is_dir():
        if not request.pretrained:
            raise InputError(
                f"{request.spec} is a trained backbone with weights of its own. "
                "Use --model paper:NAME with --weights or --random-init."
            )
        module, preprocessing, variables = load_trained(request.spec)
        return Built(module, preprocessing, variables=variables)
    if name:
        return build_from_factory(request)
    hint = (
        " A file of weights goes in --weights."
        if Path(request.spec).suffix not in ("", ".py") and Path(request.spec).is_file()
        else ""
    )
    raise InputError(
        f"--model {request.spec} is not a model. Give timm:NAME, torchvision:NAME, hf:REPO, paper:NAME, "
        f"FILE.py:factory, module:factory, or a folder that `tunnelprobe train` wrote.{hint}"
    )


def _build_paper(request: Request) -> Built:
    if request.weights is None:
        module = build_paper_model(request.spec)
        if not request.random_init:
            raise InputError(
                f"{request.spec} has no published weights. Give --weights FILE, make some with "
                "`tunnelprobe train`, or give --random-init for an untrained control."
            )
        return Built(module)
    state = adapt_state(request.spec, read_checkpoint(request.weights))
    module = build_paper_model(request.spec, n_classes=head_classes(request.spec, state))
    return Built(module, untrained=load_weights(module, state, request.source))


def _warn_of_other_statistics(module: nn.Module, spec: str, used: Preprocessing) -> None:
    config = getattr(module, "pretrained_cfg", None)
    if isinstance(config, dict) and tuple(config.get("mean", used.mean)) != used.mean:
        warn(
            f"{spec} is a timm model whose pretrained weights expect the mean {config['mean']}, but a module "
            f"of your own gets the paper's {used.mean}. For timm's own, give timm:NAME and --weights."
        )


def _fingerprint(module: nn.Module) -> str:
    """Covers the weights' values, the modules' settings, and the code of the user's own module classes."""
    digest = hashlib.sha256(re.sub(r" at 0x[0-9a-fA-F]+", "", repr(module)).encode())
    for kind in dict.fromkeys(type(part) for part in module.modules()):
        if kind.__module__.partition(".")[0] not in _LIBRARIES:
            with suppress(OSError, TypeError, SyntaxError):  # typed in at a prompt
                code = ast.parse(textwrap.dedent(inspect.getsource(kind)))
                digest.update(ast.unparse(code).encode())  # without comments and layout
    for name, value in module.state_dict().items():
        if isinstance(value, torch.Tensor):
            digest.update(f"{name} {value.dtype} {tuple(value.shape)}".encode())
            digest.update(value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]

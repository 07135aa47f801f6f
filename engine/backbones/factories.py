"""A user's own module: live, or from `FILE.py:factory` or `module:factory`."""

import copy
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn

from tunnelprobe.backbones.building import Built, Request, reinitialise, seeded
from tunnelprobe.backbones.checkpoints import load_weights, read_checkpoint
from tunnelprobe.backbones.huggingface import image_tower
from tunnelprobe.errors import InputError, suggest
from tunnelprobe.files import fingerprint


def adopt(module: nn.Module, request: Request) -> Built:
    """A live module as it is, or a copy of it where other weights are asked for."""
    module = _usable(module, request.spec)
    if request.pretrained:
        return Built(module)
    module = copy.deepcopy(module).cpu()
    if request.weights is not None:
        return Built(module, untrained=load_weights(module, read_checkpoint(request.weights), request.source))
    reinitialise(module)
    return Built(module)


def build_from_factory(request: Request) -> Built:
    module = _call_factory(request.spec, request.seed)
    if request.weights is not None:
        return Built(module, untrained=load_weights(module, read_checkpoint(request.weights), request.source))
    # Weights that the factory loads itself are the ones that do not change with the seed.
    own = dict(module.named_parameters())
    other = dict(_call_factory(request.spec, request.seed + 1).named_parameters())
    drawn = [key for key in own if not torch.equal(own[key].nan_to_num(), other[key].nan_to_num())]
    loads_weights = any(
        key.endswith("weight") and key not in drawn and value.ndim > 1 and value.min() < value.max()
        for key, value in own.items()
    )
    if request.random_init:
        if loads_weights:
            reinitialise(module)
        return Built(module)
    if drawn and not loads_weights:
        raise InputError(
            f"{request.spec} returns random weights. "
            "Give --weights FILE, or --random-init for an untrained control."
        )
    for key in drawn:
        own[key].data.zero_()  # a stable fingerprint
    return Built(module, untrained=tuple(drawn))


def _call_factory(spec: str, seed: int) -> nn.Module:
    where, _, name = spec.rpartition(":")
    with _importable(Path(where).resolve().parent if where.endswith(".py") else Path.cwd()), seeded(seed):
        factory = _find(where, name, spec)
        try:
            module = factory()
        except Exception as error:
            raise InputError(
                f"{spec} raised {type(error).__name__}: {error}. "
                "A factory takes no arguments and returns a torch.nn.Module."
            ) from error
    return _usable(module, spec)


@contextmanager
def _importable(folder: Path) -> Iterator[None]:
    """Let a factory import its neighbours, as it could in a script."""
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def _find(where: str, name: str, spec: str) -> Callable[[], object]:
    if where.endswith(".py") and not Path(where).is_file():
        raise InputError(f"--model {spec}: there is no file {where}. Check the path.")
    try:
        if where.endswith(".py"):
            path = Path(where).resolve()
            found = importlib.util.spec_from_file_location(f"factory_{fingerprint(str(path))}", path)
            assert found is not None
            source = sys.modules[found.name] = importlib.util.module_from_spec(found)
            # From the source, since cached bytecode can miss an edit made within the same second.
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(source))
        else:
            source = importlib.import_module(where)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"--model {spec}: importing {where} failed ({type(error).__name__}: {error}). A model is "
            "timm:NAME, torchvision:NAME, hf:REPO, paper:NAME, FILE.py:factory or module:factory."
        ) from error
    factory: Callable[[], object] | None = getattr(source, name, None)
    if not callable(factory):
        known = [key for key, value in vars(source).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"--model {spec}: {where} has no function {name}. {suggest(name, known)}")
    return factory


def _usable(module: object, spec: str) -> nn.Module:
    """The module that reads images, inside any DataParallel and torch.compile wrappers."""
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(
        module, "_orig_mod"
    ):
        module = next(module.children())  # type: ignore[attr-defined]
    if not isinstance(module, nn.Module):
        raise InputError(f"{spec} gives a {type(module).__name__}. It must give a torch.nn.Module.")
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError(f"{spec} is TorchScript, whose layers cannot be tapped. Give the plain module.")
    if any(nn.parameter.is_lazy(parameter) or parameter.is_meta for parameter in module.parameters()):
        raise InputError(
            f"{spec} has lazy or meta parameters with no values. Run it once, or load its weights."
        )
    return image_tower(module)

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
        return Built(image_tower(module))
    module = copy.deepcopy(module).cpu()
    if request.weights is not None:
        return _with_weights(module, request, request.weights)
    reinitialise(module)
    return Built(image_tower(module))


def build_from_factory(request: Request) -> Built:
    where, _, name = request.spec.rpartition(":")
    with _importable(Path(where).resolve().parent if where.endswith(".py") else Path.cwd()):
        factory = _find(where, name, request.spec)

        def build(seed: int) -> nn.Module:
            with seeded(seed):
                try:
                    module = factory()
                except Exception as error:
                    raise InputError(
                        f"{request.spec} raised {type(error).__name__}: {error}. "
                        "A factory takes no arguments and returns a torch.nn.Module."
                    ) from error
            return _usable(module, request.spec)

        module = build(request.seed)
        if request.weights is not None:
            return _with_weights(module, request, request.weights)
        # Weights that the factory loads itself are the ones that do not change with the seed.
        module, other = image_tower(module), image_tower(build(request.seed + 1)).state_dict()
    state = module.state_dict()
    tensors = {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}
    drawn = [
        key for key, value in tensors.items() if not torch.equal(value.nan_to_num(), other[key].nan_to_num())
    ]
    loaded = [
        key
        for key, value in module.named_parameters()
        if key not in drawn and value.min() < value.max() and value.ndim > 1
    ]
    if request.random_init:
        if loaded:
            reinitialise(module)
        return Built(module)
    if drawn and not loaded:
        raise InputError(
            f"{request.spec} returns random weights. Give --weights FILE, or --random-init for an untrained control."
        )
    for key in drawn:
        state[key].zero_()  # a stable fingerprint
    return Built(module, untrained=tuple(drawn))


def _with_weights(module: nn.Module, request: Request, weights: Path) -> Built:
    module = image_tower(module)
    return Built(module, untrained=load_weights(module, read_checkpoint(weights), request.source))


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
            f"--model {spec}: importing {where} failed ({type(error).__name__}: {error}). A model is timm:NAME, "
            "torchvision:NAME, hf:REPO, paper:NAME, FILE.py:factory or module:factory."
        ) from error
    factory: Callable[[], object] | None = getattr(source, name, None)
    if not callable(factory):
        known = [key for key, value in vars(source).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"--model {spec}: {where} has no function {name}. {suggest(name, known)}")
    return factory


def _usable(module: object, spec: str) -> nn.Module:
    """The module inside any DataParallel and torch.compile wrappers."""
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
    return module

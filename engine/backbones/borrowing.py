"""Running a user's module without leaving a mark on it.

The module may be in the middle of training, so whatever we change is put back afterwards: its mode, its
device and its type. So is whatever a forward pass changes by itself. For example, BigBird swaps its
attention modules for good when it meets a short text, Reformer writes to its configuration, and
transformers leaves hooks behind once it has been asked for hidden states.

Some of this state is private to torch. Each private name is looked up with a default, so that a version of
torch without the name still works.
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tunnelprobe.backbones.lazy_weights import LazyWeight, can_be_lazy, is_large, source_of
from tunnelprobe.backbones.scratch import free_scratch
from tunnelprobe.backbones.transformers_models import is_transformers, self_rescaling_parts

# The attributes in which torch keeps a module's forward hooks. It has no public way to list them.
_HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks")
# The attribute that `Module.compile()` sets. While it is set, new hooks are ignored.
_COMPILED_CALL = "_compiled_call_impl"
# The weights that RWKV writes to, of which it therefore gets copies.
_RESCALED_WEIGHTS = ("attention.output.weight", "feed_forward.value.weight")


@contextmanager
def borrowed(module: nn.Module, device: torch.device, *, channels_last: bool = False) -> Iterator[None]:
    """Hold a module in eval mode, in float32 and on a device. Then give it back as it came.

    Lazy weights stay as they are. A large transformers model in half precision gets such weights for the
    while, and so is not copied.
    """
    was_training = module.training
    modes = [_mode_of(part) for part in module.modules()]
    swapped = replace_parameters(module, _stand_ins(module, device))
    buffer_ids = {id(buffer) for buffer in module.buffers()}
    tensors = (*module.parameters(), *module.buffers())
    originals = [(tensor, tensor.data) for tensor in tensors if not isinstance(tensor, LazyWeight)]
    state = None
    try:
        module.eval()
        for mode in modes:
            if mode.compiled_call is not None:
                setattr(mode.module, _COMPILED_CALL, None)
        # This is saved in eval mode, since a module's `train` may rely on flags to undo what `eval` did.
        state = SavedState(module)
        for tensor, data in originals:
            # Buffers are always copied, because a pass may write to them, as LongRoPE does.
            tensor.data = _moved(data, device, copy=id(tensor) in buffer_ids, channels_last=channels_last)
        for part in self_rescaling_parts(module):
            part._rescale_layers()  # once, since a pass's record of having done so is undone after it
        yield
    finally:
        free_scratch()
        if state is not None:
            state.restore()
        for tensor, data in originals:
            tensor.data = data
        module.train(was_training)  # a module may override this, to drop what it kept for evaluation
        for owner, name, parameter in swapped:
            setattr(owner, name, parameter)
        for mode in modes:
            mode.module.training = mode.training
            if mode.compiled_call is not None:
                setattr(mode.module, _COMPILED_CALL, mode.compiled_call)


@contextmanager
def with_parameters(module: nn.Module, stand_ins: Mapping[int, nn.Parameter]) -> Iterator[None]:
    """Replace some of a module's parameters for a while. `stand_ins` is by the `id` of what each replaces."""
    swapped = replace_parameters(module, stand_ins)
    try:
        yield
    finally:
        for owner, name, parameter in swapped:
            setattr(owner, name, parameter)


def replace_parameters(module: nn.Module, stand_ins: Mapping[int, nn.Parameter]) -> list["_SwappedParameter"]:
    """Replace each parameter whose `id` is a key of `stand_ins`, and return the originals.

    Tied weights stay tied.
    """
    swapped = []
    for part in module.modules():
        for name, parameter in _own_parameters(part):
            if id(parameter) in stand_ins:
                swapped.append(_SwappedParameter(part, name, parameter))
    for owner, name, parameter in swapped:
        setattr(owner, name, stand_ins[id(parameter)])
    return swapped


class SavedState:
    """A snapshot of the attributes, children, buffers, hooks and configuration of a module and its parts.

    It holds references and no copies, so it does not undo a write into a tensor.
    """

    def __init__(self, module: nn.Module) -> None:
        tables_by_id: dict[int, dict[Any, Any]] = {}  # many parts may share one configuration
        for part in module.modules():
            for table in _state_tables(part):
                tables_by_id[id(table)] = table
        self._saved = [(table, dict(table)) for table in tables_by_id.values()]

    def restore(self) -> None:
        """Put back everything that has been added, removed or replaced since the snapshot."""
        for table, saved in self._saved:
            is_unchanged = len(table) == len(saved) and all(map(operator.is_, table.values(), saved.values()))
            if not is_unchanged:
                table.clear()
                table.update(saved)


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]] | None:
    """Return the hooks that run before or after a module's `forward`, or None if torch does not show them."""
    hooks: list[Callable[..., Any]] = []
    for name in _HOOK_TABLES:
        table = getattr(module, name, None)
        if table is None:
            return None
        hooks += table.values()
    return hooks


class _ModuleMode(NamedTuple):
    """Whether one module was training, and its compiled call if it had one."""

    module: nn.Module
    training: bool
    compiled_call: object


class _SwappedParameter(NamedTuple):
    """A parameter that was taken out of `owner`, where it was the attribute `name`."""

    owner: nn.Module
    name: str
    parameter: nn.Parameter


def _mode_of(module: nn.Module) -> _ModuleMode:
    return _ModuleMode(module, module.training, getattr(module, _COMPILED_CALL, None))


def _own_parameters(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    # This is the base class's method, since a module may override it with one that takes fewer keywords.
    return nn.Module.named_parameters(module, recurse=False, remove_duplicate=False)


def _stand_ins(module: nn.Module, device: torch.device) -> dict[int, nn.Parameter]:
    """Return, by the original's `id`, a stand-in for each parameter that cannot be changed where it is.

    A change of type or device drops a trainable parameter's gradient accumulator, and with it
    DistributedDataParallel's hooks. So it is made to a stand-in: another parameter with the same values.
    """
    widens_lazily = is_transformers(module) and is_large(module)
    stand_ins = {}
    for part in module.modules():
        for _, parameter in _own_parameters(part):
            if isinstance(parameter, LazyWeight):
                continue
            is_float32 = parameter.dtype == torch.float32
            if widens_lazily and can_be_lazy(parameter) and not is_float32:
                weight = LazyWeight.of(source_of(parameter), parameter.shape, device)
                stand_ins[id(parameter)] = nn.Parameter(weight)
            elif parameter.requires_grad and (not is_float32 or parameter.device != device):
                stand_ins[id(parameter)] = nn.Parameter(parameter.data)
    for part in self_rescaling_parts(module):
        for name, parameter in part.named_parameters():
            if name.endswith(_RESCALED_WEIGHTS):
                stand_ins[id(parameter)] = nn.Parameter(parameter.detach().clone())
    return stand_ins


def _moved(data: Tensor, device: torch.device, *, copy: bool, channels_last: bool) -> Tensor:
    """Return a tensor on the device, in float32 if it is of a floating-point type."""
    dtype = torch.float32 if data.is_floating_point() else data.dtype
    memory_format = torch.channels_last if channels_last and data.ndim == 4 else torch.preserve_format
    return data.to(device, dtype, copy=copy, memory_format=memory_format)


def _state_tables(module: nn.Module) -> list[dict[Any, Any]]:
    """Return the dictionaries that hold one module's attributes, children, buffers, hooks and config."""
    attributes = vars(module)
    tables: list[object] = [attributes]
    for name in ("_modules", "_buffers", *_HOOK_TABLES):
        tables.append(attributes.get(name))
    tables.append(getattr(attributes.get("config"), "__dict__", None))
    # A table may be absent, and TorchScript has wrappers in place of some.
    return [table for table in tables if isinstance(table, dict)]

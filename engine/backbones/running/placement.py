"""Where a backbone's weights lie during a run, and in which type.

The matrices of a transformers model are lazy weights (see lazy_weights.py), and this file decides which copy
each one keeps. A copy is made at its first use, so layers after the last tapped one take no memory.

| Run | The copy that is kept |
|---|---|
| Half precision | A linear layer's weight in that precision. Any other, such as an embedding, as stored |
| float32 on a GPU | In float32 if there is ample room, and else as it is stored, to be widened at each use |
| float32 on a CPU | As it is stored, which is the mapped checkpoint itself |

With a *device map*, accelerate shares the blocks among the GPUs, the host and the disk. A block that is given
to the disk keeps nothing, and is read from the checkpoint in each pass. None of this changes the features.

Other models, and small ones in float32, are simply moved to the device in float32.
"""

import logging
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tunnelprobe.backbones.backbone import Backbone
from tunnelprobe.backbones.borrowing import borrowed, with_parameters
from tunnelprobe.backbones.lazy_weights import Keeping, LazyWeight, can_be_lazy, is_large, source_of
from tunnelprobe.backbones.tracing.plan import LayerPlan
from tunnelprobe.backbones.transformers_models import is_transformers
from tunnelprobe.devices import free_memory, free_physical_memory, has_bfloat16
from tunnelprobe.errors import Flag, InputError
from tunnelprobe.extras import require
from tunnelprobe.options.parsing import format_size

logger = logging.getLogger(__name__)

_CPU = torch.device("cpu")
_AMPLE_SHARE = 0.5  # weights within this share of the free memory leave ample room for activations
_FILLED_SHARE = 0.8  # the share of each device's free memory that weights may fill, if there is a choice

# The copy that each lazy weight keeps, or None, by the weight's name. A weight that is not listed is plain.
_Keepings = dict[str, Keeping | None]


class Placement(NamedTuple):
    """The copies that a backbone's weights keep, and the device of each block that runs on a further one."""

    keepings: _Keepings
    block_devices: dict[str, torch.device]


def trial_placement(backbone: Backbone, device: torch.device) -> Placement:
    """Return the placement for a few passes, which is never refused.

    A GPU with room keeps the weights as they are stored. Otherwise they are fetched in each pass.
    """
    weights = _Weights(backbone, must_be_plain=False)
    keepings = weights.keepings(device, "float32", as_stored=True)
    if device.type == "cpu" or not weights.fit(keepings, device, _FILLED_SHARE):
        keepings = dict.fromkeys(keepings)
    return Placement(keepings, {})


def fitting_placement(
    backbone: Backbone,
    plan: LayerPlan,
    device: torch.device,
    precision: str,
    run_trial: Callable[[], object],
    *,
    must_be_plain: bool,
) -> Placement:
    """Return the placement on one device. Raise InputError, before any weight is moved, if none fits.

    `run_trial` runs the backbone as far as the plan's last layer, which shows the weights that are needed.
    """
    weights = _Weights(backbone, must_be_plain=must_be_plain)
    keepings = weights.choose(device, precision)
    if keepings is None:
        modules_run = _modules_run(backbone.module, run_trial)
        weights.needed = set(modules_run)
        keepings = weights.choose(device, precision)
        if keepings is None:
            raise _too_large_error(weights, plan, modules_run, device, precision)
    return Placement(keepings, {})


def plain_placement(backbone: Backbone, device: torch.device) -> Placement:
    """Return the placement with no lazy weights, as a traced graph needs. Raise InputError if too large."""
    weights = _Weights(backbone, must_be_plain=True)
    if not weights.fit({}, device):
        raise InputError(
            f"To be traced, {backbone.spec} must be whole in float32. That takes "
            f"{format_size(weights.n_bytes({}, device))}, and {format_size(free_memory(device))} is free. "
            "Free some, or use `tunnelprobe predict`."
        )
    return Placement({}, {})


def check_device_map(backbone: Backbone) -> None:
    """Raise InputError unless the backbone is one that a device map can spread."""
    if not backbone.spec.startswith("hf:"):
        raise InputError(
            Flag("device_map"), f" is for hf: models, and {backbone.spec} is none. Leave it out."
        )
    require("accelerate", str(Flag("device_map")))


@contextmanager
def placed(
    module: nn.Module, device: torch.device, placement: Placement, *, channels_last: bool = False
) -> Iterator[None]:
    """Borrow a module, with its weights where a placement puts them. `device` takes the inputs."""
    stand_ins = {}
    for name, parameter in module.named_parameters():
        used_on = _entry_for(name, placement.block_devices, device)
        if name in placement.keepings:
            source = replace(source_of(parameter))  # a copy, so that what a pass writes ends with the run
            weight = LazyWeight.of(source, parameter.shape, used_on, placement.keepings[name])
            stand_ins[id(parameter)] = nn.Parameter(weight)
        elif isinstance(parameter, LazyWeight) or _would_be_made_lazy(parameter, module):
            stand_ins[id(parameter)] = nn.Parameter(source_of(parameter).copy_to(used_on, torch.float32))

    with ExitStack() as stack:
        for stand_in in stand_ins.values():
            if isinstance(stand_in, LazyWeight):
                stack.callback(stand_in.drop_copy)  # at once, though a cycle of references may hold it
        stack.enter_context(with_parameters(module, stand_ins))
        stack.enter_context(borrowed(module, device, channels_last=channels_last))
        if placement.block_devices:
            for path, part in module.named_modules():
                _move_part(part, _entry_for(path, placement.block_devices, None), stack)
            for name, tensor in (*module.named_parameters(), *module.named_buffers()):
                if not isinstance(tensor, LazyWeight):
                    tensor.data = tensor.data.to(_entry_for(name, placement.block_devices, device))
        yield


def _would_be_made_lazy(parameter: Tensor, module: nn.Module) -> bool:
    """Return whether `borrowed` might give a parameter a lazy stand-in."""
    return is_transformers(module) and can_be_lazy(parameter) and parameter.dtype != torch.float32


def _move_part(part: nn.Module, device: torch.device | None, stack: ExitStack) -> None:
    """Have a module's inputs sent to its device, if it has one, until the stack is closed."""
    if device is not None:
        send = require("accelerate", str(Flag("device_map"))).utils.send_to_device
        hook = part.register_forward_pre_hook(lambda _, *inputs: send(inputs, device), with_kwargs=True)
        stack.enter_context(hook)


def _entry_for(name: str, by_path: dict[str, Any], default: Any) -> Any:
    """Return the entry of a weight or module, or else that of the nearest module around it."""
    while name and name not in by_path:
        name = name.rpartition(".")[0]
    return by_path.get(name, default)


class _Weights:
    """The weights of a backbone, and the memory that they take in each way to hold them.

    `needed` has the paths of the modules whose lazy weights count. If it is None, all do.
    """

    def __init__(self, backbone: Backbone, *, must_be_plain: bool) -> None:
        self.backbone = backbone
        self.parameters = dict(backbone.module.named_parameters())
        self.needed: Collection[str] | None = None
        self._is_large = is_large(backbone.module)
        is_known = backbone.spec.startswith("hf:") or is_transformers(backbone.module)
        self.can_be_lazy = is_known and not must_be_plain

    def choose(self, device: torch.device, precision: str) -> _Keepings | None:
        """Return the fastest way to hold the weights that fits the device, or None if none does."""
        converted = self.keepings(device, precision, as_stored=False)
        if self.fit(converted, device, _AMPLE_SHARE):
            return converted if self._is_large or precision != "float32" else {}
        smallest = self.smallest(device, precision)
        return smallest if self.fit(smallest, device) else None

    def smallest(self, device: torch.device, precision: str) -> _Keepings:
        """Return the way to hold the weights that takes the least memory."""
        ways = [self.keepings(device, precision, as_stored=as_stored) for as_stored in (False, True)]
        return min(ways, key=partial(self.n_bytes, device=device))

    def keepings(self, device: torch.device, precision: str, *, as_stored: bool) -> _Keepings:
        """Return the copies to keep on one device: in the run's precision, or in the weights' own types."""
        keepings: _Keepings = {}
        for name, parameter in self.parameters.items():
            if not self.can_be_lazy or not can_be_lazy(parameter):
                continue
            dtype = source_of(parameter).dtype
            if not as_stored and self._is_linear_weight(name):
                run_dtype = getattr(torch, precision)
                # A CPU that multiplies in float32 widens each weight anyway, so a copy must be smaller.
                is_widened = device.type == "cpu" and not (precision == "bfloat16" and has_bfloat16(device))
                if not is_widened or run_dtype.itemsize < dtype.itemsize:
                    dtype = run_dtype
            if not isinstance(parameter, LazyWeight) and parameter.device == device:
                if dtype == parameter.dtype == torch.float32:
                    continue  # it serves as it is
            elif device.type == "cpu" and _outgrows_checkpoint(parameter, dtype):
                keepings[name] = None
                continue
            keepings[name] = Keeping(device, dtype)
        return keepings

    def fit(self, keepings: _Keepings, device: torch.device, share: float = 1) -> bool:
        """Return whether the weights fit in a share of the device's free memory."""
        if device.type != "cpu":
            return self.n_bytes(keepings, device) <= share * free_memory(device)
        # Mapped weights have their addresses already, so `ulimit -v` bounds only the others.
        if self.n_bytes(keepings, device, with_mapped=False) > share * free_memory(device):
            return False
        return self.n_bytes(keepings, device) <= share * free_physical_memory()

    def n_bytes(self, keepings: _Keepings, device: torch.device, *, with_mapped: bool = True) -> int:
        """Return the bytes that the weights would newly take on the device, with room to widen any one."""
        n_kept = 0
        n_widened = 0
        for name, parameter in self.parameters.items():
            is_in_place = not isinstance(parameter, LazyWeight) and parameter.device == device
            n_float32 = torch.float32.itemsize * parameter.numel()
            if name not in keepings:
                if not is_in_place or (parameter.is_floating_point() and parameter.dtype != torch.float32):
                    n_kept += n_float32
                continue
            if self.needed is not None and name.rpartition(".")[0] not in self.needed:
                continue
            keeping = keepings[name]
            if not isinstance(self._owner(name), nn.Embedding):
                n_widened = max(n_widened, n_float32)
            if keeping is None:
                continue
            source = source_of(parameter)
            is_read_in_place = is_in_place or (device.type == "cpu" and isinstance(parameter, LazyWeight))
            is_copied = not is_read_in_place or source.is_computed or keeping.dtype != source.dtype
            if is_copied or (source.mapped and with_mapped):
                n_kept += keeping.dtype.itemsize * parameter.numel()
        return n_kept + n_widened

    def _owner(self, name: str) -> nn.Module:
        return self.backbone.module.get_submodule(name.rpartition(".")[0])

    def _is_linear_weight(self, name: str) -> bool:
        """Return whether a matrix is one that autocast rounds. Conv1D is GPT-2's linear layer."""
        owner = self._owner(name)
        return isinstance(owner, nn.Linear) or type(owner).__name__ == "Conv1D"


def _outgrows_checkpoint(parameter: Tensor, dtype: torch.dtype) -> bool:
    """Return whether a copy in this type is larger than the weight in its files, as with an adapter."""
    mapped = source_of(parameter).mapped
    return bool(mapped) and dtype.itemsize > mapped[0].dtype.itemsize


# Several devices


def spread_placement(backbone: Backbone, device: torch.device, precision: str) -> Placement:
    """Have accelerate share the blocks among the GPUs, if `device` is one, and then the host and the disk."""
    check_device_map(backbone)
    accelerate = require("accelerate", str(Flag("device_map")))
    module = backbone.module
    weights = _Weights(backbone, must_be_plain=False)
    keepings = weights.smallest(device, precision)
    streamed = dict.fromkeys(keepings)
    n_reserved = weights.n_bytes(streamed, device)
    if not weights.fit(streamed, device):
        raise InputError(
            f"{device} has too little memory to run {backbone.spec} even a weight at a time: that "
            f"takes {format_size(n_reserved)}, and {format_size(free_memory(device))} is free. Free some."
        )

    gpus = range(torch.cuda.device_count() if device.type == "cuda" else 0)
    homes: dict[int | str, torch.device] = {index: torch.device("cuda", index) for index in gpus}
    homes["cpu"] = _CPU
    budgets = {
        key: max(0, int(_FILLED_SHARE * free_memory(home)) - n_reserved) for key, home in homes.items()
    }
    block_classes = {
        name for part in module.modules() for name in getattr(part, "_no_split_modules", None) or ()
    }
    settings = {
        "no_split_module_classes": sorted(block_classes),
        "special_dtypes": {name: keeping.dtype for name, keeping in keepings.items() if keeping is not None},
    }
    if len(gpus) > 1:
        budgets = accelerate.utils.get_balanced_memory(module, budgets, **settings)
    device_map = accelerate.infer_auto_device_map(module, budgets, **settings)

    n_bytes_at: Counter[str] = Counter()
    for name, keeping in keepings.items():
        home = homes.get(_entry_for(name, device_map, "disk"))
        dtype = source_of(weights.parameters[name]).dtype if keeping is None else keeping.dtype
        keepings[name] = None if keeping is None or home is None else Keeping(home, dtype)
        n_bytes_at[str(home or "disk")] += dtype.itemsize * weights.parameters[name].numel()
    if n_bytes_at:
        shares = ", ".join(f"{format_size(n_bytes)} on {home}" for home, n_bytes in n_bytes_at.items())
        logger.info("%s has %s.", backbone.spec, shares)

    # A block that lies on the host or the disk runs on `device`.
    block_devices = {path: homes[key] if key in gpus else device for path, key in device_map.items()}
    return Placement(keepings, block_devices if set(block_devices.values()) - {device} else {})


# A model that does not fit


def _modules_run(module: nn.Module, run: Callable[[], object]) -> list[str]:
    """Return the paths of the modules that `run` calls, in the order that they begin."""
    paths: list[str] = []
    with ExitStack() as stack:
        for path, part in module.named_modules():
            if not isinstance(part, torch.jit.ScriptModule):  # it takes no hooks
                stack.enter_context(part.register_forward_pre_hook(lambda *_, path=path: paths.append(path)))
        run()
    return paths


def _too_large_error(
    weights: _Weights, plan: LayerPlan, modules_run: list[str], device: torch.device, precision: str
) -> InputError:
    """Return the error that says what the weights take, what is free, and each way to make them fit."""
    backbone = weights.backbone
    n_needed = weights.n_bytes(weights.smallest(device, precision), device)
    remedies: list[tuple[object, ...]] = []

    halves = ["bfloat16", "float16"] if has_bfloat16(device) else ["float16"]
    for half in halves:
        if precision == "float32" and weights.choose(device, half) is not None:
            size = format_size(weights.n_bytes(weights.smallest(device, half), device))
            remedies.append(("extract with ", Flag("precision"), f" {half}, which takes {size}"))
            break
    streamed = dict.fromkeys(weights.smallest(device, precision))
    if backbone.spec.startswith("hf:") and weights.can_be_lazy and weights.fit(streamed, device):
        remedies.append(("give ", Flag("device_map"), " auto"))
    if device.type != "cpu" and weights.choose(_CPU, precision) is not None:
        remedies.append(("use ", Flag("device"), " cpu"))
    if not weights.can_be_lazy and _Weights(backbone, must_be_plain=False).choose(device, precision):
        remedies.append(("leave out ", Flag("compile")))
    last_layer = _last_layer_that_fits(weights, plan, modules_run, device, precision)
    if last_layer is not None:
        remedies.append(("extract no ", Flag("layers"), f" after {last_layer}"))

    parts: list[object] = [
        f"{device} has too little memory to hold {backbone.spec}: its weights take {format_size(n_needed)} "
        f"for a run in {precision}, and {format_size(free_memory(device))} is free. Free some"
    ]
    for remedy in remedies:
        parts += [", or ", *remedy]
    return InputError(*parts, ".")


def _last_layer_that_fits(
    weights: _Weights, plan: LayerPlan, modules_run: list[str], device: torch.device, precision: str
) -> str | None:
    """Return the name of the plan's last layer whose weights leave room for a batch, or None if none do."""
    ends = {}  # by a module's path, how many calls had begun when the last one in it had
    for n_calls, path in enumerate(modules_run, start=1):
        while path:
            ends[path] = n_calls
            path = path.rpartition(".")[0]
    keepings = weights.smallest(device, precision)

    def is_too_deep(index: int) -> bool:
        """Return whether the weights up to a layer take too much."""
        weights.needed = set(modules_run[: ends.get(plan.layers[index].module)])
        return not weights.fit(keepings, device, _FILLED_SHARE)

    n_fitting = bisect_left(range(len(plan.layers)), True, key=is_too_deep)
    return plan.layers[n_fitting - 1].name if n_fitting else None

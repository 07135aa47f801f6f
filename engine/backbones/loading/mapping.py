"""Loading a large model of transformers without reading its weights.

The checkpoint's files are mapped into memory, and transformers is handed a lazy weight for each matrix. It
builds the model in float32 and puts each in its place, as it would with real tensors. So the model is the one
that `from_pretrained(dtype=torch.float32)` gives, down to its fingerprint, whatever types the files mix.
"""

import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from tunnelprobe.backbones import lazy_weights
from tunnelprobe.backbones.backbone import tensors_in
from tunnelprobe.backbones.borrowing import replace_parameters
from tunnelprobe.backbones.lazy_weights import LazyWeight, WeightSource, can_be_lazy, map_tensors
from tunnelprobe.backbones.loading.checkpoints import StateDict
from tunnelprobe.devices import free_memory, is_out_of_memory
from tunnelprobe.errors import InputError
from tunnelprobe.extras import require
from tunnelprobe.options.parsing import format_size

_CPU = torch.device("cpu")
# In the order in which transformers looks for them. An index lists the files of a checkpoint in shards.
_CHECKPOINT_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# The settings of a checkpoint that only transformers knows how to read.
_SPECIAL_SETTINGS = ("quantization_config", "transformers_weights", "extra_files")
# The functions by which transformers brings a file's tensors into a model's layout. They only move values.
_REARRANGING = {"stack", "cat", "chunk", "split", "transpose", "permute", "reshape", "view", "contiguous"}
_SKETCH_STD = 0.02


def is_small(n_bytes: int) -> bool:
    """Return whether a model of this size in float32 is simply held so. It must leave most memory free."""
    return n_bytes <= min(lazy_weights.LARGE_BYTES, free_memory(_CPU) // 4)


def map_checkpoint(repository: str, config: Any) -> StateDict | None:
    """Return a large checkpoint's tensors, with the matrices lazy. Return None if it is read as usual."""
    if any(getattr(config, setting, None) for setting in _SPECIAL_SETTINGS):
        return None
    files = _checkpoint_files(repository)
    tensors = _map_files(files, repository)
    n_bytes = torch.float32.itemsize * sum(tensor.numel() for tensor in tensors.values())
    if is_small(n_bytes):
        return None

    ranges = _mapped_ranges(files)
    state: StateDict = {}
    for key, tensor in tensors.items():
        if can_be_lazy(tensor):
            is_mapped = tensor.is_contiguous() and any(tensor.data_ptr() in span for span in ranges)
            state[key] = _LoadingWeight.of(WeightSource.of(tensor, is_mapped=is_mapped), tensor.shape, _CPU)
        else:
            state[key] = tensor.clone()  # it may be written to, so it must share no page with a lazy weight
    return state


def finish_loading(model: nn.Module) -> None:
    """Give a model that was loaded from `map_checkpoint` ordinary lazy weights, and plain buffers."""
    finished = {}
    for parameter in model.parameters():
        if isinstance(parameter, LazyWeight) and can_be_lazy(parameter):
            finished[id(parameter)] = nn.Parameter(LazyWeight.of(parameter.source, parameter.shape, _CPU))
        elif isinstance(parameter, LazyWeight):
            finished[id(parameter)] = nn.Parameter(parameter.source.copy_to(_CPU, torch.float32))
    replace_parameters(model, finished)
    for part in model.modules():
        for name, buffer in list(part.named_buffers(recurse=False, remove_duplicate=False)):
            if isinstance(buffer, LazyWeight):
                setattr(part, name, buffer.source.copy_to(_CPU, torch.float32))


def sketch(build: Callable[[], nn.Module]) -> nn.Module:
    """Build a model whose weights take no room, and serve only to find its layers.

    Each matrix is a short random vector, whose overlapping stretches are the rows.
    """
    with require("accelerate", "Listing a large model's layers").init_empty_weights(include_buffers=False):
        model = build()
    sketched = {}
    for name, parameter in model.named_parameters():
        if can_be_lazy(parameter):
            strides = list(range(parameter.ndim, 0, -1))
            vector = _SKETCH_STD * torch.randn(parameter.ndim * sum(parameter.shape))
            source = WeightSource.of(vector.bfloat16().as_strided(parameter.shape, strides))
            values: Tensor = LazyWeight.of(source, parameter.shape, _CPU)
        elif parameter.ndim > 1 and parameter.is_floating_point():
            values = _SKETCH_STD * torch.randn(parameter.shape)
        else:
            values = torch.full(parameter.shape, 0 if "bias" in name else 1, dtype=parameter.dtype)
        sketched[id(parameter)] = nn.Parameter(values, parameter.requires_grad)
    replace_parameters(model, sketched)
    return model


class _LoadingWeight(LazyWeight):
    """A lazy weight that stays lazy while transformers rearranges it, as by stacking a layer's experts."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name not in _REARRANGING and name != "equal":
            return super().__torch_function__(func, types, args, kwargs)
        arguments = (tuple(args), kwargs or {})
        operands = list(tensors_in(arguments))
        sources = [operand.source for operand in operands if isinstance(operand, LazyWeight)]
        if len(sources) < len(operands) or len({source.dtype for source in sources}) > 1:
            return super().__torch_function__(func, types, args, kwargs)

        def call_on(form: Callable[[LazyWeight], Tensor]) -> Any:
            """Call the function with each weight in another form."""
            formed_args, formed_kwargs = map_tensors(form, arguments)
            return func(*formed_args, **formed_kwargs)

        def compute() -> Any:
            return call_on(lambda weight: weight.source.read())

        if name == "equal":  # transformers compares two weights before it ties them
            is_equal = compute()
            for source in sources:
                source.release()
            return is_equal

        def deferred(read: Callable[[], Tensor], shape: torch.Size) -> LazyWeight:
            """Return a weight that is one output of the function."""
            mapped = tuple(tensor for source in sources for tensor in source.mapped)
            return cls.of(WeightSource(read, sources[0].dtype, mapped, is_computed=True), shape, _CPU)

        outputs = call_on(lambda weight: torch.empty(weight.shape, device="meta"))
        if isinstance(outputs, Tensor):
            return deferred(lambda: compute().contiguous(), outputs.shape)
        return tuple(
            deferred(lambda index=index: compute()[index].contiguous(), output.shape)  # type: ignore[misc]
            for index, output in enumerate(outputs)
        )


def _checkpoint_files(repository: str) -> list[Path]:
    """Return the files that hold a repository's weights, once they are downloaded. There may be none."""
    cached_file = require("hf", repository).utils.cached_file
    for name in _CHECKPOINT_NAMES:
        try:
            file = Path(cached_file(repository, name))
        except OSError:  # if no name is found, transformers is left to say why
            continue
        if file.suffix != ".json":
            return [file]
        shard_names = sorted(set(json.loads(file.read_bytes())["weight_map"].values()))
        return [Path(cached_file(repository, shard_name)) for shard_name in shard_names]
    return []


def _map_files(files: list[Path], repository: str) -> StateDict:
    """Return the tensors in some files. Raise InputError if the process may not map so much."""
    from transformers.modeling_utils import load_state_dict

    free = free_memory(_CPU)
    tensors: StateDict = {}
    try:
        for file in files:
            tensors |= load_state_dict(file)
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        size = format_size(sum(file.stat().st_size for file in files))
        raise InputError(
            f"The weights of hf:{repository} take {size}, and cannot be mapped into memory, of which "
            f"{format_size(free)} is free. Lift any limit that `ulimit -v` shows, or use a machine with more."
        ) from error
    return tensors


def _mapped_ranges(files: list[Path]) -> list[range]:
    """Return the addresses at which these files are mapped, unchanged. Only Linux tells them."""
    if sys.platform != "linux":
        return []
    paths = {str(file.resolve()) for file in files}
    ranges = []
    for mapping in psutil.Process().memory_maps(grouped=False):
        if mapping.path in paths and not mapping.anonymous and not mapping.swap:
            start, stop = mapping.addr.split("-")
            ranges.append(range(int(start, 16), int(stop, 16)))
    return ranges

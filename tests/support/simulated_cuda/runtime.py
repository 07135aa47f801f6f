"""`torch.cuda`, with one device that looks like an H100."""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
import torch._dynamo  # it takes stock of `torch.cuda` as it is imported, which must come first

from simulated_cuda import graphs, streams
from simulated_cuda.device import gpu, on_device

_NAME = "simulated GPU"
_HostGenerator = torch.Generator
_group_on_host = torch._C._group_tensors_by_device_and_dtype


class _AnyGenerator(type(_HostGenerator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, _HostGenerator)


class _Generator(_HostGenerator, metaclass=_AnyGenerator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls) if torch.device(device).type == "cuda" else _HostGenerator(device)

    device = streams.CUDA


def _giving(value):
    return lambda *_, **__: value


def _reset_peak(device=None):
    gpu.peak = gpu.allocated


def _properties(device=None):
    return SimpleNamespace(name=_NAME, major=9, minor=0, total_memory=gpu.capacity, multi_processor_count=132)


def _grouped(*arguments):
    """Optimisers ask C++ where their tensors are, and it sees only the CPU."""
    return {
        (streams.CUDA if on_device(group[0][0][0]) else device, dtype): group
        for (device, dtype), group in _group_on_host(*arguments).items()
    }


def _asking_of_cpu(question):
    return lambda device_type="cuda": question("cpu" if device_type == "cuda" else device_type)


def install():
    generator = _Generator("cuda")
    replacements = {
        "is_available": _giving(True),
        "is_bf16_supported": _giving(True),
        "device_count": _giving(1),
        "current_device": _giving(0),
        "get_device_name": _giving(_NAME),
        "get_device_capability": _giving((9, 0)),
        "get_device_properties": _properties,
        **dict.fromkeys(["init", "set_device", "empty_cache"], _giving(None)),
        "device": type("device", (nullcontext,), {}),
        "synchronize": lambda device=None: gpu.synchronise("device"),
        "mem_get_info": lambda device=None: (gpu.free(), max(gpu.capacity, gpu.free())),
        **dict.fromkeys(["memory_allocated", "memory_reserved"], lambda device=None: gpu.allocated),
        **dict.fromkeys(["max_memory_allocated", "max_memory_reserved"], lambda device=None: gpu.peak),
        "reset_peak_memory_stats": _reset_peak,
        "Stream": streams.Stream,
        "Event": streams.Event,
        "stream": streams.stream,
        "set_stream": streams.set_stream,
        "current_stream": streams.current_stream,
        "default_stream": _giving(streams.DEFAULT_STREAM),
        "CUDAGraph": graphs.CUDAGraph,
        "graph": graphs.graph,
        "graph_pool_handle": _giving((0, 0)),
        "is_current_stream_capturing": lambda: streams.current_stream().graph is not None,
        "default_generators": (generator,),
        "get_rng_state": lambda device=None: generator.get_state(),
        "set_rng_state": lambda state, device=None: generator.set_state(state),
    }
    for name, replacement in replacements.items():
        setattr(torch.cuda, name, replacement)
    torch.Generator, torch._C._group_tensors_by_device_and_dtype = _Generator, _grouped
    torch.accelerator.current_accelerator = _giving(None)  # its functions go straight to the driver

    start_autocast = torch.autocast.__init__

    def autocast(self, device_type, dtype=None, *args, **kwargs):
        if device_type == "cuda":  # the operators that run are the CPU's
            device_type, dtype = "cpu", dtype or torch.float16
        start_autocast(self, device_type, dtype, *args, **kwargs)

    torch.autocast.__init__ = autocast
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        setattr(torch, name, _asking_of_cpu(getattr(torch, name)))

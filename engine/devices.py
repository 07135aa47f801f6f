"""What the hardware offers: devices, number formats, cores and free memory."""

import errno
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

from tunnelprobe.errors import InputError


def resolve_device(name: str | torch.device) -> torch.device:
    """Turn `auto`, `cpu`, `cuda` or `cuda:N` into a device that exists."""
    name = str(name)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    if match is None:
        raise InputError(f"--device {name} is not a device. Use auto, cpu, cuda or cuda:N.")
    count = torch.cuda.device_count()
    if int(match[1] or 0) >= count:
        raise InputError(f"--device {name}: torch sees {count} CUDA devices. Use --device auto or cpu.")
    return torch.device("cuda", int(match[1]) if match[1] else torch.cuda.current_device())


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.backends.mkldnn.is_available() and bool(torch.cpu._is_avx512_bf16_supported())


@contextmanager
def exact_float32() -> Iterator[None]:
    """Make float32 torch's default type, without shortcuts such as TF32 for convolutions on CUDA."""
    backends: Any = torch.backends
    settings = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv)
    before, default = [setting.fp32_precision for setting in settings], torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    for setting in settings:
        setting.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.set_default_dtype(default)
        for setting, precision in zip(settings, before, strict=True):
            setting.fp32_precision = precision


def usable_cores() -> int:
    """Cores that this process may use: its affinity and container quota, not the machine's count."""
    import joblib

    return int(joblib.cpu_count())


def free_memory(device: torch.device) -> int:
    """Bytes that can still be allocated on a device, within any container, Slurm or `ulimit -v` limit."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    import psutil

    free = [int(psutil.virtual_memory().available), *cgroup_headroom()]
    if (limit := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
        free.append(max(0, limit - psutil.Process().memory_info().vms))
    return min(free)


def is_out_of_memory(error: BaseException) -> bool:
    """torch has no type for it on a CPU, nor in CUDA's libraries."""
    words = "can't allocate memory|out of memory|ALLOC_FAILED|bad_alloc"
    if isinstance(error, OSError):  # a file could not be mapped
        return error.errno == errno.ENOMEM
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or (
        isinstance(error, RuntimeError) and re.search(words, str(error)) is not None
    )


def to_device(values: torch.Tensor | NDArray[Any], device: torch.device) -> torch.Tensor:
    """Copy through pinned memory, so that the host need not wait for the work queued on a GPU."""
    tensor = torch.as_tensor(values)
    if tensor.device.type == device.type:
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


def to_host(*tensors: torch.Tensor) -> list[NDArray[Any]]:
    """Copies of a device's tensors, for one wait."""
    if not tensors[0].is_cuda:
        return [tensor.numpy().copy() for tensor in tensors]
    copies = [torch.empty(one.shape, dtype=one.dtype, pin_memory=True) for one in tensors]
    for copy, tensor in zip(copies, tensors, strict=True):
        copy.copy_(tensor, non_blocking=True)
    torch.cuda.current_stream(tensors[0].device).synchronize()
    return [copy.numpy() for copy in copies]


def cgroup_headroom(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> Iterator[int]:
    """Bytes left under the memory limit of this process's control group, and of each one above it."""
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:
            top, limit, used = root, "memory.max", "anon"
        elif "memory" in controllers.split(","):
            top, limit, used = root / "memory", "memory.limit_in_bytes", "total_rss"
        else:
            continue
        relative = Path(group.lstrip("/"))
        for folder in (relative, *relative.parents):
            with suppress(OSError, ValueError, KeyError):  # not mounted here, or a limit of "max"
                # The page cache is given back on demand, so only anonymous memory counts as used.
                usage = dict(row.split() for row in (top / folder / "memory.stat").read_text().splitlines())
                yield max(0, int((top / folder / limit).read_text()) - int(usage[used]))

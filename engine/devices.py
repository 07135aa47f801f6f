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
from tunnelprobe.kernels.products import cpu_supports

_OUT_OF_MEMORY = re.compile("(can't|Cannot) allocate memory|out of memory|ALLOC_FAILED|bad_alloc")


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
    """Say whether the hardware multiplies bfloat16 itself. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.backends.mkldnn.is_available() and cpu_supports("avx512_bf16")


@contextmanager
def exact_float32() -> Iterator[None]:
    """Make float32 torch's default type, without shortcuts such as TF32 for convolutions on CUDA."""
    backends: Any = torch.backends
    settings = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv)
    precisions_before = [setting.fp32_precision for setting in settings]
    dtype_before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    for setting in settings:
        setting.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.set_default_dtype(dtype_before)
        for setting, precision in zip(settings, precisions_before, strict=True):
            setting.fp32_precision = precision


def usable_cores() -> int:
    """Return how many cores this process may use, by its affinity and its container's quota."""
    import joblib

    return int(joblib.cpu_count())


def free_memory(device: torch.device) -> int:
    """Return the bytes that a device can still allocate, within any container, Slurm or ulimit limit."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    import psutil

    free = [free_physical_memory()]
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    if limit != resource.RLIM_INFINITY:
        free.append(max(0, limit - psutil.Process().memory_info().vms))
    return min(free)


def free_physical_memory() -> int:
    """Return the bytes of the host's memory that this process can still fill, as with a mapped file."""
    import psutil

    return min([int(psutil.virtual_memory().available), *cgroup_headroom()])


def is_out_of_memory(error: BaseException) -> bool:
    """Say whether an error means that memory ran out. On a CPU and in CUDA's libraries only its text does."""
    if isinstance(error, OSError):  # a file could not be mapped
        return error.errno == errno.ENOMEM
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error)) is not None


def to_device(values: torch.Tensor | NDArray[Any], device: torch.device) -> torch.Tensor:
    """Return the values on a device. They go through pinned memory, so the host does not wait for a GPU."""
    tensor = torch.as_tensor(values)
    if tensor.device.type == device.type:
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


def to_host(*tensors: torch.Tensor) -> list[NDArray[Any]]:
    """Return NumPy copies of some tensors of one device, waiting for that device only once."""
    if not tensors[0].is_cuda:
        return [tensor.numpy().copy() for tensor in tensors]
    copies = [torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True) for tensor in tensors]
    for copy, tensor in zip(copies, tensors, strict=True):
        copy.copy_(tensor, non_blocking=True)
    torch.cuda.current_stream(tensors[0].device).synchronize()
    return [copy.numpy() for copy in copies]


def cgroup_headroom(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> Iterator[int]:
    """Yield the bytes left under the memory limit of this process's control group, and of each above it."""
    if not membership.exists():
        return
    for line in membership.read_text().splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers:  # version 2 of control groups
            yield from _headroom_upwards(root, group, limit_file="memory.max", usage_key="anon")
        elif "memory" in controllers.split(","):  # version 1
            mount = root / "memory"
            yield from _headroom_upwards(
                mount, group, limit_file="memory.limit_in_bytes", usage_key="total_rss"
            )


def _headroom_upwards(mount: Path, group: str, *, limit_file: str, usage_key: str) -> Iterator[int]:
    """Yield the bytes left in a control group, and in each of its parents that has a limit.

    The page cache is given back on demand, so only anonymous memory counts as used.
    """
    relative = Path(group.lstrip("/"))
    for level in (relative, *relative.parents):
        folder = mount / level
        with suppress(OSError, ValueError, KeyError):  # not mounted here, or a limit of "max"
            usage = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
            limit = int((folder / limit_file).read_text())
            yield max(0, limit - int(usage[usage_key]))

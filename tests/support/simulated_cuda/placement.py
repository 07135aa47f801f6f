"""Where a tensor lives: what it says of itself, how it moves, and which calls CUDA would refuse."""

import threading
from functools import partial

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from simulated_cuda.device import SEQUENCES, gpu, is_pinned, on_device, pin, tensors_in
from simulated_cuda.operators import on_the_device
from simulated_cuda.streams import CUDA, Stream

CPU = torch.device("cpu")
_PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
_UNTOUCHED = {
    *("__set__", "__len__", "_parse_to", "device", "_has_compatible_shallow_copy_type", "untyped_storage"),
    *("data_ptr", "size", "stride", "dim", "numel", "is_contiguous", "is_floating_point", "is_same_size"),
}
_VIEWS = {
    *("view", "view_as", "expand", "expand_as", "squeeze", "unsqueeze", "unflatten", "transpose", "permute"),
    *("detach", "diagonal", "unbind", "split", "chunk"),
}
_BASIC_INDICES = {int, slice, type(None), type(...)}


def is_cuda(device):
    """Whether a `device` argument names the GPU."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and device.index:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return device.type == "cuda"


def _mixed(name):
    return RuntimeError(
        f"Expected all tensors to be on the same device, but found at least two, cuda:0 and cpu (in {name})"
    )


def _copy(target, source, non_blocking=False):
    if on_device(target) != on_device(source):
        kind, host = ("upload", source) if on_device(target) else ("download", target)
        if source.numel() and not (non_blocking and is_pinned(host)):
            gpu.synchronise(kind)
        if kind == "download":
            gpu.download(target.numel() * target.element_size())
    return on_the_device(Tensor.copy_, target, source)


def _empty_on_device(like, **form):
    model = torch.empty_like(like, **form)
    return on_the_device(torch.empty_strided, model.shape, model.stride(), dtype=model.dtype)


def _to(tensor, *args, **kwargs):
    args, device = list(args), kwargs.pop("device", None)
    if args and isinstance(args[0], Tensor):
        device, args[0] = CUDA if on_device(args[0]) else args[0].device, args[0].dtype
    elif args and not isinstance(args[0], torch.dtype):
        device = args.pop(0)
    options = dict(zip(("dtype", "non_blocking", "copy"), args, strict=False)) | kwargs
    to_device = on_device(tensor) if device is None else is_cuda(device)
    if to_device and on_device(tensor):
        return on_the_device(tensor.to, **options)
    if not to_device and not (on_device(tensor) and torch.device(device) == CPU):
        return tensor.to(device=device, **options)
    form = {key: options[key] for key in ("dtype", "memory_format") if options.get(key) is not None}
    non_blocking = options.get("non_blocking", False)
    if to_device:
        return _copy(_empty_on_device(tensor, **form), tensor, non_blocking)
    target = torch.empty_like(tensor, **form)
    return _copy(pin(target) if non_blocking else target, tensor, non_blocking)  # torch pins it too


def _cuda(tensor, device=None, non_blocking=False, **options):
    return _to(tensor, CUDA if device is None else device, non_blocking=non_blocking, **options)


def _pin_memory(tensor):
    if on_device(tensor):
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    return tensor if is_pinned(tensor) else pin(tensor.clone())


def _record_stream(tensor, stream):
    if not on_device(tensor) or not isinstance(stream, Stream):
        raise NotImplementedError("Could not run 'aten::record_stream' with arguments from the 'CPU' backend")


_ANYWHERE = {
    "to": _to,
    "type_as": _to,
    "cuda": _cuda,
    "cpu": lambda tensor, **options: _to(tensor, CPU, **options),
    "pin_memory": _pin_memory,
    "is_pinned": is_pinned,
}


def _from_data(function, data, *args, device=None, requires_grad=False, **options):
    """`torch.tensor` and its kin, which fill a tensor on the host and then move it."""
    if isinstance(data, Tensor):
        copy = function is torch.tensor or options.get("copy", False)
        dtype = args[0] if args else options.get("dtype")
        result = _to(data.detach() if copy else data, device=device, dtype=dtype, copy=bool(copy))
    else:
        for _ in filter(on_device, tensors_in([data])):
            gpu.synchronise("item")
        result = _to(function(data, *args, **options), device=device)
    return result.requires_grad_() if requires_grad else result


def _new_tensor(_, tensor, data, **options):
    return _from_data(torch.tensor, data, **{"dtype": tensor.dtype, "device": CUDA} | options)


def _to_numpy(function, tensor, *args, force=False, **kwargs):
    if force:
        return _to(tensor.detach(), CPU).numpy()
    raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")


def _read(function, *args, **kwargs):
    gpu.synchronise(function.__name__.strip("_"))
    return function(*args, **kwargs)


def _index(function, tensor, index, *value):
    parts = index if isinstance(index, tuple) else (index,)
    if not value and _BASIC_INDICES.issuperset(map(type, parts)):
        return function(tensor, index)
    indices = tensors_in(parts)
    if not on_device(tensor) and any(one.ndim and on_device(one) for one in indices):
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
    from_host = [part for part in parts if _is_host_sequence(part)]
    advanced = from_host or any(one.ndim for one in indices)
    if value and isinstance(value[0], Tensor) and on_device(value[0]) != on_device(tensor):
        if not advanced and (value[0].ndim or on_device(value[0])):
            _copy(tensor[index], value[0])
            return None
        if value[0].ndim or on_device(value[0]):
            raise _mixed("index_put_")
    for _ in from_host if on_device(tensor) else ():
        gpu.synchronise("index upload")
        gpu.launch("upload")
    return on_the_device(function, tensor, index, *value)


def _is_host_sequence(part):
    if isinstance(part, Tensor):
        return part.ndim > 0 and not on_device(part)
    return isinstance(part, list | tuple | range) or getattr(part, "ndim", 0) > 0


def _one_hot(function, tensor, num_classes=-1):
    """The CPU's reads the labels back to check them, where CUDA's asserts in the kernel."""
    if num_classes == -1:
        return on_the_device(function, tensor)
    zeros = on_the_device(tensor.new_zeros, (*tensor.shape, num_classes))
    return on_the_device(zeros.scatter_, -1, tensor.unsqueeze(-1), 1)


_WITH_DEVICE_TENSORS = {
    "numpy": _to_numpy,
    "__array__": _to_numpy,
    "tolist": _read,
    "__repr__": _read,
    "__getitem__": _index,
    "__setitem__": _index,
    "new_tensor": _new_tensor,
    "one_hot": _one_hot,
    "get_device": lambda *_: 0,
    "copy_": lambda _, *args, **kwargs: _copy(*args, **kwargs),
}


def _check_operands(name, args, kwargs):
    """A scalar on the host may be read beside device tensors, but not written or stacked."""
    values = [*args, *kwargs.values()]
    in_place = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    strict = [
        kwargs.get("out"),
        args[0] if in_place else None,
        *(v for v in values if isinstance(v, SEQUENCES)),
    ]
    if not all(on_device(one) for one in (*tensors_in(strict), *(t for t in tensors_in(values) if t.ndim))):
        raise _mixed(name)


def _check_generator(generator, to_device):
    expected = "cuda" if to_device else "cpu"
    if generator.device.type != expected:
        raise RuntimeError(
            f"Expected a '{expected}' device type for generator but found '{generator.device}'"
        )


def _overrides_functions(tensor_class):
    return tensor_class not in (Tensor, torch.nn.Parameter) and "__torch_function__" in vars(tensor_class)


class _Placement(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if any(map(_overrides_functions, types)) and torch._C._is_torch_function_enabled():
            return NotImplemented  # a real device lies below a subclass, and sees the calls that it makes
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "__get__":
            asked = getattr(function.__self__, "__name__", None)
            return _PROPERTIES[asked] if asked in _PROPERTIES and on_device(args[0]) else function(*args)
        if name in _UNTOUCHED or name in _VIEWS:
            return function(*args, **kwargs)
        if name in _ANYWHERE:
            return _ANYWHERE[name](*args, **kwargs)
        device = kwargs.get("device")
        if kwargs.get("pin_memory"):
            if device is not None and is_cuda(device):
                raise RuntimeError("Only dense CPU tensors can be pinned")
            return pin(function(*args, **kwargs | {"pin_memory": False}))
        placed = list(map(on_device, tensors_in((*args, *kwargs.values()))))
        involved = any(placed)
        to_device = involved if device is None else is_cuda(device)
        if name in ("tensor", "as_tensor", "asarray") and (involved or to_device):
            return _from_data(function, *args, **kwargs)
        if involved and name in _WITH_DEVICE_TENSORS:
            return _WITH_DEVICE_TENSORS[name](function, *args, **kwargs)
        if kwargs.get("generator") is not None:
            _check_generator(kwargs["generator"], to_device)
        if not to_device:
            return function(*args, **kwargs)
        if device is None:
            if not all(placed):
                _check_operands(name, args, kwargs)
            return on_the_device(function, *args, **kwargs)
        # An argument only lends its shape or type, as in `zeros_like`, so it may be on the host.
        args = [
            _empty_on_device(one) if isinstance(one, Tensor) and one.ndim and not involved else one
            for one in args
        ]
        return on_the_device(function, *args, **kwargs | {"device": CPU})


def _run_placed(run):
    with _Placement():
        run()


def install():
    start = threading.Thread.start

    def start_placed(thread):  # torch keeps its modes for each thread
        thread.run = partial(_run_placed, thread.run)
        start(thread)

    threading.Thread.start = start_placed
    Tensor.record_stream = _record_stream  # its parser would refuse our streams before any mode saw them
    _Placement().__enter__()

"""Running torch's operators on the device. This is below autograd, where an operator is about one kernel."""

from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from simulated_cuda.device import claim, gpu, on_device, tensors_in
from simulated_cuda.streams import current_stream

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_HALVES = (torch.bfloat16, torch.float16)
_PRODUCTS = {"mm", "bmm", "mv", "dot", "addmm", "baddbmm", "addmv", "addmm_", "baddbmm_", "addmv_"}
_CONVOLUTIONS = {"convolution", "convolution_backward"}
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_ONLY_WAITS = {"_local_scalar_dense": "item", "_linalg_check_errors": "linalg check"}
# These read cuSOLVER's status themselves.
_CHECKING = {"_linalg_eigh", "_linalg_svd", "linalg_eig", "linalg_lstsq", "linalg_pinv", "cholesky"}
_FILLING = {"masked_fill", "masked_fill_", "index_fill", "index_fill_"}  # they take their value as a number
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}


class _Traits(NamedTuple):
    name: str
    composite: bool
    launches: bool
    reads_back: bool
    resizes: bool
    in_place: bool  # it returns what it wrote
    written: tuple[tuple[int, str], ...]  # the position and name of each argument


@cache
def _traits(operator):
    name, tags = operator.overloadpacket.__name__, set(operator.tags)
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    free = torch.Tag.inplace_view in tags or name in _NO_KERNEL or name in _ONLY_WAITS
    by_value = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & tags
    arguments = enumerate(operator._schema.arguments)
    return _Traits(
        name,
        has_kernel(_COMPOSITE) and not has_kernel(torch._C.DispatchKey.CPU),
        not free,
        bool(by_value) or name in _CHECKING or name in _ONLY_WAITS,
        name in ("set_", "resize_") or any(one.is_out for one in operator._schema.arguments),
        any(one.alias_info for one in operator._schema.returns),
        tuple((at, one.name) for at, one in arguments if one.alias_info and one.alias_info.is_write),
    )


def _wait_in(traits, args, kwargs):
    """The kind of synchronisation that this call needs, if any."""
    if traits.name in _INDEXING:
        indices = tensors_in(args[1])
        masks = [index for index in indices if index.dtype in (torch.bool, torch.uint8)]
        host_value = traits.name != "index" and not on_device(args[2])
        if masks:  # one mask and a number are a masked_fill_
            return None if host_value and len(indices) == 1 else "nonzero"
        return "upload" if host_value else None
    if traits.name in _FILLING:
        return "item" if isinstance(args[-1], Tensor) and on_device(args[-1]) else None
    if kwargs.get("check_errors"):
        return "linalg check"
    if traits.reads_back and kwargs.get("output_size") is None:
        return _ONLY_WAITS.get(traits.name, traits.name)
    return None


def _widened(values):
    return [one.float() if isinstance(one, Tensor) else one for one in values]


def _product(name, args, kwargs):
    """Sums in float32 and rounds once, as tensor cores do. Few CPUs multiply halves at any speed."""
    options = dict(kwargs)
    out, operand = options.pop("out", args[0] if name.endswith("_") else None), tensors_in(args)[-1].dtype
    dtype = next((one for one in args if isinstance(one, torch.dtype)), operand)
    if dtype != operand and not (operand in _HALVES and dtype == torch.float32):
        raise RuntimeError("out_dtype must be the same as input dtype or fp32 for fp16/bf16 inputs")
    *added, first, _ = (one.dtype for one in tensors_in(args))
    if first != operand or not {*added} <= {operand, dtype} or (out is not None and out.dtype != dtype):
        raise RuntimeError(f"Expected the operands and the output of {name} to have matching dtypes")
    operands = _widened(tensors_in(args)) if operand in _HALVES else tensors_in(args)
    result = getattr(torch, name.rstrip("_"))(*operands, **options).to(dtype)
    return result if out is None else (out if out.numel() else out.resize_(result.shape)).copy_(result)


def _compute(operator, args, kwargs):
    name = _traits(operator).name
    if name in _PRODUCTS and (args[1].dtype in _HALVES or isinstance(args[-1], torch.dtype)):
        return _product(name, args, kwargs)
    if name in _CONVOLUTIONS and (dtype := args[0].dtype) in _HALVES:
        result = operator(*_widened(args), **kwargs)
        if isinstance(result, Tensor):
            return result.to(dtype)
        return tuple(one if one is None else one.to(dtype) for one in result)
    return operator(*args, **kwargs)


def _replay(operator, args, kwargs, outputs):
    for output, value in zip(outputs, tensors_in([_compute(operator, args, kwargs)]), strict=False):
        output.copy_(value)


class _Operators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, traits = kwargs or {}, _traits(operator)
        if traits.composite:  # only inference mode lets one through whole
            return on_the_device(operator._op_dk, _COMPOSITE, *args, **kwargs)
        if operator.is_view:
            return operator(*args, **kwargs)
        inputs = tensors_in((*args, *kwargs.values()))
        placed = list(map(on_device, inputs))
        if inputs and not any(placed):
            return operator(*args, **kwargs)
        if kind := _wait_in(traits, args, kwargs):
            gpu.synchronise(kind)
        graph = current_stream().graph
        written = traits.written and tensors_in(
            [args[at] if at < len(args) else kwargs.get(key) for at, key in traits.written]
        )
        if graph and traits.launches:
            graph.save(written)

        result = _compute(operator, args, kwargs)

        outputs = tensors_in((result,))
        made = () if traits.in_place else [one for one in outputs if not on_device(one)]
        for tensor in made:
            claim(tensor)
            if graph:
                graph.own(tensor)
        if traits.resizes:
            for tensor in written:
                claim(tensor)
        if traits.launches and any(map(Tensor.numel, outputs or inputs)):
            name = traits.name
            if name == "copy_" and not all(placed) and args[1].ndim:
                name = "upload" if placed[0] else "download"
            if graph:
                graph.record(
                    name, partial(_replay, operator), args, kwargs, () if traits.in_place else outputs
                )
            else:
                gpu.launch(name)
        return result


_OPERATORS = _Operators()


def on_the_device(function, /, *args, **kwargs):
    """Call a torch function so that what it allocates is the device's, and what it runs is counted."""
    torch._C._push_on_torch_dispatch_stack(_OPERATORS)  # `with` also sets flags that all threads share
    try:
        return function(*args, **kwargs)
    finally:
        torch._C._pop_torch_dispatch_stack(None)

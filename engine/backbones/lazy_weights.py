"""Weights that pass for float32 on some device, and are only brought into that form when they are used.

A large model does not fit in memory in float32. But its code must see float32, or it would compute something
else: T5, for one, casts its activations to the type of its weights. So a `LazyWeight` has the shape, type and
device that the model expects, and no values. Each torch function that is called on it gets a real tensor in
its place, which is freed afterwards. Widening is exact, so the results are those of a model in float32.

The values come from a `WeightSource`, which is usually a tensor in a mapped checkpoint. For a run, a weight
may also *keep* a copy of them, on the device and in the type that suit the run. See running/placement.py.
"""

import ctypes
import math
import mmap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from tunnelprobe.allocator import release_memory
from tunnelprobe.backbones.scratch import lasting_tensor, scratch_copy

# A model is *large* if it has more bytes than this in float32. A smaller one is simply held in float32.
LARGE_BYTES = 640 << 20

_CPU = torch.device("cpu")
_LAZY_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_BLOCK_VALUES = 1 << 18
# The functions whose weight autocast rounds to half precision.
_PRODUCTS = (functional.linear, torch.addmm)
# The methods and properties that need no values.
_METADATA = {
    "size", "dim", "ndimension", "numel", "nelement", "element_size", "__len__", "is_floating_point",
    "is_complex", "get_device", "data_ptr", "untyped_storage", "requires_grad_",
    "_has_compatible_shallow_copy_type", "__set__", "__get__",
}  # fmt: skip
_PROPERTIES_WITH_VALUES = {"T", "mT", "H", "mH", "real"}


@dataclass(eq=False)
class WeightSource:
    """Where the exact values of a weight come from.

    Attributes:
        read: Returns the values. They must not be written to.
        dtype: The type of what `read` returns.
        mapped: The tensors that `read` uses which lie in a mapped file, and which nothing has written to.
        is_computed: Whether `read` makes a new tensor each time, as by stacking experts or adding an adapter.
    """

    read: Callable[[], Tensor]
    dtype: torch.dtype
    mapped: tuple[Tensor, ...] = ()
    is_computed: bool = False

    @classmethod
    def of(cls, tensor: Tensor, *, is_mapped: bool = False) -> "WeightSource":
        """Return the source that is just this tensor."""
        return cls(lambda: tensor, tensor.dtype, (tensor,) if is_mapped else ())

    def copy_to(self, device: torch.device, dtype: torch.dtype) -> Tensor:
        """Return the values on a device and in a type, in memory that is not the mapped file's."""
        values = self.read()
        # Of the two types, the narrower crosses to the device.
        if dtype.itemsize < values.dtype.itemsize:
            copy = values.to(dtype).to(device)
        else:
            copy = values.to(device).to(dtype)
        if copy is values and self.mapped:
            copy = values.clone()
        self.release()
        return copy

    def release(self) -> None:
        """Take the mapped pages out of this process. They come back from the file when they are next read."""
        for tensor in self.mapped:
            first_page = math.ceil(tensor.data_ptr() / mmap.PAGESIZE)
            n_pages = (tensor.data_ptr() + tensor.nbytes) // mmap.PAGESIZE - first_page
            if n_pages > 0:
                start = ctypes.c_void_p(first_page * mmap.PAGESIZE)
                ctypes.CDLL(None).madvise(start, ctypes.c_size_t(n_pages * mmap.PAGESIZE), mmap.MADV_DONTNEED)

    def overwrite(self, tensor: Tensor) -> None:
        """Have these values from now on."""
        vars(self).update(vars(WeightSource.of(tensor)))


class Keeping(NamedTuple):
    """The device on which a weight keeps a copy of its values, and the type of that copy."""

    device: torch.device
    dtype: torch.dtype


class LazyWeight(Tensor):
    """A float32 tensor whose values are fetched each time that they are used. No gradient reaches it."""

    source: WeightSource
    keeping: Keeping | None
    _kept: Tensor | None

    @classmethod
    def of(
        cls, source: WeightSource, shape: Sequence[int], device: torch.device, keeping: Keeping | None = None
    ) -> "LazyWeight":
        """Return a weight that is used on `device`. Its copy is made at its first use, if that ever comes."""
        weight = _placeholder(shape, torch.float32, device).as_subclass(cls)
        weight.source = source
        weight.keeping = keeping
        weight._kept = None
        return weight

    def values_in(self, dtype: torch.dtype) -> Tensor:
        """Return the values as a plain tensor of this type, on the weight's device."""
        device = self.device
        if self._copy_serves_for(dtype):
            kept = self._kept_copy()
            if device != _CPU or kept.dtype == dtype:
                return kept.to(device).to(dtype)
            return scratch_copy(kept, dtype)
        if device != _CPU:
            return self.source.copy_to(device, dtype)
        values = scratch_copy(self.source.read(), dtype)
        self.source.release()
        return values

    def blocks(self) -> Iterator[Tensor]:
        """Yield the values in order, a megabyte at a time, each as a vector in the weight's own type."""
        for block in self.source.read().reshape(-1).split(_BLOCK_VALUES):
            yield block.to(self.dtype)
        self.source.release()

    def drop_copy(self) -> None:
        """Give back the memory of the values, until they are next used."""
        self._kept = None
        self.source.release()

    def _copy_serves_for(self, dtype: torch.dtype) -> bool:
        """Return whether a copy is kept, and is exact or has been rounded to this very type."""
        return self.keeping is not None and self.keeping.dtype in (dtype, self.source.dtype, torch.float32)

    def _multiply(self, product: Callable[..., Tensor], args: Sequence[Any]) -> Tensor:
        """Run a product with this weight among its arguments, in the type that any autocast would give it."""
        device_type = self.device.type
        is_autocast = torch.is_autocast_enabled(device_type)
        values = self.values_in(torch.get_autocast_dtype(device_type) if is_autocast else self.dtype)
        result = product(*[values if argument is self else argument for argument in args])
        if self._is_kept_in_place():
            self.source.release()  # the system still caches the pages, so mapping them again costs little
        return result

    def _is_kept_in_place(self) -> bool:
        """Return whether the source is in the form that is to be kept, and so serves as the copy."""
        return self.keeping == (_CPU, self.source.dtype) and not self.source.is_computed

    def _kept_copy(self) -> Tensor:
        """Return the copy that is kept, and make it if this is its first use."""
        assert self.keeping is not None
        if self._kept is not None:
            return self._kept
        if self._is_kept_in_place():
            self._kept = self.source.read().cpu()
        elif self.keeping.device == _CPU:
            self._kept = lasting_tensor(self.shape, self.keeping.dtype).copy_(self.source.read())
            self.source.release()
            if self.source.is_computed:
                release_memory()  # that of the steps in between
        else:
            self._kept = self.source.copy_to(*self.keeping)
        return self._kept

    def _rows(self, index: Any) -> Tensor:
        """Return `self[index]`. Only what is chosen is widened, and not a whole vocabulary's embeddings."""
        is_exact = self._copy_serves_for(torch.float32)
        table = self._kept_copy() if is_exact else self.source.read()
        index = map_tensors(lambda tensor: tensor.to(table.device), index)
        rows = table[index].to(self.device, self.dtype, copy=True)
        self.source.release()
        return rows

    def _overwrite(self, values: Tensor) -> None:
        self.source.overwrite(values)
        self.keeping = None
        self._kept = None

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        """Return a plain copy, which can be changed and trained like any other."""
        values = self.source.copy_to(self.device, self.dtype).clone()
        return nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """Run a torch function that has a lazy weight among its arguments."""
        kwargs = kwargs or {}
        if func in _PRODUCTS and not kwargs:
            return next(argument for argument in args if isinstance(argument, LazyWeight))._multiply(
                func, args
            )
        if func is functional.embedding and kwargs.get("max_norm") is None:
            return args[1]._rows(args[0])

        name = getattr(func, "__name__", "")
        attribute = func.__self__.__name__ if name in ("__get__", "__set__") else None  # type: ignore[attr-defined]
        weight = args[0] if args else None
        if name == "__set__" and attribute == "data":
            args = _assign(*args)
        elif isinstance(weight, LazyWeight):
            if name == "detach" or attribute == "data":
                return type(weight).of(weight.source, weight.shape, weight.device, weight.keeping)
            if name == "__getitem__":
                return weight if args[1] is ... else weight._rows(args[1])
            if name in ("to", "float", "cpu", "cuda") and _changes_nothing(func, args, kwargs):
                return weight
        if name in _METADATA and attribute not in _PROPERTIES_WITH_VALUES:
            return super().__torch_function__(func, (cls,), args, kwargs)  # type: ignore[no-untyped-call]
        return _call_on_values(func, args, kwargs)


def can_be_lazy(tensor: Tensor) -> bool:
    """Return whether a tensor is a plain or lazy matrix, or a stack of them. Those are nearly all weights."""
    is_ordinary = isinstance(tensor, LazyWeight) or type(tensor) in (Tensor, nn.Parameter)
    return is_ordinary and tensor.ndim in (2, 3) and tensor.dtype in _LAZY_DTYPES and tensor.numel() > 0


def source_of(weight: Tensor) -> WeightSource:
    """Return the source of a lazy weight, or one that reads a plain weight."""
    return weight.source if isinstance(weight, LazyWeight) else WeightSource.of(weight.detach())


def float32_bytes(module: nn.Module) -> int:
    """Return the size of a module's parameters in float32."""
    return torch.float32.itemsize * sum(parameter.numel() for parameter in module.parameters())


def is_large(module: nn.Module) -> bool:
    """Return whether a model is too large to be simply held in float32, or was so when it was loaded."""
    has_lazy_weights = any(isinstance(parameter, LazyWeight) for parameter in module.parameters())
    return has_lazy_weights or float32_bytes(module) > LARGE_BYTES


def map_tensors(function: Callable[[Any], Any], value: Any) -> Any:
    """Return nested tuples, lists and dictionaries, with the function applied to each tensor in them."""
    if isinstance(value, Tensor):
        return function(value)
    if type(value) in (tuple, list):
        return type(value)(map_tensors(function, item) for item in value)
    if type(value) is dict:
        return {key: map_tensors(function, item) for key, item in value.items()}
    return value


def _placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return a tensor that takes no room. It is NaN, so that code which reads its memory cannot go unseen."""
    return torch.full((), math.nan, dtype=dtype, device=device).expand(*shape)


def _changes_nothing(conversion: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Return whether a call such as `weight.to(...)` asks for the type and device that the weight has."""
    weight, *others = args
    sample = torch.empty((), dtype=weight.dtype, device=weight.device)
    return conversion(sample, *others, **kwargs) is sample


def _assign(target: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Do the part of `target.data = value` that concerns values, and return what torch is to assign."""
    if isinstance(value, LazyWeight) and not (
        isinstance(target, LazyWeight) and value.source is target.source
    ):
        value = value.source.copy_to(value.device, value.dtype)
    if not isinstance(target, LazyWeight) or isinstance(value, LazyWeight):
        return target, value
    target._overwrite(value.detach())
    return target, _placeholder(value.shape, value.dtype, value.device)


def _call_on_values(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call a function with real tensors for the lazy weights. One that it writes to keeps the new values."""
    fetched = []

    def fetch(tensor: Tensor) -> Tensor:
        """Return a tensor's values, and note how often they had been written to."""
        if not isinstance(tensor, LazyWeight):
            return tensor
        with torch.inference_mode(False):  # in that mode, a tensor would not count its writes
            values = tensor.values_in(tensor.dtype)
        fetched.append((tensor, values, values._version))
        return values

    result = func(*map_tensors(fetch, tuple(args)), **map_tensors(fetch, kwargs))
    for weight, values, n_writes in fetched:
        written = values.clone() if values._version != n_writes else None  # out of the mapping or scratch
        weight.source.release()
        if written is not None:
            weight._overwrite(written)
    return result

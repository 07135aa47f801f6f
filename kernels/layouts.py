"""How a block of features is laid out, and the products with it: dense, for a library, or in a CPU's tiles.

A block holds several matrices, each padded to a multiple of `ALIGN` rows and columns. Rows are the leading
dimension of the logits, which tensor cores want aligned.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from tunnelprobe.kernels.fused import CpuPasses, address, doubles
from tunnelprobe.kernels.products import multiply
from tunnelprobe.kernels.twins import Quantization, Sums, Targets

if TYPE_CHECKING:
    from tunnelprobe.kernels.dispatch import Passes

ALIGN = 64
FEW_LINES = 12  # as in stored.h: so few are multiplied with stored rows at the rate of memory
_MOST_TILES = 4  # as in tiles.h
_FLOAT_TILES, _STORED_ROWS, _INTEGER_TILES = range(3)  # as in blocks.h

Block = Any  # a tensor, or for `Tiled` also a `StoredBlock`; a slice of either is some of its matrices
# Writes `lines @ basis` to `out`, for the active (matrices, columns), or for some runs of whole matrices.
Rotation = Callable[[Tensor, Tensor, Tensor, Sequence[slice]], None]


def aligned(count: int) -> int:
    return -(-count // ALIGN) * ALIGN


class Layout(Protocol):
    """It keeps scratch space from call to call, so it serves one thread."""

    dtype: torch.dtype
    skips_finished: bool  # whether a problem that is not active costs nothing

    def empty(self, matrices: int, rows: int, width: int) -> Tensor:
        """Return room for the `standardize` kernel to write to."""

    def convert(self, block: Block) -> Block:
        """Return such a block, once it is filled, in the form that the products take."""

    def rotation(self, basis: Tensor) -> Rotation:
        """Return a function that multiplies lines by this (matrices, depth, width), many times."""

    def scores(self, block: Block, weights: Tensor) -> Tensor:
        """`weights @ blockᵀ`, in float32."""

    def add_product(self, factors: Tensor, block: Block, out: Tensor) -> None:
        """`out += factors @ block`."""

    def gram(self, blocks: Iterable[tuple[Block, Tensor]], matrices: int, width: int) -> Tensor:
        """At least the lower triangle of the sum of `blockᵀ · diag(weights) · block`."""

    def evaluate(
        self,
        block: Block,
        weights: Tensor,
        bias: Tensor,
        targets: Targets,
        sums: Sums,
        gradient: Tensor | None = None,
        *,
        kept: Tensor | None = None,
        active: Tensor | None = None,
    ) -> None:
        """Add the block's share to `sums` and to the weights' `gradient`. See `softmax_residual`."""


class _Scratch:
    """Buffers that grow to the largest size asked for."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: dict[tuple[str, torch.dtype], Tensor] = {}
        self._outgrown: list[Tensor] = []  # a CUDA graph may still write to these

    def __call__(self, name: str, dtype: torch.dtype, *shape: int) -> Tensor:
        buffer = self._buffers.get((name, dtype))
        if buffer is None or len(buffer) < prod(shape):
            self._outgrown += [buffer] if buffer is not None and buffer.is_cuda else []
            buffer = self._buffers[name, dtype] = torch.empty(prod(shape), dtype=dtype, device=self._device)
        return buffer[: prod(shape)].view(shape)


class Dense:
    """A library's products. A block is (matrices, rows, width)."""

    skips_finished = False

    def __init__(self, passes: "Passes", device: torch.device, dtype: torch.dtype) -> None:
        self.dtype, self._passes, self._device, self._scratch = dtype, passes, device, _Scratch(device)

    def empty(self, matrices: int, rows: int, width: int) -> Tensor:
        return torch.empty((matrices, rows, width), dtype=self.dtype, device=self._device)

    def convert(self, block: Tensor) -> Tensor:
        return block

    def rotation(self, basis: Tensor) -> Rotation:
        def rotate(lines: Tensor, out: Tensor, _active: Tensor, runs: Sequence[slice]) -> None:
            for run in runs:
                torch.bmm(lines[run], basis[run], out=out[run])

        return rotate

    def scores(self, block: Tensor, weights: Tensor) -> Tensor:
        return multiply(weights.to(self.dtype), block.mT).float()

    def add_product(self, factors: Tensor, block: Tensor, out: Tensor) -> None:
        out += multiply(factors.to(self.dtype), block, self._scratch("sums", self.dtype, *out.shape))

    def gram(self, blocks: Iterable[tuple[Tensor, Tensor]], matrices: int, width: int) -> Tensor:
        out = torch.zeros((matrices, width, width), device=self._device)
        for block, weights in blocks:
            out.baddbmm_(block.mT * weights, block)
        return out

    def evaluate(
        self,
        block: Tensor,
        weights: Tensor,
        bias: Tensor,
        targets: Targets,
        sums: Sums,
        gradient: Tensor | None = None,
        *,
        kept: Tensor | None = None,
        active: Tensor | None = None,
    ) -> None:
        logits = self._scratch("logits", weights.dtype, *bias.shape, block.shape[1])
        logits = multiply(weights, block.to(weights.dtype).mT, logits)
        outcomes = self._scratch("outcomes", torch.float32, 2 * targets.weights.numel())
        self._passes.softmax_residual(logits, kept, bias, targets, sums, outcomes)
        if gradient is not None:
            self.add_product(logits, block, gradient)


@dataclass(frozen=True)
class StoredMatrix:
    """Some `rows` of stored `values`, which are (stored rows, width), on a CPU."""

    values: Tensor
    codes: Quantization | None
    rows: Tensor


@dataclass(frozen=True)
class StoredBlock:
    """A block whose rows stay where they were read to, and are standardised as they are multiplied.

    `table` has the fields of stored.h's `StoredMatrix` for each matrix. `sources` keeps what they point to.
    """

    table: Tensor
    n_rows: int
    width: int
    has_codes: bool
    sources: object

    @classmethod
    def of(cls, matrices: Sequence[StoredMatrix], center: Tensor, factor: Tensor) -> "StoredBlock":
        """Each matrix has as many rows as the others. `center` and `factor` are (matrices, width)."""
        width = aligned(center.shape[1])
        scaling = pad(torch.stack([center, factor], dim=1).float(), (0, width - center.shape[1]))
        table = []
        for number, matrix in enumerate(matrices):
            codes = vars(matrix.codes).values() if matrix.codes else [None] * 3
            center_address = address(scaling) + number * 2 * width * scaling.itemsize
            factor_address = center_address + width * scaling.itemsize
            addresses = [*map(address, (matrix.values, matrix.rows, *codes)), center_address, factor_address]
            table.append([*addresses, matrix.values.shape[1], matrix.values.itemsize])
        has_codes = any(matrix.codes for matrix in matrices)
        return cls(torch.tensor(table), len(matrices[0].rows), width, has_codes, (matrices, scaling))

    def __getitem__(self, matrices: slice) -> "StoredBlock":
        return StoredBlock(self.table[matrices], self.n_rows, self.width, self.has_codes, self.sources)


def _huge(dtype: torch.dtype, *shape: int) -> Tensor:
    """NumPy asks the system for huge pages, which are much quicker to fill than torch's small ones."""
    n_bytes = prod(shape) * dtype.itemsize
    memory = np.empty(n_bytes + 64, np.uint8)
    return torch.from_numpy(memory[-memory.ctypes.data % 64 :][:n_bytes]).view(dtype).view(shape)


class _Described(NamedTuple):
    """A block as the first arguments of the kernels of blocks.h. Its size is in tiles."""

    data: Tensor
    form: int
    matrices: int
    down: int
    along: int

    @classmethod
    def of(cls, block: Block) -> "_Described":
        if isinstance(block, StoredBlock):
            size = (len(block.table), block.n_rows // ALIGN, block.width // ALIGN)
            return cls(block.table, _STORED_ROWS, *size)
        if block.dtype == torch.float32:
            return cls(block, _FLOAT_TILES, *block.shape[:3])
        matrices, down, n_codes = block.shape
        return cls(block, _INTEGER_TILES, matrices, down, (n_codes // 2 - ALIGN) // (ALIGN**2 + 1))


class Tiled:
    """A CPU's own products. blocks.h has them, for three forms of block.

    One from `empty` is float32, (matrices, tiles down, tiles across, 64, 64). A `StoredBlock` is the cache's
    own rows. `convert` packs either of those as 16-bit integers, if that is the layout's `dtype`.
    """

    skips_finished = True

    def __init__(self, passes: CpuPasses, dtype: torch.dtype = torch.float32) -> None:
        self.dtype = dtype
        self._passes = passes
        self._buffers = _Scratch(torch.device("cpu"))

    def empty(self, matrices: int, rows: int, width: int) -> Tensor:
        return _huge(torch.float32, matrices, rows // ALIGN, width // ALIGN, ALIGN, ALIGN)

    def convert(self, block: Block) -> Block:
        if self.dtype == torch.float32:
            return block
        source = _Described.of(block)
        words = source.along * ALIGN**2 + ALIGN + aligned(source.along)  # as in integers.h
        packed = _huge(torch.int16, source.matrices, source.down, 2 * words)
        self._passes.run_tiled("pack", *source, packed, self._scratch(source, lines=0))
        return packed

    def _scratch(self, block: _Described, lines: int) -> Tensor:
        """Each thread has strips of weights and of sums, scores, sums by class, and room for a band."""
        band = _MOST_TILES * block.along * ALIGN if block.form == _STORED_ROWS else 0
        size = (lines * (2 * block.along + _MOST_TILES + 1) + band) * ALIGN
        return self._buffers("strips", torch.float32, torch.get_num_threads() * size)

    def _multiply(self, name: str, block: _Described, left: Tensor, out: Tensor) -> None:
        lines = left.shape[1]
        self._passes.run_tiled(name, *block, left.contiguous(), out, self._scratch(block, lines), lines)

    def scores(self, block: Block, weights: Tensor) -> Tensor:
        described = _Described.of(block)
        out = weights.new_zeros((*weights.shape[:2], described.down * ALIGN))
        self._multiply("scores", described, weights, out)
        return out

    def add_product(self, factors: Tensor, block: Block, out: Tensor) -> None:
        self._multiply("sums", _Described.of(block), factors, out)

    def gram(self, blocks: Iterable[tuple[Block, Tensor]], matrices: int, width: int) -> Tensor:
        assert self.dtype == torch.float32, "integers would bury small eigenvalues"
        out = self.empty(matrices, width, width).zero_()
        for block, weights in blocks:
            self._passes.run_tiled("gram", *_Described.of(block), weights, out)
        return out.transpose(2, 3).reshape(matrices, width, width)

    def moments(self, block: StoredBlock) -> Tensor:
        """Return each centred column's sum and sum of squares, as (2, matrices, width) in float64.

        The block may have any number of rows, but no codes. Its `factor` is not used.
        """
        out = torch.zeros((len(block.table), 2, block.width), dtype=torch.float64)
        sizes = (len(block.table), block.n_rows, block.width // ALIGN)
        self._passes.run_tiled("moments", block.table, doubles(out), *sizes)
        return out.transpose(0, 1)

    def rotation(self, basis: Tensor) -> Rotation:
        matrices, depth, width = basis.shape
        panels = basis.unflatten(2, (-1, ALIGN)).transpose(1, 2).contiguous()

        def rotate(lines: Tensor, out: Tensor, active: Tensor, _runs: Sequence[slice]) -> None:
            columns = active.shape[1]
            sizes = (matrices, columns, lines.shape[1] // columns, depth, width)
            self._passes.run_tiled("rotate", lines, panels, active, out, *sizes)

        return rotate

    def evaluate(
        self,
        block: Block,
        weights: Tensor,
        bias: Tensor,
        targets: Targets,
        sums: Sums,
        gradient: Tensor | None = None,
        *,
        kept: Tensor | None = None,
        active: Tensor | None = None,
    ) -> None:
        assert kept is None, "these products are fine enough to need no running logits"
        described = _Described.of(block)
        lines = bias.shape[1]
        columns = targets.weights.shape[1]
        inputs = (*described, weights, bias, targets.labels, targets.weights, active)
        outputs = (gradient, sums.classes, doubles(sums.totals), self._scratch(described, lines))
        self._passes.run_tiled("pass", *inputs, *outputs, columns, lines // columns, float(targets.smoothing))


def best_layout(passes: "Passes", device: torch.device, dtype: torch.dtype) -> Layout:
    """Only the CPU kernels have `torch.int16`."""
    if isinstance(passes, CpuPasses) and dtype != torch.bfloat16:
        return Tiled(passes, dtype)
    return Dense(passes, device, dtype)

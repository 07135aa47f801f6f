"""How a memory budget is spent: the solver's state first, then a block of rows, then whatever can be kept."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import isqrt

from tunnelprobe.errors import InputError
from tunnelprobe.kernels.descent import BIAS, HISTORY
from tunnelprobe.kernels.layouts import ALIGN, aligned
from tunnelprobe.probes.settings import (
    WIDEST_GRID,
    AdamWOptions,
    LogisticOptions,
    NeighborOptions,
    RidgeOptions,
    SolverOptions,
)
from tunnelprobe.sizes import format_size

FIRST_RANK = 64  # of the logistic solver's eigenbasis
# Ranks of a class's own covariance, by the values in a matrix from which each saves more passes than it
# costs. A GPU decomposes many matrices at once only up to a side of 32.
_OWN_RANKS = {"cpu": {2**20: 32, 2**23: 64}, "cuda": {2**20: 32}}
_SPAN_UNDER = 1500  # rows; the Gram matrix of more would cost more than the span saves
_BLOCK_ROWS = {"cpu": 16384, "cuda": 65536}
_CACHED_VALUES = 2**21  # in a block that a CPU's library multiplies twice
# Values in a batch: enough to hide Python's overhead on a CPU, and to fill a GPU.
_BATCH_VALUES = {"cpu": 11_000_000, "cuda": 500_000_000}
_BATCH_MATRICES = {"cpu": 32, "cuda": 256}


@dataclass(frozen=True)
class Shape:
    """The size of one matrix."""

    n_train: int
    n_val: int
    n_test: int
    width: int
    n_classes: int
    stored_bytes: int  # of one value
    chunk_rows: int
    columns: int = 1  # problems that share it
    folds: int = 1  # of them, for each label of each probe
    judged_lines: int = 1  # values that are kept of each column, to score a held-out row

    @property
    def n_rows(self) -> int:
        return self.n_train + self.n_val + self.n_test

    @property
    def lines(self) -> int:
        return self.columns * self.n_classes


@dataclass(frozen=True)
class MemoryPlan:
    block_rows: int
    keep_stored: bool  # whether the layer stays on the device as it is stored
    logit_bytes: int
    spare_bytes: int  # for standardised blocks
    max_rank: int
    in_span: bool
    own_rank: int
    host_bytes: int = 0  # for rows on their way to a GPU
    disk_bytes: int = 0  # for the blocks that find no memory


def batch_size(shape: Shape, device_type: str) -> int:
    """In matrices."""
    values = shape.n_train * (shape.width + 8 * shape.lines) + 16 * shape.width * shape.lines
    return max(1, min(_BATCH_MATRICES[device_type], _BATCH_VALUES[device_type] // values))


def _best_block_rows(shape: Shape, options: SolverOptions, device_type: str) -> int:
    if device_type == "cuda" or (isinstance(options, LogisticOptions) and options.precision != "bfloat16"):
        return _BLOCK_ROWS[device_type]
    return min(2560, max(1024, _CACHED_VALUES // shape.width))


def _basis_bytes(shape: Shape, rank: int) -> int:
    """The basis while it is found, and its part of the descent's lines."""
    return 4 * min(rank, aligned(shape.width)) * (7 * aligned(shape.width) + (2 * HISTORY + 6) * shape.lines)


def _span_bytes(shape: Shape, options: SolverOptions) -> int:
    """0 where it is not worth while."""
    worth = isinstance(options, LogisticOptions) and aligned(shape.n_train) < min(
        aligned(shape.width), _SPAN_UNDER
    )
    return worth * shape.n_train * (12 * shape.width + 24 * shape.n_train + 8 * shape.n_val)


def _own_rank(shape: Shape, options: SolverOptions, device_type: str) -> int:
    if not (isinstance(options, LogisticOptions) and 2 < shape.n_classes <= shape.n_train / 20):
        return 0
    values = shape.n_train * min(shape.width, shape.n_train)
    return max((rank for least, rank in _OWN_RANKS[device_type].items() if values >= least), default=0)


def _own_bytes(shape: Shape, rank: int) -> int:
    return 4 * rank * (shape.n_train * (1 + shape.columns) + 6 * rank * shape.lines)


def _state_bytes(shape: Shape, options: SolverOptions) -> int:
    weights = 4 * shape.lines * (aligned(shape.width) + BIAS)
    if isinstance(options, RidgeOptions):
        return 40 * min(shape.n_train, shape.width) * shape.width + 12 * weights
    if isinstance(options, NeighborOptions):
        return 0
    if isinstance(options, AdamWOptions):
        return 10 * weights + aligned(min(options.batch_size, shape.n_train)) * _row_bytes(shape, options)
    return (2 * HISTORY + 18) * weights + _basis_bytes(shape, FIRST_RANK)


def _row_bytes(shape: Shape, options: SolverOptions) -> int:
    """The temporaries of one row of a block, on its way from the cache through a solver."""
    copies = 2 if isinstance(options, LogisticOptions) else 5
    return (4 * copies + 2 * shape.stored_bytes) * aligned(shape.width) + 32 * shape.lines + 64


def _fixed_bytes(shape: Shape, options: SolverOptions, matrices: int) -> int:
    chunks = 5 * min(shape.chunk_rows, shape.n_train) * shape.width * shape.stored_bytes
    indices = (40 + 56 * shape.columns) * shape.n_rows
    penalties = len(options.grid or WIDEST_GRID) if isinstance(options, RidgeOptions) else 1
    judged = (
        8 * penalties * shape.judged_lines * shape.columns * (shape.n_val or shape.n_train) // shape.folds
    )
    tested = 4 * shape.n_test * shape.lines // shape.folds
    # The scorer makes three copies of one probe's outputs.
    return chunks + 3 * tested + matrices * (indices + judged + tested + _state_bytes(shape, options))


def _stored_bytes(shape: Shape, rows: int) -> int:
    scales = 8 * (rows // shape.chunk_rows + 2) if shape.stored_bytes == 1 else 0
    return shape.width * (rows * shape.stored_bytes + scales)


def comfortable_bytes(shape: Shape, options: SolverOptions, matrices: int, device_type: str) -> int:
    """A budget under which nothing is streamed, the stored rows aside."""
    block = min(shape.n_rows, _best_block_rows(shape, options, device_type)) * _row_bytes(shape, options)
    kept = (shape.n_rows + 4 * ALIGN) * 4 * (aligned(shape.width) + shape.lines)
    own = _own_bytes(shape, _own_rank(shape, options, device_type))
    extras = 2 * (_span_bytes(shape, options) + own) + _basis_bytes(shape, 1024)
    return _fixed_bytes(shape, options, matrices) + matrices * (3 * block + (kept + extras) * 3 // 2)


def least_bytes(shape: Shape, options: SolverOptions) -> int:
    """The budget of one matrix that is streamed in the smallest blocks."""
    return _fixed_bytes(shape, options, 1) + ALIGN * _row_bytes(shape, options)


def check_budget(budget: int, problems: Iterable[tuple[Shape, SolverOptions]], given: bool) -> None:
    """Refuse a budget that some problem exceeds even when streamed."""
    least, shape = max(
        ((least_bytes(*problem), problem[0]) for problem in problems), key=lambda pair: pair[0]
    )
    if budget < least:
        needed = format_size(1.01 * least).replace(" ", "")
        raise InputError(
            f"A memory budget of {format_size(budget)} is too small for {shape.width:,} features and "
            f"{shape.n_classes:,} classes, even streamed. "
            + (f"Give --memory {needed} or more for each worker." if given else f"It needs {needed} free.")
        )


def plan_memory(
    shape: Shape,
    options: SolverOptions,
    matrices: int,
    device_type: str,
    budget: int,
    *,
    stored_rows: int,
    working_bytes: int,
) -> MemoryPlan:
    """`stored_rows` counts all layers that are read together; `working_bytes` is per standardised value."""
    fixed, row = _fixed_bytes(shape, options, matrices), matrices * _row_bytes(shape, options)
    spare = budget - fixed
    block_rows = max(
        ALIGN, min(_best_block_rows(shape, options, device_type), spare // 3 // row) // ALIGN * ALIGN
    )
    used_rows = min(block_rows, max(shape.n_train, shape.n_val, shape.n_test))
    if isinstance(options, NeighborOptions):  # it compares block with block
        used_rows = min(used_rows, max(ALIGN, isqrt(spare // 4 // (12 * matrices))))
        block_rows = used_rows
        spare -= 12 * matrices * used_rows**2
    spare = max(0, spare - used_rows * row)

    own_rank = _own_rank(shape, options, device_type)
    extras = matrices * _span_bytes(shape, options), matrices * _own_bytes(shape, own_rank)
    in_span, own = (0 < size <= spare // 3 for size in extras)
    spare -= in_span * extras[0] + own * extras[1]
    more_rank = spare // 4 // (matrices * _basis_bytes(shape, 1)) // ALIGN * ALIGN
    max_rank = min(aligned(shape.width), FIRST_RANK + more_rank * isinstance(options, LogisticOptions))
    spare -= matrices * (_basis_bytes(shape, max_rank) - _basis_bytes(shape, FIRST_RANK))
    padded_rows = shape.n_train + shape.n_val + ALIGN * 2 * (shape.n_train // block_rows + 2)
    logit_bytes = min(4 * matrices * padded_rows * shape.lines, spare // 2) * (working_bytes < 4)
    spare -= logit_bytes

    # Standardised blocks serve every iteration, so they come first, unless only the stored form fits whole.
    stored = _stored_bytes(shape, stored_rows)
    working = matrices * padded_rows * aligned(shape.width) * working_bytes
    if keep_stored := stored + working <= spare or stored <= spare < working:
        spare -= stored
    return MemoryPlan(block_rows, keep_stored, logit_bytes, spare, max_rank, in_span, own * own_rank)

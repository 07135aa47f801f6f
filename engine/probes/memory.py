"""How a memory budget is spent: the solver's state first, then a block of rows, then whatever can be kept."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import isqrt

from tunnelprobe.errors import InputError
from tunnelprobe.probes.options import AdamWOptions, NeighborOptions, RidgeOptions, SolverOptions
from tunnelprobe.sizes import format_size

FIRST_RANK = 128  # of the logistic solver's eigenbasis
_FEWEST_BLOCK_ROWS = 64
# On a CPU a block should stay in the processor's cache between its two products.

_BLOCK_VALUES = {"cpu": 2**21, "cuda": 2**40}
_BLOCK_ROWS = {"cpu": 2560, "cuda": 65536}
# Values in a batch: enough to hide Python's overhead on a CPU, and to fill a GPU.
_BATCH_VALUES = {"cpu": 11_000_000, "cuda": 500_000_000}
_BATCH_PROBLEMS = {"cpu": 32, "cuda": 256}


@dataclass(frozen=True)
class Shape:
    """The size of one problem."""

    n_train: int
    n_other: int  # val and test rows
    width: int
    n_classes: int
    stored_bytes: int  # of one value
    chunk_rows: int


@dataclass(frozen=True)
class MemoryPlan:
    block_rows: int
    keep_stored: bool  # whether the layer stays on the device as it is stored
    logit_bytes: int
    spare_bytes: int  # for standardised blocks
    max_rank: int
    host_bytes: int = 0  # for rows on their way to a GPU
    disk_bytes: int = 0  # for the blocks that find no memory


def batch_size(shape: Shape, device_type: str) -> int:
    values = shape.n_train * (shape.width + 8 * shape.n_classes) + 16 * shape.width * shape.n_classes
    return max(1, min(_BATCH_PROBLEMS[device_type], _BATCH_VALUES[device_type] // values))


def _best_block_rows(shape: Shape, device_type: str) -> int:
    return min(_BLOCK_ROWS[device_type], max(1024, _BLOCK_VALUES[device_type] // shape.width))


def _basis_bytes(shape: Shape, rank: int) -> int:
    return 24 * shape.width * min(rank, shape.width)


def _state_bytes(shape: Shape, options: SolverOptions) -> int:
    weights = 4 * shape.n_classes * (shape.width + 1)
    if isinstance(options, RidgeOptions):
        return 40 * min(shape.n_train, shape.width) * shape.width + 12 * weights
    if isinstance(options, NeighborOptions):
        return 0
    if isinstance(options, AdamWOptions):
        return 8 * weights + min(options.batch_size, shape.n_train) * _row_bytes(shape)
    return 38 * weights + _basis_bytes(shape, FIRST_RANK)


def _row_bytes(shape: Shape) -> int:
    """The temporaries of one row of a block, on its way from the cache through a solver."""
    return (20 + 2 * shape.stored_bytes) * shape.width + 32 * shape.n_classes + 64


def _fixed_bytes(shape: Shape, options: SolverOptions, problems: int) -> int:
    chunks = 5 * min(shape.chunk_rows, shape.n_train) * shape.width * shape.stored_bytes
    indices = 64 * (shape.n_train + shape.n_other)
    return chunks + problems * (indices + _state_bytes(shape, options))


def _stored_bytes(shape: Shape, rows: int) -> int:
    scales = 8 * (rows // shape.chunk_rows + 2) if shape.stored_bytes == 1 else 0
    return shape.width * (rows * shape.stored_bytes + scales)


def comfortable_bytes(shape: Shape, options: SolverOptions, problems: int, device_type: str) -> int:
    """A budget under which nothing is streamed."""
    rows = shape.n_train + shape.n_other
    block = min(rows, _best_block_rows(shape, device_type)) * _row_bytes(shape)
    copies = (1 if problems == 1 else 2) * rows * 4 * (shape.width + shape.n_classes)
    each = 2 * block + copies + _stored_bytes(shape, rows) + _basis_bytes(shape, 8 * FIRST_RANK)
    return _fixed_bytes(shape, options, problems) + problems * each * 4 // 3


def check_budget(budget: int, problems: Iterable[tuple[Shape, SolverOptions]]) -> None:
    """Refuse a budget that some problem exceeds even when streamed."""
    needs = {
        _fixed_bytes(shape, one, 1) + _FEWEST_BLOCK_ROWS * _row_bytes(shape): shape for shape, one in problems
    }
    if budget < (least := max(needs)):
        raise InputError(
            f"A memory budget of {format_size(budget)} is too small for {needs[least].width:,} features and "
            f"{needs[least].n_classes:,} classes, even streamed. "
            f"Give --memory {format_size(1.01 * least).replace(' ', '')} or more for each worker."
        )


def plan_memory(
    shape: Shape,
    options: SolverOptions,
    problems: int,
    device_type: str,
    budget: int,
    *,
    stored_rows: int,
    working_bytes: int,
) -> MemoryPlan:
    """`stored_rows` counts all layers that are read together; `working_bytes` is per standardised value."""
    fixed, row = _fixed_bytes(shape, options, problems), problems * _row_bytes(shape)
    spare = budget - fixed
    block_rows = max(_FEWEST_BLOCK_ROWS, min(_best_block_rows(shape, device_type), spare // 3 // row))
    used_rows = min(block_rows, max(shape.n_train, shape.n_other))
    if isinstance(options, NeighborOptions):  # it compares block with block
        used_rows = min(used_rows, max(_FEWEST_BLOCK_ROWS, isqrt(spare // 4 // (12 * problems))))
        block_rows = used_rows
        spare -= 12 * problems * used_rows**2
    spare = max(0, spare - used_rows * row)

    max_rank = min(shape.width, FIRST_RANK + spare // 8 // (problems * _basis_bytes(shape, 1)))
    spare -= problems * (_basis_bytes(shape, max_rank) - _basis_bytes(shape, FIRST_RANK))
    logit_bytes = min(4 * problems * shape.n_train * shape.n_classes, spare // 2)
    spare -= logit_bytes

    # Standardised blocks serve every iteration, so they come first, unless only the stored form fits whole.
    copies = 1 if problems == 1 else 2  # dropping finished problems copies the rest
    stored = _stored_bytes(shape, stored_rows)
    working = copies * problems * (shape.n_train + shape.n_other) * shape.width * working_bytes
    if keep_stored := stored + working <= spare or stored <= spare < working:
        spare -= stored
    return MemoryPlan(block_rows, keep_stored, logit_bytes, spare // copies, max_rank)

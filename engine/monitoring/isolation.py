"""Running a model in the midst of its training, which then goes on bit for bit as it would have."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn


def is_first_rank() -> bool:
    distributed = torch.distributed
    return not (distributed.is_available() and distributed.is_initialized()) or distributed.get_rank() == 0


def from_first_rank(numbers: dict[str, float]) -> dict[str, float]:
    """Return the first rank's numbers on every rank. All ranks must call it."""
    shared = [numbers]
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        torch.distributed.broadcast_object_list(shared, src=0)
    return shared[0]


def is_sharded(module: nn.Module) -> bool:
    """Whether its weights are spread over processes, as FSDP and DeepSpeed's stage 3 do."""
    return any(
        hasattr(one, "device_mesh") or hasattr(one, "ds_id") or hasattr(one, "_fsdp_flattened")
        for one in module.parameters()
    )


@contextmanager
def undisturbed(module: nn.Module) -> Iterator[None]:
    """What `borrowed` leaves open: a pass may draw random numbers, or write to buffers and attributes.

    A module with a `train` method of its own, such as loralib's, may also write to its weights there.
    """
    parts = list(module.modules())
    tables = [one for part in parts for one in (vars(part), *vars(part).values()) if type(one) is dict]
    contents = [dict(table) for table in tables]
    rewriting = (part for part in parts if type(part).train is not nn.Module.train)
    exposed = [*module.buffers(), *(one for part in rewriting for one in part.parameters(recurse=False))]
    originals = [(tensor, tensor.data) for tensor in exposed]
    gpus = {one.device for one in module.parameters() if one.is_cuda}
    python, numpy, strictness = random.getstate(), np.random.get_state(), torch.get_deterministic_debug_mode()
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.compiler.set_stance("force_eager"),  # of parts that were compiled by themselves
        torch.random.fork_rng(gpus),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
    ):
        try:
            torch.set_deterministic_debug_mode("default")  # the solvers use operators that it refuses
            for tensor, data in originals:
                tensor.data = data.clone()
            for own in map(vars, parts):
                if "_original_forward" in own:  # accelerate has put its own autocast around it
                    own["forward"] = own["_original_forward"]
            yield
        finally:
            for tensor, data in originals:
                tensor.data = data
            for table, before in zip(tables, contents, strict=True):
                table.update(before)
                for name in table.keys() - before.keys():
                    del table[name]
            random.setstate(python)
            np.random.set_state(numpy)
            torch.set_deterministic_debug_mode(strictness)
            torch.clear_autocast_cache()  # casts made without gradients would be reused by training

"""A simulated `cuda:0`, on which the product's CUDA branches run unchanged: `pytest -m gpu --simulate-gpu`.

A device tensor is a CPU tensor whose storage is marked. The simulator raises where CUDA would, and counts
launches, synchronisations and bytes. All work happens at once and in order, so it shows neither speed nor a
race between streams. Kernels are the CPU build's, and random numbers come from the host's generator.
"""

import os

from simulated_cuda import cupy_stand_in, dali_stand_in, placement, runtime
from simulated_cuda.device import gpu

__all__ = ["gpu", "install"]


def install():
    """Put the device in this process for good, in this thread and in every one started later."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a real one would be reached by whatever is not imitated
    runtime.install()
    cupy_stand_in.install()
    dali_stand_in.install()
    placement.install()

"""Starting a local Dask worker on its own GPU. Import this only once Dask is known to be installed."""

import asyncio
import os
from typing import Any

import distributed

_GPUS = "CUDA_VISIBLE_DEVICES"


class GpuNanny(distributed.Nanny):
    """Dask sets a worker's `env` only after it has imported the user's script, which may start CUDA.

    So the process is born with its GPU. It inherits our environment, which nannies that share `turn` lend
    one at a time.
    """

    def __init__(self, *arguments: Any, turn: asyncio.Lock, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._turn = turn

    async def instantiate(self) -> distributed.Status:
        if _GPUS not in self.env:
            return await super().instantiate()
        async with self._turn:
            ours = os.environ.get(_GPUS)
            os.environ[_GPUS] = self.env[_GPUS]
            try:
                starting = asyncio.ensure_future(super().instantiate())
                while not self.pid and not starting.done():  # its imports need not hold up the next
                    await asyncio.sleep(0.01)
            finally:
                del os.environ[_GPUS]
                os.environ.update({} if ours is None else {_GPUS: ours})
        return await starting

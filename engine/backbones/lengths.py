"""Rows of many lengths, run in batches of like length, so that no row's features depend on the others."""

import gc
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor

from tunnelprobe.backbones.backbone import Backbone
from tunnelprobe.backbones.lanes import Run, RunAll
from tunnelprobe.data.encoder import Extent, Inputs
from tunnelprobe.errors import Flag, InputError

_log = logging.getLogger(__name__)

_BUDGET = {"cpu": 2048, "cuda": 32768}  # positions under way at once, padding included
_PASS_COST = {"cpu": 64, "cuda": 4096}  # what one more pass costs, as positions
_TOLERANCE = 1e-4  # of a row's norm; float32 rounding stays under a tenth of it


class ByLength:
    """Wraps a pass. `exact` is the same pass in float32, on which the model is tried.

    `in_pairs` runs batches two at a time, so each has half the budget.
    """

    def __init__(
        self,
        run: Run,
        exact: Run,
        backbone: Backbone,
        device: torch.device,
        most_rows: int | None,
        in_pairs: RunAll | None = None,
    ) -> None:
        self._run, self._exact, self._backbone, self._device = run, exact, backbone, device
        self._most_rows, self._in_pairs = most_rows, in_pairs
        self._budget = _BUDGET[device.type] // (2 if in_pairs else 1)

    def __call__(self, inputs: Inputs) -> dict[str, Tensor]:
        inputs = inputs.mapped(lambda tensor: tensor.to(self._device))
        if inputs.extents is None:
            return self._run(inputs)
        while True:
            batches = self._largest_first(inputs.extents)
            with suppress(torch.OutOfMemoryError):
                found = self._run_all([inputs.take(rows) for rows in batches])
                back = torch.tensor([row for rows in batches for row in rows]).argsort().to(self._device)
                return {name: torch.cat([one[name] for one in found])[back] for name in found[0]}
            self._halve(batches)

    def _run_all(self, batches: list[Inputs]) -> list[dict[str, Tensor]]:
        """A row that is over the budget runs alone."""
        alone = sum(_positions(one.extents or ()) > self._budget for one in batches)
        if self._in_pairs is None or len(batches) - alone < 2:
            return list(map(self._run, batches))
        return [*map(self._run, batches[:alone]), *self._in_pairs(batches[alone:])]

    def _largest_first(self, extents: Sequence[Extent]) -> list[list[int]]:
        """Later passes then reuse its memory, and two that run side by side end close together."""
        return sorted(self._batches(extents), key=lambda rows: -_positions([extents[row] for row in rows]))

    def _batches(self, extents: Sequence[Extent]) -> Iterator[list[int]]:
        order = sorted(range(len(extents)), key=lambda row: -extents[row].length)
        runs = [list(rows) for _, rows in groupby(order, lambda row: extents[row].length)]
        if len(runs) > 1 and self._takes_padding:
            runs = list(self._joined(runs, extents))
        for rows in runs:
            most = min(self._most_rows or len(rows), max(1, self._budget // extents[rows[0]].positions))
            if len(rows) > 1 and most > 1 and not self._takes_batches:
                most = 1
            count = -(-len(rows) // most)
            yield from (rows[len(rows) * n // count : len(rows) * (n + 1) // count] for n in range(count))

    def _joined(self, runs: list[list[int]], extents: Sequence[Extent]) -> Iterator[list[int]]:
        """Rows join longer ones while the padding costs less than a pass of their own."""
        batch, waste = runs[0], 0
        for rows in runs[1:]:
            longest = extents[batch[0]].positions
            waste += len(rows) * (longest - extents[rows[0]].positions)
            if waste > _PASS_COST[self._device.type] or (len(batch) + len(rows)) * longest > self._budget:
                yield batch
                batch, waste = rows, 0
            else:
                batch = batch + rows
        yield batch

    @cached_property
    def _takes_padding(self) -> bool:
        if self._agrees(self._backbone.encoder.example(3)):
            return True
        nouns = self._backbone.encoder.modality.nouns
        _log.info(
            "Padding changes the features of %s, so only %s of one length share a batch.",
            self._backbone.spec,
            nouns,
        )
        return False

    @cached_property
    def _takes_batches(self) -> bool:
        example = self._backbone.encoder.example(2)
        assert example.extents is not None
        shorter = (example.extents[1],) * 2  # the first row is cut to the second's length
        return self._agrees(Inputs.of_sequences(example.arguments, example.names, shorter))

    def _agrees(self, inputs: Inputs) -> bool:
        """Whether rows give together what each gives alone."""
        inputs, rows = inputs.mapped(lambda one: one.to(self._device)), list(range(len(inputs)))
        alone = [self._exact(inputs.take([row])) for row in rows]
        try:
            together = self._exact(inputs.take(rows))
        except torch.OutOfMemoryError:
            raise
        except (InputError, RuntimeError, ValueError, IndexError):
            return False
        return all(
            (together[name][row] - own[0]).norm() <= _TOLERANCE * own.norm()
            for row, features in zip(rows, alone, strict=True)
            for name, own in features.items()
        )

    def _halve(self, failed: list[list[int]]) -> None:
        if max(map(len, failed)) == 1:
            raise InputError(
                f"{self._device} has too little memory for one {self._backbone.encoder.modality.noun}. Free "
                "some, or use a smaller ", Flag("max_length"), ", ", Flag("precision"), " float16 or ",
                Flag("device"), " cpu.",
            )  # fmt: skip
        self._budget //= 2
        gc.collect()  # the failed pass's activations may hang in its traceback's cycles
        torch.cuda.empty_cache()
        _log.info("%s ran out of memory. Going on with batches of %d positions.", self._device, self._budget)


def _positions(batch: Sequence[Extent]) -> int:
    return len(batch) * max(one.positions for one in batch)

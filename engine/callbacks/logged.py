"""What the callbacks share: a monitor that is made once the model is known, and the numbers to log."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from tunnelprobe.analysis.recipes import recipe_text, varying
from tunnelprobe.errors import Flag, InputError, suggest
from tunnelprobe.files import PathLike
from tunnelprobe.kinds import COUNT
from tunnelprobe.monitoring.monitor import Monitor

_LOGGED = ("chosen_layer", "chosen_score", "last_score", "gain", "retained")


class LoggedMonitor:
    """`module` is the path of the backbone in the model, such as "encoder"; by default it is the whole.

    `every` is the optimiser's steps from one probing to the next; by default each epoch's end is probed.
    The other arguments are those of `Monitor`.
    """

    def __init__(
        self,
        data: Mapping[str, Any],
        out: PathLike,
        *,
        module: str = "",
        every: int | None = None,
        **options: Any,
    ) -> None:
        self.every = None if every is None else COUNT.check("every", every)
        self._module, self._arguments, self._options = module, (data, out), options
        self._monitor: Monitor | None = None
        self._last: int | None = None

    def start(self, model: nn.Module, step: int) -> None:
        """The step that a run resumes from was probed before, if it was due."""
        if self._module not in (paths := dict(model.named_modules(remove_duplicate=False))):
            raise InputError(
                Flag("module"), f" {self._module} is not in the model. {suggest(self._module, paths)}"
            )
        self._monitor = Monitor(paths[self._module], *self._arguments, **self._options)
        self._last = step or None

    def is_due(self, step: int) -> bool:
        return self.every is not None and step % self.every == 0

    def numbers(self, step: int) -> dict[str, float]:
        """Probe a step, unless that was done. The names are tunnelprobe/DATASET/METRIC."""
        if self._monitor is None or step == self._last:
            return {}
        self._last, table = step, self._monitor.probe(step)
        if table.is_empty() or not table["chosen_score"].count():
            return {}
        found: dict[str, float] = {}
        names = varying(table)
        for row in table.iter_rows(named=True):
            place = "/".join(filter(None, ["tunnelprobe", row["dataset"], recipe_text(row, names)]))
            values = {name: row[name] for name in _LOGGED} | {"tunnel": row["verdict"] == "tunnel"}
            found |= {f"{place}/{name}": float(value) for name, value in values.items() if value is not None}
        return found

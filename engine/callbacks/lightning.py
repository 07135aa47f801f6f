"""A monitor for Lightning's Trainer."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from tunnelprobe.callbacks.logged import LoggedMonitor
from tunnelprobe.extras import require

# Lightning ships under two names, and each one's Trainer takes only its own kind of callback.
_KINDS = [require("lightning", "This callback").Callback]
_KINDS += [import_module("lightning.pytorch").Callback] if find_spec("lightning") else []


class MonitorCallback(LoggedMonitor, *_KINDS):  # type: ignore[misc]
    """Probes before training, as it goes and at its end, at `global_step`, for the trainer's loggers."""

    def _log(self, trainer: Any) -> None:
        if numbers := self.numbers(trainer.global_step):
            for logger in trainer.loggers:
                logger.log_metrics(numbers, step=trainer.global_step)

    def on_train_start(self, trainer: Any, model: Any) -> None:
        self.start(model, trainer.global_step)
        self._log(trainer)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self.is_due(trainer.global_step):
            self._log(trainer)

    def on_train_epoch_end(self, trainer: Any, model: Any) -> None:
        if self.every is None:
            self._log(trainer)

    def on_train_end(self, trainer: Any, model: Any) -> None:
        self._log(trainer)

"""A monitor for Lightning's Trainer."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from tunnelprobe.callbacks.logged import LoggedMonitor
from tunnelprobe.extras import require

# Lightning ships under two names, and each one's Trainer takes only its own kind of callback.
_KINDS = [require("lightning", "This callback").Callback]
_KINDS += [import_module("lightning.pytorch").Callback] if find_spec("lightning") else []


class MonitorCallback(LoggedMonitor, *_KINDS):  # type: ignore[misc]
    """Probes before training, as it goes and at its end, at `global_step`, for the trainer's loggers.

    The numbers are also `callback_metrics`. If early stopping, a checkpoint or a scheduler monitors one, the
    model is probed before each validation and at each epoch's end too, so that none judges an old number.
    """

    def _log(self, trainer: Any) -> None:
        if numbers := self.numbers(trainer.global_step):
            trainer.callback_metrics.update({name: torch.tensor(value) for name, value in numbers.items()})
            for logger in trainer.loggers:
                logger.log_metrics(numbers, step=trainer.global_step)

    def on_train_start(self, trainer: Any, model: Any) -> None:
        watchers = [*trainer.callbacks, *trainer.lr_scheduler_configs]
        self.start(model, trainer.global_step, [getattr(watcher, "monitor", None) for watcher in watchers])
        self._log(trainer)

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if self.is_due(trainer.global_step):
            self._log(trainer)

    def on_validation_start(self, trainer: Any, model: Any) -> None:
        if self._is_watched and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._log(trainer)

    def on_train_epoch_end(self, trainer: Any, model: Any) -> None:
        if self.every is None or self._is_watched:
            self._log(trainer)

    def on_train_end(self, trainer: Any, model: Any) -> None:
        self._log(trainer)

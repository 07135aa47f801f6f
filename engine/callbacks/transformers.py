"""A monitor for transformers' Trainer."""

from collections.abc import Mapping
from typing import Any

from tunnelprobe.callbacks.logged import LoggedMonitor
from tunnelprobe.extras import require
from tunnelprobe.files import PathLike

_CALLBACK = require("hf", "This callback").TrainerCallback


class MonitorCallback(LoggedMonitor, _CALLBACK):  # type: ignore[misc, valid-type]
    """Probes before training and as it goes, at `global_step`, and logs through the `trainer`.

    It takes the trainer since a callback cannot otherwise reach its loggers. If `metric_for_best_model` names
    one of the numbers, the model is probed at each evaluation too, and the numbers join its metrics.
    """

    def __init__(self, trainer: Any, data: Mapping[str, Any], out: PathLike, **options: Any) -> None:
        super().__init__(data, out, **options)
        self._trainer = trainer

    def _log(self, state: Any, control: Any) -> None:
        if numbers := self.numbers(state.global_step):
            due = control.should_log  # `log` clears it, and the trainer would skip its loss
            self._trainer.log(numbers)
            control.should_log = due

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: Any, **_: Any) -> None:
        self.start(model, state.global_step, [args.metric_for_best_model])
        handler = self._trainer.callback_handler
        others = [callback for callback in handler.callbacks if callback is not self]
        # Go first if the others need the numbers, and otherwise last, to see whether one stops the run.
        handler.callbacks = [self, *others] if self._is_watched else [*others, self]
        self._log(state, control)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.is_due(state.global_step):
            self._log(state, control)

    # At the end of training the model may be an earlier, better one, so the last epoch's end stands for it.
    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.every is None or control.should_training_stop:
            self._log(state, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, *, metrics: Any, **_: Any) -> None:
        if self._is_watched or control.should_training_stop:  # early stopping decides after the epoch's end
            self._log(state, control)
        if self._is_watched:
            metrics.update({f"eval_{name}": value for name, value in self._latest.items()})

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_watched = False  # a later evaluation may be of other weights

"""`train --monitor`: a `Monitor` on the network in training, with an epoch as its step."""

from collections.abc import Callable, Mapping
from typing import Any

from tunnelprobe.backbones.backbone import Backbone
from tunnelprobe.backbones.trained import Variables
from tunnelprobe.data.dataset import ImageDataset
from tunnelprobe.data.groups import NONE
from tunnelprobe.data.image_encoder import ImageEncoder
from tunnelprobe.data.sources import open_datasets
from tunnelprobe.data.splitting import thinned
from tunnelprobe.monitoring.monitor import Monitor
from tunnelprobe.training.epochs import Trainer
from tunnelprobe.training.options import TrainOptions


def watcher(
    trainer: Trainer, dataset: ImageDataset, variables: Variables, options: TrainOptions
) -> Callable[[], None]:
    """A function that probes the network if its epoch is due: the first and the last always are."""
    if not options.monitor:
        return lambda: None
    recipe, seed = trainer.recipe, options.data_seed
    given: dict[str, Any] = {"id": "id", "protocol": options.protocol, "overwrite": options.overwrite}
    given["resume"] = bool(trainer.history)
    given |= options.monitor_options or {}
    datasets = {given["id"]: dataset} | _open_monitored(options.monitor, options)
    if all(one.classes for one in datasets.values()) and not given.keys() & {"target", "targets"}:
        given.setdefault("task", "classes")  # as the network is trained, even if the labels are numbers
    backbone = Backbone(
        trainer.module,
        options.model,
        ImageEncoder.of_model(recipe.preprocessing),
        "",
        variables,
        weights_origin="those in training",
    )
    data = {str(name): thinned(one, options.monitor_rows, seed) for name, one in datasets.items()}
    monitor = Monitor(backbone, data, options.out, **given)

    def watch() -> None:
        epoch = len(trainer.history)
        if epoch % options.monitor_every == 0 or epoch == recipe.epochs:
            monitor.probe(epoch)

    return watch


def _open_monitored(sources: Mapping[str, Any], options: TrainOptions) -> dict[str, ImageDataset]:
    """Of the options for `data`, those that settle a doubt and name no column hold for these too."""
    return open_datasets(
        sources,
        seed=options.data_seed,
        protocol=options.protocol,
        missing=options.missing,
        group=NONE if options.group == NONE else None,
    )

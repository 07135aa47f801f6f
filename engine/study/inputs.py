"""The datasets and models that a study names, opened and measured before any work."""

import importlib.util
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch

from tunnelprobe.backbones.layers import plan_layers
from tunnelprobe.backbones.loading import load_backbone
from tunnelprobe.backbones.trained import RECORD, read_record
from tunnelprobe.errors import InputError, warn
from tunnelprobe.identity import identity
from tunnelprobe.study.description import HUBS, Dataset, Study, StudyBackbone
from tunnelprobe.study.jobs import open_images
from tunnelprobe.study.keys import Table, at_key
from tunnelprobe.training.recipe import make_recipe
from tunnelprobe.training.run import dataset_stamp, paper_variables


@dataclass(frozen=True)
class DataFacts:
    """In a dry run the data may be absent. Then only `n_images` is known, if the study file gives it."""

    n_images: int | None
    stamp: str | None = None
    n_classes: int | None = None
    n_train: int | None = None


class Inputs:
    def __init__(self, study: Study, *, dry_run: bool) -> None:
        self._study, self._dry_run = study, dry_run
        self._absent: list[str] = []
        self._widths: dict[str, list[int]] = {}
        self._parameters: dict[object, int] = {}
        used = {name for backbone in study.backbones for name in backbone.datasets}
        self.data = {name: self._open(dataset) for name, dataset in study.datasets.items() if name in used}
        self.model_stamps = {backbone.name: self._stamp(backbone) for backbone in study.backbones}
        if absent := list(dict.fromkeys(self._absent)):
            more = f" and {len(absent) - 3} more" if len(absent) > 3 else ""
            message = f"A real run needs what is not here: {', '.join(absent[:3])}{more}."
            warn(message)

    def _open(self, dataset: Dataset) -> DataFacts:
        if self._dry_run and Path(dataset.source).is_absolute() and not Path(dataset.source).exists():
            self._absent.append(dataset.source)
            return DataFacts(dataset.images)
        with at_key(f"datasets.{dataset.name}"):
            images = open_images(dataset, self._study.protocol)
        n_images, n_train = sum(map(len, images.splits.values())), len(images.splits["train"])
        return DataFacts(n_images, dataset_stamp(images), len(images.classes), n_train)

    def _stamp(self, backbone: StudyBackbone) -> list[object]:
        """A token that changes with the model's files, but not with the place of the study's folder."""
        files = {"weights": backbone.weights, "model": _model_file(backbone.model)}
        stamps: list[object] = [backbone.model.rpartition(":")[2] if files["model"] else backbone.model]
        if files["model"] and files["model"].endswith(RECORD):
            stamps = []
        for key, file in files.items():
            if file is None:
                continue
            if not Path(file).exists():
                if not self._dry_run:
                    raise InputError(f"{backbone.key}.{key}: {file} does not exist. Check the path.")
                self._absent.append(file)
                continue
            parts = sorted(Path(file).rglob("*")) if Path(file).is_dir() else [Path(file)]
            stamps += [(part.name, part.stat().st_size, part.stat().st_mtime_ns) for part in parts]
        return stamps

    def widths(self, backbone: StudyBackbone) -> list[int] | None:
        """Each layer's width, from a trial pass that also checks the model, the layers and the pooling.

        None if a dry run lacks the model. Random weights stand in wherever that saves a download.
        """
        model, options, weights = backbone.model, backbone.extract, backbone.weights
        if _model_file(model) in self._absent:
            return None
        size = options.get("size")
        if backbone.train is not None:
            recipe = make_recipe(model, **backbone.train)
            shape = {name: value for name, value in identity(recipe.architecture).items() if name != "kind"}
            model += "".join(f",{name}={value}" for name, value in shape.items())
            size = size or recipe.preprocessing.size
        from_hub = model.partition(":")[0] in HUBS and weights is None
        stand_in = from_hub or weights in self._absent
        chosen = {name: options[name] for name in ("layers", "pool", "layout") if name in options}
        trial = repr((model, weights, size, options.get("crop_pct"), chosen))
        if trial not in self._widths:
            with at_key(backbone.key):
                loaded = load_backbone(
                    model,
                    weights=None if stand_in else weights,
                    random_init=stand_in or backbone.random_init,
                    size=size,
                    crop_pct=options.get("crop_pct"),
                    protocol=self._study.protocol,
                )
                plan = plan_layers(loaded, protocol=self._study.protocol, **chosen)
            self._widths[trial] = [layer.width for layer in plan.layers]
        return self._widths[trial]

    def parameters(self, backbone: StudyBackbone) -> int:
        """Of a backbone that the study trains."""
        architecture = make_recipe(backbone.model, **backbone.train or {}).architecture
        n_classes = self.data[backbone.datasets[0]].n_classes or 100
        if (architecture, n_classes) not in self._parameters:
            with torch.device("meta"):
                count = sum(parameter.numel() for parameter in architecture.build(n_classes).parameters())
            self._parameters[architecture, n_classes] = count
        return self._parameters[architecture, n_classes]

    def variables(self, backbone: StudyBackbone) -> Table:
        """The variables that a backbone's rows will have. Those that count absent data are placeholders."""
        own: Table = {}
        if backbone.train is not None:
            data, recipe = self.data[backbone.datasets[0]], make_recipe(backbone.model, **backbone.train)
            own = paper_variables(recipe, data.n_classes or 0, data.n_train or 1, self.parameters(backbone))
        elif (Path(backbone.model) / RECORD).is_file():
            own = read_record(backbone.model)["variables"]
        return own | backbone.variables

    @property
    def complete(self) -> bool:
        return not self._absent


def _model_file(model: str) -> str | None:
    """The file that defines a user's own model: a factory's source, or a trained backbone's record."""
    where = model.rpartition(":")[0]
    if Path(model).is_absolute():
        return where if where.endswith(".py") else str(Path(model) / RECORD)
    if model.partition(":")[0] not in HUBS:
        with suppress(ImportError, ValueError, AttributeError):
            return importlib.util.find_spec(where).origin  # type: ignore[union-attr]
    return None

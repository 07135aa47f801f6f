"""A study's jobs, and which of them are finished.

A job is finished if its record has the key of today's inputs, its output is there, and no job that made
its inputs has to run. Keys read no image, so they may change when nothing did; the job then finds that out.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from tunnelprobe.backbones.trained import WEIGHTS, read_record
from tunnelprobe.cache.reading import open_cache
from tunnelprobe.errors import TunnelprobeError
from tunnelprobe.files import fingerprint
from tunnelprobe.probes.settings import REVISIONS
from tunnelprobe.probes.store import store_beside
from tunnelprobe.study import jobs
from tunnelprobe.study.description import Study, StudyBackbone
from tunnelprobe.study.folder import StudyFolder
from tunnelprobe.study.inputs import Inputs
from tunnelprobe.study.keys import Table

State = Literal["done", "missing", "changed"]


@dataclass(frozen=True)
class Step:
    """One job. It fits `n_probes` and writes `n_bytes` before compression; either is None if unknown."""

    kind: str
    backbone: StudyBackbone
    dataset: str | None
    key: str
    state: State
    action: Callable[..., Table]
    arguments: Table = field(default_factory=dict)
    after: tuple[str, ...] = ()
    n_probes: int | None = 0
    n_bytes: int | None = 0

    @property
    def name(self) -> str:
        return job_name(self.kind, self.backbone.name, self.dataset)


def job_name(kind: str, backbone: str, dataset: str | None = None) -> str:
    return f"{kind} {backbone}" + ("" if dataset is None else f"/{dataset}")


def plan_study(study: Study, inputs: Inputs, folder: StudyFolder, *, drop_caches: bool) -> list[Step]:
    """A backbone's jobs come together, so that its cache can go before the next one's is made."""
    return [
        step
        for backbone in study.backbones
        for step in _Planner(study, inputs, folder, backbone).steps(drop_caches)
    ]


def _without(options: Table, *speed_only: str) -> Table:
    return {name: value for name, value in options.items() if name not in speed_only}


def _pending(*steps: Step) -> tuple[str, ...]:
    return tuple(step.name for step in steps if step.state != "done")


class _Planner:
    def __init__(self, study: Study, inputs: Inputs, folder: StudyFolder, backbone: StudyBackbone) -> None:
        self._study, self._inputs, self._folder, self._backbone = study, inputs, folder, backbone
        self._training = [] if backbone.train is None else [self._train()]
        stamp = inputs.model_stamps[backbone.name]
        model = [stamp, backbone.random_init, backbone.seed, [step.key for step in self._training]]
        self._features = [model, _without(backbone.extract, "batch_size", "compile"), study.protocol]

    def steps(self, drop_caches: bool) -> Iterator[Step]:
        backbone, readers = self._backbone, []
        yield from self._training
        for dataset in backbone.datasets:
            features = fingerprint([self._features, self._inputs.data[dataset].stamp])
            users = [self._fit(dataset, features)]
            if dataset == backbone.datasets[0]:
                users.append(self._compression(dataset, features))
            extraction = self._extract(dataset, features, needed=bool(_pending(*users)))
            yield extraction
            for step in users:
                yield replace(step, after=_pending(extraction))
            readers += users
        places = (self._folder.cache(backbone.name), self._folder.doomed_cache(backbone.name))
        if drop_caches:
            state: State = "missing" if _pending(*readers) or any(p.exists() for p in places) else "done"
            yield Step("drop", backbone, None, "", state, jobs.drop_cache, after=_pending(*readers))

    def _record(self, kind: str, dataset: str | None = None) -> Table:
        return self._folder.record(job_name(kind, self._backbone.name, dataset))

    def _state(self, kind: str, dataset: str, key: str, *, present: bool) -> State:
        record = self._record(kind, dataset)
        if not record or not present:
            return "missing"
        weights = self._record("train").get("weights") if self._training else None
        same = (record.get("key"), record.get("weights")) == (key, weights)
        return "done" if same and not _pending(*self._training) else "changed"

    def _train(self) -> Step:
        backbone, dataset = self._backbone, self._backbone.datasets[0]
        key = fingerprint(
            [backbone.model, backbone.train, self._inputs.data[dataset].stamp, self._study.protocol]
        )
        record, out = self._record("train"), self._folder.backbone(backbone.name)
        state: State = "missing"
        with suppress(TunnelprobeError, KeyError):
            if record and (out / WEIGHTS).exists():
                same = (record["key"], record["weights"]) == (key, read_record(out)["weights_sha256"])
                state = "done" if same else "changed"
        n_bytes = 0 if state == "done" else 4 * self._inputs.parameters(backbone)
        arguments = {"dataset": self._study.datasets[dataset]}
        return Step("train", backbone, None, key, state, jobs.train_backbone, arguments, n_bytes=n_bytes)

    def _extract(self, dataset: str, key: str, *, needed: bool) -> Step:
        """A cache that is gone is made again only if some probe needs it."""
        backbone, present = self._backbone, False
        with suppress(TunnelprobeError):
            present = needed and bool(open_cache(self._folder.cache(backbone.name)).dataset(dataset))
        state = self._state("extract", dataset, key, present=present) if needed else "done"
        n_bytes: int | None = 0
        if state != "done":
            widths, n_images = self._inputs.widths(backbone), self._inputs.data[dataset].n_images
            value_bytes = np.dtype(backbone.extract.get("store", "float16")).itemsize
            n_bytes = sum(widths) * n_images * value_bytes if widths and n_images else None
        arguments, after = {"dataset": self._study.datasets[dataset]}, _pending(*self._training)
        return Step(
            "extract", backbone, dataset, key, state, jobs.extract_features, arguments, after, 0, n_bytes
        )

    def _fit(self, dataset: str, features: str) -> Step:
        fits = self._study.fits
        revisions = {solver: REVISIONS[solver] for fit in fits for solver in fit["solver"]}
        key = fingerprint([features, [_without(fit, "memory") for fit in fits], revisions])
        table = self._folder.probes(self._backbone.name, dataset)
        state = self._state("fit", dataset, key, present=table.exists() and store_beside(table).exists())
        if state == "done":
            n_probes = self._record("fit", dataset).get("probes")
        else:
            widths = self._inputs.widths(self._backbone)
            n_probes = len(widths) * len(self._study.runs) if widths else None
        arguments = {"dataset": dataset, "fits": fits}
        return Step("fit", self._backbone, dataset, key, state, jobs.fit_probes, arguments, n_probes=n_probes)

    def _compression(self, dataset: str, key: str) -> Step:
        present = self._folder.compression(self._backbone.name).exists()
        key = fingerprint([key, dataset])
        state = self._state("rank", dataset, key, present=present)
        return Step(
            "rank", self._backbone, dataset, key, state, jobs.measure_compression, {"dataset": dataset}
        )

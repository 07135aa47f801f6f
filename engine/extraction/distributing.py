"""Sharing the rows of a dataset among workers. Each loads the backbone and lists the images for itself."""

import uuid
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from tunnelprobe.backbones.forward import tapped
from tunnelprobe.cluster import Cluster, Job
from tunnelprobe.data.loading import choose_loader
from tunnelprobe.data.options import DataOptions
from tunnelprobe.data.sources import reopen_dataset
from tunnelprobe.devices import resolve_device
from tunnelprobe.errors import CacheError, InputError, TunnelprobeWarning
from tunnelprobe.extraction.listing import load_planned
from tunnelprobe.extraction.options import ExtractOptions
from tunnelprobe.extraction.pipeline import Pipeline
from tunnelprobe.extraction.resuming import SplitState
from tunnelprobe.extraction.shard_writer import Skipped, Stretch
from tunnelprobe.progress import Tally, without_notes

_JOBS_A_WORKER = 4
_MAX_JOB_ROWS = 16384

T = TypeVar("T")
_loaded: dict[str, tuple[str, Any]] = {}  # in a worker: its latest backbone and dataset, kept between jobs


@dataclass(frozen=True)
class Workers:
    cluster: Cluster
    options: ExtractOptions
    expected: list[Any]  # the backbone's fingerprint and its layers' names
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def automatic_loader(self) -> str:
        """A worker chooses, since this machine may have no GPU."""
        job = Job(
            "choose a loader", _choose_loader, {"loader": self.options.loader, "device": self.options.device}
        )
        return str(next(self.cluster.run([job])).result())

    def run(self, states: Sequence[SplitState], tallies: Mapping[str, Tally]) -> None:
        """Do each state's missing shards. A failed job does not stop the others, whose shards are kept."""
        jobs, owners = [], {}
        for state in states:
            dataset = state.folder.parent.name
            own = replace(self.options, data={dataset: self.options.data[dataset]})  # a source can be large
            share = len(state.todo()) // (_JOBS_A_WORKER * self.cluster.size)
            for stretch in state.stretches(max(1, min(share, _MAX_JOB_ROWS // state.grid.shard_rows))):
                name = f"{state.label}, rows {stretch.rows.start} to {stretch.rows.stop - 1}"
                arguments = {
                    "token": self.token,
                    "options": own,
                    "expected": self.expected,
                    "listing": state.images.listing_fingerprint,
                    "stretch": stretch,
                }
                jobs.append(Job(name, _run_stretch, arguments))
                owners[name] = state, len(stretch.rows)
        failures, skipped = [], {state.label: Skipped() for state in states}
        for outcome in self.cluster.run(jobs):
            state, rows = owners[outcome.name]
            if outcome.error is not None:
                outcome.error.add_note(f"The job that failed: {outcome.name}.")
                failures.append(outcome)
            else:
                skipped[state.label] |= outcome.value
                tallies[state.label].add(rows - len(outcome.value))
        if failures:
            failures[0].result()
        for state in states:
            state.leave_out(skipped[state.label])


def _choose_loader(loader: str, device: str) -> str:
    return choose_loader(loader, resolve_device(device))


def _keep(slot: str, key: str, load: Callable[[], T]) -> T:
    if _loaded.get(slot, ("", None))[0] != key:
        _loaded.pop(slot, None)
        # The caller has already given these notes and warnings.
        with warnings.catch_warnings(action="ignore", category=TunnelprobeWarning), without_notes():
            _loaded[slot] = key, load()
    value: T = _loaded[slot][1]
    return value


def _run_stretch(
    token: str, options: ExtractOptions, expected: list[Any], listing: str, stretch: Stretch
) -> Skipped:
    if not stretch.folder.is_dir():
        raise CacheError(f"A worker cannot see {stretch.folder}. Put the cache on the shared file system.")
    backbone, plan = _keep("backbone", token, partial(load_planned, options))
    widths = {layer.name: layer.width for layer in plan.layers}
    if [backbone.fingerprint, list(widths)] != expected:
        raise InputError(
            f"A worker made another backbone from {backbone.spec} than this process did. "
            "Give every machine the same weights and library versions."
        )
    ((name, source),) = options.data.items()
    opening = partial(
        reopen_dataset, source, **options.values(DataOptions), modality=stretch.encoder.modality
    )
    images = _keep("dataset", f"{token}/{name}", opening).splits[stretch.folder.name]
    if images.listing_fingerprint != listing:
        raise InputError(
            f"A worker found other rows for {stretch.folder} than this process did. "
            "Put the source on the shared file system, and leave it unchanged during the run."
        )
    device = resolve_device(options.device)
    with tapped(
        backbone,
        plan,
        device=device,
        precision=options.precision,
        compile=options.compile,
        batch_size=options.batch_size,
    ) as forward:
        pipeline = Pipeline(forward, widths, device, options)
        return pipeline.run(images, stretch, lambda _: None)

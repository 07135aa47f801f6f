"""Fitting across backbones. One backbone's layers seldom fill a GPU, and others have layers of like shapes.

A pool solves a dataset's probes for several backbones, and hands the results to their stores. Each backbone's
own job then finds them there, and writes its table.
"""

import shutil
import warnings
from collections import defaultdict
from dataclasses import replace

from tunnelprobe.cluster import Job
from tunnelprobe.errors import TunnelprobeWarning
from tunnelprobe.probes.store import Store, store_beside
from tunnelprobe.study.jobs import Context, fit_backbones
from tunnelprobe.study.keys import Table
from tunnelprobe.study.planning import Step

_MOST_BACKBONES = 16


def _fit_pool(context: Context, name: str, backbones: list[str], dataset: str, fits: list[Table]) -> None:
    out = context.folder.pooled_probes(name)
    with warnings.catch_warnings(action="ignore", category=TunnelprobeWarning):  # the own jobs repeat them
        table = fit_backbones(context, backbones, dataset, fits, out)
    pool = Store(store_beside(out))
    for backbone in backbones:
        own = Store(store_beside(context.folder.probes(backbone, dataset)))
        own.adopt(pool, table.filter(backbone=backbone)["probe_key"].unique())
    shutil.rmtree(pool.folder)
    out.unlink()


def pool_fits(steps: list[Step], jobs: list[Job], context: Context, workers: int) -> list[Job]:
    """The steps' jobs, with those that fit a backbone for the first time moved behind their pools."""
    fresh: dict[tuple[str, str], list[Step]] = defaultdict(list)
    for step in steps:
        if step.kind == "fit" and step.dataset:
            table = context.folder.probes(step.backbone.name, step.dataset)
            alike = step.dataset, repr(step.arguments)  # backbones may have other test sets
            fresh[alike] += [] if store_beside(table).exists() else [step]
    size = min(_MOST_BACKBONES, sum(map(len, fresh.values())) // workers)
    own, pooled = {job.name: job for job in jobs}, []
    for (dataset, _), waiting in fresh.items():
        for start in range(0, len(waiting) - 1 if size > 1 else 0, max(1, size)):
            members = waiting[start : start + size]
            backbones = [step.backbone.name for step in members]
            name = f"pool {','.join(backbones)}/{dataset}"
            arguments = {"context": context, "name": name, "backbones": backbones, **members[0].arguments}
            pooled.append(
                Job(name, _fit_pool, arguments, tuple(job for step in members for job in step.after))
            )
            pooled += [replace(own.pop(step.name), follows=(name,)) for step in members]
    return [*own.values(), *pooled]

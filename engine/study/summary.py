"""A study's table of jobs in a few lines."""

from pathlib import Path

import polars as pl

from tunnelprobe.sizes import format_size
from tunnelprobe.study.folder import OUTPUTS


def disk_needed(jobs: pl.DataFrame, workers: int = 1) -> int:
    """The most bytes that the unfinished jobs add, before compression. Dropped caches take turns."""
    caches = jobs.filter(kind="extract").group_by("backbone").agg(pl.col("n_bytes").sum())["n_bytes"]
    if "drop" in jobs["kind"]:
        caches = caches.top_k(workers)
    return int(caches.sum()) + int(jobs.filter(kind="train")["n_bytes"].sum())


def _size(jobs: pl.DataFrame) -> str:
    backbones, unknown = jobs["backbone"].drop_nulls().n_unique(), jobs["n_probes"].null_count()
    probes = f"{'at least ' if unknown else ''}{jobs['n_probes'].sum():,} probes"
    counts = jobs.group_by("status", maintain_order=True).len().iter_rows()
    states = ", ".join(f"{count:,} {status}" for status, count in counts)
    return f"{backbones:,} backbone{'s' * (backbones != 1)}, {probes}. Jobs: {states}."


def describe_plan(jobs: pl.DataFrame, workers: int) -> list[str]:
    disk = f"Disk needed: {format_size(disk_needed(jobs, workers))} before compression"
    if "drop" in jobs["kind"]:
        disk += f", with caches dropped and {workers} made at a time"
    if unknown := jobs.filter(pl.col("n_bytes").is_null())["dataset"].unique(maintain_order=True).to_list():
        disk += f", not counting {', '.join(unknown)} (for absent data, give its `images`)"
    return [_size(jobs), f"{disk}."]


def describe_run(jobs: pl.DataFrame, out: Path) -> list[str]:
    failures = jobs.filter(status="failed").select("job", "error").iter_rows()
    lines = [_size(jobs), *(f"Failed: {job}: {error}" for job, error in failures)]
    if written := [name for name in OUTPUTS if (out / name).exists()]:
        lines.append(f"{'Partial results' if len(lines) > 1 else 'Results'} in {out}: {', '.join(written)}.")
    return lines

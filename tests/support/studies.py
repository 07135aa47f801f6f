"""A study small enough for tests, and what makes two runs of it the same."""

import polars as pl

STUDY = """
[datasets]
own = { source = "digits:0-1", per_class = 24 }
near = { source = "digits:2-3", per_class = 12 }

[train]
size = 8
width = 0.0625
depth = 6
epochs = 3
batch_size = 16

[[backbones]]
model = "paper:vggm-11"
id = "own"
train.augment = [false, true]

[fit]
solver = "ridge"
"""


def results(out):
    """Weights, probes and metrics, less timings and paths."""
    weights = {path.parent.name: path.read_bytes() for path in out.glob("backbones/*/model.safetensors")}
    probes = pl.read_parquet(out / "probes.parquet").drop("seconds", "store")
    return weights, probes.to_dicts(), (out / "metrics.csv").read_text()

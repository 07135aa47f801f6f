import polars as pl
import pytest

from tunnelprobe.bench.extraction import BARE, PEER, TAPPED, bench_extract
from tunnelprobe.errors import InputError


def test_every_timed_method_computes_the_same_features():
    events = []
    table = bench_extract(n_images=8, size=32, device="cpu", progress=events.append)
    assert table.row(0, named=True).items() >= {"method": PEER, "speedup": 1, "error": 0}.items()
    assert {BARE, TAPPED, "extract --loader torch"} <= set(table["method"])
    assert events[-1].done == events[-1].total == len(table)
    for precision, error in table.filter(pl.col("method").str.starts_with("extract"))[
        "precision", "error"
    ].rows():
        assert 0 < error < {"float32": 0.01, "bfloat16": 0.05}[precision]


def test_a_folder_with_no_images_is_refused(tmp_path):
    with pytest.raises(InputError, match="not a folder of images"):
        bench_extract(tmp_path)

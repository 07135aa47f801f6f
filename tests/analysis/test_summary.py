import polars as pl
import pytest
from polars.testing import assert_frame_equal
from probe_tables import curves

from tunnelprobe import InputError
from tunnelprobe.analysis.summary import summarize
from tunnelprobe.analysis.tunnel import metrics

PROBES = [
    curves({"pets": [0.8, 0.6], "cars": [0.5, 0.45]}),
    curves({"pets": [0.8, 0.79], "cars": [0.5, 0.6]}, solver="ridge"),
]


def test_a_metrics_table_is_summarised_like_its_probes_with_solvers_apart():
    names = ["backbone", "solver", "n_datasets", "retained", "retained_low", "strength"]
    found = summarize(metrics(PROBES))
    assert found["strength"].to_list() == ["medium", "negligible"]
    assert_frame_equal(found[names], metrics(PROBES, per="backbone")[names])


def test_fractions_are_not_classed_as_strong_tunnels():
    with pytest.raises(InputError, match="percentages"):
        summarize(metrics(PROBES).with_columns(pl.col("retained") / 100))

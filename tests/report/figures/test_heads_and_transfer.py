"""The figures of parts, heads and transfer show the table's own numbers."""

import numpy as np
import polars as pl
import pytest
from matplotlib.figure import Figure
from placed_caches import placed_cache, placed_table, places_of

from tunnelprobe import figures, fit, plot, write_report
from tunnelprobe.cli.main import run

PLACES = places_of(3, 4)
HEAD = "blocks.1.attn.heads.3"
TABLE = placed_table(PLACES, {HEAD: 0.8, "blocks.1.attn.heads.0": 0.9, "blocks.0.mlp": 0.7}, {HEAD: 0.9})
CURVES = [
    ([1, 2, 3, 4], [0.5, 0.5, 0.5, 0.5]),
    ([2, 3, 4], [0.5, 0.5, 0.5]),
    ([2, 3, 4], [0.7, 0.5, 0.5]),
    ([2, 3, 4], [0.5, 0.8, 0.5]),
]


def points(line, scale=1):
    return list(line.get_xdata()), [round(y / scale, 9) for y in line.get_ydata()]


def test_the_map_has_every_head_and_each_part_is_a_line():
    drawn = figures(TABLE)
    panel, scale = drawn["heads-pets"].axes
    expected = np.full((4, 3), 50.0)
    expected[[3, 0], 1] = 80, 90
    assert np.allclose(panel.images[0].get_array(), expected)
    assert panel.images[0].norm(50) == pytest.approx(0.5)
    assert [points(line) for line in panel.lines] == [([2, 3, 4], [0, 3, 0]), ([3], [3])]
    assert "50.0%\nchance" in [label.get_text() for label in scale.get_yticklabels()]
    assert [points(line, 100) for line in drawn["by-part"].axes[0].lines] == CURVES


@pytest.mark.filterwarnings("ignore:.*no kept predictions")
def test_plot_draws_a_line_for_each_part():
    ax = plot(TABLE, Figure().subplots())
    assert [points(line) for line in ax.lines if line.get_label().startswith("pets")] == CURVES


@pytest.mark.long
def test_a_cache_of_every_part_goes_through_each_command(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    signals = {"plain": {HEAD: 3, "blocks.1": 3}, "negated": {HEAD: -3, "blocks.1": -3}}
    placed_cache(tmp_path / "c.zarr", PLACES | {"extra": None}, signals)
    for command in ("info c.zarr", "fit c.zarr --test-on * --folds none", "compression c.zarr"):
        assert run(command.split()) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "12 heads (blocks.0.attn.heads.0 to blocks.2.attn.heads.3)" in printed
    assert f"plain (heads): use head 3 of layer 3 ({HEAD})." in printed
    assert "median of 4 heads" in printed

    page = write_report("probes.csv", "report.html", caches="c.zarr").read_text()
    assert 'id="heads"' in page and 'id="transfer"' in page and "92 probes" in page
    assert "The probe of c at blocks.1" in page  # whose mistakes are shown


def test_the_matrix_has_each_cells_score_and_marks_those_below_chance(tmp_path):
    places = places_of(1, 1, ["residual"])
    cache = placed_cache(tmp_path / "c.zarr", places, {"a": {"blocks.0": 3}, "b": {"blocks.0": -3}})
    probes = fit(cache, test_on="*", folds="none", out=tmp_path / "p.csv")
    cells = probes.filter(layer="blocks.0").sort("dataset", pl.coalesce("test_on", "dataset"))
    panel = figures(probes)["transfer-c"].axes[0]
    assert np.allclose(panel.images[0].get_array().ravel(), 100 * cells["score"].to_numpy())
    assert [text.get_position() for text in panel.texts if "below chance" in text.get_text()] == [
        (1, 0),
        (0, 1),
    ]

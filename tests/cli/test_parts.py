"""What the terminal says of a backbone that has many heads."""

import polars as pl
from placed_caches import placed_table, places_of
from sequence_models import text_model

from tunnelprobe.cli.answers import print_fit
from tunnelprobe.cli.main import run
from tunnelprobe.tables.schemas import PROBE_SCHEMA

PLACES = places_of(2, 2)


def test_layers_lists_the_heads_of_a_block_in_one_row(tmp_path, capsys):
    for saved in text_model("llama"):
        saved.save_pretrained(tmp_path)
    assert run(["layers", "--model", f"hf:{tmp_path}", "--layers", "mlp,heads"]) == 0
    rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines()]
    assert rows[0][:2] == ["6", "layers"]
    assert rows[3:] == [
        ["2", "layers.0.self_attn.heads.0-1", "head"],
        ["2", "layers.0.mlp", "mlp"],
        ["3", "layers.1.self_attn.heads.0-1", "head"],
        ["3", "layers.1.mlp", "mlp"],
    ]


def test_a_backbones_lead_is_not_counted_once_for_each_part(tmp_path, capsys):
    tables = []
    for dataset in "abcde":
        for backbone, score in (("good", 0.9), ("poor", 0.6)):
            tables.append(
                placed_table(PLACES, dict.fromkeys(PLACES, score), backbone=backbone, dataset=dataset)
            )
    pl.concat(tables).write_csv(tmp_path / "p.csv")
    assert run(["rank", str(tmp_path / "p.csv")]) == 0
    assert capsys.readouterr().out.startswith("Of 5 rankings, good leads 5 (5 beyond noise).")


def test_fit_says_when_no_head_can_be_chosen(capsys):
    table = placed_table(PLACES, {}, val_score=None, target="label")
    print_fit(pl.concat([pl.DataFrame(schema=PROBE_SCHEMA), table], how="diagonal_relaxed"))
    assert "No head is chosen for pets (heads)" in capsys.readouterr().out

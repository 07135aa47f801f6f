"""Trainings in a study: monitored as they run, or from their saved checkpoints."""

import polars as pl
import pytest
import torch
from report_pages import section

from tunnelprobe import InputError, run_study
from tunnelprobe.backbones.paper import build_paper_model
from tunnelprobe.study.checkpoints import checkpoints

MODEL = "paper:vggm-11,width=0.0625,depth=6"
DATASETS = f"""
[datasets]
own = {{ source = "digits:0-2", per_class = 10, test_per_class = 10 }}
other = {{ source = "digits:3-5", per_class = 10, test_per_class = 10 }}
[[fit]]
solver = "ridge"
[[backbones]]
model = "{MODEL}"
id = "own"
"""


def run(folder, text, **options):
    (folder / "study.toml").write_text(DATASETS + text)
    return run_study(folder / "study.toml", folder / "out", **options)


@pytest.mark.parametrize(
    ("names", "pattern", "steps"),
    [
        (["r18_epoch0.pt", "r18_epoch2.pt", "r18_epoch10.pt"], "*.pt", [0, 2, 10]),
        (["epoch=0-step=80.ckpt", "epoch=1-step=160.ckpt"], "epoch*", [80, 160]),
        (["e1-loss0.52.pt", "e2-loss0.41.pt"], "*", [1, 2]),
        (["run7/checkpoint-500/m.bin", "run7/checkpoint-1000/m.bin"], "run7/checkpoint-*/m.bin", [500, 1000]),
        (["r18_epoch3.pt"], "*.pt", [3]),
    ],
)
def test_a_glob_gives_its_files_in_numeric_order(names, pattern, steps, tmp_path):
    paths = [tmp_path / "[a]" / name for name in names]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    assert list(checkpoints(pattern, tmp_path / "[a]").items()) == list(zip(steps, paths, strict=True))


def test_saved_checkpoints_are_one_backbone_and_a_new_one_adds_only_its_jobs(tmp_path):
    def save(name, seed):
        torch.manual_seed(seed)
        torch.save(build_paper_model(MODEL).state_dict(), tmp_path / f"{name}.pt")

    text = """weights = "*.pt"
    name = "mine"
    extract.size = 8
    [[compare]]
    vary = "step"
    match = ["backbone", "dataset"]
    """
    save("epoch-10", 0), save("epoch-2", 1)
    assert set(run(tmp_path, text)["status"]) == {"ran"}
    assert pl.read_csv(tmp_path / "out/metrics.csv")["backbone", "step"].rows() == [("mine", 2), ("mine", 10)]
    assert "effective rank" in section(tmp_path / "out/report.html", "steps")
    save("epoch-11", 2)
    assert set(run(tmp_path, text, dry_run=True).filter(status="missing")["backbone"]) == {
        "mine.step11",
        None,
    }
    save("last", 2)
    with pytest.raises(InputError, match=r"backbones\[1\].weights: no number .* such as last.pt"):
        run(tmp_path, text)


def test_a_study_monitors_its_trainings_and_compares_the_entropy_term(tmp_path):
    text = """train = { size = 8, epochs = 2, keep = "last", entropy = [0, 0.5], monitor = "other" }
    [[compare]]
    vary = "entropy"
    match = "dataset"
    """
    assert set(run(tmp_path, text)["status"]) == {"ran"}
    steps, final = (pl.read_parquet(tmp_path / f"out/{name}.parquet") for name in ("steps", "probes"))
    same = ["backbone", "dataset", "layer", "solver", "entropy", "accuracy", "val_accuracy", "l2"]
    assert sorted(steps.filter(step=2)[same].rows()) == sorted(final[same].rows())
    assert pl.read_csv(tmp_path / "out/steps.csv")["entropy", "step"].sort(pl.all()).rows() == [
        (weight, step) for weight in (0, 0.5) for step in range(3)
    ]
    assert pl.read_csv(tmp_path / "out/compare.csv")["n_pairs"].to_list() == [1]
    assert "last step, 2" in section(tmp_path / "out/steps.html", "steps")
    with pytest.raises(InputError, match=r'train.monitor: "others" is not in \[datasets\]'):
        run(tmp_path, text.replace('monitor = "other"', 'monitor = "others"'))

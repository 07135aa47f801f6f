"""A study of several tasks, from its file to its tables."""

import numpy as np
import polars as pl
import pytest
from PIL import Image

from tunnelprobe import InputError, run_study

BACKBONES = """
[datasets]
scans = "scans/manifest.csv"
near = { source = "digits:0-1", per_class = 10 }
far = { source = "digits:0-1", per_class = 6 }

[extract]
size = 8
layers = ["features.2", "features.5"]

[[backbones]]
model = "paper:vggm-11,width=0.0625,depth=6"
random_init = true
variables.task = "none"
"""
STUDY = f"""{BACKBONES}
[[fit]]
datasets = "scans"
target = "age"
targets = "ages.csv"
score = "mae"
group = "patient"
folds = 3
layers = ["*", "features.2+features.5"]

[[fit]]
datasets = "scans"
target = "tags"
solver = "ridge"
class_weight = "balanced"
shuffle_labels = [false, true]

[[fit]]
datasets = ["near", "far"]
solver = "ridge"
test_on = "f*"

[[compare]]
vary = "control"
match = "dataset"
where = "target=tags"
metric = "best_score"
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr("tunnelprobe.study.outputs.write_report", lambda _, out, **__: out.touch())
    rng, rows = np.random.default_rng(0), np.arange(48)
    (tmp_path / "scans").mkdir()
    for row in rows:
        Image.fromarray(rng.integers(20 + 4 * row, size=(8, 8), dtype=np.uint8)).save(
            tmp_path / f"scans/{row}.png"
        )
    paths = pl.DataFrame({"path": [f"{row}.png" for row in rows]})
    tags, split = np.array(["a", "b", "a|b"])[rows % 3], np.where(rows % 8 < 2, "test", "train")
    paths.with_columns(patient=rows % 8, tags=tags, split=split).write_csv(tmp_path / "scans/manifest.csv")
    paths.with_columns(age=rows + 0.5).write_csv(tmp_path / "ages.csv")
    return tmp_path


def run(folder, text, **options):
    (folder / "study.toml").write_text(text)
    return run_study(folder / "study.toml", folder / "out", **options)


pytestmark = pytest.mark.filterwarnings("ignore::tunnelprobe.TunnelprobeWarning")


def test_every_task_runs_and_only_what_changed_runs_again(folder):
    assert run(folder, STUDY, drop_caches=True)["error"].drop_nulls().to_list() == []
    table = pl.read_csv(folder / "out/metrics.csv")
    assert set(table["dataset", "target", "score_name", "folds", "test_on", "control"].rows()) == {
        ("scans", "age", "mae", 3, None, "untrained"),
        ("scans", "tags", "average_precision", None, None, "untrained"),
        ("scans", "tags", "average_precision", None, None, "untrained, shuffled labels"),
        ("near", "label", "accuracy", None, None, "untrained"),
        ("near", "label", "accuracy", None, "far", "untrained"),
        ("far", "label", "accuracy", None, None, "untrained"),
    }
    age = table.filter(target="age").row(0, named=True)
    assert (age["n_groups"], age["task_variable"], len(age["fold_layers"].split())) == (8, "none", 3)
    assert age["chosen_score"] < 8  # saying the median is 12 off
    assert pl.read_csv(folder / "out/compare.csv")["level_b", "n_pairs"].row(0) == (
        "untrained, shuffled labels",
        1,
    )

    def pending(text):
        jobs = run(folder, text, dry_run=True).filter(pl.col("status") != "done")
        return set(jobs.filter(pl.col("kind") != "analysis")["kind", "dataset"].rows())

    assert pending(STUDY) == set()
    both = {(kind, name) for kind in ("extract", "fit") for name in ("near", "far")}
    assert pending(STUDY.replace("per_class = 6", "per_class = 7")) == both
    (folder / "ages.csv").write_text((folder / "ages.csv").read_text().replace("47.5", "48.5"))
    assert pending(STUDY) == {("extract", "scans"), ("fit", "scans")}


def test_none_names_no_column_of_groups_or_folds(folder):
    assert "fit" in run(folder, BACKBONES + '[fit]\ngroup = "none"\nfolds = "none"', dry_run=True)["kind"]


def test_a_target_that_a_dataset_lacks_is_found_before_any_work(folder):
    with pytest.raises(InputError, match=r'fit\[1\].target: the dataset near has no column "tags".*datasets'):
        run(folder, BACKBONES + '[fit]\ntarget = "tags"')
    with pytest.raises(InputError, match=r"fit\[1\].datasets: .*Did you mean scans"):
        run(folder, BACKBONES + '[fit]\ndatasets = "scan"')


@pytest.mark.parametrize(
    "sections",
    [
        '[[fit]]\ndatasets = "scans"\ntarget = "age"\ntargets = "ages.csv"\n[[fit]]\ndatasets = "near"\n'
        '[[compare]]\nvary = "solver"\nmatch = "backbone"',
        '[[fit]]\ndatasets = ["near", "far"]\n[[fit]]\ndatasets = "near"\nsolver = "knn"\n'
        'layers = "features.2+features.5"\n[[compare]]\nvary = "dataset"\nmatch = "backbone"',
    ],
    ids=["a regression's own solver", "layers side by side"],
)
def test_the_rehearsal_refuses_no_sound_comparison(folder, sections):
    assert run(folder, BACKBONES + sections, dry_run=True).filter(kind="fit").height == 2


def test_a_name_that_is_both_a_variable_and_a_result_is_refused_before_any_work(folder):
    with pytest.raises(InputError, match=r'shap\[1\].variables: "task" is both .* Write "task_variable"'):
        run(folder, BACKBONES + '[[shap]]\nvariables = "seed, task"', dry_run=True)
    assert run(folder, BACKBONES + '[[shap]]\nvariables = "seed, task_variable"', dry_run=True).height


@pytest.mark.parametrize("name", ["part", "head"])
def test_a_variable_called_part_or_head_is_still_named_so_in_analyses(folder, name):
    analyses = f'[[shap]]\nvariables = "seed, {name}"\nwhere = "{name}=none"'
    with pytest.warns(UserWarning, match=f"{name}_variable"):
        assert run(folder, BACKBONES.replace("task =", f"{name} =") + analyses, dry_run=True).height


def test_a_variable_that_only_looks_renamed_hides_no_result(folder):
    backbones = BACKBONES.replace("task =", "task_variable =")
    assert backbones != BACKBONES
    assert run(folder, backbones + '[[shap]]\nvariables = "seed, task"', dry_run=True).height

"""What is done again follows from what a backbone and a file hold, and not from their names or times."""

from dataclasses import dataclass
from typing import Annotated

import polars as pl
import pytest
import torch
from PIL import Image
from torchvision import models

from tunnelprobe.options.declaring import Option, Options
from tunnelprobe.options.kinds import COUNT, PATH, several
from tunnelprobe.study.description import read_study
from tunnelprobe.study.inputs import StudyInputs
from tunnelprobe.study.keys import keys_of, keywords
from tunnelprobe.study.run import run_study

pytestmark = pytest.mark.filterwarnings("ignore:.*the rank of some layers is capped")

STUDY = """
datasets.a = { source = "digits:0-1", per_class = 5 }
fit.solver = "ridge"
[[backbones]]
name = "net"
"""
FACTORY = """
from pathlib import Path
import torch
from torch import nn

def network():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3))

def build():
    module = network()
    module.load_state_dict(torch.load(Path(__file__).with_name("own.pt")))
    return module
"""


def factory(folder):
    (folder / "net.py").write_text(FACTORY)
    exec(FACTORY, names := {})
    torch.save(names["network"]().state_dict(), folder / "own.pt")
    return 'model = "net.py:build"\nextract = { size = 8, layers = ["0", "2"] }'


def checkpoint(folder):
    factory(folder)
    return 'model = "net.py:network"\nweights = "own.pt"\nextract = { size = 8, layers = ["0", "2"] }'


def hugging_face_folder(folder):
    transformers = pytest.importorskip("transformers")
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    config = transformers.ViTConfig(image_size=8, patch_size=4, **shape)
    transformers.ViTModel(config).save_pretrained(folder / "vit")
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(folder / "vit")
    return 'model = "hf:vit"'


def hub(folder):
    file = folder / "hub/checkpoints" / models.SqueezeNet1_1_Weights.DEFAULT.url.rpartition("/")[2]
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save(models.squeezenet1_1().state_dict(), file)
    return 'model = "torchvision:squeezenet1_1"\nextract = { size = 32, layers = "features.[03]" }'


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.delattr(torch.hub, "download_url_to_file")
    monkeypatch.setattr("tunnelprobe.study.outputs.write_report", lambda _, out, **__: out.touch())

    def run(backbone, **options):
        (tmp_path / "study.toml").write_text(STUDY + backbone)
        return set(run_study(tmp_path / "study.toml", tmp_path / "out", device="cpu", **options)["status"])

    return run


@pytest.mark.parametrize("save", [factory, checkpoint, hugging_face_folder, hub])
@pytest.mark.long
def test_other_weights_are_noticed_and_the_same_ones_saved_again_are_not(run, tmp_path, save):
    def saved(seed):
        torch.manual_seed(seed)
        return save(tmp_path)

    assert run(saved(0), drop_caches=True) == {"ran"}
    assert run(saved(0)) == {"done"}
    assert run(saved(1)) == {"ran"}


def test_a_first_dry_run_needs_no_published_weights(run):
    assert run('model = "torchvision:squeezenet1_1"\nextract.size = 32', dry_run=True) == {"missing"}


def test_a_manifests_options_reach_the_cache_and_its_other_columns_count(run, tmp_path):
    (tmp_path / "scans").mkdir()
    for n in range(24):
        Image.new("L", (8, 8), 10 * n).save(tmp_path / f"scans/{n}.png")
    rows = "file,label,patient,age\n" + "".join(f"{n}.png,{n % 2},p{n // 2},{n}.5\n" for n in range(24))
    text = """
        model = "paper:vggm-11,depth=6,width=0.02"
        random_init = true
        ood = "b"
        extract = { size = "8x16", mean = [0.5, 0.5, 0.4], layers = ["features.0", "features.4"] }
        [datasets.b]
        source = "rows.csv"
        root = "scans"
        input-column = "file"
        group = "patient"
        test_per_class = 1
    """
    (tmp_path / "rows.csv").write_text(rows)
    assert run(text) == {"ran"}
    assert pl.read_parquet(tmp_path / "out/probes.parquet")["n_test"].to_list() == [2, 2]
    (tmp_path / "rows.csv").write_text(rows)
    assert run(text, dry_run=True) == {"done"}
    (tmp_path / "rows.csv").write_text(rows.replace("23.5", "32.5"))
    assert "done" not in run(text, dry_run=True)


@dataclass(frozen=True)
class LaterOptions(Options):
    tables: Annotated[tuple | None, Option(several(PATH), "Files.")] = None
    threads: Annotated[int, Option(COUNT, "Changes no result.", speed=True)] = 1


def test_a_path_inside_a_kind_is_taken_from_the_studys_folder_and_counts_by_its_content(tmp_path):
    (tmp_path / "study.toml").write_text(STUDY + 'model = "timm:resnet18"')

    def identity(name, content, **more):
        (tmp_path / name).write_text(content)
        given = keywords({"tables": [name], **more}, keys_of(LaterOptions), tmp_path)
        return StudyInputs(read_study(tmp_path / "study.toml"), dry_run=True).identity(LaterOptions, given)

    assert identity("a.csv", "1") == identity("b.csv", "1", threads=4) != identity("a.csv", "2")


def test_a_fit_may_name_a_part_of_the_blocks(tmp_path):
    backbone = hugging_face_folder(tmp_path) + '\nextract = { layers = "auto,heads" }'
    (tmp_path / "study.toml").write_text('fit.layers = "heads"' + STUDY + backbone)
    jobs = run_study(tmp_path / "study.toml", tmp_path / "out", device="cpu", dry_run=True)
    assert jobs["n_probes"].sum() == 1

"""Inputs past a stated limit, each refused by a real process whose memory hardly grows."""

import gzip
import struct
import zipfile

import pytest
from image_files import png_file
from small_extractions import make_images, run_measured, start, status_of

MOST_GROWTH_KB = 300_000
EXTRACT = "extract --model paper:vggm-11,width=0.05 --random-init --size 8 --cache c.zarr --data a="


def huge_image(folder):
    (make_images(folder / "images") / "train/ant/huge.png").write_bytes(png_file(10**5, 10**5, 8))
    return EXTRACT + "images"


def huge_idx(folder):
    (folder / "idx").mkdir()
    images = struct.pack(">4I", 0x803, 40_000_000, 1000, 1000)
    (folder / "idx/train-images-idx3-ubyte.gz").write_bytes(gzip.compress(images + bytes(10**6)))
    (folder / "idx/train-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 0x801, 40_000_000))
    return EXTRACT + "idx"


def zip_bomb(folder):
    with zipfile.ZipFile(folder / "bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/1.png", bytes(1000))
        archive.getinfo("a/1.png").file_size = 50 * 10**9
    return EXTRACT + "bomb.zip"


def huge_table(folder):
    with (folder / "probes.csv").open("wb") as file:
        file.truncate(3 * 10**9)
    return "metrics probes.csv"


def huge_grid(folder):
    axes = "".join(f"train.{key} = {list(range(1, 1000))}\n" for key in ("seed", "epochs", "size"))
    (folder / "study.toml").write_text(f'datasets.a = "digits"\n[[backbones]]\nmodel = "paper:vit-t"\n{axes}')
    return "study study.toml --out out"


@pytest.mark.parametrize("make", [huge_image, huge_idx, zip_bomb, huge_table, huge_grid])
@pytest.mark.long
def test_the_refusal_names_the_limit_and_takes_little_memory(tmp_path, make):
    assert status_of(start(run_measured, tmp_path, make(tmp_path).split())) == 2
    assert "limit" in (tmp_path / "errors").read_text()
    assert int((tmp_path / "growth").read_text()) < MOST_GROWTH_KB

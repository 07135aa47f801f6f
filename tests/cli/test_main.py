import subprocess
import sys

import pytest

from tunnelprobe import ProgressEvent
from tunnelprobe.cli import console

EXTRACT = "extract --model paper:vit-t --size 8 --random-init --data a=digits --cache c.zarr"


def test_help_imports_nothing_heavy():
    code = "import sys; from tunnelprobe.cli.main import run; run(['fit', '--help']); print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout
    assert "--all-layers" in printed
    assert not {"torch", "numpy", "polars", "zarr", "matplotlib"} & set(printed.split())


def test_work_done_before_this_run_does_not_count_as_speed(monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr(console.time, "monotonic", lambda: clock[0])
    with console.progress_bars() as progress:
        progress(ProgressEvent("pets", 500, 2000, "images"))
        clock[0] = 20.0
        progress(ProgressEvent("pets", 700, 2000, "images"))
    assert capsys.readouterr() == ("", "pets: 700/2,000 images, 10/s, 2:10 left\n")


@pytest.mark.parametrize(
    ("command", "extra"),
    [
        ("layers --model hf:facebook/dinov2-small", "hf"),
        (
            f"{EXTRACT} --loader dali",
            "dali-cuda1",
        ),
        (
            f"{EXTRACT} --workers 2",
            "dask",
        ),
        ("fit c.zarr --all-layers --solver cuml", "cuml-cuda1"),
    ],
)
def test_a_missing_extra_gives_its_install_line(cli, monkeypatch, tmp_path, command, extra):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tunnelprobe.extras.find_spec", lambda name: None)
    result = cli(*command.split())
    assert result.status == 2
    assert f'pip install ".[{extra}' in result.err.splitlines()[-1]
    assert not list(tmp_path.iterdir())

"""The manual's examples run, and its links and flags exist."""

import re
import shlex
from pathlib import Path

import polars as pl
import pytest
import typer
from small_extractions import make_images, save_image

import tunnelprobe
from tunnelprobe.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text())


@pytest.mark.pretrained
def test_the_readmes_examples_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_images(tmp_path / "data/pets", train=5, test=2)
    save_image(tmp_path / "new.jpg", 0)
    lines = [shlex.split(line, comments=True) for line in "".join(blocks("README.md", "sh")).splitlines()]
    commands = [words[1:] for words in lines if words[0] == "tunnelprobe"]
    assert [words[0] for words in commands] == ["demo", "extract", "fit", "metrics", "report"]
    for words in commands[1:]:  # the demo has a test of its own
        result = cli(*words)
        assert result.status == 0, result.err
    from_the_shell, names = pl.read_csv("probes.csv"), {}
    exec(blocks("README.md", "python")[0], names)
    assert names["probes"]["accuracy"].equals(from_the_shell["accuracy"])
    assert names["probe"](names["features"]).shape == (1, 3)
    assert names["best"]["chosen_layer_name"] in Path("report.html").read_text()


def test_the_python_pages_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(blocks("docs/python.md", "python")), names)
    labels = names["zarr"].open_array("net.zarr/digits/test/labels", mode="r")[:]
    row = names["probes"].filter(layer=names["best"]).row(0, named=True)
    assert (labels.astype(str) == names["names"]).mean() == pytest.approx(row["accuracy"], abs=0.003)


def test_the_example_study_file_is_sound(tmp_path):
    (tmp_path / "study.toml").write_text(blocks("docs/studies.md", "toml")[0])
    jobs = tunnelprobe.run_study(tmp_path / "study.toml", tmp_path / "out", dry_run=True)
    assert jobs["backbone"].drop_nulls().n_unique() == 5


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, _, anchor in re.findall(r"\]\(([^)#]*)(#([^)]*))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_every_command_and_function_is_documented_and_every_documented_flag_exists():
    root = typer.main.get_command(app)
    commands = [*root.commands.values(), *root.commands["bench"].commands.values()]
    flags = {
        flag for one in commands for option in one.params for flag in option.opts + option.secondary_opts
    }
    for page in PAGES:
        assert set(re.findall(r"(?<![\w\"-])--[a-z][a-z\d-]+", page.read_text())) <= {
            *flags,
            "--help",
            "--simulate-gpu",  # pytest's
            "--no-deps",  # pip's
        }, page
    assert [
        name for name in root.commands if f"| `{name}" not in (ROOT / "docs/commands.md").read_text()
    ] == []
    assert [
        name for name in tunnelprobe.__all__ if f"`{name}" not in (ROOT / "docs/python.md").read_text()
    ] == []

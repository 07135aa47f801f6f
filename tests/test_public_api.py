"""A program written against a release keeps working: all that fixtures/public-api.json lists must stay.

Additions are free. After one, record it with `PYTHONPATH=tests/support python tests/test_public_api.py`,
which never removes a line.
"""

import inspect
import json
import tempfile
from pathlib import Path

import polars as pl
import typer
from trainings import DATA, OPTIONS, network

import tunnelprobe
from tunnelprobe.cli.main import app

FIXTURES = Path(__file__).parent / "fixtures"
PINNED = FIXTURES / "public-api.json"
PER = ("dataset", "backbone", "layer")


def python_names():
    from tunnelprobe.callbacks import lightning, transformers

    members = {name: getattr(tunnelprobe, name) for name in tunnelprobe.__all__}
    members |= {f"{one.__name__}.MonitorCallback": one.MonitorCallback for one in (lightning, transformers)}
    for name, member in (members | {"Monitor.probe": tunnelprobe.Monitor.probe}).items():
        yield name
        if isinstance(member, type) and issubclass(member, BaseException):
            yield from (f"{name} is a {base.__name__}" for base in member.__mro__[1:-2])
            continue
        for place, parameter in enumerate(inspect.signature(member).parameters.values()):
            position = f"{place}: " if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            yield f"{name}({position}{parameter.name}{default})"


def flags(command, path="tunnelprobe"):
    yield path
    for parameter in command.params:
        for flag in (*parameter.opts, *parameter.secondary_opts):
            yield f"{path} {flag}" + (" (required)" if parameter.required else "")
    for name, inner in getattr(command, "commands", {}).items():
        yield from flags(inner, f"{path} {name}")


def columns(folder):
    cache, probes = FIXTURES / "cache-v1.zarr", FIXTURES / "probes-v1.csv"
    grid = pl.DataFrame([(n % 2, n // 2, 50.0 + n) for n in range(12)], ["a", "b", "retained"], orient="row")
    study = folder / "study.toml"
    study.write_text('datasets.a = "digits"\n[[backbones]]\nmodel = "paper:resnet-18"\nrandom_init = true')
    options = {"size": 8, "width": 0.05, "epochs": 1, "per_class": 4}
    tables = {
        "train": tunnelprobe.train("paper:vggm-11", "digits:0-1", folder / "net", **options),
        "list_layers": tunnelprobe.list_layers(folder / "net"),
        "extract": tunnelprobe.extract(folder / "net", {"a": "digits:0-1"}, folder / "c.zarr", per_class=4),
        "cache_info": tunnelprobe.cache_info(cache),
        "fit": tunnelprobe.fit(folder / "c.zarr", solver="ridge", layers="features.2"),
        **{
            f"metrics per {per}": tunnelprobe.metrics(probes, per=per)
            for per in ("dataset", "backbone", "layer")
        },
        "summarize": tunnelprobe.summarize(grid, group="b").drop("b"),
        "compare": tunnelprobe.compare(grid, vary="a", match="b", metric="retained"),
        "shap_slope": tunnelprobe.shap_slope(grid, target="retained", variables="a,b", resamples=0),
        "compression": tunnelprobe.compression(folder / "c.zarr"),
        "rank": tunnelprobe.rank(probes),
        "similarity": tunnelprobe.similarity(folder / "c.zarr"),
        "Monitor.probe": tunnelprobe.Monitor(network(), DATA, folder / "watch", **OPTIONS).probe(0),
        "run_study": tunnelprobe.run_study(study, folder / "out", dry_run=True),
        "doctor": tunnelprobe.doctor(device="cpu"),
    }
    for name, table in tables.items():
        yield from (f"{name} gives {column}: {dtype}" for column, dtype in table.schema.items())


def public_api(folder):
    return {*python_names(), *flags(typer.main.get_command(app)), *columns(folder)}


def test_nothing_public_is_removed_or_changed_and_nothing_new_is_required(tmp_path):
    pinned, present = set(json.loads(PINNED.read_text())), public_api(tmp_path)
    assert sorted(pinned - present) == []
    for line in present - pinned:
        required = line.endswith("(required)") or (line.endswith(")") and "=" not in line)
        owner = line.rsplit(" ", 2)[0] if line.endswith("(required)") else line.partition("(")[0]
        assert not (required and owner in pinned), f"{line} would break existing calls"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        known = json.loads(PINNED.read_text()) if PINNED.exists() else []
        PINNED.write_text(json.dumps(sorted({*known, *public_api(Path(scratch))}), indent=0) + "\n")

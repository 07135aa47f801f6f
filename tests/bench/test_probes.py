import json

import pytest
import torch

from tunnelprobe import InputError, benchmark, fit
from tunnelprobe.bench import doctor
from tunnelprobe.bench.probe_peers import Target, logistic_objective, scikit_learn_probe
from tunnelprobe.bench.workloads import Workload, write_workload


@pytest.mark.slow
def test_every_method_solves_the_same_problems(cli, monkeypatch):
    monkeypatch.setattr("tunnelprobe.bench.timing._LONG_SECONDS", 0)
    flags = (
        "--workload small --probes 2 --rows 600 --peers scikit-learn,adamw,adamw-tensors --device cpu --json"
    )
    rows = {
        (row["solver"], row["method"]): row for row in json.loads(cli("bench", "probes", *flags.split()).out)
    }
    for solver, peer in (("logistic", "scikit-learn"), ("adamw", "DataLoader loop")):
        ours, theirs = rows[solver, "tunnelprobe float32"], rows[solver, peer]
        assert ours["probes"] == theirs["probes"] == 2
        assert ours["speedup"] == pytest.approx(theirs["seconds"] / ours["seconds"])
        assert ours["accuracy"] == pytest.approx(theirs["accuracy"], abs=0.03)
    assert rows["logistic", "tunnelprobe float32"]["objective_gap"] < 0.005
    assert rows["adamw", "tensor loop"]["largest_accuracy_gap"] < 0.05


def test_the_peer_minimises_our_objective_on_our_rows(tmp_path):
    (cache,) = write_workload(Workload((64,), 600, 300, 10), tmp_path)
    target, grid = Target(cache, "synthetic", "layer0"), (10, 0.03, 1e-5)
    theirs, ours = scikit_learn_probe(target, grid, stop_early=False), fit(cache, l2=grid).row(0, named=True)
    assert theirs["l2"] == ours["l2"]
    assert logistic_objective(target, ours["l2"], *theirs["model"]) == pytest.approx(
        ours["objective"], rel=0.005
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workload": "smal"}, "Did you mean small"),
        ({"peers": ["sklearn"]}, "--peers sklearn"),
        ({"caches": ["c.zarr"], "rows": 10}, "make up their own features"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(InputError, match=message):
        benchmark("probes", **options)


def test_the_doctor_says_what_is_on_and_how_to_get_the_rest():
    found = {path: (status, detail) for path, status, detail in doctor.doctor(device="cpu").rows()}
    assert "failed" not in {status for status, _ in found.values()}
    assert found["cuda kernels"][0] == found["cuml"][0] == "off"
    assert "needs a CUDA device" in found["cuml"][1]
    assert found["clusters"][0] == "on"


def test_the_doctor_fails_on_a_wrong_kernel(cli, monkeypatch):
    if doctor.kernels_for(torch.device("cpu")) is None:
        pytest.skip("needs the CPU kernels")
    monkeypatch.setattr(doctor, "disagreements", lambda passes, device: ["adamw_update"])
    result = cli("doctor", "--device", "cpu")
    assert result.status == 1
    assert "adamw_update disagree" in result.out


@pytest.mark.gpu
def test_every_installed_gpu_path_gives_right_answers():
    table = doctor.doctor(device="cuda")
    assert table.filter(status="failed").rows() == []
    assert table.filter(path="cuda")["status"][0] == "on"

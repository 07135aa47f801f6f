"""Real processes, killed while they work. Every run has one thread, since sums depend on the thread count."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from studies import STUDY, results

from tunnelprobe.cluster import open_cluster
from tunnelprobe.study.run import run_study

# Imports once, then for each request forks a command that is killed just before its Nth change to the
# file system. Counting changes rather than seconds makes each moment repeatable.
KILLER = """
import json, os, signal, sys
import torch._dynamo, sklearn.datasets, tunnelprobe.study.run
from tunnelprobe.cli.main import run

for line in sys.stdin:
    arguments, moment, counter = json.loads(line)
    if not (child := os.fork()):
        os.dup2(2, 1)
        out, changes = arguments[arguments.index("--out") + 1], []

        def watch(event, details):
            writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
            ours = writes and str(details[0]).startswith(out)
            if ours or event in ("os.rename", "os.remove", "os.rmdir"):
                changes.append(event)
                if len(changes) == moment:
                    os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(watch)
        status = run(arguments)
        with open(counter, "w") as file:
            file.write(str(len(changes)))
        os._exit(status)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""
ONE_THREAD = os.environ | {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def killed_at(tmp_path_factory):
    """Runs a command; returns None if it was killed at `moment`, and else its count of changes."""
    counter = tmp_path_factory.mktemp("killer") / "count"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", KILLER], env=ONE_THREAD, **pipes) as server:

        def run(moment, *arguments):
            print(
                json.dumps([list(map(str, arguments)), moment, str(counter)]), file=server.stdin, flush=True
            )
            status = int(server.stdout.readline())
            assert status in (0, -signal.SIGKILL)
            return None if status else int(counter.read_text())

        yield run


@pytest.fixture(scope="module")
def clean(killed_at, tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    (folder / "study.toml").write_text(STUDY)
    changes = killed_at(0, "study", folder / "study.toml", "--out", folder / "out", "--drop-caches")
    return folder, changes


def sweep(quick, full):
    return pytest.mark.parametrize("kills", [quick, pytest.param(full, marks=pytest.mark.slow)])


@sweep(3, 100)
@pytest.mark.long
def test_training_killed_at_any_moment_resumes_to_the_same_weights(killed_at, tmp_path, kills):
    command = "train --model paper:vggm-11,depth=6,width=0.0625 --data digits:0-1 --per-class 24 --size 8"
    command = [*command.split(), "--augment", "--epochs", 4, "--batch-size", 16, "--out"]
    changes = killed_at(0, *command, tmp_path / "clean")
    expected = {path.name: path.read_bytes() for path in (tmp_path / "clean").glob("[!.]*")}
    assert set(expected) == {"backbone.json", "model.safetensors"}
    for moment in random.Random(0).sample(range(1, changes + 1), min(kills, changes)):
        out = tmp_path / str(moment)
        assert killed_at(moment, *command, out) is None
        assert killed_at(0, *command, out) is not None
        assert {path.name: path.read_bytes() for path in out.glob("[!.]*")} == expected


@sweep(5, 40)
@pytest.mark.long
def test_a_study_killed_again_and_again_equals_a_clean_one(killed_at, clean, tmp_path, kills):
    folder, changes = clean
    command = ["study", folder / "study.toml", "--out", tmp_path, "--drop-caches"]
    moments = random.Random(kills)
    survived = [killed_at(moments.randint(1, 2 * changes // kills), *command) for _ in range(kills)]
    assert survived.count(None) > kills / 2
    killed_at(0, *command)
    assert results(tmp_path) == results(folder / "out")
    assert not list((tmp_path / "caches").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_an_edit_killed_halfway_and_undone_leaves_no_stale_result(killed_at, clean, tmp_path, seed):
    folder, changes = clean
    out = shutil.copytree(folder / "out", tmp_path / "out")
    (tmp_path / "edited.toml").write_text(STUDY.replace("epochs = 3", "epochs = 2"))
    moment = random.Random(seed).randint(1, changes // 2)
    assert killed_at(moment, "study", tmp_path / "edited.toml", "--out", out) is None
    killed_at(0, "study", folder / "study.toml", "--out", out)
    assert results(out) == results(folder / "out")


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@pytest.mark.skipif(torch.cuda.is_available(), reason="compares with a run on the CPU")
@pytest.mark.long
def test_two_workers_equal_one_process_also_when_one_is_killed_mid_job(clean, tmp_path, monkeypatch):
    folder, _ = clean
    monkeypatch.setattr("tunnelprobe.devices.usable_cores", lambda: 2)
    disturbed = tmp_path / "disturbed"

    def arm():
        """The first worker to save a second epoch dies instead."""

        def watch(event, details):
            target = str(details[1]) if event == "os.rename" else ""
            saving = target.startswith(str(disturbed)) and target.endswith("checkpoint.safetensors")
            if saving and os.path.exists(target) and not (tmp_path / "died").exists():  # noqa: PTH110
                (tmp_path / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)

        sys.addaudithook(watch)

    with open_cluster(workers=2) as cluster:
        client = cluster._client
        client.run(arm)
        for out in (tmp_path / "calm", disturbed):
            jobs = run_study(folder / "study.toml", out, scheduler=client.scheduler.address)
            assert set(jobs["status"]) == {"ran"}
            assert results(out) == results(folder / "out")
            assert (tmp_path / "died").exists() == (out == disturbed)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--workers", "2"]])
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_stopping_a_study_leaves_no_process_behind(tmp_path, flags, stop):
    (tmp_path / "study.toml").write_text(STUDY.replace("epochs = 3", "epochs = 1000000"))
    code = "import signal; signal.signal(2, signal.default_int_handler)"
    code += "; from tunnelprobe.cli.main import main; main()"
    command = [
        sys.executable,
        "-c",
        code,
        "study",
        tmp_path / "study.toml",
        "--out",
        tmp_path / "out",
        *flags,
    ]
    process = psutil.Popen(command, env=ONE_THREAD, stderr=subprocess.PIPE, text=True)
    family = [process]
    try:
        wait_for(lambda: any(tmp_path.glob("out/backbones/*/checkpoint.safetensors")))
        family += process.children(recursive=True)
        process.send_signal(stop)
        errors = process.communicate(timeout=60)[1]  # ends when no child holds the pipe either
        assert process.returncode != 0 and "Traceback" not in errors
    finally:
        for member in family:
            if member.is_running():
                member.kill()

import gc
import os
import tarfile
from pathlib import Path
from types import SimpleNamespace

import pytest

REFERENCE_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"

if "PYTEST_XDIST_WORKER" in os.environ:  # the test workers already fill the cores
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def pytest_addoption(parser):
    parser.addoption("--simulate-gpu", action="store_true", help="run with a simulated CUDA device")


def pytest_collection(session):
    if session.config.getoption("--simulate-gpu"):
        import simulated_cuda

        simulated_cuda.install()


def pytest_collection_finish(session):
    gc.freeze()  # or each collection would walk all that the libraries hold


def pytest_itemcollected(item):
    if "simulated_gpu" in item.fixturenames:
        item.add_marker("gpu")


def pytest_runtest_setup(item):
    """`gpu(real="why")` marks a test that the simulated device cannot run."""
    simulating = item.config.getoption("--simulate-gpu")
    if "simulated_gpu" in item.fixturenames and not simulating:
        pytest.skip("needs --simulate-gpu")
    for marker in item.iter_markers("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device, or --simulate-gpu")
        if simulating and "real" in marker.kwargs:
            pytest.skip(f"needs a real GPU: {marker.kwargs['real']}")


@pytest.fixture
def simulated_gpu():
    """The simulated device, with its counts at zero. A test that asks for it is a `gpu` test."""
    from simulated_cuda import gpu

    if gpu.allocated:
        gc.collect()  # earlier tests' tensors may hang in cycles
    gpu.restore()
    yield gpu
    gpu.restore()


@pytest.fixture(scope="session")
def reference_data(tmp_path_factory):
    """Finds a reference file by name, unpacked if it is an archive. Skips where it is absent."""
    unpacked = tmp_path_factory.mktemp("reference")

    def find(name):
        path = REFERENCE_DATA / name
        if not path.exists():
            pytest.skip(f"the reference file {name} is not part of the repository")
        if not name.endswith(".tar.gz"):
            return path
        folder = unpacked / name.removesuffix(".tar.gz")
        if not folder.exists():
            with tarfile.open(path) as archive:
                archive.extractall(unpacked, filter="data")
        return folder

    return find


@pytest.fixture
def cli(capsys):
    """Runs a command line in this process and returns its status, stdout and stderr."""
    from tunnelprobe.cli.main import run

    def invoke(*arguments):
        capsys.readouterr()
        status = run([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return invoke

import errno
import logging
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tunnelprobe import InputError, locks
from tunnelprobe.locks import locked


def test_writers_take_turns_and_leave_no_lock_file(tmp_path):
    count = tmp_path / "count"
    count.write_text("0")

    def add(_):
        with locked(tmp_path / ".lock", count):
            before = int(count.read_text())
            time.sleep(0.001)
            count.write_text(str(before + 1))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add, range(200)))
    assert count.read_text() == "200"
    assert list(tmp_path.iterdir()) == [count]


def test_a_refused_writer_leaves_the_lock_with_its_holder(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(locks, "_GRACE_SECONDS", 0)
    with caplog.at_level(logging.INFO, "tunnelprobe"), locked(tmp_path / ".lock", tmp_path):
        for _ in range(2):
            with (
                pytest.raises(InputError, match="busy"),
                locked(tmp_path / ".lock", tmp_path, InputError("busy")),
            ):
                pass
    assert not caplog.messages


def test_a_waiting_writer_says_so_and_stops_at_ctrl_c(tmp_path):
    script = (
        "import logging, pathlib, signal, polars; from tunnelprobe.locks import locked\n"
        "logging.basicConfig(level='INFO'); signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "with locked(pathlib.Path('.lock'), pathlib.Path('p.csv')): pass"
    )
    with locked(tmp_path / ".lock", tmp_path):
        waiter = subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stderr=subprocess.PIPE)
        assert b"Waiting for another writer of p.csv" in waiter.stderr.readline()
        waiter.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in waiter.communicate(timeout=30)[1]


@pytest.fixture
def no_flock(monkeypatch):
    """The file system answers as Lustre does when it is mounted without flock."""

    def refuse(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", refuse)
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 1)


def test_without_flock_a_live_holder_keeps_its_lock_beyond_the_lease(tmp_path, no_flock):
    def second_writer():
        with locked(tmp_path / ".lock", tmp_path, InputError("busy")):
            pass

    with locked(tmp_path / ".lock", tmp_path), ThreadPoolExecutor(1) as pool:
        assert str(pool.submit(second_writer).exception()) == "busy"
    second_writer()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("machine", [socket.gethostname(), "another-node"], ids=["here", "elsewhere"])
def test_without_flock_a_killed_holder_does_not_keep_its_lock(tmp_path, no_flock, machine):
    script = f"""
import errno, fcntl, os, pathlib, signal, socket
def refuse(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")
fcntl.flock = refuse
socket.gethostname = lambda: {machine!r}
from tunnelprobe import locks
locks._LEASE_SECONDS = 1
with locks.locked(pathlib.Path(".lock"), pathlib.Path(".")):
    os.kill(os.getpid(), signal.SIGKILL)
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=False).returncode == -9
    (left,) = tmp_path.iterdir()
    assert machine in left.read_text()
    with locked(tmp_path / ".lock", tmp_path, InputError("busy")):
        pass
    assert list(tmp_path.iterdir()) == []

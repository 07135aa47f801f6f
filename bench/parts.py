"""Running commands in turn under one time limit, so that a crash or a hang costs only its own part."""

import json
import os
import re
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

_LACKS_A_LIBRARY = re.compile(r"No module named '(?!tunnelprobe)")
_TAIL = 4000  # characters of a failed part's output

Outcome = dict[str, Any]


def _read_table(printed: str) -> Outcome:
    return {"result": json.loads(printed.splitlines()[-1])}  # a library may have printed before it


@dataclass(frozen=True)
class CheckPart:
    name: str
    seconds: float  # its share of the time; it also gets what the parts before it left over
    command: Sequence[str]
    read: Callable[[str], Outcome] = _read_table  # from what it printed; may also decide the status
    skipped: str | None = None  # why it cannot run here
    left_out: dict[str, str] = field(default_factory=dict)  # a library that it would use, and how to get it


def read_tests(junit: Path) -> Outcome:
    """Counts pytest's results. A test file that needs an absent library is skipped, and named."""
    passed, skipped, failed = 0, {}, {}
    for case in ElementTree.parse(junit).iter("testcase"):
        name = "::".join(filter(None, (case.get("classname"), case.get("name"))))
        fault = next((child for child in case if child.tag in ("failure", "error")), None)
        if fault is not None:
            text = fault.text or fault.get("message", "")
            if fault.get("message") == "collection failure" and _LACKS_A_LIBRARY.search(text):
                skipped[name] = text.strip().splitlines()[-1].removeprefix("E").strip()
            else:
                failed[name] = text[-_TAIL:]
        elif (skip := case.find("skipped")) is not None:
            skipped[name] = skip.get("message", "")
        else:
            passed += 1
    result = {"passed": passed, "failed": failed, "skipped": skipped}
    if failed:
        return {"status": "failed", "error": f"Failed: {', '.join(failed)}", "result": result}
    if not passed:
        return {"status": "skipped", "reason": "no GPU test could run here", "result": result}
    return {"status": "passed", "result": result}


def _execute(command: Sequence[str], limit: float) -> tuple[int | None, str, str]:
    """The exit status, or None past the limit, then stdout and stderr. No process of it is left behind."""
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:
        # A killed command cannot remove its own temporary files.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                env=os.environ | {"TMPDIR": temporary, "PYTHONUNBUFFERED": "1"},
                start_new_session=True,
            )
            try:
                status: int | None = process.wait(limit)
            except subprocess.TimeoutExpired:
                status = None
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        out.seek(0)
        err.seek(0)
        return status, out.read().decode(errors="replace"), err.read().decode(errors="replace")


def run_part(part: CheckPart, limit: float) -> Outcome:
    outcome: Outcome = {"part": part.name, "command": shlex.join(part.command)}
    if part.skipped:
        return outcome | {"status": "skipped", "seconds": 0.0, "reason": part.skipped}
    started = time.monotonic()
    status, printed, logged = _execute(part.command, limit)
    outcome |= {"status": "passed", "seconds": round(time.monotonic() - started, 1)}
    if part.left_out:
        outcome["skipped"] = part.left_out
    try:
        found = {} if status is None else part.read(printed)
    except (ValueError, IndexError, OSError, ElementTree.ParseError):
        found = {}
    if status != 0 or not found:
        cause = f"Stopped at its limit of {limit:.0f} s." if status is None else f"Exit status {status}."
        if "status" not in found or status not in (1, 5):  # pytest's for a failed test, and for none found
            output = f"{printed[-_TAIL:]}\n{logged[-_TAIL:]}".strip()
            found |= {
                "status": "failed",
                "error": cause + ("" if status != 0 else " No result."),
                "output": output,
            }
    return outcome | found


def run_parts(parts: Sequence[CheckPart]) -> Iterator[Outcome]:
    deadline = time.monotonic()
    for part in parts:
        deadline += part.seconds
        yield run_part(part, deadline - time.monotonic())

"""Runs a part in a process of its own, under a time limit, and passes its output on as it comes."""

import contextlib
import enum
import os
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from gpu_check.host import ROOT, CheckError, NotRunError, Setting, library_path, quote

NOT_RUN_STATUS = 77


@dataclass(frozen=True)
class Part:
    name: str
    title: str
    body: Callable[[Setting], None]  # It prints Markdown, and raises if it does not pass.
    limit_seconds: float
    runs_halfstep: bool = True  # Otherwise it does not get the packed libraries.


class Outcome(enum.Enum):
    PASSED = "passed"
    FAILED = "FAILED"
    TIMED_OUT = "FAILED, at its time limit"
    NOT_RUN = "not run"
    NO_TIME = "not run, since the check's time was up"


class Report:
    """Writes to stdout and to a file, a line at a time, so that a run which is cut off has both."""

    def __init__(self, file: TextIO) -> None:
        self.file = file

    def write(self, line: str = "") -> None:
        for stream in (self.file, sys.stdout):
            print(line, file=stream, flush=True)


def run_body(part: Part, setting: Setting) -> int:
    """In the part's own process. Returns its exit status."""
    # The check's programs talk to each other alone, whatever cluster the user works with.
    for name in [name for name in os.environ if name.startswith("HALFSTEP_")]:
        del os.environ[name]
    os.environ |= {"TMPDIR": str(setting.scratch), "HALFSTEP_CACHE": str(setting.scratch / "cache")}
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    if part.runs_halfstep:
        os.environ["LD_LIBRARY_PATH"] = library_path(setting.rehearse)
    try:
        part.body(setting)
    except NotRunError as reason:
        print(f"Not run: {reason}.")
        return NOT_RUN_STATUS
    except CheckError as failure:
        print(f"\nFAILED: {failure}")
        return 1
    except Exception:
        print(f"\nFAILED:\n{quote(traceback.format_exc())}")
        return 1
    return 0


def show_logs(scratch: Path, report: Report) -> None:
    """The daemons' last words, which outlast a part that hung."""
    logs = sorted(scratch.rglob("*.log"), key=lambda log: log.stat().st_mtime)
    for log in logs[-5:]:
        report.write(f"\nThe end of {log.relative_to(scratch)}:")
        report.write(quote(log.read_text(errors="replace"), max_lines=15))


def run_part(part: Part, limit_seconds: float, rehearse: bool, report: Report) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
        command = [sys.executable, "-u", str(ROOT / "python"), "--part", part.name]
        command += ["--inside", scratch, *(["--rehearse"] if rehearse else [])]
        # In a session of its own, so that all that it has started can be ended with it.
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            start_new_session=True,
        )

        def relay() -> None:
            for line in process.stdout or []:
                report.write(line.rstrip("\n"))

        # A process that is stuck in the GPU's driver may outlive SIGKILL, and keep the pipe open.
        reader = threading.Thread(target=relay, daemon=True)
        reader.start()
        try:
            status = process.wait(limit_seconds)
            outcome = {0: Outcome.PASSED, NOT_RUN_STATUS: Outcome.NOT_RUN}.get(
                status, Outcome.FAILED
            )
        except subprocess.TimeoutExpired:
            outcome = Outcome.TIMED_OUT
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            reader.join(timeout=1)
        if outcome is Outcome.TIMED_OUT:
            report.write(f"\nFAILED: it was stopped at its limit of {limit_seconds:.3g} seconds.")
        if outcome in (Outcome.FAILED, Outcome.TIMED_OUT):
            show_logs(Path(scratch), report)
        return outcome

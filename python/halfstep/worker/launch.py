"""The three ways in which a script is started: by `halfstep run`, alone, or on a cluster.

The first two talk to `halfstep run` through files, which cli/local/script_workers.h describes.
"""

import abc
import itertools
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import Error, Invalid, NotAllowed, Unreachable
from ..job import to_json
from ..rows import Row, row
from ..rpc_channel import PathLike, RpcChannel, default_address
from .agent import CHANNEL_OPTIONS

PACKAGE = Path(__file__).resolve().parents[1]
INPUTS = {
    "model": "model",
    "frozen_weights": "frozen weights",
    "optimizer": "optimizer",
    "train_set": "training set",
    "valid_set": "validation set",
    "settings": "text or settings",
}

_default_folders = itertools.count(1)


@dataclass(frozen=True)
class Outcome:
    """How a job has ended."""

    kind: str  # "succeeded", "failed", "invalid" or "interrupted"
    message: str
    job: Row  # As `halfstep status --json` prints it.


def find_difference(own: Row, job: Any) -> str | None:
    """Says how a script's description of itself differs from `job`, a ScriptSpec, if it does."""
    for key, name in INPUTS.items():
        if own.get(key, "") != getattr(job, key):
            return (
                f"this script differs from the job's in its {name}: "
                f"{own.get(key) or 'none'}, where the job has {getattr(job, key) or 'none'}"
                + (" (set a seed before making any at random)" if key == "frozen_weights" else "")
            )
    return None


class Tenure:
    """How long a worker stays. This one stays for any number of jobs, until it is told to stop."""

    is_supervised = False  # If it exits, it is started again.
    exits_when_turned_away = False  # Otherwise it waits for the job's end.
    drain_seconds: float = 10  # How long a worker that is leaving waits for a lost coordinator.

    def outcome(self) -> Outcome | None:
        """Returns how the worker's own job has ended, if it has. It may be called often."""
        return None

    def pass_on_signal(self, number: int) -> bool:
        """Gives a stop signal to whoever stops the job. False if only this worker is to stop."""
        return False


class Launch(Tenure, abc.ABC):
    """How a script finds its coordinator and its job, and learns that the job has ended."""

    name: str
    metrics_address: str | None = "127.0.0.1:0"
    threads: int | None = None  # Its share of the machine's cores, if others are known to be there.
    wants_gpu = False

    @abc.abstractmethod
    def start(self, job: Row, metrics_address: str) -> tuple[RpcChannel, str]:
        """Offers the script's `job`. Returns a channel to the coordinator, and the job's folder."""

    @abc.abstractmethod
    def close(self) -> None:
        """Lets go of all that `start` took."""


def _post_job(mailbox: Path, name: str, job: Row, metrics_address: str) -> None:
    partial = mailbox / f"{name}.partial"
    partial.write_text(json.dumps({"job": to_json(job), "metrics": metrics_address}))
    partial.replace(mailbox / f"{name}.ready")


def _read_outcome(mailbox: Path) -> Outcome | None:
    try:
        return Outcome(**json.loads((mailbox / "outcome").read_bytes()))
    except FileNotFoundError:
        return None


class Supervised(Launch):
    """Started by `halfstep run`, `verify` or `bench`."""

    is_supervised = True
    drain_seconds = float("inf")
    _has_been_used = False

    def __init__(self, launch_file: Path) -> None:
        if Supervised._has_been_used:
            raise Invalid(
                "`halfstep run` trains one job, but the script has started a second; "
                "give each job a script and a --dir of its own"
            )
        Supervised._has_been_used = True
        launch = json.loads(launch_file.read_bytes())
        self._mailbox, self._address = launch_file.parent, launch["coordinator"]
        self.name, self.wants_gpu = launch["name"], launch["wants_gpu"]
        self.threads = launch["threads"]

    def start(self, job: Row, metrics_address: str) -> tuple[RpcChannel, str]:
        _post_job(self._mailbox, self.name, job, metrics_address)
        return RpcChannel(self._address, options=CHANNEL_OPTIONS), "."

    def outcome(self) -> Outcome | None:
        return _read_outcome(self._mailbox)

    def close(self) -> None:
        pass


class Standalone(Launch):
    """Started as `python train.py`. A child `halfstep run` looks after the coordinator."""

    name = "worker-0"

    def __init__(self, folder: PathLike) -> None:
        # The wheel's own programs, or else those of the checkout that this package is in.
        places = [PACKAGE / "native/bin", PACKAGE.parents[1] / "build/bin", *os.get_exec_path()]
        program = shutil.which("halfstep", path=os.pathsep.join(map(str, places)))
        if program is None:
            raise Error(
                "the halfstep program is not on PATH, and this package was installed without it; "
                "install the full wheel, or set HALFSTEP_COORDINATOR and HALFSTEP_JOB for a cluster"
            )
        self._program, self._folder = program, Path(folder).expanduser()
        self._mailbox = Path(tempfile.mkdtemp(prefix="halfstep-"))
        self._run: subprocess.Popen[bytes] | None = None

    def start(self, job: Row, metrics_address: str) -> tuple[RpcChannel, str]:
        _post_job(self._mailbox, self.name, job, metrics_address)
        sys.stdout.flush()
        flags = [f"--dir={self._folder}", f"--mailbox={self._mailbox}", "--", f"{script_name()}.py"]
        # In a session of its own, so that it gets each signal once, from this process.
        self._run = subprocess.Popen(
            [self._program, "run", *flags],
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        launch_file = self._mailbox / f"{self.name}.launch"
        while not launch_file.exists():
            if outcome := self.outcome():
                raise (Invalid if outcome.kind == "invalid" else Error)(outcome.message)
            time.sleep(0.005)
        address = json.loads(launch_file.read_bytes())["coordinator"]
        return RpcChannel(address, options=CHANNEL_OPTIONS), "."

    def outcome(self) -> Outcome | None:
        if self._run is None or self._run.poll() is None:
            return None
        if outcome := _read_outcome(self._mailbox):
            return outcome
        said = self._run.communicate()[1].decode(errors="replace").strip()
        kind = "invalid" if self._run.returncode == 2 else "failed"
        return Outcome(kind, said.removeprefix("halfstep: ") or "`halfstep run` was killed", {})

    def pass_on_signal(self, number: int) -> bool:
        if self._run is not None:
            self._run.send_signal(number)
        return self._run is not None

    def close(self) -> None:
        if self._run is not None:
            with self._run:
                self._run.kill()
        shutil.rmtree(self._mailbox, ignore_errors=True)


class OnCluster(Launch):
    """Started anywhere, with $HALFSTEP_COORDINATOR and $HALFSTEP_JOB."""

    exits_when_turned_away = True
    POLL_SECONDS = 0.25
    ENDED = ("succeeded", "failed", "cancelled")

    def __init__(self, address: str, job_name: str) -> None:
        self._address, self._job_name = address, job_name
        self.name = os.environ.get("HALFSTEP_NAME") or f"{socket.gethostname()}-{os.getpid()}"
        self.metrics_address = os.environ.get("HALFSTEP_METRICS")
        self._control: RpcChannel | None = None
        self._job_id = ""
        self._next_poll = 0.0
        self._had_ended = False

    def _open(self) -> RpcChannel:
        token_file, ca_file = map(os.environ.get, ("HALFSTEP_TOKEN_FILE", "HALFSTEP_CA_FILE"))
        return RpcChannel(self._address, None, token_file, ca_file, CHANNEL_OPTIONS)

    def start(self, job: Row, metrics_address: str) -> tuple[RpcChannel, str]:
        self._control = self._open()
        deadline = time.monotonic() + 120  # The coordinator may be restarting.
        while True:
            try:
                found = self._join(self._control, job)
                break
            except Unreachable as error:
                if time.monotonic() > deadline or "handshake" in str(error).lower():
                    raise
                time.sleep(0.5)
            except NotAllowed as error:
                raise NotAllowed(f"{error}; check HALFSTEP_TOKEN_FILE", error.code) from None
        self._job_id, self._had_ended = found["id"], found["state"] in self.ENDED
        if not self._had_ended:
            say(f"working on {self._job_id}; `halfstep watch {self._job_id}` shows its progress")
        return self._open(), found["folder"]

    def _join(self, control: RpcChannel, job: Row) -> Row:
        """Submits the job if this is its first worker, or resumes it if the script has changed."""
        text, overrides = to_json(job).encode(), [f"name={to_json(self._job_name)}"]
        parsed = control.call("JobService/ParseJob", text=text, overrides=overrides)
        for note in parsed.notes:
            warnings.warn(note, stacklevel=2)
        try:
            key = f"script:{self._job_name}"[:100]
            found = control.call("JobService/SubmitJob", spec=parsed.spec, idempotency_key=key).job
        except Invalid as error:
            if error.code != "ALREADY_EXISTS":
                raise
            found = control.call("JobService/GetJob", job=self._job_name).job
        if not found.spec.HasField("script"):
            raise Invalid(f"HALFSTEP_JOB names {found.id}, which is no script's; choose a new name")
        if find_difference(job["script"], found.spec.script):
            try:
                found = control.call("JobService/ResumeJob", job=found.id, spec=parsed.spec).job
            except Error as error:
                if error.code != "FAILED_PRECONDITION":  # Another worker may have been first.
                    raise
                found = control.call("JobService/GetJob", job=found.id).job
        if difference := find_difference(job["script"], found.spec.script):
            raise Invalid(f"cannot join {found.id}, since {difference}")
        return row(found)

    def outcome(self) -> Outcome | None:
        if self._control is None or time.monotonic() < self._next_poll:
            return None
        self._next_poll = time.monotonic() + self.POLL_SECONDS
        try:
            job = row(self._control.call("JobService/GetJob", 2, job=f"id:{self._job_id}").job)
        except Invalid:
            raise
        except Error:
            return None  # The coordinator is away, or its tokens are being rotated.
        if job["state"] not in self.ENDED:
            return None
        message = f"{job['id']} {job['state']}: {job['reason']}".rstrip(": ")
        if self._had_ended:
            message += f"; `halfstep resume {job['id']}` queues it again"
        kind = job["state"].replace("cancelled", "failed")
        return Outcome("invalid" if job["invalid"] else kind, message, job)

    def close(self) -> None:
        if self._control is not None:
            self._control.close()


def say(line: str) -> None:
    """Writes a line for the user to standard error, as the `halfstep` program would."""
    print(f"halfstep: {line}", file=sys.stderr)


def script_file() -> Path | None:
    """The file that Python was started with, if there is one."""
    name = getattr(sys.modules["__main__"], "__file__", None)
    return Path(name) if name and os.path.isfile(name) else None


def script_name() -> str:
    return (script_file() or Path("job")).stem


def choose_launch(folder: PathLike | None) -> Launch:
    """Goes by the environment. `folder` is the run folder of a script that is started alone."""
    if launch_file := os.environ.get("HALFSTEP_LAUNCH"):
        return Supervised(Path(launch_file))
    if job_name := os.environ.get("HALFSTEP_JOB"):
        return OnCluster(default_address(), job_name)
    if os.environ.get("HALFSTEP_COORDINATOR"):
        say("training on this machine alone; to use HALFSTEP_COORDINATOR, set HALFSTEP_JOB=NAME")
    if folder is None:
        # A script that trains several models must not have each resume from the one before.
        number = next(_default_folders)
        folder = Path("runs", script_name() + (f"-{number}" if number > 1 else ""))
    return Standalone(folder)

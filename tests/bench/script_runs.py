"""Starts script_step.py under each system, and reads the times of its steps."""

import contextlib
import itertools
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from timing import HERE

SCRIPT = HERE / "script_step.py"


@dataclass(frozen=True)
class Run:
    folder: Path
    processes: list["subprocess.Popen[bytes]"]

    def lines(self) -> dict[int, list[tuple[float, int]]]:
        """By the worker's process id: each update's time, and the GPU's peak memory by then."""
        found = {}
        for path in self.folder.glob("times-*"):
            rows = map(str.split, path.read_text().split("\n")[:-1])
            found[int(path.name[6:])] = [(float(at), int(peak)) for at, peak in rows]
        return found

    def times(self) -> dict[int, list[float]]:
        return {pid: [at for at, _ in rows] for pid, rows in self.lines().items()}

    def await_steps(self, workers: int, steps: int) -> None:
        deadline = time.monotonic() + 600
        while sum(len(times) >= steps for times in self.times().values()) < workers:
            if time.monotonic() > deadline or any(p.poll() is not None for p in self.processes):
                raise RuntimeError((self.folder / "output.log").read_text()[-3000:])
            time.sleep(0.25)

    def time_steps(self, workers: int, seconds: float) -> list[float]:
        """The lengths of the steps that follow a warm-up."""
        self.await_steps(workers, 3)
        start = time.time()
        time.sleep(seconds)
        self.await_steps(workers, 7)
        times = next(iter(self.times().values()))
        timed = [at for at in times if at > start]
        return [b - a for a, b in itertools.pairwise(timed if len(timed) > 3 else times[-4:])]


def _kibibytes(path: str, key: str) -> int:
    found = re.search(rf"^{key}:\s*(\d+) kB", Path(path).read_text(), re.MULTILINE)
    return int(found[1]) if found else 0


def peak_bytes(pid: int) -> int:
    """A worker's peak resident memory, with the pages that its children do not share with it."""
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    own = sum(_kibibytes(f"/proc/{child}/smaps_rollup", "Private_Dirty") for child in children)
    return (_kibibytes(f"/proc/{pid}/status", "VmHWM") + own) << 10


@contextlib.contextmanager
def running(
    system: str,
    shape: str,
    workers: int,
    flags: Sequence[str] = (),
    *,
    halfstep: Sequence[object] = (),
    variables: dict[str, str] | None = None,
) -> Iterator[Run]:
    """`flags` go to script_step.py. `halfstep` is the command that starts a script under it."""
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/output.log", "w") as log:
        words = [system, shape, folder, f"--workers={workers}", *flags]
        commands = [[sys.executable, SCRIPT, *words, f"--rank={rank}"] for rank in range(workers)]
        if system == "halfstep":
            own = [SCRIPT, f"--dir={folder}/run", f"--workers={workers}", "--", *words]
            commands = [[*halfstep, *own]]
        environment = os.environ | {"HALFSTEP_PYTHON": sys.executable} | (variables or {})
        processes = []
        try:
            for rank, command in enumerate(commands):
                if "--device=cuda" in flags and system != "halfstep":
                    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
                    environment["CUDA_VISIBLE_DEVICES"] = visible[rank]
                words = list(map(str, command))
                processes.append(subprocess.Popen(words, env=environment, stdout=log, stderr=log))
            yield Run(Path(folder), processes)
        finally:
            for process in processes:
                process.kill()
                process.wait()
            time.sleep(0.2)  # The children of `halfstep run` end just after it.

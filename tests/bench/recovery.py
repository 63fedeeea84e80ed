"""Times recovery from SIGKILL, in turns with torchrun, and what a checkpoint costs."""

import argparse
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from timing import HERE, SHAPES, write_job

T = TypeVar("T")


def wait_for(condition: Callable[[], T]) -> T:
    deadline = time.monotonic() + 300
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError
        time.sleep(0.1)
    return result


def lines(path: Path) -> list[str]:
    return path.read_text().split("\n")[:-1] if path.exists() else []


@contextmanager
def running(*command: str) -> Iterator[Path]:
    """FOLDER in the command stands for the temporary folder that this yields."""
    quiet = subprocess.DEVNULL
    with tempfile.TemporaryDirectory() as folder:
        words = [folder if word == "FOLDER" else word for word in command]
        with subprocess.Popen(words, stdout=quiet, stderr=quiet) as process:
            try:
                yield Path(folder)
            finally:
                process.terminate()


def halfstep(job: Path, *flags: str) -> list[str]:
    program = str(HERE.parents[1] / "build/bin/halfstep")
    return [
        program,
        "run",
        str(job),
        "--dir",
        "FOLDER",
        "--workers=2",
        "--threads=1",
        "--device=cpu",
        *flags,
    ]


def events(folder: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in lines(folder / "history.jsonl")]


def verdicts(folder: Path) -> list[float]:
    return [event["time"] for event in events(folder) if event.get("verdict") == "apply"]


def recover_halfstep(job: Path, coordinator: bool) -> float:
    with running(*halfstep(job)) as folder:
        wait_for(lambda: len(verdicts(folder)) > 20)
        daemons = json.loads((folder / "run.json").read_text())
        killed = time.time()
        os.kill(
            (daemons["coordinator"] if coordinator else daemons["workers"][1])["pid"],
            signal.SIGKILL,
        )
        formed = wait_for(lambda: [e["time"] for e in events(folder) if e.get("generation", 0) > 1])
        return wait_for(lambda: [at for at in verdicts(folder) if at > formed[0]])[0] - killed


def recover_torchrun(job: Path) -> float:
    flags = ["--nproc-per-node=2", "--max-restarts=3", "--monitor-interval=0.1"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = [str(HERE / "pytorch_elastic.py"), str(job), "FOLDER"]
    with running(sys.executable, "-m", "torch.distributed.run", *flags, *local, *script) as folder:
        wait_for(lambda: len(lines(folder / "steps")) > 20)
        victim = lines(folder / "steps")[-1].split()[1]
        killed = time.time()
        os.kill(int(victim), signal.SIGKILL)
        later = wait_for(
            lambda: [line for line in lines(folder / "steps") if line.split()[1] != victim]
        )
        return float(later[0].split()[0]) - killed


def checkpoint_cost(job: Path, interval: int = 20, count: int = 10) -> tuple[float, float]:
    """In steps: the stall at the snapshot, and all that is lost until the files are in place."""
    with running(*halfstep(job, f"--set=checkpoint.every_steps={interval}")) as folder:
        wait_for(lambda: len(verdicts(folder)) > interval * (count + 1))
        gaps = [b - a for a, b in itertools.pairwise(verdicts(folder))]
    spans = [gaps[n * interval - 1 : (n + 1) * interval - 1] for n in range(1, count + 1)]
    half = interval // 2
    usual = statistics.median(gap for span in spans for gap in span[half:])
    stall = statistics.median(span[0] - usual for span in spans)
    whole = statistics.median(sum(span[:half]) - sum(span[half:]) for span in spans)
    return stall / usual, whole / usual


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--job", type=Path, help="for Halfstep, a job file of the shape `tiny`")
    options = parser.parse_args()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as folder:
        job = write_job(SHAPES["tiny"], Path(folder))
        ours = options.job or job
        rounds = [
            (recover_halfstep(ours, False), recover_halfstep(ours, True), recover_torchrun(job))
            for _ in range(options.rounds)
        ]
        print("| Killed | Median seconds to the next step | Longest |\n|---|---|---|")
        names = ("A worker", "The coordinator", "A worker under torchrun")
        for name, times in zip(names, zip(*rounds, strict=True), strict=True):
            print(f"| {name} | {statistics.median(times):.3f} | {max(times):.3f} |")
        stall, whole = checkpoint_cost(ours)
        print(f"\nA checkpoint stalls for {stall:.2f} steps, and costs {whole:.2f} in all.")


if __name__ == "__main__":
    main()

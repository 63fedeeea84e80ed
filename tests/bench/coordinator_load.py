"""Measures a real coordinator under workers that answer at once, and prints tables."""

import argparse
import itertools
import json
import math
import os
import signal
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

BUILD = Path(__file__).resolve().parents[2] / "build"


class Load:
    """A coordinator with one endless job. `victims` count the workers of further processes."""

    def __init__(self, workers: int, stack: ExitStack, victims: Sequence[int] = ()) -> None:
        self.stack = stack
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        places = ["--state-dir", f"{folder}/state", "--volume", str(folder)]
        ports = ["--listen=127.0.0.1:0", "--metrics=127.0.0.1:0", f"--ready-file={folder}/ready"]
        self.pid = self.start("bin/halfstep-coordinator", *places, *ports).pid
        while not (folder / "ready").exists():
            time.sleep(0.01)
        self.address = json.loads((folder / "ready").read_text())["address"]
        self.start("test_bin/load_generator", self.address, str(workers - sum(victims)))
        self.victims = [
            self.start("test_bin/load_generator", self.address, str(count), f"victim-{index}")
            for index, count in enumerate(victims)
        ]
        while len(json.loads(self.call("workers"))) < workers:
            time.sleep(0.5)
        job = {
            "model": {"config": {"model_type": "gpt2"}},
            "data": {"train": ["none"]},
            "steps": 10**12,
            "batch": {"size": workers},
            "workers": {"min": workers - sum(victims), "max": workers},
            "checkpoint": {"every_steps": 0},
        }
        (folder / "job.json").write_text(json.dumps(job))
        self.call("submit", f"{folder}/job.json")
        while self.step() < 20:
            time.sleep(0.1)

    def start(self, program: str, *arguments: str) -> "subprocess.Popen[bytes]":
        quiet = subprocess.DEVNULL
        process = subprocess.Popen([BUILD / program, *arguments], stdout=quiet, stderr=quiet)
        self.stack.callback(process.wait)
        self.stack.callback(process.kill)
        return process

    def call(self, *arguments: str) -> bytes:
        command = [str(BUILD / "bin/halfstep"), *arguments, "--json", "--coordinator", self.address]
        return subprocess.check_output(command, stderr=subprocess.DEVNULL)

    def step(self) -> int:
        return int(json.loads(self.call("status", "job-1")).get("progress", {}).get("step", 0))

    def history(self, event: str) -> list[dict[str, Any]]:
        lines = map(json.loads, self.call("history", "job-1").splitlines())
        return [line for line in lines if line["event"] == event]

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rsplit(")", 1)[1].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def resident_mib(self) -> float:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split("VmRSS:")[1].split()[0]) / 1024

    def measure(self, seconds: float) -> tuple[float, float]:
        """Returns steps a second, and the coordinator's CPU seconds a step."""
        step, cpu, start = self.step(), self.cpu_seconds(), time.monotonic()
        time.sleep(seconds)
        steps = self.step() - step
        return steps / (time.monotonic() - start), (self.cpu_seconds() - cpu) / steps


@contextmanager
def load(workers: int) -> Iterator[Load]:
    with ExitStack() as stack:
        yield Load(workers, stack)


def scaling(seconds: float, rounds: int = 5) -> None:
    """The sizes take turns, and each figure is a median."""
    runs: dict[int, list[tuple[float, float, float]]] = {64: [], 256: [], 1024: []}
    for _, workers in itertools.product(range(rounds), runs):
        with load(workers) as cluster:
            runs[workers].append((*cluster.measure(seconds / 3), cluster.resident_mib()))
    print("| Workers | Steps/s | CPU µs per worker per step | MiB |\n|---|---|---|---|")
    for workers, figures in runs.items():
        rate, cpu, memory = map(statistics.median, zip(*figures, strict=True))
        print(f"| {workers} | {rate:.0f} | {1e6 * cpu / workers:.1f} | {memory:.0f} |", flush=True)


def outage(workers: int, seconds: float) -> None:
    """Kills a tenth of the workers at once, and later freezes another tenth."""
    tenth = math.ceil(workers / 10)
    print("\n| Workers | After | Seconds to the next step | Steps/s | MiB | Others dropped |")
    print("|---|---|---|---|---|---|")
    with ExitStack() as stack:
        cluster = Load(workers, stack, victims=(tenth, tenth))
        blows = [("the start", None), ("a kill", signal.SIGKILL), ("a freeze", signal.SIGSTOP)]
        for index, (name, blow) in enumerate(blows):
            start, left = time.time(), workers - index * tenth
            if blow is not None:
                cluster.victims[index - 1].send_signal(blow)
            while all(e["workers"] > left for e in cluster.history("attempt")):
                time.sleep(1)
            resumed = next(e["time"] for e in cluster.history("attempt") if e["workers"] <= left)
            rate = cluster.measure(seconds)[0]
            lost = [e for e in cluster.history("warning") if "lost worker load-" in e["message"]]
            pause = "" if blow is None else f"{resumed - start:.1f}"
            row = [
                f"{left:,}",
                name,
                pause,
                f"{rate:.1f}",
                f"{cluster.resident_mib():.0f}",
                len(lost),
            ]
            print("| " + " | ".join(map(str, row)) + " |", flush=True)


def slow_watcher(seconds: float) -> None:
    ratios = []
    with load(4) as cluster:
        for _ in range(5):
            alone = cluster.measure(seconds / 5)[0]
            watch = cluster.start(
                "bin/halfstep", "watch", "job-1", "--coordinator", cluster.address
            )
            time.sleep(0.1)
            watch.send_signal(signal.SIGSTOP)
            time.sleep(1)  # Until the buffers between them are full.
            ratios.append(cluster.measure(seconds / 5)[0] / alone)
            watch.kill()
    print(f"\nSteps/s beside a frozen `watch`, against none: {statistics.median(ratios):.2f}")


def endurance(steps: int) -> None:
    print("\n| Step | MiB |\n|---|---|")
    with load(1) as cluster:
        for goal in (steps // 10, steps // 2, steps):
            while cluster.step() < goal:
                time.sleep(1)
            print(f"| {goal:,} | {cluster.resident_mib():.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=8, help="for each figure")
    parser.add_argument("--steps", type=int, default=10**6, help="over which to watch its memory")
    options = parser.parse_args()
    scaling(options.seconds)
    outage(4096, options.seconds)
    slow_watcher(options.seconds)
    endurance(options.steps)


if __name__ == "__main__":
    main()

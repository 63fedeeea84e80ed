"""A script under `fit`, in turns with DistributedDataParallel and torchft, on two CPU workers.

torchft listens on every address, so scripts/bench starts this in a network namespace.
"""

import argparse
import contextlib
import itertools
import os
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

from script_runs import Run, peak_bytes, running
from timing import HERE

ROOT = HERE.parents[1]
WORKERS = 2
LIGHTHOUSE = """\
import sys, torchft._torchft as ft
server = ft.LighthouseServer("[::]:0", 1, 100, 100, heartbeat_timeout_ms=500)
print(server.address(), flush=True)
sys.stdin.read()
"""


@contextlib.contextmanager
def started(system: str, shape: str) -> Iterator[Run]:
    variables = {"PYTHONPATH": str(ROOT / ("build/torchft" if system == "torchft" else "python"))}
    with contextlib.ExitStack() as stack:
        flags = []
        if system == "torchft":
            lighthouse = subprocess.Popen(
                [sys.executable, "-c", LIGHTHOUSE],
                env=os.environ | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                text=True,
            )
            stack.enter_context(lighthouse)
            stack.callback(lighthouse.kill)
            flags = [f"--lighthouse={next(iter(lighthouse.stdout or [])).strip()}"]
        command = [ROOT / "build/bin/halfstep", "run", "--device=cpu"]
        with running(system, shape, WORKERS, flags, halfstep=command, variables=variables) as run:
            yield run


def compare_steps(shape: str, systems: list[str], rounds: int, seconds: float) -> None:
    found: dict[str, list[tuple[float, float, int]]] = {system: [] for system in systems}
    for _ in range(rounds):
        for system in systems:
            with started(system, shape) as run:
                steps = run.time_steps(WORKERS, seconds)
                most = max(map(peak_bytes, run.times()))
                found[system].append((statistics.median(steps), statistics.mean(steps), most))
    for system, own in found.items():
        ratios = [
            statistics.median(a[i] / b[i] for a, b in zip(own, found["ddp"], strict=True))
            for i in range(3)
        ]
        step, peak = (statistics.median(one[i] for one in own) for i in (0, 2))
        print(
            f"| {shape} | {system} | {1000 * step:.2f} | {ratios[0]:.3f} | {ratios[1]:.3f} "
            f"| {peak / 2**20:.0f} | {ratios[2]:.3f} |",
            flush=True,
        )


def time_recovery(system: str) -> float:
    """From SIGKILL to the first update that the survivor has made without its peer."""
    with started(system, "mlp") as run:
        run.await_steps(WORKERS, 200)
        survivor, victim = sorted(run.times())
        killed = time.time()
        os.kill(victim, signal.SIGKILL)
        time.sleep(2)
        # An update or two may come of sums that were complete before the kill.
        later = [killed, *(at for at in run.times()[survivor] if at > killed)][:5]
        if len(later) < 5:
            return float("inf")
        return max(itertools.pairwise(later), key=lambda gap: gap[1] - gap[0])[1] - killed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["small", "mlp", "recovery"]
    parser.add_argument("--part", action="append", choices=parts)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=10, help="for each turn of `small`")
    options = parser.parse_args()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    chosen = options.part or parts
    print("| Model | System | Step, ms | Median / DDP's | Mean / DDP's | Peak MiB | Peak / DDP's |")
    print("|---|---|---|---|---|---|---|")
    if "small" in chosen:
        compare_steps("small", ["halfstep", "ddp"], options.rounds, options.seconds)
    if "mlp" in chosen:
        compare_steps("mlp", ["halfstep", "ddp", "torchft"], options.rounds, 3)
    if "recovery" in chosen:
        systems = ("halfstep", "torchft")
        rounds = [[time_recovery(system) for system in systems] for _ in range(options.rounds)]
        print(
            "\n| System | Median seconds from SIGKILL to the next step | Longest |\n|---|---|---|"
        )
        for system, times in zip(systems, zip(*rounds, strict=True), strict=True):
            print(f"| {system} | {statistics.median(times):.3f} | {max(times):.3f} |")


if __name__ == "__main__":
    main()

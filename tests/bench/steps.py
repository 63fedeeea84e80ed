"""Times whole steps against PyTorch's, in turns, and prints the tables of docs/performance.md."""

import argparse
import contextlib
import itertools
import json
import re
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from timing import HERE, SHAPES, Measurement, processor, pytorch, time_halfstep, write_job

BUILD = HERE.parents[1] / "build"
PAGE = HERE.parents[1] / "docs/performance.md"
MODES = {
    "eager": (),
    "compiled": ("--compile",),
    "BF16": ("--bf16",),
    "BF16, compiled": ("--bf16", "--compile"),
}
Turns = dict[str, list[Measurement]]


@contextlib.contextmanager
def job_of(shape: str, mebibytes: int = 1) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield write_job(SHAPES[shape], Path(folder), mebibytes=mebibytes)


def halfstep(
    job: Path, threads: int, *flags: str, steps: int = 3
) -> Callable[[float], Measurement]:
    flags = ("--device=cpu", f"--threads={threads}", *flags)
    return lambda seconds: time_halfstep(BUILD, job, seconds, *flags, least_steps=steps)


def two_at_once(side: Callable[[], Measurement]) -> Measurement:
    """Runs two copies that have nothing in common but the machine, and pools their steps."""
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda _: side(), range(2))
    return Measurement(first.seconds + second.seconds, first.peak_bytes)


def alternate(sides: dict[str, Callable[[], Measurement]], rounds: int) -> Turns:
    turns: Turns = defaultdict(list)
    for _, (name, side) in itertools.product(range(rounds), sides.items()):
        turns[name].append(side())
        print(f"  {name}: {1000 * turns[name][-1].median:.1f} ms", file=sys.stderr)
    return turns


def best(turns: list[Measurement]) -> float:
    """Other work on the machine only ever adds time."""
    return min(turn.median for turn in turns)


def table(*rows: list[str]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([lines[0], "|---" * len(rows[0]) + "|", *lines[1:]])


def microbenchmark(name: str, copies: int = 1) -> list[dict[str, Any]]:
    """Runs so many copies at once, and returns the result of each."""
    program = str(BUILD / "test_bin/kernels_bench")
    command = [program, f"--benchmark_filter={name}", "--benchmark_format=json"]
    running = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(copies)]
    return [json.loads(copy.communicate()[0])["benchmarks"][0] for copy in running]


def fma_ceiling(threads: int) -> float:
    """Of so many cores at once, in operations a second."""
    return float(sum(result["FLOP"] for result in microbenchmark("FmaCeiling", threads)))


def profile(shape: str, rounds: int) -> dict[str, Any]:
    """Of the median round by its share of the ceiling, which changes with the clock's speed."""
    profiles = []
    with job_of(shape) as job:
        command = [str(BUILD / "bin/halfstep"), "bench", str(job), "--profile", "--json"]
        for _ in range(rounds):
            output = subprocess.check_output([*command, "--device=cpu", "--threads=1"])
            profiles.append({**json.loads(output)[0], "ceiling": fma_ceiling(1)})
    profiles.sort(key=lambda one: one["ceiling"] * sum(part["seconds"] for part in one["phases"]))
    return profiles[rounds // 2]


def bf16_slowdown() -> float:
    """How much longer PyTorch takes in BF16 than in FP32, on the tiny shape."""
    with job_of("tiny") as job, pytorch(job, 1) as plain, pytorch(job, 1, "--bf16") as bf16:
        return bf16(1).median / plain(1).median


@dataclass
class Race:
    shape: str
    threads: int
    turns: Turns
    ceiling: float

    @staticmethod
    def run(shape: str, threads: int, modes: list[str], options: argparse.Namespace) -> "Race":
        print(f"{shape} with {threads} threads", file=sys.stderr)
        ceilings = [fma_ceiling(threads)]
        with job_of(shape) as job, contextlib.ExitStack() as stack:
            sides = {
                recipe: halfstep(job, threads, f"--set=precision.recipe={recipe}")
                for recipe in ("fp16", "bf16")
            }
            for mode in modes:
                sides[mode] = stack.enter_context(pytorch(job, threads, *MODES[mode]))
                sides[mode](0)  # So that no one is timed while it compiles.
            timed = {name: partial(side, options.seconds) for name, side in sides.items()}
            turns = alternate(dict(timed), options.rounds)
        return Race(shape, threads, turns, max(*ceilings, fma_ceiling(threads)))

    def row(self, operations: float) -> list[str]:
        shape = SHAPES[self.shape]
        seconds = {name: best(turns) for name, turns in self.turns.items()}
        peers = [name for name in seconds if name in MODES]
        in_fp32 = min(
            (name for name in peers if "--bf16" not in MODES[name]), key=seconds.__getitem__
        )
        our_peak = max(turn.peak_bytes for turn in self.turns["fp16"])
        their_peak = min(turn.peak_bytes for name in peers for turn in self.turns[name])
        return [
            self.shape,
            str(self.threads),
            f"{shape.batch * shape.length / seconds['fp16']:,.0f}",
            f"{shape.batch * shape.length / seconds[in_fp32]:,.0f}, {in_fp32}",
            f"{seconds[in_fp32] / seconds['fp16']:.2f}",
            f"{shape.batch * shape.length / seconds['bf16']:,.0f}",
            f"{min(seconds[name] for name in peers) / seconds['bf16']:.2f}",
            f"{operations / seconds['fp16'] / self.ceiling:.0%}",
            f"{our_peak >> 20:,}",
            f"{our_peak / their_peak:.2f}",
        ]


def speeds(profiles: dict[str, dict[str, Any]], options: argparse.Namespace) -> str:
    slowdown = bf16_slowdown()
    # Without the instructions for it, BF16 would only make this take hours.
    modes = [mode for mode, flags in MODES.items() if slowdown < 2 or "--bf16" not in flags]
    races = [
        Race.run(shape, threads, modes, options)
        for shape, threads in itertools.product(options.shapes, options.threads)
    ]
    operations = {shape: one["flops"] * one["step_seconds"] for shape, one in profiles.items()}
    header = [
        "Shape",
        "Threads",
        "`fp16` tokens/s",
        "PyTorch FP32",
        "Ratio",
        "`bf16` tokens/s",
        "Ratio to PyTorch's best",
    ]
    rows = table(
        [*header, "`fp16` of the ceiling", "Peak MiB", "Over PyTorch's"],
        *(race.row(operations[race.shape]) for race in races),
    )
    ceiling = max(race.ceiling / race.threads for race in races)
    return (
        f"{rows}\n\nThe processor is {processor()}. Its ceiling is {ceiling / 1e9:.0f} GFLOP/s for"
        f" a core. On tiny, PyTorch takes {slowdown:.1f} times as long in BF16 as in FP32."
    )


def overheads(options: argparse.Namespace) -> str:
    steps = 40
    with job_of("small") as small, job_of("tiny", 10) as tiny, job_of("tiny", 100) as large:
        sides = {
            "threads": partial(halfstep(small, 2), options.seconds),
            "workers": partial(halfstep(small, 1, "--workers=2"), options.seconds),
            "apart": partial(two_at_once, partial(halfstep(small, 1), 2 * options.seconds)),
            "tiny apart": partial(two_at_once, partial(halfstep(tiny, 1), options.seconds)),
            "tiny threads": partial(halfstep(tiny, 2), options.seconds),
            "tiny": partial(halfstep(tiny, 2, steps=steps), 0),
            "steps": partial(halfstep(tiny, 2, steps=10 * steps), 0),
            "corpus": partial(halfstep(large, 2, steps=steps), 0),
        }
        turns = alternate(dict(sides), options.rounds)
    turns["steps"] = [
        Measurement(turn.seconds[-steps:], turn.peak_bytes) for turn in turns["steps"]
    ]
    trips = [microbenchmark("CoreRoundTrip")[0]["real_time"] for _ in range(10)]
    barrier = statistics.median(
        1 - busy / whole
        for turn in turns["tiny"]
        for busy, whole in zip(turn.busy_seconds, turn.seconds, strict=True)
    )

    def growth(name: str) -> str:
        peak, before = (max(turn.peak_bytes for turn in turns[key]) for key in (name, "tiny"))
        return f"{best(turns[name]) / best(turns['tiny']):.2f}, {peak / before:.2f}"

    return table(
        ["What", "Measured"],
        [
            "The speed of 2 workers of 1 thread, over that of 1 worker of 2, on small",
            f"{best(turns['threads']) / best(turns['workers']):.2f}",
        ],
        [
            "The speed of 2 threads, over that of two separate jobs of 1 thread together, on small",
            f"{best(turns['apart']) / 2 / best(turns['threads']):.2f}",
        ],
        ["The same on tiny", f"{best(turns['tiny apart']) / 2 / best(turns['tiny threads']):.2f}"],
        [
            "A cache line's way to the other core and back",
            f"{min(trips):.0f} to {max(trips):.0f} ns",
        ],
        ["The share of a step in which the worker waits, on tiny with 2 threads", f"{barrier:.1%}"],
        [f"A step's time and the memory after {10 * steps} steps, over {steps}", growth("steps")],
        ["The same with 100 MiB of text, over 10", growth("corpus")],
    )


def breakdown(profiles: dict[str, dict[str, Any]]) -> str:
    rows: dict[str, dict[str, str]] = defaultdict(dict)
    for kind, (shape, one) in itertools.product(("phases", "kernels"), profiles.items()):
        whole = sum(phase["seconds"] for phase in one["phases"])
        parts = one[kind]
        if pair := [part for part in parts if part["name"].startswith("Attention")]:
            both = {key: sum(part[key] for part in pair) for key in ("seconds", "operations")}
            parts = [*parts, {"name": "Attention` and `AttentionBackward", **both}]
        for part in parts:
            cell = f"{part['seconds'] / whole:.1%}"
            if "operations" in part:
                cell += f" at {part['operations'] / part['seconds'] / one['ceiling']:.0%}"
            if part["seconds"] > whole / 200:
                name = part["name"].capitalize() if kind == "phases" else f"`{part['name']}`"
                rows[name][shape] = cell
    return table(
        ["Part", *profiles],
        *([name, *(cells.get(shape, "") for shape in profiles)] for name, cells in rows.items()),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="of steps in each turn")
    parser.add_argument("--write", action="store_true", help=f"put the tables in {PAGE.name}")
    options = parser.parse_args()
    profiles = {shape: profile(shape, options.rounds) for shape in options.shapes}
    parts = [speeds(profiles, options), overheads(options), breakdown(profiles)]
    print("\n\n".join(parts))
    if options.write:
        between = r"(?<=<!-- scripts/bench -->\n).*?(?=\n<!-- end -->)"
        PAGE.write_text(re.sub(between, lambda _: parts.pop(0), PAGE.read_text(), flags=re.DOTALL))


if __name__ == "__main__":
    main()

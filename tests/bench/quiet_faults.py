"""Measures how well spikes, wrong arithmetic and stragglers are found, on a text of your own.

The calm runs are nanoGPT's CPU recipe, and the others have a smaller model. Two runs go at a time.
"""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from timing import HERE

Lines = list[dict[str, Any]]
CONFIG = {
    "model_type": "gpt2", "n_layer": 4, "n_head": 4, "n_embd": 128, "n_positions": 64,
    "vocab_size": 256, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0,
}  # fmt: skip
SMALL = {"config": CONFIG | {"n_layer": 2, "n_embd": 64}}
RECIPE = {
    "model": {"config": CONFIG},
    "batch": {"size": 12},
    "optimizer": {"lr": 1e-3, "beta2": 0.99, "weight_decay": 0.1},
    "schedule": {"kind": "cosine", "warmup_steps": 100, "min_lr": 1e-4},
}


def halfstep(*arguments: Any) -> str:
    command = [HERE.parents[1] / "build/bin/halfstep", *arguments]
    return subprocess.run(
        list(map(str, command)), capture_output=True, text=True, check=True
    ).stdout


def train(*jobs: dict[str, Any], workers: int = 1) -> Lines:
    """Runs the `jobs` one after another in one folder, and returns its history."""
    with tempfile.TemporaryDirectory() as folder:
        for job in jobs:
            (file := Path(folder, "job.json")).write_text(json.dumps(job, default=str))
            halfstep("run", file, "--dir", f"{folder}/run", f"--workers={workers}", "--threads=1")
        return list(map(json.loads, Path(folder, "run/history.jsonl").read_text().splitlines()))


def of(lines: Lines, event: str) -> Lines:
    return [line for line in lines if line["event"] == event]


def for_each(work: Callable[[int], Any], count: int) -> list[Any]:
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(work, range(count)))


def calm(job: dict[str, Any], options: argparse.Namespace) -> None:
    def alarms(seed: int) -> Lines:
        recipe = {"recipe": ("fp16", "bf16")[seed % 2]}
        return of(
            train(job | {"seed": seed + 1, "steps": options.steps, "precision": recipe}), "spike"
        )

    found = [alarm for run in for_each(alarms, options.runs) for alarm in run]
    print(f"False alarms in {options.runs} runs of {options.steps} steps: {len(found)}", *found)


def planted(job: dict[str, Any], options: argparse.Namespace) -> None:
    """After some calm steps, either a few rows are noise or the rate becomes 30 times as high.

    Each trial returns the steps of its spikes, counted from the first that could show the fault.
    """
    text = job["data"]["train"].read_text()
    job = job | {"model": SMALL, "schedule": {"warmup_steps": 20}, "precision": {"recipe": "bf16"}}

    def bad_batch(seed: int) -> list[int]:
        draw, step = random.Random(seed), 80 + 12 * seed
        rows = [text[(at := draw.randrange(len(text) - 60)) : at + 60] for _ in range(12 * 400)]
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder, "rows.jsonl")
            # The order depends only on the seed and the number of rows, so a drill can reveal it.
            own = job | {"seed": seed, "steps": step, "data": {"train": data}}
            data.write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))
            marked = train(
                own | {"drills": [{"fault": "spike", "attempts": [step], "factor": 1e3}]}
            )
            for sample in of(marked, "spike")[-1]["batch"]["involved"][:4]:
                rows[sample["line"] - 1] = "".join(chr(draw.randrange(33, 127)) for _ in range(60))
            data.write_text("".join(json.dumps({"text": row}) + "\n" for row in rows))
            return [spike["step"] - step for spike in of(train(own), "spike")]

    def high_rate(seed: int) -> list[int]:
        step = 80 + 12 * seed
        first = job | {"seed": seed, "steps": step}
        lines = train(
            first, first | {"steps": step + 10, "optimizer": job["optimizer"] | {"lr": 3e-2}}
        )
        # The first update at that rate shows in the attempt after it.
        return [spike["step"] - (step + 2) for spike in of(lines, "spike")]

    for name, trial in (("A third of a batch is noise", bad_batch), ("A high rate", high_rate)):
        found = for_each(trial, options.runs // 2)
        caught, earlier = sum(0 in one for one in found), sum(n < 0 for one in found for n in one)
        print(f"{name}: {caught} of {len(found)} caught; {earlier} spikes before the planted ones")


def arithmetic(job: dict[str, Any], _: argparse.Namespace) -> None:
    job = job | {"model": SMALL, "steps": 400}
    for drill in (
        {"fault": "wrong_gradient", "attempts": [100], "factor": 10},
        {"fault": "faulty_device", "attempts": [1], "factor": 1.01},
    ):
        lines = train(job | {"drills": [drill | {"rank": 2}]}, workers=4)
        print(f"{drill}:", *of(lines, "miscalculation"))


def straggler(job: dict[str, Any], _: argparse.Namespace) -> None:
    """The others wait too, so that four workers need not have four cores."""
    drills = [
        {"fault": "slow_worker", "attempts": [1], "rank": rank, "factor": 30 if rank == 1 else 10}
        for rank in range(4)
    ]
    job = job | {"model": SMALL, "batch": {"size": 20, "micro_size": 1}, "drills": drills}
    lines = train(job | {"precision": {"reduce": "exact"}, "steps": 120}, workers=4)
    (named, *others), steps = of(lines, "straggler"), of(lines, "attempt")
    before, after = (
        statistics.median(line["seconds"] for line in part)
        for part in (steps[5 : named["step"]], steps[named["step"] + 5 :])
    )
    print(f"{named}, and {len(others)} more such events; then {before / after:.2f} times as fast")


def main() -> None:
    parts = {part.__name__: part for part in (calm, planted, arithmetic, straggler)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=lambda path: Path(path).resolve())
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--steps", type=int, default=2000, help="of each calm run")
    options = parser.parse_args()
    for name in options.parts:
        parts[name](RECIPE | {"data": {"train": options.text}}, options)


if __name__ == "__main__":
    main()

"""A worker's peak resident memory under each setting that saves some, beside the plan's figure."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path

from timing import HERE, SHAPES, peak_bytes, write_job

PROGRAM = HERE.parents[1] / "build/bin/halfstep"
SETTINGS = {
    "Nothing": [],
    "`workers.shard_optimizer`": ["workers.shard_optimizer=true"],
    "`workers.pipeline_stages: 2`": ["workers.pipeline_stages=2"],
    "`model.recompute`": ["model.recompute=true"],
    "Only biases trained": ["model.trainable=['*.bias']"],
    "LoRA of rank 8": ["model.lora.rank=8"],
    "LoRA, and recomputation": ["model.lora.rank=8", "model.recompute=true"],
}


def planned(job: Path, flags: list[str]) -> int:
    plan = subprocess.check_output([PROGRAM, "submit", job, "--dry-run", "--json", *flags])
    return max(int(stage["peak_bytes"]) for stage in json.loads(plan)["stages"])


def measured(job: Path, flags: list[str]) -> int:
    with tempfile.TemporaryDirectory() as folder:
        command = [str(PROGRAM), "run", str(job), "--dir", folder, "--json", "--device=cpu", *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as run:
            if not any(json.loads(line).get("attempt") == 2 for line in run.stdout or []):
                raise subprocess.CalledProcessError(run.wait(), command)
            workers = json.loads(Path(folder, "run.json").read_text())["workers"]
            peak = max(peak_bytes(worker["pid"]) for worker in workers)
            run.kill()
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="gpt2")
    options = parser.parse_args()
    print("| With | Peak MiB | Ratio | Planned MiB | Plan's error |\n|---|---|---|---|---|")
    plain = 0
    with tempfile.TemporaryDirectory() as folder:
        job = write_job(SHAPES[options.shape], Path(folder))
        for name, settings in SETTINGS.items():
            flags = ["--workers=2", *(f"--set={setting}" for setting in settings)]
            peak, plan = measured(job, flags), planned(job, flags)
            plain = plain or peak
            print(
                f"| {name} | {peak >> 20:,} | {peak / plain:.2f} | {plan >> 20:,} "
                f"| {plan / peak - 1:+.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()

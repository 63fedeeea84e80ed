"""Checks and times Halfstep on this machine's GPU. Results go to stdout and to a report.

The exit status is 1 if a part fails, if time runs out, or if a part that was named cannot run.
"""

import argparse
import signal
import sys
import time
from pathlib import Path

from gpu_check import kernels, nccl, script, training
from gpu_check.host import Setting
from gpu_check.runner import Outcome, Part, Report, run_body, run_part

# The most telling come first, in case the time with the card runs out.
PARTS = [
    Part("doctor", "The driver, the card and NCCL", kernels.doctor, 60),
    Part("quickstart", "The quickstart's job, on its text", training.quickstart, 60),
    Part("suite", "The kernels and models against their oracles", kernels.suite, 90),
    Part("nccl", "NCCL: start-up, sums, send and receive", nccl.collectives, 75),
    Part("faults", "NCCL: a killed peer and a frozen one", nccl.faults, 75),
    Part("gpt2", "GPT-2 124M: speed", training.gpt2, 45),
    Part("smollm2", "SmolLM2-135M from random weights: speed", training.smollm2, 45),
    Part("kernels", "Each kernel's time beside its floor", kernels.times, 45),
    Part("script", "The PyTorch worker, beside DDP", script.worker, 120, runs_halfstep=False),
    Part("sanitizer", "The kernels under compute-sanitizer", kernels.sanitizer, 90),
    Part("pytorch", "GPT-2 124M in PyTorch: speed", training.peer, 150, runs_halfstep=False),
]


def parse_arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {p.name:<11}{p.limit_seconds:>4} s  {p.title}" for p in PARTS)
    parser = argparse.ArgumentParser(
        prog="gpu-check",
        description=__doc__,
        epilog=f"parts, in order, with their time limits:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    names = [part.name for part in PARTS]
    add("--part", action="append", choices=names, metavar="NAME", help="run only this; repeatable")
    add("--report", type=Path, default="gpu-report.md", metavar="FILE", help="(%(default)s)")
    add("--seconds", type=float, default=460, metavar="N", help="the limit in all (%(default)s)")
    add("--part-seconds", type=float, metavar="N", help="another limit for every part")
    add("--rehearse", action="store_true", help="tiny sizes, on the virtual GPU")
    add("--inside", type=Path, help=argparse.SUPPRESS)  # The scratch folder of one part's process.
    return parser.parse_args()


def check(parts: list[Part], options: argparse.Namespace, report: Report) -> bool:
    deadline = time.monotonic() + options.seconds
    report.write("# GPU check")
    if options.rehearse:
        report.write("\nThis is a rehearsal on the virtual GPU. Its times mean nothing.")
    rows = []
    outcomes = []
    for part in parts:
        report.write(f"\n## {part.name}: {part.title}\n")
        start = time.monotonic()
        limit = min(options.part_seconds or part.limit_seconds, deadline - start)
        outcome = (
            run_part(part, limit, options.rehearse, report) if start < deadline else Outcome.NO_TIME
        )
        seconds = time.monotonic() - start
        report.write(f"\n**{part.name}: {outcome.value}** ({seconds:.0f} s)")
        rows.append(f"| {part.name} | {outcome.value} | {seconds:.0f} |")
        outcomes.append(outcome)
    report.write("\n## Summary\n\n| Part | Result | Seconds |\n|---|---|---|")
    report.write("\n".join(rows))
    report.write(f"\n{outcomes.count(Outcome.PASSED)} of {len(parts)} parts passed.")
    return set(outcomes) <= (
        {Outcome.PASSED} if options.part else {Outcome.PASSED, Outcome.NOT_RUN}
    )


def main() -> None:
    options = parse_arguments()
    parts = [part for part in PARTS if part.name in (options.part or [part.name])]
    if options.inside:
        sys.exit(run_body(parts[0], Setting(options.rehearse, options.inside)))
    # As an exception, the signal lets the running part's processes be ended too.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    try:
        options.report.parent.mkdir(parents=True, exist_ok=True)
        file = options.report.open("w", encoding="utf-8")
    except OSError as error:
        sys.exit(f"gpu-check: cannot write the report: {error}")
    with file:
        passed = check(parts, options, Report(file))
    print(f"\nThe report is in {options.report}.")
    sys.exit(0 if passed else 1)

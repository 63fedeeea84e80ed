"""Runs the kernel suite, a two-worker job and the benchmarks on a GPU, and writes one report."""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import io
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from timing import Shape, pytorch, time_halfstep, write_job

HERE = Path(__file__).resolve().parent
PROGRAMS = ["bin/halfstep", "bin/halfstep-coordinator", "bin/halfstep-worker"]
PROGRAMS += ["test_bin/cuda_test", "test_bin/gpu_bench"]
# These come from the machine that runs the pack: CUDA's and the C library's own.
NOT_PACKED = re.compile(r"lib(cuda|cudart|cublas|cublasLt|nccl|c|m|dl|rt|pthread|resolv)\.so")
LLM_C_TOKENS_PER_SECOND = 468_000
# The makers' dense FP16 TFLOP/s and memory GB/s, by the first name that the card's contains.
PEAKS = {
    "H200": (989, 4800), "H100 PCIe": (756, 2000), "H100 NVL": (835, 3900), "H100": (989, 3350),
    "A100-SXM4-80GB": (312, 2039), "A100 80GB": (312, 1935), "A100": (312, 1555),
    "L40S": (362, 864), "T4": (65, 320),
}  # fmt: skip


def pack(build: Path, target: Path) -> None:
    modules = sorted(build.glob("lib/halfstep/*.so"))
    binaries = [build / name for name in PROGRAMS] + modules
    listed = subprocess.check_output(["ldd", *map(str, binaries)], text=True)
    libraries = dict(re.findall(r"(\S+) => (/.*) \(", listed))
    launcher = b'#!/bin/sh\nhere=$(dirname "$0")\n'
    launcher += b'exec python3 "$here/gpu_check.py" --build "$here" "$@"\n'
    with tarfile.open(target, "w:gz", dereference=True, compresslevel=6) as archive:
        for path in binaries:
            archive.add(path, f"halfstep-gpu-check/{path.relative_to(build)}")
        for name, library in libraries.items():
            if not NOT_PACKED.match(name) and not name.startswith("libhalfstep"):
                archive.add(library, f"halfstep-gpu-check/packed/{name}")
        for name in ("gpu_check.py", "timing.py", "pytorch_step.py"):
            archive.add(HERE / name, f"halfstep-gpu-check/{name}")
        entry = tarfile.TarInfo("halfstep-gpu-check/gpu-check")
        entry.size, entry.mode, entry.mtime = len(launcher), 0o755, time.time()
        archive.addfile(entry, io.BytesIO(launcher))
    print(f"{target} has {target.stat().st_size >> 20} MiB; run halfstep-gpu-check/gpu-check in it")


class Check:
    def __init__(self, build: Path, rehearse: bool) -> None:
        self.build = build
        self.rehearse = rehearse
        self.card = ""
        self.peaks = (0.0, 0.0)  # FLOP/s and bytes/s.

    @contextlib.contextmanager
    def our_libraries(self) -> Iterator[None]:
        """For our programs alone. A machine without NCCL of its own has it in PyTorch's wheels."""
        before = os.environ.get("LD_LIBRARY_PATH", "")
        wheels = [str(path) for root in sys.path for path in Path(root).glob("nvidia/*/lib")]
        folders = [str(self.build / "packed"), before, *wheels]
        os.environ["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
        try:
            yield
        finally:
            os.environ["LD_LIBRARY_PATH"] = before

    def run(self, program: str, *arguments: str) -> str:
        with self.our_libraries():
            command = [str(self.build / program), *arguments]
            return subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)

    def doctor(self) -> str:
        output = self.run("bin/halfstep", "doctor", "--device", "cuda")
        self.card = next(line for line in output.splitlines() if "GPU 0: " in line)
        return f"```text\n{output}```"

    def suite(self) -> str:
        os.environ["HALFSTEP_REQUIRE_GPU"] = "1"
        only = "*/Axpby" if self.rehearse else "*"
        output = self.run("test_bin/cuda_test", "--gtest_brief=1", f"--gtest_filter={only}")
        return f"```text\n{output}```"

    def two_workers(self) -> str:
        shape, steps = (
            (Shape(1, 1, 32, 8, 2, 256), 2) if self.rehearse else (Shape(2, 2, 128, 96, 8, 256), 30)
        )
        losses = {}
        with tempfile.TemporaryDirectory() as folder:
            job = write_job(shape, Path(folder))
            for device in ("cpu", "cuda"):
                flags = [f"--device={device}", "--workers=2", f"--set=steps={steps}"]
                self.run("bin/halfstep", "run", str(job), f"--dir={folder}/{device}", *flags)
                events = map(
                    json.loads, Path(folder, device, "history.jsonl").read_text().splitlines()
                )
                losses[device] = [
                    event["loss"] for event in events if event.get("verdict") == "apply"
                ]
            route = re.findall("exchanging.*", Path(folder, "cuda/logs/worker-0.log").read_text())[
                0
            ]
        worst = max(abs(losses["cpu"][step] - losses["cuda"][step]) for step in range(steps))
        summary = f"Over {steps} steps, {route}, the loss is within {worst:.1e} of the CPU's."
        if worst > 5e-3:
            raise ValueError(summary)
        return summary

    def kernels(self) -> str:
        output = self.run("test_bin/gpu_bench", *(["--rehearse"] if self.rehearse else []))
        rows = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
        known = [peak for name, peak in PEAKS.items() if name in self.card]
        flops, bandwidth = (
            max(row[key] / row["seconds"] for row in rows) for key in ("flops", "bytes")
        )
        self.peaks = (known[0][0] * 1e12, known[0][1] * 1e9) if known else (flops, bandwidth)
        source = "the maker's" if known else "the best measured here, as the card is not known"
        lines = [
            f"Floors are from {self.peaks[0] / 1e12:.0f} TFLOP/s",
            f"and {self.peaks[1] / 1e9:.0f} GB/s: {source}.",
            "Data that fits in the card's cache can beat its floor.\n",
            "| Kernel | Microseconds | Floor | Floor's share |\n|---|---|---|---|",
        ]
        for row in rows:
            floor = max(row["flops"] / self.peaks[0], row["bytes"] / self.peaks[1])
            times = f"{row['seconds'] * 1e6:.1f} | {floor * 1e6:.1f} | {floor / row['seconds']:.0%}"
            lines.append(f"| {row['kernel']} | {times} |")
        return "\n".join(lines)

    def steps(self) -> str:
        roomy = float((re.findall(r"([\d.]+) GiB", self.card) or [0])[0]) > 39
        shape = (
            Shape(1, 1, 32, 8, 2, 256) if self.rehearse else Shape(12, 12, 768, 1024, 512, 50257)
        )
        micro_size = min(shape.batch, 32 if roomy else 4)
        seconds = 0 if self.rehearse else 10
        with tempfile.TemporaryDirectory() as folder:
            job = write_job(shape, Path(folder), micro_size)
            with self.our_libraries():
                runs = {"Halfstep, fp16": time_halfstep(self.build, job, seconds, "--device=cuda")}
            note = "PyTorch was not run."
            if not self.rehearse and importlib.util.find_spec("torch"):
                with (
                    contextlib.suppress(subprocess.CalledProcessError),
                    pytorch(job, 4, "--cuda", "--bf16", "--compile") as peer,
                ):
                    runs["torch.compile, bf16"] = peer(seconds)
                    note = ""
        # As llm.c counts: 6 for each weight, and the attention scores that are not masked.
        weights = (12 * shape.layers * shape.width + shape.vocabulary) * shape.width
        per_token = 6 * weights + 6 * shape.layers * shape.width * shape.length
        lines = [
            f"{shape}, in passes of {micro_size}. {note}\n",
            "| | Tokens/s | MFU |\n|---|---|---|",
        ]
        for name, run in runs.items():
            speed = shape.batch * shape.length / run.median
            share = f"{speed * per_token / self.peaks[0]:.1%}" if self.peaks[0] else ""
            lines.append(f"| {name} | {speed:,.0f} | {share} |")
        return "\n".join(
            [*lines, f"| llm.c, on an H100 elsewhere | {LLM_C_TOKENS_PER_SECOND:,} | |"]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="the build folder")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument(
        "--pack", type=Path, metavar="FILE", help="write a .tar.gz to run elsewhere"
    )
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes, for the virtual GPU")
    options = parser.parse_args()
    if options.pack:
        pack(options.build.resolve(), options.pack)
        return
    check = Check(options.build.resolve(), options.rehearse)
    parts: dict[str, Callable[[], str]] = {
        "Doctor": check.doctor,
        "Kernel suite": check.suite,
        "Two workers": check.two_workers,
        "Kernels beside their floors": check.kernels,
        "Whole steps": check.steps,
    }
    report = "# GPU check\n" + (
        "\nA rehearsal: its times mean nothing.\n" if options.rehearse else ""
    )
    failed = False
    for title, part in parts.items():
        print(title, flush=True)
        try:
            text = part()
        except (subprocess.CalledProcessError, ValueError) as error:
            failed = True
            text = f"FAILED: {error}\n\n```text\n{(getattr(error, 'output', '') or '')[-8000:]}```"
        report += f"\n## {title}\n\n{text}\n"
        options.report.write_text(report)  # After each part, in case the card's time runs out.
    print(f"The report is in {options.report}.")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()

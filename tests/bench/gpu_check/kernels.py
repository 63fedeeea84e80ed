"""The parts that run kernels alone: doctor, the test suite, the sanitizer and the timings."""

import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor, as_completed

from gpu_check.host import (
    ROOT,
    Card,
    NotRunError,
    Setting,
    cuda_folders,
    json_lines,
    quote,
    require,
    run,
)

SUITE = "test_bin/cuda_test"


def doctor(_: Setting) -> None:
    command = [str(ROOT / "bin/halfstep"), "doctor", "--device", "cuda"]
    status = relay_as_block(command)
    require(status == 0, f"`halfstep doctor` ended with status {status}")


def relay_as_block(command: list[str]) -> int:
    """Prints a program's lines as they come, so that those before a hang are not lost."""
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    ) as process:
        for line in process.stdout or []:
            print("    " + line.rstrip())
    return process.returncode


def list_tests(pattern: str) -> list[str]:
    names = []
    for line in run(SUITE, "--gtest_list_tests", f"--gtest_filter={pattern}").splitlines():
        if re.match(r"\S+\.", line) and " from " not in line:
            group = line.split()[0]
        elif line.startswith("  "):
            names.append(group + line.split()[0])
    require(bool(names), f"no test matches {pattern}")
    return names


def run_tests(pattern: str, wrapper: list[str]) -> None:
    """Each test has a process of its own, so that one which poisons its context spoils no other."""
    os.environ["HALFSTEP_REQUIRE_GPU"] = "1"

    def run_test(name: str) -> tuple[str, subprocess.CompletedProcess[str]]:
        command = [*wrapper, str(ROOT / SUITE), f"--gtest_filter={name}"]
        return name, subprocess.run(
            command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            check=False,
        )

    names = list_tests(pattern)
    results = []
    with ThreadPoolExecutor(min(6, len(os.sched_getaffinity(0)))) as pool:
        for future in as_completed([pool.submit(run_test, name) for name in names]):
            name, done = future.result()
            skipped = re.search(r"Skipped\n(.*)", done.stdout)
            results.append("FAILED" if done.returncode else "not run" if skipped else "passed")
            print(f"- {results[-1]}: {name}" + (f", since {skipped[1]}" if skipped else ""))
            if done.returncode:
                print(quote("\n".join(done.stdout.splitlines()[3:43])))
    print(f"\n{results.count('passed')} passed, and {results.count('not run')} did not run.")
    require("FAILED" not in results, f"{results.count('FAILED')} of {len(names)} tests failed")
    require("passed" in results, "no test ran")


def suite(setting: Setting) -> None:
    # The models are there because they read the packed fixtures.
    run_tests("*/Axpby:*CudaModels*:*PeerNeverComes*" if setting.rehearse else "*", [])


def sanitizer(setting: Setting) -> None:
    places = [*os.get_exec_path(), *(str(folder / "bin") for folder in cuda_folders())]
    program = shutil.which("compute-sanitizer", path=os.pathsep.join(places))
    if program is None:
        raise NotRunError("compute-sanitizer is not installed")
    # Calls that fail are no error in themselves: cuBLASLt makes some to see what a card can do.
    wrapper = [program, "--tool=memcheck", "--error-exitcode=1", "--report-api-errors=no"]
    if setting.rehearse:
        print("The sanitizer cannot see into the virtual GPU, so this only shows that it starts.\n")
        wrapper.append("--require-cuda-init=no")
    run_tests("*/Axpby" if setting.rehearse else "*CudaKernels*", wrapper)


def times(setting: Setting) -> None:
    card = Card.find()
    print(f"{card.description}.")
    print(f"Floors are from {card.flops / 1e12:.4g} TFLOP/s on tensor cores,")
    print(f"{card.fp32_flops / 1e12:.4g} in FP32, and {card.bytes_per_second / 1e9:.0f} GB/s.")
    print("Data that fits in the card's cache can beat its floor.\n")
    print("| Kernel | Microseconds | Floor | Floor's share |\n|---|---|---|---|")
    command = [str(ROOT / "test_bin/gpu_bench"), *(["--rehearse"] if setting.rehearse else [])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as bench:
        for row in (row for line in bench.stdout or [] for row in json_lines(line)):
            peak = card.fp32_flops if "F32" in row["kernel"] else card.flops
            needs = ((row["flops"], peak), (row["bytes"], card.bytes_per_second))
            floor = max(amount / rate if rate else 0 for amount, rate in needs)
            cells = f"{row['seconds'] * 1e6:.1f} | {floor * 1e6:.1f} | {floor / row['seconds']:.0%}"
            print(f"| {row['kernel']} | {cells} |")
    require(bench.returncode == 0, f"gpu_bench ended with status {bench.returncode}")

"""The PyTorch worker on a GPU: its speed beside DDP's, and its abort of a real NCCL collective."""

import importlib.util
import os
import shlex
import signal
import statistics
import subprocess
import sys
import time

from script_runs import running

from gpu_check.host import ROOT, NotRunError, Setting, json_lines, require

# By module, the package that has it.
NEEDED = {
    "torch": "torch",
    "grpc": "grpcio",
    "grpc_reflection": "grpcio-reflection",
    "prometheus_client": "prometheus-client",
    "safetensors": "safetensors",
    "tqdm": "tqdm",
    "xxhash": "xxhash",
}


def count_gpus() -> int:
    code = "import torch; print(torch.cuda.device_count())"
    return int(subprocess.check_output([sys.executable, "-c", code]))


def halfstep_command(setting: Setting, shares_card: bool) -> list[object]:
    """The programs get the packed libraries, and the Python that they start does not."""
    python = setting.scratch / "python"
    own_path = shlex.quote(os.environ.get("LD_LIBRARY_PATH", ""))
    # NCCL joins two processes on one card only if it takes them for separate machines.
    host = "NCCL_HOSTID=$$ NCCL_SOCKET_IFNAME=lo " if shares_card else ""
    python.write_text(
        f'#!/bin/sh\n{host}LD_LIBRARY_PATH={own_path} exec {shlex.quote(sys.executable)} "$@"\n'
    )
    python.chmod(0o755)
    path = os.pathsep.join(filter(None, [str(ROOT / "python"), os.environ.get("PYTHONPATH")]))
    variables = [
        f"LD_LIBRARY_PATH={ROOT}/packed",
        f"HALFSTEP_PYTHON={python}",
        f"PYTHONPATH={path}",
    ]
    return ["env", *variables, ROOT / "bin/halfstep", "run"]


def worker(setting: Setting) -> None:
    if missing := [name for module, name in NEEDED.items() if not importlib.util.find_spec(module)]:
        raise NotRunError(f"this python3 lacks {', '.join(missing)}")
    gpus = 0 if setting.rehearse else count_gpus()
    if not setting.rehearse and gpus == 0:
        raise NotRunError("PyTorch finds no GPU")
    workers = 2 if gpus > 1 else 1
    shape, batch, seconds = ("mlp", 6, 0) if setting.rehearse else ("gpt2", 32 * workers, 4)
    flags = ["--fp16", f"--device={'cuda' if gpus else 'cpu'}", f"--batch={batch}"]
    command = halfstep_command(setting, shares_card=False)
    print(
        f"The shape {shape}, {batch} samples a step, FP16 autocast, on {workers} of {gpus} GPUs.\n"
    )
    for system, name in (("halfstep", "`fit`"), ("ddp", "DDP with `GradScaler`")):
        with running(system, shape, workers, flags, halfstep=command) as run:
            step = statistics.median(run.time_steps(workers, seconds))
            peak = max(rows[-1][1] for rows in run.lines().values())
        print(f"- {name}: {1000 * step:.1f} ms a step, and {peak / 2**20:,.0f} MiB on the GPU")
    # A frozen peer leaves the others inside a collective, which only an abort ends.
    command = halfstep_command(setting, shares_card=0 < gpus < 3)
    with running("halfstep", "mlp", 3, flags, halfstep=command) as run:
        run.await_steps(3, 20)
        survivor, _, victim = sorted(run.times())
        os.kill(victim, signal.SIGSTOP)
        time.sleep(1)
        killed = time.time()
        os.kill(victim, signal.SIGKILL)
        run.await_steps(1, len(run.times()[survivor]) + 20)
        run.processes[0].terminate()
        status = run.processes[0].wait()
        events = json_lines((run.folder / "run/history.jsonl").read_text())
    require(status == 130, f"a stop ended `halfstep run` with status {status}")
    attempts = [event for event in events if event.get("verdict") == "apply"]
    seconds = next(attempt["time"] for attempt in attempts if attempt["workers"] == 2) - killed
    print(f"- The next step came {seconds:.2f} s after one of three workers was killed.")
    steps = [attempt["step"] for attempt in attempts]
    require(steps == list(range(1, len(steps) + 1)), "a step was lost or redone")
    require(attempts[-1]["loss"] < 2 * attempts[0]["loss"], "the loss has blown up")
    slow = [event["message"] for event in events if event.get("kind") == "slow_path"]
    require(not slow, f"a slow path was taken: {slow}")

"""What the benchmarks share: GPT-2 shapes, and ways to time Halfstep's steps and PyTorch's."""

import contextlib
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

HERE = Path(__file__).resolve().parent


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    width: int
    length: int
    batch: int
    vocabulary: int


SHAPES = {
    "tiny": Shape(4, 4, 128, 64, 12, 256),
    "small": Shape(6, 6, 384, 256, 8, 256),
    "gpt2": Shape(12, 12, 768, 256, 4, 50257),
}


@dataclass(frozen=True)
class Measurement:
    seconds: list[float]
    peak_bytes: int
    # The part of each step in which the mean worker was at work. Only Halfstep has it.
    busy_seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def write_job(
    shape: Shape, folder: Path, micro_size: int | None = None, mebibytes: int = 1
) -> Path:
    letters = random.Random(0).choices("abcdefghijklmnopqrstuvwxyz ", k=1 << 20)
    (folder / "text.txt").write_text("".join(letters) * mebibytes)
    config = {
        "model_type": "gpt2", "n_layer": shape.layers, "n_head": shape.heads, "n_embd": shape.width,
        "n_positions": shape.length, "vocab_size": shape.vocabulary,
        "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0,
    }  # fmt: skip
    job = {
        "model": {"config": config},
        "data": {"train": ["text.txt"]},
        "batch": {"size": shape.batch, "micro_size": micro_size},
        "steps": 10**9,
        "optimizer": {"lr": 1e-4},
        "checkpoint": {"every_steps": 0},
    }
    (folder / "job.json").write_text(json.dumps(job))
    return folder / "job.json"


def processor() -> str:
    """Its name, with the family and model, since a virtual machine's name often has neither."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    fields = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    return "{}, family {}, model {}".format(*map(fields.get, ("model name", "cpu family", "model")))


def peak_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024


def time_halfstep(
    build: Path, job: Path, seconds: float, *flags: str, least_steps: int = 3
) -> Measurement:
    """Through a real coordinator and workers, from one verdict to the next.

    The memory is the sum of the peaks of the workers, the coordinator and the client.
    """
    with tempfile.TemporaryDirectory() as folder:
        program = str(build / "bin/halfstep")
        command = [program, "run", str(job), "--dir", folder, "--json", *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as run:
            verdicts: list[float] = []
            busy: list[float] = []
            losses: list[float] = []
            warnings: list[str] = []
            for event in map(json.loads, run.stdout or []):
                if event["event"] == "warning":
                    warnings.append(event["message"])
                if event.get("verdict") == "apply":
                    losses.append(event["loss"])
                    verdicts.append(event["time"])
                    busy.append(event["seconds"] - event.get("barrier_seconds", 0))
                if len(verdicts) > least_steps and verdicts[-1] - verdicts[0] >= seconds:
                    break
            else:
                raise subprocess.CalledProcessError(run.wait(), command)
            daemons = json.loads((Path(folder) / "run.json").read_text())
            pids = [daemon["pid"] for daemon in (daemons["coordinator"], *daemons["workers"])]
            peak = sum(map(peak_bytes, [run.pid, *pids]))
            run.kill()
        time.sleep(0.2)  # Its daemons die with it, and must not take time from the peer.
    gaps = [b - a for a, b in itertools.pairwise(verdicts)]
    return Measurement(gaps, peak, busy[1:], losses, warnings)


@contextlib.contextmanager
def pytorch(job: Path, threads: int, *flags: str) -> Iterator[Callable[[float], Measurement]]:
    """Gives a function that times the peer for so many seconds. Between calls the peer sleeps."""
    command = [sys.executable, str(HERE / "pytorch_step.py"), str(job), str(threads), *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as peer:

        def take_turn(seconds: float) -> Measurement:
            assert peer.stdin
            assert peer.stdout
            peer.stdin.write(f"{seconds}\n".encode())
            peer.stdin.flush()
            if not (answer := peer.stdout.readline()):
                raise subprocess.CalledProcessError(peer.wait(), command)
            return Measurement(**json.loads(answer))

        yield take_turn

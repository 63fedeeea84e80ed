"""The device that a script's model is on: its description, its memory and its settings."""

import contextlib
import os
import platform
import re
from pathlib import Path
from typing import Any

import torch

from ..errors import Invalid
from ..worker.session import Fields


def _number_in(path: str, key: str) -> int:
    found = re.search(rf"^{key}:\s*(\d+) kB", Path(path).read_text(), re.MULTILINE)
    return int(found[1]) << 10 if found else 0


def move_to_gpu(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    if not torch.cuda.is_available():
        raise Invalid(
            "--device asks for a GPU, but PyTorch finds none; "
            "check the driver, or pass --device cpu"
        )
    model.cuda()
    if optimizer.state:  # Adagrad has state from the start, which this moves.
        optimizer.load_state_dict(optimizer.state_dict())


def describe_device(device: torch.device) -> Fields:
    """Fields of the Worker message."""
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        description = f"{card.name}, PyTorch {torch.__version__}"
        return {"device_kind": "cuda", "device": description, "device_id": f"GPU-{card.uuid}"}
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    description = f"{name[1] if name else platform.machine()}, PyTorch {torch.__version__}"
    reason = "the script left its model there" if torch.cuda.device_count() else ""
    return {"device_kind": "cpu", "device": description, "device_reason": reason}


def gpu_bytes(device: torch.device) -> int:
    """0 for a CPU."""
    return torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0


def held_bytes(device: torch.device) -> int:
    """On a CPU, all that the process holds."""
    if device.type == "cuda":
        return int(torch.cuda.memory_reserved(device))
    return _number_in("/proc/self/status", "VmRSS")


def peak_bytes(device: torch.device) -> int:
    """The most since `reset_peak`. On a CPU, of all that the process holds."""
    if device.type == "cuda":
        return int(torch.cuda.max_memory_allocated(device))
    return _number_in("/proc/self/status", "VmHWM")


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    elif os.access("/proc/self/clear_refs", os.W_OK):
        Path("/proc/self/clear_refs").write_text("5")


def free_host_bytes() -> int:
    """Within the container's limit, if there is one."""
    free = _number_in("/proc/meminfo", "MemAvailable")
    limit, used = (Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory.current"))
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        return min(free, int(text) - int(used.read_text()))
    return free


def yield_on_waking() -> None:
    """Keeps the calling thread, and those that it starts, from preempting others when they wake."""
    with contextlib.suppress(OSError):  # Some sandboxes refuse it.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class DeviceSettings:
    """Sets PyTorch's global switches for a job, and puts the script's own back on `close`."""

    def __init__(self, device: torch.device, thread_share: int | None) -> None:
        self._device, self._share = device, thread_share
        self._threads = torch.get_num_threads()
        self._deterministic = torch.are_deterministic_algorithms_enabled()
        self._warns_only = torch.is_deterministic_algorithms_warn_only_enabled()
        self._matmul_before: str | None = None  # Set while the job has turned TF32 on.

    def apply(self, spec: Any) -> None:
        self.close()
        is_exact = spec.precision.reduce == "exact"
        if not os.environ.get("OMP_NUM_THREADS"):
            # The bits of a sum on a CPU depend on the threads, whose share depends on the workers.
            torch.set_num_threads(
                1 if is_exact else min(self._threads, self._share or self._threads)
            )
        if self._device.type != "cuda":
            if spec.precision.tf32:
                raise Invalid("precision.tf32 is for GPUs, but the model is on the CPU")
            return
        if is_exact:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        if spec.precision.tf32 and torch.backends.cuda.matmul.fp32_precision != "tf32":
            self._matmul_before = torch.backends.cuda.matmul.fp32_precision
            # torch.compile reads this older switch, and raises if the two disagree.
            torch.backends.cuda.matmul.allow_tf32 = True

    def close(self) -> None:
        if torch.get_num_threads() != self._threads:
            torch.set_num_threads(self._threads)
        if self._device.type == "cuda":
            torch.use_deterministic_algorithms(self._deterministic, warn_only=self._warns_only)
        if self._matmul_before is not None:
            torch.backends.cuda.matmul.allow_tf32 = False
            torch.backends.cuda.matmul.fp32_precision = self._matmul_before
            self._matmul_before = None

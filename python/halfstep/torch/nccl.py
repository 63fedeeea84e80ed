"""An NCCL process group that is aborted when its generation ends.

Without the abort the GPU would stay in a collective's kernel, and so would every later read of a
tensor. The communicator does not block, since only then can another thread abort it.
"""

import os
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..worker.rendezvous import Rendezvous
from .transport import FOR_EVER, Store, in_background

MIN_VERSION = (2, 26, 2)
# PyTorch cannot abort a communicator that is still connecting, so one that is left must time out.
CONNECT_TIMEOUT = timedelta(seconds=120)
LAUNCH_PATIENCE_SECONDS = 2
# By default PyTorch's watchdog ends the whole process when a peer's death breaks a collective.
ENVIRONMENT = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": str(CONNECT_TIMEOUT.seconds),
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",
}


def describe_gpu(device: torch.device) -> list[Any] | None:
    """What tells whether NCCL can join this worker's GPU to the others'."""
    if device.type != "cuda":
        return None
    version = list(torch.cuda.nccl.version()[:3]) if dist.is_nccl_available() else [0]
    # NCCL refuses one GPU twice, unless it is told that the two are on separate machines.
    identity = f"{torch.cuda.get_device_properties(device).uuid} {os.environ.get('NCCL_HOSTID')}"
    return [identity, version]


def why_not_nccl(gpus: list[Any]) -> str | None:
    versions = {tuple(version) for _, version in gpus}
    if len({identity for identity, _ in gpus}) < len(gpus):
        return "some workers share a GPU"
    if len(versions) > 1 or min(versions) < MIN_VERSION:
        return "NCCL is not 2.26.2 or later, and the same, on all workers"
    return None


class Nccl:
    def __init__(self, rendezvous: Rendezvous, rank: int, size: int, device: torch.device) -> None:
        os.environ.update(ENVIRONMENT)
        # NCCL connects all peers now, so that no later launch waits for one.
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
        torch.cuda.set_device(device)
        kind = dist.ProcessGroupNCCL
        options = kind.Options()
        options.config.blocking = False
        options._timeout = CONNECT_TIMEOUT
        self._store = Store(rendezvous)  # It must outlive the group.
        self._launching, self._first_abort = threading.Lock(), threading.Lock()
        # PyTorch's second implementation would otherwise choose a GPU by the rank.
        takes_device = kind is getattr(torch._C._distributed_c10d, "ProcessGroupNCCL2", None)
        self._backend = kind(self._store, rank, size, options, *[device] * takes_device)
        rendezvous.on_cancel(lambda: in_background(self.close))
        try:
            self.launch(lambda backend: backend.eager_connect_single_device(device))
            # The first collective waits for the connections, which must not hold up the script.
            work = self.launch(lambda backend: backend.allreduce([torch.zeros(1, device=device)]))
            while not self.has_ended(work):
                rendezvous.check()
            self.launch(lambda backend: backend.set_timeout(FOR_EVER))
        except BaseException:
            self.close()
            raise

    def _live_backend(self) -> Any:
        if (backend := self._backend) is None:
            raise RuntimeError("NCCL was aborted")
        return backend

    def launch(self, collective: Callable[[Any], Any]) -> Any:
        # While it launches, PyTorch polls a handle that an abort frees.
        with self._launching:
            return collective(self._live_backend())

    def has_ended(self, work: Any) -> bool:
        with self._launching:
            backend = self._live_backend()
            is_completed = bool(work.is_completed())
            if (error := backend.get_error()).name != "SUCCESS":
                raise RuntimeError(f"NCCL reports {error.name}")
            if is_completed:
                work.wait()  # Only orders the current stream after the collective.
        if not is_completed:
            time.sleep(2e-5)
        return is_completed

    def close(self) -> None:
        if not self._first_abort.acquire(blocking=False):
            return
        backend, self._backend = self._backend, None
        # No launch begins from here on. One that is stuck can be freed only by the abort itself.
        if self._launching.acquire(timeout=LAUNCH_PATIENCE_SECONDS):
            self._launching.release()
        backend.abort()

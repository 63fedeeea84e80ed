"""The collectives of one generation, over Gloo or NCCL. Every wait ends with the generation."""

import atexit
import contextlib
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, TimeoutError
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..worker.failures import first_sentence, is_out_of_memory
from ..worker.rendezvous import Cancelled, Rendezvous
from .devices import yield_on_waking

POLL = timedelta(milliseconds=5)
# The coordinator decides when a peer is lost, so the libraries' own timeouts must not.
FOR_EVER = timedelta(days=20)
MIN_NCCL_VERSION = (2, 26, 2)
# By default PyTorch's watchdog ends the whole process when a peer's death breaks a collective.
NCCL_ENVIRONMENT = {
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_BLOCKING_WAIT": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": "86400",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
}

_background: list[threading.Thread] = []


def _in_background(action: Callable[[], object]) -> None:
    _background[:] = [thread for thread in _background if thread.is_alive()]
    thread = threading.Thread(target=action, daemon=True)
    thread.start()
    _background.append(thread)


@atexit.register
def _await_background() -> None:
    """A thread that comes back from C++ while Python is shutting down aborts the process."""
    deadline = time.monotonic() + 2
    for thread in _background:
        thread.join(max(0, deadline - time.monotonic()))


class _Store(dist.Store):  # type: ignore[misc]
    """The calls that Gloo and NCCL make on a store, over the coordinator's rendezvous."""

    def __init__(self, rendezvous: Rendezvous) -> None:
        super().__init__()
        self._rendezvous = rendezvous

    def set(self, key: str, value: str | bytes) -> None:
        self._rendezvous.put(key, value.encode() if isinstance(value, str) else bytes(value))

    def get(self, key: str) -> bytes:
        return self._rendezvous.get(key)

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._rendezvous.get(key)

    def check(self, keys: list[str]) -> bool:
        return all(map(self._rendezvous.has, keys))

    def clone(self) -> "_Store":
        return self


def _tcp_sockets() -> Iterator[socket.socket]:
    """Yields a duplicate of each of the process's TCP sockets."""
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # It may have been closed since.
            if not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                continue
            # With the default timeout, Python would make the shared descriptor non-blocking.
            descriptor = os.dup(int(name))
            was_blocking = os.get_blocking(descriptor)
            with socket.socket(fileno=descriptor) as duplicate:
                os.set_blocking(descriptor, was_blocking)
                if duplicate.family in (socket.AF_INET, socket.AF_INET6):
                    yield duplicate


def _listening_addresses() -> set[tuple[str, int]]:
    return {
        one.getsockname()[:2]
        for one in _tcp_sockets()
        if one.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    }


class _Gloo:
    """Gloo's own abort does nothing, so this shuts its connections."""

    def __init__(self, rendezvous: Rendezvous, rank: int, size: int, host: str) -> None:
        # Gloo's threads inherit this. One that woke ahead of another on its core would spin on the
        # other's lock for the rest of its time slice.
        yield_on_waking()
        options = dist.ProcessGroupGloo._Options()
        before = _listening_addresses()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname=host)]
        options._timeout = FOR_EVER
        rendezvous.put(f"listens/{rank}", json.dumps([*_listening_addresses() - before]).encode())
        listed = [json.loads(rendezvous.get(f"listens/{peer}")) for peer in range(size)]
        self._ends = {tuple(address) for addresses in listed for address in addresses}
        self._store = _Store(rendezvous)  # It must outlive the group.
        self.backend = dist.ProcessGroupGloo(self._store, rank, size, options)

    def has_ended(self, work: Any) -> bool:
        try:
            work.wait(POLL)
        except RuntimeError:
            if not work.is_completed():
                return False
            work.wait()
        return True

    def abort(self) -> None:
        for one in _tcp_sockets():
            with contextlib.suppress(OSError):
                if {one.getpeername()[:2], one.getsockname()[:2]} & self._ends:
                    one.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.abort()
        del self.backend  # Its destructor waits for Gloo's threads.


class _Nccl:
    """A communicator that does not block, so that another thread can abort it at any time."""

    def __init__(self, rendezvous: Rendezvous, rank: int, size: int, device: torch.device) -> None:
        os.environ.update(NCCL_ENVIRONMENT)
        torch.cuda.set_device(device)
        options = dist.ProcessGroupNCCL.Options()
        options.config.blocking = False
        options._timeout = FOR_EVER
        self._store = _Store(rendezvous)  # It must outlive the group.
        self._abort_lock, self._is_aborted = threading.Lock(), False
        self.backend = dist.ProcessGroupNCCL(self._store, rank, size, options)
        # Without an abort the GPU would wait in the collective's kernel, and so would every later
        # read of a tensor.
        rendezvous.on_cancel(lambda: _in_background(self.abort))
        self.backend.eager_connect_single_device(device)

    def has_ended(self, work: Any) -> bool:
        is_completed = work.is_completed()
        if (error := self.backend.get_error()).name != "SUCCESS":
            raise RuntimeError(f"NCCL reports {error.name}")
        if is_completed:
            work.wait()  # Only orders the current stream after the collective.
        else:
            time.sleep(2e-5)
        return bool(is_completed)

    def abort(self) -> None:
        with self._abort_lock:
            if not self._is_aborted:
                self._is_aborted = True
                self.backend.abort()

    def close(self) -> None:
        self.abort()


def _describe_gpu(device: torch.device) -> list[Any] | None:
    """What tells whether NCCL can join this worker's GPU to the others'."""
    if device.type != "cuda":
        return None
    version = list(torch.cuda.nccl.version()[:3]) if dist.is_nccl_available() else [0]
    # NCCL refuses one GPU twice, unless it is told that the two are on separate machines.
    identity = f"{torch.cuda.get_device_properties(device).uuid} {os.environ.get('NCCL_HOSTID')}"
    return [identity, version]


def _why_not_nccl(gpus: list[Any]) -> str | None:
    versions = {tuple(version) for _, version in gpus}
    if len({identity for identity, _ in gpus}) < len(gpus):
        return "some workers share a GPU"
    if len(versions) > 1 or min(versions) < MIN_NCCL_VERSION:
        return "NCCL is not 2.26.2 or later, and the same, on all workers"
    return None


class Group:
    """The members of a generation. After Cancelled, a tensor that it was given must not be used
    again, since an abandoned collective may still write to it."""

    def __init__(
        self, rendezvous: Rendezvous, rank: int, size: int, host: str, device: torch.device
    ) -> None:
        self.rendezvous, self.rank, self.size, self.device = rendezvous, rank, size, device
        self.slow_paths: list[str] = []
        self._transport: _Gloo | _Nccl | None = None
        if size == 1:
            return
        # On a thread that can be left behind, since neither library can be stopped from connecting.
        connected: Future[_Gloo | _Nccl] = Future()
        _in_background(lambda: self._connect(host, connected))
        with self._waiting():
            while self._transport is None:
                rendezvous.check()
                with contextlib.suppress(TimeoutError):
                    self._transport = connected.result(POLL.total_seconds())

    def _connect(self, host: str, connected: "Future[_Gloo | _Nccl]") -> None:
        place = (self.rendezvous, self.rank, self.size)
        try:
            if (gpu := _describe_gpu(self.device)) is not None:
                self.rendezvous.put(f"gpu/{self.rank}", json.dumps(gpu).encode())
                gpus = [json.loads(self.rendezvous.get(f"gpu/{i}")) for i in range(self.size)]
                if (reason := _why_not_nccl(gpus)) is None:
                    connected.set_result(_Nccl(*place, self.device))
                    return
                self.slow_paths.append(f"gradients go through host memory, since {reason}")
            connected.set_result(_Gloo(*place, host))
        except Exception as error:
            connected.set_exception(error)

    def close(self) -> None:
        transport, self._transport = self._transport, None
        if transport is not None:
            _in_background(transport.close)

    @contextlib.contextmanager
    def _blaming_peers(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise Cancelled(f"a collective failed: {first_sentence(error)}") from None

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        self.rendezvous.waiting = True
        try:
            with self._blaming_peers():
                yield
        finally:
            self.rendezvous.waiting = False

    def start_sum(self, tensor: torch.Tensor) -> Any:
        """Starts to sum `tensor` over the members, in place. Returns the work to `wait` for."""
        self.rendezvous.check()
        if self._transport is None:
            return None
        with self._blaming_peers():
            return self._transport.backend.allreduce([tensor])

    def wait(self, work: Any) -> None:
        if self._transport is None:
            return
        with self._waiting():
            while not self._transport.has_ended(work):
                self.rendezvous.check()
            # A collective that was aborted ends too, with anything in its tensor.
            self.rendezvous.check()

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        self.wait(self.start_sum(tensor))
        return tensor

    def sum_numbers(self, numbers: list[float]) -> list[float]:
        if self.size == 1:
            return numbers
        return list(self.sum(torch.tensor(numbers, dtype=torch.float64).to(self.device)).tolist())

    def broadcast(self, tensor: torch.Tensor, root: int) -> torch.Tensor:
        """Overwrites `tensor`, which lies in order on the device, with the root's."""
        if self._transport is not None and tensor.numel() > 0:
            self.rendezvous.check()
            options = dist.BroadcastOptions()
            options.rootRank = root
            with self._blaming_peers():
                work = self._transport.backend.broadcast([tensor], options)
            self.wait(work)
        return tensor

"""A Gloo process group that can be left while a collective waits."""

import contextlib
import json
import os
import socket
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from ..worker.rendezvous import Rendezvous
from .devices import yield_on_waking
from .transport import FOR_EVER, POLL, Store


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


class Gloo:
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
        self._store = Store(rendezvous)  # It must outlive the group.
        self._backend = dist.ProcessGroupGloo(self._store, rank, size, options)

    def launch(self, collective: Callable[[Any], Any]) -> Any:
        return collective(self._backend)

    def has_ended(self, work: Any) -> bool:
        try:
            work.wait(POLL)
        except RuntimeError:
            if not work.is_completed():
                return False
            work.wait()
        return True

    def close(self) -> None:
        for one in _tcp_sockets():
            with contextlib.suppress(OSError):
                if {one.getpeername()[:2], one.getsockname()[:2]} & self._ends:
                    one.shutdown(socket.SHUT_RDWR)
        del self._backend  # Its destructor waits for Gloo's threads.

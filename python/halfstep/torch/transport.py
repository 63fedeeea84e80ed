"""What the Gloo and NCCL process groups have in common."""

import atexit
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, Protocol

import torch.distributed as dist

from ..worker.rendezvous import Rendezvous

POLL = timedelta(milliseconds=5)
# The coordinator decides when a peer is lost, so the libraries' own timeouts must not.
FOR_EVER = timedelta(days=20)


class Transport(Protocol):
    """A library's process group. A RuntimeError from it means that a peer is lost."""

    def launch(self, collective: Callable[[Any], Any]) -> Any:
        """Calls `collective` with PyTorch's back end, and returns the work that it starts."""

    def has_ended(self, work: Any) -> bool:
        """Waits for `work` for no longer than POLL."""

    def close(self) -> None:
        """Ends all work. It may block, so call it in the background."""


_background: list[threading.Thread] = []


def in_background(action: Callable[[], object]) -> None:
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


class Store(dist.Store):  # type: ignore[misc]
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

    def clone(self) -> "Store":
        return self

"""Where the members of one generation find each other."""

import threading
from collections.abc import Callable


class Cancelled(Exception):
    """A peer was lost, or the generation has ended."""


class Rendezvous:
    """A key-value store that the coordinator relays. Any thread may call."""

    def __init__(self, send: Callable[[str, bytes], None]) -> None:
        self._send = send
        self._entries: dict[str, bytes] = {}
        self._changed = threading.Condition()
        self._on_cancel: list[Callable[[], None]] = []
        self.cancelled = False
        self.waiting = False  # For heartbeats: the worker is waiting for its peers.

    def put(self, key: str, value: bytes) -> None:
        self.deliver(key, value)
        self._send(key, value)

    def deliver(self, key: str, value: bytes) -> None:
        """Takes an entry that a member has put."""
        with self._changed:
            self._entries[key] = value
            self._changed.notify_all()

    def has(self, key: str) -> bool:
        return key in self._entries

    def get(self, key: str) -> bytes:
        """Waits until a member has put `key`, or the generation ends."""
        with self._changed:
            self._changed.wait_for(lambda: self.cancelled or key in self._entries)
            self.check()
            return self._entries[key]

    def check(self) -> None:
        """Raises Cancelled if the generation has ended."""
        if self.cancelled:
            raise Cancelled("the generation ended")

    def on_cancel(self, action: Callable[[], None]) -> None:
        """Calls `action`, which must return at once, when the generation ends or now if it has."""
        with self._changed:
            if not self.cancelled:
                self._on_cancel.append(action)
                return
        action()

    def cancel(self) -> None:
        with self._changed:
            self.cancelled = True
            actions, self._on_cancel = self._on_cancel, []
            self._changed.notify_all()
        for action in actions:
            action()

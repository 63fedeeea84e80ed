"""Loads micro-batches ahead of their step, in child processes.

A thread would not do: a data set draws from the same global generators as dropout.
"""

import contextlib
import io
import os
import pickle
import signal
import socket
import struct
import threading
import time
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn

import torch

from ..worker.serve import STOP_SIGNALS
from .devices import yield_on_waking
from .fingerprints import bytes_of
from .sources import Description, MicroBatch, Source, Span

LENGTH = struct.Struct("<Q")

# The source's name, the seed, and the positions. With no positions it asks for a description.
Request = tuple[str, int, Span | None]


def _rebuild_tensor(content: bytearray, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.frombuffer(content, dtype=dtype).view(shape)


class _Pickler(pickle.Pickler):
    """Sends a tensor's own elements. PyTorch would send all the storage that it is a view of."""

    def reducer_override(self, value: Any) -> Any:
        is_plain = type(value) is torch.Tensor and value.layout == torch.strided
        if not is_plain or value.numel() == 0 or value.requires_grad:
            return NotImplemented
        content = pickle.PickleBuffer(bytes_of(value).numpy())
        return _rebuild_tensor, (content, value.dtype, tuple(value.shape))


def _send(connection: socket.socket, value: Any) -> None:
    buffer = io.BytesIO()
    buffer.seek(LENGTH.size)
    _Pickler(buffer, protocol=5).dump(value)
    message = buffer.getbuffer()
    LENGTH.pack_into(message, 0, len(message) - LENGTH.size)
    connection.sendall(message)


def _receive(connection: socket.socket) -> bytearray:
    def read(size: int) -> bytearray:
        content = bytearray(size)
        rest = memoryview(content)
        while rest:
            if not (received := connection.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise EOFError("its process has ended")
            rest = rest[received:]
        return content

    return read(*LENGTH.unpack(read(LENGTH.size)))


def _carry_out(request: Request, sources: dict[str, Source]) -> Any:
    name, seed, span = request
    return sources[name].describe() if span is None else sources[name].load(seed, span)


def _end_with(parent: int) -> NoReturn:
    """For a child that is stuck in a data set, and so does not see its connection close."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(0)


def _answer_requests(connection: socket.socket, sources: dict[str, Source]) -> NoReturn:
    try:
        threading.Thread(target=_end_with, args=[os.getppid()], daemon=True).start()
        # The parent decides when to stop, and this process ends with the connection.
        for signal_name in STOP_SIGNALS:
            signal.signal(getattr(signal, signal_name), signal.SIG_IGN)
        torch.set_num_threads(1)
        yield_on_waking()
        while True:
            request = pickle.loads(_receive(connection))
            try:
                _send(connection, _carry_out(request, sources))
            except Exception as error:
                _send(connection, f"{type(error).__name__}: {error}")
    finally:
        os._exit(0)


class _Child:
    def __init__(self, sources: dict[str, Source], siblings: list["_Child"]) -> None:
        self._connection, theirs = socket.socketpair()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # Of a fork beside threads.
            self._pid = os.fork()
        if self._pid == 0:
            for child in (self, *siblings):
                child._connection.close()
            _answer_requests(theirs, sources)
        theirs.close()
        self._thread = ThreadPoolExecutor(1)

    def fetch(self, request: Request) -> "Future[bytearray]":
        def exchange() -> bytearray:
            _send(self._connection, request)
            return _receive(self._connection)

        return self._thread.submit(exchange)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # The script may have reaped it.
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
        self._connection.shutdown(socket.SHUT_RDWR)
        self._thread.shutdown(cancel_futures=True)
        self._connection.close()


class Loader:
    """Make it before any connection: a child that had one would hide its parent's death."""

    def __init__(self, sources: list[Source], processes: int) -> None:
        self._sources = {source.name: source for source in sources}
        self._children: list[_Child] = []
        for _ in range(processes):
            self._children.append(_Child(self._sources, self._children))
        self._pending: dict[Request, Future[bytearray]] = {}
        self._turn = 0
        self.slow_paths: list[str] = []

    @property
    def processes(self) -> int:
        return len(self._children)

    def close(self) -> None:
        while self._children:
            self._children.pop().close()
        self._pending.clear()

    def _fetch(self, request: Request) -> "Future[bytearray]":
        self._turn += 1
        is_shared = self._sources[request[0]].is_random_access
        return self._children[self._turn % self.processes if is_shared else 0].fetch(request)

    def expect(self, source: Source, seed: int, spans: list[Span]) -> None:
        """Starts to load `spans` in that order, and forgets the source's other micro-batches."""
        requests: dict[Request, None] = dict.fromkeys(
            (source.name, seed, span) for span in spans if self._children
        )
        for request in [old for old in self._pending if old[0] == source.name]:
            if request not in requests:
                self._pending.pop(request).cancel()
        for request in requests:
            if request not in self._pending:
                self._pending[request] = self._fetch(request)

    def describe(self, source: Source) -> Description:
        """Returns what `source.describe` would. A data set that opens a file or starts a thread
        when it is first read thus does so after the fork, as it would under a DataLoader."""
        return self._answer((source.name, 0, None))  # type: ignore[no-any-return]

    def take(self, source: Source, seed: int, span: Span) -> MicroBatch | None:
        """Returns what `source.load` would. Nothing may change the result, as it may be data."""
        return self._answer((source.name, seed, span))  # type: ignore[no-any-return]

    def _answer(self, request: Request) -> Any:
        if not self._children:
            return _carry_out(request, self._sources)
        try:
            answer = pickle.loads((self._pending.get(request) or self._fetch(request)).result())
        except Exception as error:
            answer = f"{type(error).__name__}: {error}"
        if not isinstance(answer, str):
            return answer
        # If the data set is at fault, it now raises again, with its own traceback.
        self.close()
        own = _carry_out(request, self._sources)
        self.slow_paths.append(
            f"batches are no longer loaded ahead, since that failed in a child process ({answer})"
        )
        return own

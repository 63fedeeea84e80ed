"""Tells the coordinator that a worker lives while a C extension holds its interpreter lock.

No Python thread runs during such a call, so the worker sends no heartbeat, and it would be dropped
as frozen. A second, small process notices the missing heartbeats. If the worker has not been
stopped, that process sends signs of life in its place.
"""

import contextlib
import json
import os
import secrets
import select
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import grpc

from ..errors import Error
from ..rpc_channel import RpcChannel

# The arguments are the worker's `sys.path`, so that both processes import the same package.
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import main; main()"


class StandIn:
    """Starts the process, and tells it of each heartbeat through a pipe."""

    def __init__(self, channel: RpcChannel) -> None:
        self.key = secrets.token_hex(16)  # For the worker's Hello.
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-c", _PROGRAM, *sys.path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,  # Ctrl-C is for the worker.
        )
        assert self._process.stdin is not None
        self._pipe = self._process.stdin
        self._write({"key": self.key, "channel": channel.arguments(), "worker": os.getpid()})
        os.set_blocking(self._pipe.fileno(), False)

    def wait_until_ready(self) -> None:
        """Returns once the process is watching, or has ended.

        From a slow disk, its imports can take longer than a worker may be silent.
        """
        assert self._process.stdout is not None
        with self._process.stdout as output:
            output.readline()

    def expect(self, interval_seconds: float | None) -> None:
        """Says when the next heartbeat is due. None means that the worker has no stream."""
        self._write(interval_seconds)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._pipe.close()

    def _write(self, value: Any) -> None:
        # A worker goes on without its stand-in. ValueError means that the pipe is closed.
        with contextlib.suppress(OSError, ValueError):
            self._pipe.write(json.dumps(value).encode() + b"\n")


def _is_stopped(process_id: int) -> bool:
    """Whether a signal or a debugger has stopped the process."""
    state = Path(f"/proc/{process_id}/stat").read_bytes().rpartition(b")")[2].split()[0]
    return state in (b"T", b"t")


def _has_input(seconds: float) -> bool:
    return bool(select.select([sys.stdin], [], [], seconds)[0])


def _signs_of_life(key: str, worker: int, interval_seconds: float) -> Iterator[dict[str, Any]]:
    """Yields messages until the worker speaks again, is stopped, or is gone."""
    while os.getppid() == worker and not _is_stopped(worker):
        yield {"sign_of_life": key}
        if _has_input(interval_seconds):
            return


def main() -> None:
    """The stand-in process. It ends with the worker."""
    with open(sys.stdin.fileno(), "rb", buffering=0, closefd=False) as pipe:
        setup = json.loads(pipe.readline() or "{}")
        print("ready", flush=True)
        interval_seconds = None
        # A forked child of the worker may keep the pipe open after the worker has died.
        while os.getppid() == setup.get("worker"):
            if _has_input(1.5 * (interval_seconds or 1)):
                if not (line := pipe.readline()):
                    return
                interval_seconds = json.loads(line)
            elif interval_seconds is not None:
                messages = _signs_of_life(setup["key"], setup["worker"], interval_seconds)
                # The worker's own stream is what reports a coordinator that cannot be reached.
                with (
                    contextlib.suppress(grpc.RpcError, Error),
                    contextlib.closing(RpcChannel(**setup["channel"])) as channel,
                ):
                    list(channel.converse("WorkerService/Connect", messages))

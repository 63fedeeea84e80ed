"""Keeps the stream to the coordinator open, and turns its messages into work for an engine."""

import logging
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import grpc

from ..errors import Error, NotAllowed
from ..rpc_channel import RpcChannel
from .rendezvous import Rendezvous
from .session import Drop, Effect, Fields, Leave, Reply, Run, Session, Settle
from .stand_in import StandIn

PROTOCOL_VERSION = 5
# A worker must notice a dead coordinator while its successor is still waiting.
CHANNEL_OPTIONS = {
    "grpc.keepalive_time_ms": 4000,
    "grpc.keepalive_timeout_ms": 6000,
    "grpc.http2.ping_timeout_ms": 6000,
}
STALL_PATIENCE_SECONDS = 30
MAX_LOG_CHARACTERS = 4000

log = logging.getLogger("halfstep")


@dataclass(frozen=True)
class Task:
    """A plan, with what an engine needs to carry it out and to answer."""

    plan: Any
    rendezvous: Rendezvous
    host: str  # Where peers reach this worker.
    finish: Callable[[Fields], None]  # Takes the report.
    written: Callable[[Fields], None]  # Takes the second report on a background snapshot.


Work = Task | Settle | Drop


class _LogForwarder(logging.Handler):
    """Gives the coordinator each entry of the worker's log, for `halfstep logs`."""

    def __init__(self, send: Callable[[Fields], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        text = self.format(record)[-MAX_LOG_CHARACTERS:].encode(errors="replace").decode()
        self._send({"log": {"is_warning": record.levelno >= logging.WARNING, "message": text}})
        # Python prints an entry by itself only if there is no handler at all.
        if logging.lastResort and not logging.root.handlers and log.handlers == [self]:
            logging.lastResort.handle(record)


class Agent:
    """Speaks the protocol on threads of its own, so that no task can hold up a heartbeat.

    One other thread takes the work from `next_work`, and does it in that order.
    """

    def __init__(
        self,
        channel: RpcChannel,
        worker: Fields,
        activity: Callable[[], int],
        note: Callable[[], str] = str,
    ) -> None:
        self._channel, self._worker, self._activity, self._note = channel, worker, activity, note
        self._session = Session()
        self._lock = threading.RLock()
        self._work: queue.SimpleQueue[Work] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[Fields | None] = queue.SimpleQueue()  # The stream's own.
        self._call: Any = None
        self._rendezvous = Rendezvous(lambda key, value: None)
        self._heartbeat_seconds = 0.1
        self._host = ""
        self._idle = True
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_connected, daemon=True)
        self._forwarder = _LogForwarder(lambda message: self._outbox.put(message))
        self.volume: str | None = None  # Set once a coordinator has welcomed the worker.
        self.connected = False
        self.draining = False  # Set it to ask for leave to go.
        self.dismissed = False  # That leave has been given.
        self.failure: Error | None = None  # Why the worker cannot go on.

    def __enter__(self) -> "Agent":
        log.addHandler(self._forwarder)
        self._stand_in = StandIn(self._channel)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        log.removeHandler(self._forwarder)
        with self._lock:
            self._closed.set()
            self._end_stream()
        self._thread.join(timeout=2)
        self._stand_in.close()

    @property
    def is_member(self) -> bool:
        with self._lock:
            return self._session.is_member

    def next_work(self, timeout: float) -> Work | None:
        """Waits for the next piece of work. The call also says that the last one is done."""
        self._idle = self._work.empty()
        try:
            work = self._work.get(timeout=timeout)
        except queue.Empty:
            return None
        self._idle = False
        return work

    def give_up_replica(self) -> None:
        """After an update has failed: drops the work that is queued, and joins anew."""
        with self._lock:
            while not self._work.empty():
                self._work.get()
            self._carry_out(self._session.forget())
            self._end_stream()

    def _end_stream(self) -> None:
        """With the lock held. What belongs to the stream is ignored from here on."""
        self._outbox.put(None)
        self._outbox = queue.SimpleQueue()
        self._rendezvous.cancel()
        if self._call is not None:
            self._call.cancel()

    def _keep_connected(self) -> None:
        self._stand_in.wait_until_ready()
        failures = 0
        while not self._closed.is_set():
            code, details = self._serve_stream()
            self._stand_in.expect(None)
            was_connected, self.connected = self.connected, False
            with self._lock:
                self._end_stream()
                if was_connected:
                    self._carry_out(self._session.on_disconnected())
            if code == "OK":
                self.dismissed = True
                return
            # A token that goes wrong later may be in the middle of a rotation.
            refused = code in ("UNAUTHENTICATED", "PERMISSION_DENIED") and self.volume is None
            if refused or code in ("FAILED_PRECONDITION", "UNIMPLEMENTED"):
                self.failure = (NotAllowed if refused else Error)(details, code)
                return
            failures = 0 if was_connected else failures + 1
            if code == "DEADLINE_EXCEEDED":
                self._await_idle()
            pause = 10 if code == "RESOURCE_EXHAUSTED" else min(0.05 * (failures + 1), 0.5)
            # The first warning comes after five seconds, so a job's end or a restart gives none.
            if not self._closed.wait(pause) and failures % 120 == 14:
                log.warning("cannot reach the coordinator (%s); still trying", details)

    def _await_idle(self) -> None:
        deadline = time.monotonic() + STALL_PATIENCE_SECONDS
        while not self._idle and not self._closed.wait(0.05):
            if time.monotonic() > deadline:
                log.error("stopping: the script is stuck in a task, which only a new process cures")
                os._exit(1)

    def _serve_stream(self) -> tuple[str, str]:
        """Returns the code and the details of the status that ends the stream."""
        try:
            self._channel.reopen()
            with self._lock:
                outbox, kept = self._outbox, self._session.rejoin_info()
            hello = {"protocol_version": PROTOCOL_VERSION, "worker": self._worker}
            hello |= {"rejoin_info": kept, "life_key": self._stand_in.key}
            requests = self._requests(hello, outbox)
            self._call = self._channel.converse("WorkerService/Connect", requests)
            for message in self._call:
                with self._lock:
                    if outbox is not self._outbox:
                        return "CANCELLED", "the worker left"
                    self._on_message(message)
        except grpc.RpcError as failure:
            return failure.code().name, failure.details() or ""
        except Error as error:
            return error.code if isinstance(error, NotAllowed) else "UNAVAILABLE", str(error)
        return "OK", ""

    def _requests(
        self, hello: Fields, outbox: "queue.SimpleQueue[Fields | None]"
    ) -> Iterator[Fields]:
        self._stand_in.expect(self._heartbeat_seconds)
        yield {"hello": hello}
        last_beat = time.monotonic()
        while True:
            left = last_beat + self._heartbeat_seconds - time.monotonic()
            if left <= 0:
                waiting = self._rendezvous.waiting and not self._rendezvous.cancelled
                beat = {"activity": self._activity(), "waiting": waiting, "draining": self.draining}
                last_beat = time.monotonic()
                self._stand_in.expect(self._heartbeat_seconds)
                yield {"heartbeat": beat | {"note": self._note()}}
                continue
            try:
                message = outbox.get(timeout=left)
            except queue.Empty:
                continue
            if message is None:
                return
            yield message

    def _on_message(self, message: Any) -> None:
        kind = message.WhichOneof("message")
        if kind == "directive":
            self._carry_out(self._session.on_directive(message.directive))
        elif kind == "rendezvous" and self._session.wants(message.rendezvous):
            self._rendezvous.deliver(message.rendezvous.key, message.rendezvous.value)
        elif kind == "welcome":
            self._host = os.environ.get("HALFSTEP_ADVERTISE_HOST") or message.welcome.observed_host
            self._heartbeat_seconds = min(max(message.welcome.heartbeat_seconds, 0.01), 1)
            self.volume, self.connected = message.welcome.volume, True

    def _carry_out(self, effects: list[Effect]) -> None:
        for effect in effects:
            if isinstance(effect, Leave | Drop):
                self._rendezvous.cancel()
            if isinstance(effect, Settle | Drop):
                self._work.put(effect)
            elif isinstance(effect, Run):
                self._work.put(self._task_for(effect.plan))
            elif isinstance(effect, Reply):
                self._outbox.put({"report": effect.report})

    def _task_for(self, plan: Any) -> Task:
        outbox = self._outbox

        def send_entry(key: str, value: bytes) -> None:
            generation = {"job_id": plan.id.job_id, "generation": plan.id.generation}
            outbox.put({"rendezvous": {**generation, "key": key, "value": value}})

        def finish(report: Fields) -> None:
            with self._lock:
                if outbox is self._outbox:
                    self._carry_out(self._session.on_finished({"task": plan.id, **report}))

        def written(report: Fields) -> None:
            outbox.put({"written": {"task": plan.id, **report}})

        if plan.WhichOneof("task") in ("form", "probe"):
            self._rendezvous.cancel()
            self._rendezvous = Rendezvous(send_entry)
        return Task(plan, self._rendezvous, self._host, finish, written)

"""The loop in which a worker's main thread does its work, until its job ends or it is stopped."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Protocol

from ..errors import Error
from .agent import Agent, Task
from .failures import raise_for
from .launch import Outcome, Tenure
from .session import Settle

STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU")
# One request to stop often arrives as several signals.
SETTLING_SECONDS = 0.4
IDLE_SECONDS = 0.05


class Engine(Protocol):
    """What trains on a worker. docs/worker-protocol.md says what each task must do."""

    failure: Exception | None  # What the script's own code last raised, if the job fails of it.
    refusal: Exception | None  # Why the last FormTask failed, unless a peer was the cause.

    def run(self, task: Task) -> None:
        """Carries out a task, and reports on it."""

    def settle(self, settle: Settle) -> bool:
        """Carries out a decision. Returns whether the replica is still good."""

    def drop(self) -> None:
        """Lets go of the generation."""


@contextlib.contextmanager
def _draining_on_signals(agent: Agent, tenure: Tenure) -> Iterator[None]:
    """Takes the stop signals that the script has left at their defaults."""
    first = float("inf")

    def on_signal(number: int, _: object) -> None:
        nonlocal first
        if tenure.pass_on_signal(number):
            return
        first, agent.draining = min(first, time.monotonic()), True
        if number == signal.SIGINT and time.monotonic() - first > SETTLING_SECONDS:
            os._exit(130)

    taken = {}
    for name in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
        number = getattr(signal, name)
        if signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler):
            taken[number] = signal.signal(number, on_signal)
    try:
        yield
    finally:
        for number, handler in taken.items():
            signal.signal(number, handler)


def serve(engine: Engine, agent: Agent, tenure: Tenure) -> Outcome:
    """Returns once the job has succeeded, and otherwise raises.

    A worker that has been asked to stop raises SystemExit when it has handed over its work.
    """
    last_connected = time.monotonic()
    outcome = None
    with _draining_on_signals(agent, tenure):
        while True:
            work = agent.next_work(IDLE_SECONDS)
            if isinstance(work, Task):
                engine.run(work)
            elif isinstance(work, Settle):
                if not engine.settle(work):
                    agent.give_up_replica()
            elif work is not None:
                engine.drop()
            if agent.connected:
                last_connected = time.monotonic()
            if work is not None:
                continue
            if agent.failure is not None:
                raise agent.failure
            is_needed, silence = agent.is_member, time.monotonic() - last_connected
            if outcome is None and not (is_needed and agent.connected):
                outcome = tenure.outcome()
            if outcome is not None and outcome.kind != "succeeded":
                raise_for(outcome, engine.failure, tenure.is_supervised)
            if outcome is not None and agent.volume is not None:
                return outcome
            if outcome is not None and silence > 30:
                raise Error("the job has succeeded, but its coordinator has gone")
            if agent.dismissed or (
                agent.draining and (not is_needed or silence > tenure.drain_seconds)
            ):
                raise SystemExit(int(os.environ.get("HALFSTEP_DRAIN_STATUS", "0")))
            if engine.refusal is not None and not is_needed and tenure.exits_when_turned_away:
                raise engine.refusal

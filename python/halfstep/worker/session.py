"""The worker's side of the protocol, as docs/worker-protocol.md states it.

It is pure: an event in, effects out. However messages are repeated or delayed, a task runs once,
and a decision is only ever applied to its own gradient.
"""

from dataclasses import dataclass
from typing import Any

Fields = dict[str, Any]  # A message that is to be sent, by the names of its fields.


@dataclass(frozen=True)
class Settle:
    """Apply the gradient that is held, or discard it."""

    decision: Any


@dataclass(frozen=True)
class Run:
    """Carry out a plan, and pass the report to `Session.on_finished`."""

    plan: Any


@dataclass(frozen=True)
class Reply:
    """Send a report."""

    report: Fields


@dataclass(frozen=True)
class Leave:
    """Stop waiting for the generation's other members."""


@dataclass(frozen=True)
class Drop:
    """Stop waiting for the generation's other members, and give up the replica."""


Effect = Settle | Run | Reply | Leave | Drop


class Session:
    """What a worker remembers between messages. One thread may call at a time."""

    def __init__(self) -> None:
        self._released: dict[str, int] = {}  # By job, the last generation that is over.
        self._task: Any = None  # The latest.
        self._report: Fields | None = None  # On that task, once it has ended.
        self._holds_gradient = False
        self._place: Fields = {}  # The rank and the size in the last FormTask.
        self._record: Any = None  # The progress record, while the replica has its weights.
        self._promised: Any = None  # The record that holds if the FormTask in hand succeeds.

    @property
    def is_member(self) -> bool:
        """Whether a job counts on this worker."""
        return self._task is not None and self._task.generation > 0

    def rejoin_info(self) -> Fields | None:
        """What the worker has kept, for its next Hello."""
        if self._record is None:
            return None
        kept = {"task": self._task, "progress_record": self._record}
        return {**kept, "holds_gradient": self._holds_gradient, **self._place}

    def wants(self, entry: Any) -> bool:
        """Whether a rendezvous entry is for the generation that this worker is in."""
        task = self._task
        return bool(task) and (entry.job_id, entry.generation) == (task.job_id, task.generation)

    def on_directive(self, directive: Any) -> list[Effect]:
        effects: list[Effect] = []
        if self._holds_gradient and directive.decision.task == self._task:
            self._holds_gradient, self._record = False, directive.progress_record
            effects.append(Settle(directive.decision))
        if directive.HasField("release"):
            before = self._released.get(directive.release, 0)
            self._released[directive.release] = max(before, directive.released_generation)
            if self._task is not None and self._was_released(self._task):
                effects += self.forget()
        if not directive.HasField("plan"):
            return effects
        plan = directive.plan
        if self._report is not None and plan.id == self._task:
            effects.append(Reply(self._report))
        elif self._follows(plan):
            self._task, self._report, self._holds_gradient = plan.id, None, False
            if plan.HasField("form"):
                self._promised = directive.progress_record
                self._place = {"rank": plan.form.rank, "size": plan.form.size}
                self._record = self._promised if plan.form.keep_replica else None
            effects.append(Run(plan))
        return effects

    def on_finished(self, report: Fields) -> list[Effect]:
        if self._task is None or report["task"] != self._task:
            return []
        self._report, self._holds_gradient = report, "trained" in report
        if "formed" in report:
            self._record = self._promised
        return [Reply(report)]

    def on_disconnected(self) -> list[Effect]:
        """A good replica is kept. The end of a task from before this must not be passed on."""
        self._released.clear()  # The next coordinator may have other jobs by these ids.
        return self.forget() if self._record is None else [Leave()]

    def forget(self) -> list[Effect]:
        """Gives up the task and the replica."""
        self._task = self._report = self._record = None
        self._holds_gradient = False
        return [Drop()]

    def _was_released(self, task: Any) -> bool:
        return bool(task.generation <= self._released.get(task.job_id, -1))

    def _follows(self, plan: Any) -> bool:
        new, last = plan.id, self._task
        if last is None:
            return plan.WhichOneof("task") in ("form", "probe") and not self._was_released(new)
        if new.job_id != last.job_id:
            return False
        if plan.HasField("form"):
            return bool(new.generation > last.generation)
        is_next = (new.generation, new.sequence) == (last.generation, last.sequence + 1)
        return is_next and self._report is not None and not self._holds_gradient

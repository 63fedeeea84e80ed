"""Gives a replica the work that the agent brings, and turns what happens into reports."""

import abc
import logging
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from ..worker.agent import Task
from ..worker.failures import UNAVAILABLE, UNKNOWN, task_error
from ..worker.metrics import OwnAttempt, WorkerMetrics
from ..worker.session import Fields, Settle
from .devices import synchronize
from .group import Group
from .replica import Replica

VERDICT_APPLY = 1

log = logging.getLogger("halfstep")


class TorchEngine(abc.ABC):
    """A subclass says where the replica comes from: a script, or a job file."""

    _replica: Replica  # Set from a FormTask that succeeds until the replica is dropped.

    def __init__(self, device: torch.device, metrics: WorkerMetrics) -> None:
        self._device, self._metrics = device, metrics
        self._writer = ThreadPoolExecutor(1)
        self._own_attempt: OwnAttempt | None = None
        self._update_seconds = 0.0
        # What the script raised between steps, with the step whose attempt is to report it.
        self._deferred: tuple[int, Exception] | None = None
        self._has_final_weights = False
        self.has_trained = False
        self.failure: Exception | None = None
        self.refusal: Exception | None = None

    @abc.abstractmethod
    def _open(self, form: Any) -> None:
        """Makes `_replica` one of the job that the FormTask `form` has."""

    @abc.abstractmethod
    def _probe(self, task: Task) -> Fields:
        """Carries out a ProbeTask. Returns the fields of a ProbeResult."""

    @abc.abstractmethod
    def drop(self) -> None:
        """Lets go of the generation."""

    def close(self) -> None:
        self._writer.shutdown()

    def run(self, task: Task) -> None:
        plan, started = task.plan, time.monotonic()
        kind = plan.WhichOneof("task")
        report: Fields = {}
        then: Callable[[], object] | None = None
        try:
            report, then = self._perform(kind, task)
        except Exception as error:
            report = {"error": self._explain(kind, error)}
        # Also after a failure to save, which a corrupt replica may be the cause of.
        saves = kind in ("snapshot", "export")
        if kind != "probe" and ("error" not in report or saves):
            report |= self._describe_replica(kind, plan.wants_digest)
        now = time.monotonic()
        report["busy_seconds"] = now - started + self._update_seconds
        if trained := report.get("trained"):
            trained["timings"]["update_seconds"] = self._update_seconds
            scores, scale = trained["scores"], plan.train.loss_scale
            targets = scores.get("weight", 0)
            loss = scores["loss_sum"] / targets if targets else float("nan")
            tokens, norm = scores.get("processed_tokens") or targets, trained["grad_norm"]
            self._own_attempt = OwnAttempt(scale, loss, targets, tokens, norm, started, now)
        self._update_seconds = 0
        task.finish(report)
        if then is not None:
            then()

    def _describe_replica(self, kind: str, wants_digest: bool) -> Fields:
        replica = self._replica
        fields: Fields = {"update_checksum": replica.update_checksum, "slow_paths": []}
        if kind not in ("evaluate", "sample"):
            fields["state_damaged"] = replica.is_damaged(thoroughly=kind != "train")
        if wants_digest:
            fields["digest"] = replica.state.digest()
        for source in (replica.loader, replica.group):
            if source is not None:
                fields["slow_paths"] += source.slow_paths
                source.slow_paths.clear()
        return fields

    def _perform(self, kind: str, task: Task) -> tuple[Fields, Callable[[], object] | None]:
        """Returns the report's result, and what is to follow the report."""
        plan = task.plan
        if kind in ("form", "train"):
            self._has_final_weights = False
        if kind == "form":
            return {"formed": self._form(task)}, None
        if kind == "probe":
            return {"probed": self._probe(task)}, None
        replica = self._replica
        if kind == "snapshot":
            return self._snapshot(task)
        if kind == "compare":
            return {"compared": {}}, None
        if self._deferred is not None:
            step, error = self._deferred
            if replica.state.step + 1 == step:
                self._deferred = None
                raise error
        if kind == "train":
            return replica.train(plan.train), None
        if kind == "evaluate":
            return replica.evaluate(plan.evaluate), None
        if kind == "sample":
            return {"generated": replica.sample(plan.sample)}, None
        saved = replica.export(plan.export)
        self._has_final_weights = True
        return {"saved": saved}, None

    def _form(self, task: Task) -> Fields:
        form, device = task.plan.form, self._device
        self.refusal = None
        self._open(form)
        self._metrics.begin_job(task.plan.id.job_id, form.spec.name)
        return self._replica.form(
            form, lambda: Group(task.rendezvous, form.rank, form.size, task.host, device)
        )

    def _snapshot(self, task: Task) -> tuple[Fields, Callable[[], object] | None]:
        # One copy at a time, should the disk be slower than the coordinator's patience.
        self._writer.submit(lambda: None).result()
        write, has_copy = self._replica.snapshot(task.plan.snapshot)
        if not has_copy:
            return {"saved": {"shards": write()}}, None

        def write_and_report() -> None:
            try:
                task.written({"saved": {"shards": write()}})
            except Exception as error:
                task.written({"error": task_error(error)})

        return {"saved": {"pending": True}}, lambda: self._writer.submit(write_and_report)

    def _explain(self, kind: str, error: Exception) -> Fields:
        fields = task_error(error)
        if fields["code"] == UNAVAILABLE:
            return fields
        try:
            synchronize(self._device)
        except RuntimeError:
            # With no report, the job goes on without this worker instead of failing with it.
            log.exception("stopping: the GPU has failed in a way that only a new process cures")
            os._exit(1)
        if kind == "form":
            self.refusal = error
        if fields["code"] == UNKNOWN and kind != "snapshot":
            self.failure = error
        return fields

    def settle(self, settle: Settle) -> bool:
        decision, replica, started = settle.decision, self._replica, time.monotonic()
        if self._own_attempt is not None:
            self._metrics.observe(self._own_attempt, decision, started)
        if decision.verdict != VERDICT_APPLY:
            return True
        self.has_trained = True
        try:
            replica.update(decision)
        except Exception as error:
            # A peer or a checkpoint has good weights. If the job comes back to this step, it would
            # fail the same way, so it then ends before the attempt, with a checkpoint.
            log.exception("the update of step %d failed, so this replica is dropped", decision.step)
            self._deferred = (decision.step, error)
            return False
        try:
            replica.after_update(decision)
        except Exception as error:
            self._deferred = (decision.step + 1, error)
        self._update_seconds = time.monotonic() - started
        return True

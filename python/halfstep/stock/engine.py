"""The engine of a worker that takes one job file after another."""

import contextlib
import dataclasses
import gc
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from ..errors import Invalid
from ..torch.engine import TorchEngine
from ..worker.agent import Task
from ..worker.failures import TaskError, is_out_of_memory
from ..worker.metrics import WorkerMetrics
from ..worker.rendezvous import Cancelled
from ..worker.session import Fields
from .access import Access
from .half_products import speed_up_products

log = logging.getLogger("halfstep")


class JobEngine(TorchEngine):
    """`access` has what the worker's own flags grant. Each task adds where its paths lead."""

    def __init__(self, device: torch.device, access: Access, metrics: WorkerMetrics) -> None:
        super().__init__(device, metrics)
        self._access = access
        self._products: Any = None

    def activity(self) -> int:
        """A number that changes for as long as the worker gets on with a task."""
        replica = getattr(self, "_replica", None)
        return self._access.progress.activity() + (replica.program.activity if replica else 0)

    def drop(self) -> None:
        if hasattr(self, "_replica"):
            self._replica.close()
            del self._replica
        if self._products is not None:
            self._products._destroy()
        self._products = self._deferred = self._own_attempt = self.failure = self.refusal = None
        self._metrics.end_job()
        gc.collect()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    @contextlib.contextmanager
    def _loading(self, task: Any, spec: Any) -> Iterator[Access]:
        """Yields what the FormTask or ProbeTask `task` may read."""
        deferred = self._deferred
        self.drop()
        self._deferred = deferred  # An update that failed must not be tried for ever.
        if self._device.type == "cpu":
            self._products = speed_up_products(spec.precision.recipe)
        progress = self._access.progress
        progress.is_in_library = True
        try:
            yield dataclasses.replace(
                self._access,
                volume=Path(task.volume),
                roots=tuple(map(Path, task.roots)),
                state_folder=Path(task.state_folder) if task.state_folder else None,
                owner=task.owner,
            )
        except Exception as error:
            # Here an exception from a library is its word on the job's model or settings.
            if isinstance(error, Invalid | TaskError | Cancelled) or is_out_of_memory(error):
                raise
            log.exception("cannot load the job")
            raise Invalid(" ".join(f"{type(error).__name__}: {error}".split())[:1000]) from None
        finally:
            progress.is_in_library = False
            progress.say("")

    def _open(self, form: Any) -> None:
        if form.keep_replica:
            return
        with self._loading(form, form.spec) as access:
            # Only now, so that a worker joins its cluster without waiting for these libraries.
            from .job import Job
            from .probes import make_replica

            self._replica = make_replica(Job(form.spec, access), self._device)

    def _probe(self, task: Task) -> Fields:
        with self._loading(task.plan.probe, task.plan.probe.probe.spec) as access:
            from .probes import carry_out

            return carry_out(task, access, self._device)

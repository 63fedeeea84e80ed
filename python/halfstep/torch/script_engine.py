"""The engine of a script, which has one model and works on one job."""

from pathlib import Path
from typing import Any

from ..errors import Invalid
from ..rows import Row
from ..worker.agent import Task
from ..worker.launch import find_difference
from ..worker.metrics import WorkerMetrics
from ..worker.session import Fields
from .engine import TorchEngine
from .probes import run_probe
from .replica import Replica


class ScriptEngine(TorchEngine):
    """`description` is the script's own ScriptSpec, which every job that it forms must have."""

    def __init__(self, replica: Replica, description: Row, metrics: WorkerMetrics) -> None:
        super().__init__(replica.tensors.device, metrics)
        self._replica, self._description = replica, description

    def _open(self, form: Any) -> None:
        if difference := find_difference(self._description, form.spec.script):
            raise Invalid(f"{difference}; start all its workers from the same script")

    def _probe(self, task: Task) -> Fields:
        return run_probe(self._replica, task)

    def drop(self) -> None:
        self._replica.leave()

    def take_result(self, job: Row, volume: str) -> None:
        """Gives the model the weights that the `job`, which has succeeded, has exported."""
        checkpoints = Path(volume, job["folder"], "checkpoints")
        if not self._has_final_weights:  # It came late, or was not needed.
            self._replica.load(checkpoints / f"step-{job['progress']['step']}")
        steps = job["export_source"]["checkpoints"]
        self._replica.take_result([checkpoints / f"step-{step}" for step in steps])

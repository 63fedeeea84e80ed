"""Adds up a worker's losses and metrics, as the Scores message has them."""

import math
from typing import Any

from ..worker.session import Fields

# On this grid a double holds every sum of losses exactly, so its order does not matter.
GRID = 2.0**-28


class Scores:
    def __init__(self, is_exact: bool) -> None:
        self._is_exact = is_exact
        self.loss_sum = self.weight = 0.0
        self._sums: dict[str, float] = {}
        self.processed_tokens = 0
        self.whole: dict[str, float] = {}  # Metrics of all ranks' samples, on one rank alone.

    def _term(self, value: Any, weight: float) -> float:
        term = float(value) * weight
        return round(term / GRID) * GRID if self._is_exact and math.isfinite(term) else term

    def add(self, loss: Any, metrics: dict[str, Any], weight: float, targets: float) -> None:
        """Adds the means of a micro-batch, which has `targets` and counts as `weight` of them."""
        self.loss_sum += self._term(loss, weight)
        self.weight += targets
        for name, value in metrics.items():
            term = self._term(value, 1 if name.startswith("_") else weight)
            self._sums[name] = self._sums.get(name, 0) + term

    def names(self) -> list[str]:
        return ["loss", *(name for name in self._sums | self.whole if not name.startswith("_"))]

    def fields(self) -> Fields:
        sums = [
            {"name": name, "value": value, "weighted": not name.startswith("_")}
            for name, value in self._sums.items()
        ]
        sums += [{"name": name, "value": value} for name, value in self.whole.items()]
        counts = {"weight": self.weight, "processed_tokens": self.processed_tokens}
        return {"loss_sum": self.loss_sum, "sums": sums, **counts}

"""The learning rates of an optimizer's groups, from the job's schedule or the script's own."""

import contextlib
import copy
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from ..errors import Invalid


def follows_metric(scheduler: Any) -> bool:
    """Whether a scheduler steps on a validation's result, and not after each update."""
    return any(
        kind.__name__ in ("ReduceLROnPlateau", "GreedyLR") for kind in type(scheduler).__mro__
    )


class Rates:
    """The job's `optimizer.lr` stands for the first group's rate, and the others keep their ratio.

    A scheduler is not stored but replayed, so that a resume follows the script as it is now.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, scheduler: Any) -> None:
        if scheduler is not None and getattr(scheduler, "optimizer", optimizer) is not optimizer:
            raise Invalid(
                "the scheduler belongs to another optimizer; "
                "build it on the optimizer that `fit` gets"
            )
        self._optimizer = optimizer
        key = "lr" if scheduler is None else "initial_lr"
        peaks = [float(group.get(key, group.get("lr")) or 0) for group in self._groups]
        self._leader = next((i for i, peak in enumerate(peaks) if peak > 0), 0)
        self.peak = peaks[self._leader]
        self.job_lr = self.peak
        self.use_scheduler(scheduler)

    @property
    def _groups(self) -> Any:
        return self._optimizer.param_groups  # Optimizer.load_state_dict replaces the list.

    def use_scheduler(self, scheduler: Any) -> None:
        """The scheduler's present state is that of step 0, unless a checkpoint says more."""
        self.scheduler = scheduler
        self._first_state = scheduler and copy.deepcopy(scheduler.state_dict())
        self._first_rates = [copy.deepcopy(group.get("lr")) for group in self._groups]
        # The scheduler's own count of steps, now and at the job's step 0.
        self._first_count = self._start_count = getattr(scheduler, "last_epoch", 0)
        self._plateau_step = 0  # The last step whose validation the scheduler has had.

    def next_rate(self) -> float | None:
        """The rate of the coming step, if a scheduler sets it."""
        if self.scheduler is None:
            return None
        return float(self._groups[self._leader].get("lr") or 0) * self._ratio(self.job_lr)

    def _ratio(self, lr: float) -> float:
        return lr / self.peak if self.peak > 0 else 1

    @contextlib.contextmanager
    def applied(self, lr: float) -> Iterator[None]:
        """Within this, the groups have the rates of a step whose decision has `lr`."""
        ratio = self._ratio(lr if self.scheduler is None else self.job_lr)
        scaled = [(group, group["lr"]) for group in self._groups if group.get("lr") and ratio != 1]
        for group, own in scaled:
            group["lr"] = own * ratio
        try:
            yield
        finally:
            for group, own in scaled:
                group["lr"] = own

    def after_update(self) -> None:
        if self.scheduler is not None and not follows_metric(self.scheduler):
            self.scheduler.step()

    def after_validation(self, step: int, loss: float) -> None:
        """It may be called again for the same step."""
        if follows_metric(self.scheduler) and step > self._plateau_step:
            self._plateau_step = step
            self.scheduler.step(loss)

    def state(self) -> Any:
        if not follows_metric(self.scheduler):
            return {"start": self._start_count}
        return {"scheduler": self.scheduler.state_dict(), "step": self._plateau_step}

    def load_state(self, state: Any, step: int) -> None:
        """Comes after the groups have been loaded, as they were after `step`."""
        if self.scheduler is None:
            return
        self.scheduler.load_state_dict(copy.deepcopy(self._first_state))
        self._plateau_step = 0
        if follows_metric(self.scheduler):
            if "scheduler" in state:
                self.scheduler.load_state_dict(state["scheduler"])
                self._plateau_step = state["step"]
            return
        self._start_count = state.get("start", self._first_count)
        if (owed := self._start_count + step - self._first_count) < 0:
            raise Invalid(f"the scheduler has been stepped past step {step}; make a new one")
        for group, rate in zip(self._groups, self._first_rates, strict=True):
            group["lr"] = copy.deepcopy(rate)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That the optimizer has not been stepped.
            for _ in range(owed):
                self.scheduler.step()

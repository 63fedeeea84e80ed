"""Finds the mistakes that come of moving a scheduler from a loop of one's own to `fit`."""

from typing import Any

from ..errors import Invalid
from .program import Program
from .rates import follows_metric

# The attributes in which PyTorch's schedulers keep a length, as a number of calls to `step`.
LENGTHS = ("T_max", "T_0", "step_size", "total_iters", "total_steps", "milestones")
VANISHED = 1e-6  # A share of the first rate at which nothing is learnt.


def check_scheduler(program: Program, spec: Any) -> list[str]:
    """Returns notes for the user. Raises Invalid if the job could learn nothing."""
    scheduler = program.scheduler
    if scheduler is None:
        return _check_none_is_forgotten(program.optimizer.param_groups)
    steps_per_epoch = (program.train_set.length or 0) / spec.batch.size
    steps = spec.steps or spec.epochs * steps_per_epoch
    name = type(scheduler).__name__
    if follows_metric(scheduler):
        interval, per_epoch = spec.validate.every_steps, spec.validate.per_epoch
        validations = (interval and (steps - 1) // interval) + (
            per_epoch and (steps - 1) * per_epoch // steps_per_epoch
        )
        # The first validation sets the score to beat, and the rate falls one after `patience`.
        if validations >= getattr(scheduler, "patience", 0) + 2:
            return []
        return [
            f"{name} steps after each validation, and the job has too few for the rate to change; "
            "lower validate.every_steps, or set validate.per_epoch"
        ]
    if steps_per_epoch > 1 and _counts_epochs(scheduler, spec.epochs, steps):
        return [
            f"{name} seems to count epochs, but `fit` steps it after each update; give it its "
            f"lengths in steps, of which an epoch has {steps_per_epoch:.6g}"
        ]
    return []


def _check_none_is_forgotten(groups: list[dict[str, Any]]) -> list[str]:
    """A scheduler changes the groups' rates when it is made, and notes what they were."""
    changed = [g for g in groups if "initial_lr" in g and g.get("lr") != g["initial_lr"]]
    if not changed:
        return []
    found = (
        f"a scheduler has changed the optimizer's rate from {float(changed[0]['initial_lr']):g} to "
        f"{float(changed[0]['lr']):g}, but `fit` was given none; pass it as scheduler=, or set the "
        "rate again"
    )
    if not any(group.get("lr") for group in groups):
        raise Invalid(found)
    return [found]


def _counts_epochs(scheduler: Any, epochs: float, steps: float) -> bool:
    """Only PyTorch's own schedulers are judged, since their attributes have known meanings."""
    if not type(scheduler).__module__.startswith("torch."):
        return False
    lengths: list[float] = []
    for name in LENGTHS:
        value = getattr(scheduler, name, [])
        lengths += [value] if isinstance(value, int | float) else value
    is_warm_up = getattr(scheduler, "end_factor", None) == 1 or hasattr(scheduler, "factor")
    if lengths and max(lengths) <= epochs and not is_warm_up:
        return True
    gamma, period = getattr(scheduler, "gamma", 1), getattr(scheduler, "step_size", 1)
    decays = 0 < gamma < 1 and not hasattr(scheduler, "milestones")
    return bool(decays and gamma ** (steps / 2 / period) < VANISHED)

"""`fit`, the way in for a plain PyTorch script."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils.data import default_collate

from ..errors import Invalid
from ..rpc_channel import PathLike
from ..worker.failures import exit_with_2_if_invalid
from .program import Evaluating, Program, Share
from .run import Result, run_program
from .scheduler_checks import check_scheduler
from .sources import open_source


class LossProgram(Program):
    """A program whose loss is one function of the model and a batch."""

    loss_function: Callable[[Any, Any], Any]

    def loss(self, batch: Any, share: Share) -> Any:
        return self.loss_function(self.model, batch)

    def configure(self, spec: Any) -> None:
        self._scheduler_notes = check_scheduler(self, spec)

    def on_formed(self, rank: int, size: int, evaluating: Evaluating) -> list[str]:
        return self._scheduler_notes


def fit(
    model: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    train_set: Any,
    loss: Callable[[Any, Any], Any],
    *,
    valid: Any = None,
    collate: Callable[[list[Any]], Any] = default_collate,
    count: Callable[[Any], Any] | None = None,
    scheduler: Any = None,
    job: Mapping[str, Any] | None = None,
    dir: PathLike | None = None,
    loaders: int = 1,
) -> Result:
    """Trains `model`, and returns when the job has ended, with the exported weights in `model`.

    Args:
        train_set: Anything with a length and indices, or an iterable that repeats its order.
        loss: Takes the model and a batch. Returns the mean loss over the batch's targets, or that
            and a dict of named means. It may be called again for the same batch.
        valid: The validation set.
        collate: Makes a batch of a list of samples.
        count: Returns the number of targets in a batch. By default each sample is one.
        scheduler: A learning-rate scheduler, in place of the job's `schedule`. It is stepped after
            each update, or for ReduceLROnPlateau after each validation.
        job: The keys of a job file, but for the model and the data. `steps` or `epochs` is needed.
        dir: The run folder, for a script that is started alone. The default is runs/SCRIPT.
        loaders: The number of processes that load batches ahead. With 0 the script's thread does.

    Raises:
        halfstep.Invalid: The job is wrong, or does not fit its checkpoints.
        halfstep.JobFailed: The job failed or was cancelled. If the script's own code was the
            cause, its exception is raised instead.
    """
    exit_with_2_if_invalid()
    if isinstance(loss, torch.nn.modules.loss._Loss):
        raise Invalid(
            f"loss is a {type(loss).__name__}, but must be a function of the model and a batch, as "
            "in `lambda model, batch: criterion(model(batch[0]), batch[1])`"
        )
    program = LossProgram(
        model,
        optimizer,
        scheduler,
        open_source("train_set", train_set, collate, count, shuffles=True),
        None if valid is None else open_source("valid", valid, collate, count, shuffles=False),
    )
    program.loss_function = loss
    return run_program(program, job or {}, dir, loaders)

"""What a script gives the engine to train, and where the engine calls back into it."""

import abc
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .files import safetensors_blocks, write_file
from .precision import swapped
from .sources import Source
from .tensors import plain_name, uncompiled

# Returns a context in which the model is ready to be validated.
Evaluating = Callable[[], AbstractContextManager[None]]


@dataclass(frozen=True)
class Share:
    """A micro-batch's place in its step, whose loss is the mean over its groups' mean losses."""

    of_group: float = 1  # The share of its group's targets that it has.
    groups: int = 1
    targets: float = 1  # In the whole step.

    @property
    def of_step(self) -> float:
        return self.of_group / self.groups


@dataclass(frozen=True)
class Update:
    """A step that has just been applied."""

    step: int
    lr: float
    grad_norm: float
    totals: Mapping[str, float]  # The whole batch's "loss" and named metrics.
    evaluating: Evaluating


class Program(abc.ABC):
    """`fit` needs only `loss`. The other methods are for a framework that has a loop of its own."""

    exports_best = False
    has_own_loss = True  # As in the Scores message.
    goes_back_to_start = True  # Otherwise a job that does so gets a new program.
    makes_requests = False
    acts_before_steps = False  # `before_step` runs code of the user's.

    def __init__(
        self,
        model: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        scheduler: Any,
        train_set: Source,
        valid_set: Source | None,
    ) -> None:
        self.model, self.optimizer, self.scheduler = model, optimizer, scheduler
        self.train_set, self.valid_set = train_set, valid_set
        self.notes: list[str] = []  # For the user, of the data.
        self.activity = 0  # Raised by all that shows progress, so that heartbeats do.

    @abc.abstractmethod
    def loss(self, batch: Any, share: Share) -> Any:
        """Returns the mean loss of a micro-batch, or that and a dict of named means.

        A name that starts with "_" is a count, which is added up and left out of the history.
        """

    def configure(self, spec: Any) -> None:  # noqa: B027
        """Takes the job's settings, before any state is loaded. It may replace the scheduler."""

    def micro_size(self, spec: Any) -> tuple[int, bool]:
        """Returns the most samples for one pass, and whether to keep to just that many."""
        return spec.batch.size, False

    def on_formed(self, rank: int, size: int, evaluating: Evaluating) -> list[str]:
        """Takes this worker's place in a new generation. Returns notes for the user."""
        return []

    def before_step(self, step: int) -> None:  # noqa: B027
        """Comes before each attempt at `step`."""

    def before_update(self) -> None:  # noqa: B027
        """Comes when the clipped gradients are in place."""

    def after_optimizer(self) -> None:  # noqa: B027
        """Comes when the optimizer has stepped, and the scheduler has not."""

    def after_update(self, update: Update) -> None:  # noqa: B027
        """Comes once for each step that is applied."""

    def requests(self) -> dict[str, bool]:
        """What it asks of the coordinator after the last step, as the Requests message has it."""
        return {}

    def validate(self, evaluating: Evaluating, is_current: bool) -> dict[str, float] | None:
        """Scores the whole validation set, with the "loss". None leaves that to the engine."""
        return None

    def finish_validation(self, task: Any, group: Any, evaluating: Evaluating) -> dict[str, float]:
        """Comes on every rank after the engine's scoring. Returns metrics of the whole set."""
        return {}

    def answer_prompts(self) -> list[str]:
        """Answers the job's sample.prompts, within `evaluating`."""
        return []

    def describe(self) -> dict[str, Any]:
        """Fields of the Formed message that the program knows better than the engine."""
        return {}

    def state(self) -> Any:
        """All else that must rewind with the weights."""
        return None

    def load_state(self, state: Any) -> None:  # noqa: B027
        """Takes what `state` returned, perhaps on another worker."""

    def save(self, folder: Path, dtype: torch.dtype | None) -> None:
        """Writes the model for use without Halfstep. With no `dtype`, weights keep their types."""
        model = uncompiled(self.model)
        parameters = [p for p in model.parameters() if p.is_floating_point()] if dtype else []
        with swapped([(p, p.detach().to(dtype)) for p in parameters]):
            if hasattr(model, "save_pretrained"):
                model.save_pretrained(str(folder))
                return
            weights = {
                plain_name(name): tensor
                for name, tensor in model.state_dict().items()
                if isinstance(tensor, torch.Tensor)
            }
            write_file(folder / "model.safetensors", safetensors_blocks(weights), self.tick)

    def tick(self) -> None:
        self.activity += 1

"""A Trainer as a program: its loss, and all that its own loop does between steps.

Every worker does the latter, as under torchrun, and needs no peer for it. So the Trainer's state
is the same on all, and a newcomer takes it with the weights.
"""

import dataclasses
import math
import numbers
import time
from pathlib import Path
from typing import Any

import torch
from transformers.trainer_callback import ExportableState, TrainerCallback

from ..errors import Invalid
from ..torch.passes import MAX_METRICS
from ..torch.program import Evaluating, Program, Share, Update
from ..torch.rates import follows_metric
from .arguments import value_of
from .batches import EvaluationSets, SampledSource, StreamedSource, is_separable
from .hub import push_in_background
from .reporting import Reporters

# Of TrainerState. Its other fields follow from the arguments, and from which worker this is.
PROGRESS_FIELDS = (
    "epoch",
    "global_step",
    "num_input_tokens_seen",
    "total_flos",
    "log_history",
    "best_metric",
    "best_global_step",
)
SPEED_SUFFIXES = ("_runtime", "_per_second", "_preparation_time")


@dataclasses.dataclass
class Tally:
    """What the loop keeps beside the Trainer's own state."""

    loss_since_log: float = 0
    total_loss: float = 0
    logged_step: int = 0
    evaluation: dict[str, float] | None = None  # The last.
    evaluated_step: int = -1
    requests: dict[str, bool] = dataclasses.field(default_factory=dict)  # After the last step.


class TrainerProgram(Program):
    makes_requests = True
    train_set: SampledSource | StreamedSource

    def __init__(
        self,
        trainer: Any,
        model: torch.nn.Module,
        train_set: SampledSource | StreamedSource,
        epoch: tuple[int, int],
        ignore_keys: list[str] | None,
    ) -> None:
        """`model` is the Trainer's, compiled if it asks for that. `epoch` is its length in steps,
        and in the batches of one device."""
        validates = trainer.eval_dataset is not None and trainer.args.eval_strategy != "no"
        valid_set = EvaluationSets(trainer.eval_dataset) if validates else None
        super().__init__(model, trainer.optimizer, trainer.lr_scheduler, train_set, valid_set)
        self.exports_best = bool(trainer.args.load_best_model_at_end)
        self._trainer, self._ignore_keys = trainer, ignore_keys
        self._steps_per_epoch, self._batches_per_epoch = epoch
        self._is_separable = is_separable(trainer)
        self._reporters = Reporters(trainer)
        self.acts_before_steps = any(
            getattr(type(callback), event) is not getattr(TrainerCallback, event)
            for callback in trainer.callback_handler.callbacks
            for event in ("on_epoch_begin", "on_step_begin")
            if isinstance(callback, TrainerCallback)
        )
        self.has_begun = False
        self._begun_step = 0  # The last for which the callbacks have had on_step_begin.
        self._is_in_epoch = False
        self.tally = Tally()
        self.start_time = time.time()

    def _tell(self, event: str) -> None:
        trainer = self._trainer
        call = getattr(trainer.callback_handler, event)
        trainer.control = call(trainer.args, trainer.state, trainer.control)

    def configure(self, spec: Any) -> None:
        trainer, state, source = self._trainer, self._trainer.state, self.train_set
        if spec.batch.size != source.step_size:
            raise Invalid(
                f"batch.size is {spec.batch.size}, but the Trainer's batches come to "
                f"{source.step_size}; set per_device_train_batch_size or "
                "gradient_accumulation_steps instead"
            )
        steps = spec.steps or math.ceil(
            spec.epochs * (source.length or 0) / source.step_size - 1e-9
        )
        if steps != state.max_steps and trainer._created_lr_scheduler:
            for group in self.optimizer.param_groups:
                group["lr"] = group.get("initial_lr", group["lr"])
            trainer.lr_scheduler = None
            self.scheduler = trainer.create_scheduler(num_training_steps=steps)
            trainer.callback_handler.lr_scheduler = self.scheduler
        state.max_steps = steps
        # `--set` and `halfstep set` change the Trainer's intervals too.
        never = steps + 1
        state.save_steps = spec.checkpoint.every_steps or never
        if not trainer.args.eval_delay:
            state.eval_steps = spec.validate.every_steps or never

    def micro_size(self, spec: Any) -> tuple[int, bool]:
        return self.train_set.device_batch, not self._is_separable

    def on_formed(self, rank: int, size: int, evaluating: Evaluating) -> list[str]:
        trainer = self._trainer
        self.set_main(rank == 0)
        if not self.has_begun:
            self.has_begun = True
            trainer._initial_num_input_tokens_seen = trainer.state.num_input_tokens_seen
            trainer._initial_global_step = trainer.state.global_step
            self._tell("on_train_begin")
            if trainer.args.eval_on_start and trainer.state.global_step == 0:
                with evaluating():
                    trainer.evaluate(ignore_keys=self._ignore_keys)
        shares = trainer.args.gradient_accumulation_steps
        if self._is_separable or size <= shares:
            return []
        return [
            f"only {shares} of the {size} workers have work, since this loss may depend on which "
            "samples share a batch; raise gradient_accumulation_steps and lower "
            "per_device_train_batch_size, or set batch.micro_size if it does not"
        ]

    def set_main(self, is_main: bool) -> None:
        self._trainer.is_main_worker = is_main
        self._reporters.attach(is_main, self.has_begun)

    def loss(self, batch: Any, share: Share) -> Any:
        trainer = self._trainer
        counts = {"_flos": float(trainer.floating_point_ops(batch))}
        seen = trainer.state.num_input_tokens_seen
        trainer._track_num_input_tokens(batch)
        counts["_inputs"] = trainer.state.num_input_tokens_seen - seen
        trainer.state.num_input_tokens_seen = seen

        items = trainer._get_num_items_in_batch([batch], trainer.args.device)
        is_scaled = getattr(trainer, "loss_is_scaled_for_ga", None)
        if is_scaled is None:
            takes_items = trainer.model_accepts_loss_kwargs and items is not None
            is_scaled = takes_items or trainer.compute_loss_func is not None
        if items is not None:
            # Part of a device's batch is scored as if the whole were like it.
            whole = share.targets * share.of_group
            items = torch.tensor(int(whole) if share.of_group == 1 else whole, device=items.device)
        trainer.current_gradient_accumulation_steps = share.groups
        # TRL's trainers note their metrics in each pass, but only those of an applied step count.
        noted = getattr(trainer, "_metrics", {}).get("train" if self.model.training else "eval", {})
        kept, tokens = dict(noted), getattr(trainer, "_total_train_tokens", None)
        noted.clear()
        try:
            with trainer.compute_loss_context_manager():
                inputs = trainer._prepare_inputs(batch)
                loss = trainer.compute_loss(self.model, inputs, num_items_in_batch=items)
            metrics = {name: sum(values) / len(values) for name, values in noted.items() if values}
            if tokens is not None:
                metrics.pop("num_tokens", None)
                counts["_tokens"] = trainer._total_train_tokens - tokens
        finally:
            noted.clear()
            noted.update(kept)
            if tokens is not None:
                trainer._total_train_tokens = tokens
        return (loss * share.groups if is_scaled else loss), metrics | counts

    def before_step(self, step: int) -> None:
        if step != self._begun_step:
            self._begun_step = step
            if not self._is_in_epoch:
                self._is_in_epoch = True
                self._tell("on_epoch_begin")
            self._tell("on_step_begin")
        self.model.train()  # A callback may have evaluated it.

    def before_update(self) -> None:
        for _ in range(self._trainer.args.gradient_accumulation_steps - 1):
            self._tell("on_substep_end")
        self._tell("on_pre_optimizer_step")

    def after_optimizer(self) -> None:
        self._tell("on_optimizer_step")

    def after_update(self, update: Update) -> None:
        trainer, state = self._trainer, self._trainer.state
        self._count(update)
        state.global_step, state.epoch = update.step, self._epoch_after(update.step)
        self.tally.requests = {}
        self._tell("on_step_end")
        self._log_evaluate_and_save(update)
        if update.step % self._steps_per_epoch == 0 or trainer.control.should_training_stop:
            self._is_in_epoch = False
            self._tell("on_epoch_end")
            self._log_evaluate_and_save(update)
        elif trainer.control.should_epoch_stop:
            raise Invalid("a callback set should_epoch_stop, but a job leaves no batch out")
        if trainer.control.should_training_stop and update.step < state.max_steps:
            self.tally.requests["stop"] = True

    def _epoch_after(self, step: int) -> float:
        """As the Trainer has it, which counts the batches of one device."""
        epochs, steps = divmod(step, self._steps_per_epoch)
        batches = steps * self._trainer.args.gradient_accumulation_steps
        return float(epochs + batches / self._batches_per_epoch)

    def _count(self, update: Update) -> None:
        trainer, totals = self._trainer, dict(update.totals)
        loss = totals.pop("loss")
        self.tally.loss_since_log += loss if math.isfinite(loss) else 0  # It had no targets.
        trainer.state.total_flos += totals.pop("_flos", 0)
        trainer.state.num_input_tokens_seen += int(totals.pop("_inputs", 0))
        if "_tokens" in totals:
            trainer._total_train_tokens += int(totals.pop("_tokens"))
            trainer._metrics["train"]["num_tokens"] = [trainer._total_train_tokens]
        for name, value in totals.items():
            trainer._metrics["train"].setdefault(name, []).append(value)
        if (every := trainer.args.torch_empty_cache_steps) and update.step % every == 0:
            torch.cuda.empty_cache()

    def _log_evaluate_and_save(self, update: Update) -> None:
        trainer, tally = self._trainer, self.tally
        if trainer.control.should_log and update.step > tally.logged_step:
            loss = tally.loss_since_log / (update.step - tally.logged_step)
            tally.total_loss += tally.loss_since_log
            tally.loss_since_log, tally.logged_step = 0, update.step
            logs = {"loss": loss, "grad_norm": update.grad_norm, "learning_rate": update.lr}
            trainer.log(logs, self.start_time)
        if trainer.control.should_evaluate:
            self._evaluate(update.evaluating)
            tally.requests["validate"] = True
        if trainer.control.should_save:
            tally.requests["checkpoint"] = True
            if trainer.args.push_to_hub and trainer.is_main_worker:
                push_in_background(trainer)
            self._tell("on_save")

    def _evaluate(self, evaluating: Evaluating) -> dict[str, float]:
        trainer, tally = self._trainer, self.tally
        with evaluating():
            metrics = trainer.evaluate(ignore_keys=self._ignore_keys)
        if follows_metric(self.scheduler):
            name = trainer.args.metric_for_best_model.removeprefix("eval_")
            self.scheduler.step(metrics[f"eval_{name}"])
        is_best = trainer._determine_best_metric(metrics=metrics, trial=None)
        if value_of(trainer.args.save_strategy) == "best":
            trainer.control.should_save = is_best
        tally.requests["best"] = bool(is_best) and trainer.args.save_strategy != "no"
        tally.evaluation = self._for_history(metrics)
        tally.evaluated_step = trainer.state.global_step
        return tally.evaluation

    def _for_history(self, metrics: dict[str, Any]) -> dict[str, float]:
        named = {
            name.removeprefix("eval_"): float(value)
            for name, value in metrics.items()
            if name.startswith("eval_")
            and isinstance(value, numbers.Real)
            and not name.endswith(SPEED_SUFFIXES)
        }
        # Several sets have a loss each, and a set without labels has none.
        losses = [value for name, value in named.items() if name.endswith("_loss")]
        loss = named.pop("loss", sum(losses) / max(1, len(losses)))
        data = self._trainer.eval_dataset
        sets = data.values() if isinstance(data, dict) else [data]
        samples = sum(len(one) for one in sets if hasattr(one, "__len__"))
        return dict(list(named.items())[:MAX_METRICS]) | {"loss": loss, "_samples": samples or 1}

    def requests(self) -> dict[str, bool]:
        return self.tally.requests

    def validate(self, evaluating: Evaluating, is_current: bool) -> dict[str, float]:
        if not is_current:
            with evaluating():
                return self._for_history(self._trainer.evaluate(ignore_keys=self._ignore_keys))
        if self.tally.evaluation and self.tally.evaluated_step == self._trainer.state.global_step:
            return dict(self.tally.evaluation)
        return dict(self._evaluate(evaluating))

    def _stateful_callbacks(self) -> dict[str, Any]:
        callbacks = self._trainer.callback_handler.callbacks
        stateful = [callback for callback in callbacks if isinstance(callback, ExportableState)]
        return {f"{type(callback).__name__} {i}": callback for i, callback in enumerate(stateful)}

    def state(self) -> Any:
        trainer = self._trainer
        return {
            "trainer": {name: getattr(trainer.state, name) for name in PROGRESS_FIELDS},
            "max_steps": trainer.state.max_steps,
            "tally": dataclasses.asdict(self.tally),
            "callbacks": {
                name: callback.state()["attributes"]
                for name, callback in self._stateful_callbacks().items()
            },
            "metrics": getattr(trainer, "_metrics", {}).get("train", {}),
            "tokens": getattr(trainer, "_total_train_tokens", None),
        }

    def load_state(self, state: Any) -> None:
        trainer = self._trainer
        for name, value in state["trainer"].items():
            setattr(trainer.state, name, value)
        self.tally = Tally(**state["tally"])
        if state["max_steps"] != trainer.state.max_steps:  # Another length lifts a stop.
            self.tally.requests.pop("stop", None)
        for name, callback in self._stateful_callbacks().items():
            for key, value in state["callbacks"].get(name, {}).items():
                setattr(callback, key, value)
        if noted := getattr(trainer, "_metrics", None):
            noted["train"].clear()
            noted["train"].update(state["metrics"])
        if state["tokens"] is not None:
            trainer._total_train_tokens = state["tokens"]
        trainer.control.should_training_stop = False
        self._begun_step = 0

    def save(self, folder: Path, dtype: torch.dtype | None) -> None:
        super().save(folder, dtype)
        trainer = self._trainer
        processor = trainer.processing_class or getattr(trainer.data_collator, "tokenizer", None)
        if processor is not None:
            processor.save_pretrained(str(folder))

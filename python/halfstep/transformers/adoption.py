"""`adopt`, which gives a Trainer a `train` that runs under Halfstep."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import transformers
from accelerate.utils import convert_outputs_to_fp32
from transformers.integrations.neftune import activate_neftune, deactivate_neftune
from transformers.trainer_utils import TrainOutput, speed_metrics

from ..errors import Invalid
from ..rpc_channel import PathLike
from ..torch.run import Result, run_program
from ..worker.failures import exit_with_2_if_invalid
from .arguments import job_of, refuse_unsupported
from .batches import open_train_set
from .hub import leaving_out_run_folder
from .program import TrainerProgram

TrainerType = TypeVar("TrainerType")


@contextlib.contextmanager
def _prepared_model(trainer: Any) -> Iterator[Any]:
    """Does to the model what the Trainer would, but for autocast, which follows the recipe."""
    args, accelerator, model = trainer.args, trainer.accelerator, trainer.model
    if args.use_liger_kernel:
        transformers.trainer.apply_liger_kernel(model, args.liger_kernel_config)
    for name in ("activation_checkpointing", "gradient_checkpointing"):
        if getattr(args, name, False):
            options = dict(getattr(args, f"{name}_kwargs") or {})
            own = {key: options.pop(key) for key in ("every_n_layers", "offload") if key in options}
            getattr(model, f"{name}_enable")(options or None, **own)
            break
    is_tokenizer = (transformers.PreTrainedTokenizerBase, transformers.ProcessorMixin)
    if isinstance(trainer.processing_class, is_tokenizer) and hasattr(model, "config"):
        transformers.trainer.align_special_tokens(model, trainer.processing_class)

    def forget_preparation() -> None:
        accelerator._models[:] = [other for other in accelerator._models if other is not model]
        vars(model).pop("_is_accelerate_prepared", None)

    with contextlib.ExitStack() as stack:
        # An evaluation before training has left the model under autocast.
        accelerator.unwrap_model(model, keep_fp32_wrapper=False)
        forget_preparation()
        stack.callback(setattr, accelerator, "native_amp", accelerator.native_amp)
        stack.callback(forget_preparation)
        accelerator.native_amp = False
        if trainer.neftune_noise_alpha is not None:
            handle = activate_neftune(model, trainer.neftune_noise_alpha, accelerator)
            stack.callback(deactivate_neftune, model, handle, accelerator)
        if "forward" in vars(model):
            stack.callback(setattr, model, "forward", model.forward)
        else:
            stack.callback(delattr, model, "forward")
        model.forward = convert_outputs_to_fp32(model.forward)
        yield accelerator.prepare_model(model.train())


def _finish(trainer: Any, program: TrainerProgram, result: Result, samples: float) -> Any:
    """As the Trainer ends its training."""
    state, tally = trainer.state, program.tally
    program.set_main(result.is_main)
    if best := state.best_global_step:
        place = "model" if trainer.args.load_best_model_at_end else f"checkpoints/step-{best}"
        state.best_model_checkpoint = str(result.folder / place)
    steps = state.global_step - getattr(trainer, "_initial_global_step", state.global_step)
    loss = (tally.total_loss + tally.loss_since_log) / max(1, state.global_step)
    share = steps / max(1, state.max_steps)
    metrics = speed_metrics("train", program.start_time, samples * share, steps)
    metrics |= {"total_flos": state.total_flos, "train_loss": loss}
    trainer._memory_tracker.stop_and_update_metrics(metrics)
    trainer.log(metrics)
    if program.has_begun:
        trainer.control = trainer.callback_handler.on_train_end(
            trainer.args, state, trainer.control
        )
    trainer._finish_current_push()
    return TrainOutput(state.global_step, loss, metrics)


def _train(trainer: Any, ignore_keys: list[str] | None) -> Any:
    args = trainer.args
    trainer._memory_tracker.start()
    loader = trainer.get_train_dataloader()
    epochs, steps_per_epoch, _, samples, _, batches_per_epoch, steps = (
        trainer.set_initial_training_values(args, loader)
    )
    trainer._init_training_state(steps, steps_per_epoch, epochs, None, None)
    with _prepared_model(trainer) as model:
        if trainer._created_lr_scheduler:
            trainer.lr_scheduler = None
        trainer.create_optimizer_and_scheduler(steps)
        for name in ("model", "optimizer", "lr_scheduler"):
            setattr(trainer.callback_handler, name, getattr(trainer, name))
        trainer.callback_handler.train_dataloader = loader
        train_set = open_train_set(trainer, loader)
        epoch = (steps_per_epoch, batches_per_epoch)
        program = trainer.halfstep_program = TrainerProgram(
            trainer, model, train_set, epoch, ignore_keys
        )
        job = job_of(trainer, train_set.step_size, trainer.halfstep_job)
        loaders = max(1, args.dataloader_num_workers)
        result = run_program(program, job, trainer.halfstep_dir or args.output_dir, loaders)
    trainer.halfstep_result = result
    return _finish(trainer, program, result, samples)


class Adopted:
    """What `adopt` puts in front of a Trainer's own class."""

    args: Any
    is_main_worker = True
    halfstep_program: TrainerProgram | None = None

    def train(
        self,
        resume_from_checkpoint: str | bool | None = None,
        trial: Any = None,
        ignore_keys_for_eval: list[str] | None = None,
    ) -> Any:
        """Trains until the job ends, from its newest checkpoint if it has one."""
        if resume_from_checkpoint not in (None, False, True):
            raise Invalid(
                "resume_from_checkpoint cannot name a folder, since a job resumes from its own "
                "newest checkpoint; to start from that model, load it with from_pretrained"
            )
        if trial is not None:
            raise Invalid("hyperparameter_search cannot be honoured; give each trial a job")
        own_checkpoints = Path(self.args.output_dir).glob("checkpoint-*/trainer_state.json")
        if resume_from_checkpoint and any(own_checkpoints):
            raise Invalid(
                f"resume_from_checkpoint cannot be honoured, since {self.args.output_dir} has the "
                "Trainer's own checkpoints; to start from one, load it with from_pretrained"
            )
        self.is_in_train = True
        try:
            return _train(self, ignore_keys_for_eval)
        finally:
            self.is_in_train = False

    def is_world_process_zero(self) -> bool:
        return self.is_main_worker

    def is_local_process_zero(self) -> bool:
        return self.is_main_worker

    def prediction_step(self, *arguments: Any, **options: Any) -> Any:
        if self.halfstep_program is not None:
            self.halfstep_program.activity += 1
        return super().prediction_step(*arguments, **options)  # type: ignore[misc]

    def save_model(self, *arguments: Any, **options: Any) -> None:
        if self.is_main_worker:
            super().save_model(*arguments, **options)  # type: ignore[misc]

    def push_to_hub(self, *arguments: Any, **options: Any) -> Any:
        if not self.is_main_worker:
            return None
        with leaving_out_run_folder():
            return super().push_to_hub(*arguments, **options)  # type: ignore[misc]


def adopt(
    trainer: TrainerType, *, job: Mapping[str, Any] | None = None, dir: PathLike | None = None
) -> TrainerType:
    """Makes `trainer.train()` run under Halfstep, and returns the same `trainer`.

    Args:
        trainer: A transformers.Trainer, or a subclass such as TRL's SFTTrainer or DPOTrainer.
        job: Keys of a job file, which override what follows from the Trainer's arguments.
        dir: The run folder, for a script that is started alone. The default is `output_dir`.

    Raises:
        halfstep.Invalid: An argument cannot be honoured. The message names it.
    """
    exit_with_2_if_invalid()
    adopted: Any = trainer
    if not isinstance(adopted, Adopted):
        refuse_unsupported(adopted)
        kind = type(adopted)
        adopted.__class__ = type(kind.__name__, (Adopted, kind), {"__module__": kind.__module__})
    vars(adopted).update(halfstep_job=job or {}, halfstep_dir=dir)
    return trainer

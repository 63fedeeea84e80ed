"""Turns a Trainer's arguments into a job, and refuses by name those that cannot be honoured."""

from collections.abc import Callable, Mapping
from typing import Any

import transformers

from ..errors import Invalid

WHOLE_MODEL = "each worker holds the whole model and its optimizer on one device"
OWN_CHECKPOINTS = "Halfstep's checkpoints are of its own form, and stay in its folder"
MAX_KEPT_CHECKPOINTS = 10_000
# These work on parts of the model within the backward pass, or keep state outside the optimizer.
UNFIT_OPTIMIZERS = ("lomo", "layerwise", "schedule_free", "galore", "apollo")

# Each argument, the test of its value, and the reason.
REFUSED: list[tuple[str, Callable[[Any], Any], str]] = [
    ("fsdp", bool, WHOLE_MODEL),
    ("deepspeed", bool, WHOLE_MODEL),
    ("parallelism_config", bool, WHOLE_MODEL),
    ("auto_find_batch_size", bool, "Halfstep keeps the batch, and halves the micro-batch instead"),
    ("save_only_model", bool, "a checkpoint must hold all that a recovery needs"),
    ("save_on_each_node", bool, "all workers share one volume"),
    ("ignore_data_skip", bool, "a resume always goes on with the next batch"),
    ("enable_jit_checkpoint", bool, "Halfstep writes a checkpoint on SIGTERM by itself"),
    ("activation_offloading", bool, "it wraps the Trainer's own training step"),
    ("sync_ref_model", bool, "the reference model is in no checkpoint"),
    ("debug", bool, "`halfstep explain` names the module that overflows"),
    ("train_sampling_strategy", "batch_rebalance".__eq__, "its batches depend on the workers"),
    (
        "optim",
        lambda name: any(part in name for part in UNFIT_OPTIMIZERS),
        "an update must need only the summed gradient and the optimizer's own state",
    ),
]
# Halfstep's loop takes the place of these.
LOOP_METHODS = (
    "train",
    "training_step",
    "_inner_training_loop",
    "_run_epoch",
    "get_batch_samples",
    "_maybe_log_save_evaluate",
    "_save_checkpoint",
)
KNOWN_TRAINERS = ("Trainer", "Seq2SeqTrainer", "SFTTrainer", "DPOTrainer", "RewardTrainer")


def value_of(argument: Any) -> Any:
    """The text of an argument that is an enum, or else the argument."""
    return getattr(argument, "value", argument)


def defined_by(trainer: Any, method: str) -> Any:
    """The class that `trainer` has its `method` from."""
    return next(kind for kind in type(trainer).__mro__ if method in vars(kind))


def is_stock(kind: Any, names: tuple[str, ...] = KNOWN_TRAINERS) -> bool:
    return kind.__name__ in names and kind.__module__.partition(".")[0] in ("transformers", "trl")


def refuse_unsupported(trainer: Any) -> None:
    if not isinstance(trainer, transformers.Trainer):
        raise Invalid(f"adopt takes a transformers.Trainer, not a {type(trainer).__name__}")
    args = trainer.args
    for name, is_refused, why in REFUSED:
        if hasattr(args, name) and is_refused(value := value_of(getattr(args, name))):
            raise Invalid(f"{name}={value!r} cannot be honoured, since {why}; remove it")
    if args.push_to_hub and "checkpoint" in (strategy := value_of(args.hub_strategy)):
        raise Invalid(f"hub_strategy={strategy!r} cannot be honoured, since {OWN_CHECKPOINTS}")
    if args.world_size > 1:
        raise Invalid(
            "the script is under torchrun or accelerate launch, but Halfstep connects the workers "
            "itself; start it with `halfstep run SCRIPT --workers N`"
        )
    if args.n_gpu > 1:
        raise Invalid(
            f"the Trainer sees {args.n_gpu} GPUs, but {WHOLE_MODEL}; set CUDA_VISIBLE_DEVICES to "
            f"one, or start the script with `halfstep run SCRIPT --workers {args.n_gpu}`"
        )
    if trainer.train_dataset is None:
        raise Invalid("the Trainer has no train_dataset; pass one to it")
    if hasattr(trainer, "_generate_and_score_completions"):
        raise Invalid(
            f"{type(trainer).__name__} generates its samples from the model, so a step could not "
            "be repeated; Halfstep trains on data sets"
        )
    for method in LOOP_METHODS:
        if not hasattr(trainer, method) or is_stock(kind := defined_by(trainer, method)):
            continue
        # TRL's trainers only add a model card to the Trainer's own checkpoints.
        if method != "_save_checkpoint" or not kind.__module__.startswith("trl."):
            raise Invalid(
                f"{kind.__name__}.{method} cannot be honoured, since Halfstep runs the loop "
                "itself; put that code in compute_loss or in a callback"
            )


def _merge(own: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(own)
    for key, value in given.items():
        both = isinstance(value, Mapping) and isinstance(own.get(key), Mapping)
        merged[key] = _merge(own[key], value) if both else value
    return merged


def job_of(trainer: Any, batch_size: int, given: Mapping[str, Any]) -> dict[str, Any]:
    """The job file's keys, from a Trainer whose state has its intervals, under those `given`."""
    args, state = trainer.args, trainer.state
    # At other times than these, the Trainer's callbacks ask for a checkpoint or a validation.
    saves = value_of(args.save_strategy) == "steps"
    validates = value_of(args.eval_strategy) == "steps" and not args.eval_delay
    job = {
        "seed": args.seed,
        "steps": state.max_steps,
        "batch": {"size": batch_size},
        "optimizer": {"clip_norm": args.max_grad_norm or 0},
        "precision": {"recipe": "fp16_autocast" if args.fp16 else "bf16" if args.bf16 else "fp32"},
        "validate": {"every_steps": state.eval_steps if validates else 0},
        "checkpoint": {
            "every_steps": state.save_steps if saves else 0,
            "keep": min(args.save_total_limit or MAX_KEPT_CHECKPOINTS, MAX_KEPT_CHECKPOINTS),
        },
    }
    if "epochs" in given:
        del job["steps"]
    return _merge(job, given)

"""`adopt`, against the stock Trainer."""

import json
import os
import signal
from unittest import mock

import halfstep as package
import huggingface_hub
import peft
import pytest
import torch
import trainers
import transformers
from halfstep.transformers import adopt
from harness import (
    checkpoints,
    halfstep,
    history,
    model_bytes,
    pids,
    sets,
    wait_for,
    wait_for_steps,
)
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from trainers import make_trainer, trained_weights

SCRIPT = trainers.__file__


def steady(logs):
    """Without the figures that depend on the clock, or on how samples were padded."""
    varying = ("runtime", "per_second", "total_flos", "preparation_time")
    return [{k: v for k, v in line.items() if not k.endswith(varying)} for line in logs]


def assert_same_training(weights, logs, stock):
    torch.testing.assert_close(weights, trained_weights(stock.model), atol=1e-5, rtol=0)
    assert len(logs) == len(stock.state.log_history)
    for line, expected in zip(steady(logs), steady(stock.state.log_history), strict=True):
        assert line.keys() == expected.keys()
        # TRL takes the mean of its micro-batches' means, and Halfstep weighs them by their targets.
        own = ("loss", "grad_norm", "learning_rate", "epoch", "step", "train_loss", "num_tokens")
        for key in line:
            if key in own or key.startswith("eval_"):
                assert line[key] == pytest.approx(expected[key], rel=1e-3, abs=1e-5), (key, line)


@pytest.mark.parametrize(
    "kind", [*trainers.KINDS, "causal-lora", "seq2seq-lora", "sft-lora", "dpo-lora"]
)
def test_three_workers_train_as_the_stock_trainer_does(kind, tmp_path, folder):
    stock = make_trainer(kind, tmp_path / "stock")
    before = trained_weights(stock.model)
    stock.train()
    assert max((p - before[n]).abs().max() for n, p in trained_weights(stock.model).items()) > 1e-3
    halfstep("run", SCRIPT, "--dir", folder, "--workers", 3, "--", kind, tmp_path / "out")
    found = json.loads((tmp_path / "out/found.json").read_text())
    everyones = list(tmp_path.glob("out/weights-*"))
    assert len(everyones) == 3
    for weights in everyones:
        assert_same_training(load_file(weights), found["logs"], stock)
    assert found["events"] == stock.recorder.events
    assert len(list(tmp_path.glob("out/saved-*"))) == 1
    assert [line["step"] for line in history(folder, "validation")] == [5, 10]
    assert checkpoints(folder) == [3, 6, 9, 10]
    assert not [path for path in folder.rglob("*") if path.suffix in (".bin", ".pt", ".pth")]
    assert (folder / "model/tokenizer.json").exists()
    if kind.endswith("lora"):
        base = make_trainer(kind.removesuffix("-lora"), tmp_path / "base").model
        exported = peft.PeftModel.from_pretrained(base, folder / "model", is_trainable=True)
    else:
        exported = type(stock.model).from_pretrained(folder / "model")
    torch.testing.assert_close(trained_weights(exported), load_file(everyones[0]), atol=0, rtol=0)


BEST = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "num_train_epochs": 6}
EVERY_STEP = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}


@pytest.mark.parametrize(
    "arguments",
    [
        {**BEST, **EVERY_STEP, "learning_rate": 3e-2, "patience": 2, "save_total_limit": 1},
        {**BEST, "save_strategy": "epoch", "greater_is_better": True, "save_total_limit": 1},
        {**EVERY_STEP, "max_steps": 7, "eval_delay": 3, "eval_on_start": True},
        {"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "right"}
        | {**EVERY_STEP, "lr_scheduler_kwargs": {"patience": 0, "factor": 0.5}},
        {"train_sampling_strategy": "sequential", "dataloader_drop_last": True},
        {"label_smoothing_factor": 0.1, "gradient_checkpointing": True, "optim": "sgd"},
        {"logging_strategy": "epoch", "include_num_input_tokens_seen": "non_padding"},
    ],
    ids=lambda arguments: "-".join(list(arguments)[-2:]),
)
def test_a_script_that_is_started_alone_follows_the_trainers_arguments(arguments, tmp_path):
    stock = make_trainer("classifier", tmp_path / "stock", arguments)
    expected = stock.train()
    ours = make_trainer("classifier", tmp_path / "ours", arguments)
    assert adopt(ours).train().global_step == expected.global_step
    assert_same_training(trained_weights(ours.model), ours.state.log_history, stock)
    assert ours.recorder.events == stock.recorder.events
    assert ours.state.best_global_step == stock.state.best_global_step
    assert ours.state.num_input_tokens_seen == stock.state.num_input_tokens_seen
    exported = type(stock.model).from_pretrained(tmp_path / "ours/model")
    torch.testing.assert_close(trained_weights(exported), trained_weights(ours.model))
    if "patience" in arguments:
        assert stock.state.best_global_step < expected.global_step < stock.state.max_steps


def test_retries_and_smaller_micro_batches_leave_the_callbacks_and_the_weights_alone(tmp_path):
    stock = make_trainer("seq2seq", tmp_path / "stock")
    stock.train()
    ours = make_trainer("seq2seq", tmp_path / "ours")
    drills = [
        {"fault": "forward_nan", "attempts": [2]},
        {"fault": "out_of_memory", "attempts": [5, 6]},
    ]
    adopt(ours, job={"drills": drills}).train()
    assert [a["verdict"] for a in history(tmp_path / "ours", "attempt")].count("retry") == 3
    assert_same_training(trained_weights(ours.model), ours.state.log_history, stock)
    assert ours.recorder.events == stock.recorder.events


def test_a_resume_for_more_steps_follows_the_longer_schedule_as_the_trainers_does(tmp_path):
    for steps in (3, 8):
        stock = make_trainer("causal", tmp_path / "stock", {"max_steps": steps})
        stock.train(resume_from_checkpoint=steps > 3)
        ours = make_trainer("causal", tmp_path / "ours", {"max_steps": steps})
        adopt(ours).train(resume_from_checkpoint=True)
    rates = [line["lr"] for line in history(tmp_path / "ours", "attempt")]
    assert rates[4::1][1::2] == pytest.approx(
        [line["learning_rate"] for line in stock.state.log_history if "grad_norm" in line][-2:]
    )
    assert [line["step"] for line in ours.state.log_history if "loss" in line] == [2, 4, 6, 8]


def test_the_main_workers_death_changes_no_bit_and_another_takes_over_the_reports(
    folder, tmp_path, background
):
    arguments = {"max_steps": 600, "save_steps": 100, "report_to": "tensorboard", "fp16": True}
    script = ["--", "sft-lora", tmp_path / "out", json.dumps(arguments | {"eval_strategy": "no"})]
    exact = sets(precision__reduce="exact")
    with open(tmp_path / "output", "w") as output:
        run = background(
            "run", SCRIPT, "--dir", folder, "--workers", 2, *exact, *script, stdout=output
        )
    wait_for(lambda: history(folder, "attempt"))
    wait_for_steps(folder, 5)
    victim = pids(folder)[1]
    os.kill(victim, signal.SIGKILL)
    assert run.wait() == 0, (tmp_path / "output").read_text()
    (board,) = {path.parent.parent for path in tmp_path.glob("out/runs/*/events*")}
    logged = []
    for part in board.iterdir():
        events = EventAccumulator(str(part)).Reload()
        logged += events.Scalars("train/loss") if "train/loss" in events.Tags()["scalars"] else []
    steps = [event.step for event in logged]
    assert len(steps) == len(set(steps))
    assert set(range(100, 601, 2)) <= set(steps)
    script[2] = tmp_path / "calm-out"
    halfstep("run", SCRIPT, "--dir", tmp_path / "calm", *exact, *script)
    adapter = "model/adapter_model.safetensors"
    assert (folder / adapter).read_bytes() == (tmp_path / "calm" / adapter).read_bytes()


def test_a_model_that_was_loaded_in_bf16_gets_fp32_masters_and_learns(tmp_path):
    arguments = {"bf16": True, "learning_rate": 1e-5, "warmup_steps": 0, "weight_decay": 0}
    trainer = make_trainer("causal", tmp_path, arguments)
    trainer.model.bfloat16()
    adopt(trainer).train()
    # In BF16 an update of this size would be rounded away.
    assert (trainer.model.model.norm.weight != 1).all()
    assert model_bytes(tmp_path)


def test_training_goes_on_with_dropout_after_a_callback_has_evaluated(tmp_path):
    trainer, modes = make_trainer("classifier", tmp_path), set()

    class Peek(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.eval()

    trainer.add_callback(Peek())
    trainer.model.register_forward_hook(
        lambda model, *_: modes.add((torch.is_grad_enabled(), model.training))
    )
    adopt(trainer).train()
    assert modes == {(True, True), (False, False)}


def test_a_callback_that_freezes_layers_does_so_as_under_the_stock_trainer(tmp_path):
    class Freeze(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            model.bert.encoder.requires_grad_(state.global_step not in range(3, 7))

    stock, ours = (make_trainer("classifier", tmp_path / name) for name in ("stock", "ours"))
    for trainer in (stock, ours):
        trainer.add_callback(Freeze())
    stock.train()
    adopt(ours).train()
    assert_same_training(trained_weights(ours.model), ours.state.log_history, stock)


def test_a_job_that_a_callback_stopped_stays_stopped_until_it_is_made_longer(tmp_path):
    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == 4

    for steps, reached in ((8, 4), (8, 4), (9, 9)):
        trainer = make_trainer("classifier", tmp_path, {"max_steps": steps})
        trainer.add_callback(Stop())
        assert adopt(trainer).train().global_step == reached


def test_a_push_leaves_out_the_run_folder(tmp_path):
    pushed = []

    def upload_folder(api, *, folder_path, ignore_patterns, **_):
        files = [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()]
        kept = huggingface_hub.utils.filter_repo_objects(files, ignore_patterns=ignore_patterns)
        pushed.append(set(kept))
        return mock.Mock()

    with (
        mock.patch.object(huggingface_hub.HfApi, "upload_folder", upload_folder),
        mock.patch.object(
            huggingface_hub.HfApi, "create_repo", return_value=mock.Mock(repo_id="a/b")
        ),
    ):
        trainer = make_trainer("causal", tmp_path, {"push_to_hub": True})
        adopt(trainer).train()
        assert len(pushed) == 4
        trainer.push_to_hub()
    assert "model.safetensors" in pushed[0] & pushed[-1]
    private = ("checkpoints", "state", "logs", "history", "run.json")
    assert not [name for names in pushed for name in names if name.startswith(private)]


@pytest.mark.parametrize(
    "arguments",
    [{"auto_find_batch_size": True}, {"save_only_model": True}, {"ignore_data_skip": True}],
    ids=lambda arguments: next(iter(arguments)),
)
def test_an_argument_that_cannot_be_honoured_is_refused_by_name(arguments, tmp_path):
    with pytest.raises(package.Invalid, match=f"{next(iter(arguments))}=True cannot be honoured"):
        adopt(make_trainer("causal", tmp_path, arguments))


def test_a_training_step_of_ones_own_and_another_batch_size_are_refused(tmp_path):
    class Own(transformers.Trainer):
        def training_step(self, *arguments, **options):
            return 2 * super().training_step(*arguments, **options)

    trainer = make_trainer("causal", tmp_path)
    with pytest.raises(package.Invalid, match="the Trainer's batches come to 8"):
        adopt(trainer, job={"batch": {"size": 3}}).train()
    trainer.__class__ = Own
    with pytest.raises(package.Invalid, match=r"Own\.training_step cannot be honoured"):
        adopt(trainer)

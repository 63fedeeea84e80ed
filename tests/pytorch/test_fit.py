"""`fit`, against a plain PyTorch loop."""

import json
import os
import time

import halfstep as package
import plain
import pytest
import torch
import torch.distributed.fsdp
from harness import applied_steps, checkpoints, halfstep, history, model_bytes, warnings
from plain import SAMPLES, assert_close, job, make, plain_loop, train, weights
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [("normed", "fused"), ("tangled", "adamw"), ("ragged", "sgd"), ("sparse", "sparse")]
    + [("mlp", optimizer) for optimizer in ("nadam", "adafactor", "adagrad", "asgd")],
)
def test_a_job_and_its_resume_give_the_weights_of_a_plain_loop(name, optimizer, folder):
    expected = make(name)
    plain_loop(expected, expected.optimizer(optimizer), 8)
    for steps in (3, 8):
        case = make(name)
        result = train(case, folder, job(steps), optimizer)
    assert (result.is_main, result.step, result.folder) == (True, 8, folder)
    assert applied_steps(folder) == list(range(1, 9))
    assert_close(weights(case), weights(expected))
    fresh = make(name, seed=1).model
    fresh.load_state_dict(load_file(folder / "model/model.safetensors"))
    assert_close(fresh.state_dict(), case.model.state_dict(), atol=0)
    assert {path.suffix for path in folder.glob("checkpoints/*/*")} == {".json", ".safetensors"}


@pytest.mark.parametrize(
    ("name", "reduce", "atol"),
    [
        ("tangled", "fp32", 1e-5),
        ("ragged", "exact", 1e-5),
        ("tangled", "fp16", 1e-3),
        ("ragged", "bf16", 1e-2),
    ],
)
def test_three_workers_give_the_weights_of_a_plain_loop(name, reduce, atol, folder, tmp_path):
    expected = make(name)
    plain_loop(expected, expected.optimizer("sgd"), 8, clip_norm=0.3)
    precision = {"reduce": reduce, "reduce_bucket_bytes": 1, "reduce_check": True}
    settings = job(8, precision=precision, optimizer={"clip_norm": 0.3})
    settings["batch"]["micro_size"] = 1 if name == "ragged" else 2
    script = [plain.__file__, "--dir", folder, "--workers", 3]
    halfstep("run", *script, "--", name, "sgd", json.dumps(settings), tmp_path)
    assert len(list(tmp_path.glob("weights-*-True.*"))) == 1
    everyones = list(tmp_path.glob("weights-*"))
    assert len(everyones) == 3
    for path in everyones:
        assert_close(load_file(path), weights(expected), atol)


SCHEDULERS = {
    "one_cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=9),
    "sequence": lambda optimizer: lr_scheduler.SequentialLR(
        optimizer,
        [lr_scheduler.LinearLR(optimizer, 0.1), lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)],
        [2],
    ),
}


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_a_scheduler_sets_the_rates_also_through_a_resume(kind, folder):
    expected = make("mlp")
    optimizer = expected.optimizer("adamw")
    scheduler, rates = SCHEDULERS[kind](optimizer), []
    for _ in range(8):
        rates.append(optimizer.param_groups[0]["lr"])
        plain_loop(expected, optimizer, 1, scheduler)
    for steps in (4, 8):
        case = make("mlp")
        optimizer = case.optimizer("adamw")
        train(case, folder, job(steps), optimizer, scheduler=SCHEDULERS[kind](optimizer))
    assert [line["lr"] for line in history(folder, "attempt")] == pytest.approx(rates)
    assert_close(weights(case), weights(expected))


def test_the_jobs_schedule_scales_each_groups_own_rate(folder):
    expected, case = make("mlp"), make("mlp")
    optimizer = expected.optimizer("adamw")
    plain_loop(expected, optimizer, 6, lr_scheduler.LambdaLR(optimizer, lambda i: 3 * (1 - i / 6)))
    train(case, folder, job(6, schedule={"kind": "linear"}, optimizer={"lr": 0.03}))
    assert_close(weights(case), weights(expected))


def test_a_scheduler_that_follows_the_validation_loss_gets_each_one_once(folder):
    for steps in (4, 7):
        case = make("mlp")
        optimizer = case.optimizer("sgd")
        never = lr_scheduler.ReduceLROnPlateau(optimizer, "max", factor=0.5, patience=0)
        settings = job(steps, validate={"every_steps": 2})
        train(case, folder, settings, optimizer, scheduler=never, valid=case.data)
    assert [line["lr"] for line in history(folder, "attempt")] == [0.1] * 4 + [0.05] * 2 + [0.025]


@pytest.mark.parametrize(
    ("recipe", "weight_type", "output_type"),
    [
        ("fp16", torch.float16, torch.float16),
        ("fp16_autocast", torch.float32, torch.float16),
        ("bf16", torch.float32, torch.bfloat16),
    ],
)
def test_a_recipe_computes_in_its_types_after_the_warm_up(recipe, weight_type, output_type, folder):
    expected, case, seen = make("normed"), make("normed"), []
    plain_loop(expected, expected.optimizer("sgd"), 6)
    case.model[-1].register_forward_hook(lambda m, i, o: seen.append((m.weight.dtype, o.dtype)))
    settings = job(6, recipe, precision={"fp32_warmup_steps": 2}, loss_scale={"initial": 2**30})
    train(case, folder, settings, "sgd")
    assert seen[:3] == [(torch.float32, torch.float32)] * 2 + [(weight_type, output_type)]
    assert_close(weights(case), weights(expected), atol=5e-2 if recipe == "bf16" else 5e-3)
    # One retry is enough, since an overflow says how large it was.
    retries = [line for line in history(folder, "attempt") if line["verdict"] != "apply"]
    assert len(retries) == (recipe != "bf16")
    assert all(line["magnitude"] > 2**20 and line["tensor"] for line in retries)


def test_a_tiny_loss_raises_the_scale_and_a_zero_gradient_leaves_it(folder, tmp_path):
    case = make("mlp")
    case.loss = lambda model, batch: 1e-12 * plain.squared_error(model, batch)
    train(case, folder, job(3, "fp16_autocast"), "sgd")
    attempts = history(folder, "attempt")
    assert attempts[0]["cause"] == "gradient_underflow"
    assert attempts[-1]["loss_scale"] > 2**45
    assert attempts[-1]["grad_norm"] > 1e-14
    case.loss = lambda model, batch: 0 * plain.squared_error(model, batch)
    train(case, tmp_path / "zero", job(3, "fp16_autocast"))
    assert [line["loss_scale"] for line in history(tmp_path / "zero", "attempt")] == [65536] * 3


def test_statistics_name_the_segments_and_count_what_fp16_flushes(folder):
    train(make("mlp"), folder, job(1, "fp16", loss_scale={"policy": "static", "initial": 2**-20}))
    (statistics,) = history(folder, "statistics")
    assert [segment["name"] for segment in statistics["segments"]] == ["model.0", "model.2"]
    assert 0.5 < statistics["segments"][0]["underflow"] <= 1
    assert 12 < statistics["segments"][0]["activation_headroom"] < 17


def test_drills_are_retried_and_named_and_leave_no_mark(folder, tmp_path):
    faults = ["gradient_overflow", "forward_nan", "out_of_memory", "corrupt_replica"]
    drills = [{"fault": fault, "attempts": [2 + 3 * i]} for i, fault in enumerate(faults)]
    settings = job(12, "bf16", precision={"reduce": "exact"}, checkpoint={"every_steps": 5})
    train(make("normed"), folder, settings | {"drills": drills})
    train(make("normed"), tmp_path / "calm", settings)
    assert model_bytes(folder) == model_bytes(tmp_path / "calm")
    retries = [line for line in history(folder, "attempt") if line["verdict"] == "retry"]
    assert [line["cause"] for line in retries] == faults[:3]
    assert [line.get("tensor") for line in retries] == ["model.1", "model.1", None]
    assert [line["step"] for line in history(folder, "rollback")] == [5]


def test_running_out_of_memory_halves_the_micro_batch_and_keeps_the_gradient(folder):
    expected, case = make("ragged"), make("ragged")
    plain_loop(expected, expected.optimizer("sgd"), 4)
    loss = case.loss

    def greedy(model, batch):
        torch.empty(1 << 50 if len(batch) > 3 else 1)
        return loss(model, batch)

    case.loss = greedy
    train(case, folder, job(4), "sgd")
    assert "batch.micro_size is 3 from here on" in warnings(folder)
    assert_close(weights(case), weights(expected))


def test_explain_names_the_module_and_the_sample_of_a_nan(folder):
    case = make("mlp")
    case.data.tensors[0][7, 0] = float("nan")
    train(
        case, folder, job(4, "fp16", loss_scale={"initial": 8}) | {"batch": {"size": 2}, "steps": 7}
    )
    report = halfstep("explain", folder).stdout
    assert "the output of model.0 is NaN in the forward pass" in report
    assert "among them train_set[7]." in report


def test_weights_that_blow_up_are_rolled_back_to_the_start_and_never_exported(folder):
    case = make("mlp")
    with pytest.raises(package.JobFailed, match="even after 3 rollbacks"):
        train(case, folder, job(50, optimizer={"lr": 1e20}), "sgd")
    firsts = [line["loss"] for line in history(folder, "attempt") if line["step"] == 1]
    assert firsts == pytest.approx([firsts[0]] * 4)
    assert not (folder / "model").exists()


def test_early_stopping_by_a_named_metric_ends_with_the_best_weights(folder):
    expected, case = make("mlp"), make("mlp")
    plain_loop(expected, expected.optimizer("sgd"), 2)
    case.loss = lambda m, b: (loss := plain.squared_error(m, b), {"gain": -loss, "mse": -loss})
    validate = {"every_steps": 2, "patience": 2, "metric": "gain"}
    with pytest.raises(package.Invalid, match=r"validate\.goal is required"):
        train(case, folder, job(50, validate=validate), "sgd", valid=case.data)
    result = train(
        case, folder, job(50, validate=validate | {"goal": "min"}), "sgd", valid=case.data
    )
    assert (result.step, result.model_step, result.validation["step"]) == (6, 2, 2)
    assert result.validation["loss"] == history(folder, "validation")[0]["loss"]
    assert result.validation.keys() <= result.details["progress"]["validation"].keys()
    assert "too seldom" not in warnings(folder)
    report = halfstep("explain", folder).stdout
    assert "It stopped early" in report
    assert "has the weights of step 2" in report
    assert result.validation["metrics"]["gain"] == pytest.approx(-result.validation["loss"])
    assert history(folder, "attempt")[0]["metrics"].keys() == {"gain", "mse"}
    assert_close(weights(case), weights(expected))


def test_the_model_ends_as_the_mean_of_the_last_checkpoints(folder):
    expected, case, ends = make("mlp"), make("mlp"), []
    optimizer = expected.optimizer("sgd")
    for _ in range(2):
        plain_loop(expected, optimizer, 2)
        ends.append(weights(expected))
    settings = job(4, checkpoint={"every_steps": 2, "average_last": 2}, export={"dtype": "bf16"})
    train(case, folder, settings, "sgd")
    assert_close(weights(case), {name: (ends[0][name] + ends[1][name]) / 2 for name in ends[0]})
    exported = load_file(folder / "model/model.safetensors")
    assert_close(exported, {name: tensor.bfloat16() for name, tensor in weights(case).items()}, 0)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        for index in torch.randperm(len(self.data)):
            inputs, targets = self.data[index]
            yield inputs + torch.randn(4) / 10, targets


def test_a_resume_replays_an_iterable_data_set(folder, tmp_path):
    for place, steps in ((folder, 4), (folder, 9), (tmp_path / "calm", 9)):
        case = make("mlp")
        valid, case.data = Stream(case.data), Stream(case.data)
        result = train(case, place, job(steps) | {"batch": {"size": 5}}, valid=valid)
    assert model_bytes(folder) == model_bytes(tmp_path / "calm")
    assert result.validation["tokens"] == SAMPLES


def test_each_epoch_has_each_sample_once_however_the_batches_are_loaded(tmp_path):
    class Numbers(list):
        def __getitem__(self, index):
            return torch.tensor([index, os.getpid(), torch.randint(1000, ())])

    runs = []
    for loaders in (0, 1, 3):
        case, batches = make("mlp"), []
        case.data = Numbers(range(SAMPLES))
        case.loss = lambda m, b, seen=batches: (seen.append(b), m(torch.ones(4)).sum())[1]
        settings = {"epochs": 2, "batch": {"size": 4}, "precision": {"recipe": "fp32"}}
        train(case, tmp_path / str(loaders), settings, loaders=loaders)
        runs.append(torch.cat(batches[:6]))
        assert (os.getpid() in runs[-1][:, 1]) == (loaders == 0)
        assert len(runs[-1][:, 1].unique()) == max(1, loaders)
    first, second = runs[0][:, 0].view(2, SAMPLES).tolist()
    assert sorted(first) == sorted(second) == list(range(SAMPLES))
    assert first != second
    assert all(torch.equal(run[:, ::2], runs[0][:, ::2]) for run in runs)


def test_a_batch_that_cannot_be_sent_between_processes_is_loaded_in_place(folder):
    case = make("mlp")
    case.loss = lambda model, batch: plain.squared_error(model, batch())
    train(case, folder, job(2), collate=lambda s: lambda: torch.utils.data.default_collate(s))
    assert "no longer loaded ahead" in warnings(folder)


def test_a_compiled_model_trains_and_resumes_uncompiled(folder):
    expected, case = make("mlp"), make("mlp")
    plain_loop(expected, expected.optimizer("sgd"), 8)
    case.model = torch.compile(case.model, backend="aot_eager")
    train(case, folder, job(5, drills=[{"fault": "forward_nan", "attempts": [3]}]), "sgd")
    assert history(folder, "attempt")[2]["tensor"] == "model.2"
    train(case := make("mlp"), folder, job(8), "sgd")
    assert_close(weights(case), weights(expected))


@pytest.mark.parametrize("culprit", ["loss", "optimizer", "data"])
def test_a_users_exception_fails_the_job_with_its_traceback_after_a_checkpoint(culprit, folder):
    case = make("mlp")
    optimizer, steps = case.optimizer("adamw"), lambda: int(max(counts(), default=0))

    def counts():
        return [state["step"] for state in optimizer.state.values()]

    def explode(*_):
        if culprit == "data" or steps() == 3:
            raise KeyError("the cause")

    class Rotting(list):
        def __getitem__(self, index):
            return explode() if index == rotten else torch.ones(4)

    if culprit == "data":
        order, case.data, rotten = [], Rotting(range(1000)), None
        case.loss = lambda model, batch: model(batch).sum()
        source = package.torch.sources.open_source("", case.data, list, None, shuffles=True)
        order = source.make_order(1, 0)
        rotten = next(i for i in order[3 * SAMPLES :] if i % 16 == 5)
    elif culprit == "loss":
        case.model.register_forward_hook(explode)
    else:
        optimizer.register_step_pre_hook(explode)
    with pytest.raises(KeyError, match="the cause"):
        train(case, folder, job(20), optimizer)
    reason = history(folder, "state")[-1]["reason"]
    assert "KeyError: 'the cause'" in reason
    assert "in explode: raise KeyError" in reason
    reached = 3 if culprit != "data" else list(order).index(rotten) // SAMPLES
    assert checkpoints(folder) == [reached]


def other_data(case):
    case.data.tensors[0][5] += 1


def wider(case):
    case.model.extra = nn.Parameter(torch.zeros(1))


def other_frozen_weights(case):
    case.model.frozen.weight.data += 1


@pytest.mark.parametrize(
    ("change", "optimizer", "key"),
    [
        (other_data, "adamw", "train_set"),
        (wider, "adamw", "model"),
        (other_frozen_weights, "adamw", "frozen_weights"),
        (lambda case: None, "sgd", "optimizer"),
    ],
)
def test_a_resume_with_other_inputs_is_refused(change, optimizer, key, folder):
    train(make("tangled"), folder, job(2))
    before, case = model_bytes(folder), make("tangled")
    change(case)
    with pytest.raises(package.Invalid, match=f"cannot carry on with script.{key}"):
        train(case, folder, job(4), optimizer)
    assert model_bytes(folder) == before


def test_a_damaged_checkpoint_is_set_aside_and_a_later_format_is_refused(folder, tmp_path):
    settings = job(4, checkpoint={"every_steps": 2})
    train(make("mlp"), folder, settings)
    finished, shard = model_bytes(folder), folder / "checkpoints/step-4/rank-0.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x7f")
    train(make("mlp"), folder, settings)
    assert "set the checkpoint at step 4 aside" in warnings(folder)
    assert model_bytes(folder) == finished
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(package.torch.checkpoint, "FORMAT_VERSION", 2)
        train(make("mlp"), tmp_path / "later", job(1))
    with pytest.raises(package.Invalid, match="use a later Halfstep"):
        train(make("mlp"), tmp_path / "later", job(2))


def test_a_forward_pass_that_changes_a_parameter_is_refused(folder):
    case = make("ragged")
    case.model[0].max_norm = 0.1
    with pytest.raises(package.Invalid, match=r"the forward pass changes the parameter 0\.weight"):
        train(case, folder, job(2))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"workers": {"shard_optimizer": True}}, "holds the whole model"),
        ({"workers": {"pipeline_stages": 2}}, "holds the whole model"),
        ({"optimizer": {"weight_decay": 0}}, "the script makes the optimizer"),
        ({"precision": {"recipe": "fp16_lean"}}, "use fp16"),
        ({"stpes": 1}, "stpes is not a known key"),
        ({"workers": {"min": 2}}, "would wait for ever"),
    ],
)
def test_a_key_that_would_have_no_effect_is_refused(keys, message, folder):
    with pytest.raises(package.Invalid, match=message):
        train(make("mlp"), folder, job(1) | keys)


def test_what_cannot_be_repeated_is_refused_at_the_start(folder):
    case = make("mlp")
    with pytest.raises(package.Invalid, match="LBFGS needs a closure"):
        train(case, folder, job(1), torch.optim.LBFGS(case.model.parameters()))
    for data, message in [
        (torch.utils.data.DataLoader(case.data), "is a DataLoader"),
        ((torch.tensor(time.perf_counter_ns()) for _ in range(999)), "when it is iterated again"),
    ]:
        case.data = data
        with pytest.raises(package.Invalid, match=message):
            train(case, folder, job(1))
    case = make("mlp")
    case.model.__class__ = type("Sharded", (torch.distributed.fsdp.FSDPModule, nn.Sequential), {})
    with pytest.raises(package.Invalid, match="under FSDP"):
        train(case, folder, job(1))
    assert not folder.exists()

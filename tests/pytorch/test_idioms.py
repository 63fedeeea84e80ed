"""What scripts do beyond a forward and a backward pass. Each must survive retries and a resume."""

import copy
import queue
import threading

import halfstep as package
import plain
import pytest
import torch
from harness import history, model_bytes, warnings
from plain import SAMPLES, assert_close, job, make, plain_loop, train, weights
from torch import nn
from torch.nn import functional

RETRY = [{"fault": "forward_nan", "attempts": [2]}]


class Lookahead(torch.optim.Optimizer):
    """A wrapper, whose state is in its own `state_dict` alone."""

    def __init__(self, inner):
        self.inner, self.count = inner, 0
        super().__init__(inner.param_groups, inner.defaults)
        self.fast = [p for group in self.param_groups for p in group["params"]]
        self.slow = [p.detach().clone() for p in self.fast]

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        if self.count % 2 == 0:
            for fast, slow in zip(self.fast, self.slow, strict=True):
                fast.copy_(slow.lerp_(fast, 0.5))

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "slow": self.slow, "count": self.count}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.param_groups = self.inner.param_groups
        self.slow, self.count = state["slow"], state["count"]


def wrapped_optimizer(case):
    return Lookahead(case.optimizer("adamw"))


def backward_in_the_loss(case):
    def loss(model, batch):
        if torch.is_grad_enabled():
            model(batch[0] / 2).square().mean().backward()
        return plain.squared_error(model, batch)

    case.loss = loss


def hook_that_clips(case):
    for parameter in case.model.parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-0.05, 0.05))


def gradient_penalty(case):
    def loss(model, batch):
        inputs = batch[0].requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        return plain.squared_error(model, batch) + slope.square().mean()

    case.loss = loss
    case.options["valid"] = case.data


def teacher_that_follows(case):
    student, optimizer = case.model, case.optimizer("sgd")
    teacher = copy.deepcopy(student).requires_grad_(False)

    def follow(*_):
        for slow, fast in zip(teacher.parameters(), student.parameters(), strict=True):
            slow.lerp_(fast.detach(), 0.3)

    case.model = nn.ModuleList([student, teacher])
    case.loss = lambda m, b: functional.mse_loss(m[0](b[0]), m[1](b[0]) + b[1])
    optimizer.register_step_post_hook(follow)
    return optimizer


def buffer_that_a_hook_replaces(case):
    model, optimizer = case.model, case.optimizer("sgd")
    model.register_buffer("gain", torch.tensor(1.0))
    case.loss = lambda model, batch: model.gain * plain.squared_error(model, batch)
    optimizer.register_step_post_hook(lambda *_: setattr(model, "gain", model.gain * 0.8))
    return optimizer


@pytest.mark.parametrize(("recipe", "atol"), [("fp32", 1e-5), ("fp16", 5e-3)])
@pytest.mark.parametrize(
    "idiom",
    [
        wrapped_optimizer,
        backward_in_the_loss,
        hook_that_clips,
        gradient_penalty,
        teacher_that_follows,
        buffer_that_a_hook_replaces,
    ],
)
def test_an_idiom_gives_the_weights_of_a_plain_loop(idiom, recipe, atol, folder):
    expected = make("mlp")
    plain_loop(expected, idiom(expected) or expected.optimizer("sgd"), 8)
    for steps in (3, 8):
        case = make("mlp")
        train(case, folder, job(steps, recipe, drills=RETRY), idiom(case) or "sgd")
    assert_close(weights(case), weights(expected), atol)


def test_a_scheduler_that_has_been_used_goes_on_in_the_next_job(tmp_path):
    case = make("mlp")
    optimizer = case.optimizer("sgd")
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for name in ("first", "second"):
        train(case, tmp_path / name, job(2), optimizer, scheduler=scheduler)
    assert [line["lr"] for line in history(tmp_path / "second", "attempt")] == [0.025, 0.0125]


def test_an_lstm_learns_under_the_default_recipe(folder):
    case = make("mlp")
    case.model = nn.LSTM(4, 2)
    case.loss = lambda model, batch: functional.mse_loss(model(batch[0][None])[0][0], batch[1])
    result = train(case, folder, {"steps": 10, "batch": {"size": SAMPLES}})
    assert result.loss < history(folder, "attempt")[0]["loss"]


def test_a_data_set_may_start_a_thread_when_it_is_first_read(folder):
    class Served(list):
        asks = None

        def serve(self):
            while True:
                self.answers.put(list.__getitem__(self, self.asks.get()))

        def __getitem__(self, index):
            if self.asks is None:
                self.asks, self.answers = queue.Queue(), queue.Queue()
                threading.Thread(target=self.serve, daemon=True).start()
            self.asks.put(index)
            return self.answers.get(timeout=5)

    case = make("mlp")
    case.data = Served(case.data)
    assert train(case, folder, job(3), loaders=2).step == 3
    assert "no longer loaded ahead" not in warnings(folder)


def test_a_collator_may_change_the_samples_of_an_iterable(folder, tmp_path):
    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ({"inputs": torch.randn(4), "target": torch.randn(2)} for _ in range(99))

    def collate(rows):
        targets = torch.stack([row.pop("target") for row in rows])
        return torch.stack([row["inputs"].mul_(2) for row in rows]), targets

    for place, drills in ((folder, RETRY), (tmp_path / "calm", [])):
        case = make("mlp")
        case.data = Rows()
        train(case, place, job(4, drills=drills), collate=collate, loaders=0)
    assert model_bytes(folder) == model_bytes(tmp_path / "calm")


def test_a_sweep_in_one_folder_is_refused_and_the_same_call_again_is_not(folder):
    train(first := make("mlp"), folder, job(2))
    train(again := make("mlp"), folder, job(2))
    assert_close(weights(again), weights(first), atol=0)
    with pytest.raises(package.Invalid, match="give each job a folder of its own"):
        train(make("mlp"), folder, job(2, optimizer={"lr": 0.5}))

"""The slips that people make when they move a loop of their own to `fit`."""

from types import SimpleNamespace

import halfstep as package
import pytest
import torch
from halfstep.torch import fit
from halfstep.torch.scheduler_checks import check_scheduler
from harness import warnings
from plain import job, make, squared_error, train
from torch.optim import lr_scheduler


def notes_on(make_scheduler, is_passed=True, every_steps=500):
    """For a job of 10 epochs of 20 steps."""
    optimizer = torch.optim.SGD([torch.nn.Parameter(torch.zeros(1))], lr=0.1)
    scheduler = make_scheduler(optimizer)
    program = SimpleNamespace(
        optimizer=optimizer,
        scheduler=scheduler if is_passed else None,
        train_set=SimpleNamespace(length=80),
    )
    validate = SimpleNamespace(every_steps=every_steps, per_epoch=0)
    spec = SimpleNamespace(steps=0, epochs=10, batch=SimpleNamespace(size=4), validate=validate)
    return " ".join(check_scheduler(program, spec))


@pytest.mark.parametrize(
    "make_scheduler",
    [
        lambda optimizer, epoch: lr_scheduler.StepLR(optimizer, 3 * epoch),
        lambda optimizer, epoch: lr_scheduler.MultiStepLR(optimizer, [5 * epoch, 8 * epoch]),
        lambda optimizer, epoch: lr_scheduler.CosineAnnealingLR(optimizer, 10 * epoch),
        lambda optimizer, epoch: lr_scheduler.ExponentialLR(optimizer, 0.8 ** (1 / epoch)),
        lambda optimizer, epoch: lr_scheduler.LinearLR(optimizer, 1, 0, 10 * epoch),
    ],
)
def test_a_scheduler_that_counts_epochs_is_told_from_one_that_counts_steps(make_scheduler):
    assert "an epoch has 20" in notes_on(lambda optimizer: make_scheduler(optimizer, 1))
    assert not notes_on(lambda optimizer: make_scheduler(optimizer, 20))


def test_a_short_warm_up_is_no_mistake():
    assert not notes_on(lambda optimizer: lr_scheduler.LinearLR(optimizer, 0.1))


def test_a_scheduler_that_was_not_passed_is_noticed():
    assert "from 0.1 to 0.01" in notes_on(lambda o: lr_scheduler.LinearLR(o, 0.1), is_passed=False)
    with pytest.raises(package.Invalid, match="pass it as scheduler="):
        notes_on(lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 10), is_passed=False)


def test_a_plateau_needs_enough_validations():
    assert "too few" in notes_on(lr_scheduler.ReduceLROnPlateau, every_steps=17)
    assert not notes_on(lr_scheduler.ReduceLROnPlateau, every_steps=16)


def test_a_short_job_says_that_it_cannot_stop_early_or_lower_its_rate(folder):
    case = make("mlp")
    optimizer = case.optimizer("sgd")
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer)
    settings = job(3, validate={"patience": 2})
    arguments = {"valid": case.data, "scheduler": scheduler, "job": settings, "dir": folder}
    fit(case.model, optimizer, case.data, case.loss, **arguments)
    assert "validates too seldom in its 3 steps" in warnings(folder)
    assert "too few for the rate to change" in warnings(folder)


def test_a_criterion_is_not_a_loss_function(folder):
    case = make("mlp")
    case.loss = torch.nn.MSELoss()
    with pytest.raises(package.Invalid, match="function of the model and a batch"):
        train(case, folder, job(1), "sgd")


def test_a_call_to_backward_that_was_left_in_is_named(folder):
    def loss(model, batch):
        value = squared_error(model, batch)
        value.backward()
        return value

    case = make("mlp")
    case.loss = loss
    with pytest.raises(package.Invalid, match="remove that call"):
        train(case, folder, job(1), "sgd")

"""Small models with their data, and the plain PyTorch loop that `fit` must agree with.

As a script: plain.py CASE OPTIMIZER JOB FOLDER. Each step takes all of the data, so the order of
samples makes no difference.
"""

import json
import os
import sys
from dataclasses import dataclass, field
from typing import Any

import torch
from halfstep.torch import fit
from safetensors.torch import save_file
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

SAMPLES = 12
OPTIMIZERS = {
    "adamw": lambda groups: torch.optim.AdamW(groups, lr=1e-2, weight_decay=0.1),
    "fused": lambda groups: torch.optim.AdamW(groups, lr=1e-2, fused=True),
    "sgd": lambda groups: torch.optim.SGD(groups, lr=0.1, momentum=0.9, nesterov=True),
    "nadam": lambda groups: torch.optim.NAdam(groups, lr=1e-2),
    "adafactor": lambda groups: torch.optim.Adafactor(groups),
    "adagrad": lambda groups: torch.optim.Adagrad(groups, lr=0.1),
    "asgd": lambda groups: torch.optim.ASGD(groups),
    "sparse": lambda groups: torch.optim.SparseAdam(groups, lr=1e-2),
}


@dataclass
class Case:
    model: nn.Module
    data: Any
    loss: Any
    options: dict = field(default_factory=dict)
    outside: list = field(default_factory=list)  # Parameters that are not the model's.

    def optimizer(self, name):
        first, *rest = (p for p in self.model.parameters() if p.requires_grad)
        return OPTIMIZERS[name]([{"params": rest + self.outside}, {"params": [first], "lr": 0.02}])


def vectors():
    return torch.utils.data.TensorDataset(torch.randn(SAMPLES, 4), torch.randn(SAMPLES, 2))


def squared_error(model, batch):
    return functional.mse_loss(model(batch[0]), batch[1])


def mlp():
    return Case(
        nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), vectors(), squared_error
    )


def normed():
    layers = (nn.Conv2d(2, 3, 2, bias=False), nn.BatchNorm2d(3), nn.ReLU(True), nn.Flatten())
    model = nn.Sequential(*layers, nn.Linear(12, 2)).to(memory_format=torch.channels_last)
    data = [(torch.randn(2, 3, 3), torch.randn(2)) for _ in range(SAMPLES)]
    return Case(model, data, squared_error)


class Tangle(nn.Module):
    """One layer is used twice under reentrant checkpointing, one is frozen, one is never used, and
    one is used only by some samples and only from the third step on."""

    def __init__(self):
        super().__init__()
        self.first, self.twice, self.frozen = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)
        self.last, self.never, self.seldom = nn.Linear(4, 2), nn.Linear(2, 2), nn.Linear(2, 2)
        self.frozen.requires_grad_(False)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, inputs):
        self.calls = self.calls + 1
        hidden = self.frozen(self.first(inputs))
        for _ in range(2):
            hidden = checkpoint(self.twice, hidden, use_reentrant=True).tanh()
        output, chosen = self.last(hidden), inputs[:, :1] > 1
        return output + chosen * self.seldom(output) if self.calls > 2 and chosen.any() else output


def tangled():
    temperature = nn.Parameter(torch.tensor(1.0))

    def loss(model, batch):
        batch[0].mul_(2)
        return functional.mse_loss(model(batch[0]) / temperature, batch[1])

    return Case(Tangle(), vectors(), loss, outside=[temperature])


def ragged():
    """The loss is a mean over tokens, of which some samples have none."""
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9, bias=False))
    model[1].weight, model.gain = model[0].weight, nn.Parameter(torch.ones(9))
    data = [torch.randint(1, 9, (1 + i * 5 % 7,)) for i in range(SAMPLES)]

    def loss(model, batch):
        logits = model(batch[:, :-1]) * model.gain
        return functional.cross_entropy(logits.transpose(1, 2), batch[:, 1:], ignore_index=0)

    def collate(samples):
        return nn.utils.rnn.pad_sequence(samples, batch_first=True)

    return Case(model, data, loss, {"collate": collate, "count": lambda b: (b[:, 1:] > 0).sum()})


def sparse():
    model = nn.ModuleList(nn.EmbeddingBag(50, 2, sparse=True) for _ in range(2))
    data = [(torch.randint(50, (3,)), torch.randn(2)) for _ in range(SAMPLES)]
    return Case(model, data, lambda m, b: functional.mse_loss(m[0](b[0]) * m[1](b[0]), b[1]))


def make(name, seed=0):
    torch.manual_seed(seed)
    return {case.__name__: case for case in (mlp, normed, tangled, ragged, sparse)}[name]()


def plain_loop(case, optimizer, steps, scheduler=None, clip_norm=None):
    collate = case.options.get("collate", torch.utils.data.default_collate)
    for _ in range(steps):
        optimizer.zero_grad()
        case.loss(case.model, collate([case.data[i] for i in range(SAMPLES)])).backward()
        if clip_norm:
            nn.utils.clip_grad_norm_([*case.model.parameters(), *case.outside], clip_norm)
        optimizer.step()
        if scheduler:
            scheduler.step()


def weights(case):
    tensors = case.model.state_dict() | {f"outside.{i}": p for i, p in enumerate(case.outside)}
    return {name: tensor.detach().clone().contiguous() for name, tensor in tensors.items()}


def job(steps, recipe="fp32", **keys):
    precision = {"recipe": recipe, **keys.pop("precision", {})}
    return {"steps": steps, "batch": {"size": SAMPLES}, "precision": precision, **keys}


def train(case, folder, settings, optimizer="adamw", **options):
    optimizer = case.optimizer(optimizer) if isinstance(optimizer, str) else optimizer
    options = case.options | options
    return fit(case.model, optimizer, case.data, case.loss, job=settings, dir=folder, **options)


def assert_close(actual, expected, atol=1e-5):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0)


if __name__ == "__main__":
    name, optimizer_name, settings, folder = sys.argv[1:]
    case = make(name)
    optimizer = case.optimizer(optimizer_name)
    result = fit(
        case.model, optimizer, case.data, case.loss, job=json.loads(settings), **case.options
    )
    save_file(weights(case), f"{folder}/weights-{os.getpid()}-{result.is_main}.safetensors")

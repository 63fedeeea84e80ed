"""The fault tests' job as a script: a model with all that makes a step hard to repeat.

It has BatchNorm, dropout, tied and unused parameters, and samples that are augmented at random.
On a cluster, where no `halfstep run` takes them, it takes `--set` itself.
"""

import argparse
import random
from pathlib import Path

import torch
import yaml
from halfstep.torch import fit
from torch import nn

LENGTH = 12


class Windows(torch.utils.data.Dataset):
    def __init__(self, name):
        self.text = torch.tensor(list(Path(__file__).with_name(name).read_bytes()))

    def __len__(self):
        return len(self.text) // (LENGTH + 4)

    def __getitem__(self, index):
        start = index * (LENGTH + 4) + random.randrange(2) + int(torch.randint(2, ()))
        return self.text[start : start + LENGTH + 1]


class Rhyme(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed = nn.Embedding(256, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv1d(width, width, 1), nn.BatchNorm1d(width), nn.Dropout(0.1))
            for _ in range(2)
        )
        self.unused = nn.Linear(256, 256)
        self.head = nn.Linear(width, 256, bias=False)
        self.head.weight = self.embed.weight
        nn.init.normal_(self.embed.weight, std=0.1)

    def forward(self, tokens):
        hidden = self.embed(tokens).transpose(1, 2)
        for block in self.blocks:
            hidden = hidden + block(hidden).relu()
        return self.head(hidden.transpose(1, 2))


def loss(model, batch):
    logits, targets = model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()
    accuracy = (logits.argmax(1) == targets).float().mean()
    return nn.functional.cross_entropy(logits, targets), {"accuracy": accuracy}


parser = argparse.ArgumentParser()
parser.add_argument("--set", action="append", default=[])
job = {"name": "rhyme", "steps": 12, "batch": {"size": 6}}
for assignment in parser.parse_args().set:
    key, value = assignment.split("=", 1)
    *sections, last = key.split(".")
    section = job
    for name in sections:
        section = section.setdefault(name, {})
    section[last] = yaml.safe_load(value)

torch.manual_seed(0)
model = Rhyme(job.pop("model", {}).get("config", {}).get("n_embd", 64))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
fit(model, optimizer, Windows("train.txt"), loss, valid=Windows("valid.txt"), job=job)

"""Teaches a small MLP the next letter of a text, under `fit`.

usage: python examples/fit_text.py [FILE]...     By default it reads Halfstep's manual.
   or: halfstep run examples/fit_text.py --dir runs/text --workers 2
"""

import sys
from pathlib import Path

import torch
from halfstep.torch import fit
from torch import nn

CONTEXT = 8

files = [*map(Path, sys.argv[1:])] or sorted(Path(__file__).parents[1].glob("docs/*.md"))
text = torch.tensor(list(b"".join(file.read_bytes() for file in files)))
windows = text.unfold(0, CONTEXT + 1, 1)  # Each sample is some letters, and the one that follows.
held_out = len(windows) // 50

torch.manual_seed(0)
model = nn.Sequential(
    nn.Embedding(256, 16),
    nn.Flatten(),
    nn.Linear(16 * CONTEXT, 256),
    nn.BatchNorm1d(256),
    nn.ReLU(),
    nn.Dropout(0.1),
    nn.Linear(256, 256),
).to("cuda" if torch.cuda.is_available() else "cpu")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)


def loss(model: nn.Module, batch: torch.Tensor) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    logits, targets = model(batch[:, :-1]), batch[:, -1]
    accuracy = (logits.argmax(1) == targets).float().mean()
    return nn.functional.cross_entropy(logits, targets), {"accuracy": accuracy}


job = {"steps": 600, "batch": {"size": 128}, "schedule": {"kind": "cosine"}}
job |= {"validate": {"every_steps": 200}}
result = fit(model, optimizer, windows[held_out:], loss, valid=windows[:held_out], job=job)

if result.is_main and result.validation:
    print(f"It guesses {result.validation['accuracy']:.0%} of unseen letters.")

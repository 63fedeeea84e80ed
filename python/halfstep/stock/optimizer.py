"""The optimizer that a job's keys describe."""

from typing import Any

import torch

from ..errors import Invalid
from .adapters import matches, public_name


def make_optimizer(model: torch.nn.Module, settings: Any) -> torch.optim.Optimizer:
    """Each group's rate is its multiplier, which the engine scales by the rate of each step."""
    groups: dict[tuple[float, float], list[torch.Tensor]] = {(1.0, 0.0): []}
    used: set[tuple[int, str]] = set()
    trained = {public_name(n): p for n, p in model.named_parameters() if p.requires_grad}
    for name, parameter in trained.items():
        multiplier, decay = 1.0, settings.weight_decay * (parameter.ndim > 1)
        for number, group in enumerate(settings.groups):
            if found := {(number, glob) for glob in group.match if matches(name, [glob])}:
                used |= found
                multiplier = group.lr_multiplier
                decay = group.weight_decay if group.HasField("weight_decay") else decay
                break
        groups.setdefault((multiplier, decay), []).append(parameter)
    for number, group in enumerate(settings.groups):
        for glob in (glob for glob in group.match if (number, glob) not in used):
            raise Invalid(
                f'optimizer.groups[{number}].match has "{glob}", which matches no parameter'
                f"{' that an earlier group has left' * (number > 0)}; names are like {min(trained)}"
            )
    listed = [{"params": p, "lr": lr, "weight_decay": decay} for (lr, decay), p in groups.items()]
    if settings.kind == "sgd":
        return torch.optim.SGD(listed, momentum=settings.momentum)
    kind = torch.optim.AdamW if settings.kind == "adamw" else torch.optim.Adam
    return kind(listed, betas=(settings.beta1, settings.beta2), eps=settings.eps, fused=True)

"""Makes random numbers a function of where they are drawn, and not of what was drawn before."""

import random

import numpy
import torch
import xxhash


def derive_seed(seed: int, purpose: str, position: int) -> int:
    return xxhash.xxh3_64_intdigest(f"{seed} {purpose} {position}".encode())


def reseed(seed: int, purpose: str, position: int, device: torch.device | None = None) -> None:
    """Seeds the global generators of Python, NumPy and PyTorch, with that of a GPU `device`."""
    number = derive_seed(seed, purpose, position)
    random.seed(number)
    numpy.random.seed(number >> 32)
    torch.default_generator.manual_seed(number)
    if device is not None and device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(number)

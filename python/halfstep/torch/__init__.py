"""Trains any PyTorch model under a Halfstep coordinator. docs/pytorch.md is the manual."""

from .api import fit
from .run import Result

__all__ = ["Result", "fit"]

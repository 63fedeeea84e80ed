"""Runs a Hugging Face Trainer under a Halfstep coordinator. docs/trainer.md is the manual."""

from .adoption import adopt

__all__ = ["adopt"]

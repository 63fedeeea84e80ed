"""The PyTorch worker, beside plain PyTorch and the stock Trainer: scripts/test --with-pytorch."""

import sys

import pytest
from harness import BIN, ROOT


@pytest.fixture(autouse=True)
def _this_python(monkeypatch):
    monkeypatch.setenv("HALFSTEP_PYTHON", sys.executable)
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}/python:{ROOT}/tests/pytorch/scripts")
    monkeypatch.setenv("PATH", str(BIN), prepend=":")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)

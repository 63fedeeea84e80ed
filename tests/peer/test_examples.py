"""The example scripts learn, as a user starts them."""

import re
import sys

import pytest
from harness import ROOT, halfstep, history, output_of


@pytest.fixture(autouse=True)
def _this_python(monkeypatch):
    monkeypatch.setenv("HALFSTEP_PYTHON", sys.executable)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"))
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


def test_a_model_that_is_no_transformer_learns_under_fit(tmp_path):
    output_of(sys.executable, ROOT / "examples/fit_text.py", cwd=tmp_path)
    # To guess a space every time would get about a sixth right.
    assert history(tmp_path / "runs/fit_text", "validation")[-1]["accuracy"] > 0.3


@pytest.mark.parametrize(
    ("name", "script"),
    [
        ("distilbert/distilgpt2", "trainer_gpt2.py"),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", "sft_lora.py"),
    ],
    indirect=["name"],
)
def test_a_pretrained_model_learns_under_its_trainer(name, script, folder, tmp_path):
    flags = ("--dir", folder, "--workers", 2)
    output = halfstep("run", ROOT / "examples" / script, *flags, cwd=tmp_path).stdout
    first, *_, last = map(float, re.findall(r"'eval_loss': '([\d.]+)'", output))
    assert last < first - 0.3
    assert history(folder, "validation")[-1]["loss"] == pytest.approx(last, abs=1e-2)

"""The README and the getting-started pages work as they are written.

A block whose first line is a comment with a file's name is saved as that file, and the shell
blocks are run in order. Commands that build or install are left to the wheel's tests and .ci/run.
"""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from harness import BIN, ROOT, history

INSTALLS = ("pip install", "scripts/", "export PATH")


def follow(page, folder, *wrapper):
    lines = ["set -euo pipefail"]
    for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        if name := re.match(r"# (\S+\.\w+)\n", block):
            (folder / name[1]).write_text(block)
        elif language == "sh":
            lines += [line for line in block.splitlines() if not line.startswith(INSTALLS)]
    for name in ("examples", "README.md"):
        (folder / name).symlink_to(ROOT / name)
    environment = os.environ | {
        "PATH": f"{BIN}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "HALFSTEP_PYTHON": sys.executable,
        "PYTHONPATH": str(ROOT / "python"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    with (folder / "output").open("w") as output:
        shell = subprocess.Popen(
            [*wrapper, "bash", "-c", "\n".join(lines)],
            cwd=folder,
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        status = shell.wait(timeout=900)
    finally:
        subprocess.run(["kill", f"-{signal.SIGKILL}", "--", f"-{shell.pid}"], capture_output=True)
    printed = (folder / "output").read_text()
    assert status == 0, printed
    return printed


def test_the_readme(tmp_path):
    follow("README.md", tmp_path)
    losses = [line["loss"] for line in history(tmp_path / "runs/mine", "attempt")]
    assert losses[-1] < losses[0] - 2
    assert "adopt(trainer).train()" in (ROOT / "examples/trainer_gpt2.py").read_text()


def test_with_a_pytorch_script(tmp_path):
    follow("docs/start-pytorch.md", tmp_path)
    for run in ("runs/train", "runs/two"):
        assert history(tmp_path / run, "validation")[-1]["accuracy"] > 0.9


@pytest.mark.parametrize("name", ["distilbert/distilgpt2"], indirect=True)
def test_with_a_trainer(name, tmp_path):
    follow("docs/start-trainer.md", tmp_path)
    assert history(tmp_path / "runs/trainer", "attempt")[-1]["workers"] == 2
    assert (tmp_path / "runs/trainer/model/config.json").exists()


@pytest.mark.parametrize("name", ["distilbert/distilgpt2"], indirect=True)
def test_with_a_model_and_a_csv(name, tmp_path):
    assert "A: Lisbon\n" in follow("docs/start-job-file.md", tmp_path)


def test_with_a_cluster(tmp_path):
    # The page uses the default ports, so it gets a network of its own.
    alone = (
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "sh",
    )
    if subprocess.run([*alone, "true"], capture_output=True).returncode != 0:
        pytest.skip("this account cannot make a network namespace")
    follow("docs/start-cluster.md", tmp_path, *alone)
    assert (tmp_path / "my-model/model.safetensors").exists()

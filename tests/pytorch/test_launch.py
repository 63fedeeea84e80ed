"""The three ways to start a script, and the commands that try one out."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
from harness import (
    FIXTURES,
    FOR_EVER,
    ScriptCluster,
    alive,
    applied_steps,
    checkpoints,
    daemons,
    halfstep,
    history,
    output_of,
    pids,
    scrape,
    sets,
    wait_for,
    wait_for_steps,
)
from plain import SAMPLES

UNSEEDED = """\
import os, sys, torch
from halfstep.torch import fit
model = torch.nn.Linear(3, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def loss(model, batch):
    return model(batch).square().mean()
result = fit(model, optimizer, torch.arange(30.0).view(10, 3) / 30, loss, job={"steps": 5})
print("weights", model.weight.tolist(), sys.argv[1:])
"""


@pytest.fixture
def worker_kind():
    return "script"


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text(UNSEEDED)
    return tmp_path / "train.py"


HOLDS_THE_GIL = """\
import ctypes, os, sys, time, torch
from halfstep.torch import fit
# As from a slow disk, the processes that `fit` starts are slow to come up.
sys.executable = sys.argv[2]
torch.manual_seed(0)
model = torch.nn.Linear(3, 1)
first = model.bias.item()
def loss(model, batch):
    if model.bias.item() != first and not os.system(f"mkdir '{sys.argv[1]}'"):
        for _ in range(3):
            ctypes.PyDLL(None).sleep(4)
            time.sleep(0.7)  # The worker's own heartbeats come back in between.
    return model(batch).square().mean()
job = {"steps": 8, "batch": {"size": 4}}
fit(model, torch.optim.SGD(model.parameters(), lr=0.1), torch.ones(8, 3), loss, job=job)
"""


def test_long_calls_that_hold_the_gil_are_no_freeze(script, folder, tmp_path):
    script.write_text(HOLDS_THE_GIL)
    slow = tmp_path / "slow_python"
    slow.write_text(f'#!/bin/sh\nsleep 3\nexec {shlex.quote(sys.executable)} "$@"\n')
    slow.chmod(0o755)
    halfstep("run", script, "--dir", folder, "--workers", 2, "--", tmp_path / "held", slow)
    assert (tmp_path / "held").exists()
    assert history(folder, "frozen_worker") == []
    assert len(history(folder, "generation")) == 1
    assert applied_steps(folder) == list(range(1, 9))


def test_run_shows_what_each_process_prints_and_gives_all_the_same_weights(script, folder):
    output = halfstep("run", script, "--dir", folder, "--workers", 2, "--", "--lr", "a b").stdout
    first, second = (line.split("| ")[1] for line in output.splitlines() if "| weights" in line)
    assert first == second
    assert first.endswith("['--lr', 'a b']")


@pytest.mark.parametrize(
    ("edit", "status", "message"),
    [
        (("result = ", "raise OSError('early')\nresult = "), 1, "before it began to train"),
        (("result = ", "result = 0  # "), 2, "ended without calling"),
        (('"steps"', '"stpes"'), 2, "stpes is not a known key"),
        (("return model(batch)", "return 1 / 0 * model(batch)"), 1, "line 6, in loss"),
        (("print(", "sys.exit(3)\nprint("), 1, "the model is trained, but then"),
    ],
)
def test_run_says_what_went_wrong_with_a_script(script, folder, edit, status, message):
    script.write_text(UNSEEDED.replace(*edit))
    assert message in halfstep("run", script, "--dir", folder, status=status).stderr


def test_a_script_that_is_started_alone_outlives_its_coordinator_and_stops_on_ctrl_c(job, tmp_path):
    folder, command = tmp_path / "runs/rhyme", [sys.executable, job, *sets(steps=FOR_EVER)]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    for stop in (signal.SIGINT, signal.SIGKILL):
        with subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **pipes) as alone:
            try:
                wait_for_steps(folder, 3)
                coordinator, worker = pids(folder)
                assert worker == alone.pid
                series = scrape(daemons(folder)["workers"][0]["metrics"])
                assert series['halfstep_worker_step{job_id="job-1",job_name="rhyme"}'] >= 1
                os.kill(coordinator, signal.SIGKILL)
                wait_for(lambda gone=coordinator: gone not in pids(folder))
                wait_for_steps(folder, 3)
                os.killpg(alone.pid, stop)
                error = alone.communicate(timeout=60)[1]
            finally:
                alone.kill()
        wait_for(lambda: not any(map(alive, pids(folder))))
        assert applied_steps(folder) == list(range(1, len(applied_steps(folder)) + 1))
        if stop == signal.SIGINT:
            assert alone.returncode == 130
            assert f"goes on from step {checkpoints(folder)[-1]}" in error


def test_on_a_cluster_a_submitters_token_serves_that_scripts_job_and_no_other(
    guarded, job, tmp_path
):
    def start(*flags, **variables):
        return ScriptCluster.start_script(guarded, job, *flags, **variables)

    def status(name):
        return guarded.json("status", name)

    guarded.hire()
    two = sets(workers__min=2)
    first = start(*two)
    wait_for(lambda: len(guarded.json("workers")) == 2)
    wait_for(lambda: "started from its script with HALFSTEP_JOB=rhyme" in status("rhyme")["reason"])
    guarded.call("cp", tmp_path / "train.txt", "volume:train.txt")
    config = {"model_type": "gpt2", "n_layer": 1, "n_head": 1, "n_embd": 8, "vocab_size": 256}
    native = {"model": {"config": config}, "data": {"train": "train.txt"}, "steps": 1}
    (tmp_path / "native.json").write_text(json.dumps(native | {"workers": {"min": 2}}))
    guarded.call("submit", tmp_path / "native.json")
    assert start(HALFSTEP_JOB="other").wait(60) == 0
    assert [status(name)["state"] for name in ("rhyme", "native")] == ["queued"] * 2

    assert "`halfstep watch job-1` shows" in (guarded.volume / "script.log").read_text()
    assert start(HALFSTEP_TOKEN_FILE=str(guarded.keys / "viewer")).wait(60) == 1
    assert "check HALFSTEP_TOKEN_FILE" in (guarded.volume / "script.log").read_text()

    assert start(*sets(steps=3)).wait(60) == 2
    assert (
        "differs from the job's in its text or settings"
        in (guarded.volume / "script.log").read_text()
    )
    assert start(*two, HALFSTEP_TOKEN_FILE=str(guarded.keys / "viewer")).wait(60) == 1
    assert [process.wait(60) for process in (start(*two), first)] == [0, 0]
    assert status("native")["state"] == "queued"
    # A latecomer gets the result, and a script with more steps resumes the job.
    assert start(*two).wait(60) == 0
    assert start(*sets(steps=15)).wait(60) == 0
    assert applied_steps(guarded.volume / status("rhyme")["folder"]) == list(range(1, 16))


def test_settings_change_while_it_runs_and_its_workers_exit_with_its_status(cluster, job):
    cluster.add_worker()
    cluster.add_worker()
    folder = cluster.submit_endless(job, *sets(validate__every_steps=2))
    assert "0.003 -> 0.0001" in cluster.call("set", "rhyme", "optimizer.lr=1e-4").stdout
    cluster.call("set", "rhyme", "precision.recipe=fp16", "precision.reduce=bf16")
    wait_for_steps(folder, 3)
    assert history(folder, "attempt")[-1]["lr"] == 1e-4
    assert any("halfstep_validation_metric{" in name for name in scrape(cluster.metrics))
    assert "makes the optimizer" in cluster.call("set", "rhyme", "optimizer.eps=1", status=2).stderr
    cluster.call("cancel", "rhyme")
    assert [process.wait(60) for process in cluster.workers] == [1, 1]
    assert not history(folder, "rollback")


def test_verify_and_bench_take_a_script(job, tmp_path):
    found = json.loads(halfstep("verify", job, "--json", *sets(precision__recipe="fp16")).stdout)
    tensors = {(tensor["name"], tensor["kind"]): tensor for tensor in found["tensors"]}
    assert 1e-5 < tensors["blocks.1", "output"]["relative_error"] < 1e-2
    assert 1e-5 < tensors["embed.weight", "gradient"]["relative_error"] < 0.1
    assert "do not match" in halfstep("verify", job, "--atol=0", "--rtol=0", status=1).stderr

    script = [os.path.join(os.path.dirname(__file__), "scripts/plain.py"), "--json", "--seconds=0"]
    flags = ["--recipes=fp32,fp16", f"--batch-sizes={SAMPLES}", "--profile"]
    cases = json.loads(halfstep("bench", *script, *flags, "--", "mlp", "adamw", "{}", ".").stdout)
    for case, bytes_each in zip(cases, (16, 18), strict=True):
        assert case["parameters"] == 58
        assert bytes_each <= case["state_bytes"] / 58 < bytes_each + 4
        # The forward products, those for the weights' gradients, and one for an input's.
        assert case["flops"] * case["step_seconds"] == pytest.approx(2 * SAMPLES * (2 * 48 + 16))
        assert any("mm" in kernel["name"] for kernel in case["kernels"])


def test_a_script_with_a_coordinator_and_no_job_name_says_that_it_stays_local(script, tmp_path):
    variables = os.environ | {"HALFSTEP_COORDINATOR": "127.0.0.1:1"}
    ended = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=variables, capture_output=True, check=True
    )
    assert b"set HALFSTEP_JOB=NAME" in ended.stderr
    assert applied_steps(tmp_path / "runs/train") == [1, 2, 3, 4, 5]


def test_a_second_fit_without_a_folder_trains_its_own_model(script, tmp_path):
    script.write_text(UNSEEDED * 2)
    output_of(sys.executable, script, cwd=tmp_path)
    assert applied_steps(tmp_path / "runs/train-2") == [1, 2, 3, 4, 5]


def test_a_stored_checkpoint_goes_on_as_its_own_run_did(folder):
    shutil.copytree(FIXTURES / "script_format_1", folder)
    output_of(sys.executable, folder / "train.py", folder, 6)
    expected = json.loads((folder / "next_losses.json").read_text())
    assert [a["loss"] for a in history(folder, "attempt")] == pytest.approx(expected, rel=1e-5)


def test_bench_counts_frozen_weights_once():
    script = [os.path.join(os.path.dirname(__file__), "scripts/plain.py"), "--json", "--seconds=0"]
    flags = ["--recipes=fp32", f"--batch-sizes={SAMPLES}", "--", "tangled", "sgd", "{}", "."]
    (case,) = json.loads(halfstep("bench", *script, *flags).stdout)
    # Each of the 11 gradients is padded to 16 values and has 3 marks, and the sum has 3 flags.
    trained, frozen, velocities, sums, counter_bytes = 63, 20, 57, 11 * (16 + 3) + 3, 8
    assert case["state_bytes"] == 4 * (trained + frozen + velocities + sums) + counter_bytes

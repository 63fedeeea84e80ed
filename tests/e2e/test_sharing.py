"""Named submitters: what each may do, and how their jobs share the workers."""

import contextlib
import glob
import json
import os
import re
import shutil
import signal
import subprocess

import pytest
from harness import (
    BIN,
    FOR_EVER,
    ROOT,
    applied_steps,
    halfstep,
    history,
    last_step,
    model_bytes,
    scrape,
    sets,
    wait_for,
    wait_for_steps,
)

EXACT = sets(precision__reduce="exact", batch__micro_size=1)


def test_an_owner_can_change_only_their_own_jobs(team, job):
    ana, bo = team.acting_as("ana"), team.acting_as("bo")
    team.hire()
    folder = team.submit_endless(job, *ana)
    assert folder.is_relative_to(team.volume / "users/ana")
    for command in (
        ["cancel"],
        ["pause"],
        ["checkpoint"],
        ["export"],
        ["set", "steps=5"],
        ["resume"],
        ["delete"],
    ):
        refusal = team.call(command[0], "job-1", *command[1:], *bo, status=1).stderr
        assert "ana" in refusal, command
    for command in ("status", "history", "logs", "explain"):
        team.call(command, "job-1", *bo)
    team.call("workers", "--cordon", team.json("workers")[0]["name"], *ana, status=1)
    assert not history(folder, "command")

    team.call("pause", "job-1", *ana)
    team.call("cancel", "job-1")
    assert history(folder, "state")[0]["by"] == "ana"
    assert [(line["command"], line["by"]) for line in history(folder, "command")] == [
        ("pause", "ana"),
        ("cancel", "submitter"),
    ]
    assert "by ana" in team.call("logs", "job-1").stdout
    assert '"by": "ana"' in (team.volume / "halfstep-coordinator.log").read_text()
    tail = team.call("history", "job-1", "--tail", 2, "--json").stdout.splitlines()
    assert list(map(json.loads, tail)) == history(folder)[-2:]


def test_an_owner_writes_only_at_home_and_reads_all_but_other_homes(team, job, tmp_path):
    ana, bo = team.acting_as("ana"), team.acting_as("bo")
    team.hire()
    text = job.parent / "train.txt"
    team.call("cp", text, "volume:users/ana/own.txt", *ana)
    for place in ("shared.txt", "users/ana/other.txt", "users/bobby/a"):
        team.call("cp", text, f"volume:{place}", *bo, status=1)
    team.call("rm", "train.txt", *bo, status=1)
    team.call("cp", "volume:train.txt", tmp_path / "shared.txt", *bo)
    team.call("cp", "volume:users/ana/own.txt", tmp_path / "taken.txt", *bo, status=1)
    team.call("ls", "users/ana", *bo, status=1)
    team.call("cp", "volume:users/ana/own.txt", tmp_path / "operator.txt")

    team.call("submit", job, "--watch", *sets(data__train="[users/ana/own.txt]"), *ana)
    model = team.json("status", "job-1")["folder"] + "/model"
    team.call("export", "job-1", "--to", tmp_path / "stolen", *bo, status=1)
    (team.volume / "link.txt").symlink_to("users/ana/own.txt")
    for reads in ("users/ana/own.txt", "users/*/own.txt", "link.txt", "users"):
        for command in (("submit", "--watch"), ("preview",)):
            team.refuse(*command, job, *sets(data__train=json.dumps([reads])), *bo)
    team.refuse("generate", model, "--prompt", "half", *bo)
    team.call("generate", model, "--prompt", "half", *ana)


@pytest.mark.parametrize("written", ["mine.txt", "min*.txt", "ABSOLUTE"])
def test_an_owner_can_follow_the_advice_on_uploading(team, job, written):
    bo = team.acting_as("bo")
    team.hire()
    (job.parent / "corpus").mkdir()
    mine = shutil.copy(job.parent / "train.txt", job.parent / "corpus/mine.txt")
    path = mine if written == "ABSOLUTE" else f"corpus/{written}"
    advice = team.call("submit", job, *sets(data__train=f"['{path}']"), *bo, status=2).stderr
    source, place, remote = re.search(r"`halfstep cp (.*) (.*)` and write (\S+)", advice).groups()
    team.call("cp", *glob.glob(source), place, *bo)
    team.call("submit", job, "--watch", *sets(data__train=f"['{remote}']"), *bo)


def test_the_transformers_engine_keeps_owners_apart_too(team, job, monkeypatch):
    if "HALFSTEP_PYTHON" not in os.environ:
        pytest.skip("needs PyTorch, which scripts/test --with-pytorch installs")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"))
    ana, bo = team.acting_as("ana"), team.acting_as("bo")
    team.hire("--engine=transformers")
    team.call("cp", job.parent / "train.txt", "volume:users/ana/own.txt", *ana)
    (team.volume / "link.txt").symlink_to("users/ana/own.txt")
    team.call("submit", job, "--watch", *sets(steps=1, data__train="[link.txt]"), *ana)
    model = team.json("status", "job-1")["folder"] + "/model"
    for reads in ("users/*/own.txt", "link.txt", "users"):
        team.refuse("preview", job, *sets(data__train=json.dumps([reads])), *bo)
    team.refuse("submit", job, "--watch", *sets(model=f"{{pretrained: {model}}}"), *bo)


def test_limits_hold_and_list_filters(team, job):
    ana, bo = team.acting_as("ana"), team.acting_as("bo")
    assert (
        "the limit for bo is 0" in team.call("submit", job, *sets(priority=1), *bo, status=2).stderr
    )
    team.call("submit", job, *sets(steps=FOR_EVER, validate__every_steps=2), *bo)
    wanted = 'halfstep_workers_wanted{engine="native"}'
    wait_for(lambda: scrape(team.metrics)[wanted] == 2)
    for _ in range(3):
        team.hire()
    wait_for_steps(team.volume / team.json("status", "job-1")["folder"], 10, workers=2)
    team.call("submit", job, "--watch", *ana)

    def listed(*flags):
        return [found["id"] for found in team.json("list", *flags)]

    assert listed("--owner", "bo") == listed("--state", "Running,queued") == ["job-1"]
    assert listed("--owner", "ana", "--state", "running") == []
    validation = team.json("status", "job-2")["progress"]["validation"]["loss"]
    assert f"{validation:.4f}" in team.call("list").stdout
    assert "running" in team.call("list", "--state", "runing", status=2).stderr
    team.call("cancel", "job-1")
    wait_for(lambda: scrape(team.metrics)[wanted] == 0)


def test_a_priority_job_overtakes_and_the_other_learns_the_same(team, job, tmp_path):
    team.hire()
    team.hire()
    flags = [*EXACT, *sets(steps=400, checkpoint__every_steps=0)]
    folder = team.volume / team.json("submit", job, *flags, *team.acting_as("bo"))["folder"]
    wait_for_steps(folder, 3)
    team.call("submit", job, "--watch", *sets(priority=5, workers__min=2), *team.acting_as("ana"))
    team.call("watch", "job-1")
    assert [line["job"] for line in history(folder, "preemption")] == ["job-2"]
    assert applied_steps(folder) == list(range(1, 401))
    halfstep("run", job, "--dir", tmp_path / "alone", *flags)
    assert model_bytes(folder) == model_bytes(tmp_path / "alone")


@pytest.mark.parametrize("words", [("lsit",), ("--coordinator", "localhost:1", "lsit", "x")])
def test_an_unknown_command_is_called_that(words):
    assert 'unknown command "lsit"' in halfstep(*words, status=2).stderr


def test_the_slurm_example_replaces_a_task_and_takes_nothing_from_the_pool(
    team, job, tmp_path, monkeypatch
):
    # Stands in for srun on one node: it drops its own flags, and notes the task's process.
    srun = tmp_path / "srun"
    srun.write_text(
        f'#!/bin/sh\nwhile [ "${{1#--}}" != "$1" ]; do shift; done\n'
        f'echo $$ >>{tmp_path}/tasks\nexec "$@"\n'
    )
    srun.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{BIN}", prepend=":")
    monkeypatch.setenv("SLURM_NTASKS", "2")
    team.hire()
    command = [
        ROOT / "examples/slurm.sh",
        "halfstep",
        "join",
        job,
        "--threads=1",
        *sets(steps=FOR_EVER),
        *team.acting_as("ana"),
    ]
    batch = subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True)
    try:
        folder = team.volume / wait_for(lambda: team.json("list"))[0]["folder"]
        wait_for_steps(folder, 3, workers=2)
        os.kill(int((tmp_path / "tasks").read_text().split()[0]), signal.SIGKILL)
        wait_for(lambda: history(folder, "warning"))
        wait_for_steps(folder, 3, workers=2)
        assert [
            worker["job_id"] for worker in team.json("workers") if "job_folder" not in worker
        ] == [""]
        other = team.call("join", job, *team.acting_as("ana"), status=2)
        assert "joined with other settings" in other.stderr
        team.call("set", "job-1", f"steps={last_step(folder) + 500}")
        assert batch.wait(120) == 0
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(batch.pid, signal.SIGKILL)
    applied = applied_steps(folder)
    assert applied == list(range(1, len(applied) + 1))
    assert len(team.json("list")) == 1

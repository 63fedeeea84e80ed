"""Commands that change a job's course."""

import re
import shlex

from harness import (
    applied_steps,
    both_workers,
    checkpoints,
    halfstep,
    history,
    last_step,
    model_bytes,
    sets,
    wait_for_steps,
)


def commands(folder):
    return [line["command"] for line in history(folder, "command")]


@both_workers
def test_pausing_saving_and_exporting_leave_no_mark_on_the_model(cluster, job, tmp_path):
    cluster.add_worker()
    folder = cluster.submit_endless(job, *sets(checkpoint__every_steps=0))
    saved = cluster.json("checkpoint", "rhyme")["checkpoints"]
    assert "has the model of step" in cluster.call("export", "rhyme").stdout
    early = model_bytes(folder)
    paused = cluster.json("pause", "rhyme")
    step = paused["progress"]["step"]
    assert (paused["state"], paused["checkpoints"]) == ("paused", [*saved, step])
    assert cluster.json("workers")[0]["job_id"] == ""
    assert f"model of step {step}" in cluster.call("export", "rhyme").stdout
    assert cluster.json("status", "rhyme")["state"] == "paused"
    assert model_bytes(folder) != early

    cluster.call("resume", "rhyme", "--watch", *sets(steps=step + 5))
    assert commands(folder) == ["checkpoint", "export", "pause", "export", "resume"]
    halfstep("run", job, "--dir", tmp_path / "calm", *sets(steps=step + 5))
    assert model_bytes(folder) == model_bytes(tmp_path / "calm")
    assert "has no steps left" in cluster.call("resume", "rhyme").stderr


@both_workers
def test_cancel_waits_until_its_checkpoint_can_be_written(cluster, job, background):
    cluster.add_worker()
    folder = cluster.submit_endless(job, *sets(checkpoint__every_steps=0))
    (folder / "checkpoints").rmdir()
    (folder / "checkpoints").touch()
    cancel = background("cancel", "rhyme", "--coordinator", cluster.address)
    next(line for line in cancel.stdout if "keeps trying" in line)
    (folder / "checkpoints").unlink()
    assert cancel.wait(60) == 0
    assert checkpoints(folder) == [last_step(folder)]


def test_each_setting_takes_effect_at_the_step_that_the_history_names(cluster, job):
    cluster.add_worker()
    cluster.add_worker()
    folder = cluster.submit_endless(job)
    scale = ("loss_scale.policy=static", "loss_scale.initial=512")
    output = cluster.call(
        "set", "rhyme", "optimizer.lr=1e-4", "optimizer.clip_norm=2", *scale
    ).stdout
    assert "optimizer.lr: 0.003 -> 0.0001" in output
    wait_for_steps(folder, 3)
    cluster.call("set", "rhyme", "precision.recipe=bf16")
    wait_for_steps(folder, 3)
    assert "resume --set" in cluster.call("set", "rhyme", "batch.size=2", status=2).stderr
    assert "optimizer.lr" in cluster.call("set", "rhyme", "optimizer.lrr=1", status=2).stderr
    for refused in ("epochs=1e-6", "optimizer.groups=[{match: [nope], lr_multiplier: 2}]"):
        assert "changed back" in cluster.call("set", "rhyme", refused, status=1).stderr
    wait_for_steps(folder, 3)
    cluster.call("cancel", "rhyme")

    first, second = (line["step"] for line in history(folder, "command")[:2])
    for attempt in history(folder, "attempt"):
        assert (attempt["lr"] == 1e-4) == (attempt["step"] > first)
        assert (attempt["loss_scale"] == 512) == (first < attempt["step"] <= second)
    assert history(folder, "attempt")[-1]["loss_scale"] == 1
    assert not history(folder, "rollback")


def test_the_command_that_explain_prints_revives_a_failed_job(cluster, job):
    cluster.add_worker()
    hopeless = sets(loss_scale="{policy: static, initial: 1e30}")
    cluster.call("submit", job, "--watch", *hopeless, status=1)
    (command,) = re.findall(r"halfstep (resume [^\n`]*)", cluster.call("explain", "job-1").stdout)
    cluster.call(*shlex.split(command), "--watch")


@both_workers
def test_going_back_to_a_step_sets_the_later_checkpoints_aside(job, folder):
    flags = sets(checkpoint__every_steps=4)
    halfstep("run", job, "--dir", folder, *flags)
    finished = model_bytes(folder)
    halfstep("run", job, "--dir", folder, *flags, "--from-step", 5, status=2)
    halfstep("run", job, "--dir", folder, "--from-step", 0, *sets(data__train="typo"), status=2)
    for _ in range(2):
        halfstep("run", job, "--dir", folder, *flags, "--from-step", 4)
    assert applied_steps(folder) == [*range(1, 13), *range(5, 13), *range(5, 13)]
    assert len(list(folder.glob("checkpoints/undone-step-12*/manifest.json"))) == 2
    assert model_bytes(folder) == finished


def test_a_cordoned_worker_is_kept_out_until_it_is_let_back_in(cluster, job):
    cluster.add_worker()
    cluster.add_worker("--device", "cpu", "--name", "flaky")
    folder = cluster.submit_endless(job)
    assert "cordoned" in cluster.call("workers", "--cordon", "flaky").stdout
    wait_for_steps(folder, 3, workers=1)
    cluster.call("workers", "--uncordon", "flaky")
    wait_for_steps(folder, 3, workers=2)
    assert history(folder, "command")[0]["worker"] == "flaky"
    cluster.call("workers", "--cordon", "nobody", status=2)

"""However a run is stopped, it ends with the bits of one that was left alone."""

import json
import os
import shutil
import signal

import pytest
from harness import (
    FOR_EVER,
    ROOT,
    alive,
    halfstep,
    history,
    last_step,
    model_bytes,
    pids,
    sets,
    wait_for,
    warnings,
)

# The scale keeps growing into overflows, so every part of its state matters.
RESTLESS = sets(loss_scale="{initial: 262144, window: 3, growth_factor: 4}")
TIGHT = "{policy: adaptive, initial: 1e9, window: 2, margin: 0}"


def left_alone(job, steps, *flags):
    folder = job.parent / "left-alone"
    halfstep("run", job, "--dir", folder, *flags, *sets(steps=steps))
    return model_bytes(folder)


@pytest.mark.parametrize(
    ("settings", "other_verdict"),
    [
        (RESTLESS, "skip"),
        (RESTLESS + sets(optimizer__kind="sgd"), "skip"),
        (sets(precision="{reduce: fp16}", loss_scale=TIGHT), "retry"),
        (sets(precision="{recipe: fp16_lean}", loss_scale=TIGHT), "retry"),
    ],
)
def test_the_checkpoint_of_every_step_leads_to_the_same_end(job, folder, settings, other_verdict):
    tmp_path = job.parent
    (tmp_path / "train.txt").write_text((tmp_path / "train.txt").read_text()[:400])  # 4 batches.
    schedule = "{kind: cosine, warmup_steps: 3}"
    flags = ["--workers", 2, *settings, *sets(schedule=schedule)]
    halfstep("run", job, "--dir", folder, *flags, *sets(checkpoint="{every_steps: 1, keep: 99}"))

    def course(run, after):
        keys = ("step", "attempt", "verdict", "loss", "loss_scale", "grad_norm", "lr")
        return [[a[key] for key in keys] for a in history(run, "attempt") if a["step"] > after]

    assert {a["verdict"] for a in history(folder, "attempt")} == {"apply", other_verdict}
    for step in range(1, 13):
        resumed = tmp_path / f"from-{step}"
        shutil.copytree(folder / f"checkpoints/step-{step}", resumed / f"checkpoints/step-{step}")
        halfstep("run", job, "--dir", resumed, *flags)
        assert course(resumed, 0) == course(folder, step)
        assert model_bytes(resumed) == model_bytes(folder)


def test_ctrl_c_checkpoints_and_stops_everything(job, folder, background):
    flags = ["--workers", 2, *RESTLESS]
    run = background("run", job, "--dir", folder, *flags, *sets(steps=FOR_EVER))
    wait_for(lambda: last_step(folder) > 3)
    run.send_signal(signal.SIGINT)
    assert run.wait() == 130
    assert not any(map(alive, pids(folder)))
    applied = [a["step"] for a in history(folder, "attempt") if a["verdict"] == "apply"]
    assert history(folder, "checkpoint")[-1]["step"] == applied[-1]

    steps = applied[-1] + 10
    output = halfstep("run", job, "--dir", folder, *flags, *sets(steps=steps)).stdout
    assert f"changed steps: {FOR_EVER} -> {steps}" in output
    assert not history(folder, "rollback")
    assert model_bytes(folder) == left_alone(job, steps, *flags)


def test_a_dead_coordinator_costs_no_step_and_a_dead_run_goes_on_from_a_checkpoint(
    job, folder, background
):
    flags = ["--workers", 2, *RESTLESS, *sets(checkpoint__every_steps=25)]
    run = background("run", job, "--dir", folder, *flags, *sets(steps=FOR_EVER))
    wait_for(lambda: history(folder, "checkpoint"))
    before = pids(folder)
    os.kill(before[0], signal.SIGKILL)
    wait_for(lambda: len(history(folder, "generation")) > 1)
    assert pids(folder)[0] != before[0]
    assert pids(folder)[1:] == before[1:]
    assert not history(folder, "rollback")

    run.kill()
    wait_for(lambda: not any(map(alive, pids(folder))))
    steps = last_step(folder) + 10
    halfstep("run", job, "--dir", folder, *flags, *sets(steps=steps))
    numbers = [a["attempt"] for a in history(folder, "attempt")]
    assert numbers == sorted(set(numbers))
    assert model_bytes(folder) == left_alone(job, steps, *flags)


def test_a_killed_worker_is_replaced_and_no_step_is_lost(job, folder, background):
    # Gently, so that rounding cannot grow however many steps the kills take.
    gentle = sets(optimizer__lr=1e-4, precision__recipe="fp32")
    run = background("run", job, "--dir", folder, "--workers", 3, *gentle, *sets(steps=FOR_EVER))

    def three_are_training_after(step):
        attempts = history(folder, "attempt")
        return attempts and attempts[-1]["step"] > step and attempts[-1]["workers"] == 3

    wait_for(lambda: three_are_training_after(0))
    for victim in (1, 2, 3):
        before = pids(folder)
        os.kill(before[victim], signal.SIGKILL)
        wait_for(lambda: pids(folder)[victim] != before[victim])  # noqa: B023
        reached = last_step(folder)
        wait_for(lambda: three_are_training_after(reached + 5))  # noqa: B023
    run.terminate()
    run.wait()
    attempts = history(folder, "attempt")
    assert [a["step"] for a in attempts] == list(range(1, len(attempts) + 1))

    calm = job.parent / "calm"
    halfstep("run", job, "--dir", calm, *gentle, *sets(steps=len(attempts)))
    expected = [a["loss"] for a in history(calm, "attempt")]
    assert [a["loss"] for a in attempts] == pytest.approx(expected, abs=1e-3)


def test_a_finished_run_trains_no_more_and_refuses_another_model_or_text(job, folder):
    halfstep("run", job, "--dir", folder)
    finished = model_bytes(folder)
    deeper = sets(model__config__n_layer=3)
    error = halfstep("run", job, "--dir", folder, *deeper, status=2).stderr
    assert "model.config.n_layer: 2 -> 3" in error
    error = halfstep("run", job, "--dir", folder, *sets(data__train="valid.txt"), status=2).stderr
    assert "data.train is not the text" in error
    again = halfstep("run", job.name, "--dir", folder.name, cwd=job.parent)
    assert "changed" not in again.stdout
    assert len(history(folder, "attempt")) == 12
    assert model_bytes(folder) == finished


@pytest.mark.parametrize("name", ["shard-00000.safetensors", "manifest.json"])
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(job, folder, name):
    halfstep("run", job, "--dir", folder, *sets(checkpoint__every_steps=5))
    path = folder / "checkpoints/step-12" / name
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)
    halfstep("run", job, "--dir", folder, *sets(steps=15))
    (rollback,) = history(folder, "rollback")
    assert (rollback["from_step"], rollback["step"]) == (12, 10)
    assert (folder / "checkpoints/damaged-step-12" / name).read_bytes() == content
    assert model_bytes(folder) == left_alone(job, 15)


@pytest.mark.parametrize("release", ["format_1", "format_2", "format_3"])
def test_a_stored_run_folder_opens_whole(tmp_path, release):
    stored = tmp_path / "stored"
    shutil.copytree(ROOT / "tests/fixtures" / release, stored)
    before = history(stored)
    halfstep("run", stored / "job.yaml", "--dir", stored, "--workers", 2, *sets(steps=6))
    assert history(stored)[: len(before)] == before
    expected = json.loads((stored / "next_losses.json").read_text())
    assert [a["loss"] for a in history(stored, "attempt")[3:]] == pytest.approx(expected, abs=2e-3)


def test_a_stored_job_goes_on_with_its_model_under_the_corrected_data_and_schedule(tmp_path):
    """It has learnt a turn of weight 0, on a folder that would now be refused or untied."""
    stored = tmp_path / "stored"
    shutil.copytree(ROOT / "tests/fixtures/format_2_chats", stored)
    shutil.copytree(ROOT / "tests/fixtures/text/chatml", stored / "tok")
    manifest = stored / "checkpoints/step-2/manifest.json"
    manifest.write_text(manifest.read_text().replace("/tmp/stored", str(stored)))
    halfstep("run", stored / "job.yaml", "--dir", stored)
    attempts = [(a["step"], a["lr"], a["tokens"]) for a in history(stored, "attempt")]
    assert attempts == [(3, 0.005, 2), (4, 0.0025, 2)]
    halfstep("run", stored / "job.yaml", "--dir", stored, *sets(steps=5))
    assert warnings(stored).count("from step 3 on the job has the corrected") == 2
    assert json.loads((stored / "model/config.json").read_text())["tie_word_embeddings"]


def test_a_stored_job_whose_text_has_changed_is_still_refused(tmp_path):
    stored = tmp_path / "stored"
    shutil.copytree(ROOT / "tests/fixtures/format_2", stored)
    (stored / "text.txt").write_text((stored / "text.txt").read_text().upper())
    error = halfstep("run", stored / "job.yaml", "--dir", stored, *sets(steps=6), status=2).stderr
    assert "is not the text that the job began with" in error

"""With `precision.reduce: exact`, the workers and their deaths leave no mark on the model."""

import os

import pytest
from harness import (
    FOR_EVER,
    applied_steps,
    both_workers,
    halfstep,
    history,
    model_bytes,
    sets,
    wait_for,
    wreak_havoc,
)

# The scale keeps running into overflows, whose size steers it.
EXACT = sets(
    precision__reduce="exact",
    loss_scale="{policy: adaptive, initial: 1e12, window: 1, margin: 0}",
    batch__size=7,
)


@both_workers
def test_any_number_of_workers_gives_the_same_model_and_history(job, tmp_path):
    def train(workers):
        folder = tmp_path / str(workers)
        halfstep("run", job, "--dir", folder, "--workers", workers, *EXACT, *sets(steps=40))
        keys = ("step", "verdict", "loss", "loss_scale", "grad_norm", "underflow")
        lines = history(folder, "attempt") + history(folder, "validation")
        return model_bytes(folder), [[line.get(key) for key in keys] for line in lines]

    alone = train(1)
    assert [line[1] for line in alone[1]].count("retry") > 2
    for workers in (2, 3, 5):
        assert train(workers) == alone


@both_workers
def test_killing_and_freezing_daemons_loses_no_step_and_changes_no_bit(
    job, folder, tmp_path, background, monkeypatch
):
    monkeypatch.setenv("HALFSTEP_HEARTBEAT_TIMEOUT", "2")
    flags = [*EXACT, *sets(checkpoint__every_steps=10)]
    endless = sets(steps=FOR_EVER)
    run = background("run", job, "--dir", folder, "--workers", 3, *flags, *endless, stdout=None)
    wait_for(lambda: history(folder, "attempt"))
    wreak_havoc(folder, int(os.environ.get("HALFSTEP_KILLS", "8")), most_steps_between=15)
    run.terminate()
    assert run.wait() == 130
    applied = applied_steps(folder)
    assert applied == list(range(1, len(applied) + 1))
    end = sets(steps=len(applied) + 5)
    halfstep("run", job, "--dir", folder, "--workers", 2, *flags, *end)
    halfstep("run", job, "--dir", tmp_path / "calm", *flags, *end)
    assert model_bytes(folder) == model_bytes(tmp_path / "calm")


def test_running_out_of_memory_redoes_the_step_in_smaller_micro_batches(job, folder, tmp_path):
    drill = sets(drills="[{fault: out_of_memory, attempts: [3], rank: 1}]")
    output = halfstep("run", job, "--dir", folder, "--workers", 2, *drill).stdout
    assert "batch.micro_size is 2 from here on" in output
    halfstep("run", job, "--dir", tmp_path / "calm")
    attempts = history(folder, "attempt")
    fault = attempts.pop(2)
    assert (fault["verdict"], fault["cause"], fault["rank"]) == ("retry", "out_of_memory", 1)
    expected = [a["loss"] for a in history(tmp_path / "calm", "attempt")]
    assert [a["loss"] for a in attempts] == pytest.approx(expected, abs=1e-3)


@both_workers
def test_an_exact_job_that_runs_out_of_memory_recomputes_and_keeps_its_bits(job, folder, tmp_path):
    exact = sets(precision__reduce="exact")
    drill = sets(drills="[{fault: out_of_memory, attempts: [3]}]")
    assert "model.recompute is on" in halfstep("run", job, "--dir", folder, *exact, *drill).stdout
    halfstep("run", job, "--dir", tmp_path / "calm", *exact)
    assert model_bytes(folder) == model_bytes(tmp_path / "calm")


def test_with_nothing_left_to_try_it_says_what_was_needed_and_what_saves_memory(job, folder):
    drill = sets(drills="[{fault: out_of_memory, attempts: [1, 2, 3, 4, 5]}]")
    error = halfstep("run", job, "--dir", folder, *drill, status=1).stderr
    assert "cannot allocate 1024.0 TiB beside" in error
    assert "lower data.sequence_length, or set precision.recipe to fp16_lean" in error

"""Faults that do not crash, on real workers: spikes, wrong arithmetic and stragglers."""

import json
import os
import signal

import pytest
from harness import (
    both_workers,
    halfstep,
    history,
    model_bytes,
    pids,
    sets,
    wait_for_steps,
    warnings,
)

EXACT = {"precision__reduce": "exact", "batch__micro_size": 1}


def run(job, folder, workers, *drills, **settings):
    flags = sets(drills=json.dumps(drills), **settings)
    halfstep("run", job, "--dir", folder, "--workers", workers, "--threads", 1, *flags)
    return json.loads(halfstep("explain", folder, "--json").stdout)


@both_workers
def test_a_spike_is_explained_and_by_default_changes_no_bit(job, tmp_path):
    spike = {"fault": "spike", "attempts": [35], "factor": 30}
    settings = {"steps": 50, "batch__micro_size": 1, "workers__audit_every_steps": 7}
    report = run(job, tmp_path / "seen", 3, spike, **settings)
    (event,) = history(tmp_path / "seen", "spike")
    assert (event["step"], event["action"], event["batch"]["count"]) == (35, "report", 6)
    assert event["grad_norm"] > 10 * event["usual_grad_norm"]
    assert len(event["batch"]["involved"]) == 6
    assert min(layer["factor"] for layer in event["layers"]) > 10
    assert report["last_spike"]["diagnosis"] == "bad batch"
    assert 34 in [line["step"] for line in history(tmp_path / "seen", "checkpoint")]
    assert not warnings(tmp_path / "seen")
    assert report["goodput"]["retry_seconds"] > 0

    settings |= {"spikes__action": "ignore", "workers__audit_every_steps": 0}
    assert run(job, tmp_path / "unseen", 3, spike, **settings)["spikes"] == 0
    assert model_bytes(tmp_path / "seen") == model_bytes(tmp_path / "unseen")


def test_skip_drops_the_batch(job, folder):
    spike = {"fault": "spike", "attempts": [35], "factor": 30}
    report = run(job, folder, 1, spike, steps=40, spikes__action="skip")
    assert (report["lost_batches"], report["attempts"], report["step"]) == (1, 41, 40)


@both_workers
def test_a_wrong_gradient_is_never_applied_and_its_worker_is_named(job, tmp_path):
    run(job, tmp_path / "calm", 1, **EXACT)
    wrong = {"fault": "wrong_gradient", "attempts": [3], "rank": 2}
    faulty = {"fault": "faulty_device", "attempts": [8], "rank": 1}
    assert run(job, tmp_path / "four", 4, wrong, faulty, **EXACT)["miscalculations"] == 2
    first, second = history(tmp_path / "four", "miscalculation")
    assert (first["step"], first["action"], second["step"]) == (3, "left_out", 7)
    assert first["factor"] == pytest.approx(10, rel=1e-3)
    assert len({*first["workers"], *second["workers"]}) == 2
    assert history(tmp_path / "four", "attempt")[-1]["workers"] == 2
    assert model_bytes(tmp_path / "four") == model_bytes(tmp_path / "calm")


@pytest.mark.parametrize(
    ("workers", "layout", "action"),
    [
        (3, "{}", "left_out"),
        (3, "{shard_optimizer: true}", "left_out"),
        (6, "{pipeline_stages: 2}", "left_out"),
        (2, "{}", "unsettled"),
    ],
)
def test_an_audit_finds_a_percent(job, folder, workers, layout, action):
    drill = {"fault": "faulty_device", "attempts": [2], "rank": 1, "factor": 1.01}
    flags = sets(workers=layout) + sets(workers__audit_every_steps=5, batch__micro_size=1)
    flags += sets(drills=json.dumps([drill]))
    halfstep("run", job, "--dir", folder, "--workers", workers, "--threads", 1, *flags)
    (event,) = history(folder, "miscalculation")
    assert (event["step"], event["action"]) == (5, action)
    assert len(event["workers"]) == (2 if action == "unsettled" else 1)
    assert "1%" in halfstep("explain", folder).stdout


def test_the_steps_that_a_faulty_device_spoiled_before_its_audit_are_redone(job, tmp_path):
    settings = EXACT | {"workers__audit_every_steps": 8, "checkpoint__every_steps": 0}
    run(job, tmp_path / "calm", 1, **settings)
    drill = {"fault": "faulty_device", "attempts": [5], "rank": 1, "factor": 1.5}
    run(job, tmp_path / "faulty", 3, drill, **settings)
    (rollback,) = history(tmp_path / "faulty", "rollback")
    assert (rollback["from_step"], rollback["step"]) == (7, 0)
    assert model_bytes(tmp_path / "faulty") == model_bytes(tmp_path / "calm")


@both_workers
def test_a_straggler_is_dealt_less_and_no_bit_changes(job, tmp_path):
    settings = EXACT | {"steps": 90}
    run(job, tmp_path / "calm", 1, **settings)
    slow = {"fault": "slow_worker", "attempts": [1], "rank": 0, "factor": 20}
    (straggler,) = run(job, tmp_path / "slow", 2, slow, **settings)["stragglers"]
    assert straggler["action"] == "relieved"
    assert model_bytes(tmp_path / "slow") == model_bytes(tmp_path / "calm")


@both_workers
def test_a_frozen_worker_gets_the_short_timeout(job, folder, background):
    background("run", job, "--dir", folder, "--workers", 2, *sets(steps=10**6))
    wait_for_steps(folder, 5, workers=2)
    os.kill(frozen := pids(folder)[1], signal.SIGSTOP)
    try:
        wait_for_steps(folder, 3, workers=1)
    finally:
        os.kill(frozen, signal.SIGCONT)
    assert "no heartbeat for 2.5s" in warnings(folder)


@both_workers
def test_a_frozen_and_a_lost_worker_are_named_and_change_no_bit(job, folder):
    drills = "[{fault: frozen_worker, attempts: [4], rank: 1}, {fault: lost_worker, attempts: [8]}]"
    flags = ["--workers", 2, *sets(precision__reduce="exact", steps=12, workers__min=2)]
    halfstep("run", job, "--dir", folder, *flags, *sets(drills=drills))
    assert [(f["step"], f["seconds"]) for f in history(folder, "frozen_worker")] == [(3, 2.5)]
    assert [w.get("kind") for w in history(folder, "warning")].count("lost_worker") == 2
    assert not history(folder, "rollback")
    assert "was frozen or cut off" in halfstep("explain", folder).stdout
    halfstep("run", job, "--dir", folder.parent / "calm", *flags)
    assert model_bytes(folder) == model_bytes(folder.parent / "calm")

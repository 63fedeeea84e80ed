"""Daemons that stop, replicas that differ, and disks that fill."""

import glob
import os
import shutil
import signal
import subprocess

import harness
import pytest
from harness import (
    FOR_EVER,
    alive,
    applied_steps,
    both_workers,
    checkpoints,
    halfstep,
    history,
    model_bytes,
    pids,
    scrape,
    sets,
    wait_for,
    wait_for_steps,
    warnings,
)


def assert_no_step_was_lost(folder):
    applied = applied_steps(folder)
    assert applied == list(range(1, len(applied) + 1))


def counter(cluster, name):
    return scrape(cluster.metrics)[f'halfstep_{name}_total{{job_id="job-1",job_name="rhyme"}}']


@both_workers
def test_workers_join_and_drain_and_the_last_one_checkpoints(cluster, job):
    cluster.add_worker()
    folder = cluster.submit_endless(job, *sets(checkpoint__every_steps=0))
    cluster.add_worker()
    wait_for_steps(folder, 3, workers=2)
    first, second = cluster.workers
    first.terminate()
    assert first.wait() == 0
    wait_for_steps(folder, 3, workers=1)
    assert not history(folder, "checkpoint")
    second.terminate()
    assert second.wait() == 0
    assert cluster.json("status", "job-1")["checkpoints"] == applied_steps(folder)[-1:]
    cluster.add_worker()
    wait_for_steps(folder, 3)
    assert_no_step_was_lost(folder)
    assert not warnings(folder)


def test_a_job_gives_up_a_worker_to_a_queued_one_and_takes_it_back(cluster, job):
    cluster.add_worker()
    cluster.add_worker()
    folder = cluster.submit_endless(job)
    cluster.call("submit", job, "--watch")
    wait_for_steps(folder, 3, workers=2)
    assert [g["workers"] for g in history(folder, "generation")] == [2, 1, 2]
    assert_no_step_was_lost(folder)


@both_workers
def test_watch_carries_on_through_the_death_of_the_coordinator(cluster, job, background):
    cluster.add_worker()
    cluster.add_worker()
    folder = cluster.submit_endless(job)
    with open(cluster.volume / "watched", "w") as output:
        flags = ("--json", "--coordinator", cluster.address)
        watch = background("watch", "job-1", *flags, stdout=output, stderr=None)
    wait_for((cluster.volume / "watched").read_text)
    cluster.coordinator.kill()
    cluster.coordinator.wait()
    cluster.start_coordinator()
    wait_for_steps(folder, 3)
    cluster.call("cancel", "job-1")
    assert watch.wait() == 1
    assert (cluster.volume / "watched").read_text() == (folder / "history.jsonl").read_text()
    assert_no_step_was_lost(folder)
    assert "The coordinator restarted 1 time" in cluster.call("explain", "job-1").stdout


@pytest.mark.parametrize("workers", [2, 3])
@both_workers
def test_a_corrupt_replica_is_found_and_leaves_no_mark(job, folder, tmp_path, workers):
    flags = sets(
        precision__reduce="exact", workers__compare_every_steps=3, checkpoint__every_steps=4
    )
    drill = sets(drills="[{fault: corrupt_replica, attempts: [5], rank: 1}]")
    halfstep("run", job, "--dir", folder, "--workers", workers, *flags, *drill)
    (divergence,) = history(folder, "divergence")
    named = [replica["worker"] for replica in divergence["replicas"]]
    # Of two replicas, neither is known to be the good one.
    assert len(named) == (2 if workers == 2 else 1)
    assert divergence["replicas"][-1]["rank"] == 1
    assert [r["step"] for r in history(folder, "rollback")] == [4]
    assert named[-1] in halfstep("explain", folder).stdout
    halfstep("run", job, "--dir", tmp_path / "calm", *flags)
    assert model_bytes(folder) == model_bytes(tmp_path / "calm")


@pytest.fixture
def small_disk(cluster):
    path = cluster.volume / "jobs"
    path.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=6m", "tmpfs", path]
    if subprocess.run(mount, capture_output=True, check=False).returncode != 0:
        pytest.skip("needs the right to mount a tmpfs")
    yield path
    cluster.close()
    subprocess.run(["umount", path], check=True)


@both_workers
def test_a_full_disk_is_found_at_the_start_and_later_costs_only_checkpoints(
    cluster, job, small_disk, worker_kind
):
    cluster.add_worker()
    flags = sets(checkpoint="{every_steps: 20, keep: 1}", validate__every_steps=0)
    folder = cluster.submit_endless(job, *flags)
    wait_for(lambda: history(folder, "checkpoint"))
    room = os.statvfs(small_disk)
    (small_disk / "filler").write_bytes(bytes(room.f_bavail * room.f_frsize - 900_000))
    wait_for(lambda: counter(cluster, "checkpoint_failures") > 0)
    assert "the disk is full" in cluster.call("pause", "job-1", status=1).stderr
    (kept,) = cluster.json("status", "job-1")["checkpoints"]
    assert (folder / f"checkpoints/step-{kept}/manifest.json").exists()
    (small_disk / "filler").unlink()
    cluster.call("pause", "job-1")
    assert_no_step_was_lost(folder)
    if worker_kind == "script":
        wide = cluster.start_script(job, *sets(model__config__n_embd=1024), HALFSTEP_JOB="wide")
        assert wide.wait(60) == 1
        assert "make room" in (cluster.volume / "script.log").read_text()
        return
    wide = sets(model__config__n_embd=256)
    assert "make room" in cluster.call("submit", job, "--watch", *wide, status=1).stderr


@both_workers
def test_a_kill_during_a_save_leaves_a_checkpoint_that_loads(job, folder, background, worker_kind):
    flags = sets(checkpoint="{every_steps: 1, keep: 1}")
    flags += sets(model__config__n_embd=128) if worker_kind == "native" else []
    committed = []
    for _ in range(3):
        saved = len(history(folder, "checkpoint"))
        run = background("run", job, "--dir", folder, *flags, *sets(steps=10**9))
        wait_for(lambda saved=saved: len(history(folder, "checkpoint")) > saved)
        wait_for(lambda: glob.glob(f"{folder}/.staging/*/*"))
        run.send_signal(signal.SIGKILL)
        run.wait()
        wait_for(lambda: not any(map(alive, pids(folder))))
        committed.append(checkpoints(folder)[-1])
    halfstep("run", job, "--dir", folder, *flags, *sets(steps=applied_steps(folder)[-1] + 2))
    assert "aside" not in warnings(folder)
    assert [line["step"] for line in history(folder, "generation")] == [0, *committed]


@both_workers
def test_an_upgrade_that_replaces_the_coordinator_and_every_worker_loses_no_step(job, cluster):
    cluster.add_worker()
    folder = cluster.submit_endless(job, *sets(checkpoint__every_steps=0))
    cluster.coordinator.terminate()
    assert cluster.coordinator.wait() == 0
    assert checkpoints(folder) == applied_steps(folder)[-1:]
    cluster.workers[0].kill()
    cluster.flags = ("--reconnect-timeout", 1)
    cluster.start_coordinator()
    cluster.add_worker()
    wait_for_steps(folder, 3)
    assert_no_step_was_lost(folder)


@both_workers
def test_a_coordinator_that_is_stopped_in_mid_step_exits_cleanly(job, cluster):
    cluster.add_worker()
    folder = cluster.submit_endless(job)
    for _ in range(3):
        cluster.coordinator.terminate()
        assert cluster.coordinator.wait() == 0
        cluster.start_coordinator()
        wait_for_steps(folder, 3)


def test_a_run_restarts_its_daemons_after_the_programs_were_installed_again(
    job, folder, tmp_path, background, monkeypatch
):
    built, installed = harness.BIN, tmp_path / "bin"
    shutil.copytree(built, installed)
    monkeypatch.setattr(harness, "BIN", installed)
    background("run", job, "--dir", folder, "--device=cpu", *sets(steps=FOR_EVER), stdout=None)
    wait_for(lambda: history(folder, "attempt"))
    shutil.rmtree(installed)
    shutil.copytree(built, installed)
    coordinator = pids(folder)[0]
    os.kill(coordinator, signal.SIGKILL)
    wait_for(lambda: coordinator not in pids(folder))
    wait_for_steps(folder, 3)

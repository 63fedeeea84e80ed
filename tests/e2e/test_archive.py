"""Archives and remote inputs, against a real S3 store."""

import json
import os
import shutil
import signal
import subprocess

import pytest
from harness import (
    FOR_EVER,
    Cluster,
    applied_steps,
    both_workers,
    checkpoints,
    daemons,
    halfstep,
    history,
    last_step,
    model_bytes,
    pids,
    scrape,
    sets,
    wait_for,
    wait_for_steps,
    warnings,
)
from object_store import ObjectStore


@pytest.fixture(scope="module")
def running_store(tmp_path_factory):
    running = ObjectStore(tmp_path_factory.mktemp("store"))
    yield running
    running.close()


@pytest.fixture
def store(running_store, monkeypatch):
    for name, value in running_store.variables.items():
        monkeypatch.setenv(name, value)
    return running_store


@pytest.fixture
def place(tmp_path):
    return f"s3:bucket/{tmp_path.name}"


def test_a_run_that_is_killed_is_finished_elsewhere_from_its_archive(
    job, folder, tmp_path, store, place, background
):
    flags = ("--archive", place, *sets(checkpoint__every_steps=20, checkpoint__keep=2))
    flags += tuple(sets(schedule__kind="constant", schedule__warmup_steps=0))
    run = background(
        "run", job, "--dir", folder, *flags, *sets(steps=FOR_EVER), stdout=subprocess.DEVNULL
    )
    page = wait_for(lambda: history(folder) and daemons(folder)["coordinator"]["web"])
    for _ in range(2):
        before = store.steps(place)
        wait_for(lambda before=before: store.steps(place) != before)
        os.kill(victim := pids(folder)[0], signal.SIGKILL)
        wait_for(lambda victim=victim: victim not in pids(folder))
    assert daemons(folder)["coordinator"]["web"] == page
    wait_for_steps(folder, 30)
    run.kill()
    run.wait()

    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    for name in ("job.yaml", "train.txt", "valid.txt"):
        shutil.copy(job.parent / name, elsewhere)
    archived = store.steps(place)[-1]
    flags += tuple(sets(steps=archived + 50))
    said = halfstep("run", "job.yaml", "--dir", "run", *flags, cwd=elsewhere).stdout
    assert f"archived up to step {archived + 50}" in said
    assert applied_steps(elsewhere / "run")[0] == archived + 1
    halfstep("run", job, "--dir", tmp_path / "calm", *flags[2:])
    store.rclone("copy", place, tmp_path / "copy")
    assert model_bytes(tmp_path / "copy") == model_bytes(tmp_path / "calm")
    assert checkpoints(tmp_path / "copy") == checkpoints(elsewhere / "run") == store.steps(place)


def test_an_archive_refuses_another_job_and_a_copy_that_is_not_whole_does_not_count(
    job, folder, tmp_path, store, place
):
    halfstep("run", job, "--dir", folder, "--archive", place)
    index = store.index(place)
    for number, change in enumerate((sets(name="other"), sets(seed=5))):
        refused = halfstep(
            "run", job, "--dir", tmp_path / f"new-{number}", "--archive", place, *change, status=2
        )
        assert "belongs to another job" in refused.stderr
    halfstep("run", job, "--dir", tmp_path / "twin")
    refused = halfstep(
        "run", job, "--dir", tmp_path / "twin", "--archive", place, *sets(steps=20), status=2
    )
    assert "belongs to another run" in refused.stderr
    assert store.index(place) == index

    (half,) = (folder / "checkpoints").iterdir()
    store.rclone("copy", half, f"{place}/checkpoints/{half.name.replace('12', '14')}")
    halfstep("run", job, "--dir", tmp_path / "next", "--archive", place, *sets(steps=16))
    assert applied_steps(tmp_path / "next") == [13, 14, 15, 16]
    assert "step-14" not in store.rclone("ls", f"{place}/checkpoints")


def test_a_store_that_hangs_stalls_no_step_and_run_reports_it(
    job, folder, store, place, background
):
    flags = ("--dir", folder, "--archive", place, *sets(steps=FOR_EVER, checkpoint__every_steps=20))
    run = background("run", job, *flags, "--archive-timeout", 1)
    wait_for(lambda: store.steps(place))
    store.process.send_signal(signal.SIGSTOP)
    try:
        wait_for_steps(folder, 200)
        metrics = daemons(folder)["coordinator"]["metrics"]
        wait_for(lambda: scrape(metrics)["halfstep_archive_lag_seconds"] > 2)
        run.send_signal(signal.SIGINT)
        assert "the archive is behind" in run.communicate(timeout=60)[0]
        flags += tuple(sets(steps=last_step(folder) + 1))
        late = halfstep("run", job, *flags, "--archive-timeout", 1, status=1)
        assert "the model is in" in late.stdout
        assert "the archive is behind" in late.stderr
    finally:
        store.process.send_signal(signal.SIGCONT)
    halfstep("run", job, *flags)
    assert store.steps(place) == checkpoints(folder)


def test_a_cluster_outlasts_a_dead_store_and_then_the_loss_of_its_volume(
    job, tmp_path, store, place
):
    def start_cluster(name):
        (tmp_path / name).mkdir()
        clusters.append(
            Cluster(
                tmp_path / name, "--archive", f"{place}/archive", "--data-remote", f"{place}/data"
            )
        )
        clusters[-1].add_worker()
        return clusters[-1]

    clusters = []
    store.rclone("copy", job.parent, f"{place}/data", "--include=*.txt")
    flags = ["--folder", "runs/rhyme", *sets(checkpoint__every_steps=50)]
    flags += sets(
        data__train=f'["{place}/data/tr*.txt"]', data__valid=f'["{place}/data/valid.txt"]'
    )
    try:
        first = start_cluster("first")
        outside = first.call(
            "submit", job, *flags, *sets(data__train=f'["{place}/archive/x"]'), status=2
        )
        assert "--data-remote lists" in outside.stderr
        folder = first.submit_endless(job, *flags)
        store.close()
        try:
            wait_for(lambda: "cannot copy to the archive" in warnings(folder))
            wait_for(lambda: scrape(first.metrics)["halfstep_archive_failing_jobs"] == 1)
            wait_for_steps(folder, 10)
            # It cannot learn whether it has an archive, and so does not start afresh.
            first.call("submit", job, *flags[2:], "--folder", "runs/other", *sets(name="other"))
            first.call("cancel", "other")
            first.call("pause", "rhyme")
        finally:
            store.start()
        wait_for(lambda: not first.json("status", "rhyme")["archive"]["pending"])
        wait_for(lambda: scrape(first.metrics)["halfstep_archive_failing_jobs"] == 0)
        paused = last_step(folder)
        first.close()

        second = start_cluster("second")
        second.call("submit", job, *flags, *sets(steps=paused + 3), "--watch")
        assert applied_steps(second.volume / "runs/rhyme") == [paused + 1, paused + 2, paused + 3]
    finally:
        for cluster in clusters:
            cluster.close()


def test_run_reads_a_model_and_data_from_a_listed_remote(job, folder, tmp_path, store, place):
    halfstep("run", job, "--dir", folder)
    store.rclone("copy", folder / "model", f"{place}/model")
    store.rclone("copy", job.parent / "train.txt", place)

    def tune(name, model, data, *flags, status=0):
        reads = sets(model=f'{{pretrained: "{model}"}}', data__train=f'["{data}"]')
        return halfstep("run", job, "--dir", tmp_path / name, *reads, *flags, status=status)

    tune("local", folder / "model", "train.txt")
    remote = (f"{place}/model", f"{place}/train.txt")
    assert "--data-remote" in tune("unlisted", *remote, status=2).stderr
    tune("remote", *remote, "--data-remote", place)
    assert model_bytes(tmp_path / "remote") == model_bytes(tmp_path / "local")
    assert (
        "nothing.txt"
        in tune(
            "missing", remote[0], f"{place}/nothing.txt", "--data-remote", place, status=2
        ).stderr
    )


@both_workers
def test_a_folder_that_has_fallen_behind_its_archive_cannot_take_it_back(job, tmp_path):
    def run(name, status=0, **settings):
        flags = ("--dir", tmp_path / name, "--archive", tmp_path / "archive", *sets(**settings))
        return halfstep("run", job, *flags, status=status)

    run("first", steps=12)
    run("second", steps=12)
    assert json.loads(halfstep("explain", tmp_path / "second", "--json").stdout)["step"] == 12
    run("first", steps=20)
    for steps in (12, 14):
        assert "belongs to another run" in run("second", steps=steps, status=2).stderr
    assert checkpoints(tmp_path / "archive") == checkpoints(tmp_path / "first")
    assert "changed steps: 20 -> 24" in run("third", steps=24).stdout
    assert checkpoints(tmp_path / "archive")[-1] == 24


def test_a_job_that_has_lost_its_volume_does_not_go_back_to_what_it_had_undone(job, tmp_path):
    volume, archive = tmp_path / "volume", tmp_path / "archive"
    volume.mkdir()
    for name in ("train.txt", "valid.txt"):
        shutil.copy(job.parent / name, volume)
    cluster = Cluster(volume, "--archive", archive)

    def archived():
        wait_for(lambda: not cluster.json("status", "job-1")["archive"]["pending"])

    try:
        cluster.add_worker()
        cluster.call("submit", job, "--folder=run", "--watch", *sets(checkpoint__every_steps=4))
        archived()
        shutil.copytree(archive, tmp_path / "stale")
        cluster.call("resume", "job-1", "--from-step=4", "--watch", *sets(optimizer__lr=1e-4))
        archived()
        right = model_bytes(volume / "run")
        validation = cluster.json("status", "job-1")["progress"]["validation"]

        # An export that cannot be made does not fail the job.
        (volume / "train.txt").rename(volume / "away")
        assert "cannot export" in cluster.call("export", "job-1", "--step=4", status=1).stderr
        (volume / "away").rename(volume / "train.txt")
        wait_for(lambda: cluster.json("status", "job-1")["state"] == "succeeded")
        archived()

        shutil.rmtree(volume / "run")
        shutil.rmtree(archive)
        (tmp_path / "stale").rename(archive)
        cluster.call("resume", "job-1", "--watch")
        assert model_bytes(volume / "run") == right
        archived()

        # A new job gets the last validation with the checkpoint.
        cluster.call("delete", "job-1")
        again = ("--folder=run", "--watch", *sets(optimizer__lr=1e-4))
        cluster.call("submit", job, *again)
        assert cluster.json("status", "job-2")["progress"]["validation"] == validation
    finally:
        cluster.close()


def test_a_remote_that_rclone_lacks_is_refused_at_once(job, folder, store):
    assert (
        'no remote named "s4"'
        in halfstep("run", job, "--dir", folder, "--archive=s4:a", status=2).stderr
    )

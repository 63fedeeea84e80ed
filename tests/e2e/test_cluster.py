"""The daemons as a service, and the commands that speak to it."""

import json
import shutil
import subprocess

import pytest
from harness import FOR_EVER, history, scrape, sets, start, wait_for


def test_jobs_queue_share_the_workers_and_can_be_followed(cluster, job):
    waiting = cluster.json("submit", job, *sets(workers__min=2))
    assert "waiting for 2 workers" in cluster.call("status", "rhyme").stdout
    cluster.add_worker()
    endless = cluster.json("submit", job, *sets(steps=FOR_EVER, name="endless", workers__max=1))
    cluster.add_worker()
    cluster.call("submit", job, "--watch")
    assert [j["state"] for j in cluster.json("list")] == ["succeeded", "running", "queued"]
    assert [w["job_id"] for w in cluster.json("workers")] == [endless["id"], ""]

    cancelled = cluster.json("cancel", "endless")
    assert cancelled["state"] == "cancelled"
    assert cancelled["checkpoints"][-1] == cancelled["progress"]["step"]
    cluster.call("watch", "endless", status=1)

    watched = cluster.call("watch", waiting["id"], "--json").stdout
    stored = (cluster.volume / waiting["folder"] / "history.jsonl").read_text()
    assert watched == stored == cluster.call("history", waiting["id"], "--json").stdout
    assert {a["workers"] for a in history(cluster.volume / waiting["folder"], "attempt")} == {2}


def test_the_resolved_job_that_status_shows_is_a_job_file(cluster, job, tmp_path):
    first = cluster.json("submit", job)
    shown = cluster.call("status", first["id"]).stdout.split("resolved job:\n")[1]
    (tmp_path / "again.yaml").write_text(shown)
    assert cluster.json("submit", tmp_path / "again.yaml")["spec"] == first["spec"]
    assert first["spec"]["optimizer"]["kind"] == "adamw"


def test_jobs_histories_and_keys_outlast_the_coordinator(cluster, job):
    cluster.add_worker()
    submit = ("submit", job, "--idempotency-key", "once", *sets(steps=1100))
    cluster.call(*submit, "--watch")
    before = cluster.call("history", "job-1").stdout
    cluster.coordinator.terminate()
    assert cluster.coordinator.wait() == 0
    cluster.start_coordinator()
    assert cluster.call(*submit).stdout == "job-1\n"
    assert cluster.call("history", "job-1").stdout == before
    assert before.count("gradient norm") == 1100
    with open("/dev/full", "w") as full:
        assert start("halfstep", "list", "--coordinator", cluster.address, stdout=full).wait() == 1
    assert "no job has the id or name" in cluster.call("status", "job-2", status=2).stderr


def test_the_daemons_outlive_bad_jobs(cluster, job):
    cluster.add_worker()
    cluster.add_worker()
    for settings, status, fault in [
        (sets(model__config__n_head=7), 2, "does not divide"),
        (sets(data__train="/dev/zero"), 2, "not a regular file"),
        (sets(model__config__n_embd=65536, model__config__n_layer=1000), 1, "does not fit"),
        (sets(optimizer__lr=1e20, steps=1000), 1, "lower optimizer.lr"),
    ]:
        assert fault in cluster.call("submit", job, "--watch", *settings, status=status).stderr
    cluster.call("submit", job, "--watch")
    assert len(cluster.json("workers")) == 2


def test_both_daemons_export_a_running_jobs_metrics_and_then_drop_them(cluster, job):
    worker = cluster.add_worker()
    scale = "{initial: 1073741824, window: 1000000000}"
    cluster.call("submit", job, *sets(name="""'a "b" \\c'""", steps=FOR_EVER, loss_scale=scale))
    wait_for(lambda: cluster.json("status", "job-1")["progress"]["step"] > 3)
    labels = r'job_id="job-1",job_name="a \"b\" \\c"'
    for address, prefix in ((cluster.metrics, "halfstep_"), (worker, "halfstep_worker_")):
        series = scrape(address)
        assert 1024 <= series[f"halfstep_loss_scale{{{labels}}}"] < 2**30
        for verdict in ("apply", "skip"):
            assert series[f'{prefix}attempts_total{{{labels},verdict="{verdict}"}}'] > 0
        for name in ("loss", "gradient_norm", "tokens_total", "step_seconds_sum"):
            assert series[f"{prefix}{name}{{{labels}}}"] > 0
        assert series[f"{prefix}barrier_seconds_count{{{labels}}}"] > 0
    cluster.call("cancel", "job-1", "--now")
    wait_for(lambda: "job_id" not in str(scrape(cluster.metrics)) + str(scrape(worker)))


def test_a_coordinator_shares_neither_its_port_nor_its_state_and_stays_on_loopback(cluster):
    def refusal(listen, state):
        flags = ("--listen", listen, "--metrics", "127.0.0.1:0", "--state-dir", state)
        process = start("halfstep-coordinator", *flags, cwd=cluster.volume)
        output = process.communicate(timeout=60)[0]
        assert process.returncode != 0
        return output

    assert "cannot listen" in refusal(cluster.address, "other")
    assert "another coordinator" in refusal("127.0.0.1:0", "state")
    assert "--insecure" in refusal("0.0.0.0:0", "other")


def test_a_client_that_knows_only_reflection_checks_health_and_runs_a_job(cluster, job):
    if not shutil.which("grpcurl"):
        pytest.skip("needs grpcurl")

    def call(method, request):
        command = ["grpcurl", "-plaintext", "-d", json.dumps(request), cluster.address, method]
        return subprocess.check_output(command, text=True)

    assert "SERVING" in call("grpc.health.v1.Health/Check", {})
    cluster.add_worker()
    config = {"model_type": "gpt2", "n_layer": 1, "n_embd": 12, "n_positions": 8}
    spec = {"model": {"config": config}, "data": {"train": ["train.txt"]}, "steps": 2}
    submitted = json.loads(call("halfstep.v1.JobService/SubmitJob", {"spec": spec}))
    watched = call("halfstep.v1.JobService/WatchJob", {"job": submitted["job"]["id"]})
    assert "JOB_STATE_SUCCEEDED" in watched

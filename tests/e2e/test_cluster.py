"""The daemons as a service, and the commands that speak to it."""

import json
import os
import re
import signal

import pytest
from harness import FOR_EVER, alive, fetch, history, scrape, sets, start, wait_for, wait_for_steps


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
    assert len(re.findall(r"step \d+: loss [\d.]+, gradient norm", before)) == 1100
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
    assert any("halfstep_segment_headroom_log2" in name for name in scrape(cluster.metrics))
    cluster.call("cancel", "job-1", "--now")
    final = [f'halfstep_job_state{{{labels},state="cancelled"}}']
    wait_for(
        lambda: [s for s in scrape(cluster.metrics) | scrape(worker) if "job_id" in s] == final
    )
    cluster.coordinator.kill()
    cluster.coordinator.wait()
    cluster.start_coordinator()
    assert final[0] in scrape(cluster.metrics)
    cluster.call("delete", "job-1")
    assert final[0] not in scrape(cluster.metrics)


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


def test_one_command_keeps_several_workers_running_and_drains_them_all(cluster, job):
    worker = ("--coordinator", cluster.address, "--device=cpu", "--name=pod", "--node=rack-1")
    supervisor = start("halfstep-worker", *worker, "--processes=2", "--log-format=json")
    cluster.processes.append(supervisor)
    wait_for(lambda: len(cluster.json("workers")) == 2)
    listed = sorted((w["name"], w["node"]) for w in cluster.json("workers"))
    assert listed == [("pod-0", "rack-1"), ("pod-1", "rack-1")]
    folder = cluster.submit_endless(job)
    with open(f"/proc/{supervisor.pid}/task/{supervisor.pid}/children") as file:
        children = list(map(int, file.read().split()))
    os.kill(children[0], signal.SIGKILL)
    wait_for(lambda: history(folder, "warning"))
    wait_for_steps(folder, 3, workers=2)
    supervisor.terminate()
    lines = list(map(json.loads, supervisor.communicate()[0].splitlines()))
    assert supervisor.returncode == 0
    assert not any(map(alive, children))
    assert history(folder, "checkpoint")[-1]["step"] == history(folder, "attempt")[-1]["step"]
    assert any(
        line.get("job") == "job-1" and {"rank", "step", "worker"} <= set(line) for line in lines
    )
    assert start("halfstep-worker", "--processes=2", "--device=abacus").wait() == 2


def test_two_workers_of_one_name_are_warned_of(cluster):
    log = cluster.volume / "halfstep-coordinator.log"
    cluster.add_worker("--device=cpu", "--name=twin")
    assert "another connected worker" not in log.read_text()
    cluster.add_worker("--device=cpu", "--name=twin")
    wait_for(lambda: "another connected worker is named twin" in log.read_text())


def test_a_worker_is_ready_only_while_it_has_a_coordinator(cluster):
    worker = cluster.add_worker()
    for address in (worker, cluster.metrics):
        fetch(f"http://{address}/readyz")
    cluster.coordinator.kill()
    with pytest.raises(OSError, match="503"):
        wait_for(lambda: fetch(f"http://{worker}/readyz"))
    fetch(f"http://{worker}/healthz")


def test_doctor_borrows_workers_and_times_an_all_reduce_between_them(cluster, job):
    for _ in range(3):
        cluster.add_worker()
    folder = cluster.submit_endless(job)
    findings = list(map(json.loads, cluster.call("doctor", "--json").stdout.splitlines()))
    timed = [found for found in findings if found["check"] == "all-reduce"]
    assert len({found["worker"] for found in timed}) == 2
    assert all(found["bytes_per_second"] > 0 for found in timed)
    assert [found["result"] for found in findings if found["check"] == "volume"] == ["ok", "ok"]
    assert "fewer than 3 of the 3" in cluster.call("doctor", "--workers", 3, status=1).stderr
    wait_for_steps(folder, 3, workers=3)
    assert not list(cluster.volume.glob(".doctor*"))

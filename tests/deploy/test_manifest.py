"""`halfstep manifest`, under Kubernetes' own Job controller, with its pods as real processes."""

import base64
import json
import os
import signal
from pathlib import Path

import pytest
from harness import (
    BIN,
    FOR_EVER,
    ROOT,
    applied_steps,
    both_workers,
    halfstep,
    history,
    last_step,
    need,
    output_of,
    sets,
    wait_for,
    wait_for_steps,
)

CHART = ROOT / "deploy/helm/halfstep"


@pytest.fixture(scope="module")
def release(kube):
    need("kube-controller-manager")
    kube.start_job_controller()
    kube.add_namespace("live", "restricted")
    values = (f"--values={CHART}/values-laptop.yaml", "--set=security.submitters={ana}")
    kube.run("helm", "install", "halfstep", CHART, "-n", "live", *values)


class Node:
    """Runs the pods that the controller makes for a Job, and reports how they end."""

    def __init__(self, kube, kubelet, name):
        self.kube, self.kubelet, self.name = kube, kubelet, name
        self.running, self.seen = {}, set()

    def sync(self):
        """Returns the types of the Job's conditions."""
        for pod in self.kube.get("live", "pods")["items"]:
            name = pod["metadata"]["name"]
            if pod["metadata"]["labels"]["job-name"] == self.name and name not in self.seen:
                self.seen.add(name)
                self.running[name] = self.kubelet.start(name, pod["spec"])
        for name, pod in list(self.running.items()):
            if (code := pod.process.poll()) is not None:
                del self.running[name]
                ended = {"name": "worker", "state": {"terminated": {"exitCode": code}}}
                ended |= {"image": "", "imageID": "", "ready": False, "restartCount": 0}
                status = {"phase": "Failed" if code else "Succeeded", "containerStatuses": [ended]}
                patch = (
                    "--subresource=status",
                    "--type=merge",
                    "-p",
                    json.dumps({"status": status}),
                )
                self.kube.attempt("kubectl", "-n", "live", "patch", "pod", name, *patch)
        conditions = self.kube.get("live", f"job/{self.name}")["status"].get("conditions", [])
        return {condition["type"] for condition in conditions}

    def wait_for_pods(self, total):
        wait_for(lambda: not self.sync() and len(self.seen) == total)


@pytest.fixture
def coordinator(release, kube, kubelet, job):
    spec = kube.get("live", "statefulset/halfstep-coordinator")["spec"]["template"]["spec"]
    pod = kubelet.start("halfstep-coordinator-0", spec)
    kubelet.publish("halfstep-coordinator", pod.address)
    pod.volume = kubelet.folder / "halfstep-data"
    for name in ("train.txt", "valid.txt"):
        (pod.volume / name).write_bytes((Path(job).parent / name).read_bytes())
    secrets = f"{kubelet.folder}/{pod.name}"
    ca_file = kubelet.folder / "ca.crt"
    ca_file.write_bytes(base64.b64decode(kube.get("live", "secret/halfstep-tls")["data"]["ca.crt"]))
    flags = (
        "--coordinator=localhost:7420",
        f"--ca-file={ca_file}",
        f"--token-file={secrets}-tokens/submitter",
    )
    pod.call = lambda *words: json.loads(
        output_of(*pod.network.enter, BIN / "halfstep", *words, *flags, "--json")
    )
    return pod.wait_until_ready()


def apply(kube, *arguments):
    manifest = halfstep("manifest", "--image=mine:1", *arguments).stdout
    return json.loads(
        kube.run(
            "kubectl", "create", "-n", "live", "--validate=strict", "-o=json", "-f-", input=manifest
        )
    )


@both_workers
def test_its_pods_train_through_a_kill_and_a_drain_and_end_with_the_job(
    kube, kubelet, coordinator, job, worker_kind
):
    what = (job, *sets(steps=FOR_EVER, sample__prompts='["$(HOME) $$ \\u2028"]', sample__tokens=1))
    if worker_kind == "script":
        environment = Path(os.environ["HALFSTEP_PYTHON"]).parents[1]
        (coordinator.volume / "rhyme.py").write_bytes(Path(job).read_bytes())
        kubelet.image_folders = {"/opt/venv": environment, "/opt/python": ROOT / "python"}
        kubelet.image_variables = {
            "PATH": "/opt/venv/bin:/usr/bin:/usr/sbin",
            "PYTHONPATH": "/opt/python",
            "OMP_NUM_THREADS": "1",
        }
        what = ("/data/rhyme.py", "--", *sets(steps=FOR_EVER))
    apply(kube, f"--name={worker_kind}", "--workers=2", "--device=cpu", "--owner=ana", *what)
    node = Node(kube, kubelet, worker_kind)
    node.wait_for_pods(2)
    (listed,) = wait_for(lambda: coordinator.call("list"))
    assert listed["owner"] == "ana"
    if worker_kind == "native":
        assert listed["spec"]["sample"]["prompts"] == ["$(HOME) $$ \u2028"]
    folder = coordinator.volume / listed["folder"]
    wait_for_steps(folder, 3, workers=2)
    assert {worker["name"] for worker in coordinator.call("workers")} == node.seen

    for total, blow in ((3, signal.SIGKILL), (4, signal.SIGTERM)):
        name, pod = next(iter(node.running.items()))
        if blow == signal.SIGTERM:
            kube.run("kubectl", "-n", "live", "delete", "pod", name, "--wait=false")
        pod.signal(blow)
        assert pod.process.wait(60) == 128 + blow
        wait_for_steps(folder, 3, workers=1)
        node.wait_for_pods(total)
        wait_for_steps(folder, 3, workers=2)
    coordinator.call("pause", worker_kind)
    coordinator.call("resume", worker_kind, *sets(steps=last_step(folder) + 3))
    wait_for(lambda: "Complete" in node.sync())
    assert applied_steps(folder) == list(range(1, last_step(folder) + 1))
    assert len(history(folder, "warning")) == 1
    assert (folder / "model/model.safetensors").exists()


def test_a_job_that_is_wrong_fails_the_batch_job(kube, kubelet, coordinator, job):
    apply(kube, job, "--name=wrong", "--workers=2", "--device=cpu", *sets(data__train="[none.txt]"))
    node = Node(kube, kubelet, "wrong")
    wait_for(lambda: node.sync() & {"FailureTarget", "Failed"})
    assert len(node.seen) == 2
    assert any("none.txt" in pod.log.read_text() for pod in kubelet.pods[1:])


def test_a_queue_holds_the_job_and_what_cannot_work_is_refused(release, kube, job):
    made = apply(kube, job, "--queue=team-a", "--workers=4", *sets(name="My_Job"))
    assert made["metadata"]["name"] == "my-job"
    assert made["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "team-a"
    assert made["spec"]["suspend"]
    assert made["spec"]["template"]["spec"]["containers"][0]["resources"]["limits"] == {
        "nvidia.com/gpu": "1"
    }
    for arguments, why in (
        ((job, *sets(workers__min=2)), "needs --workers 2"),
        ((job, "--name=a/b"), "cannot be a name"),
        (("train.py", *sets(steps=1)), "after --"),
    ):
        assert why in halfstep("manifest", "--image=mine:1", *arguments, status=2).stderr

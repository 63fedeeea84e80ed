"""The Helm chart, against a real API server; and its pods, as real processes."""

import json
import re
import signal
import subprocess
from unittest.mock import ANY

import pytest
from control_plane import ControlPlane
from harness import (
    BIN,
    FOR_EVER,
    ROOT,
    applied_steps,
    history,
    need,
    output_of,
    sets,
    wait_for_steps,
)
from kubelet import Kubelet

CHART = ROOT / "deploy/helm/halfstep"
LAPTOP, GPU, RDMA = (f"--values={CHART}/values-{name}.yaml" for name in ("laptop", "gpu", "rdma"))


@pytest.fixture(scope="module")
def kube(tmp_path_factory):
    need("etcd", "kube-apiserver", "kubectl", "helm")
    plane = ControlPlane(tmp_path_factory.mktemp("kube"))
    # The Prometheus Operator's own definitions are not at hand, so these take any fields.
    for kind in ("PodMonitor", "PrometheusRule"):
        schema = {
            "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        }
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{kind.lower()}s.monitoring.coreos.com"},
            "spec": {
                "group": "monitoring.coreos.com",
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": f"{kind.lower()}s"},
                "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
            },
        }
        plane.run("kubectl", "create", "-f-", input=json.dumps(definition))
    yield plane
    plane.close()


def pod_specs(kube, namespace):
    return [
        kube.get(namespace, name)["spec"]["template"]["spec"]
        for name in ("statefulset/halfstep-coordinator", "deployment/halfstep-worker")
    ]


def try_pod(kube, namespace, spec):
    volumes = [*spec["volumes"], {"name": "state", "persistentVolumeClaim": {"claimName": "state"}}]
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "pod"},
        "spec": spec | {"volumes": volumes},
    }
    return kube.attempt(
        "kubectl", "create", "-n", namespace, "--dry-run=server", "-f-", input=json.dumps(pod)
    )


OPEN = (
    "--set=security.enabled=false",
    "--set-json",
    'dataRoots=[{"mountPath": "/sets", "volume": {"emptyDir": {}}}]',
)


@pytest.mark.parametrize(
    ("name", "values"),
    [("plain", ()), ("laptop", (LAPTOP,)), ("gpu", (GPU,)), ("open", OPEN), ("rdma", (GPU, RDMA))],
)
def test_it_installs_and_upgrades_under_strict_validation_and_pod_security(kube, name, values):
    kube.add_namespace(name, "privileged" if name == "rdma" else "restricted")
    release = ("halfstep", CHART, "-n", name, *values)
    rendered = kube.run("helm", "template", *release)
    kube.run("kubectl", "create", "--dry-run=server", "--validate=strict", "-f-", input=rendered)
    kube.run("helm", "install", *release)

    def secrets():
        return [
            item["data"] for item in kube.get(name, "secret")["items"] if "helm" not in item["type"]
        ]

    before = secrets()
    kube.run("helm", "upgrade", *release, "--set=workers.replicas=3", "--set=image.tag=next")
    assert secrets() == before
    assert len(before) == (0 if name == "open" else 2)
    for spec in pod_specs(kube, name):
        assert try_pod(kube, name, spec).returncode == 0
    worker = pod_specs(kube, name)[1]
    gpus = worker["containers"][0]["resources"].get("limits", {}).get("nvidia.com/gpu")
    assert gpus == {"laptop": None, "gpu": "8", "rdma": "8"}.get(name, "1")
    assert {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": ANY}} in worker["volumes"]
    coordinator = pod_specs(kube, name)[0]
    assert coordinator["securityContext"]["runAsUser"] == 10001
    assert worker["securityContext"]["runAsUser"] == (0 if name == "rdma" else 10001)
    assert worker["securityContext"]["runAsNonRoot"] == (name != "rdma")
    for pod, needs_none in ((coordinator, True), (worker, gpus is None)):
        container = pod["containers"][0]
        assert "--group-writable" in container["args"]
        assert (
            {"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"} in container["env"]
        ) == needs_none
    if name == "rdma":
        kube.add_namespace("strict", "restricted")
        assert "IPC_LOCK" in try_pod(kube, "strict", worker).stderr
        assert (
            len(kube.get(name, "prometheusrule/halfstep-alerts")["spec"]["groups"][0]["rules"])
            == 15
        )
        assert all(
            map(json.loads, kube.get(name, "configmap/halfstep-dashboards")["data"].values())
        )


def test_a_second_pool_has_the_other_engine_and_only_the_grants_that_are_given(kube):
    kube.add_namespace("pools", "restricted")
    release = ("halfstep", CHART, "-n", "pools", GPU, "--set=transformersWorkers.replicas=3")

    def pool():
        spec = kube.get("pools", "deployment/halfstep-transformers-worker")["spec"]["template"][
            "spec"
        ]
        assert try_pod(kube, "pools", spec).returncode == 0
        known = re.findall(r"--[\w-]+", output_of(BIN / "halfstep-worker", "--help"))
        assert {flag.split("=")[0] for flag in spec["containers"][0]["args"]} <= set(known)
        return spec["containers"][0]

    rendered = kube.run("helm", "template", *release)
    kube.run("kubectl", "create", "--dry-run=server", "--validate=strict", "-f-", input=rendered)
    kube.run("helm", "install", *release)
    grants = {"--allow-downloads", "--trust-remote-code"}
    assert (
        pool()["image"] == pod_specs(kube, "pools")[1]["containers"][0]["image"] + "-transformers"
    )
    assert {"--engine=transformers", "--processes=8"} <= set(pool()["args"])
    assert not grants & set(pool()["args"])

    given = {"allowDownloads": True, "trustRemoteCode": True, "hubTokenSecret": "hub"}
    given |= {"perPod": 9, "device": "cpu", "gracePeriodSeconds": 900}
    more = [f"--set-json=transformersWorkers.{k}={json.dumps(v)}" for k, v in given.items()]
    kube.run("helm", "upgrade", *release, *more, "--set=security.enabled=false")
    coordinator, native = pod_specs(kube, "pools")
    assert grants | {"--processes=9", "--device=cpu"} <= set(pool()["args"])
    assert "limits" not in pool()["resources"]
    assert "HF_TOKEN" in str(pool()["env"])
    assert not any(word in str(native) for word in (*grants, "HF_TOKEN", "--engine"))
    assert coordinator["terminationGracePeriodSeconds"] == 900
    assert "metrics-8" in str(kube.get("pools", "podmonitor/halfstep-pods")["spec"])
    for policy in ("coordinator", "transformers-worker"):
        rules = kube.get("pools", f"networkpolicy/halfstep-{policy}")["spec"]["ingress"]
        assert "transformers-worker" in str(rules[0]["from"])


def test_the_schema_refuses_a_misspelt_key_and_the_versions_agree(kube):
    assert "replica" in kube.attempt("helm", "template", CHART, "--set=workers.replica=2").stderr
    assert "string" in kube.attempt("helm", "template", CHART, "--set=image.tag=20261226").stderr
    version = output_of(BIN / "halfstep", "--version").split()[1]
    assert f"halfstep:{version}" in kube.run("helm", "template", CHART)


def test_the_compose_file_is_valid_and_mounts_what_exists():
    need("docker-compose")
    stack = json.loads(
        output_of("docker-compose", "-f", ROOT / "deploy/compose.yaml", "config", "--format=json")
    )
    for name, service in stack["services"].items():
        assert all(port["host_ip"] == "127.0.0.1" for port in service.get("ports", []))
        assert all(
            (ROOT / mount["source"]).exists()
            for mount in service["volumes"]
            if mount["type"] == "bind"
        )
        if name in ("coordinator", "workers"):
            program, *flags = service["command"]
            known = re.findall(r"--[\w-]+", output_of(BIN / program, "--help"))
            assert {flag.split("=")[0] for flag in flags} <= set(known)


@pytest.fixture
def kubelet(kube, tmp_path_factory):
    need("bwrap", "curl", "ip")
    if subprocess.run(["unshare", "--net", "--mount", "true"], check=False).returncode != 0:
        pytest.skip("needs the right to make namespaces")
    running = Kubelet(
        tmp_path_factory.mktemp("node"), lambda name: kube.get("live", f"secret/{name}")["data"]
    )
    yield running
    running.close()


def test_its_pods_train_over_tls_and_lose_no_step_to_scaling_or_an_upgrade(kube, kubelet, job):
    kube.add_namespace("live", "restricted")
    release = ("halfstep", CHART, "-n", "live", LAPTOP, "--set=logFormat=json")
    notes = kube.run("helm", "install", *release)
    # The client is set up by the notes' own commands. It then runs where a port-forward would end.
    setup = [
        line
        for line in notes.splitlines()
        if re.match(r"  (export|mkdir|kubectl .* get secret) ", line)
    ]
    environment = dict(
        re.findall(
            r"^(HALFSTEP_\w+)=(.*)$", kube.run("bash", "-ec", "\n".join([*setup, "env"])), re.M
        )
    )

    def start_coordinator():
        pod = kubelet.start("halfstep-coordinator-0", pod_specs(kube, "live")[0])
        kubelet.publish("halfstep-coordinator.live.svc", pod.address)
        return pod.wait_until_ready()

    def start_workers(name):
        return kubelet.start(name, pod_specs(kube, "live")[1]).wait_until_ready()

    def call(*arguments):
        return output_of(
            *coordinator.network.enter,
            BIN / "halfstep",
            *arguments,
            env=environment | {"PATH": "/usr/bin"},
        )

    coordinator, first = start_coordinator(), start_workers("first")
    call("cp", job.parent / "train.txt", job.parent / "valid.txt", "volume:")
    submitted = json.loads(
        call("submit", job, "--json", *sets(steps=FOR_EVER, checkpoint__every_steps=0))
    )
    folder = kubelet.folder / "halfstep-data" / submitted["folder"]
    wait_for_steps(folder, 3, workers=2)
    second = start_workers("second")
    wait_for_steps(folder, 3, workers=4)
    assert 'worker="second-1"' in second.get("metrics-1", "/metrics")
    assert "bus bandwidth" in call("doctor", "--workers", 3)
    first.delete()
    wait_for_steps(folder, 3, workers=2)

    # The worst order: the last workers are told to go while the coordinator is away, and it comes
    # back at another address.
    kube.run("helm", "upgrade", *release, "--set=image.tag=next")
    coordinator.delete()
    second.signal(signal.SIGTERM)
    coordinator = start_coordinator()
    assert second.process.wait(60) == 0
    third = start_workers("third")
    wait_for_steps(folder, 3, workers=2)
    call("cancel", "rhyme")
    call("export", "rhyme", "--to", job.parent / "model")
    assert (job.parent / "model/model.safetensors").exists()
    applied = applied_steps(folder)
    assert applied == list(range(1, len(applied) + 1))
    assert not history(folder, "warning")
    third.delete()

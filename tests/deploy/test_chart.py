"""The Helm chart, against a real API server; and its pods, as real processes."""

import json
import re
import signal
from unittest.mock import ANY

import pytest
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

CHART = ROOT / "deploy/helm/halfstep"
LAPTOP, GPU, RDMA = (f"--values={CHART}/values-{name}.yaml" for name in ("laptop", "gpu", "rdma"))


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


def test_pools_pod_settings_an_ingress_and_owners_reach_the_objects(kube, tmp_path):
    digest = "sha256:" + "a" * 64
    pod = {
        "podLabels": {"team": "ml", "app.kubernetes.io/name": "other"},
        "serviceAccountName": "trainer",
        "schedulerName": "volcano",
        "env": [{"name": "A", "value": "b"}],
        "extraVolumes": [{"name": "scratch", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "scratch", "mountPath": "/scratch"}],
    }
    scaling = {"enabled": True, "maxReplicas": 4, "prometheus": "http://prometheus:9090"}
    values = {
        "image": {"digest": digest},
        "coordinator": pod,
        "workers": pod | {"autoscaling": scaling, "perPod": 2},
        "workerPools": {
            "spot": {"replicas": 3, "nodeSelector": {"capacity": "spot"}},
            "hf": {"engine": "transformers", "image": {"tag": "own"}},
        },
        "ingress": {"enabled": True, "host": "halfstep.example"},
        "security": {"submitters": ["ana"], "ownerWorkers": {"*": 8}, "ownerPriority": {"ana": 5}},
        "objectStorage": {"archive": "s3:a/b", "dataRemotes": ["s3:c"], "secret": "rclone"},
    }
    (tmp_path / "values.json").write_text(json.dumps(values))
    kube.add_namespace("team", "restricted")
    release = ("halfstep", CHART, "-n", "team", f"--values={tmp_path}/values.json")
    rendered = kube.run("helm", "template", *release)
    kube.run("kubectl", "create", "--dry-run=server", "--validate=strict", "-f-", input=rendered)
    kube.run("helm", "install", *release)

    def spec(name):
        return kube.get("team", name)["spec"]

    for name in (
        "statefulset/halfstep-coordinator",
        "deployment/halfstep-worker",
        "deployment/halfstep-worker-spot",
    ):
        template = spec(name)["template"]
        (container,) = template["spec"]["containers"]
        assert try_pod(kube, "team", template["spec"]).returncode == 0
        assert (
            template["metadata"]["labels"].items()
            >= {"team": "ml", "app.kubernetes.io/name": "halfstep"}.items()
        )
        assert (
            template["spec"].items()
            >= {"serviceAccountName": "trainer", "schedulerName": "volcano"}.items()
        )
        assert container["image"] == f"halfstep@{digest}"
        assert pod["env"][0] in container["env"]
        assert pod["extraVolumeMounts"][0] in container["volumeMounts"]
        assert ("envFrom" in container) == ("coordinator" in name)
    flags = {
        "--archive=s3:a/b",
        "--data-remote=s3:c",
        "--owner-workers=*=8",
        "--owner-priority=ana=5",
    }
    assert flags <= set(pod_specs(kube, "team")[0]["containers"][0]["args"])
    assert "submitter.ana" in kube.get("team", "secret/halfstep-tokens")["data"]
    assert spec("deployment/halfstep-worker-spot")["replicas"] == 3
    assert "halfstep:own" in str(spec("deployment/halfstep-worker-hf"))
    peers = str(spec("networkpolicy/halfstep-worker")["ingress"][0])
    assert "worker-spot" in peers
    assert "worker-hf" not in peers
    assert spec("ingress/halfstep-page")["tls"] == [{"hosts": ["halfstep.example"]}]

    (scaler,) = kube.get("team", "scaledobject")["items"]
    assert (
        scaler["spec"]["minReplicaCount"],
        scaler["spec"]["triggers"][0]["metadata"]["threshold"],
    ) == (0, "2")
    kube.run("kubectl", "-n", "team", "scale", "deployment/halfstep-worker", "--replicas=0")
    kube.run("helm", "upgrade", *release)
    assert spec("deployment/halfstep-worker")["replicas"] == 0
    for change, why in (
        ("security.enabled=false", "needs security"),
        ("transformersWorkers.replicas=1", "a digest or a tag"),
    ):
        assert why in kube.attempt("helm", "template", *release, f"--set={change}").stderr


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

import json
import subprocess

import pytest
from control_plane import ControlPlane
from harness import need
from kubelet import Kubelet


@pytest.fixture(scope="module")
def kube(tmp_path_factory):
    need("etcd", "kube-apiserver", "kubectl", "helm")
    plane = ControlPlane(tmp_path_factory.mktemp("kube"))
    # The operators' own definitions are not at hand, so these take any fields.
    for kind, group, version in (
        ("PodMonitor", "monitoring.coreos.com", "v1"),
        ("PrometheusRule", "monitoring.coreos.com", "v1"),
        ("ScaledObject", "keda.sh", "v1alpha1"),
    ):
        schema = {
            "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        }
        definition = {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{kind.lower()}s.{group}"},
            "spec": {
                "group": group,
                "scope": "Namespaced",
                "names": {"kind": kind, "plural": f"{kind.lower()}s"},
                "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
            },
        }
        plane.run("kubectl", "create", "-f-", input=json.dumps(definition))
    yield plane
    plane.close()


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

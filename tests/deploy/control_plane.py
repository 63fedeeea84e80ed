"""A real etcd and kube-apiserver on loopback. Nothing schedules pods or runs them."""

import json
import os
import subprocess

from harness import free_port, output_of, wait_for


class ControlPlane:
    def __init__(self, folder):
        client, peer, api = (free_port() for _ in range(3))
        output_of("openssl", "genrsa", "-out", folder / "accounts.key", 2048)
        (folder / "tokens.csv").write_text("a-token-for-tests,admin,1,system:masters\n")
        etcd = f"""etcd --data-dir={folder}/etcd --unsafe-no-fsync --listen-peer-urls=http://127.0.0.1:{peer}
            --listen-client-urls=http://127.0.0.1:{client} --advertise-client-urls=http://127.0.0.1:{client}"""
        server = f"""kube-apiserver --etcd-servers=http://127.0.0.1:{client} --cert-dir={folder}
            --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --secure-port={api}
            --endpoint-reconciler-type=none --service-cluster-ip-range=127.1.0.0/24
            --token-auth-file={folder}/tokens.csv --disable-admission-plugins=ServiceAccount
            --service-account-issuer=test --service-account-key-file={folder}/accounts.key
            --service-account-signing-key-file={folder}/accounts.key"""
        with open(folder / "log", "w") as log:
            self.processes = [
                subprocess.Popen(line.split(), stdout=log, stderr=log) for line in (etcd, server)
            ]
        cluster = {
            "server": f"https://127.0.0.1:{api}",
            "certificate-authority": f"{folder}/apiserver.crt",
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": "a-token-for-tests"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        (folder / "config").touch(0o600)
        (folder / "config").write_text(json.dumps(config))
        self.environment = os.environ | {"KUBECONFIG": f"{folder}/config", "HOME": str(folder)}
        wait_for(lambda: self.attempt("kubectl", "get", "--raw=/readyz").returncode == 0)

    def start_job_controller(self):
        flags = ["--controllers=job", "--leader-elect=false", "--secure-port=0"]
        flags.append(f"--kubeconfig={self.environment['KUBECONFIG']}")
        self.processes.append(
            subprocess.Popen(["kube-controller-manager", *flags], stderr=subprocess.DEVNULL)
        )

    def attempt(self, *command, **options):
        words = list(map(str, command))
        return subprocess.run(
            words, capture_output=True, text=True, check=False, env=self.environment, **options
        )

    def run(self, *command, **options):
        """A warning, such as Pod Security gives for a Deployment, is an error too."""
        result = self.attempt(*command, **options)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    def get(self, namespace, name):
        return json.loads(self.run("kubectl", "get", "-n", namespace, name, "-o=json"))

    def add_namespace(self, name, level):
        labels = {f"pod-security.kubernetes.io/{mode}": level for mode in ("enforce", "warn")}
        namespace = {
            "apiVersion": "v1",
            "kind": "Namespace",
            "metadata": {"name": name, "labels": labels},
        }
        self.run("kubectl", "create", "-f-", input=json.dumps(namespace))

    def close(self):
        for process in self.processes:
            process.kill()
            process.wait()

"""Runs a pod's container as its spec says: command, environment, user, mounts and probes.

Each pod has a network namespace and an address on a bridge, which is in a namespace of its own.
The programs of the build folder stand in for the image.
"""

import base64
import json
import os
import re
import signal
import subprocess
from pathlib import Path

from harness import BIN, output_of, wait_for


class Namespace:
    def __init__(self):
        self.holder = subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE)
        own = os.readlink("/proc/self/ns/net")
        wait_for(lambda: os.readlink(f"/proc/{self.holder.pid}/ns/net") != own)
        self.enter = ["nsenter", f"--net=/proc/{self.holder.pid}/ns/net"]
        self.ip("link set lo up")

    def ip(self, *commands):
        output_of(*self.enter, "ip", "-batch", "-", input="\n".join(commands) + "\n")

    def close(self):
        self.holder.communicate()


class Kubelet:
    def __init__(self, folder, read_secret):
        self.folder, self.read_secret = folder, read_secret
        self.node = Namespace()
        self.node.ip(
            "link add pods type bridge", "address add 192.0.2.1/24 dev pods", "link set pods up"
        )
        self.pods = []
        # What the image has beside the programs: folders by their path in it, and variables.
        self.image_folders, self.image_variables = {}, {}
        self.publish("", "")

    def publish(self, service, address):
        """Stands in for a Service and its DNS name."""
        (self.folder / "hosts").write_text(f"127.0.0.1 localhost\n{address} {service}\n")

    def start(self, name, spec):
        self.pods.append(Pod(self, name, spec, len(self.pods) + 2))
        return self.pods[-1]

    def close(self):
        for pod in self.pods:
            if pod.process.poll() is None:
                pod.signal(signal.SIGKILL)
            pod.process.wait()
            pod.network.close()
        self.node.close()


class Pod:
    def __init__(self, kubelet, name, spec, number):
        self.kubelet, self.name, self.spec, self.address = kubelet, name, spec, f"192.0.2.{number}"
        (self.container,) = spec["containers"]
        self.network = Namespace()
        link = f"link add pod{number} type veth peer name eth0 netns {self.network.holder.pid}"
        kubelet.node.ip(link, f"link set pod{number} master pods up")
        self.network.ip(f"address add {self.address}/24 dev eth0", "link set eth0 up")

        fields = {"metadata.name": name, "spec.nodeName": "node-1", "status.podIP": self.address}
        environment = {"PATH": "/opt/halfstep/bin:/usr/bin:/usr/sbin"} | kubelet.image_variables

        def expand(text):
            return re.sub(
                r"\$\$|\$\((\w+)\)", lambda match: environment[match[1]] if match[1] else "$", text
            )

        for variable in self.container.get("env", []):
            environment[variable["name"]] = (
                expand(variable["value"])
                if "value" in variable
                else fields[variable["valueFrom"]["fieldRef"]["fieldPath"]]
            )
        words = map(expand, self.container["command"] + self.container.get("args", []))
        user = spec["securityContext"]
        become = [
            "setpriv",
            f"--reuid={user['runAsUser']}",
            f"--regid={user['runAsGroup']}",
            f"--groups={user['fsGroup']}",
        ]
        self.log = kubelet.folder / f"{name}-{number}.log"
        with self.log.open("w") as log:
            command = [
                *self.network.enter,
                "bwrap",
                "--cap-add",
                "ALL",
                *self.file_system(),
                *become,
                *words,
            ]
            self.process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    def file_system(self):
        flags = [
            "--proc",
            "/proc",
            "--dev",
            "/dev",
            "--ro-bind",
            "/sys",
            "/sys",
            "--ro-bind",
            "/usr",
            "/usr",
        ]
        for name in ("bin", "lib", "lib64"):
            flags += ["--symlink", f"usr/{name}", f"/{name}"]
        for folder in ("/etc", "/etc/halfstep", "/opt", "/opt/halfstep", "/var", "/var/lib"):
            flags += ["--perms", "0755", "--dir", folder]
        flags += [
            "--ro-bind",
            BIN,
            "/opt/halfstep/bin",
            "--ro-bind",
            self.kubelet.folder / "hosts",
            "/etc/hosts",
        ]
        flags += ["--perms", "1777", "--dir", "/tmp"]
        for inside, outside in self.kubelet.image_folders.items():
            flags += ["--ro-bind", outside, inside]
        volumes = {volume["name"]: volume for volume in self.spec["volumes"]}
        for mount in self.container["volumeMounts"]:
            source = self.provide(mount["name"], volumes.get(mount["name"], {}))
            flags += [
                "--ro-bind" if mount.get("readOnly") else "--bind",
                source,
                mount["mountPath"],
            ]
        return flags + (
            ["--remount-ro", "/"]
            if self.container["securityContext"].get("readOnlyRootFilesystem")
            else []
        )

    def provide(self, name, volume):
        claim = volume.get("persistentVolumeClaim", {}).get("claimName")
        folder = self.kubelet.folder / (claim or f"{self.name}-{name}")
        folder.mkdir(exist_ok=True)
        folder.chmod(0o2770)
        paths = [folder]
        if secret := volume.get("secret"):
            data = self.kubelet.read_secret(secret["secretName"])
            for item in secret.get("items") or [{"key": key, "path": key} for key in data]:
                paths.append(folder / item["path"])
                paths[-1].write_bytes(base64.b64decode(data[item["key"]]))
                paths[-1].chmod(secret["defaultMode"])
        for path in paths:
            os.chown(path, 0, self.spec["securityContext"]["fsGroup"])
        return folder

    def get(self, port_name, path):
        """The page, or None."""
        (port,) = (
            port["containerPort"] for port in self.container["ports"] if port["name"] == port_name
        )
        curl = [
            "curl",
            "--silent",
            "--fail",
            "--noproxy",
            "*",
            f"http://{self.address}:{port}{path}",
        ]
        result = subprocess.run(
            self.kubelet.node.enter + curl, capture_output=True, text=True, check=False
        )
        return result.stdout if result.returncode == 0 else None

    def wait_until_ready(self):
        def passes(probe):
            assert self.process.poll() is None, self.log.read_text()
            return self.get(probe["port"], probe["path"]) is not None

        for kind in ("startupProbe", "livenessProbe", "readinessProbe"):
            wait_for(lambda kind=kind: passes(self.container[kind]["httpGet"]))
        return self

    def signal(self, number):
        pid = self.process.pid
        os.kill(int(Path(f"/proc/{pid}/task/{pid}/children").read_text()), number)

    def delete(self):
        self.signal(signal.SIGTERM)
        assert self.process.wait(self.spec["terminationGracePeriodSeconds"]) == 0
        assert all("level" in json.loads(line) for line in self.log.read_text().splitlines())

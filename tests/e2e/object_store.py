"""SeaweedFS as an S3 store on loopback, with static keys."""

import json
import os
import subprocess

from harness import free_port, need, output_of, wait_for


class ObjectStore:
    def __init__(self, folder):
        need("weed", "rclone")
        self.folder = folder
        keys = {"accessKey": "test-key", "secretKey": "a-secret-for-tests"}
        identity = {
            "name": "test",
            "credentials": [keys],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self.ports = {
            f"{part}.port{kind}": free_port()
            for part in ("master", "volume", "filer", "s3")
            for kind in ("", ".grpc")
        }
        settings = {
            "TYPE": "s3",
            "PROVIDER": "SeaweedFS",
            "ENDPOINT": f"http://127.0.0.1:{self.ports['s3.port']}",
            "ACCESS_KEY_ID": keys["accessKey"],
            "SECRET_ACCESS_KEY": keys["secretKey"],
        }
        # The remote `s3:`.
        self.variables = {f"RCLONE_CONFIG_S3_{key}": value for key, value in settings.items()}
        self.variables |= {
            "RCLONE_CONFIG": "/dev/null",
            "AWS_CA_BUNDLE": "",
            "NO_PROXY": "127.0.0.1",
        }
        self.start()

    def start(self):
        flags = [f"-{name}={port}" for name, port in self.ports.items()]
        flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3", "-s3.config=s3.json", "-dir=."]
        flags += ["-master.volumeSizeLimitMB=64", "-volume.max=50", "-master.telemetry=false"]
        flags += ["-s3.port.iceberg=0", "-master.raftHashicorp"]
        with open(self.folder / "log", "a") as log:
            self.process = subprocess.Popen(
                ["weed", "server", *flags], cwd=self.folder, stdout=log, stderr=log
            )
        probe = [
            "rclone",
            "--retries=1",
            "--low-level-retries=1",
            "copyto",
            "--ignore-times",
            self.folder / "s3.json",
            "s3:bucket/probe",
        ]
        environment = os.environ | self.variables
        wait_for(
            lambda: (
                subprocess.run(probe, env=environment, capture_output=True, check=False).returncode
                == 0
            )
        )

    def rclone(self, *arguments):
        return output_of("rclone", *arguments, env=os.environ | self.variables)

    def index(self, place):
        """Of the archive at that rclone path; empty if there is none yet."""
        return json.loads(self.rclone("cat", place, "--include=/archive.json") or "{}")

    def steps(self, place):
        return sorted(map(int, self.index(place).get("checkpoints", {})))

    def close(self):
        self.process.kill()
        self.process.wait()

"""A coordinator and GPU workers that use NCCL, however few cards the machine has."""

import json
import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from gpu_check.host import ROOT, Card, json_lines, require, run

T = TypeVar("T")


class Job:
    """A job that was submitted, as its folder shows it."""

    def __init__(self, identifier: str, folder: Path) -> None:
        self.identifier = identifier
        self.folder = folder

    def events(self, kind: str) -> list[Any]:
        path = self.folder / "history.jsonl"
        lines = json_lines(path.read_text()) if path.exists() else []
        return [event for event in lines if event["event"] == kind]

    def steps(self) -> list[Any]:
        return [attempt for attempt in self.events("attempt") if attempt["verdict"] == "apply"]

    def weights(self) -> bytes:
        return (self.folder / "model/model.safetensors").read_bytes()

    def require_nccl(self) -> None:
        for warning in self.events("warning"):
            require("Gloo" not in warning["message"], warning["message"])


class Cluster:
    """Its processes end with the part's."""

    def __init__(self, volume: Path, workers: int, *coordinator_flags: str) -> None:
        self.volume = volume
        ready = volume / "ready"
        flags = ["--listen=127.0.0.1:0", f"--state-dir={volume}/state", f"--volume={volume}"]
        self.start(
            "coordinator", "coordinator", [*flags, f"--ready-file={ready}", *coordinator_flags]
        )
        self.workers: list[subprocess.Popen[bytes]] = []
        self.wait_for(ready.exists)
        self.address: str = json.loads(ready.read_text())["address"]
        card = Card.find()
        shares_cards = card.gpus < workers
        for rank in range(workers):
            # NCCL refuses two ranks on one card, unless it takes them to be on different hosts.
            disguise = {"NCCL_HOSTID": f"gpu-check-{rank}", "NCCL_NET": "Socket"}
            variables = {"NCCL_SOCKET_IFNAME": "lo", **(disguise if shares_cards else {})}
            flags = [f"--coordinator={self.address}", "--device=cuda", f"--local-rank={rank}"]
            name = f"worker-{rank}"
            self.workers.append(self.start("worker", name, [*flags, f"--name={name}"], variables))
        self.wait_for(lambda: len(json.loads(self.call("workers", "--json"))) == workers)
        sharing = "They share cards, so NCCL uses loopback sockets and its times are not a real "
        print(f"{workers} workers, with {card.gpus} of {card.description}.")
        print(sharing + "cluster's.\n" if shares_cards else "Each has a card of its own.\n")

    def start(
        self, program: str, name: str, flags: list[str], variables: dict[str, str] | None = None
    ) -> "subprocess.Popen[bytes]":
        command = [str(ROOT / f"bin/halfstep-{program}"), "--metrics=127.0.0.1:0", *flags]
        with (self.volume / f"{name}.log").open("w") as log:
            return subprocess.Popen(
                command, stdout=log, stderr=subprocess.STDOUT, env=os.environ | (variables or {})
            )

    def wait_for(self, condition: Callable[[], T]) -> T:
        """For as long as the part's time lasts, unless a worker that should be there has exited."""
        while not (result := condition()):
            for worker in self.workers:
                require(worker.poll() is None, f"a worker exited with status {worker.returncode}")
            time.sleep(0.05)
        return result

    def call(self, *arguments: object) -> str:
        return run("bin/halfstep", *arguments, f"--coordinator={self.address}")

    def submit(self, file: Path, *settings: str) -> Job:
        flags = [f"--set={setting}" for setting in settings]
        submitted = json.loads(self.call("submit", file, "--json", *flags))
        return Job(submitted["id"], self.volume / submitted["folder"])

    def train(self, file: Path, workers: int, *settings: str) -> Job:
        job = self.submit(file, f"workers.min={workers}", f"workers.max={workers}", *settings)
        self.call("watch", job.identifier)
        job.require_nccl()
        return job

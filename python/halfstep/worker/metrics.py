"""A worker's own series for Prometheus, under the names that the native worker gives them."""

import socket
import threading
from collections.abc import Callable
from dataclasses import dataclass
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, make_wsgi_app

from ..errors import Invalid

BUCKETS = (1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100)
VERDICTS = {1: "apply", 2: "retry", 3: "skip", 4: "fail"}
GAUGES = {
    "loss_scale": "The loss scale of the last attempt.",
    "worker_step": "The last applied step.",
    "worker_loss": "The training loss of the last applied step.",
    "worker_gradient_norm": "The last applied step's gradient norm, before clipping.",
    "worker_learning_rate": "The last applied step's rate.",
}
HISTOGRAMS = {
    "worker_step_seconds": "An attempt's time from plan to verdict.",
    "worker_barrier_seconds": "A worker's wait for the verdict on an attempt.",
}


@dataclass(frozen=True)
class OwnAttempt:
    """An attempt as far as one rank can tell."""

    loss_scale: float
    loss: float
    targets: float
    processed_tokens: float
    grad_norm: float
    started: float  # By time.monotonic.
    reported: float


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True


class _Ipv6Server(_Server):
    address_family = socket.AF_INET6


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, *_: Any) -> None:
        pass


class WorkerMetrics:
    """Serves /metrics, /healthz and /readyz on `address`, if that is given, until it is closed."""

    def __init__(self, address: str | None) -> None:
        self._registry = CollectorRegistry()
        self._series: dict[str, Any] = {}
        self._job_id = ""
        self._of_job: list[Any] = []  # The collectors that go when the job does.
        self.is_ready: Callable[[], bool] = lambda: False
        self._server, self.address = None, ""
        if address:
            host, _, port = address.rpartition(":")
            kind = _Ipv6Server if ":" in host else _Server
            try:
                self._server = make_server(
                    host.strip("[]"), int(port), self._answer, kind, _QuietHandler
                )
            except (OSError, ValueError) as error:
                raise Invalid(f"cannot serve metrics on {address}: {error}") from None
            threading.Thread(target=self._server.serve_forever, daemon=True).start()
            self.address = f"{host}:{self._server.server_port}"

    def _answer(self, request: dict[str, Any], respond: Any) -> Any:
        path = request["PATH_INFO"]
        if path not in ("/healthz", "/readyz"):
            return make_wsgi_app(self._registry)(request, respond)
        is_good = path == "/healthz" or self.is_ready()
        respond("200 OK" if is_good else "503 Service Unavailable", [])
        return [b"ok\n" if is_good else b"not connected\n"]

    def describe(
        self, worker: dict[str, Any], memory_bytes: Callable[[], float], limit_bytes: int
    ) -> None:
        """Adds the series of `worker`, which has the fields of a Worker message."""
        labels = {"worker": worker["name"], "device": worker["device_kind"]}
        info = "Always 1. The labels describe the worker."
        self._add(Gauge, "worker_info", info, {**labels, "version": worker["version"]}).set(1)
        held = "The device memory that is held for tensors."
        memory = self._add(Gauge, "worker_memory_bytes", held, {"worker": worker["name"]})
        memory.set_function(memory_bytes)
        if limit_bytes:
            labels = {"worker": worker["name"]}
            self._add(Gauge, "worker_memory_limit_bytes", "The GPU's memory.", labels).set(
                limit_bytes
            )

    def close(self) -> None:
        if self._server is not None:
            self._server.shutdown()
            self._server.server_close()

    def _add(self, kind: Any, name: str, text: str, labels: dict[str, str], **more: Any) -> Any:
        collector = kind(f"halfstep_{name}", text, labels, registry=self._registry, **more)
        if "job_id" in labels:
            self._of_job.append(collector)
        return collector.labels(**labels)

    def end_job(self) -> None:
        while self._of_job:
            self._registry.unregister(self._of_job.pop())
        self._job_id = ""

    def begin_job(self, job_id: str, job_name: str) -> None:
        if job_id == self._job_id:
            return
        self.end_job()
        self._job_id = job_id
        job = {"job_id": job_id, "job_name": job_name}
        for name, text in GAUGES.items():
            self._series[name] = self._add(Gauge, name, text, job)
        for name, text in HISTOGRAMS.items():
            self._series[name] = self._add(Histogram, name, text, job, buckets=BUCKETS)
        targets = "Targets in applied steps."
        self._series["tokens"] = self._add(Counter, "worker_tokens_total", targets, job)
        read = "Tokens that the model read in applied steps."
        self._series["read"] = self._add(Counter, "worker_processed_tokens_total", read, job)
        attempts = Counter(
            "halfstep_worker_attempts_total",
            "Attempts by verdict.",
            [*job, "verdict"],
            registry=self._registry,
        )
        self._of_job.append(attempts)
        for verdict in VERDICTS.values():
            self._series[verdict] = attempts.labels(**job, verdict=verdict)

    def observe(self, attempt: OwnAttempt, decision: Any, now: float) -> None:
        series, verdict = self._series, VERDICTS[decision.verdict]
        series["loss_scale"].set(attempt.loss_scale)
        series["worker_step_seconds"].observe(now - attempt.started)
        series["worker_barrier_seconds"].observe(now - attempt.reported)
        series[verdict].inc()
        if verdict == "apply":
            series["worker_step"].set(decision.step)
            series["worker_loss"].set(attempt.loss)
            series["worker_gradient_norm"].set(attempt.grad_norm)
            series["worker_learning_rate"].set(decision.lr)
            series["tokens"].inc(attempt.targets)
            series["read"].inc(attempt.processed_tokens)

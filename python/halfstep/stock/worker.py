"""The process that `halfstep-worker --engine transformers` becomes."""

import datetime
import json
import logging
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import Error, Invalid, NotAllowed
from ..rpc_channel import RpcChannel
from ..worker.agent import CHANNEL_OPTIONS, Agent
from ..worker.launch import Tenure
from ..worker.metrics import WorkerMetrics
from ..worker.serve import serve
from .access import Access

# A library's own bars and notes would only fill the log. What matters of them goes to the job.
QUIET = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}

log = logging.getLogger("halfstep")


@dataclass(frozen=True)
class Options:
    """The worker's flags, which worker/main.cc has checked."""

    coordinator: str
    name: str
    node: str
    job_folder: str
    version: str
    device: str
    threads: int
    metrics: str
    ready_file: str
    token_file: str
    ca_file: str
    drain_seconds: float
    logs_json: bool
    trusts_remote_code: bool
    allows_downloads: bool


class _LineFormatter(logging.Formatter):
    """As the native worker logs: a line for each entry, which no job's text can forge."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        self._options = options

    def format(self, record: logging.LogRecord) -> str:
        now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds")
        time, level, text = (
            now.replace("+00:00", "Z"),
            record.levelname.lower(),
            super().format(record),
        )
        if self._options.logs_json:
            return json.dumps(
                {"time": time, "level": level, "message": text, "worker": self._options.name}
            )
        return f"{time} {level} worker={self._options.name} {json.dumps(text)[1:-1]}"


def _serve(options: Options) -> None:
    metrics = WorkerMetrics(options.metrics)
    if options.ready_file:
        partial = Path(f"{options.ready_file}.partial")
        partial.write_text(json.dumps({"metrics": metrics.address}))
        partial.replace(options.ready_file)

    # Only now, so that workers which are started one after another import these side by side.
    import torch

    from ..torch.devices import describe_device, gpu_bytes, held_bytes
    from .engine import JobEngine

    has_gpu = options.device != "cpu" and torch.cuda.is_available()
    if options.device.startswith("cuda") and not has_gpu:
        raise Invalid(
            "--device asks for a GPU, but PyTorch finds none; "
            "check the driver, or pass --device cpu"
        )
    device = torch.device("cuda", 0) if has_gpu else torch.device("cpu")
    if options.threads:
        torch.set_num_threads(options.threads)
    worker = {"name": options.name, "node": options.node, "version": options.version}
    worker |= describe_device(device) | {"engine": "transformers", "device_reason": ""}
    if options.job_folder:
        worker["job_folder"] = options.job_folder
    metrics.describe(worker, lambda: held_bytes(device), gpu_bytes(device))
    log.info(
        "worker %s uses %s, with metrics on %s", options.name, worker["device"], metrics.address
    )

    access = Access(
        allows_downloads=options.allows_downloads, trusts_remote_code=options.trusts_remote_code
    )
    engine, tenure = JobEngine(device, access, metrics), Tenure()
    tenure.drain_seconds = options.drain_seconds
    credentials = (options.token_file or None, options.ca_file or None)
    channel = RpcChannel(options.coordinator, None, *credentials, CHANNEL_OPTIONS)
    with Agent(channel, worker, engine.activity, lambda: access.progress.note) as agent:
        metrics.is_ready = lambda: agent.connected
        serve(engine, agent, tenure)


def main() -> None:
    options = Options(**json.loads(sys.argv[1]))
    for name, value in QUIET.items():
        os.environ.setdefault(name, value)
    if not options.trusts_remote_code:
        # transformers and bitsandbytes would fetch compiled code from the hub through the package
        # `kernels`, and only the first has a setting against it.
        os.environ["USE_HUB_KERNELS"] = "NO"
        sys.modules["kernels"] = None  # type: ignore[assignment]
    # A job under `reduce: exact` has one thread, unless this variable overrules it.
    threads = os.environ.pop("OMP_NUM_THREADS", "")
    if threads.isdigit() and not options.threads:
        options = replace(options, threads=int(threads))
    handler = logging.StreamHandler()
    handler.setFormatter(_LineFormatter(options))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    log.setLevel(logging.INFO)
    try:
        _serve(options)
    except Error as error:
        log.error("%s", error)
        sys.exit(2 if isinstance(error, Invalid | NotAllowed) else 1)

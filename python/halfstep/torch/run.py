"""Makes the calling script a worker of its own job, from the first check to the final weights."""

import contextlib
import importlib.metadata
import json
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import Invalid
from ..job import to_json
from ..rows import Row
from ..rpc_channel import PathLike
from ..worker.agent import Agent
from ..worker.launch import choose_launch, script_file
from ..worker.metrics import WorkerMetrics
from ..worker.serve import serve
from .devices import describe_device, gpu_bytes, held_bytes, move_to_gpu
from .fingerprints import fingerprint
from .loader import Loader
from .program import Program
from .rates import follows_metric
from .replica import Replica
from .script_engine import ScriptEngine
from .tensors import ModelTensors, refuse_unsupported

MAX_LOADERS = 256

_settings: dict[Path, str] = {}  # By folder, those that this process last trained with there.


@dataclass(frozen=True)
class Result:
    """A job that has succeeded."""

    is_main: bool  # True on one worker, for what the script should do only once.
    step: int  # The steps that were applied.
    model_step: int  # The step whose weights the model has: after an early stop, the best.
    loss: float | None  # Of the last step.
    validation: Row | None  # Of the model's weights, with its `step`, `loss` and `metrics`.
    folder: Path  # With history.jsonl, checkpoints/ and model/.
    details: Row = field(repr=False)  # All that `halfstep status --json` prints.


def _version() -> str:
    try:
        return importlib.metadata.version("halfstep")
    except importlib.metadata.PackageNotFoundError:
        return "source"


def _describe_script(
    program: Program, tensors: ModelTensors, loader: Loader, job: Mapping[str, Any]
) -> Row:
    """Most fields of ScriptSpec. Adds to the program's notes."""
    file = script_file()
    settings = to_json({key: value for key, value in job.items() if key != "name"})
    groups = [
        {key: value for key, value in group.items() if key != "params"}
        for group in program.optimizer.param_groups
    ]
    description: Row = {
        **tensors.describe(),
        "has_scheduler": program.scheduler is not None,
        "exports_best": program.exports_best,
        "is_endless": program.train_set.length is None,
        # A worker that restarts after its file was edited must not train on with other code.
        "settings": fingerprint([settings, groups, file and file.read_bytes()]),
    }
    for key, source in (("train_set", program.train_set), ("valid_set", program.valid_set)):
        if source is not None:
            found = loader.describe(source)
            description[key] = found.text
            program.notes += found.notes
    return description


def _check(program: Program, job: Any, loaders: int) -> None:
    refuse_unsupported(program.model, program.optimizer)
    if not isinstance(job, Mapping):
        raise Invalid(f"job is a {type(job).__name__}, but must be a dict of a job file's keys")
    if "script" in job:
        raise Invalid("script is not a key of a job")
    if not isinstance(loaders, int) or not 0 <= loaders <= MAX_LOADERS:
        raise Invalid(f"loaders is {loaders!r}, but must be a whole number up to {MAX_LOADERS}")
    if follows_metric(program.scheduler) and program.valid_set is None:
        raise Invalid(f"{type(program.scheduler).__name__} needs a validation set to follow")


def _refuse_anothers_result(folder: Path, settings: str, has_trained: bool) -> None:
    """A loop over settings that keeps to one folder would get its first model back each time."""
    if has_trained:
        _settings[folder] = settings
    elif _settings.get(folder, settings) != settings:
        raise Invalid(
            f"this script has finished a job in {folder} with other settings, and no step is left "
            "for these; give each job a folder of its own"
        )


def _validation_at(folder: Path, step: int) -> Row | None:
    """The scores of a checkpoint's own weights, if they were validated."""
    found = None
    with (folder / "history.jsonl").open("rb") as lines:
        for event in (json.loads(line) for line in lines if b'"validation"' in line):
            if event.pop("event") == "validation" and event["step"] == step:
                del event["time"]
                found = found if "averaged" in event else event
    return found


def run_program(
    program: Program, job: Mapping[str, Any], folder: PathLike | None, loaders: int
) -> Result:
    """The arguments and the exceptions are those of `fit`."""
    _check(program, job, loaders)
    with contextlib.ExitStack() as stack:

        def closed_later(resource: Any) -> Any:
            stack.callback(resource.close)
            return resource

        launch = closed_later(choose_launch(folder))
        if launch.wants_gpu:
            move_to_gpu(program.model, program.optimizer)
        if not program.model.training:
            program.model.train()
        tensors = ModelTensors(program.model, program.optimizer)
        sources = [source for source in (program.train_set, program.valid_set) if source]
        loader = closed_later(Loader(sources, loaders))
        description = _describe_script(program, tensors, loader, job)
        replica = closed_later(Replica(program, tensors, loader, launch.threads))
        description["lr"] = replica.rates.peak

        worker = {"name": launch.name, "node": socket.gethostname(), "version": _version()}
        worker |= describe_device(tensors.device)
        metrics = closed_later(WorkerMetrics(launch.metrics_address))
        metrics.describe(worker, lambda: held_bytes(tensors.device), gpu_bytes(tensors.device))
        engine = closed_later(ScriptEngine(replica, description, metrics))
        channel, worker["job_folder"] = launch.start(
            {**job, "script": description}, metrics.address
        )
        closed_later(channel)
        with Agent(channel, worker, lambda: program.activity) as agent:
            metrics.is_ready = lambda: agent.connected
            ended = serve(engine, agent, launch).job
        volume = agent.volume or ""
        run_folder = Path(volume, ended["folder"])
        _refuse_anothers_result(run_folder, description["settings"], engine.has_trained)
        engine.take_result(ended, volume)
    progress = ended["progress"]
    model_step = max(ended["export_source"]["checkpoints"], default=progress["step"])
    validation = progress.get("validation")
    if model_step != progress["step"] and not (validation or {}).get("averaged"):
        validation = _validation_at(run_folder, model_step)
    return Result(
        is_main=ended["export_source"]["worker"] == launch.name,
        step=progress["step"],
        model_step=model_step,
        loss=progress.get("loss"),
        validation=validation,
        folder=run_folder,
        details=ended,
    )

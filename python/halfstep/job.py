import json
import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from tqdm.auto import tqdm

from . import volume
from .errors import Error, Invalid, JobFailed, NotAllowed, Unreachable
from .rows import Row, event_row, row
from .rpc_channel import PathLike, RetryDeadline, RpcChannel

Settings = Mapping[str, Any]


def to_json(value: Any) -> str:
    def plain(odd: Any) -> Any:
        if isinstance(odd, os.PathLike):
            return os.fspath(odd)
        if hasattr(odd, "tolist"):  # NumPy's and PyTorch's numbers.
            return odd.tolist()
        if isinstance(odd, Mapping):
            return dict(odd)
        raise Invalid(f"a job cannot hold a {type(odd).__name__}")

    return json.dumps(value, default=plain, ensure_ascii=False)


def assignments(settings: Settings | None) -> list[str]:
    return [f"{key}={to_json(value)}" for key, value in (settings or {}).items()]


@dataclass(frozen=True)
class Status:
    """A job at one moment. `details` has all that `halfstep status --json` prints."""

    id: str
    name: str
    state: str
    reason: str
    step: int
    total_steps: int | None
    loss: float | None
    loss_scale: float | None
    checkpoints: list[int]
    folder: str
    owner: str
    details: Row = field(repr=False)

    @classmethod
    def of(cls, message: Any) -> "Status":
        job = row(message)
        progress = job.get("progress", {})
        return cls(
            id=job["id"],
            name=job["spec"].get("name", ""),
            state=job["state"],
            reason=job["reason"],
            step=progress.get("step", 0),
            total_steps=job["spec"].get("steps", progress.get("total_steps")),
            loss=progress.get("loss"),
            loss_scale=progress.get("loss_scale"),
            checkpoints=job["checkpoints"],
            folder=job["folder"],
            owner=job["owner"],
            details=job,
        )


class Job:
    """A job on a cluster. Methods that change it return once it has changed."""

    def __init__(self, channel: RpcChannel, job_id: str, found_as: str | None = None) -> None:
        self._channel, self.id, self._found_as = channel, job_id, found_as

    def __repr__(self) -> str:
        return f"<halfstep.Job {self.id} at {self._channel.address}>"

    def _call(self, name: str, **fields: Any) -> Any:
        fields.setdefault("job", self.id)
        return self._channel.call(f"JobService/{name}", **fields)

    def _reference(self) -> str:
        """What to end or remove it by. A name goes as it was given, since it may mean two jobs."""
        if self._found_as and self._call("GetJob", job=self._found_as).job.id == self.id:
            return self._found_as
        return f"id:{self.id}"

    def status(self) -> Status:
        return Status.of(self._call("GetJob").job)

    def _events(self, after: int) -> Iterator[Row]:
        while events := self._call("GetHistory", after_index=after).events:
            yield from map(event_row, events)
            after = events[-1].index
            if len(events) < 1000:  # A job that runs always has one more.
                break

    def history(self, event: str | None = None) -> list[Row]:
        """The lines of history.jsonl, or those of one kind, as `pandas.DataFrame` takes them."""
        if event is not None:
            events = self._channel.answer_type("JobService/GetHistory").fields_by_name["events"]
            kinds = [kind.name for kind in events.message_type.oneofs_by_name["kind"].fields]
            if event not in kinds:
                raise Invalid(f"{event!r} is no kind of event; choose from {', '.join(kinds)}")
        return [line for line in self._events(0) if event in (None, line["event"])]

    def logs(self) -> str:
        """What the coordinator and the workers have logged about the job."""
        return str(self._call("GetLogs").text)

    def _updates(self, after: int, timeout: float | None) -> Iterator[Any]:
        deadline = None if timeout is None else time.monotonic() + timeout
        retry = RetryDeadline()
        while True:
            left, heard = deadline and deadline - time.monotonic(), False
            try:
                for update in self._channel.read(
                    "JobService/WatchJob", left, job=self.id, after_index=after
                ):
                    retry.renew()
                    after, heard = update.events[-1].index if update.events else after, True
                    yield update
                return
            except NotAllowed:
                if not heard:  # Otherwise the file may have the next token.
                    raise
            except Unreachable as error:
                if deadline and (error.code == "DEADLINE_EXCEEDED" or time.monotonic() > deadline):
                    raise TimeoutError(f"{self.id} has not ended in {timeout} seconds") from None
                retry.wait(error)

    def watch(self, timeout: float | None = None) -> Iterator[Row]:
        """Its history from the start, and then as it happens, until the job ends."""
        for update in self._updates(0, timeout):
            yield from map(event_row, update.events)

    def wait(self, timeout: float | None = None, progress: bool = True) -> Status:
        """Until it has succeeded. Otherwise it raises JobFailed, or Invalid for a wrong job."""
        status = self.status()
        with tqdm(
            desc=self.id,
            total=status.total_steps,
            initial=status.step,
            unit="step",
            disable=not progress,
        ) as bar:
            for update in self._updates(status.details["history_size"], timeout):
                status = Status.of(update.job)
                bar.total = status.total_steps
                bar.update(status.step - bar.n)
                if status.state != "running":
                    bar.set_postfix_str(status.reason if status.state == "queued" else status.state)
                elif status.loss is not None:
                    bar.set_postfix_str(f"loss {status.loss:.3f}, scale {status.loss_scale:.10g}")
        if status.state == "succeeded":
            return status
        failure = Invalid if status.details["invalid"] else JobFailed
        raise failure(
            f"{self.id} {status.state} after step {status.step}: {status.reason}".rstrip(": ")
        )

    def _order(self, name: str, failure: str = "", **fields: Any) -> Status:
        before = self.status().details["history_size"]
        status, retry = Status.of(self._call(name, **fields).job), RetryDeadline()
        is_pending: dict[str, Callable[[Row], Any]] = {
            "CancelJob": lambda job: job["cancelling"],
            "PauseJob": lambda job: job.get("pending", {}).get("pause"),
            "CheckpointJob": lambda job: job.get("pending", {}).get("checkpoint"),
            "ExportJob": lambda job: job.get("pending", {}).get("export"),
            "UpdateJob": lambda job: "spec" in job.get("pending", {}) or job["state"] == "starting",
        }
        retry.renew()
        while is_pending[name](status.details):
            time.sleep(0.05)
            try:
                status = self.status()
                retry.renew()
            except Unreachable as error:
                retry.wait(error)
        for line in self._events(before):
            if line.get("kind") == failure or (
                line.get("state") == "failed" and name != "ExportJob"
            ):
                raise Error(line.get("message") or line["reason"])
        return status

    def pause(self) -> Status:
        """Checkpoints it, and frees its workers."""
        return self._order("PauseJob", "command_failed")

    def checkpoint(self) -> Status:
        return self._order("CheckpointJob", "checkpoint_failed")

    def cancel(self, now: bool = False) -> Status:
        """Checkpoints it first, unless `now`. On a full disk it waits for room."""
        return self._order("CancelJob", job=self._reference(), skip_checkpoint=now)

    def _amendment(self, settings: Settings | None) -> Any:
        return self._channel.call("JobService/ParseJob", overrides=assignments(settings)).amendment

    def set(self, settings: Settings) -> Status:
        """Changes dotted keys, as in {"optimizer.lr": 1e-4}."""
        return self._order("UpdateJob", "command_failed", amendment=self._amendment(settings))

    def resume(self, set: Settings | None = None, from_step: int | None = None) -> Status:
        """Queues a job that is paused or has ended."""
        return Status.of(
            self._call("ResumeJob", amendment=self._amendment(set), from_step=from_step).job
        )

    def download(
        self,
        folder: PathLike,
        progress: bool = True,
        *,
        step: int | None = None,
        best: bool = False,
    ) -> Path:
        """Fetches the model for `transformers`, with any PEFT adapter in adapter/.

        It has the weights as they are now, those of the checkpoint at `step`, or those that
        validated `best`. Returns the folder.
        """
        if best and step is not None:
            raise Invalid("step and best both choose the weights; give one")
        choice: Row = {"best": True} if best else {} if step is None else {"step": step}
        status = self.status()
        model = PurePosixPath(status.folder) / "model"
        names = [file["name"] for file in status.details.get("exported_files", [])]
        name = next((name for name in names if name.endswith(".safetensors")), "model.safetensors")
        weights = self._channel.call("VolumeService/StatFile", path=f"{model}/{name}")
        was_chosen = status.details.get("export_source", {}).get("is_chosen")
        if status.state != "succeeded" or not weights.HasField("file") or choice or was_chosen:
            before = status.details["history_size"]
            self._order("ExportJob", "export_failed", **choice)
            if all(line["event"] != "export" for line in self._events(before)):
                raise Error(f"{self.id} could not export: {self.status().reason}")
        target = Path(folder).expanduser().absolute()
        volume.download_model(self._channel, str(model), target, progress)
        if self.status().details.get("adapter_files"):
            adapter = str(model.with_name("adapter"))
            volume.download_model(self._channel, adapter, target / "adapter", progress)
        return target

    def delete(self) -> None:
        """Forgets a job that has ended, and removes its files from the volume."""
        self._call("DeleteJob", job=self._reference(), timeout=None)

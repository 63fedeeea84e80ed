import glob
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from . import volume
from .errors import Invalid
from .job import Job, Settings, Status, assignments, to_json
from .rows import Row, row
from .rpc_channel import PathLike, RpcChannel, default_address
from .volume import Transfer, on_volume


class Client:
    """The defaults are $HALFSTEP_COORDINATOR, $HALFSTEP_TOKEN_FILE and $HALFSTEP_CA_FILE."""

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        token_file: PathLike | None = None,
        ca_file: PathLike | None = None,
    ) -> None:
        self._channel = RpcChannel(
            address or default_address(),
            token,
            token_file or os.environ.get("HALFSTEP_TOKEN_FILE"),
            ca_file or os.environ.get("HALFSTEP_CA_FILE"),
        )

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._channel.close()

    def submit(
        self,
        job: Mapping[str, Any] | PathLike,
        set: Settings | None = None,
        idempotency_key: str = "",
    ) -> Job:
        """Queues a job file, or a dict with the same keys. `set` overrides dotted keys."""
        if isinstance(job, Mapping):
            text, name, start = to_json(job).encode(), "job", Path()
        else:
            path = Path(job).expanduser()
            with path.open("rb") as file:
                text, name, start = file.read(2 << 20), path.stem, path.parent
        parsed = self._channel.call(
            "JobService/ParseJob", text=text, overrides=assignments(set), default_name=name
        )
        for note in parsed.notes:
            warnings.warn(note, stacklevel=2)
        for pattern in (*parsed.spec.data.train, *parsed.spec.data.valid):
            here = [
                found
                for root in (start, Path())
                for found in glob.glob(os.path.join(glob.escape(str(root)), pattern))
            ]
            if here and not self._channel.call("VolumeService/FindData", pattern=pattern).found:
                raise Invalid(
                    f"{pattern} is on this machine, but not on the cluster's volume; "
                    f"put it there with client.upload({here[0]!r}, PATH), and give the job PATH"
                )
        submitted = self._channel.call(
            "JobService/SubmitJob", spec=parsed.spec, idempotency_key=idempotency_key
        )
        return Job(self._channel, submitted.job.id)

    def job(self, id_or_name: str) -> Job:
        found = self._channel.call("JobService/GetJob", job=id_or_name).job
        return Job(self._channel, found.id, id_or_name)

    def jobs(self, owner: str | None = None, state: str | None = None) -> list[Status]:
        """Newest first. `owner` and `state`, such as "running", leave the others out."""
        found: list[Status] = []
        token = ""
        while True:
            page = self._channel.call("JobService/ListJobs", page_token=token, owner=owner)
            found += map(Status.of, page.jobs)
            if not (token := page.next_page_token):
                return [job for job in found if state in (None, job.state)]

    def workers(self) -> list[Row]:
        return [row(worker) for worker in self._channel.call("JobService/ListWorkers").workers]

    def upload(self, source: PathLike, destination: str = "", progress: bool = True) -> Transfer:
        """Copies a file or a folder to that path on the volume, or into it if it ends in "/"."""
        return volume.upload(self._channel, source, on_volume(destination), progress)

    def download(self, source: str, destination: PathLike = ".", progress: bool = True) -> Transfer:
        """Copies a file or a folder from the volume to `destination`."""
        return volume.download(self._channel, on_volume(source), destination, progress)

    def files(self, path: str = "", recursive: bool = False) -> list[Row]:
        return [row(file) for file in volume.listing(self._channel, on_volume(path), recursive)]

    def remove(self, path: str, recursive: bool = False) -> None:
        self._channel.call(
            "VolumeService/RemoveFile", None, path=on_volume(path), recursive=recursive
        )

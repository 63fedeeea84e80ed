"""Files to and from the shared volume. Only what the other end lacks is sent."""

import hashlib
import itertools
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from tqdm.auto import tqdm

from .errors import Error, Invalid, Unreachable
from .rpc_channel import PathLike, RetryDeadline, RpcChannel

BLOCK_BYTES = 1 << 20
MAX_DEPTH = 32
# The files beside a model that `transformers` reads with it.
COMPANIONS = (
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)


@dataclass(frozen=True)
class Transfer:
    files: int
    bytes: int
    transferred_bytes: int


@dataclass(frozen=True)
class _Item:
    local: Path
    remote: str
    size: int
    sets_aside: bool = False  # A different file at `local` is renamed, and not replaced.


def on_volume(path: PathLike) -> str:
    return os.fspath(path).removeprefix("volume:").lstrip("/")


def _hash(path: Path, size: int) -> "hashlib._Hash":
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while size > 0 and (block := file.read(min(size, BLOCK_BYTES))):
            digest.update(block)
            size -= len(block)
    return digest


def _set_aside(path: Path) -> None:
    names = (path.with_name(f"{path.name}.{number}") for number in itertools.count(1))
    path.rename(next(name for name in names if not name.exists()))


def _is_halfsteps_weights(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return b'"producer":"halfstep"' in file.read(256)


def _walk(local: Path, remote: PurePosixPath, depth: int = 0) -> Iterator[_Item]:
    if local.is_file():
        yield _Item(local, str(remote), local.stat().st_size)
    elif not local.is_dir() or depth == MAX_DEPTH:
        raise Invalid(f"{local} is not a file or a folder, or is over {MAX_DEPTH} folders deep")
    else:
        for entry in sorted(local.iterdir()):
            if not entry.name.startswith("."):
                yield from _walk(entry, remote / entry.name, depth + 1)


class _Mover:
    def __init__(self, channel: RpcChannel, items: list[_Item], progress: bool) -> None:
        self.channel, self.items = channel, items
        self.total = sum(item.size for item in items)
        self.bar = tqdm(
            total=self.total, unit="B", unit_scale=True, delay=0.5, disable=not progress
        )
        self.retry = RetryDeadline(60)
        self.done = self.moved = 0

    def run(self, move: Callable[["_Mover", _Item], None]) -> Transfer:
        with self.bar:
            for item in self.items:
                self.retry.renew()
                while not self.attempt(move, item):
                    pass
                self.advance(item.size, 0)
                self.done += item.size
        return Transfer(len(self.items), self.total, self.moved)

    def attempt(self, move: Callable[["_Mover", _Item], None], item: _Item) -> bool:
        before = self.moved
        try:
            move(self, item)
        except Error as error:
            # The coordinator may take a moment to let go of an upload that broke.
            if not isinstance(error, Unreachable) and error.code not in ("ABORTED", "CANCELLED"):
                raise
            if self.moved > before and isinstance(error, Unreachable):
                self.retry.renew()
            self.retry.wait(error)
            return False
        return True

    def advance(self, offset: int, moved: int) -> None:
        self.moved += moved
        self.bar.update(self.done + offset - self.bar.n)

    def upload(self, item: _Item) -> None:
        there = self.channel.call(
            "VolumeService/StatFile", None, path=item.remote, upload_bytes=item.size
        )
        if there.sha256 and there.sha256 == _hash(item.local, item.size).hexdigest():
            return
        kept = _hash(item.local, there.arrived.size_bytes)
        resumes = kept.hexdigest() == there.arrived.sha256

        def messages() -> Iterator[dict[str, Any]]:
            digest = kept.copy() if resumes else hashlib.sha256()
            with item.local.open("rb") as file:
                offset = file.seek(there.arrived.size_bytes if resumes else 0)
                yield {"path": item.remote, "size_bytes": item.size, "offset": offset}
                while block := file.read(BLOCK_BYTES):
                    digest.update(block)
                    yield {"data": block}
                    self.advance(file.tell(), len(block))
            yield {"sha256": digest.hexdigest()}

        self.channel.write("VolumeService/UploadFile", messages)

    def download(self, item: _Item) -> None:
        # The name that the `halfstep` command uses, so that either resumes what the other began.
        name = hashlib.sha256(os.fsencode(item.local.name)).hexdigest()[:16]
        partial = item.local.with_name(f".halfstep-{name}.partial")
        is_there = item.local.is_file() and item.local.stat().st_size == item.size
        source = partial if partial.exists() or not is_there else item.local
        size = source.stat().st_size if source.exists() else 0
        digest = _hash(source, size) if size else hashlib.sha256()
        held = {"size_bytes": size, "sha256": digest.hexdigest()}
        messages = self.channel.read("VolumeService/DownloadFile", path=item.remote, held=held)
        message = next(messages)
        if source == item.local and message.sha256 == held["sha256"]:
            return
        item.local.parent.mkdir(parents=True, exist_ok=True)
        if message.offset > 0 and source == item.local:
            shutil.copyfile(source, partial)
        if message.offset != size:
            digest = _hash(partial, message.offset) if message.offset else hashlib.sha256()
        with partial.open("ab") as file:
            file.truncate(message.offset)
            while True:
                file.write(message.data)
                digest.update(message.data)
                self.advance(message.offset + len(message.data), len(message.data))
                if message.sha256:
                    break
                message = next(messages)
            file.flush()
            os.fsync(file.fileno())
        if digest.hexdigest() != message.sha256:
            partial.unlink()
            raise Error(f"{item.local} arrived with the wrong checksum", "DATA_LOSS")
        if item.sets_aside and item.local.exists():
            _set_aside(item.local)
        partial.replace(item.local)


def listing(channel: RpcChannel, path: str, recursive: bool) -> list[Any]:
    pages = channel.read("VolumeService/ListFiles", path=path, recursive=recursive)
    return [file for page in pages for file in page.files]


def upload(channel: RpcChannel, source: PathLike, destination: str, progress: bool) -> Transfer:
    local, remote = Path(source).expanduser(), PurePosixPath(destination)
    is_folder = channel.call("VolumeService/StatFile", path=destination).file.is_folder
    if destination.endswith("/") or not destination or (is_folder and local.is_file()):
        remote /= Path(os.path.abspath(local)).name
    return _Mover(channel, list(_walk(local, remote)), progress).run(_Mover.upload)


def download(channel: RpcChannel, source: str, destination: PathLike, progress: bool) -> Transfer:
    local, remote = Path(destination).expanduser(), PurePosixPath(source)
    files = listing(channel, source, recursive=True)
    is_file = [file.path for file in files] == [source]
    is_named = os.path.basename(destination) not in ("", ".", "..")
    if not is_named or (is_file and local.is_dir()):
        local /= remote.name
    items = []
    for file in files:
        below = PurePosixPath(file.path).relative_to(remote)
        if ".." in below.parts or not (local / below).is_relative_to(local):
            raise Error(f"the coordinator listed {file.path}, which is not in {source}")
        if not file.is_folder:
            items.append(_Item(local / below, file.path, file.size_bytes))
    return _Mover(channel, items, progress).run(_Mover.download)


def download_model(channel: RpcChannel, source: str, folder: Path, progress: bool) -> None:
    """Replaces weights that Halfstep wrote, and renames any other file that is in the way."""
    items = []
    for file in listing(channel, source, recursive=False):
        local = folder / PurePosixPath(file.path).name
        if not file.is_folder:
            items.append(_Item(local, file.path, file.size_bytes, not _is_halfsteps_weights(local)))
    config = folder / "config.json"
    earlier_config = config.read_bytes() if config.is_file() else None
    _Mover(channel, items, progress).run(_Mover.download)
    if earlier_config is not None and earlier_config != config.read_bytes():
        for name in set(COMPANIONS) - {item.local.name for item in items}:
            if (folder / name).exists():
                _set_aside(folder / name)

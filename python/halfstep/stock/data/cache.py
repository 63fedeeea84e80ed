"""The folder of token files that both engines share, as worker/data/cache_folder.h has it."""

import contextlib
import fcntl
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO

from ...errors import Invalid
from ..access import Access
from .token_file import TokenFile

DEFAULT_LIMIT_MIB = "20480"


def _folder(access: Access) -> Path:
    if chosen := os.environ.get("HALFSTEP_CACHE"):
        return Path(chosen)
    for variable, below in (("XDG_CACHE_HOME", "halfstep"), ("HOME", ".cache/halfstep")):
        if not access.confines and os.access(os.environ.get(variable, ""), os.W_OK):
            folder = Path(os.environ[variable], below)
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It holds private text.
            return folder
    return access.volume / "token-cache"


def _try_lock(file: IO[bytes], kind: int) -> bool:
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(file, kind | fcntl.LOCK_NB)
        return True
    return False


def _prune(folder: Path) -> None:
    """Beyond the limit, deletes the files that no job is using, the least recently used first."""
    if not (limit := os.environ.get("HALFSTEP_CACHE_LIMIT_MIB", DEFAULT_LIMIT_MIB)).isdigit():
        raise Invalid(f'HALFSTEP_CACHE_LIMIT_MIB is "{limit}", but must be a whole number')
    with contextlib.suppress(FileNotFoundError):  # Another worker is at it.
        files = {path: path.stat() for path in folder.glob("[0-9a-f]" * 16 + ".tokens")}
        excess = sum(info.st_size for info in files.values()) - (int(limit) << 20)
        for path in sorted(files, key=lambda path: files[path].st_atime):
            if excess <= 0:
                return
            with path.open("r+b") as file:
                if _try_lock(file, fcntl.LOCK_EX):
                    path.unlink()
                    excess -= files[path].st_size


def _load(path: Path, access: Access) -> TokenFile | None:
    try:
        tokens = TokenFile(path, access.progress.tick)
    except (Invalid, FileNotFoundError):
        return None
    _try_lock(tokens.source.file, fcntl.LOCK_SH)
    with contextlib.suppress(OSError):  # It may be another account's.
        os.utime(path, (time.time(), path.stat().st_mtime))
    return tokens


def open_cached(key: str, access: Access, make: Callable[[Path], None]) -> TokenFile:
    """Of the workers that lack the file `key`, one calls `make` for it and the others wait."""
    try:
        (folder := _folder(access)).mkdir(parents=True, exist_ok=True)
        path, lock_path = folder / f"{key}.tokens", folder / f"{key}.lock"
        while (tokens := _load(path, access)) is None:
            with lock_path.open("ab") as lock:
                while not _try_lock(lock, fcntl.LOCK_EX):
                    access.progress.tick()
                    time.sleep(0.02)
                if _load(path, access) is None:
                    make(path)
                lock_path.unlink(missing_ok=True)
        _prune(folder)
    except OSError as error:
        raise Invalid(
            f"{error}; set HALFSTEP_CACHE to a folder where the workers can keep tokenised text"
        ) from None
    return tokens

"""How exceptions become a task's error, and how a job's end becomes the script's."""

import errno
import sys
import traceback
from pathlib import Path
from types import TracebackType
from typing import NoReturn

from ..errors import Invalid, JobFailed
from .launch import PACKAGE, Outcome, say
from .rendezvous import Cancelled
from .session import Fields

# gRPC's status codes.
UNKNOWN, INVALID_ARGUMENT, RESOURCE_EXHAUSTED, ABORTED, UNAVAILABLE, DATA_LOSS = 2, 3, 8, 10, 14, 15
MAX_FRAMES = 5


class TaskError(Exception):
    """A task's failure that has a status code of its own, and no traceback worth showing."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "_STATUS_ALLOC_FAILED")
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError) and any(word in str(error) for word in words)
    )


def first_sentence(error: BaseException) -> str:
    return ". ".join(str(error).partition("\n")[0].split(". ")[:3]) or type(error).__name__


def _traceback_line(error: BaseException) -> str:
    """The exception with its innermost frames, among them the user's own, on one line."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if not Path(frame.filename).is_relative_to(PACKAGE)]
    own = [frame for frame in theirs[:-1] if "site-packages" not in frame.filename]
    shown = [*own, *(theirs or frames)[-1:]][-MAX_FRAMES:]
    places = "; ".join(
        f'File "{frame.filename}", line {frame.lineno}, in {frame.name}: {(frame.line or "")[:80]}'
        for frame in shown
    )
    text = " ".join(f"{type(error).__name__}: {error}".split())
    return f"{text[:500]}. Traceback (most recent call last): {places}"


def task_error(error: Exception) -> Fields:
    """The fields of a TaskError message."""
    if isinstance(error, TaskError):
        code, message = error.code, str(error)
    elif isinstance(error, Cancelled):
        code, message = UNAVAILABLE, str(error)
    elif isinstance(error, Invalid):
        code, message = INVALID_ARGUMENT, str(error)
    elif is_out_of_memory(error):
        code, message = RESOURCE_EXHAUSTED, first_sentence(error)
    elif getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT) or "os error 28" in str(error):
        code, message = RESOURCE_EXHAUSTED, f"the disk is full ({error})"
    else:
        code, message = UNKNOWN, _traceback_line(error)
    return {
        "code": code,
        "message": message.encode(errors="replace")[:1400].decode(errors="ignore"),
    }


def exit_with_2_if_invalid() -> None:
    """Makes an Invalid that nothing catches end the process as a wrong job ends `halfstep`."""
    earlier = sys.excepthook
    if earlier.__module__ == __name__:
        return

    def hook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not isinstance(error, Invalid) or hasattr(sys, "ps1"):
            earlier(kind, error, trace)
            return
        say(str(error))
        raise SystemExit(2)

    sys.excepthook = hook


def raise_for(outcome: Outcome, cause: Exception | None, is_supervised: bool) -> NoReturn:
    """Ends a script whose job has not succeeded. `cause` is what this worker's last task raised."""
    if cause is not None and outcome.kind == "failed":
        raise cause
    if is_supervised:  # `halfstep run` says why.
        raise SystemExit({"invalid": 2, "interrupted": 130}.get(outcome.kind, 1))
    if outcome.kind == "interrupted":
        say(outcome.message)
        raise SystemExit(130)
    raise (Invalid if outcome.kind == "invalid" else JobFailed)(outcome.message)

"""Downloads a model into the Hugging Face cache, for `halfstep run` and the like."""

import sys
import time
from pathlib import Path

from ..errors import Invalid
from .access import Access
from .hub import find_folder
from .progress import Progress


class _ShownProgress(Progress):
    """On a terminal, one line that is redrawn. Elsewhere, a line now and then."""

    _due = 0.0

    def say(self, note: str) -> None:
        if sys.stderr.isatty():
            print(f"\r{note}\x1b[K", end="", file=sys.stderr, flush=True)
        elif note and time.monotonic() > self._due:
            self._due = time.monotonic() + 5
            print(note, file=sys.stderr, flush=True)


def main() -> None:
    """The arguments are a name, a revision that may be empty, and "model" or "tokenizer"."""
    name, revision, part = sys.argv[1:]
    # The caller has found that the name is no folder, wherever this process happens to be.
    access = Access(volume=Path("/nonexistent"), progress=_ShownProgress())
    try:
        find_folder(name, access, revision, weights=part == "model")
    except Invalid as error:
        sys.exit(str(error))

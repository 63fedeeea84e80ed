"""What a job may read, download and run. The rules for paths are those of common/sandbox.h."""

import glob
import os
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import Invalid
from .progress import Progress


@dataclass(frozen=True)
class Access:
    """The coordinator says where paths lead. Only the worker's own flags grant anything more."""

    volume: Path = Path()
    roots: tuple[Path, ...] = ()  # With none, a job reads whatever the worker can.
    state_folder: Path | None = None
    owner: str = ""  # If there is one, other owners' parts of the volume are closed.
    allows_downloads: bool = False
    trusts_remote_code: bool = False
    progress: Progress = field(default_factory=Progress)

    @property
    def confines(self) -> bool:
        return bool(self.roots)

    def check_download(self, name: str) -> None:
        if self.confines and not self.allows_downloads:
            raise Invalid(
                f"{name} is neither on the volume nor in the Hugging Face cache, and this worker "
                "downloads nothing; start it with --allow-downloads, or use `halfstep cp`"
            )

    def _holds_anothers(self, real: Path) -> bool:
        users = self.volume / "users"
        closed = real.is_relative_to(users) or real.is_relative_to(self.volume / "token-cache")
        return users.is_relative_to(real) or (
            closed and not real.is_relative_to(users / self.owner)
        )

    def allows(self, path: Path) -> bool:
        """Under a root, hidden names are closed too: they are someone's keys and settings."""
        real = Path(os.path.realpath(path))
        if self.confines and self.state_folder and real.is_relative_to(self.state_folder):
            return False
        if self.owner and self._holds_anothers(real):
            return False
        below = [real.relative_to(root) for root in self.roots if real.is_relative_to(root)]
        return not self.confines or any(
            not any(part.startswith(".") for part in rest.parts) for rest in below
        )

    def locate(self, path: str | Path) -> Path:
        """Resolves a job's `path`, which need not exist."""
        if not self.allows(located := self.volume / path):
            roots = ", ".join(map(str, self.roots))
            raise Invalid(
                f"{path} is hidden, another owner's, "
                f"or outside the folders that jobs may use ({roots})"
            )
        return located

    def expand(self, pattern: str) -> list[Path]:
        """The sorted matches of a glob. A name that exists is taken as it is."""
        if (literal := self.locate(pattern)).exists():
            return [literal]
        if not set(pattern) & set("*?["):
            raise Invalid(f"there is no file or folder {literal}")
        start = next(folder for folder in literal.absolute().parents if folder.exists())
        matches = glob.glob(str(literal.absolute().relative_to(start)), root_dir=start)
        paths = [start / match for match in sorted(matches, key=os.fsencode)]
        # One answer for both, so that it tells nothing of what is outside.
        if not paths or not all(map(self.allows, paths)):
            outside = ", or one is outside the folders that jobs may use" * self.confines
            raise Invalid(f"no file matches {literal}{outside}")
        return paths

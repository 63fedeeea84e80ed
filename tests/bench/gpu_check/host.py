"""What a part needs of the machine that it runs on: the packed programs, and CUDA's libraries."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]


class CheckError(Exception):
    """The part ran, and found this wrong."""


class NotRunError(Exception):
    """The part cannot run on this machine, for this reason."""


def require(condition: bool, failure: str) -> None:
    if not condition:
        raise CheckError(failure)


def quote(output: str, max_lines: int = 60) -> str:
    """The end of a program's output, as a block of Markdown."""
    return "\n" + textwrap.indent("\n".join(output.splitlines()[-max_lines:]), "    ") + "\n"


def cuda_folders() -> list[Path]:
    """The places where a CUDA toolkit may be."""
    nvcc = shutil.which("nvcc")
    found = [os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).resolve().parents[1]]
    return [Path(folder) for folder in [*found, "/usr/local/cuda"] if folder]


def library_path(rehearse: bool) -> str:
    """A machine without CUDA's libraries or NCCL of its own has them in PyTorch's wheels."""
    if rehearse:
        return f"{ROOT}/packed:{ROOT}/virtual_gpu"
    toolkits = [folder / name for folder in cuda_folders() for name in ("lib64", "lib")]
    wheels = [path for root in sys.path for path in Path(root).glob("nvidia/*/lib")]
    folders = [ROOT / "packed", os.environ.get("LD_LIBRARY_PATH"), *toolkits, *wheels]
    return ":".join(str(folder) for folder in folders if folder)


def run(program: str, *arguments: object) -> str:
    """Returns what a packed program wrote to stdout, or fails with all that it wrote."""
    command = [str(ROOT / program), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    require(
        done.returncode == 0,
        f"{program} ended with status {done.returncode}:\n{quote(done.stdout + done.stderr)}",
    )
    return done.stdout


def json_lines(text: str) -> list[Any]:
    """Leaves out what libraries print between the lines, and a last line that is not whole yet."""
    return [json.loads(line) for line in text.split("\n")[:-1] if line.startswith("{")]


@dataclass(frozen=True)
class Card:
    """The first GPU. Its peaks are 0 if they are not known."""

    description: str
    gpus: int
    flops: float
    fp32_flops: float
    bytes_per_second: float

    @staticmethod
    def find() -> "Card":
        return Card(**json_lines(run("test_bin/gpu_bench", "--describe"))[0])


@dataclass(frozen=True)
class Setting:
    """What each part is given."""

    rehearse: bool
    scratch: Path  # An empty folder, which is removed afterwards.

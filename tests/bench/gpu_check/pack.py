"""Gathers the check in one folder, which refers to nothing outside itself, and archives it."""

import argparse
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
CHECKOUT = PACKAGE.parents[2]
NAME = "halfstep-gpu-check"
MAX_ARCHIVE_BYTES = 55 << 20
PROGRAMS = ["bin/halfstep", "bin/halfstep-coordinator", "bin/halfstep-worker"]
PROGRAMS += ["test_bin/cuda_test", "test_bin/gpu_bench"]
BENCHMARKS = ["timing.py", "pytorch_step.py", "script_runs.py", "script_step.py"]
# CUDA's libraries and the C library come from the machine that runs the check.
NOT_PACKED = re.compile(
    r"lib(halfstep_\w+|cuda|cudart|cublas|cublasLt|nccl|c|m|dl|rt|pthread|resolv)\.so"
)
LAUNCHER = """\
#!/bin/sh
exec python3 "$(dirname "$(readlink -f "$0")")/python" "$@"
"""


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def gather_binaries(build: Path, folder: Path) -> None:
    ours = [build / name for name in PROGRAMS] + sorted(build.glob("lib/halfstep/*.so"))
    for path in ours:
        copy(path, folder / path.relative_to(build))
    stand_ins = [
        path
        for path in build.glob("tests/virtual_gpu/lib/*.so.*")
        if re.fullmatch(r"\w+\.so\.\d+", path.name)
    ]
    for path in stand_ins:
        copy(path, folder / "virtual_gpu" / path.name)
    listed = subprocess.check_output(["ldd", *ours, *stand_ins], text=True)
    for name, path in dict(re.findall(r"(\S+) => (/.*) \(", listed)).items():
        if not NOT_PACKED.match(name):
            copy(Path(path), folder / "packed" / name)


def gather_quickstart(folder: Path) -> None:
    """The example's job file, with its text beside it."""
    job = (CHECKOUT / "examples/fortunes.yaml").read_text()
    system_folder = "/usr/share/games/fortunes/"
    for name in re.findall(system_folder + r"(\w+)", job):
        copy(Path(system_folder, name), folder / "quickstart" / name)
    copy(Path("/usr/share/doc/fortunes/copyright"), folder / "quickstart/copyright")
    (folder / "quickstart/fortunes.yaml").write_text(job.replace(system_folder, ""))


def gather(build: Path) -> Path:
    folder = build / NAME
    shutil.rmtree(folder, ignore_errors=True)
    gather_binaries(build, folder)
    gather_quickstart(folder)
    shutil.copytree(CHECKOUT / "tests/fixtures", folder / "fixtures")
    for path in [*PACKAGE.glob("*.py"), *map(PACKAGE.with_name, BENCHMARKS)]:
        copy(path, folder / "python" / path.relative_to(PACKAGE.parent))
    compiled = shutil.ignore_patterns("__pycache__")
    shutil.copytree(CHECKOUT / "python/halfstep", folder / "python/halfstep", ignore=compiled)
    (folder / "python/__main__.py").write_text("from gpu_check.main import main\n\nmain()\n")
    (folder / "gpu-check").write_text(LAUNCHER)
    (folder / "gpu-check").chmod(0o755)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help=f"the build folder, which gets {NAME}/")
    parser.add_argument("archive", type=Path, nargs="?", help="a .tar.gz to write as well")
    options = parser.parse_args()
    folder = gather(options.build)
    if options.archive is None:
        return
    options.archive.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(options.archive, "w:gz", compresslevel=6) as archive:
        archive.add(folder, NAME)
    size = options.archive.stat().st_size
    print(f"{options.archive} has {size / 2**20:.1f} MiB. Unpack it, and run {NAME}/gpu-check")
    if size >= MAX_ARCHIVE_BYTES:
        sys.exit(f"That is over the limit of {MAX_ARCHIVE_BYTES >> 20} MiB. Is it a debug build?")


if __name__ == "__main__":
    main()

"""Runs clang-tidy on the given sources, those of one target together.

Nearly all of its time goes into the libraries' headers, which a batch reads only once. A batch that
does not compile as one file, as when two sources use one private name, is halved until it does.
Sources that the build does not have, such as CUDA's in a build without it, are left out.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BUILD = Path("build").resolve()
BATCHES = BUILD / "lint/batches"


def flags_of(command: str) -> tuple[str, ...]:
    words = shlex.split(command)
    # In a batch, one source's local names would shadow another's private ones.
    return (*words[1 : words.index("-o")], "-Wno-shadow")


def group(sources: set[Path]) -> list[tuple[list[Path], tuple[str, ...]]]:
    groups: dict[tuple[str, tuple[str, ...]], list[Path]] = defaultdict(list)
    for entry in json.loads((BUILD / "compile_commands.json").read_text()):
        unit = Path(entry["file"])
        # CMake's unity build has files that only include the sources.
        joins = unit.parent.name == "Unity"
        names = re.findall(r'#include "(.*)"', unit.read_text()) if joins else [unit]
        target = re.findall(r"CMakeFiles/(\S+)\.dir/", entry["command"])[0]
        for source in sorted(sources & {Path(name).resolve() for name in names}):
            # Highway includes a kernel's source again for each instruction set, so it stays alone.
            alone = "HWY_TARGET_INCLUDE" in source.read_text()
            groups[str(source) if alone else target, flags_of(entry["command"])].append(source)
    return [(members, flags) for (_, flags), members in groups.items()]


def tidy(file: Path, flags: tuple[str, ...]) -> subprocess.CompletedProcess[str]:
    command = ["clang-tidy-19", "--quiet", str(file), "--", *flags]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def findings(sources: list[Path], flags: tuple[str, ...]) -> str:
    file = sources[0]
    if len(sources) > 1:
        file = BATCHES / "-".join(file.parts[-3:])
        file.write_text("".join(f'#include "{source}"  // NOLINT\n' for source in sources))
    result = tidy(file, flags)
    if len(sources) > 1 and "clang-diagnostic-error" in result.stdout:
        print(f"Splitting a batch: {result.stdout.splitlines()[0]}", flush=True)
        half = len(sources) // 2
        return findings(sources[:half], flags) + findings(sources[half:], flags)
    return (result.stdout or result.stderr or f"{file} failed\n") if result.returncode else ""


def main() -> int:
    BATCHES.mkdir(parents=True, exist_ok=True)
    batches = group({Path(name).resolve() for name in sys.argv[1:]})
    batches.sort(key=lambda batch: -len(batch[0]))
    failed = False
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for text in pool.map(lambda batch: findings(*batch), batches):
            print(text, end="", flush=True)
            failed |= bool(text)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

"""Includes run one way, as docs/developing.md says."""

import re

from harness import ROOT

# What each folder may include, beside itself and all that those may.
BELOW = {
    "common": [],
    "common/job": ["common", "halfstep/v1"],
    "common/process": ["common/job"],
    "kernels": ["common"],
    "kernels/cpu": ["kernels"],
    "kernels/cuda": ["kernels"],
    "client": ["common/process"],
    "coordinator/core": ["common/job"],
    "coordinator/server": ["coordinator/core", "common/process"],
    "worker/autograd": ["kernels"],
    "worker/nn": ["worker/autograd"],
    "worker/models": ["worker/nn"],
    "worker/text": ["common"],
    "worker/data": ["worker/text"],
    "worker/io": ["kernels", "common/job"],
    "worker/comm": ["kernels", "common/job"],
    "worker/train": ["worker/nn", "worker/data", "worker/io", "worker/comm"],
    "worker/generate": ["worker/train"],
    "worker/protocol": ["common/job"],
    "worker/runtime": ["worker/generate", "worker/models", "worker/protocol", "common/process"],
}
NAMES_BACK_ENDS = re.compile(r"worker/runtime/back_ends\.cc|worker/comm/nccl_.*")
IMPURE = re.compile(r"thread|mutex|future|fstream|unistd\.h|sys/.*|absl/time/clock\.h|grpcpp/.*")


def reach(folder):
    return {folder}.union(*map(reach, BELOW.get(folder, [])))


def includes(pattern):
    sources = [
        path
        for top in ("common", "kernels", "client", "coordinator", "worker")
        for path in (ROOT / top).rglob("*")
        if path.suffix in (".h", ".cc", ".cu", ".cuh")
    ]
    found = [
        (path.relative_to(ROOT), header)
        for path in sources
        for header in re.findall(pattern, path.read_text())
    ]
    assert len(found) > 100
    return found


def test_a_folder_includes_only_those_below_it():
    for path, header in includes(r'#include "(.*)"'):
        allowed = reach(str(path.parent))
        if NAMES_BACK_ENDS.fullmatch(str(path)):
            allowed |= {"kernels/cpu", "kernels/cuda"}
        assert header.rpartition("/")[0] in allowed, f"{path} includes {header}"


def test_cuda_stays_in_its_back_end_and_the_pure_folders_stay_pure():
    for path, header in includes(r"#include <(.*)>"):
        if re.match(r"cuda|cublas|nccl|nvtx", header):
            assert re.match(r"kernels/cuda/|worker/comm/nccl_", str(path)), (
                f"{path} includes {header}"
            )
        if str(path.parent) in ("coordinator/core", "worker/protocol"):
            assert not IMPURE.fullmatch(header), f"{path} includes {header}"

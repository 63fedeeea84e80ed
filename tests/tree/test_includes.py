"""Includes run one way, as docs/developing.md says."""

import re

from harness import ROOT

# What each folder may include, beside itself and all that those may.
BELOW = {
    "common": [],
    "common/spec": ["common", "halfstep/v1", "halfstep/store/v1", "halfstep/worker/v1"],
    "common/storage": ["common/spec"],
    "common/process": ["common/storage"],
    "common/report": ["common/storage"],
    "kernels": ["common"],
    "kernels/cpu": ["kernels"],
    "kernels/cuda": ["kernels"],
    "cli/render": ["common/process", "common/report"],
    "cli/rpc": ["cli/render"],
    "cli/local": ["cli/rpc", "coordinator/web"],
    "cli/commands": ["cli/local"],
    "cli": ["cli/commands"],
    "coordinator": ["common/storage"],
    "coordinator/training": ["coordinator"],
    "coordinator/job": ["coordinator/training"],
    "coordinator/cluster": ["coordinator/job"],
    "coordinator/store": ["coordinator/cluster", "common/process"],
    "coordinator/access": ["coordinator", "common/process"],
    "coordinator/archive": ["coordinator", "common/process"],
    "coordinator/web": ["coordinator/access", "coordinator/job", "common/report"],
    "coordinator/server": ["coordinator/store", "coordinator/archive", "coordinator/web"],
    "worker/tokenizer": ["common"],
    "worker/data": ["worker/tokenizer"],
    "worker/collectives": ["kernels", "common/spec"],
    "worker/agent": ["worker/collectives", "common/process"],
    "worker/engine/autograd": ["kernels"],
    "worker/engine/nn": ["worker/engine/autograd"],
    "worker/engine/models": ["worker/engine/nn"],
    "worker/engine/checkpoint": ["kernels", "common/storage"],
    "worker/engine/parameters": [
        "worker/engine/nn",
        "worker/engine/checkpoint",
        "worker/collectives",
    ],
    "worker/engine/pipeline": ["worker/engine/parameters", "worker/data"],
    "worker/engine/train": ["worker/engine/pipeline"],
    "worker/engine/generate": ["worker/engine/train"],
    "worker/engine": ["worker/engine/generate", "worker/engine/models", "worker/agent"],
    "worker/tools": ["worker/engine"],
    "worker": ["worker/tools"],
}
NAMES_BACK_ENDS = re.compile(r"worker/engine/back_ends\.cc|worker/collectives/nccl_.*")
PURE = re.compile(r"coordinator/(cluster/|job/|training/|effects).*|worker/agent/session.*")
IMPURE = re.compile(r"thread|mutex|future|fstream|unistd\.h|sys/.*|absl/time/clock\.h|grpcpp/.*")


def reach(folder):
    return {folder}.union(*map(reach, BELOW.get(folder, [])))


def includes(pattern):
    sources = [
        path
        for top in ("common", "kernels", "cli", "coordinator", "worker")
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
            assert re.match(r"kernels/cuda/|worker/collectives/nccl_", str(path)), (
                f"{path} includes {header}"
            )
        if PURE.fullmatch(str(path)):
            assert not IMPURE.fullmatch(header), f"{path} includes {header}"

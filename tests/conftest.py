import os
import random
import secrets
import shutil

import pytest
from harness import ROOT, Cluster, ScriptCluster, make_certificate, start

# Dropout is on, by GPT-2's defaults.
JOB = """\
name: rhyme
model:
  config: {model_type: gpt2, n_layer: 2, n_head: 2, n_embd: 32, n_positions: 16, vocab_size: 256}
data: {train: [train.txt], valid: [valid.txt]}
batch: {size: 6}
steps: 12
optimizer: {lr: 3e-3}
"""
WORDS = ["half", "step", "scale", "loss", "barrier", "verdict"]


@pytest.fixture(autouse=True)
def _no_real_gpu(monkeypatch):
    """These tests are of the CPU and the virtual GPU. scripts/gpu-check is for a real one."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(autouse=True)
def _own_token_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("HALFSTEP_CACHE", str(tmp_path_factory.mktemp("tokens")))


@pytest.fixture(autouse=True)
def _no_hub(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def worker_kind():
    return "native"


@pytest.fixture
def job(tmp_path, worker_kind, monkeypatch):
    choose = random.Random(0)
    for name, count in (("train.txt", 3000), ("valid.txt", 300)):
        (tmp_path / name).write_text(" ".join(choose.choices(WORDS, k=count)))
    if worker_kind == "script":
        if "HALFSTEP_PYTHON" not in os.environ:
            pytest.skip("needs PyTorch, which scripts/test --with-pytorch installs")
        monkeypatch.setenv("PYTHONPATH", str(ROOT / "python"))
        return shutil.copy(ROOT / "tests/pytorch/scripts/rhyme.py", tmp_path)
    (tmp_path / "job.yaml").write_text(JOB)
    return tmp_path / "job.yaml"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def background():
    """Starts `halfstep`, and ends it with the test."""
    processes = []

    def launch(*arguments, **options):
        processes.append(start("halfstep", *arguments, **options))
        return processes[-1]

    yield launch
    for process in processes:
        process.kill()
        process.communicate()


@pytest.fixture
def cluster(tmp_path, worker_kind):
    running = (ScriptCluster if worker_kind == "script" else Cluster)(tmp_path)
    yield running
    running.close()


def guard(tmp_path_factory, monkeypatch, *flags, owners=()):
    keys = tmp_path_factory.mktemp("secrets")
    make_certificate(keys)
    for holder in ("viewer", "submitter", "worker", *(f"submitter.{name}" for name in owners)):
        (keys / holder).write_text(secrets.token_hex(16) + "\n")
    monkeypatch.setenv("HALFSTEP_CA_FILE", str(keys / "tls.crt"))
    monkeypatch.setenv("HALFSTEP_TOKEN_FILE", str(keys / "submitter"))
    tls = ("--tls-cert", keys / "tls.crt", "--tls-key", keys / "tls.key")
    running = Cluster(tmp_path_factory.mktemp("volume"), *tls, "--token-dir", keys, *flags)
    running.keys = keys
    running.token = lambda holder: (keys / holder).read_text().strip()
    running.hire = lambda *flags: running.add_worker(
        "--device=cpu", f"--token-file={keys}/worker", *flags
    )
    monkeypatch.setenv("HALFSTEP_COORDINATOR", running.address)
    return running


@pytest.fixture
def guarded(tmp_path_factory, monkeypatch):
    """A cluster with TLS and tokens, whose volume has none of the test's files.

    The environment has a submitter's credentials, and `hire()` adds a worker.
    """
    running = guard(tmp_path_factory, monkeypatch)
    yield running
    running.close()


@pytest.fixture
def team(tmp_path_factory, monkeypatch, job):
    """As `guarded`, with the job's data, and the owners ana and bo. Bo has limits."""
    limits = ("--owner-workers=bo=2", "--owner-priority=bo=0")
    running = guard(tmp_path_factory, monkeypatch, *limits, owners=("ana", "bo"))
    running.acting_as = lambda name: ("--token-file", running.keys / f"submitter.{name}")
    for name in ("train.txt", "valid.txt"):
        shutil.copy(job.parent / name, running.volume)
    yield running
    running.close()

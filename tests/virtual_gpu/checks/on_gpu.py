"""What the tests of the shipped programs on the virtual GPU share."""

import pytest
from harness import BIN, halfstep, history, sets

# Heads of 32, so that attention runs on tensor cores.
SMALL = sets(model__config__n_head=1, model__config__n_layer=1, batch__size=4, data__valid="null")


@pytest.fixture
def virtual_gpu(monkeypatch):
    libraries = BIN.parent / "tests/virtual_gpu/lib"
    assert libraries.exists()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(libraries))


def train(job, name, device, *flags, status=0):
    folder = job.parent / name
    result = halfstep(
        "run", job, "--dir", folder, "--device", device, *SMALL, *flags, status=status
    )
    return folder, result


def column(folder, key):
    return [attempt[key] for attempt in history(folder, "attempt")]


def log(folder):
    return (folder / "logs/worker-0.log").read_text()

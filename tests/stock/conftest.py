"""Job files on the transformers engine: scripts/test --with-pytorch."""

import sys

import pytest
from pools import Pool

VARIABLES = {"HALFSTEP_PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(autouse=True)
def _this_python(monkeypatch):
    for name, value in VARIABLES.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def pool(tmp_path_factory):
    """A worker of each engine for all the tests, since Python takes seconds to start."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in VARIABLES.items():
            patch.setenv(name, value)
        patch.setenv("HALFSTEP_CACHE", str(cache := tmp_path_factory.mktemp("tokens")))
        patch.setenv("HF_HUB_OFFLINE", "1")
        running = Pool(tmp_path_factory.mktemp("volume"))
        running.cache = cache
        running.hire("native")
        running.hire("transformers")
    yield running
    running.close()

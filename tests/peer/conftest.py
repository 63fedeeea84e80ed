"""Real models from the Hugging Face hub, beside `transformers`: scripts/test --with-pytorch.

That tries two small models. HALFSTEP_ALL_MODELS=1, as in `scripts/soak models`, tries them all.
HALFSTEP_PEER_TEXT may name a folder with train.txt and valid.txt. The default is the manual.
"""

import os
from pathlib import Path

import pytest
from harness import ROOT
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

SMALL_MODELS = ["distilbert/distilgpt2", "EleutherAI/pythia-70m"]


@pytest.fixture(autouse=True)
def _patience(monkeypatch):
    monkeypatch.setenv("HALFSTEP_TEST_TIMEOUT", "3600")


@pytest.fixture
def _no_hub():
    """These tests do use it."""


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    if given := os.environ.get("HALFSTEP_PEER_TEXT"):
        return Path(given).resolve()
    folder = tmp_path_factory.mktemp("texts")
    manual = "".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md")))
    # FP16's error in a mean loss falls with the count of tokens.
    (folder / "valid.txt").write_text(manual[:16_000])
    (folder / "train.txt").write_text(manual[16_000:])
    return folder


@pytest.fixture
def name(request):
    """A model's, once it is in the cache."""
    if request.param not in SMALL_MODELS and not os.environ.get("HALFSTEP_ALL_MODELS"):
        pytest.skip("left to scripts/soak models")
    try:
        snapshot_download(
            request.param, allow_patterns=["*.json", "model.safetensors"], ignore_patterns="*/*"
        )
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        pytest.skip(f"{request.param} cannot be had: {error}")
    return request.param

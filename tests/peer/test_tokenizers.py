"""The ids of real tokenizers."""

import array
import random
import sys

import pytest
from harness import BIN, FIXTURES, ROOT, output_of
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

sys.path.append(str(FIXTURES))
from make_text import TEXTS

NAMES = [
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "EleutherAI/pythia-70m",
    "google-bert/bert-base-uncased",
    "facebook/bart-large-cnn",
]


@pytest.mark.parametrize("name", NAMES, indirect=True)
def test_the_ids_are_equal_on_prose_code_and_odd_characters(name, texts, tmp_path):
    choose = random.Random(0)
    letters = "".join(TEXTS)
    text = "".join(
        [
            *TEXTS,
            *choose.choices(letters, k=100_000),
            (texts / "train.txt").read_text(),
            *(p.read_text() for p in ROOT.glob("worker/*/*.cc")),
        ]
    )
    (tmp_path / "text").write_bytes(text.encode())
    file = hf_hub_download(name, "tokenizer.json")
    output_of(BIN.parent / "test_bin/tokenizer_bench", file, tmp_path / "text", tmp_path / "ids")
    expected = Tokenizer.from_file(file).encode(text, add_special_tokens=False).ids
    assert array.array("i", (tmp_path / "ids").read_bytes()) == array.array("i", expected)

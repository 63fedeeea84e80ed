"""Tokenising on one thread, beside Hugging Face's `tokenizers`; and one line without spaces."""

import argparse
import os
import random
import string
import subprocess
import tempfile
import time
from pathlib import Path

os.environ["RAYON_NUM_THREADS"] = "1"
from tokenizers import Tokenizer

PROGRAM = Path(__file__).resolve().parents[2] / "build/test_bin/tokenizer_bench"


def ours(tokenizer: Path, text: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text").write_text(text)
        return float(
            subprocess.check_output([PROGRAM, tokenizer, f"{folder}/text", f"{folder}/ids"])
        )


def theirs(tokenizer: Path, text: str) -> float:
    """The quicker of the whole text at once, and its lines without offsets."""
    seconds = []
    for parts in ([text], text.splitlines(keepends=True)):
        loaded, start = Tokenizer.from_file(str(tokenizer)), time.perf_counter()
        loaded.encode_batch_fast(parts, add_special_tokens=False)
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("tokenizers", type=Path, nargs="+", metavar="tokenizer.json")
    arguments = parser.parse_args()
    text = arguments.text.read_text()
    line = "".join(random.Random(0).choices(string.ascii_lowercase, k=10**7))
    for tokenizer in arguments.tokenizers:
        rounds = [(ours(tokenizer, text), theirs(tokenizer, text)) for _ in range(3)]
        own, peer = (min(side) for side in zip(*rounds, strict=True))
        short, long = (ours(tokenizer, line[:size]) for size in (10**6, 10**7))
        print(
            f"{tokenizer}: {len(text.encode()) / own / 1e6:.1f} MB/s,",
            f"{peer / own:.1f} times theirs;",
            f"a line of 1 MB takes {short:.2f} s, and of 10 MB {long:.2f} s",
        )


if __name__ == "__main__":
    main()

"""Times an FP16 step of a small BART against that of `transformers` in FP32, in turns.

The peer pads each batch. It is timed on shuffled batches, as Halfstep is, and on sorted ones.
"""

import argparse
import gzip
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
import transformers
from timing import HERE, time_halfstep
from tokenizers import Tokenizer
from torch.nn.utils.rnn import pad_sequence

BATCH = 128
CONFIG = {
    "d_model": 128, "encoder_layers": 4, "decoder_layers": 4, "encoder_attention_heads": 4,
    "decoder_attention_heads": 4, "encoder_ffn_dim": 256, "decoder_ffn_dim": 256,
    "max_position_embeddings": 128, "dropout": 0.1, "activation_function": "relu",
}  # fmt: skip
Pair = tuple[torch.Tensor, torch.Tensor]


def encode(tokenizer: Tokenizer, path: Path) -> list[torch.Tensor]:
    content = path.read_bytes()
    text = (gzip.decompress(content) if path.suffix == ".gz" else content).decode()
    lines = tokenizer.encode_batch_fast(text.splitlines(), add_special_tokens=False)
    return [torch.tensor([*line.ids[:127], 2]) for line in lines]


def time_peer(vocabulary: int, pairs: list[Pair], seconds: float) -> float:
    config = transformers.BartConfig.from_dict({"vocab_size": vocabulary, **CONFIG})
    model = transformers.BartForConditionalGeneration(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    times: list[float] = []
    starts = random.Random(0)
    while len(times) < 4 or sum(times[1:]) < seconds:
        first = starts.randrange(len(pairs) - BATCH)
        sources, targets = map(list, zip(*pairs[first : first + BATCH], strict=True))
        source, labels = pad_sequence(sources, True, 1), pad_sequence(targets, True, -100)
        start = time.perf_counter()
        shifted = model.prepare_decoder_input_ids_from_labels(labels)
        hidden = model.model(source, source != 1, shifted, use_cache=False).last_hidden_state
        logits = model.lm_head(hidden[labels >= 0])
        torch.nn.functional.cross_entropy(
            logits, labels[labels >= 0], label_smoothing=0.1
        ).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("sources", "targets", "tokenizer"):
        parser.add_argument(name, type=lambda path: Path(path).resolve())
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=6, help="of steps in each turn")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    tokenizer = Tokenizer.from_file(str(options.tokenizer))
    vocabulary = tokenizer.get_vocab_size()
    shuffled = list(
        zip(encode(tokenizer, options.sources), encode(tokenizer, options.targets), strict=True)
    )
    random.Random(0).shuffle(shuffled)
    bucketed = sorted(shuffled, key=lambda pair: (len(pair[1]), len(pair[0])))
    job = {
        "model": {"config": {"model_type": "bart", "vocab_size": vocabulary, **CONFIG}},
        "data": {
            "train": options.sources,
            "train_targets": options.targets,
            "tokenizer": options.tokenizer,
        },
        "batch": {"size": BATCH},
        "steps": 10**9,
        "label_smoothing": 0.1,
    }
    turns = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "job.json").write_text(json.dumps(job, default=str))
        for _ in range(3):
            flags = ("--device=cpu", f"--threads={options.threads}")
            ours = time_halfstep(
                HERE.parents[1] / "build", Path(folder, "job.json"), options.seconds, *flags
            )
            peers = (
                time_peer(vocabulary, pairs, options.seconds) for pairs in (shuffled, bucketed)
            )
            turns.append((ours.median, *peers))
    own, *others = map(min, zip(*turns, strict=True))
    print(f"Halfstep: {1000 * own:.0f} ms a step")
    for name, seconds in zip(("shuffled", "sorted by length"), others, strict=True):
        print(f"PyTorch, {name}: {1000 * seconds:.0f} ms, {seconds / own:.2f} times as long")


if __name__ == "__main__":
    main()

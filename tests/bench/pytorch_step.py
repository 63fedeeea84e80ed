"""The peer: one GPT-2 training step in PyTorch, written for speed.

usage: pytorch_step.py JOB.json THREADS [--compile] [--bf16] [--cuda]
It is in FP32, or else in BF16 autocast. On a GPU the vocabulary is padded.
For each line of input it takes steps for so many seconds, and prints their times and the process's
peak memory as JSON.
"""

import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

Weights = dict[str, torch.Tensor]


def make_weights(config: dict[str, Any]) -> Weights:
    width = config["n_embd"]
    weights = {
        "tokens": torch.randn(config["vocab_size"], width) * 0.02,
        "positions": torch.randn(config["n_positions"], width) * 0.02,
        "last.gain": torch.ones(width),
        "last.bias": torch.zeros(width),
    }
    for layer in range(config["n_layer"]):
        for name, outputs, inputs in (("qkv", 3, 1), ("mix", 1, 1), ("up", 4, 1), ("down", 1, 4)):
            weights[f"{layer}.{name}.weight"] = torch.randn(outputs * width, inputs * width) * 0.02
            weights[f"{layer}.{name}.bias"] = torch.zeros(outputs * width)
        for name in ("first", "second"):
            weights[f"{layer}.{name}.gain"] = torch.ones(width)
            weights[f"{layer}.{name}.bias"] = torch.zeros(width)
    return {name: tensor.requires_grad_() for name, tensor in weights.items()}


def mean_loss(config: dict[str, Any], weights: Weights, text: torch.Tensor) -> torch.Tensor:
    def linear(name: str, x: torch.Tensor) -> torch.Tensor:
        return functional.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(name: str, x: torch.Tensor) -> torch.Tensor:
        gain = weights[f"{name}.gain"]
        return functional.layer_norm(x, gain.shape, gain, weights[f"{name}.bias"])

    x = functional.embedding(text[:, :-1], weights["tokens"]) + weights["positions"]
    for layer in range(config["n_layer"]):
        packed = linear(f"{layer}.qkv", norm(f"{layer}.first", x))
        heads = packed.view(*x.shape[:2], 3 * config["n_head"], -1).transpose(1, 2).chunk(3, dim=1)
        attended = functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + linear(f"{layer}.mix", attended.transpose(1, 2).reshape(x.shape))
        inner = linear(f"{layer}.up", norm(f"{layer}.second", x))
        x = x + linear(f"{layer}.down", functional.gelu(inner, approximate="tanh"))
    logits = norm("last", x) @ weights["tokens"].T
    return functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())


def main() -> None:
    job = json.loads(Path(sys.argv[1]).read_text())
    torch.set_num_threads(int(sys.argv[2]))
    config = job["model"]["config"]
    cuda = "--cuda" in sys.argv
    if cuda:
        torch.set_default_device("cuda")
        config["vocab_size"] = -(-config["vocab_size"] // 64) * 64
    weights = make_weights(config)
    optimizer = torch.optim.AdamW(weights.values(), lr=job["optimizer"]["lr"], fused=True)
    loss_of = torch.compile(mean_loss) if "--compile" in sys.argv else mean_loss

    def step() -> float:
        text = torch.randint(256, (job["batch"]["size"], config["n_positions"] + 1))
        start = time.perf_counter()
        for part in text.split(job["batch"]["micro_size"] or len(text)):
            with torch.autocast(
                "cuda" if cuda else "cpu", torch.bfloat16, enabled="--bf16" in sys.argv
            ):
                loss = loss_of(config, weights, part)
            (loss * len(part) / len(text)).backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if cuda:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    step()  # It compiles, and makes the moments.
    for line in sys.stdin:
        times: list[float] = []
        while len(times) < 3 or sum(times) < float(line):
            times.append(step())
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        print(json.dumps({"seconds": times, "peak_bytes": peak_bytes}), flush=True)


if __name__ == "__main__":
    main()

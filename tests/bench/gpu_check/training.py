"""The parts that train whole jobs on one GPU, with the settings that users get by default."""

import importlib.util
import json
import math
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from timing import Shape, pytorch, time_halfstep, write_job

from gpu_check.host import ROOT, Card, CheckError, NotRunError, Setting, json_lines, require, run

LLM_C_TOKENS_PER_SECOND = 468_000
TIMED_SECONDS = 8
# On a CPU the quickstart's job ends at a validation loss of 1.79.
QUICKSTART_MAX_LOSS = 2.0

GPT2 = Shape(layers=12, heads=12, width=768, length=1024, batch=512, vocabulary=50257)
SMOLLM2 = Shape(layers=30, heads=9, width=576, length=2048, batch=64, vocabulary=49152)
REHEARSED = Shape(layers=1, heads=3, width=24, length=8, batch=2, vocabulary=256)


def quickstart(setting: Setting) -> None:
    folder = setting.scratch / "run"
    settings = []
    if setting.rehearse:
        valid = setting.scratch / "valid"
        valid.write_bytes((ROOT / "quickstart/wisdom").read_bytes()[:100])
        settings = ["steps=6", "schedule.warmup_steps=1", "optimizer.lr=1e-2", "batch.size=2"]
        settings += ["model.config.n_layer=1", "model.config.n_embd=32", "model.config.n_head=1"]
        settings += ["model.config.n_positions=32", f"data.valid={valid}", "sample.tokens=2"]
    job = ROOT / "quickstart/fortunes.yaml"
    flags = [f"--set={one}" for one in settings]
    output = run("bin/halfstep", "run", job, "--dir", folder, "--device=cuda", "--json", *flags)
    events: dict[str, list[Any]] = {}
    for event in json_lines(output):
        events.setdefault(event["event"], []).append(event)
    attempts = events["attempt"]
    loss = events["validation"][-1]["loss"]
    seconds = attempts[-1]["time"] - attempts[0]["time"]
    print(f"{attempts[-1]['step']} steps in {len(attempts)} attempts took {seconds:.1f} s.")
    print(f"The loss began at {attempts[0]['loss']:.3f}, and validation ended at {loss:.3f}.")
    print(f"It wrote: {json.dumps(events['sample'][-1]['answers'])}")
    for warning in events.get("warning", []):
        print(f"\nWarning: {warning['message']}")
    limit = math.log(256) - 0.2 if setting.rehearse else QUICKSTART_MAX_LOSS
    require(loss < limit, f"the validation loss should be under {limit:.2f}")


@dataclass(frozen=True)
class Timed:
    shape: Shape
    job: Path
    block_weights: int  # In one block's matrices.

    def flops_per_token(self) -> int:
        """As llm.c counts: 6 for each weight, and the attention scores that are not masked."""
        shape = self.shape
        weights = shape.layers * self.block_weights + shape.vocabulary * shape.width
        return 6 * weights + 6 * shape.layers * shape.width * shape.length

    def tokens_per_second(self, step_seconds: float) -> float:
        return self.shape.batch * self.shape.length / step_seconds


def time_job(timed: Timed, setting: Setting) -> None:
    card = Card.find()
    print(f"{timed.shape}, in FP16, on {card.description}.\n")
    measured = time_halfstep(
        ROOT, timed.job, 0 if setting.rehearse else TIMED_SECONDS, "--device=cuda"
    )
    speed = timed.tokens_per_second(measured.median)
    print(f"- {speed:,.0f} tokens a second, by the median of {len(measured.seconds)} steps")
    if card.flops:
        share = speed * timed.flops_per_token() / card.flops
        print(f"- {share:.1%} MFU, of {card.flops / 1e12:.4g} TFLOP/s")
    first, last = measured.losses[0], measured.losses[-1]
    print(f"- The loss went from {first:.3f} to {last:.3f}")
    for warning in measured.warnings:
        print(f"- Warning: {warning}")
    require(last < first, "the loss did not fall")


def gpt2_job(setting: Setting, micro_size: int | None = None) -> Timed:
    shape = REHEARSED if setting.rehearse else GPT2
    return Timed(shape, write_job(shape, setting.scratch, micro_size), 12 * shape.width**2)


def gpt2(setting: Setting) -> None:
    time_job(gpt2_job(setting), setting)
    print(f"\nThe mark to beat is llm.c's {LLM_C_TOKENS_PER_SECOND:,} on an H100.")


def smollm2(setting: Setting) -> None:
    shape = REHEARSED if setting.rehearse else SMOLLM2
    inner = shape.width * 8 // 3
    path = write_job(shape, setting.scratch)
    job = json.loads(path.read_text())
    job["model"]["config"] = {
        "model_type": "llama", "num_hidden_layers": shape.layers, "hidden_size": shape.width,
        "intermediate_size": inner, "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.heads // 3, "vocab_size": shape.vocabulary,
        "max_position_embeddings": 8192, "rope_theta": 100000, "rms_norm_eps": 1e-5,
        "initializer_range": 1 / 24, "tie_word_embeddings": True,
    }  # fmt: skip
    job["data"] = {"train": [str(ROOT / "quickstart/cookie")], "sequence_length": shape.length}
    job["optimizer"] = {"lr": 1e-2 if setting.rehearse else 3e-4}
    path.write_text(json.dumps(job))
    attention = 2 * shape.width * (shape.width + shape.width // 3)
    time_job(Timed(shape, path, attention + 3 * shape.width * inner), setting)


def peer(setting: Setting) -> None:
    if importlib.util.find_spec("torch") is None:
        raise NotRunError("this python3 has no PyTorch")
    # PyTorch has no default, so it gets the larger passes that suit it on a card of 40 GB or more.
    timed = gpt2_job(setting, micro_size=32)
    device = [] if setting.rehearse else ["--cuda"]
    print(f"{timed.shape}, in BF16 autocast, on the {'GPU' if device else 'CPU'}.\n")
    modes = {"eager": []} if setting.rehearse else {"eager": [], "torch.compile": ["--compile"]}
    for name, flags in modes.items():
        try:
            with pytorch(timed.job, min(4, os.cpu_count() or 1), "--bf16", *device, *flags) as turn:
                seconds = turn(0 if setting.rehearse else TIMED_SECONDS / 2).median
        except (subprocess.CalledProcessError, BrokenPipeError) as error:
            raise CheckError(f"PyTorch failed in {name} mode; its own error is above") from error
        print(f"- {name}: {timed.tokens_per_second(seconds):,.0f} tokens a second")

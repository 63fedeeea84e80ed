"""Times chat tuning on both engines against TRL's SFTTrainer, in turns.

All fine-tune one model on the same batches: the peer gets the ids that `halfstep preview` shows, in
that order. Their last losses are printed to show it. None recomputes activations.
"""

import argparse
import itertools
import json
import multiprocessing
import random
import re
import resource
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl
from timing import HERE, Measurement, processor, time_halfstep

BUILD, BATCH, RATE = HERE.parents[1] / "build", 4, 1e-4
OURS = [("native", "bf16"), ("native", "fp16"), ("native", "fp16_lean"), ("transformers", "bf16")]
# The type of the peer's weights, and whether it compiles. It always has BF16 autocast.
PEERS = {
    "TRL, FP32 weights": (torch.float32, False),
    "TRL, BF16 weights": (torch.bfloat16, False),
    "TRL, BF16 weights, compiled": (torch.bfloat16, True),
}


def write_chats(path: Path) -> None:
    """Paragraphs of the manual, each as the answer to another."""
    manual = "".join(page.read_text() for page in sorted(HERE.parents[1].glob("docs/*.md")))
    texts = [text for text in re.split(r"\n\n+", manual) if 100 < len(text) < 400]
    random.Random(0).shuffle(texts)
    chats = (
        [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        for question, answer in itertools.pairwise(texts)
    )
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


def first_samples(job: Path, count: int) -> list[dict[str, list[int]]]:
    command = [str(BUILD / "bin/halfstep"), "preview", str(job), f"--samples={count}", "--json"]
    return [
        {
            "input_ids": [token for run in runs for token in run["ids"]],
            "labels": [token if run["predicted"] else -100 for run in runs for token in run["ids"]],
        }
        for runs in (
            one["runs"] for one in json.loads(subprocess.check_output(command))["sequences"]
        )
    ]


class Clock(transformers.TrainerCallback):  # type: ignore[misc]
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.ends.append(time.perf_counter())


def time_peer(options: argparse.Namespace, samples: Any, mode: str, lora: bool) -> Measurement:
    """Times each step but the first. It needs a process of its own, for its peak memory."""
    torch.set_num_threads(options.threads)
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    dtype, compiles = PEERS[mode]
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    adapters = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear") if lora else None
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.SFTConfig(
            folder, per_device_train_batch_size=BATCH, num_train_epochs=1, learning_rate=RATE,
            lr_scheduler_type="constant", train_sampling_strategy="sequential", use_cpu=True,
            bf16=True, torch_compile=compiles, activation_checkpointing=False, logging_steps=1,
            save_strategy="no", report_to="none", disable_tqdm=True,
        )  # fmt: skip
        data, clock = datasets.Dataset.from_list(samples), Clock()
        trainer = trl.SFTTrainer(
            model, settings, train_dataset=data, peft_config=adapters, callbacks=[clock]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return Measurement(
        [b - a for a, b in itertools.pairwise(clock.ends)],
        1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        losses=[trainer.state.log_history[-2]["loss"]],
    )


def race(job: Path, samples: Any, lora: bool, options: argparse.Namespace) -> None:
    """Prints a row for each system."""
    turns: dict[str, list[Measurement]] = {}
    flags = ["--device=cpu", f"--threads={options.threads}", *["--set=model.lora.rank=8"] * lora]
    for _ in range(options.turns):
        for engine, recipe in OURS:
            choice = [f"--set=engine={engine}", f"--set=precision.recipe={recipe}"]
            turns.setdefault(f"Halfstep, `{engine}`, `{recipe}`", []).append(
                time_halfstep(BUILD, job, 0, *flags, *choice, least_steps=options.steps)
            )
        for mode, (_dtype, compiles) in PEERS.items():
            if options.compile or not compiles:
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    turn = pool.apply(time_peer, (options, samples, mode, lora))
                turns.setdefault(mode, []).append(turn)
    # Each batch counts with its fastest turn. The median leaves out one that compiles again.
    seconds = {
        name: statistics.median(map(min, zip(*(turn.seconds for turn in own), strict=True)))
        for name, own in turns.items()
    }
    peaks = {name: max(turn.peak_bytes for turn in own) for name, own in turns.items()}
    fastest = min((name for name in turns if name in PEERS), key=seconds.__getitem__)
    for name, own in turns.items():
        print(
            f"| {'LoRA' if lora else 'All'} | {name} | {1000 * seconds[name]:,.0f} | "
            f"{seconds[fastest] / seconds[name]:.2f} | {peaks[name] >> 20:,} | "
            f"{peaks[name] / peaks[fastest]:.2f} | {own[-1].losses[-1]:.2f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--steps", type=int, default=4, help="that are timed in each turn, up to 24"
    )
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--compile", action="store_true", help="also time TRL under torch.compile")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_chats(Path(folder, "chats.jsonl"))
        (job := Path(folder, "job.json")).write_text(
            json.dumps(
                {
                    "model": {"pretrained": options.model},
                    "data": {"train": "chats.jsonl"},
                    "batch": {"size": BATCH, "micro_size": BATCH},
                    "optimizer": {"lr": RATE, "weight_decay": 0},
                    "steps": 10**9,
                }
            )
        )
        samples = first_samples(job, BATCH * (options.steps + 1))
        print(f"On {processor()}. Ratios are to TRL's fastest.\n")
        print("| Trains | System | Step, ms | Speed | Peak MiB | Memory | Last loss |")
        print("|---" * 7 + "|")
        for lora in (False, True):
            race(job, samples, lora, options)


if __name__ == "__main__":
    main()

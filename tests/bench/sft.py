"""Times steps of the transformers engine against those of TRL's SFTTrainer, in turns.

Both fine-tune one model on the same batches: the peer gets the ids that `halfstep preview` shows,
in that order. Their last losses are printed to show it. Neither recomputes activations.
"""

import argparse
import itertools
import json
import random
import re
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
from timing import HERE, time_halfstep

BUILD, BATCH, RATE = HERE.parents[1] / "build", 4, 1e-4
CASES = [("fp32", False), ("bf16", False), ("fp32", True), ("bf16", True)]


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


def time_peer(name: str, samples: Any, recipe: str, lora: bool) -> tuple[list[float], float]:
    """Returns the seconds of each step but the first, and the last loss."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    adapters = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear") if lora else None
    with tempfile.TemporaryDirectory() as folder:
        settings = trl.SFTConfig(
            folder, per_device_train_batch_size=BATCH, num_train_epochs=1, learning_rate=RATE,
            lr_scheduler_type="constant", train_sampling_strategy="sequential", use_cpu=True,
            bf16=recipe == "bf16", activation_checkpointing=False, logging_steps=1,
            save_strategy="no", report_to="none", disable_tqdm=True,
        )  # fmt: skip
        data, clock = datasets.Dataset.from_list(samples), Clock()
        trainer = trl.SFTTrainer(
            model, settings, train_dataset=data, peft_config=adapters, callbacks=[clock]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [b - a for a, b in itertools.pairwise(clock.ends)], trainer.state.log_history[-2]["loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument(
        "--steps", type=int, default=4, help="that are timed in each turn, up to 24"
    )
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        write_chats(Path(folder, "chats.jsonl"))
        (job := Path(folder, "job.json")).write_text(
            json.dumps(
                {
                    "engine": "transformers",
                    "model": {"pretrained": options.model},
                    "data": {"train": "chats.jsonl"},
                    "batch": {"size": BATCH, "micro_size": BATCH},
                    "optimizer": {"lr": RATE, "weight_decay": 0},
                    "steps": 10**9,
                }
            )
        )
        samples = first_samples(job, BATCH * (options.steps + 1))
        print(
            "| Trains | Recipe | Halfstep, ms | TRL, ms | Ratio | Last losses |\n"
            + "|---" * 6
            + "|"
        )
        for recipe, lora in CASES:
            flags = [f"--threads={options.threads}", f"--set=precision.recipe={recipe}"]
            flags += ["--device=cpu", *["--set=model.lora.rank=8"] * lora]
            ours, theirs = [], []
            for _ in range(options.turns):
                own = time_halfstep(BUILD, job, 0, *flags, least_steps=options.steps)
                seconds, loss = time_peer(options.model, samples, recipe, lora)
                ours.append(own.seconds)
                theirs.append(seconds)
            # Each batch counts with its fastest turn.
            a, b = (sum(map(min, zip(*t, strict=True))) / options.steps for t in (ours, theirs))
            print(
                f"| {'LoRA' if lora else 'All'} | {recipe} | {1000 * a:.0f} | {1000 * b:.0f} | "
                f"{a / b:.2f} | {own.losses[-1]:.4f}, {loss:.4f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()

"""Tunes SmolLM2 with LoRA and TRL's SFTTrainer, to explain the keys of Halfstep's job file.

usage: python examples/sft_lora.py [CHATS.jsonl]     A file has "messages" on each line.
   or: halfstep run examples/sft_lora.py --dir runs/sft --workers 2
"""

import re
import sys
from pathlib import Path

import torch
from datasets import Dataset
from halfstep.transformers import adopt
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer


def chats_from_manual() -> Dataset:
    page = (Path(__file__).parents[1] / "docs/job-file.md").read_text("utf-8")
    chats = [
        [
            {"role": "user", "content": f"What is {key} for?"},
            {"role": "assistant", "content": meaning},
        ]
        for key, meaning in re.findall(r"^\| (`.*?) \|.*\| (.{20,}) \|$", page, re.MULTILINE)
    ]
    return Dataset.from_dict({"messages": chats})


chats = Dataset.from_json(sys.argv[1]) if sys.argv[1:] else chats_from_manual()
sets = chats.train_test_split(0.15, seed=0)

trainer = SFTTrainer(
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    SFTConfig(
        output_dir="runs/sft",
        max_steps=20,
        per_device_train_batch_size=4,
        max_length=96,
        learning_rate=1e-3,
        bf16=torch.cuda.is_available(),
        logging_steps=5,
        eval_strategy="steps",
        eval_steps=10,
        eval_on_start=True,
    ),
    train_dataset=sets["train"],
    eval_dataset=sets["test"],
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
)
adopt(trainer).train()  # In place of trainer.train()

"""Fine-tunes DistilGPT2 on the lines of a text, with the Hugging Face Trainer.

usage: python examples/trainer_gpt2.py [FILE]...     By default it reads Halfstep's manual.
   or: halfstep run examples/trainer_gpt2.py --dir runs/gpt2 --workers 2
"""

import sys
from pathlib import Path

import torch
import transformers
from halfstep.transformers import adopt

NAME = "distilbert/distilgpt2"

tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
tokenizer.pad_token = tokenizer.eos_token
files = [*map(Path, sys.argv[1:])] or sorted(Path(__file__).parents[1].glob("docs/*.md"))
lines = [line for file in files for line in file.read_text("utf-8-sig").splitlines()]
samples = [tokenizer(line, truncation=True, max_length=32) for line in lines if len(line) > 60]

trainer = transformers.Trainer(
    transformers.AutoModelForCausalLM.from_pretrained(NAME),
    transformers.TrainingArguments(
        output_dir="runs/gpt2",
        max_steps=20,
        learning_rate=1e-4,
        fp16=torch.cuda.is_available(),
        logging_steps=5,
        eval_strategy="steps",
        eval_steps=10,
        eval_on_start=True,
    ),
    transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
    train_dataset=[sample for i, sample in enumerate(samples) if i % 40],
    eval_dataset=samples[::40],
    processing_class=tokenizer,
)
adopt(trainer).train()  # In place of trainer.train()

"""Small Trainers of each kind, with no dropout and no download.

As a script: trainers.py KIND FOLDER [ARGUMENTS AS JSON]. It leaves its findings in FOLDER.
"""

import json
import os
import random
import sys
from pathlib import Path

import datasets
import peft
import tokenizers
import transformers
import trl
from safetensors.torch import save_file

WORDS = ["half", "step", "scale", "loss", "barrier", "verdict", "rank", "shard"]
SIZES = {"vocab_size": 16, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
# An epoch ends with a short step. With a larger eps, Adam does not blow up the rounding error in a
# gradient that should be zero.
ARGUMENTS = {
    "per_device_train_batch_size": 4,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 2,
    "learning_rate": 3e-3,
    "adam_epsilon": 1e-5,
    "weight_decay": 0.1,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 2,
    "max_grad_norm": 0.5,
    "logging_steps": 2,
    "eval_strategy": "epoch",
    "save_steps": 3,
    "bf16": False,
    "use_cpu": True,
    "disable_tqdm": True,
}


def make_tokenizer():
    vocabulary = {word: i for i, word in enumerate(["<pad>", "</s>", "<unk>", *WORDS])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="</s>", unk_token="<unk>"
    )


def texts(count, seed):
    choose = random.Random(seed)
    return [" ".join(choose.choices(WORDS, k=choose.randint(2, 9))) for _ in range(count)]


def both_sets(make_row):
    rows = ([make_row(text) for text in texts(count, count)] for count in (37, 10))
    train, valid = map(datasets.Dataset.from_list, rows)
    return {"train_dataset": train, "eval_dataset": valid}


def llama():
    config = transformers.LlamaConfig(**SIZES, **HEADS, pad_token_id=0, eos_token_id=1)
    return transformers.LlamaForCausalLM(config)


def causal(tokenizer, arguments, model=None):
    return transformers.Trainer(
        model or llama(),
        transformers.TrainingArguments(**arguments),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False),
        processing_class=tokenizer,
        **both_sets(lambda text: dict(tokenizer(text))),
    )


def experts(tokenizer, arguments):
    sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    config = transformers.Qwen3MoeConfig(**SIZES, **HEADS, **sizes, output_router_logits=True)
    return causal(tokenizer, arguments, transformers.Qwen3MoeForCausalLM(config))


def with_lora(model, task):
    return peft.get_peft_model(model, lora(task))


def lora(task):
    return peft.LoraConfig(r=2, target_modules="all-linear", task_type=task)


def classifier(tokenizer, arguments):
    still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(**SIZES, **still, num_attention_heads=2)

    def compute_metrics(found):
        return {"right": float((found.predictions.argmax(1) == found.label_ids).mean())}

    return transformers.Trainer(
        transformers.BertForSequenceClassification(config),
        transformers.TrainingArguments(**arguments),
        processing_class=tokenizer,
        compute_metrics=compute_metrics,
        **both_sets(lambda text: {**tokenizer(text), "label": int("loss" in text)}),
    )


def seq2seq(tokenizer, arguments, has_adapter=False):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(vocab_size=16, dropout_rate=0, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    model = with_lora(model, "SEQ_2_SEQ_LM") if has_adapter else model
    generating = {"predict_with_generate": True, "generation_max_length": 5}
    return transformers.Seq2SeqTrainer(
        model,
        transformers.Seq2SeqTrainingArguments(**arguments, **generating),
        transformers.DataCollatorForSeq2Seq(tokenizer, model),
        processing_class=tokenizer,
        compute_metrics=lambda found: {"written": float((found.predictions > 1).sum())},
        **both_sets(lambda text: {**tokenizer(text), "labels": tokenizer(text).input_ids[::-1]}),
    )


def sft(tokenizer, arguments, **more):
    sets = both_sets(lambda text: {"text": text + " "})
    return trl.SFTTrainer(
        llama(), trl.SFTConfig(**arguments), processing_class=tokenizer, **sets, **more
    )


def dpo(tokenizer, arguments, **more):
    sets = both_sets(lambda text: {"prompt": text, "chosen": " half step ", "rejected": " loss "})
    model, reference = llama(), None if more else llama()
    config = trl.DPOConfig(**arguments)
    return trl.DPOTrainer(model, reference, config, processing_class=tokenizer, **sets, **more)


def reward(tokenizer, arguments):
    sets = both_sets(lambda text: {"chosen": text + " half ", "rejected": text + " loss "})
    config = transformers.LlamaConfig(**SIZES, **HEADS, pad_token_id=0, num_labels=1)
    model = transformers.LlamaForSequenceClassification(config)
    return trl.RewardTrainer(
        model, trl.RewardConfig(**arguments), processing_class=tokenizer, **sets
    )


KINDS = {make.__name__: make for make in (causal, experts, classifier, seq2seq, sft, dpo, reward)}


class Recorder(transformers.TrainerCallback):
    def __init__(self):
        self.events = []


def _record(event):
    return lambda self, args, state, control, **_: self.events.append([event, state.global_step])


for _event in dir(transformers.TrainerCallback):
    if _event.startswith("on_") and _event not in ("on_substep_end", "on_init_end"):
        setattr(Recorder, _event, _record(_event))


def make_trainer(kind, folder, arguments=None):
    """`kind` may end in "-lora". The arguments may have "patience", for early stopping."""
    arguments = {**ARGUMENTS, "output_dir": str(folder), **(arguments or {})}
    patience = arguments.pop("patience", None)
    transformers.set_seed(0)
    name, _, adapter = kind.partition("-")
    more = {"peft_config": lora("CAUSAL_LM")} if adapter else {}
    if adapter and name == "seq2seq":
        more = {"has_adapter": True}
    if adapter and name == "causal":
        more = {"model": with_lora(llama(), "CAUSAL_LM")}
    trainer = KINDS[name](make_tokenizer(), arguments, **more)
    if patience:
        trainer.add_callback(transformers.EarlyStoppingCallback(patience))
    trainer.recorder = Recorder()
    trainer.add_callback(trainer.recorder)
    return trainer


def trained_weights(model):
    return {name: p.detach().clone() for name, p in model.named_parameters() if p.requires_grad}


if __name__ == "__main__":
    from halfstep.transformers import adopt

    folder = Path(sys.argv[2])
    trainer = make_trainer(sys.argv[1], folder, *map(json.loads, sys.argv[3:]))
    output = adopt(trainer).train()
    trainer.save_model(folder / f"saved-{os.getpid()}")
    save_file(trained_weights(trainer.model), folder / f"weights-{os.getpid()}.safetensors")
    if trainer.is_world_process_zero():
        found = {"logs": trainer.state.log_history, "events": trainer.recorder.events}
        (folder / "found.json").write_text(json.dumps({**found, "steps": output.global_step}))

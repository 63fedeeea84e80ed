"""A cluster that takes jobs as dictionaries, and the small models that the tests give it."""

import itertools
import json

import torch
import transformers
from harness import FIXTURES, Cluster, history

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

FACTS = {"one": "loss", "two": "scale", "three": "step", "four": "half"}
LLAMA = {
    "model_type": "llama",
    "vocab_size": 384,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
}
ENCODER = {
    "vocab_size": 512,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}
BART = {
    "model_type": "bart",
    "vocab_size": 512,
    "d_model": 32,
    **{f"{side}_layers": 1 for side in ("encoder", "decoder")},
    **{f"{side}_attention_heads": 4 for side in ("encoder", "decoder")},
    **{f"{side}_ffn_dim": 48 for side in ("encoder", "decoder")},
    "max_position_embeddings": 64,
    "dropout": 0.0,
}
FP32 = {"precision": {"recipe": "fp32"}}


def chat(*texts):
    roles = itertools.cycle(("user", "assistant"))
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def tokenizer_of(name):
    return str(FIXTURES / "text" / name)


def save_model(folder, config, kind="AutoModelForCausalLM", tokenizer="chatml"):
    """A random model with one of the fixtures' tokenizers, as `transformers` saves it."""
    torch.manual_seed(0)
    model = getattr(transformers, kind).from_config(transformers.AutoConfig.for_model(**config))
    model.save_pretrained(folder)
    if tokenizer:
        for path in (FIXTURES / "text" / tokenizer).glob("tokenizer*.json"):
            (folder / path.name).write_bytes(path.read_bytes())
    return folder


def losses(folder):
    return [line["loss"] for line in history(folder, "attempt") if line["verdict"] == "apply"]


def shown(summary):
    """A preview's sequences as text, with what is predicted in brackets, in a fixed order."""
    return sorted(
        "".join(f"⟦{r['text']}⟧" if r["predicted"] else r["text"] for r in sequence["runs"])
        for sequence in summary["sequences"]
    )


class Pool(Cluster):
    _numbers = itertools.count()

    def hire(self, engine, *flags):
        return self.add_worker("--device=cpu", f"--engine={engine}", *flags)

    def file_of(self, job):
        path = self.volume / f"job-file-{next(self._numbers)}.json"
        path.write_text(json.dumps(job, default=str))
        return path

    def start_job(self, job):
        """Returns its id and its folder."""
        submitted = self.json("submit", self.file_of(job))
        return submitted["id"], self.volume / submitted["folder"]

    def train(self, job):
        """Returns its folder. `last` is then its id."""
        self.last, folder = self.start_job(job)
        self.call("watch", self.last)
        return folder

    def refusal(self, job):
        return self.call("submit", self.file_of({"steps": 1} | job), "--watch", status=2).stderr

    def preview(self, job, samples=100):
        return self.json("preview", self.file_of(job), "--samples", samples)

    def preview_refusal(self, job):
        return self.call("preview", self.file_of(job), status=2).stderr

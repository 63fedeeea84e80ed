"""Tiny random models of current families train from a job file as they do in `transformers`.

HALFSTEP_ALL_MODELS=1, as in `scripts/soak models`, tries them all.
"""

import os

import peft
import pytest
import torch
import transformers
from harness import ROOT, history, write_lines
from pools import BART, ENCODER, FP32, LLAMA, losses, save_model

LINES = [line.strip()[:40] for line in (ROOT / "LICENSE").read_text().splitlines()[3:40]]
DECODER = {key: value for key, value in LLAMA.items() if key != "model_type"}
DECODER |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.05}
GEMMA = DECODER | {"head_dim": 8, "sliding_window": 8}
EXPERTS = DECODER | {"num_experts_per_tok": 2, "output_router_logits": True}
STATES = {"vocab_size": 384, "hidden_size": 32, "num_hidden_layers": 2, "state_size": 8}
IDS = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "cls", "sep")}
T5 = {"vocab_size": 512, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4}
T5 |= {"dropout_rate": 0.0, "decoder_start_token_id": 0}
MOBILE = {"embedding_size": 16, "intra_bottleneck_size": 16, "true_hidden_size": 16}
FAMILIES = {
    "gemma2": GEMMA,
    "gemma3_text": GEMMA,
    "phi": DECODER,
    "phi3": DECODER,
    "olmo2": DECODER,
    "olmo3": DECODER | {"sliding_window": 8},
    "granite": DECODER | {"logits_scaling": 4.0},
    "cohere2": DECODER | {"sliding_window": 8},
    "smollm3": DECODER,
    "starcoder2": DECODER,
    "glm4": DECODER | {"head_dim": 8},
    "lfm2": DECODER | {"layer_types": ["conv", "full_attention"]},
    "mixtral": EXPERTS | {"num_local_experts": 4},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16},
    "gpt_oss": EXPERTS | {"num_local_experts": 4, "head_dim": 8, "sliding_window": 8},
    "mamba": STATES,
    "mamba2": STATES | {"num_heads": 8, "head_dim": 8, "n_groups": 1, "chunk_size": 16},
    "modernbert": {k: v for k, v in ENCODER.items() if "dropout" not in k} | IDS,
    "roberta": ENCODER | {"type_vocab_size": 1},
    "deberta-v2": ENCODER,
    "mobilebert": ENCODER | MOBILE,
    "t5": T5,
    "mbart": {key: value for key, value in BART.items() if key != "model_type"},
}
IN_CI = ("gemma2", "qwen3_moe", "mamba", "modernbert", "mobilebert", "t5")
ENCODERS, TRANSLATORS = ("modernbert", "roberta", "deberta-v2", "mobilebert"), ("t5", "mbart")
STEPS, BATCH, RATE = 3, 4, 0.05


@pytest.fixture(params=FAMILIES)
def family(request):
    if request.param not in IN_CI and not os.environ.get("HALFSTEP_ALL_MODELS"):
        pytest.skip("left to scripts/soak models")
    return request.param


@pytest.fixture
def setting(family, tmp_path):
    """A job of the family, and the class that loads its model."""
    kind, tokenizer, rows = "AutoModelForCausalLM", "chatml", [{"text": t} for t in LINES if t]
    if family in ENCODERS:
        kind, tokenizer = "AutoModelForMaskedLM", "bert"
    elif family in TRANSLATORS:
        kind, tokenizer = "AutoModelForSeq2SeqLM", "roberta"
        rows = [{"source": row["text"], "target": row["text"][::-1]} for row in rows]
    base = save_model(tmp_path / "base", FAMILIES[family] | {"model_type": family}, kind, None)
    data = {"train": write_lines(tmp_path / "rows.jsonl", rows), "sequence_length": 48}
    job = {
        "model": {"pretrained": base},
        "data": data | {"tokenizer": ROOT / "tests/fixtures/text" / tokenizer},
        "steps": STEPS,
        "batch": {"size": BATCH},
        "optimizer": {"kind": "sgd", "lr": RATE, "momentum": 0, "clip_norm": 0},
    }
    return job, getattr(transformers, kind)


def table(rows, filler):
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, filler)


def batch_of(sequences, family, pad):
    """A preview's sequences, as `transformers` takes them."""
    ids = [[i for run in s["runs"] for i in run["ids"]] for s in sequences]
    labels = [
        [i if run["predicted"] else -100 for run in s["runs"] for i in run["ids"]]
        for s in sequences
    ]
    if family in TRANSLATORS:
        ids, labels = ids[0::2], labels[1::2]
    if family in ENCODERS:
        ids = [s["inputs"] for s in sequences]
    mask = table([[1] * len(row) for row in ids], 0)
    if family in (*ENCODERS, *TRANSLATORS):
        return {"input_ids": table(ids, pad), "attention_mask": mask, "labels": table(labels, -100)}
    # A sample's last token is only a target, and so has no part in the routers' loss.
    mask[torch.arange(len(ids)), mask.sum(1) - 1] = 0
    return {"input_ids": table(ids, pad), "attention_mask": mask, "labels": table(labels, -100)}


def test_its_losses_and_its_export_are_those_of_a_plain_loop(pool, family, setting):
    job, kind = setting
    folder = pool.train(job | FP32)
    assert pool.json("status", pool.last)["engine"] == "transformers"

    model = kind.from_pretrained(job["model"]["pretrained"]).train()
    optimizer, expected = torch.optim.SGD(model.parameters(), RATE), []
    sequences = pool.preview(job, STEPS * BATCH)["sequences"]
    for step in range(STEPS):
        own = [one for one in sequences if one["sample"] // BATCH == step]
        loss = model(**batch_of(own, family, model.config.pad_token_id or 0)).loss
        expected.append(loss.item())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses(folder) == pytest.approx(expected, abs=1e-4)
    exported, found = kind.from_pretrained(folder / "model", output_loading_info=True)
    assert not found["missing_keys"]
    assert not found["unexpected_keys"]
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), atol=1e-4, rtol=0)


def test_it_trains_adapters_in_the_default_recipe_and_peft_loads_them(pool, family, setting):
    job, kind = setting
    job["model"] |= {"lora": {"rank": 2}, "recompute": True}
    folder = pool.train(job | {"optimizer": {"lr": 0.03}})
    assert len(losses(folder)) == STEPS
    assert not any("recipe" in line for line in history(folder, "attempt"))
    ids = torch.arange(5, 20)[None]
    inputs = {"input_ids": ids} | ({"decoder_input_ids": ids} if family in TRANSLATORS else {})
    base = kind.from_pretrained(job["model"]["pretrained"])
    before = base(**inputs).logits
    adapted = peft.PeftModel.from_pretrained(base, folder / "adapter")(**inputs).logits
    assert not torch.allclose(adapted, before, atol=1e-5)
    merged = kind.from_pretrained(folder / "model")(**inputs).logits
    torch.testing.assert_close(adapted, merged, atol=1e-4, rtol=0)

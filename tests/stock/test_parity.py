"""A job that both engines can run has the same samples, targets and losses on each."""

import itertools

import pytest
from harness import ROOT, history, write_lines
from pools import BART, ENCODER, FP32, LLAMA, chat, losses, save_model, tokenizer_of

MANUAL = (ROOT / "LICENSE").read_text()
LINES = [line.strip() for line in MANUAL.splitlines() if line.strip()][:60]
PAIRS = list(itertools.pairwise(LINES))
GPT2 = {"model_type": "gpt2", "n_layer": 2, "n_head": 2, "n_embd": 32, "vocab_size": 256}
GPT2 |= {"n_positions": 64, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
ROWS = {
    "documents": [{"text": line} for line in ["", *LINES]],
    "completions": [{"prompt": a, "completion": f" {b}"} for a, b in PAIRS],
    "chats": [{"messages": chat(a[:20], b[:15], b[15:30], a[20:35])} for a, b in PAIRS],
    "pairs": [{"source": a[:40], "target": b[:40]} for a, b in PAIRS],
    "masked": [{"text": a, "text_pair": b} for a, b in PAIRS],
}
GROUPS = [{"match": ["*.norm.weight"], "lr_multiplier": 3, "weight_decay": 0.5}]
CASES = {
    "text in bytes": ("text", {"config": GPT2}, None, {}),
    "text": ("text", {"config": LLAMA}, "llama_3", {"label_smoothing": 0.1}),
    "text, metaspace": ("text", {"config": LLAMA | {"vocab_size": 640}}, "llama_2", {}),
    "documents": ("documents", {}, None, {"optimizer": {"lr": 1e-2, "groups": GROUPS}}),
    "documents, packed": ("documents", {}, None, {"batch": {"tokens": 400}}),
    "completions": ("completions", {}, None, {"optimizer": {"kind": "sgd", "lr": 0.1}}),
    "completions, metaspace": (
        "completions",
        {"config": LLAMA | {"vocab_size": 640}},
        "llama_2",
        {},
    ),
    "chats": ("chats", {"layers": [1], "trainable": ["*.mlp.*"]}, None, {}),
    "chats, LoRA": ("chats", {"lora": {"targets": ["all-linear"]}}, None, {}),
    "chats, Llama 3": ("chats", {"config": LLAMA}, "llama_3", {}),
    "masked text": ("text", {"config": ENCODER | {"model_type": "bert"}}, "bert", {}),
    "masked pairs": ("masked", {"config": ENCODER | {"model_type": "electra"}}, "bert", {}),
    "translation": ("pairs", {"config": BART}, "roberta", {"validate": {"beam_size": 1}}),
}


@pytest.mark.parametrize("case", CASES)
def test_both_engines_see_the_same_samples_and_have_the_same_losses(pool, tmp_path, case):
    form, model, tokenizer, more = CASES[case]
    train = tmp_path / ("train.txt" if form == "text" else "train.jsonl")
    train.write_text(MANUAL) if form == "text" else write_lines(train, ROWS[form])
    if "config" not in model:
        model = model | {"pretrained": save_model(tmp_path / "base", LLAMA)}
    data = {"train": train, "valid_fraction": 0.1, "sequence_length": 60}
    job = {
        "model": model,
        "data": data | ({"tokenizer": tokenizer_of(tokenizer)} if tokenizer else {}),
        "seed": 5,
        "steps": 12,
        "batch": {"size": 6},
        "optimizer": {"lr": 3e-3},
        "schedule": {"kind": "wsd", "warmup_ratio": 0.2, "decay_steps": 4},
    }
    native, other = (job | FP32 | more | {"engine": name} for name in ("native", "transformers"))

    def tokens(job):
        summary = pool.preview(job)
        runs = [[(r["ids"], r["predicted"]) for r in s["runs"]] for s in summary["sequences"]]
        runs += [sequence.get("inputs") for sequence in summary["sequences"]]
        return runs, summary["samples"], summary["cut"], summary["left_out"], summary["task"]

    assert tokens(native) == tokens(other)
    expected, actual = pool.train(native), pool.train(other)
    assert losses(actual) == pytest.approx(losses(expected), abs=1e-4)
    for event, keys in (("attempt", ("tokens", "processed_tokens")), ("validation", ("tokens",))):
        for key in keys:
            assert [e[key] for e in history(actual, event)] == [
                e[key] for e in history(expected, event)
            ]
    ours, theirs = (history(folder, "validation")[-1] for folder in (actual, expected))
    for key in ("loss", "accuracy", *["bleu"] * (form == "pairs")):
        assert ours[key] == pytest.approx(theirs[key], abs=1e-4)


def test_a_text_of_many_runs_has_the_same_tokens_in_both(pool, tmp_path):
    (tmp_path / "long.txt").write_text(MANUAL * 40)
    data = {"train": tmp_path / "long.txt", "tokenizer": tokenizer_of("metaspace_first")}
    job = {"model": {"config": LLAMA | {"vocab_size": 640}}, "data": data}
    native, other = (pool.preview(job | {"engine": name}) for name in ("native", "transformers"))
    assert native["samples"] == other["samples"]
    for ours, theirs in zip(native["sequences"], other["sequences"], strict=True):
        assert [run["ids"] for run in ours["runs"]] == [run["ids"] for run in theirs["runs"]]

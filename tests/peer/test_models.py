"""Losses, training and generation on real weights."""

import json

import pytest
import torch
import transformers
from harness import halfstep, history, sets, write_lines
from stream import child_key, masked, sample_at

DECODERS = [
    "distilbert/distilgpt2",
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "EleutherAI/pythia-70m",
]
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
LENGTH = 64
TOLERANCES = {"fp32": 1e-3, "fp16": 1e-2}


def load(kind, name, **config):
    return getattr(transformers, f"AutoModelFor{kind}").from_pretrained(
        name, dtype=torch.float32, **config
    )


def ids_of(name, path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return torch.tensor(tokenizer(path.read_text(), add_special_tokens=False).input_ids)


def loss_of(model, windows):
    return torch.nn.functional.cross_entropy(
        model(windows[:, :-1]).logits.flatten(0, 1), windows[:, 1:].flatten()
    )


def fine_tune(model, windows, weights=torch.float32):
    """The arithmetic is FP32, on the master weights as rounded to the type `weights`."""
    masters = {parameter: parameter.detach().clone() for parameter in model.parameters()}
    optimizer = torch.optim.AdamW(masters.values(), 2e-5, weight_decay=0, fused=True)
    losses = []
    for step in range(50):
        for parameter, master in masters.items():
            parameter.data.copy_(master.to(weights))
        loss = loss_of(model, windows[[sample_at(2 * step + i, len(windows)) for i in (0, 1)]])
        loss.backward()
        for parameter, master in masters.items():
            master.grad, parameter.grad = parameter.grad, None
        torch.nn.utils.clip_grad_norm_(masters.values(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses


def distance(these, those):
    return max(abs(a - b) for a, b in zip(these, those, strict=True))


def run_in_each_recipe(job, folder):
    """Gives each recipe's run folder."""
    (folder / "job.json").write_text(json.dumps(job, default=str))
    for recipe in TOLERANCES:
        settings = sets(precision__recipe=recipe)
        halfstep("run", folder / "job.json", "--dir", folder / recipe, *settings)
    return {recipe: folder / recipe for recipe in TOLERANCES}


def expect_validation_loss(expected, name, data, tmp_path):
    """Of the model as it is: the one step has a rate of zero, and changes only a few weights."""
    job = {
        "model": {"pretrained": name, "lora": {"rank": 1}},
        "data": data,
        "steps": 1,
        "optimizer": {"lr": 0},
        "batch": {"size": 8},
    }
    runs = run_in_each_recipe(job, tmp_path)
    losses = {recipe: history(run, "validation")[-1]["loss"] for recipe, run in runs.items()}
    print(
        f"{name}: transformers {expected:.6f}",
        *(f"{r} {loss - expected:+.1e}" for r, loss in losses.items()),
    )
    assert losses == {r: pytest.approx(expected, abs=most) for r, most in TOLERANCES.items()}


@pytest.mark.parametrize("name", DECODERS, indirect=True)
def test_the_validation_loss_matches(name, texts, tmp_path):
    model, windows = (
        load("CausalLM", name),
        ids_of(name, texts / "valid.txt").unfold(0, LENGTH + 1, LENGTH),
    )
    with torch.no_grad():
        expected = sum(loss_of(model, part).item() * len(part) for part in windows.split(8)) / len(
            windows
        )
    data = {"train": texts / "valid.txt", "valid": texts / "valid.txt", "sequence_length": LENGTH}
    expect_validation_loss(expected, name, data, tmp_path)


@pytest.mark.parametrize("name", ["EleutherAI/pythia-70m"], indirect=True)
def test_a_training_step_has_the_loss_and_gradient_of_unrounded_logits(name, texts, tmp_path):
    """Pythia's logits are near 1,000, where FP16 has steps of 0.5.

    Only the head trains. Below it, rounding queries and keys to FP16 changes this model's gradient
    by a third, in PyTorch too.
    """
    (tmp_path / "text.txt").write_text((texts / "valid.txt").read_text()[:16_000])
    windows = ids_of(name, tmp_path / "text.txt").unfold(0, LENGTH + 1, LENGTH)
    job = {
        "model": {"pretrained": name, "trainable": ["embed_out.weight"]},
        "data": {"train": "text.txt", "valid": "text.txt", "sequence_length": LENGTH},
        "steps": 1,
        "batch": {"size": len(windows)},
        "optimizer": {"lr": 0},
    }
    model = load("CausalLM", name)
    head = model.requires_grad_(False).get_output_embeddings().weight.requires_grad_()
    loss = loss_of(model, windows)
    loss.backward()
    norm = head.grad.double().norm().item()
    for recipe, run in run_in_each_recipe(job, tmp_path).items():
        attempt, validation = history(run, "attempt")[-1], history(run, "validation")[-1]
        print(f"{name}, {recipe}: {attempt['loss'] - loss.item():+.1e} from transformers,")
        print(f"  and the gradient's norm {attempt['grad_norm'] / norm - 1:+.1e} of theirs")
        assert attempt["loss"] == pytest.approx(validation["loss"], abs=1e-5)
        assert attempt["loss"] == pytest.approx(loss.item(), abs=TOLERANCES[recipe])
        assert attempt["grad_norm"] == pytest.approx(norm, rel=2 * TOLERANCES[recipe])


# Not Pythia, whose training magnifies rounding so much that PyTorch's two kinds of attention come
# 0.05 apart within these steps.
@pytest.mark.parametrize("name", DECODERS[:-1], indirect=True)
def test_fifty_steps_track_pytorch_and_transformers_generates_the_same_from_the_export(
    name, texts, tmp_path
):
    config = NO_DROPOUT if "gpt2" in name else {}
    job = {
        "model": {"pretrained": name, "config": config},
        "data": {"train": texts / "train.txt", "sequence_length": LENGTH},
        "steps": 50,
        "batch": {"size": 2},
        "optimizer": {"lr": 2e-5, "weight_decay": 0},
    }
    windows = ids_of(name, texts / "train.txt").unfold(0, LENGTH + 1, LENGTH)

    # The first updates are smaller than FP16's spacing, so any model with FP16 weights lags.
    expected = {
        recipe: fine_tune(load("CausalLM", name, **config), windows, weights)
        for recipe, weights in (("fp32", torch.float32), ("fp16", torch.float16))
    }
    losses = {
        recipe: [a["loss"] for a in history(run, "attempt") if a["verdict"] == "apply"]
        for recipe, run in run_in_each_recipe(job, tmp_path).items()
    }
    worst = {recipe: distance(losses[recipe], expected[recipe]) for recipe in losses}
    print(
        f"{name}: the largest difference in a step's loss is",
        *(f"{r} {distance(ours, expected['fp32']):.1e}" for r, ours in losses.items()),
        f"and from PyTorch with FP16 weights {worst['fp16']:.1e}",
    )

    exported = tmp_path / "fp16/model"
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    ids = load("CausalLM", exported).generate(
        **tokenizer("The king", return_tensors="pt"), max_new_tokens=20, do_sample=False
    )
    ours = halfstep(
        "generate", exported, "The king", "--tokens", 20, *sets(precision__recipe="fp32")
    )
    assert ours.stdout == tokenizer.decode(ids[0], skip_special_tokens=True) + "\n"
    assert worst == {recipe: pytest.approx(0, abs=most) for recipe, most in TOLERANCES.items()}


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct"], indirect=True)
def test_a_chats_loss_is_that_of_the_assistants_turn(name, tmp_path):
    chat = [
        {"role": "user", "content": "What is 2^16?"},
        {"role": "assistant", "content": "It is 65,536."},
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer.apply_chat_template(chat, return_tensors="pt").input_ids[:, :-1]
    labels = ids.clone()
    labels[
        :, : len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True).input_ids)
    ] = -100
    path = write_lines(tmp_path / "chat.jsonl", [{"messages": chat}])
    expect_validation_loss(
        load("CausalLM", name)(ids, labels=labels).loss.item(),
        name,
        {"train": path, "valid": path},
        tmp_path,
    )


@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased"], indirect=True)
def test_bert_has_the_same_loss_on_the_same_masks(name, texts, tmp_path):
    (tmp_path / "text.txt").write_text((texts / "valid.txt").read_text()[:10_000])
    windows = ids_of(name, tmp_path / "text.txt").unfold(0, LENGTH - 2, LENGTH - 2).tolist()
    rows = [
        masked([101, *row, 102], child_key(1, i), mask=103, vocabulary=30522)
        for i, row in enumerate(windows)
    ]
    inputs, labels = (torch.tensor(part) for part in zip(*rows, strict=True))
    with torch.no_grad():
        expected = load("MaskedLM", name)(inputs, labels=labels).loss.item()
    data = {"train": "text.txt", "valid": "text.txt", "sequence_length": LENGTH}
    expect_validation_loss(expected, name, data, tmp_path)
    _, report = transformers.BertForPreTraining.from_pretrained(
        tmp_path / "fp32/model", output_loading_info=True
    )
    assert not any(report.values())


@pytest.mark.parametrize("name", ["facebook/bart-large-cnn"], indirect=True)
def test_bart_has_the_same_loss_and_the_same_best_beam(name, tmp_path):
    source = (
        "The loss scale was halved twice on Monday after gradients overflowed."
        " No batch was lost, engineers said."
    )
    target = "Gradients overflowed, but no batch was lost."
    model, tokenizer = load("Seq2SeqLM", name), transformers.AutoTokenizer.from_pretrained(name)
    batch = tokenizer(source, text_target=target, return_tensors="pt")
    path = write_lines(tmp_path / "pair.jsonl", [{"source": source, "target": target}])
    with torch.no_grad():
        expect_validation_loss(
            model(**batch).loss.item(), name, {"train": path, "valid": path}, tmp_path
        )
    plain = {
        "min_length": 0,
        "no_repeat_ngram_size": 0,
        "length_penalty": 1.0,
        "early_stopping": False,
        "forced_eos_token_id": None,
    }
    most = 2 * batch.input_ids.numel() + 11
    best = load("Seq2SeqLM", tmp_path / "fp32/model").generate(
        batch.input_ids, num_beams=5, max_new_tokens=most, **plain
    )
    assert (tmp_path / "fp32/hypotheses/step-1.txt").read_text() == tokenizer.decode(
        best[0], skip_special_tokens=True
    ).strip() + "\n"

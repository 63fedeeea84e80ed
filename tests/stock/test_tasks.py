"""Classification, preference pairs and replaced-token detection, and how a task is chosen."""

import json

import datasets
import peft
import pytest
import torch
import transformers
import trl
from harness import history, warnings, write_lines
from pools import BART, ENCODER, FACTS, FP32, LLAMA, chat, losses, save_model, tokenizer_of

MOODS = {"good": "happy", "great": "happy", "bad": "sad", "awful": "sad", "so so": "calm"}
LABELLED = [
    (f"{start} {word}", mood) for start in ("it is", "very") for word, mood in MOODS.items()
]
BERT = ENCODER | {"model_type": "bert", "initializer_range": 0.1}
ELECTRA = ENCODER | {"model_type": "electra", "embedding_size": 16}
MOBILE = ENCODER | {"model_type": "mobilebert", "embedding_size": 16, "intra_bottleneck_size": 16}
PREFERENCES = [
    {"prompt": chat(q), "chosen": chat("", a)[1:], "rejected": chat("", "no idea")[1:]}
    for q, a in FACTS.items()
]


@pytest.fixture
def moods(tmp_path):
    rows = "".join(f"{text};{mood}\n" for text, mood in LABELLED)
    (tmp_path / "moods.csv").write_text("Text;Label\n" + rows)
    base = save_model(tmp_path / "base", BERT, "AutoModelForMaskedLM", "bert")
    return {
        "model": {"pretrained": base},
        "data": {"train": tmp_path / "moods.csv", "valid": tmp_path / "moods.csv"},
        "batch": {"size": 10, "micro_size": 4},
        "optimizer": {"lr": 5e-3},
        "steps": 60,
    }


def test_a_classifier_learns_named_labels_and_answers_with_them(pool, moods):
    folder = pool.train(moods | {"validate": {"every_steps": 20, "metric": "f1", "patience": 9}})
    status = pool.json("status", pool.last)
    assert (status["engine"], status["progress"]["task"]) == ("transformers", "classification")
    last = history(folder, "validation")[-1]
    assert (last["metrics"], last["perplexity"]) == ({"accuracy": 1, "f1": 1}, None)
    classify = transformers.pipeline("text-classification", str(folder / "model"))
    assert [classify(text)[0]["label"] for text, _ in LABELLED] == [mood for _, mood in LABELLED]
    assert pool.call("generate", pool.last, "very bad", "it is good").stdout == "sad\nhappy\n"
    assert pool.json("evaluate", pool.last)["loss"] == pytest.approx(last["loss"], abs=1e-3)


def test_accuracy_and_macro_f1_are_those_of_the_exported_model(pool, moods):
    folder = pool.train(moods | FP32 | {"steps": 2})
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "model")
    inputs = transformers.AutoTokenizer.from_pretrained(folder / "model")(
        [text for text, _ in LABELLED], padding=True, return_tensors="pt"
    )
    labels = torch.tensor([model.config.label2id[mood] for _, mood in LABELLED])
    outputs = model(**inputs, labels=labels)
    guesses = outputs.logits.argmax(-1)
    each = [
        2
        * int(((guesses == c) & (labels == c)).sum())
        / int((guesses == c).sum() + (labels == c).sum())
        for c in range(3)
    ]
    (found,) = history(folder, "validation")
    assert 0 < sum(each) < 3
    assert found["metrics"]["f1"] == pytest.approx(sum(each) / 3)
    assert found["accuracy"] == pytest.approx(float((guesses == labels).double().mean()))
    assert found["loss"] == pytest.approx(outputs.loss.item(), abs=1e-5)


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_a_classifiers_adapter_has_its_head(pool, moods, tmp_path, family):
    if family == "llama":
        moods |= {"model": {"pretrained": save_model(tmp_path / "decoder", LLAMA)}}
    moods["model"]["lora"] = {}
    folder = pool.train(moods | FP32 | {"task": "classification", "steps": 5})
    kind = transformers.AutoModelForSequenceClassification
    changes = json.loads((folder / "adapter/config_changes.json").read_text())["config"]
    adapted = peft.AutoPeftModelForSequenceClassification.from_pretrained(
        folder / "adapter", **changes
    )
    assert list(adapted.config.id2label.values()) == ["calm", "happy", "sad"]
    ids = torch.arange(5, 12)[None]
    expected = kind.from_pretrained(folder / "model")(ids).logits
    torch.testing.assert_close(adapted(input_ids=ids).logits, expected, atol=1e-5, rtol=0)


def test_a_classifier_keeps_each_classes_weights_by_name(pool, moods, tmp_path):
    names = {"id2label": {0: "sad", 1: "happy", 2: "calm"}}
    base = moods["model"]["pretrained"]
    folder = pool.train(moods | FP32 | {"model": {"pretrained": base, "lora": {}, "config": names}})
    reached = history(folder, "validation")[-1]
    assert reached["accuracy"] == 1
    still = FP32 | {"steps": 1, "optimizer": {"lr": 0}}
    again = pool.train(
        moods | still | {"model": {"pretrained": base, "adapter": folder / "adapter"}}
    )
    assert history(again, "validation")[-1]["loss"] == pytest.approx(reached["loss"], abs=1e-5)
    assert "afresh" not in warnings(again)
    assert pool.call("generate", folder / "adapter", "very bad").stdout == "sad\n"

    table = tmp_path / "moods.csv"
    table.write_text(table.read_text().replace("calm", "serene"))
    renamed = pool.train(moods | still | {"model": {"pretrained": folder / "model"}})
    assert "2 keep their weights, and serene start afresh" in warnings(renamed)
    assert pool.call("generate", pool.last, "very bad", "it is good").stdout == "sad\nhappy\n"


@pytest.mark.parametrize("start", ["config", "layers", "adapter"])
def test_a_preference_is_evaluated_against_the_model_that_its_job_began_with(pool, tmp_path, start):
    train, base = write_lines(tmp_path / "a.jsonl", PREFERENCES), save_model(tmp_path / "b", LLAMA)
    job = FP32 | {"data": {"train": train, "valid": train, "tokenizer": base}, "steps": 3}
    job |= {"optimizer": {"lr": 1e-2}, "batch": {"size": 4}}
    model = {"config": LLAMA} if start == "config" else {"pretrained": base, "layers": [1]}
    if start == "adapter":
        first = pool.train(job | {"model": {"pretrained": base, "lora": {}}})
        model = {"pretrained": base, "adapter": first / "adapter"}
    reached = history(pool.train(job | {"model": model}), "validation")[-1]["loss"]
    assert reached < 0.65
    assert pool.json("evaluate", pool.last)["loss"] == pytest.approx(reached, abs=1e-4)


def labels_of(pool, train, **data):
    data = {"train": train, "tokenizer": tokenizer_of("bert"), **data}
    summary = pool.preview({"task": "classification", "model": {"config": BERT}, "data": data})
    runs = [s["runs"][0] for s in summary["sequences"] if s["part"] == "label"]
    return {run["text"]: run["ids"][0] for run in runs}


def test_labels_may_be_numbers_or_a_data_sets_classes(pool, tmp_path):
    def rows(*labels):
        return write_lines(tmp_path / "a.jsonl", [{"text": "a", "label": one} for one in labels])

    assert labels_of(pool, rows(1, 0.0, "1", 3, None)) == {"0": 0, "1": 1, "3": 3}
    assert labels_of(pool, rows(10, 2, 1)) == {"1": 0, "2": 1, "10": 2}
    assert labels_of(pool, rows("007", "NA", " NA ")) == {"007": 0, "NA": 1}
    classes = datasets.ClassLabel(names=["yes", "maybe", "no"])
    pairs = datasets.Dataset.from_dict({"q": ["a"] * 3, "r": ["b"] * 3, "y": [2, 0, -1]})
    pairs.cast_column("y", classes).to_parquet(tmp_path / "a.parquet")
    mapping = {"text_field": "q", "pair_field": "r", "target_field": "y"}
    assert labels_of(pool, tmp_path / "a.parquet", **mapping) == {"yes": 0, "no": 2}


@pytest.mark.parametrize(
    ("config", "rows", "more", "why"),
    [
        (LLAMA, [{"text": "a", "label": 1}], {}, "could be classification or causal_lm"),
        (
            BERT,
            [{"text": "a", "category": "b"}],
            {"engine": "transformers"},
            "target_field=category",
        ),
        (LLAMA, [PREFERENCES[0] | {"messages": chat("a", "b")}], {}, "preference or causal_lm"),
        (BERT, [{"text": "a", "label": x} for x in ("Yes", "yes")], {}, "spell each class one way"),
        (BERT, [{"text": "a", "label": 0.5}], {}, "a class is a name or a whole number"),
        (BERT, [{"text": "a", "label": [1, 2]}], {}, "must have one label"),
        (BERT, [{"text": "a"}], {"task": "causal_lm"}, "needs a model that continues text"),
        (LLAMA, [{"text": "a"}], {"task": "seq2seq"}, "no llama model for the task seq2seq"),
        (LLAMA, PREFERENCES, {"label_smoothing": 0.1}, "no effect when the task is preference"),
        (
            LLAMA | {"model_type": "phi", "n_layers": 2},
            [{"text": "a"}],
            {},
            "n_layers is not a key",
        ),
    ],
)
def test_an_unclear_or_impossible_task_is_refused(pool, tmp_path, config, rows, more, why):
    tokenizer = tokenizer_of("bert" if config is BERT else "chatml")
    data = {"train": write_lines(tmp_path / "rows.jsonl", rows), "tokenizer": tokenizer}
    assert why in pool.refusal({"model": {"config": config}, "data": data} | more)


@pytest.mark.parametrize("lora", [False, True])
def test_dpo_has_the_losses_of_trl(pool, tmp_path, lora):
    base = save_model(tmp_path / "base", LLAMA)
    rows = [{"prompt": f"Say {q}:", "chosen": f" {a}", "rejected": " no"} for q, a in FACTS.items()]
    job = {
        "model": {"pretrained": base} | ({"lora": {}} if lora else {}),
        "data": {"train": (train := write_lines(tmp_path / "pairs.jsonl", rows)), "valid": train},
        "preference": {"beta": 0.3},
        "batch": {"size": 4, "micro_size": 3},
        "optimizer": {"lr": 3e-3},
        "steps": 4,
    }
    folder = pool.train(job | FP32)
    assert losses(folder)[0] == pytest.approx(0.693147, abs=1e-5)
    load = transformers.AutoModelForCausalLM.from_pretrained
    settings = trl.DPOConfig(tmp_path, beta=0.3, use_cpu=True, bf16=False, report_to=[])
    pairs = datasets.Dataset.from_list(rows)
    trainer = trl.DPOTrainer(
        load(folder / "model"),
        load(base),
        settings,
        train_dataset=pairs,
        eval_dataset=pairs,
        processing_class=transformers.AutoTokenizer.from_pretrained(folder / "model"),
    )
    (found,) = history(folder, "validation")
    assert found["loss"] < 0.6
    assert found["loss"] == pytest.approx(trainer.evaluate()["eval_loss"], abs=1e-4)
    assert pool.json("evaluate", pool.last)["loss"] == pytest.approx(found["loss"], abs=1e-4)


def test_each_form_of_a_preference_gives_the_same_pair(pool, tmp_path):
    whole = {side: chat("q", "first", "again", side) for side in ("chosen", "rejected")}
    rows = [
        whole,
        whole | {"prompt": "again"},
        {"prompt": whole["chosen"][:3]} | {side: turns[3:] for side, turns in whole.items()},
        {"prompt": whole["chosen"][:3], "chosen": "chosen", "rejected": "rejected"},
    ]
    data = {"train": write_lines(tmp_path / "a.jsonl", rows), "tokenizer": tokenizer_of("chatml")}
    sequences = pool.preview({"model": {"config": LLAMA}, "data": data})["sequences"]
    assert len({json.dumps(sequence["runs"]) for sequence in sequences}) == 2
    for sequence in sequences:
        learnt = [run["text"] for run in sequence["runs"] if run["predicted"]]
        assert learnt == [f"{sequence['part']}<|im_end|>"]


def test_a_discriminator_learns_to_find_replaced_tokens(pool, tmp_path):
    base = save_model(tmp_path / "base", ELECTRA, "AutoModelForPreTraining", "bert")
    (tmp_path / "text.txt").write_text("one two three four " * 500)
    data = {"train": tmp_path / "text.txt", "sequence_length": 24, "valid_fraction": 0.2}
    job = {"model": {"pretrained": base}, "data": data, "optimizer": {"lr": 2e-3}, "steps": 60}
    folder = pool.train(job)
    assert pool.json("status", pool.last)["progress"]["task"] == "replaced_token_detection"
    # To know only how often tokens are replaced would score about 0.4.
    assert history(folder, "validation")[-1]["metrics"]["discriminator_loss"] < 0.3
    _, found = transformers.ElectraForPreTraining.from_pretrained(
        folder / "model", output_loading_info=True
    )
    assert not any(found.values())


@pytest.mark.parametrize(
    "job",
    [
        {"model": {"config": MOBILE}},
        {"model": {"config": ELECTRA}, "task": "replaced_token_detection"},
        {"model": {"config": BERT}, "task": "classification"},
        {"model": {"config": BART}, "engine": "transformers"},
    ],
)
def test_a_model_alone_passes_verify_and_bench(pool, job):
    file = pool.file_of(job | {"batch": {"size": 4}})
    assert pool.json("verify", file)["match"]
    [printed] = json.loads(pool.call("bench", file, "--seconds", 0, "--json").stdout)
    assert printed["tokens_per_second"] >= printed["targets_per_second"] > 0


def test_a_translator_learns_with_a_prefix_and_is_scored_by_bleu(pool, tmp_path):
    rows = [{"translation": {"en": q, "xx": f"it is the {a} now"}} for q, a in FACTS.items()]
    t5 = {"model_type": "t5", "vocab_size": 512, "d_model": 32, "d_kv": 8, "d_ff": 48}
    t5 |= {"num_layers": 1, "num_heads": 4, "dropout_rate": 0}
    data = {"train": (train := write_lines(tmp_path / "a.jsonl", rows)), "valid": train}
    data |= {"text_field": "translation.en", "target_field": "translation.xx"}
    data |= {"tokenizer": tokenizer_of("roberta"), "source_prefix": "say: "}
    job = {"model": {"config": t5}, "data": data, "optimizer": {"lr": 1e-2}, "steps": 150}
    folder = pool.train(job | {"batch": {"size": 4}, "sample": {"prompts": ["two"]}})
    assert history(folder, "validation")[-1]["bleu"] == pytest.approx(100)
    assert history(folder, "sample")[-1]["answers"][0]["text"] == "it is the scale now"
    assert (folder / "hypotheses/step-150.txt").read_text().splitlines()[0] == "it is the loss now"
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    ids = model.generate(**tokenizer("say: four", return_tensors="pt"), max_new_tokens=30)
    assert tokenizer.decode(ids[0], skip_special_tokens=True).strip() == "it is the half now"

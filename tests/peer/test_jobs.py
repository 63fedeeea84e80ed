"""Real models learn from job files on the transformers engine, and their exports work."""

import csv
import json
import sys

import datasets
import peft
import pytest
import transformers
from harness import ROOT, halfstep, history


@pytest.fixture
def train(monkeypatch, tmp_path, folder):
    monkeypatch.setenv("HALFSTEP_PYTHON", sys.executable)

    def run(job):
        (tmp_path / "job.json").write_text(json.dumps(job, default=str))
        printed = halfstep("run", tmp_path / "job.json", "--dir", folder).stdout
        assert "engine: transformers" in printed

    return run


def rows_of(example):
    return list(map(json.loads, (ROOT / "examples" / example).read_text().splitlines()))


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M"], indirect=True)
def test_a_base_model_becomes_an_adapter_that_answers_and_stops(name, train, tmp_path, folder):
    chats = [row["messages"] for row in rows_of("chat.jsonl")]
    speakers = {"user": "human", "assistant": "gpt"}
    turns = [[{"from": speakers[m["role"]], "value": m["content"]} for m in chat] for chat in chats]
    datasets.Dataset.from_dict({"conversations": turns}).to_parquet(tmp_path / "chats.parquet")
    job = {"model": {"pretrained": name, "lora": {}}, "batch": {"size": 6}, "steps": 40}
    train(
        job
        | {"data": {"train": "chats.parquet", "chat_template": "plain"}, "optimizer": {"lr": 2e-3}}
    )

    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder / "adapter")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "adapter")
    for question, answer in chats:
        inputs = tokenizer.apply_chat_template(
            [question], add_generation_prompt=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, max_new_tokens=60)[0, inputs["input_ids"].shape[1] :]
        assert tokenizer.decode(ids).strip() == answer["content"] + tokenizer.eos_token


@pytest.mark.parametrize("name", ["distilbert/distilbert-base-uncased"], indirect=True)
def test_an_encoder_learns_to_classify_a_table(name, train, tmp_path, folder):
    with (tmp_path / "numbers.csv").open("w", encoding="utf-8-sig", newline="") as file:
        table = csv.writer(file, delimiter=";")
        table.writerow(["text", "label"])
        for row in rows_of("numbers.jsonl"):
            is_odd = row["source"].endswith(("one", "three", "five", "seven", "nine"))
            table.writerow([row["target"], "odd" if is_odd else "even"])
    data = {"train": "numbers.csv", "valid_fraction": 0.2}
    train({"model": {"pretrained": name}, "data": data, "epochs": 2, "optimizer": {"lr": 5e-5}})
    assert history(folder, "validation")[-1]["metrics"]["f1"] > 0.9
    classify = transformers.pipeline("text-classification", str(folder / "model"))
    found = classify(["nine hundred and forty seven", "eight hundred and thirty two"])
    assert [one["label"] for one in found] == ["odd", "even"]


@pytest.mark.parametrize("name", ["google-t5/t5-small"], indirect=True)
def test_an_encoder_decoder_learns_to_translate(name, train, folder):
    data = {"train": ROOT / "examples/numbers.jsonl", "valid_fraction": 0.1}
    job = {"model": {"pretrained": name}, "data": data | {"source_prefix": "read: "}}
    train(job | {"steps": 200, "optimizer": {"lr": 1e-3}})
    assert history(folder, "validation")[-1]["bleu"] > 80
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model")
    ids = model.generate(**tokenizer("read: four two six", return_tensors="pt"), max_new_tokens=20)
    assert tokenizer.decode(ids[0], skip_special_tokens=True) == "four hundred and twenty six"

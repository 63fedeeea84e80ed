"""The model that is trained and exported is the one that the folder and the job describe."""

import json
import re

import pytest
from harness import (
    FIXTURES,
    edit_json,
    edit_tensors,
    halfstep,
    history,
    read_tensors,
    sets,
    tensor_shapes,
    warnings,
    write_lines,
)

BASE = f"""\
model:
  config: {{model_type: llama, vocab_size: 384, hidden_size: 16, intermediate_size: 16,
            rope_theta: 500, num_hidden_layers: 1, num_attention_heads: 2,
            max_position_embeddings: 96}}
data: {{train: train.txt, valid: valid.txt, tokenizer: {FIXTURES}/text/chatml, sequence_length: 16}}
optimizer: {{lr: 3e-2}}
steps: 30
"""
TUNE = """\
model: {pretrained: base/model}
data: {train: train.txt, valid: valid.txt, sequence_length: 16}
optimizer: {lr: 0}
steps: 1
"""
CHAT = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}


@pytest.fixture
def base(job):
    """A trained model's folder. The job then takes a step from it that changes nothing."""
    job.write_text(BASE)
    halfstep("run", job, "--dir", job.parent / "base")
    job.write_text(TUNE)
    write_lines(job.parent / "chats.jsonl", [CHAT])
    return job.parent / "base/model"


def exported(folder, name="config.json"):
    return json.loads((folder / "model" / name).read_text())


def token_id(folder, content):
    tokens = json.loads((folder / "tokenizer.json").read_text())["added_tokens"]
    return next(token["id"] for token in tokens if token["content"] == content)


def advice_in(error):
    """The flags that an error says to set."""
    pairs = re.findall(r"(?:set|and) ((?:data|model)\.[\w.]+)(?:=| to )(\[[^]]*]|[\w+]+)", error)
    return [word for key, value in pairs for word in ("--set", f"{key}={value}")]


@pytest.mark.parametrize("own_file", [None, {"eos_token_id": 7, "top_k": 3}])
def test_an_export_that_learnt_chats_stops_at_the_end_of_a_turn(job, base, folder, own_file):
    if own_file:
        (base / "generation_config.json").write_text(json.dumps(own_file))
    data = f"{{train: chats.jsonl, tokenizer: {FIXTURES}/text/chatml}}"
    halfstep("run", job, "--dir", folder, *sets(data=data))
    generation = exported(folder, "generation_config.json")
    stops = {token_id(base, "<|endoftext|>"), token_id(base, "<|im_end|>")}
    assert set(generation["eos_token_id"]) == stops
    assert generation.get("top_k") == (own_file and 3)


def test_a_head_of_its_own_is_kept_whatever_the_config_says(job, base, folder):
    edit_json(base / "config.json", tie_word_embeddings=True)
    halfstep("run", job, "--dir", folder)
    expected = history(base.parent, "validation")[-1]["loss"]
    assert history(folder, "validation")[-1]["loss"] == pytest.approx(expected, abs=1e-6)
    assert exported(folder)["tie_word_embeddings"] is False


@pytest.mark.parametrize("key", ["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize("spelling", [4, 5])
def test_an_override_changes_only_what_it_names(job, base, folder, key, spelling):
    if spelling == 5:
        rope = {"rope_type": "default", "rope_theta": 500}
        edit_json(base / "config.json", rope_theta=None, rope_parameters=rope)
    halfstep(
        "run", job, "--dir", folder, "--set", f"model.config.{key}={{rope_type: linear, factor: 2}}"
    )
    config = exported(folder)
    assert (config["rope_theta"], config["rope_scaling"]) == (
        500,
        {"rope_type": "linear", "factor": 2},
    )


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
        ({"architectures": None}, "score.weight"),
    ],
)
def test_a_folder_of_another_model_is_refused_with_advice_that_works(
    job, base, folder, change, name
):
    edit_json(base / "config.json", **change)
    if name == "score.weight":
        edit_tensors(
            base / "model.safetensors", lambda all_: all_.update({name: ([1, 16], [0] * 16)})
        )
    error = halfstep("run", job, "--dir", folder, *sets(engine="native"), status=2).stderr
    assert name in error
    halfstep("run", job, "--dir", folder, *advice_in(error))
    assert exported(folder)["architectures"] == ["LlamaForCausalLM"]


def test_added_tokens_beyond_the_embedding_get_its_mean_row(job, base, folder):
    size = 1 + max(
        token["id"] for token in json.loads((base / "tokenizer.json").read_text())["added_tokens"]
    )
    new = {str(size + i): {"content": f"<new{i}>"} for i in range(386 - size)}
    edit_json(base / "tokenizer_config.json", added_tokens_decoder=new)
    write_lines(job.parent / "new.jsonl", [{"text": f"<new{385 - size}>" * 3}])
    halfstep("run", job, "--dir", folder, *sets(data="{train: new.jsonl}", batch__size=1))
    assert history(folder, "attempt")[0]["tokens"] == 3
    assert exported(folder)["vocab_size"] == 386
    after = read_tensors(folder / "model/model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        assert tensor_shapes(folder / "model/model.safetensors")[name][1] == [386, 16]
        mean = [sum(after[name][column : 384 * 16 : 16]) / 384 for column in range(16)]
        assert after[name][384 * 16 :] == pytest.approx(mean * 2, abs=1e-6)


def test_frozen_chat_tokens_that_were_never_trained_are_named_with_the_cure(job, base, tmp_path):
    def make_alike(tensors):
        rows = tensors["model.embed_tokens.weight"][1]
        for token in ("<|im_start|>", "<|im_end|>"):
            first = 16 * token_id(base, token)
            rows[first : first + 16] = [0.01] * 16

    edit_tensors(base / "model.safetensors", make_alike)
    flags = sets(data="{train: chats.jsonl}", model__lora="{}")
    halfstep("run", job, "--dir", tmp_path / "frozen", *flags)
    warning = warnings(tmp_path / "frozen")
    assert "<|im_start|>, <|im_end|>, which the pretrained model never learnt" in warning
    halfstep("run", job, "--dir", tmp_path / "cured", *flags, *advice_in(warning))
    assert not warnings(tmp_path / "cured")


def test_the_advice_on_a_rows_fields_leads_to_learning_the_answers(job, folder):
    row = {"instruction": "Add.", "input": "2, 3", "output": "five"}
    data = {"train": str(write_lines(job.parent / "rows.jsonl", [row]))}
    run = ["run", job, "--dir", folder]
    run += sets(engine="native", steps=1, batch__size=1, data=json.dumps(data))
    halfstep(*run, *advice_in(halfstep(*run, status=2).stderr))
    assert history(folder, "attempt")[0]["tokens"] == len("five\n")
    assert not warnings(folder)


def test_a_glob_that_takes_in_the_validation_file_is_told_of(job, folder):
    halfstep("run", job, "--dir", folder, *sets(data__train="'*.txt'"))
    assert "valid.txt, so validation scores text that the model has trained on" in warnings(folder)

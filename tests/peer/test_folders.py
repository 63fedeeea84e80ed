"""Small folders with the oddities of real ones, beside what `transformers` makes of them."""

import array
import json
import os
import shutil
import struct
from pathlib import Path

import pytest
import torch
import transformers
from harness import FIXTURES, edit_json, halfstep, history, write_lines

TEXT = "The <plan> <|x|>Half STEP, é<s>scale</s> of<|x|> loss.\n\n  12  3 e\u0301 IT'S"
CHAT = [
    {"role": "user", "content": "a <|im_end|>"},
    {"role": "assistant", "content": "\nHalf a step é. "},
    {"role": "user", "content": "b"},
    {"role": "assistant", "content": "Yes"},
]


def make_folder(folder, tokenizer, settings=None, family="Llama", **config):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = {"vocab_size": 1000, "num_hidden_layers": 1, "initializer_range": 0.5, **config}
    kind = getattr(transformers, f"{family}ForCausalLM")
    kind(kind.config_class(**sizes, **config)).save_pretrained(folder)
    shutil.copy(FIXTURES / "text" / tokenizer / "tokenizer.json", folder)
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"} | (
        settings or {}
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def train(folder, line, model=None, **settings):
    """Takes a step that changes nothing, unless `settings` say otherwise."""
    path = write_lines(folder.parent / "data.jsonl", [line])
    job = {
        "model": {"pretrained": str(folder), "config": model or {}},
        "data": {"train": str(path), "sequence_length": 200},
        "precision": {"recipe": "fp32"},
        "batch": {"size": 1},
        "optimizer": {"lr": 0},
        "steps": 1,
    }
    (folder.parent / "job.json").write_text(json.dumps(job | settings))
    halfstep("run", folder.parent / "job.json", "--dir", folder.parent / "run")
    return folder.parent / "run"


def cached_tokens():
    """The ids of the one sample, and whether each is predicted."""
    (path,) = Path(os.environ["HALFSTEP_CACHE"]).glob("*.tokens")
    content = path.read_bytes()
    words = array.array("i", content[: 4 * struct.unpack_from("<q", content, len(content) - 72)[0]])
    return [word % 2**29 for word in words], [int(word < 2**30) for word in words]


@pytest.mark.parametrize(
    ("tokenizer", "settings"),
    [
        ("chatml", {"added_tokens_decoder": {"999": {"content": "<plan>", "lstrip": True}}}),
        ("chatml", {"additional_special_tokens": ["<|x|>"], "pad_token": "<plan>"}),
        (
            "roberta",
            {
                "tokenizer_class": "GPT2Tokenizer",
                "add_prefix_space": True,
                "bos_token": "<s>",
                "unk_token": "<s>",
            },
        ),
        *[
            (tokenizer, {"tokenizer_class": f"{family}Tokenizer", "unk_token": "</s>"})
            for tokenizer in ("chatml", "llama_3")
            for family in ("GPT2", "GPTNeoX", "Qwen2")
        ],
        ("llama_3", {"tokenizer_class": "GPT2Tokenizer", "bos_token": None}),
        ("chatml", {"tokenizer_class": "RobertaTokenizer"}),
        ("llama_2", {"tokenizer_class": "LlamaTokenizer"}),
        ("llama_2", {"tokenizer_class": "LlamaTokenizerFast", "legacy": True}),
        ("bert", {"tokenizer_class": "BertTokenizer", "do_lower_case": False}),
    ],
)
def test_the_ids_are_those_of_autotokenizer(tmp_path, tokenizer, settings):
    folder = make_folder(tmp_path / "base", tokenizer, settings)
    train(folder, {"text": TEXT})
    expected = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, add_special_tokens=False)
    assert cached_tokens()[0][-1 - len(expected.input_ids) : -1] == expected.input_ids


@pytest.mark.parametrize("tokenizer", ["chatml", "llama_2", "metaspace_first"])
def test_the_tokens_that_a_template_marks_are_those_that_are_learnt(tmp_path, tokenizer):
    template = (
        "{% for m in messages %}{{ m.role }}: {% if m.role == 'assistant' %}{% generation %}"
        "{{ m.content + eos_token }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}"
        "{% endfor %}"
    )
    folder = make_folder(tmp_path / "base", tokenizer, {"chat_template": template})
    train(folder, {"messages": CHAT})
    expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        CHAT, return_assistant_tokens_mask=True
    )
    assert cached_tokens() == (expected.input_ids, expected.assistant_masks)


@pytest.mark.parametrize("tools", [None, [{"name": "f"}]])
@pytest.mark.parametrize("in_files", [False, True])
def test_named_templates_and_their_arguments_are_used_and_exported(tmp_path, tools, in_files):
    turns = "{{ mood }}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    templates = {"default": turns, "tool_use": "{{ tools | tojson }}" + turns}
    folder = make_folder(tmp_path / "base", "chatml", {"chat_template": templates})
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.save_pretrained(folder, save_jinja_files=in_files)
    run = train(
        folder, {"messages": CHAT, "tools": tools, "chat_template_kwargs": {"mood": "glad"}}
    )
    for place in (folder, run / "model"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(place)
        assert (
            cached_tokens()[0] == tokenizer.apply_chat_template(CHAT, tools, mood="glad").input_ids
        )


@pytest.mark.parametrize("oddity", ["own_head", "rope", "more_tokens"])
def test_the_loss_is_that_of_transformers_before_and_after_the_export(tmp_path, oddity):
    size = len(
        transformers.AutoTokenizer.from_pretrained(make_folder(tmp_path / "sized", "chatml"))
    )
    config = {"vocab_size": size - (oddity == "more_tokens"), "rope_theta": 50.0}
    folder = make_folder(tmp_path / "base", "chatml", **config)
    overrides, options = {}, {}
    if oddity == "own_head":
        edit_json(folder / "config.json", tie_word_embeddings=True)
    if oddity == "rope":
        overrides = {"rope_parameters": {"rope_type": "linear", "factor": 2.0}}
        options = {"rope_parameters": overrides["rope_parameters"] | {"rope_theta": 50.0}}
    run = train(folder, {"text": TEXT}, overrides)
    ids = torch.tensor([cached_tokens()[0]])
    original = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    if oddity == "more_tokens":
        original.resize_token_embeddings(size)
    for model in (original, transformers.AutoModelForCausalLM.from_pretrained(run / "model")):
        expected = model(ids, labels=ids).loss.item()
        assert history(run, "attempt")[0]["loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("family", "tokenizer", "tokenizer_class", "config", "overrides"),
    [
        ("Qwen3", "chatml", "Qwen2Tokenizer", {"head_dim": 12}, {}),
        ("Mistral", "llama_2", "LlamaTokenizer", {"sliding_window": None}, {}),
        # The default window of 4096, with the way out that its refusal names.
        ("Mistral", "llama_2", "LlamaTokenizer", {}, {"max_position_embeddings": 4096}),
    ],
)
def test_a_llama_variant_has_the_ids_and_the_loss_of_transformers_before_and_after_the_export(
    tmp_path, family, tokenizer, tokenizer_class, config, overrides
):
    settings = {"tokenizer_class": tokenizer_class, "unk_token": "</s>"}
    folder = make_folder(
        tmp_path / "base", tokenizer, settings, family, num_key_value_heads=1, **config
    )
    run = train(folder, {"text": TEXT}, overrides)
    ids = cached_tokens()[0]
    for place in (folder, run / "model"):
        text = transformers.AutoTokenizer.from_pretrained(place)(TEXT, add_special_tokens=False)
        assert ids[-1 - len(text.input_ids) : -1] == text.input_ids
        model = transformers.AutoModelForCausalLM.from_pretrained(place)
        expected = model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item()
        assert history(run, "attempt")[0]["loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_theta": 50, "rotary_pct": 1.0},
        {"partial_rotary_factor": 0.5},
        {"rope_theta": 7, "rotary_emb_base": 50, "rotary_pct": 0.5},
    ],
)
def test_a_gpt_neox_folder_has_the_rope_that_transformers_gives_it(tmp_path, keys):
    folder = make_folder(tmp_path / "base", "chatml", family="GPTNeoX")
    edit_json(folder / "config.json", rope_parameters=None, **keys)
    run = train(folder, {"text": TEXT})
    ids = torch.tensor([cached_tokens()[0]])
    for place in (folder, run / "model"):
        expected = transformers.AutoModelForCausalLM.from_pretrained(place)(ids, labels=ids).loss
        assert history(run, "attempt")[0]["loss"] == pytest.approx(expected.item(), abs=1e-4)


def test_transformers_stops_where_the_jobs_samples_do(tmp_path):
    settings = json.loads((FIXTURES / "text/chatml/tokenizer_config.json").read_text())
    folder = make_folder(
        tmp_path / "base", "chatml", settings, initializer_range=0.1, eos_token_id=0
    )
    sample = {"prompts": ["b"], "chat": True}
    run = train(folder, {"messages": CHAT[2:]}, optimizer={"lr": 0.03}, steps=60, sample=sample)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    prompt = tokenizer.apply_chat_template(
        CHAT[2:3], add_generation_prompt=True, return_tensors="pt"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    ids = model.generate(**prompt, max_new_tokens=20)[0, prompt.input_ids.numel() :]
    assert tokenizer.decode(ids) == "Yes<|im_end|>"
    assert history(run, "sample")[-1]["answers"][0]["text"] == "Yes"

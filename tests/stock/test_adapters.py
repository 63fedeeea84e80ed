"""PEFT adapters that either engine writes and starts from, and QLoRA."""

import json

import peft
import pytest
import torch
import transformers
from harness import history, warnings, write_lines
from pools import FACTS, FP32, LLAMA, chat, losses, save_model

both_engines = pytest.mark.parametrize("engine", ["native", "transformers"])
load = transformers.AutoModelForCausalLM.from_pretrained
IDS = torch.arange(5, 25)[None]
GPT2 = {"model_type": "gpt2", "n_layer": 2, "n_head": 2, "n_embd": 32, "vocab_size": 384}
GPT2 |= {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}


def tuning(tmp_path, config=LLAMA, **model):
    rows = [{"messages": chat(question, answer)} for question, answer in FACTS.items()]
    train = write_lines(tmp_path / "chats.jsonl", rows)
    return FP32 | {
        "model": {"pretrained": save_model(tmp_path / "base", config), **model},
        "data": {"train": train, "valid": train},
        "batch": {"size": 4},
        "optimizer": {"lr": 1e-2},
        "steps": 5,
    }


@both_engines
@pytest.mark.parametrize(
    ("config", "trainable"),
    [
        (LLAMA, []),
        (LLAMA, ["lm_head.weight", "*norm.weight"]),
        (GPT2, ["*.bias", "transformer.wte.weight"]),
    ],
)
def test_peft_makes_the_merged_model_of_the_adapter_and_each_engine_goes_on_from_it(
    pool, tmp_path, engine, config, trainable
):
    job = tuning(tmp_path, config, lora={"rank": 4, "alpha": 3}, trainable=trainable)
    folder = pool.train(job | {"engine": engine})
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(folder / "adapter")
    torch.testing.assert_close(
        adapted(IDS).logits, load(folder / "model")(IDS).logits, atol=1e-4, rtol=0
    )

    reached = history(folder, "validation")[-1]["loss"]
    model = {"pretrained": tmp_path / "base", "adapter": folder / "adapter"}
    more = [pool.train(job | {"model": model, "engine": e}) for e in ("native", "transformers")]
    assert losses(more[0])[0] == pytest.approx(reached, abs=1e-4)
    assert losses(more[1]) == pytest.approx(losses(more[0]), abs=1e-4)
    assert losses(more[0])[-1] < reached


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"use_rslora": True, "rank_pattern": {"v_proj": 2}},
    ],
)
def test_a_job_starts_from_an_adapter_that_peft_saved(pool, tmp_path, settings):
    job = tuning(tmp_path, LLAMA | {"tie_word_embeddings": True}, adapter=tmp_path / "adapter")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], **settings)
    model = peft.get_peft_model(load(tmp_path / "base"), config)
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.detach().normal_(0, 0.1)
    model.save_pretrained(tmp_path / "adapter")
    folder = pool.train(job | {"steps": 1, "optimizer": {"lr": 0}})
    assert pool.json("status", pool.last)["engine"] == ("transformers" if settings else "native")
    expected = model(IDS).logits
    torch.testing.assert_close(load(folder / "model")(IDS).logits, expected, atol=1e-4, rtol=0)
    again = peft.PeftModel.from_pretrained(load(tmp_path / "base"), folder / "adapter")
    torch.testing.assert_close(again(IDS).logits, expected, atol=1e-4, rtol=0)


@both_engines
def test_an_adapter_brings_the_config_and_the_template_that_it_was_trained_with(
    pool, tmp_path, engine
):
    job = tuning(tmp_path, lora={})
    job["model"]["config"] = {"rms_norm_eps": 0.01, "vocab_size": 400}
    if engine == "transformers":
        job["data"]["chat_template"] = "plain"
    folder = pool.train(job | {"engine": engine})
    reached = history(folder, "validation")[-1]["loss"]
    job["data"].pop("chat_template", None)
    scored = pool.json("evaluate", pool.file_of(job), folder / "adapter")
    assert scored["loss"] == pytest.approx(reached, abs=1e-4)
    model = {"pretrained": tmp_path / "base", "adapter": folder / "adapter"}
    for more, taken in (({}, "transformers"), ({"config": job["model"]["config"]}, "native")):
        assert losses(pool.train(job | {"model": model | more}))[0] == pytest.approx(
            reached, abs=1e-4
        )
        assert pool.json("status", pool.last)["engine"] == taken


def test_an_adapter_of_another_kind_or_model_is_refused(pool, tmp_path):
    job = tuning(tmp_path, adapter=tmp_path / "adapter")
    for config, settings, why in (
        (LLAMA, {"use_dora": True}, "not plain LoRA (use_dora)"),
        (LLAMA | {"hidden_size": 16}, {}, "was it made for another?"),
    ):
        model = load(save_model(tmp_path / "other", config))
        lora = peft.LoraConfig(target_modules=["q_proj"], **settings)
        peft.get_peft_model(model, lora).save_pretrained(tmp_path / "adapter")
        assert why in pool.refusal(job)


def test_dropout_changes_training_and_is_in_the_adapters_config(pool, tmp_path):
    plain = pool.train(tuning(tmp_path, lora={}))
    folder = pool.train(tuning(tmp_path, lora={"dropout": 0.5}))
    assert "only that engine has model.lora.dropout" in pool.call("status", pool.last).stdout
    assert losses(folder)[0] == pytest.approx(losses(plain)[0], abs=1e-5)
    assert abs(losses(folder)[-1] - losses(plain)[-1]) > 1e-3
    assert json.loads((folder / "adapter/adapter_config.json").read_text())["lora_dropout"] == 0.5


@pytest.mark.parametrize("recipe", ["fp32", "fp16", "bf16"])
def test_qlora_trains_on_four_bits_and_exports_what_it_trained(pool, tmp_path, recipe):
    wide = LLAMA | {"hidden_size": 64, "intermediate_size": 128}
    job = tuning(tmp_path, wide, lora={}, quantize="nf4") | {"precision": {"recipe": recipe}}
    folder = pool.train(job | {"steps": 10})
    assert losses(folder)[-1] < losses(folder)[0] - 1
    scored = pool.json("evaluate", pool.last)["loss"]
    assert scored == pytest.approx(history(folder, "validation")[-1]["loss"], abs=0.02)
    settings = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    base = load(tmp_path / "base", quantization_config=settings, device_map="cpu").train()
    adapted = peft.PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True)
    merged = load(folder / "model")
    torch.testing.assert_close(adapted(IDS).logits, merged(IDS).logits, atol=1e-3, rtol=0)


def test_new_chat_tokens_grow_the_vocabulary_and_are_named_if_frozen(pool, tmp_path):
    job = tuning(tmp_path, lora={})
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "base")
    tokenizer.add_tokens(["<|eot|>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path / "base")
    save_model(tmp_path / "base", LLAMA | {"vocab_size": len(tokenizer) - 1}, tokenizer=None)
    job["data"]["chat_template"] = "{% for m in messages %}{{ m.content }}<|eot|>{% endfor %}"
    told = warnings(pool.train(job))
    assert "the vocabulary grows" in told
    assert "the data has <|eot|>, which the pretrained model never learnt" in told

    job["model"]["trainable"] = ["model.embed_tokens.weight", "lm_head.weight"]
    folder = pool.train(job | {"steps": 60})
    assert "never learnt" not in warnings(folder)
    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder / "adapter")
    stops = transformers.GenerationConfig.from_pretrained(folder / "adapter")
    ids = model.generate(**tokenizer("two<|eot|>", return_tensors="pt"), generation_config=stops)
    assert tokenizer.decode(ids[0]) == "two<|eot|>scale<|eot|>"

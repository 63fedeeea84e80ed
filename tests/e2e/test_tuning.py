"""Fine-tuning, and generating text."""

import json
import shutil

import pytest
from harness import (
    FIXTURES,
    halfstep,
    history,
    model_bytes,
    read_tensors,
    sets,
    tensor_shapes,
    warnings,
    write_lines,
)

FACTS = {"one": "loss", "two": "scale", "three": "step", "four": "half"}
BASE = f"""\
model:
  config: {{model_type: llama, vocab_size: 384, hidden_size: 48, intermediate_size: 64,
            num_hidden_layers: 2, num_attention_heads: 4, num_key_value_heads: 2,
            max_position_embeddings: 96, initializer_range: 0.1}}
data: {{train: train.txt, tokenizer: {FIXTURES}/text/chatml, sequence_length: 16}}
steps: 5
"""
TUNE = """\
model: {pretrained: base/model}
data: {train: chats.jsonl}
batch: {size: 4}
steps: 60
optimizer: {lr: 1e-2}
"""


@pytest.fixture
def tune(job):
    """A job that teaches FACTS to a model which has hardly been trained."""
    job.write_text(BASE)
    halfstep("run", job, "--dir", job.parent / "base")
    turns = (
        [{"role": "user", "content": q}, {"role": "assistant", "content": a}]
        for q, a in FACTS.items()
    )
    write_lines(job.parent / "chats.jsonl", ({"messages": one} for one in turns))
    job.write_text(TUNE)
    return job


def test_it_learns_chats_shows_samples_and_exports_a_model_that_answers(tune, folder):
    sample = sets(
        sample="{prompts: [two], chat: true, per_epoch: 0.04, tokens: 9}", export__dtype="BF16"
    )
    output = halfstep("run", tune, "--dir", folder, "--workers", 2, *sample).stdout
    assert "step 60: sample\n  > two\n  | scale\n" in output
    assert [line["step"] for line in history(folder, "sample")] == [25, 50, 60]
    assert {dtype for dtype, _ in tensor_shapes(folder / "model/model.safetensors").values()} == {
        "BF16"
    }
    assert "chat_template" in (folder / "model/tokenizer_config.json").read_text()
    answered = halfstep("generate", folder / "model", "--chat", *FACTS)
    assert answered.stdout.split() == list(FACTS.values())
    assert "add --chat" not in answered.stderr
    assert "add --chat" in halfstep("generate", folder / "model", "two", "--tokens", 1).stderr
    last = ("--checkpoint", folder / "checkpoints/step-60", "--chat", "--json", "--input", "-")
    assert json.loads(halfstep("generate", tune, *last, input="four\r\n").stdout) == {
        "prompt": "four",
        "text": "half",
    }
    for saved in ("four\rfour\r", "\ufefffour\r\n\ufefffour\r\n"):
        answers = halfstep("generate", tune, *last, input=saved).stdout.splitlines()
        assert [json.loads(answer)["prompt"] for answer in answers] == ["four", "four"]


def test_sampling_follows_its_seed_and_prints_the_prompt_first(tune):
    def draw(*flags):
        return halfstep(
            "generate", tune.parent / "base/model", "Once", "--tokens", 8, *flags
        ).stdout

    assert draw().startswith("Once")
    assert draw() == draw("--top-k", 1) != draw("--temperature", 2) == draw("--temperature", 2)
    assert draw("--temperature", 2) != draw("--temperature", 2, "--seed", 7)
    for flags, why in (
        (("--beam-size", 2), "is for translation"),
        (("a b " * 99,), "has 96 positions"),
    ):
        assert why in halfstep("generate", tune.parent / "base/model", *flags, status=2).stderr


def test_adapters_alone_are_in_checkpoints_and_any_workers_resume_to_the_same_bits(
    tune, folder, tmp_path
):
    lora = sets(model__lora="{rank: 4, targets: [q_proj, v_proj]}", precision__reduce="exact")
    halfstep("run", tune, "--dir", tmp_path / "whole", *lora, *sets(steps=8))
    halfstep("run", tune, "--dir", folder, "--workers", 3, *lora, *sets(steps=4))
    halfstep(
        "run", tune, "--dir", folder, "--workers", 2, *lora, *sets(steps=8, model__recompute="true")
    )
    assert model_bytes(folder) == model_bytes(tmp_path / "whole")
    assert all(".lora_" in name for name in read_tensors(*folder.glob("checkpoints/step-8/shard*")))
    before, after = (
        read_tensors(run / "model/model.safetensors") for run in (tmp_path / "base", folder)
    )
    assert {name.split(".")[-2] for name in before if before[name] != after[name]} == {
        "q_proj",
        "v_proj",
    }

    shutil.copy(folder / "model/model.safetensors", tmp_path / "base/model")
    error = halfstep("run", tune, "--dir", folder, *lora, *sets(steps=9), status=2).stderr
    assert "does not have the frozen weights that the job began with" in error


def test_what_is_cut_is_told_and_data_that_changed_is_refused(tune, folder):
    texts = [{"text": "half " * count} for count in (1, 2, 3, 50, 60)]
    write_lines(tune.parent / "chats.jsonl", texts)
    short = sets(data__sequence_length=30, data__valid_fraction=0.2)
    halfstep("run", tune, "--dir", folder, *short, *sets(steps=2))
    assert "data.train: cut 2 of 5 samples" in warnings(folder)
    assert len(history(folder, "validation")) == 1
    write_lines(tune.parent / "chats.jsonl", [*texts[1:], {"text": "other"}])
    assert "is not the text" in halfstep("run", tune, "--dir", folder, *short, status=2).stderr


def test_a_hub_name_resolves_through_the_cache_also_for_a_confined_job(
    tune, guarded, tmp_path, monkeypatch
):
    repository = tmp_path / ".hub/models--owner--tiny"
    for part in ("refs", "snapshots/abc1"):
        (repository / part).mkdir(parents=True)
    (repository / "refs/main").write_text("abc1")
    shutil.move(tmp_path / "base/model", repository / "blobs")
    for blob in (repository / "blobs").iterdir():
        (repository / "snapshots/abc1" / blob.name).symlink_to(f"../../blobs/{blob.name}")
    monkeypatch.setenv("HF_HUB_CACHE", str(repository.parent))
    monkeypatch.delenv("HALFSTEP_CACHE")
    guarded.hire()
    guarded.call("cp", tmp_path / "chats.jsonl", "volume:")
    guarded.call("submit", tune, "--watch", *sets(model__pretrained="owner/tiny"))
    assert list(guarded.volume.glob("token-cache/*.tokens"))
    model = guarded.json("status", "job-1")["folder"] + "/model"
    assert guarded.call("generate", model, "--chat", "three").stdout == "step\n"
    assert "hf download owner/other" in guarded.call("generate", "owner/other", status=2).stderr


def test_the_mean_of_the_last_checkpoints_is_what_is_validated_and_exported(job, folder):
    halfstep(
        "run",
        job,
        "--dir",
        folder,
        "--workers",
        2,
        *sets(checkpoint="{every_steps: 2, average_last: 4}"),
    )
    saved = [
        read_tensors(*folder.glob(f"checkpoints/step-{step}/shard*")) for step in (6, 8, 10, 12)
    ]
    for name, values in read_tensors(folder / "model/model.safetensors").items():
        mean = [
            sum(each) / 4 for each in zip(*(one[f"master/{name}"] for one in saved), strict=True)
        ]
        assert values == pytest.approx(mean, rel=1e-6)
    own, averaged = history(folder, "validation")
    assert ("averaged" in own, averaged["averaged"]) == (False, 4)
    again = sets(model=f"{{pretrained: {folder}/model}}", steps=1, optimizer__lr=0)
    halfstep("run", job, "--dir", folder / "again", *again)
    assert history(folder / "again", "validation")[0]["loss"] == pytest.approx(
        averaged["loss"], abs=1e-6
    )
    assert abs(own["loss"] - averaged["loss"]) > 0.01


def test_turning_a_feature_off_leaves_out_the_files_keys_for_it(job, folder):
    job.write_text(
        job.read_text()
        + "validate: {every_steps: 3, patience: 1, metric: accuracy, goal: max}\n"
        + "workers: {shard_optimizer: true, shard_copies: 1}\n"
    )
    run = ["run", job, "--dir", folder, *sets(optimizer__lr=0, steps=12)]
    halfstep(*run)
    assert history(folder, "attempt")[-1]["step"] == 6
    halfstep(*run, *sets(validate__patience="null", workers__shard_optimizer=False))
    assert history(folder, "attempt")[-1]["step"] == 12


def test_it_stops_when_its_patience_runs_out_and_goes_on_with_more(job, folder):
    idle = sets(optimizer__lr=0, steps=1000)
    halfstep("run", job, "--dir", folder, *idle, *sets(validate="{every_steps: 3, patience: 2}"))
    assert [line.get("stops") for line in history(folder, "validation")] == [None, None, True]
    halfstep("run", job, "--dir", folder, *idle, *sets(validate="{every_steps: 3, patience: 3}"))
    assert [line["step"] for line in history(folder, "validation")] == [3, 6, 9, 12]
    assert [line["step"] for line in history(folder, "export")] == [3, 3]

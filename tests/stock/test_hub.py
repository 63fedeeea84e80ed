"""Models and data sets by their names on a hub, and what a job may download, read and run."""

import json
import shutil

import pytest
import torch
from harness import edit_json, halfstep, history, model_bytes, write_lines
from mock_hub import TOKEN, MockHub
from pools import LLAMA, Pool, save_model, shown
from safetensors.torch import load_file

PHI = LLAMA | {"model_type": "phi"}
CARD = """---
configs:
- config_name: small
  data_files:
  - {split: train, path: small/a*}
  - {split: extra, path: small/b.csv}
- {config_name: large, data_files: large/*}
---
"""
OWN_CODE = """\
import pathlib
import transformers

pathlib.Path({mark!r}).touch()


class OwnConfig(transformers.PhiConfig):
    model_type = "own"


class OwnModel(transformers.PhiForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    server = MockHub()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setenv("HF_HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def confined(hub, tmp_path_factory):
    volume = tmp_path_factory.mktemp("volume")
    running = Pool(volume, "--data-root", volume)
    write_lines(volume / "rows.jsonl", [{"text": "half a step"}])
    yield running
    running.close()


def job_of(pretrained, train="rows.jsonl", **model):
    return {"model": {"pretrained": pretrained, **model}, "data": {"train": train}, "steps": 1}


def test_run_downloads_a_gated_model_and_keeps_to_its_commit(hub, tmp_path, folder, monkeypatch):
    wide = LLAMA | {"vocab_size": 8000}
    commit = hub.publish("owner/tiny", save_model(tmp_path / "first", wide))
    hub.gated.add("owner/tiny")
    write_lines(tmp_path / "rows.jsonl", [{"text": "half a step"}])
    (job := tmp_path / "job.json").write_text(json.dumps(job_of("owner/tiny", lora={})))
    assert "owner/tiny is gated" in halfstep("run", job, "--dir", folder, status=2).stderr
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    result = halfstep("run", job, "--dir", folder)
    assert "downloading owner/tiny" in result.stderr
    assert "transformers" not in result.stdout
    manifest = json.loads((folder / "checkpoints/step-1/manifest.json").read_text())
    assert manifest["spec"]["model"]["commit"] == commit
    assert json.loads((folder / "adapter/adapter_config.json").read_text())["revision"] == commit
    halfstep("preview", job, "--set", "engine=transformers")  # From the cache, this time.

    # The main branch moves on, in the cache too.
    later = hub.publish("owner/tiny", save_model(tmp_path / "later", wide | {"hidden_size": 16}))
    halfstep("run", job, "--dir", tmp_path / "other", "--set", f"model.revision={later}")
    next(tmp_path.parent.glob("home*/hub/models--owner--tiny/refs/main")).write_text(later)
    halfstep("run", job, "--dir", folder, "--set", "steps=2")
    assert len(model_bytes(folder)) > len(model_bytes(tmp_path / "other"))
    for key, why in (("revision=v9", "no such branch"), ("pretrained=owner/no", "nor on the hub")):
        assert (
            why in halfstep("run", job, "--dir", folder, "--set", f"model.{key}", status=2).stderr
        )


def test_a_data_set_on_the_hub_gives_the_split_and_subset_that_are_named(hub, confined, tmp_path):
    files = {
        "plain/data/train-0.csv": "007",
        "plain/data/validation-0.csv": "held",
        "carded/small/a1.csv": "first",
        "carded/small/b.csv": "second",
        "carded/large/c.csv": "third",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"text\n_{text}\n")
    (tmp_path / "carded/README.md").write_text(CARD)
    old = hub.publish("owner/plain", tmp_path / "plain")
    (tmp_path / "plain/data/train-0.csv").write_text("text\n_new\n")
    for name in ("plain", "carded"):
        hub.publish(f"owner/{name}", tmp_path / name)
    commit = hub.publish("owner/phi", save_model(tmp_path / "phi", PHI), branch="v1")
    confined.hire("native")
    confined.hire("transformers", "--allow-downloads")

    def job(source):
        return job_of("owner/phi", source, revision="v1")

    for source, text in {
        "owner/plain": "new",
        f"owner/plain@{old}": "007",
        "owner/plain:validation": "held",
        "owner/carded:small/train": "first",
        "owner/carded:small/extra": "second",
        "hf://datasets/owner/carded/large/*.csv": "third",
    }.items():
        assert shown(confined.preview(job(source))) == [f"_⟦{text}<|endoftext|>⟧"]
    assert "model.safetensors" not in hub.downloads
    assert "the subsets small, large" in confined.preview_refusal(job("owner/carded"))
    assert "nor on the hub" in confined.preview_refusal(job("owner/none"))

    whole = job("owner/plain")
    whole["data"]["valid"] = "owner/plain"
    assert len(history(confined.train(whole), "validation")) == 1
    assert confined.json("status", confined.last)["spec"]["model"]["commit"] == commit


def test_a_url_is_read_unless_paths_are_confined(hub, pool, confined, tmp_path):
    (tmp_path / "rows.csv").write_text("text\n_far\n")
    hub.publish("owner/files", tmp_path)
    base = save_model(confined.volume / "base", PHI)
    job = job_of(base, f"{hub.url}/owner/files/resolve/main/rows.csv")
    assert shown(pool.preview(job)) == ["_⟦far<|endoftext|>⟧"]
    confined.hire("transformers", "--allow-downloads")
    assert "is a URL" in confined.refusal(job)
    assert "is a URL" in confined.preview_refusal(job)
    assert hub.downloads == ["rows.csv"]


def test_a_confined_job_downloads_nothing_and_reads_no_pickle_and_nothing_outside(
    hub, pool, confined, tmp_path
):
    outside = save_model(tmp_path / "outside", PHI)
    hub.publish("owner/phi", outside)
    confined.hire("transformers")
    assert "--allow-downloads" in confined.refusal(job_of("owner/phi"))
    base = shutil.copytree(outside, confined.volume / "base")
    assert "--allow-downloads" in confined.refusal(job_of("base", "owner/data"))
    assert not hub.downloads
    confined.train(job_of("base"))
    assert (
        confined.json("status", confined.last)["engine_reason"] == "no native worker was connected"
    )

    def copy(name):
        return shutil.copytree(base, confined.volume / name)

    pickled = copy("pickled")
    torch.save(load_file(pickled / "model.safetensors"), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    pool.train(job_of(pickled, confined.volume / "rows.jsonl"))
    (copy("linked") / "vocab.txt").symlink_to(outside / "config.json")
    edit_json(copy("named") / "tokenizer_config.json", vocab_file=str(outside / "config.json"))
    (copy("sharded") / "model.safetensors").unlink()
    index = {"weight_map": {"a": str(outside / "model.safetensors")}}
    (confined.volume / "sharded/model.safetensors.index.json").write_text(json.dumps(index))
    (confined.volume / "adapter").mkdir()
    (confined.volume / "adapter/adapter_config.json").write_text(
        json.dumps({"base_model_name_or_path": str(outside)})
    )
    for name, why in {
        "pickled": "only pickled weights",
        "linked": "outside the folders",
        "named": "names a file that is outside",
        "sharded": "only files beside it",
        "adapter": "outside the folders",
    }.items():
        assert why in confined.refusal(job_of(name))


def test_a_folders_code_runs_only_for_whoever_starts_the_worker(hub, pool, tmp_path, folder):
    base, mark = save_model(tmp_path / "base", PHI), tmp_path / "it ran"
    (base / "own.py").write_text(OWN_CODE.format(mark=str(mark)))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    train = write_lines(tmp_path / "rows.jsonl", [{"text": "half a step"}])
    for key, value, why in (
        ("auto_map", classes, "a job cannot ask"),
        ("attn_implementation", "owner/kernel", "must be one of eager"),
        ("trust_remote_code", True, "is not a key"),
    ):
        assert why in pool.refusal(job_of(base, train, config={key: value}))
    edit_json(base / "config.json", auto_map=classes, model_type="own", architectures=["OwnModel"])
    assert "--trust-remote-code" in pool.refusal(job_of(base, train))
    assert not mark.exists()
    halfstep("run", pool.file_of(job_of(base, train)), "--dir", folder, "--trust-remote-code")
    assert mark.exists()
    assert (folder / "model/own.py").exists()

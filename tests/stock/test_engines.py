"""How a job comes to its engine, and what the transformers engine keeps through faults."""

import bz2
import json
import os
import shutil
import signal

import pytest
from harness import (
    FIXTURES,
    FOR_EVER,
    fetch,
    halfstep,
    history,
    model_bytes,
    pids,
    scrape,
    sets,
    wait_for,
    wait_for_steps,
    write_lines,
)
from pools import FACTS, FP32, LLAMA, Pool, chat, losses, save_model

PHI = LLAMA | {"model_type": "phi", "resid_pdrop": 0.1}


@pytest.fixture
def facts(tmp_path):
    """Chats in ShareGPT's form, which the native engine does not read."""
    turns = ([{"from": "human", "value": q}, {"from": "gpt", "value": a}] for q, a in FACTS.items())
    (tmp_path / "facts.json").write_text(json.dumps([{"conversations": one} for one in turns]))
    return {
        "model": {"pretrained": save_model(tmp_path / "base", LLAMA)},
        "data": {"train": tmp_path / "facts.json", "valid": tmp_path / "facts.json"},
        "batch": {"size": 4},
        "optimizer": {"lr": 1e-2},
        "steps": 40,
    }


def test_a_job_goes_on_from_its_archive_in_an_empty_folder(pool, facts, tmp_path):
    job, archive = pool.file_of(facts), ("--archive", tmp_path / "archive")
    halfstep("run", job, "--dir", tmp_path / "whole", *sets(steps=8))
    halfstep("run", job, "--dir", tmp_path / "first", *archive, *sets(steps=4))
    halfstep("run", job, "--dir", tmp_path / "rest", *archive, *sets(steps=8))
    assert [line["step"] for line in history(tmp_path / "rest", "attempt")] == [5, 6, 7, 8]
    assert model_bytes(tmp_path / "rest") == model_bytes(tmp_path / "whole")


def test_run_starts_the_workers_that_the_job_turns_out_to_need(pool, facts, folder, tmp_path):
    job = pool.file_of(facts | {"checkpoint": {"every_steps": 20}})
    printed = halfstep("run", job, "--dir", folder, "--workers", 2).stdout
    assert "engine: transformers, because the native engine cannot do it: data.train" in printed
    assert {line["workers"] for line in history(folder, "attempt")} == {2}
    assert halfstep("generate", folder, "--chat", *FACTS).stdout.split() == list(FACTS.values())
    assert "add --chat" in halfstep("generate", folder, "two", "--tokens", 1).stderr
    assert "only the transformers engine can load its checkpoints" in (
        halfstep("run", job, "--dir", folder, *sets(engine="native"), status=2).stderr
    )
    halfstep("export", folder, "--step", 20, "--to", tmp_path / "early")
    scores = [
        pool.json("evaluate", job, *flags)["loss"]
        for flags in ([tmp_path / "early"], ["--checkpoint", folder / "checkpoints/step-20"])
    ]
    assert scores[0] == pytest.approx(scores[1], abs=1e-4)
    assert scores[0] > history(folder, "validation")[-1]["loss"]


def test_a_job_waits_for_its_engine_and_keeps_it_through_a_restart(facts, tmp_path):
    cluster = Pool(tmp_path)
    try:
        cluster.hire("native")
        name, folder = cluster.start_job(facts | {"steps": FOR_EVER})
        wait_for(lambda: "--engine transformers" in cluster.json("status", name)["reason"])
        assert (
            "transformers, because the native engine cannot" in cluster.call("status", name).stdout
        )
        assert "is not a key" in cluster.refusal(facts | {"model": {"config": LLAMA | {"x": 1}}})
        metrics = cluster.hire("transformers")
        wait_for_steps(folder, 3)
        assert fetch(f"http://{metrics}/readyz") == fetch(f"http://{metrics}/healthz") == "ok\n"
        series = {key.partition("{")[0]: value for key, value in scrape(metrics).items()}
        assert series["halfstep_worker_processed_tokens_total"] > 0
        progress = cluster.json("status", name)["progress"]
        assert progress["tokens_per_second"] > 2 * progress["targets_per_second"]

        cluster.coordinator.kill()
        cluster.coordinator.wait()
        cluster.start_coordinator()
        wait_for_steps(folder, 20)
        assert not history(folder, "rollback")
        cluster.workers[1].terminate()
        assert cluster.workers[1].wait() == 0
        assert cluster.json("status", name)["checkpoints"]
        assert cluster.json("status", name)["engine"] == "transformers"
    finally:
        cluster.close()


def test_a_checkpoint_in_a_new_folder_brings_its_engine(pool, facts, tmp_path, folder):
    train = write_lines(tmp_path / "chats.jsonl", [{"messages": chat("a", "b")}])
    job = facts | {"data": {"train": train}, "steps": 2}
    first = pool.train(job | {"engine": "transformers"})
    shutil.copytree(first / "checkpoints", folder / "checkpoints")
    printed = halfstep("run", pool.file_of(job | {"steps": 3}), "--dir", folder).stdout
    assert "engine: transformers, because that engine wrote the job's checkpoints" in printed
    assert len(losses(folder)) == 1


def test_a_stored_checkpoint_goes_on_as_its_own_run_did(tmp_path):
    stored = shutil.copytree(FIXTURES / "transformers_format_1", tmp_path / "stored")
    halfstep("run", stored / "job.yaml", "--dir", stored)
    expected = json.loads((stored / "next_losses.json").read_text())
    assert losses(stored) == pytest.approx(expected, rel=1e-5)


def test_kills_and_workers_change_no_bit(pool, facts, tmp_path, folder, background):
    model = {"pretrained": save_model(tmp_path / "phi", PHI), "lora": {"dropout": 0.1}}
    job = facts | {"model": model, "precision": {"reduce": "exact"}, "steps": 900}
    whole = pool.train(job | {"optimizer": {"lr": 1e-4}})
    run = background(
        "run", pool.file_of(job | {"optimizer": {"lr": 1e-4}}), "--dir", folder, "--workers", 2
    )
    for victim in (2, 0):
        wait_for_steps(folder, 5)
        os.kill(pids(folder)[victim], signal.SIGKILL)
    printed = run.stdout.read()
    assert (run.wait(), printed.count("was restarted")) == (0, 2), printed
    assert model_bytes(folder) == model_bytes(whole)


def test_settings_change_and_changed_inputs_are_refused(pool, facts, tmp_path):
    model = {"pretrained": save_model(tmp_path / "phi", PHI), "lora": {}}
    folder = pool.train(facts | {"model": model, "steps": 2})
    groups = '[{match: ["*.lora_B.*"], lr_multiplier: 2}]'
    pool.call("resume", pool.last, "--watch", *sets(steps=4, optimizer__groups=groups))
    assert len(losses(folder)) == 4
    more = ("resume", pool.last, "--watch", *sets(steps=6))
    save_model(tmp_path / "phi", PHI | {"initializer_range": 0.2})
    assert "does not have the frozen weights" in pool.call(*more, status=2).stderr
    write_lines(tmp_path / "facts.json", [{"text": "other"}])
    assert "is not the text that the job began with" in pool.call(*more, status=2).stderr


@pytest.mark.parametrize("form", ["chats", "text"])
def test_the_native_engine_trains_on_a_prepared_file_as_the_other_does_on_its_source(
    pool, facts, tmp_path, form
):
    if form == "text":
        (tmp_path / "a.txt.bz2").write_bytes(bz2.compress(repr(LLAMA).encode() * 9))
        facts["data"] = {
            "train": tmp_path / "a.txt.bz2",
            "sequence_length": 16,
            "valid_fraction": 0.2,
        }
    job = facts | FP32 | {"steps": 6}
    made = halfstep("prepare", pool.file_of(job), "--to", tmp_path / "all.bin", "--json")
    data = json.loads(made.stdout)["data"]
    expected, actual = pool.train(job), pool.train(job | {"data": data})
    assert pool.json("status", pool.last)["engine"] == "native"
    assert losses(actual) == pytest.approx(losses(expected), abs=1e-4)
    ours, theirs = (history(one, "validation")[-1]["loss"] for one in (actual, expected))
    assert ours == pytest.approx(theirs, abs=1e-4)
    assert "was prepared for causal_lm with a data.sequence_length of" in pool.refusal(
        job | {"data": data | {"sequence_length": 8}}
    )
    (tmp_path / "all.bin").write_bytes(b"\1" + (tmp_path / "all.bin").read_bytes())
    assert "make it again with `halfstep prepare`" in pool.refusal(job | {"data": data})


def test_a_fault_is_explained_with_the_rows_that_had_it(pool, facts):
    drills = [{"fault": "forward_nan", "attempts": [2]}]
    folder = pool.train(facts | {"steps": 3, "drills": drills})
    (fault,) = [line for line in history(folder, "attempt") if line.get("drill")]
    assert fault["batch"]["involved"][0]["file"].endswith("facts.json")
    assert len(losses(folder)) == 3

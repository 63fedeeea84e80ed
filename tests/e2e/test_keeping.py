"""Sound weights and other people's files are kept, and what changes under a job is noticed."""

import re
import shutil
from pathlib import Path

import pytest
from harness import (
    FIXTURES,
    FOR_EVER,
    Cluster,
    applied_steps,
    checkpoints,
    edit_json,
    halfstep,
    history,
    model_bytes,
    read_tensors,
    sets,
    wait_for,
    wait_for_steps,
    warnings,
)

BPE = sets(data__tokenizer=FIXTURES / "text/chatml", model__config__vocab_size=384)


def test_validation_that_does_not_fit_takes_fewer_samples(job, cluster):
    cluster.add_worker("--device", "cpu", "--memory-limit", "3MiB")
    lines = {"train": ["a"] * 64, "valid": ["half step " * 50] * 64}
    for name, texts in lines.items():
        (job.parent / f"{name}.jsonl").write_text("".join(f'{{"text": "{t}"}}\n' for t in texts))
    flags = sets(data="{train: train.jsonl, valid: valid.jsonl}", model__config__n_positions=256)
    cluster.call("submit", job, "--watch", *flags, *sets(batch__size=32, steps=2))
    folder = cluster.volume / cluster.json("status", "job-1")["folder"]
    assert "validation takes" in warnings(folder)
    assert history(folder, "validation")[0]["tokens"] == 64 * 256


@pytest.mark.parametrize("name", ["train.txt", "valid.txt"])
@pytest.mark.parametrize("change", [str.upper, lambda text: text[:40]], ids=["same_size", "cut"])
def test_data_that_changes_stops_the_job_with_a_checkpoint(job, folder, background, name, change):
    flags = sets(steps=FOR_EVER, validate__every_steps=50, checkpoint__every_steps=0)
    run = background("run", job, "--dir", folder, "--workers", 2, *flags)
    wait_for_steps(folder, 5)
    path = job.parent / name
    path.write_text(change(path.read_text()))
    assert f"{name} was changed while the job was reading it" in run.communicate(timeout=60)[0]
    assert run.returncode == 2
    assert checkpoints(folder) == applied_steps(folder)[-1:]


def test_a_finished_model_is_not_trained_again_from_the_start_unasked(job, folder):
    halfstep("run", job, "--dir", folder)
    finished = model_bytes(folder)
    again = halfstep("run", job, "--dir", folder, *sets(optimizer__lr=1))
    assert "no step was left" in again.stdout
    assert "the weights are as they were" in again.stdout
    shutil.rmtree(folder / "checkpoints")
    more = ["run", job, "--dir", folder, *sets(steps=13)]
    assert "--from-step 0" in halfstep(*more, status=2).stderr
    assert model_bytes(folder) == finished
    halfstep(*more, "--from-step", 0)
    assert model_bytes(folder) != finished


@pytest.mark.parametrize("recipe", ["fp16", "bf16"])
@pytest.mark.parametrize("data", ["{train: train.txt}", "{train: train.txt, valid: valid.txt}"])
def test_a_ruined_model_does_not_replace_a_good_one(job, folder, recipe, data):
    run = ["run", job, "--dir", folder, *sets(precision__recipe=recipe, data=data)]
    halfstep(*run, *sets(checkpoint__keep=1))
    good = model_bytes(folder)
    ruin = sets(steps=13, optimizer__lr=1e5, checkpoint__keep=1)
    assert "the earlier model stays" in halfstep(*run, *ruin, status=1).stderr
    assert model_bytes(folder) == good
    assert checkpoints(folder) == [12]
    halfstep(*run, *sets(steps=13))


def test_an_early_stop_exports_the_best_weights(job, folder):
    (job.parent / "valid.txt").write_text("half step QXZ JKQ " * 40)
    flags = sets(steps=200, optimizer__lr=1e-2, validate="{every_steps: 5, patience: 2}")
    halfstep("run", job, "--dir", folder, *flags)
    validations = history(folder, "validation")
    best = min(validations, key=lambda line: line["loss"])["step"]
    assert (best + 10, history(folder, "export")[0]["step"]) == (validations[-1]["step"], best)
    kept = read_tensors(*(folder / f"checkpoints/step-{best}").glob("*.safetensors"))
    for name, values in read_tensors(folder / "model/model.safetensors").items():
        assert values == kept[f"master/{name}"]

    (job.parent / "valid.txt").write_text("loss scale barrier VW " * 40)
    halfstep("run", job, "--dir", folder, *flags)
    assert "the best score starts again" in warnings(folder)
    assert applied_steps(folder)[-1] >= best + 25


def test_early_stopping_that_is_added_later_must_beat_the_best_checkpoint(job, folder):
    (job.parent / "valid.txt").write_text("half step QXZ JKQ " * 40)
    flags = sets(
        optimizer__lr=1e-2, validate__every_steps=5, checkpoint="{every_steps: 5, keep: 1}"
    )
    halfstep("run", job, "--dir", folder, *flags, *sets(steps=60))
    best = min(history(folder, "validation"), key=lambda line: line["loss"])["step"]
    assert checkpoints(folder) == [best, 60]
    patient = ["run", job, "--dir", folder, *flags, *sets(steps=200, validate__patience=2)]
    halfstep(*patient)
    assert (checkpoints(folder), history(folder, "export")[-1]["step"]) == ([best, 70], best)

    exported = model_bytes(folder)
    shutil.rmtree(folder / f"checkpoints/step-{best}")
    assert "stays as it is" in halfstep(*patient).stdout
    assert model_bytes(folder) == exported


def test_a_stop_between_checkpoints_does_not_change_the_mean(job, tmp_path):
    flags = sets(checkpoint="{every_steps: 4, average_last: 3}")
    halfstep("run", job, "--dir", tmp_path / "calm", *flags)
    for steps in (9, 10, 12):
        halfstep("run", job, "--dir", tmp_path / "stopped", *flags, *sets(steps=steps))
    assert model_bytes(tmp_path / "stopped") == model_bytes(tmp_path / "calm")


@pytest.mark.parametrize(
    "name", [".trash/a", ".staging/a", "run.json", "history.jsonl", "checkpoints/step-5/a"]
)
def test_a_folder_with_someones_files_under_a_runs_names_is_refused(job, folder, name):
    (folder / name).parent.mkdir(parents=True)
    (folder / name).write_text('{"mine": 1}\n')
    before = sorted(folder.rglob("*"))
    assert "is not Halfstep's" in halfstep("run", job, "--dir", ".", cwd=folder, status=2).stderr
    assert sorted(folder.rglob("*")) == before


def test_a_rollback_sets_the_later_checkpoints_aside_within_keep(job, folder):
    trouble = [n for first in (11, 17, 23, 29, 35) for n in range(first, first + 3)]
    drills = f"[{{fault: forward_nan, attempts: {trouble}}}]"
    flags = sets(steps=40, drills=drills, checkpoint="{every_steps: 1, keep: 2}")
    halfstep("run", job, "--dir", folder, *flags)
    assert history(folder, "rollback")
    assert len(list(folder.glob("checkpoints/undone-step-*/manifest.json"))) == 2


def test_an_export_holds_nothing_of_an_earlier_one_and_keeps_other_files(job, folder):
    halfstep("run", job, "--dir", folder, *BPE)
    (folder / "model/notes.txt").write_text("mine")
    edit_json(folder / "model/config.json", mine=1)
    halfstep("run", job, "--dir", folder, "--from-step", 0)
    names = {path.name for path in (folder / "model").iterdir()}
    assert names == {"config.json", "config.json.1", "model.safetensors", "notes.txt"}
    (folder / "model/model.safetensors").write_text("mine")
    halfstep("run", job, "--dir", folder)
    assert (folder / "model/model.safetensors.1").read_text() == "mine"


@pytest.mark.parametrize("key", ["cursor", "step", "scale", "lr", "format_version"])
def test_a_manifest_with_a_changed_value_is_damaged(job, tmp_path, folder, key):
    flags = sets(checkpoint__every_steps=4)
    halfstep("run", job, "--dir", tmp_path / "calm", *flags)
    halfstep("run", job, "--dir", folder, *flags, *sets(steps=8))
    path = folder / "checkpoints/step-8/manifest.json"
    pattern = rf'("{key}": "?[0.]*)(\d)'
    path.write_text(re.sub(pattern, lambda m: m[1] + str(int(m[2]) ^ 1), path.read_text(), count=1))
    halfstep("run", job, "--dir", folder, *flags)
    assert "set the checkpoint at step 8 aside" in warnings(folder)
    assert model_bytes(folder) == model_bytes(tmp_path / "calm")


@pytest.mark.parametrize(
    "layout",
    [
        ["--workers", 1],
        ["--workers", 2],
        ["--workers", 2, *sets(workers__shard_optimizer="true")],
        ["--workers", 2, *sets(workers__pipeline_stages=2)],
    ],
    ids=["alone", "replicas", "shards", "stages"],
)
def test_a_corrupt_state_is_found_at_the_next_step_under_any_layout(job, tmp_path, folder, layout):
    flags = [*layout, *sets(precision__reduce="exact", checkpoint__every_steps=4)]
    halfstep("run", job, "--dir", tmp_path / "calm", *flags)
    halfstep(
        "run",
        job,
        "--dir",
        folder,
        *flags,
        *sets(drills="[{fault: corrupt_replica, attempts: [6, 10]}]"),
    )
    found = history(folder, "divergence")
    assert [(line["step"], [r["rank"] for r in line["replicas"]]) for line in found] == [
        (6, [0]),
        (8, [0]),
    ]
    assert model_bytes(folder) == model_bytes(tmp_path / "calm")


@pytest.fixture
def adapters(job):
    """A job that trains adapters on base/model."""
    halfstep("run", job, "--dir", job.parent / "base")
    job.write_text(
        "model: {pretrained: base/model, lora: {}}\ndata: {train: train.txt}\nsteps: 600\n"
    )
    return job


def test_frozen_weights_that_change_under_a_job_are_not_exported(adapters, folder, background):
    base = adapters.parent / "base/model/model.safetensors"
    original = base.read_bytes()
    run = background("run", adapters, "--dir", folder, "--threads", 1)
    wait_for_steps(folder, 1)
    base.write_bytes(original[:-8] + bytes(8) if any(original[-8:]) else original[:-2] + b"\1\1")
    assert "no longer has the frozen weights" in run.communicate(timeout=60)[0]
    assert not (folder / "model").exists()
    generate = [
        "generate",
        adapters,
        "--checkpoint",
        folder / "checkpoints/step-600",
        "--prompt",
        "a",
    ]
    assert "does not have the frozen weights" in halfstep(*generate, status=2).stderr
    base.write_bytes(original)
    halfstep(*generate)
    halfstep("run", adapters, "--dir", folder)
    assert applied_steps(folder) == list(range(1, 601))


def test_a_config_that_changes_between_two_runs_is_refused(adapters, folder):
    halfstep("run", adapters, "--dir", folder, *sets(steps=2))
    config = adapters.parent / "base/model/config.json"
    edit_json(config, use_cache=False)
    halfstep("run", adapters, "--dir", folder, *sets(steps=3))
    edit_json(config, activation_function="relu")
    error = halfstep("run", adapters, "--dir", folder, *sets(steps=4), status=2).stderr
    assert "describes another model" in error
    generate = [
        "generate",
        adapters,
        "--checkpoint",
        folder / "checkpoints/step-3",
        "--prompt",
        "a",
    ]
    assert "describes another model" in halfstep(*generate, status=2).stderr


def test_a_job_may_not_export_over_its_own_frozen_weights(adapters):
    base = adapters.parent / "base"
    before = model_bytes(base)
    error = halfstep("run", adapters, "--dir", base, "--from-step", 0, status=2).stderr
    assert "would replace the frozen weights" in error
    assert (model_bytes(base), checkpoints(base)) == (before, [12])


def test_the_frozen_weights_of_a_failed_job_stay_until_it_is_deleted(job, cluster):
    cluster.add_worker()
    cluster.call("submit", job, "--watch")
    base = cluster.json("status", "job-1")["folder"]
    cluster.submit_endless(job, *sets(model=f"{{pretrained: {base}/model, lora: {{}}}}"))
    (job.parent / "train.txt").write_text("changed")
    wait_for(lambda: cluster.json("status", "job-2")["state"] == "failed")
    assert "delete that job first" in cluster.call("delete", "job-1", status=1).stderr
    cluster.call("delete", "job-2")
    cluster.call("delete", "job-1")


def test_a_model_that_another_job_needs_stays_and_delete_takes_only_its_own(job, cluster):
    cluster.add_worker()
    cluster.call("submit", job, "--watch")
    base = cluster.json("status", "job-1")["folder"]
    cluster.submit_endless(job, *sets(model=f"{{pretrained: {base}/model, lora: {{}}}}"))
    cluster.call("pause", "job-2")
    for command in (["delete"], ["resume", *sets(steps=20)]):
        assert "job-2 reads" in cluster.call(*command, "job-1", status=1).stderr
    cluster.call("cancel", "job-2")
    assert "could mean" in cluster.call("delete", "rhyme", status=2).stderr
    own = [Path("model/notes.txt"), Path("checkpoints/mine.txt")]
    for path in own:
        (cluster.volume / base / path).write_text("mine")
    cluster.call("delete", "job-1")
    left = (path for path in (cluster.volume / base).rglob("*") if path.is_file())
    assert {path.relative_to(cluster.volume / base) for path in left} == set(own)
    assert "deleted job-1 (rhyme)" in (cluster.volume / "halfstep-coordinator.log").read_text()


def test_two_coordinators_on_one_volume_give_their_jobs_a_folder_each(job, cluster, tmp_path):
    (tmp_path / "other").mkdir()
    other = Cluster(tmp_path / "other")
    try:
        folders = [
            one.json("submit", job, *sets(data="{train: x}"))["folder"] for one in (cluster, other)
        ]
    finally:
        other.close()
    # They differ even without their times.
    assert len({re.sub(r"-\d{8}-\d{6}", "", name) for name in folders}) == 2

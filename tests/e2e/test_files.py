"""A client that shares no files with the cluster."""

import json
import os
import random
import re
import subprocess

from harness import BIN, history, model_bytes, partial, sets, wait_for


def tree(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_it_uploads_as_it_is_told_trains_downloads_the_model_and_frees_the_space(guarded, job):
    guarded.hire()
    (job.parent / "my texts").mkdir()
    (job.parent / "train.txt").rename(job.parent / "my texts/a.txt")
    data = sets(data__train="'my texts/*.txt'")
    commands = re.findall(
        r"`halfstep (cp [^`]*)`", guarded.call("submit", job, *data, status=2).stderr
    )
    assert len(commands) == 2
    for command in commands:
        subprocess.run(f"{BIN}/halfstep {command}", shell=True, check=True)
    guarded.call("submit", job, "--watch", *data)
    folder = guarded.volume / guarded.json("status", "rhyme")["folder"]
    guarded.call("export", "rhyme", "--to", job.parent / "model")
    assert tree(job.parent / "model") == tree(folder / "model")
    assert len(history(folder, "export")) == 1

    theirs = {"model.safetensors": "w", "config.json": "{}", "vocab.txt": "v"}
    (job.parent / "theirs").mkdir()
    for name, content in theirs.items():
        (job.parent / "theirs" / name).write_text(content)
    guarded.call("export", "rhyme", "--to", job.parent / "theirs")
    assert {name: (job.parent / f"theirs/{name}.1").read_text() for name in theirs} == theirs
    with (job.parent / "model/model.safetensors").open("ab") as earlier_export:
        earlier_export.write(b"other")
    guarded.call("export", "rhyme", "--to", job.parent / "model")
    assert tree(job.parent / "model") == tree(folder / "model")

    guarded.call("rm", "-r", f"{folder.relative_to(guarded.volume)}/model")
    guarded.call("export", "rhyme")
    assert model_bytes(folder) == model_bytes(job.parent)
    guarded.call("delete", "rhyme")
    assert not folder.exists()
    assert guarded.json("list") == []


def test_a_folder_goes_there_and_back_and_nothing_is_sent_twice(guarded, tmp_path):
    source = tmp_path / "source"
    (source / "deep/er").mkdir(parents=True)
    for name, size in (
        ("empty", 0),
        ("deep/é 'x'.bin", 1 << 20),
        ("deep/er/" + "n" * 255, 2_500_000),
    ):
        (source / name).write_bytes(random.randbytes(size))
    expected = tree(source)
    (source / ".hidden").write_text("stays here")
    for paths in ((source, "volume:data/copy"), ("volume:data/copy/", tmp_path / "back")):
        first, again = guarded.json("cp", *paths), guarded.json("cp", *paths)
        assert first["transferred_bytes"] == first["bytes"] == again["bytes"]
        assert (again["files"], again["transferred_bytes"]) == (3, 0)
    assert tree(guarded.volume / "data/copy") == tree(tmp_path / "back") == expected
    guarded.call("cp", source / "empty", "volume:data")
    assert [file["path"] for file in guarded.json("ls", "data")] == ["data/copy", "data/empty"]
    assert "--recursive" in guarded.call("rm", "data", status=2).stderr
    assert "one side" in guarded.call("cp", source, tmp_path / "x", status=2).stderr
    (source / "deep/empty").write_text("another")
    twins = (source / "empty", source / "deep/empty", "volume:twins/")
    assert "would become twins/empty" in guarded.call("cp", *twins, status=2).stderr
    twins = ("volume:data/empty", "volume:data/copy/empty", tmp_path)
    assert "would become" in guarded.call("cp", *twins, status=2).stderr


def test_a_transfer_keeps_a_good_beginning_and_never_a_bad_one(guarded, tmp_path):
    content = random.randbytes(3_000_000)
    (tmp_path / "a").write_bytes(content)
    for paths, target in (
        ((tmp_path / "a", "volume:a"), guarded.volume / "a"),
        (("volume:a", tmp_path / "b"), tmp_path / "b"),
    ):
        for begun, sent in (
            (content[:2_000_000], 1_000_000),
            (b"other", 3_000_000),
            (content * 2, None),
        ):
            target.write_bytes(bytes(len(content)))
            partial(target).write_bytes(begun)
            assert sent in (None, guarded.json("cp", *paths)["transferred_bytes"])
            assert target.read_bytes() == content
            assert not partial(target).exists()


def test_an_upload_outlasts_the_coordinator(guarded, tmp_path, background):
    with open(tmp_path / "large", "wb") as file:
        file.truncate(400 << 20)
    copy = background("cp", tmp_path / "large", "volume:", "--json", stderr=None)
    arriving = partial(guarded.volume / "large")
    wait_for(arriving.exists)
    guarded.coordinator.kill()
    guarded.coordinator.wait()
    guarded.start_coordinator()
    assert json.loads(copy.stdout.read())["bytes"] == (guarded.volume / "large").stat().st_size
    guarded.call("rm", "large")


def test_a_running_jobs_checkpoints_cannot_be_removed_nor_the_job_deleted(cluster, job):
    cluster.add_worker()
    folder = cluster.submit_endless(job).relative_to(cluster.volume)
    for command in (("rm", "-r", "jobs"), ("cp", job, f"volume:{folder}/checkpoints/x")):
        assert "job-1 writes there" in cluster.call(*command, status=1).stderr
    assert "halfstep cancel" in cluster.call("delete", "job-1", status=1).stderr


def test_a_running_jobs_data_can_be_neither_removed_nor_replaced(guarded, job):
    guarded.hire()
    for name in ("train.txt", "valid.txt"):
        guarded.call("cp", job.parent / name, "volume:texts/")
    guarded.submit_endless(job, *sets(data="{train: 'volume:texts/t*', valid: texts/valid.txt}"))
    for command in (
        ("rm", "-r", "texts"),
        ("rm", "texts/train.txt"),
        ("cp", job, "volume:texts/valid.txt"),
    ):
        assert "job-1 reads" in guarded.call(*command, status=1).stderr
    guarded.call("cp", job, "volume:texts/notes")
    guarded.call("rm", "texts/notes")


def test_an_upload_that_was_given_up_a_week_ago_is_swept_away(guarded, job):
    old, recent = partial(guarded.volume / "old"), partial(guarded.volume / "recent")
    for path in (old, recent):
        path.write_text("begun")
    os.utime(old, (0, 0))
    guarded.call("cp", job, "volume:")
    assert (old.exists(), recent.exists()) == (False, True)

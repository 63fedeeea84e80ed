"""The Python client."""

import json
import random
import re
import sys

import pytest
from harness import BIN, FOR_EVER, ROOT, history, model_bytes, output_of, partial, wait_for

pytest.importorskip("grpc_reflection", reason="needs the client's dependencies; run scripts/test")
import halfstep


@pytest.fixture
def client(guarded, job):
    guarded.hire()
    with halfstep.Client() as connected:
        yield connected


def upload_data(client, job):
    for name in ("train.txt", "valid.txt"):
        client.upload(job.parent / name)


def test_a_file_is_submitted_followed_and_downloaded_and_reads_as_the_commands_json(
    guarded, client, job, capsys
):
    with pytest.raises(halfstep.Invalid, match=r"client\.upload"):
        client.submit(job)
    upload_data(client, job)
    drills = [{"fault": "gradient_overflow", "attempts": [2]}]
    running = client.submit(job, set={"optimizer.lr": 1e-5, "drills": drills})
    watched = list(running.watch())
    status = running.wait()
    assert "12/12" in capsys.readouterr().err
    folder = guarded.volume / status.folder
    assert watched == running.history() == history(folder)
    assert running.history("attempt")[1]["grad_norm"] is None
    with pytest.raises(halfstep.Invalid, match=r"choose from .*attempt"):
        running.history("attempts")
    with pytest.raises(halfstep.Invalid, match="no certificate"):
        halfstep.Client(guarded.address, ca_file=job)
    assert status.details == guarded.json("status", "rhyme")
    assert client.workers() == guarded.json("workers")
    theirs = {"model.safetensors": "w", "config.json": "{}", "vocab.txt": "v"}
    (job.parent / "model").mkdir()
    for name, content in theirs.items():
        (job.parent / "model" / name).write_text(content)
    assert running.download(job.parent / "model") == job.parent / "model"
    with (job.parent / "model/model.safetensors").open("ab") as earlier_export:
        earlier_export.write(b"other")
    running.download(job.parent / "model")
    assert {path.stem: path.read_text() for path in job.parent.glob("model/*.[0-9]")} == theirs
    assert model_bytes(job.parent) == model_bytes(folder)
    running.delete()
    assert client.jobs() == []


def test_a_dict_is_steered_also_through_a_restart(guarded, client, job):
    upload_data(client, job)
    config = {"model_type": "gpt2", "n_layer": 1, "n_embd": 12, "n_positions": 8, "vocab_size": 256}
    spec = {
        "name": "é",
        "model": {"config": config},
        "data": {"train": "train.txt"},
        "steps": FOR_EVER,
    }
    with pytest.raises(halfstep.Invalid, match="did you mean steps"):
        client.submit(spec | {"stpes": 1})
    running = client.submit(spec)
    lines = running.watch()
    assert next(line for line in lines if line["event"] == "attempt")["step"] == 1
    with pytest.raises(TimeoutError):
        running.wait(timeout=0.2, progress=False)
    guarded.coordinator.kill()
    guarded.coordinator.wait()
    guarded.start_coordinator()
    next(line for line in lines if line.get("generation") == 2)
    assert running.set({"optimizer.lr": 0.01}).details["spec"]["optimizer"]["lr"] == 0.01
    with pytest.raises(halfstep.Error, match="changed back"):
        running.set({"optimizer.groups": [{"match": ["nothing"], "lr_multiplier": 2}]})
    paused = client.job("é").pause()
    assert (paused.state, paused.checkpoints[-1]) == ("paused", paused.step)
    assert (running.download(job.parent / "early") / "config.json").exists()
    running.resume()
    wait_for(lambda: running.status().step > paused.step)
    assert running.cancel().state == "cancelled"
    with pytest.raises(halfstep.JobFailed, match="cancelled"):
        running.wait(progress=False)


def test_files_go_there_and_back_and_only_changes_are_sent(guarded, client, tmp_path):
    (tmp_path / "up/deep").mkdir(parents=True)
    content = random.randbytes(2_500_000)
    (tmp_path / "up/deep/a").write_bytes(content)
    (tmp_path / "up/empty").touch()
    for move, paths in (
        (client.upload, (tmp_path / "up", "data")),
        (client.download, ("data", tmp_path / "down")),
    ):
        assert move(*paths) == halfstep.Transfer(2, len(content), len(content))
        assert move(*paths).transferred_bytes == 0
    for target, move in (
        (guarded.volume / "data/deep/a", lambda: client.upload(tmp_path / "up", "data")),
        (tmp_path / "down/deep/a", lambda: client.download("data", tmp_path / "down")),
    ):
        for begun, sent in ((content[:2_000_000], 500_000), (b"other", len(content))):
            target.unlink()
            partial(target).write_bytes(begun)
            assert move().transferred_bytes == sent
            assert target.read_bytes() == content
    client.remove("data/deep", recursive=True)
    assert [file["path"] for file in client.files("data")] == ["data/empty"]


def test_each_refusal_has_its_own_exception(guarded):
    with pytest.raises(halfstep.NotAllowed, match="submitter"):
        halfstep.Client(token_file=guarded.keys / "viewer").files()
    with pytest.raises(halfstep.Invalid, match="no job"):
        halfstep.Client().job("none")
    guarded.coordinator.kill()
    guarded.coordinator.wait()
    with pytest.raises(halfstep.Unreachable, match=guarded.address):
        halfstep.Client().jobs()


def test_the_manuals_example_runs_from_a_wheel_and_from_a_git_url(guarded, client, job, tmp_path):
    pytest.importorskip("scikit_build_core")
    # Without the C++ sources, the build fails as it would without the tools, and leaves the client.
    source = tmp_path / "source"
    source.mkdir()
    output_of(
        "cp",
        "-r",
        "--parents",
        "pyproject.toml",
        "LICENSE",
        "README.md",
        "python",
        source,
        cwd=ROOT,
    )
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org")
    for command in (("init",), ("add", "."), ("commit", "-m", "test")):
        output_of(*git, *command)
    pip = (sys.executable, "-m", "pip", "--disable-pip-version-check")
    alone = ("--no-deps", "--no-index", "--no-build-isolation")
    output_of(*pip, "wheel", *alone, "--wheel-dir", tmp_path, source)
    (wheel,) = tmp_path.glob("halfstep-*-py3-none-any.whl")
    output_of(*pip, "install", *alone, "--target", tmp_path / "from-wheel", wheel)
    output_of(*pip, "install", *alone, "--target", tmp_path / "from-git", f"git+file://{source}")
    assert (tmp_path / "from-git/halfstep/py.typed").exists()
    version = output_of(BIN / "halfstep", "--version").split()[1]
    assert f"-{version}-" in wheel.name

    (tmp_path / "corpus").mkdir()
    (tmp_path / "train.txt").rename(tmp_path / "corpus/a.txt")
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)[1]
    example = f"import sys; sys.path.insert(0, 'from-wheel')\n{example}"
    output_of(sys.executable, "-c", example, cwd=tmp_path)
    assert json.loads((tmp_path / "my-model/config.json").read_text())["model_type"] == "gpt2"

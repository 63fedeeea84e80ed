"""`halfstep run`: training, its output and its refusals."""

import json
import os
import pty
import re
import shutil
import signal
import socket
import subprocess

import pytest
from harness import (
    BIN,
    FOR_EVER,
    ROOT,
    alive,
    daemons,
    halfstep,
    history,
    last_step,
    model_bytes,
    pids,
    sets,
    tensor_shapes,
    wait_for,
)


def test_two_workers_learn_and_leave_the_run_folder_and_no_process(job, folder):
    settings = sets(steps=200, checkpoint="{every_steps: 50, keep: 2}")
    output = halfstep("run", job, "--dir", folder, "--workers", 2, *settings).stdout
    assert "\r" not in output
    assert "\x1b" not in output
    attempts = history(folder, "attempt")
    assert [a["step"] for a in attempts] == list(range(1, 201))
    assert {(a["verdict"], a["workers"], a["tokens"]) for a in attempts} == {("apply", 2, 96)}
    assert attempts[0]["loss"] == pytest.approx(5.55, abs=0.1)
    (validation,) = history(folder, "validation")
    assert validation["loss"] < 1
    assert validation["accuracy"] > 0.7
    assert validation["tokens"] == ((job.parent / "valid.txt").stat().st_size - 1) // 16 * 16
    assert sorted(os.listdir(folder / "checkpoints")) == ["step-150", "step-200"]
    assert not [name for name in os.listdir(folder) if name.startswith(".")]
    assert not any(map(alive, pids(folder)))


def test_the_number_of_threads_changes_no_bit(job, tmp_path):
    wide = sets(model__config__n_embd=256, batch__size=32, steps=3)
    for threads in (1, 3):
        halfstep("run", job, "--dir", tmp_path / str(threads), "--threads", threads, *wide)
    assert model_bytes(tmp_path / "1") == model_bytes(tmp_path / "3")


def test_any_workers_and_micro_batches_follow_the_same_curve(job, tmp_path):
    curves = []
    for workers, micro_size in ((1, 6), (2, 1), (3, 4)):
        folder = tmp_path / str(workers)
        settings = sets(batch__micro_size=micro_size, precision__recipe="fp32")
        halfstep("run", job, "--dir", folder, "--workers", workers, *settings)
        lines = history(folder, "attempt") + history(folder, "validation")
        curves.append([line[key] for line in lines for key in ("loss", "grad_norm") if key in line])
    assert curves[1] == pytest.approx(curves[0], rel=1e-4)
    assert curves[2] == pytest.approx(curves[0], rel=1e-4)


def test_retrying_overflows_gives_the_bits_of_starting_at_the_right_scale(job, tmp_path):
    def train(name, initial):
        scale = sets(
            loss_scale=f"{{policy: torch, initial: {initial}, on_overflow: retry}}", steps=1
        )
        halfstep("run", job, "--dir", tmp_path / name, "--workers", 2, *scale)
        return history(tmp_path / name, "attempt")

    *retries, applied = train("high", 2**30)
    assert {(r["verdict"], r["cause"], r["grad_norm"]) for r in retries} == {
        ("retry", "gradient_overflow", None)
    }
    assert applied["loss_scale"] == 2 ** (30 - len(retries))
    train("right", applied["loss_scale"])
    assert model_bytes(tmp_path / "high") == model_bytes(tmp_path / "right")


def test_a_job_that_can_only_overflow_fails_and_says_what_to_change(job, folder):
    static = sets(loss_scale="{policy: static, initial: 1e12}")
    error = halfstep("run", job, "--dir", folder, *static, status=1).stderr
    assert "lower loss_scale.initial" in error
    assert not (folder / "model").exists()


@pytest.mark.parametrize("fixture", ["gpt2", "gpt2_untied"])
def test_the_export_has_the_tensors_that_transformers_saves(job, folder, fixture):
    source = ROOT / "tests/fixtures" / fixture
    (job.parent / "low.txt").write_bytes(bytes(range(14, 37)) * 9)
    config = (source / "config.json").read_text()
    halfstep("run", job, "--dir", folder, *sets(model__config=config, data="{train: low.txt}"))
    assert tensor_shapes(folder / "model/model.safetensors") == tensor_shapes(
        source / "model.safetensors"
    )
    exported = json.loads((folder / "model/config.json").read_text())
    assert json.loads(config).items() <= exported.items()


def test_transformers_computes_the_same_validation_loss(job, folder):
    python = os.environ.get("HALFSTEP_PEER_PYTHON")
    if not python:
        pytest.skip("needs PyTorch and transformers; run scripts/test --with-pytorch")
    halfstep("run", job, "--dir", folder, *sets(steps=100))
    command = [python, ROOT / "examples/score.py", folder / "model", job.parent / "valid.txt"]
    loss = float(subprocess.check_output(command, text=True))
    assert loss == pytest.approx(history(folder, "validation")[-1]["loss"], abs=1e-3)


def test_a_terminal_gets_a_progress_bar(job, folder, background):
    ours, theirs = pty.openpty()
    terminal = {"stdout": theirs, "env": os.environ | {"TERM": "xterm"}}
    background("run", job, "--dir", folder, *sets(steps=FOR_EVER), **terminal)
    os.close(theirs)
    shown = b""
    while not re.search(rb"\r.*step \d+/\d+  loss \S+  scale \S+  \S+ tokens/s", shown):
        shown += os.read(ours, 4096)
        assert len(shown) < 100_000
    os.close(ours)


def test_files_that_are_not_the_jobs_survive_it(job, folder):
    (folder / "model").mkdir(parents=True)
    for name in ("model/notes.py", "model/config.json"):
        (folder / name).write_text("mine")
    assert "is not this job's" in halfstep("run", job, "--dir", folder, status=2).stderr
    (folder / "model/config.json").rename(folder / "model/old.json")
    halfstep("run", job, "--dir", folder)
    for name in ("model/notes.py", "model/old.json"):
        assert (folder / name).read_text() == "mine"


def test_other_clients_hear_how_a_run_ends(job, folder, background):
    run = background("run", job, "--dir", folder, *sets(steps=FOR_EVER))
    wait_for(lambda: last_step(folder))
    address = ("--coordinator", daemons(folder)["coordinator"]["address"])
    watch = background("watch", "rhyme", *address)
    generations = (line for line in watch.stdout if line.startswith("training"))
    next(generations)
    os.kill(pids(folder)[0], signal.SIGKILL)
    next(generations)
    assert "cancelled after step" in halfstep("cancel", "rhyme", *address).stdout
    assert "was cancelled" in watch.stdout.read()
    assert run.wait() == 1


def test_text_that_is_not_utf8_is_refused(job, tmp_path):
    odd = tmp_path / os.fsdecode(b"caf\xe9")
    odd.mkdir()
    assert "not UTF-8" in halfstep("run", job, "--dir", odd, status=2).stderr
    assert "not UTF-8" in halfstep("run", job, "--dir", "run", cwd=odd, status=2).stderr


def test_a_folder_has_one_run_at_a_time(job, folder, background):
    background("run", job, "--dir", folder, *sets(steps=FOR_EVER))
    wait_for(lambda: last_step(folder))
    before = pids(folder)
    assert "another `halfstep run`" in halfstep("run", job, "--dir", folder, status=1).stderr
    assert pids(folder) == before


@pytest.mark.parametrize(
    ("setting", "fault"),
    [
        ("stepz=3", "did you mean steps?"),
        ("batch.size=-1", "batch.size is -1"),
        ("model.config.n_head=5", "model.config.n_head is 5, which does not divide"),
        ("data.train=absent.txt", "data.train: cannot open"),
        ("data.valid=empty.txt", "empty.txt is empty"),
        ("data.train=short.txt", "shorter than one window"),
        ("data.sequence_length=17", "the model has 16 positions"),
        ("workers.min=2", "would wait for ever"),
    ],
)
def test_a_wrong_job_is_refused_before_step_one_and_the_right_one_then_runs(
    job, folder, setting, fault
):
    (job.parent / "empty.txt").touch()
    (job.parent / "short.txt").write_text("too short")
    assert fault in halfstep("run", job, "--dir", folder, "--set", setting, status=2).stderr
    assert not history(folder, "attempt")
    halfstep("run", job, "--dir", folder)


def test_an_unreachable_coordinator_is_an_error():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        for _refusing_then_mute in range(2):
            error = halfstep("watch", "job-1", "--coordinator", address, status=1).stderr
            assert f"cannot reach a coordinator at {address}" in error
            silent.listen()


@pytest.mark.parametrize("program", ["halfstep", "halfstep-coordinator", "halfstep-worker"])
def test_help_version_and_a_wrong_flag(program):
    def run(flag):
        return subprocess.run([BIN / program, flag], capture_output=True, text=True, check=False)

    assert re.fullmatch(rf"{program} \d+\.\d+\.\d+\n", run("--version").stdout)
    assert "Usage:" in run("--help").stdout
    assert run("--nonsense").returncode == 2


def test_without_a_gpu_auto_says_why_cuda_what_is_missing_and_the_doctor_passes(job, folder):
    assert re.search(r": cpu .*, because \w", halfstep("run", job, "--dir", folder).stdout)
    error = halfstep("run", job, "--dir", folder, "--device", "cuda", status=1).stderr
    assert re.search("--device cuda: .*(NVIDIA driver|without CUDA)", error)
    assert "ranks summed 1 MiB correctly" in halfstep("doctor").stdout
    halfstep("doctor", "--device", "cuda", status=1)


def test_the_installed_programs_train(job, tmp_path):
    install = [shutil.which("cmake"), "--install", BIN.parent, "--prefix", tmp_path / "prefix"]
    subprocess.run(install, check=True, capture_output=True)
    subprocess.run([tmp_path / "prefix/bin/halfstep", "run", job, "--dir", tmp_path], check=True)
    assert model_bytes(tmp_path)


def test_a_worker_can_be_kept_to_fma(job, folder):
    flags = ("--device=cpu", *sets(precision__recipe="bf16"))
    result = halfstep(
        "run", job, "--dir", folder, *flags, env={**os.environ, "HALFSTEP_FMA_ONLY": "1"}
    )
    assert re.search(r"cpu \((AVX-512|AVX2|portable code), ", result.stdout + result.stderr)

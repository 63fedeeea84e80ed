"""The shipped programs on a virtual GPU that is broken, full, or slow at what they ask."""

import os
import signal

import pytest
from harness import (
    FOR_EVER,
    alive,
    halfstep,
    history,
    last_step,
    model_bytes,
    pids,
    sets,
    wait_for_steps,
    warnings,
)
from on_gpu import SMALL, column, log, train

pytestmark = pytest.mark.usefixtures("virtual_gpu")


def test_a_poisoned_context_ends_the_worker_and_not_the_job(job, monkeypatch):
    monkeypatch.setenv("VIRTUAL_GPU_FAULT_AT_LAUNCH", "200")
    folder, result = train(job, "run", "cuda", *sets(steps=6, checkpoint__every_steps=1))
    assert "an illegal memory access was encountered" in log(folder)
    assert "worker-0 exited with status 1, and was restarted" in result.stdout
    assert last_step(folder) == 6


def test_a_job_that_cannot_fit_is_refused_and_the_worker_goes_on(job, cluster, monkeypatch):
    monkeypatch.setenv("VIRTUAL_GPU_MEMORY_MIB", "36")
    cluster.add_worker("--device", "cuda")
    large = sets(batch="{size: 8192, micro_size: 8192}", precision__reduce="exact")
    error = cluster.call("submit", job, "--watch", *SMALL, *large, status=1).stderr
    assert "one has 27.0 MiB for tensors" in error
    assert "it would fit with batch.micro_size=1" in error
    cluster.call("submit", job, "--watch", *SMALL, *sets(steps=1))


def test_auto_says_what_it_chose_and_why_and_cuda_what_is_missing(job, monkeypatch):
    one = sets(steps=1)
    assert "cuda (GPU 0: Virtual GPU, sm_90" in train(job, "a", "auto", *one)[1].stdout
    assert "cuda (GPU 1:" in train(job, "b", "cuda:1", *one)[1].stdout
    assert "there is no GPU 2" in train(job, "c", "cuda:2", status=2)[1].stderr
    monkeypatch.setenv("VIRTUAL_GPU_CAPABILITY", "70")
    assert "the oldest that Halfstep runs on" in train(job, "d", "cuda", status=1)[1].stderr
    monkeypatch.setenv("VIRTUAL_GPU_COUNT", "0")
    assert "because the NVIDIA driver shows no GPU" in train(job, "e", "auto", *one)[1].stdout


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [("BROKEN", "1", "unsupported display driver"), ("CAPABILITY", "70", "is sm_70")],
)
def test_a_broken_gpu_under_auto_is_an_error(job, monkeypatch, variable, value, cause):
    monkeypatch.setenv(f"VIRTUAL_GPU_{variable}", value)
    error = train(job, "auto", "auto", status=1)[1].stderr
    assert cause in error
    assert "--device cpu" in error
    train(job, "cpu", "cpu", *sets(steps=1))


@pytest.mark.parametrize("workers", [1, 2])
def test_running_out_of_memory_in_cublaslt_halves_the_pass_and_slows_nothing(
    job, monkeypatch, workers
):
    flags = ["--workers", workers, *sets(steps=2)]
    calm, _ = train(job, "calm", "cuda", *flags, *sets(batch__micro_size=2 // workers))
    monkeypatch.setenv("VIRTUAL_GPU_FULL_AT", "cublaslt")
    full, _ = train(job, "full", "cuda", *flags)
    first = history(full, "attempt")[0]
    assert (first["verdict"], first["cause"]) == ("retry", "out_of_memory")
    assert "the GPU is out of memory" in first["detail"]
    assert workers > 1 or "inside cuBLASLt" in first["detail"]
    assert "no algorithm" not in warnings(full)
    assert model_bytes(full) == model_bytes(calm)


def test_running_out_of_memory_in_nccl_halves_the_pass(job, monkeypatch):
    flags = ["--workers", 2, *sets(steps=2)]
    calm, _ = train(job, "calm", "cuda", *flags, *sets(batch__micro_size=1))
    monkeypatch.setenv("VIRTUAL_GPU_FULL_AT", "collective")
    monkeypatch.setenv("NCCL_RUNTIME_CONNECT", "1")
    full, _ = train(job, "full", "cuda", *flags)
    first = history(full, "attempt")[0]
    assert (first["verdict"], first["cause"]) == ("retry", "out_of_memory")
    assert "inside NCCL" in first["detail"]
    assert model_bytes(full) == model_bytes(calm)


@pytest.mark.parametrize(("purpose", "stages"), [("collective", 1), ("send", 2)])
def test_nccl_takes_its_memory_before_the_first_step(job, monkeypatch, purpose, stages):
    monkeypatch.setenv("VIRTUAL_GPU_FULL_AT", purpose)
    flags = ["--workers", 2, *sets(workers__pipeline_stages=stages)]
    folder, result = train(job, "run", "cuda", *flags, status=1)
    assert "the GPU is out of memory" in result.stderr
    assert not history(folder, "generation")


def test_a_frozen_rank_on_the_same_host_holds_up_no_neighbour(job, folder, background, monkeypatch):
    monkeypatch.setenv("HALFSTEP_HEARTBEAT_TIMEOUT", "2")
    monkeypatch.setenv("VIRTUAL_GPU_COUNT", "3")
    flags = ["--workers", 3, "--device", "cuda", *SMALL, *sets(steps=FOR_EVER, workers__min=1)]
    background("run", job, "--dir", folder, *flags)
    wait_for_steps(folder, 1, workers=3)
    _, *neighbours, frozen = pids(folder)
    os.kill(frozen, signal.SIGSTOP)
    wait_for_steps(folder, 1, workers=2)
    assert all(map(alive, [*neighbours, frozen]))
    assert not history(folder, "rollback")


def test_an_old_nccl_is_named_and_not_used(job, monkeypatch):
    monkeypatch.setenv("VIRTUAL_GPU_NCCL_VERSION", "22403")
    folder, _ = train(job, "run", "cuda", "--workers", 2, *sets(steps=1))
    assert "much slower than NCCL, because NCCL 2.24.3 is too old" in warnings(folder)
    assert "NCCL 2.24.3 is too old" in halfstep("doctor").stdout


def test_a_slow_kernel_is_told_of_once_by_a_job_and_by_a_probe(job):
    odd = sets(model__config__n_embd=20)
    folder, result = train(job, "run", "cuda", "--workers", 2, *odd, *sets(steps=3))
    assert [warning["kind"] for warning in history(folder, "warning")] == ["slow_path"]
    for output in (result.stdout, log(folder)):
        assert output.count("attention runs without tensor cores") == 1
    probe = halfstep("bench", job, "--device", "cuda", "--seconds", 0.01, *SMALL, *odd)
    assert "attention runs without tensor cores" in probe.stderr


@pytest.mark.parametrize("stages", [1, 2])
def test_an_overflow_has_its_magnitude_and_the_scale_falls_as_on_the_cpu(job, stages):
    flags = ["--workers", stages, *sets(steps=2, workers__pipeline_stages=stages)]
    flags += sets(model__config__initializer_range=2, loss_scale="{initial: 1048576}")
    flags += sets(statistics__every_steps=0)
    cpu, gpu = (train(job, device, device, *flags)[0] for device in ("cpu", "cuda"))
    expected, actual = (history(run, "attempt")[0] for run in (cpu, gpu))
    assert actual["tensor"] == expected["tensor"] == "transformer.ln_f"
    assert actual["magnitude"] == pytest.approx(expected["magnitude"], rel=0.05)
    assert column(gpu, "loss_scale") == column(cpu, "loss_scale")

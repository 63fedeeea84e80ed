"""The shipped programs, on the virtual GPU."""

import json
import os
import shutil
import subprocess

import pytest
from harness import (
    BIN,
    FIXTURES,
    FOR_EVER,
    applied_steps,
    halfstep,
    history,
    last_step,
    model_bytes,
    sets,
    wait_for,
    wreak_havoc,
    write_lines,
)
from on_gpu import SMALL, column, log, train

pytestmark = pytest.mark.usefixtures("virtual_gpu")


@pytest.mark.parametrize(("gpus", "route"), [(2, "over NCCL"), (1, "because workers share a GPU")])
def test_two_workers_follow_the_cpu_through_an_overflow(job, monkeypatch, gpus, route):
    monkeypatch.setenv("VIRTUAL_GPU_COUNT", str(gpus))
    (job.parent / "valid.txt").write_text("half step " * 9)
    scale = "{initial: 1073741824, backoff_factor: 0.00006103515625}"
    flags = ["--workers", 2, *sets(steps=6, loss_scale=scale, data__valid="valid.txt")]
    cpu, _ = train(job, "cpu", "cpu", *flags)
    gpu, _ = train(job, "gpu", "cuda", *flags)
    assert route in log(gpu)
    assert column(gpu, "verdict") == column(cpu, "verdict") == ["skip"] + 6 * ["apply"]
    assert column(gpu, "loss") == pytest.approx(column(cpu, "loss"), abs=1e-3)
    assert column(gpu, "grad_norm")[1:] == pytest.approx(column(cpu, "grad_norm")[1:], rel=2e-3)
    expected = history(cpu, "validation")[0]["loss"]
    assert history(gpu, "validation")[0]["loss"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("gpus", [2, 1])
def test_an_exact_sum_has_the_bits_of_one_worker_and_memory_can_run_out(job, monkeypatch, gpus):
    monkeypatch.setenv("VIRTUAL_GPU_COUNT", str(gpus))
    exact = sets(steps=2, precision__reduce="exact")
    one, _ = train(job, "one", "cuda", *exact)
    two, _ = train(job, "two", "cuda", "--workers", 2, *exact)
    assert model_bytes(two) == model_bytes(one)
    drill = sets(steps=2, batch__size=4, drills="[{fault: out_of_memory, attempts: [1], rank: 1}]")
    drilled, _ = train(job, "drilled", "cuda", "--workers", 2, *drill)
    assert column(drilled, "verdict") == ["retry", "apply", "apply"]


@pytest.mark.parametrize("gpus", [4, 1])
def test_stages_and_shards_follow_the_plain_run(job, monkeypatch, gpus):
    monkeypatch.setenv("VIRTUAL_GPU_COUNT", str(gpus))
    (job.parent / "valid.txt").write_text("half step " * 5)
    flags = sets(
        steps=2,
        precision__reduce="exact",
        data__valid="valid.txt",
        sample="{prompts: [half], tokens: 2}",
    )
    plain, _ = train(job, "plain", "cuda", *flags)
    flags += sets(workers__shard_optimizer=True)
    assert model_bytes(train(job, "shards", "cuda", "--workers", 2, *flags)[0]) == model_bytes(
        plain
    )
    both, _ = train(job, "both", "cuda", "--workers", 4, *flags, *sets(workers__pipeline_stages=2))
    for key in ("loss", "grad_norm"):
        assert column(both, key) == pytest.approx(column(plain, key), rel=1e-4)
    assert history(both, "sample")[0]["answers"] == history(plain, "sample")[0]["answers"]
    assert history(both, "validation")[0]["loss"] == pytest.approx(
        history(plain, "validation")[0]["loss"], rel=1e-4
    )


@pytest.mark.parametrize(("first", "second"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_checkpoint_from_one_device_resumes_on_the_other(job, first, second):
    alone, _ = train(job, "alone", "cpu", *sets(steps=6))
    train(job, "moved", first, "--workers", 2, *sets(steps=3))
    moved, _ = train(job, "moved", second, *sets(steps=6))
    assert column(moved, "loss") == pytest.approx(column(alone, "loss"), abs=1e-3)


def test_kills_and_freezes_abort_nccl_and_change_no_bit(job, folder, background, monkeypatch):
    monkeypatch.setenv("HALFSTEP_HEARTBEAT_TIMEOUT", "2")
    exact = sets(precision__reduce="exact", checkpoint__every_steps=3)
    flags = ["--workers", 2, "--device", "cuda", *SMALL, *exact, *sets(steps=FOR_EVER)]
    run = background("run", job, "--dir", folder, *flags)
    wait_for(lambda: last_step(folder) > 0)
    wreak_havoc(folder, int(os.environ.get("HALFSTEP_KILLS", "3")), most_steps_between=2)
    run.terminate()
    run.wait()
    assert "over NCCL" in log(folder)
    applied = applied_steps(folder)
    assert applied == list(range(1, len(applied) + 1))
    end = sets(steps=len(applied) + 1)
    train(job, folder.name, "cuda", *exact, *end)
    assert model_bytes(folder) == model_bytes(train(job, "calm", "cuda", *exact, *end)[0])


def test_digests_find_a_corrupt_replica_on_the_device(job):
    drill = sets(steps=2, drills="[{fault: corrupt_replica, attempts: [1], rank: 1}]")
    folder, _ = train(job, "run", "cuda", "--workers", 2, *drill)
    assert len(history(folder, "divergence")) == len(history(folder, "rollback")) == 1


def test_the_bf16_wire_its_check_and_the_step_in_fp32_follow_the_cpu(job):
    drill = sets(steps=2, drills="[{fault: forward_nan, attempts: [1, 2]}]")
    flags = ["--workers", 2, *drill, *sets(precision="{reduce: bf16, reduce_check: true}")]
    cpu, gpu = (train(job, device, device, *flags)[0] for device in ("cpu", "cuda"))
    assert column(gpu, "verdict") == ["retry", "retry", "apply", "apply"]
    assert history(gpu, "attempt")[2]["recipe"] == "fp32"
    assert column(gpu, "grad_norm")[2:] == pytest.approx(column(cpu, "grad_norm")[2:], rel=1e-2)


@pytest.mark.parametrize(
    ("recipe", "tuning", "tolerance"),
    [
        ("fp16", {"model__lora": "{rank: 4}"}, 5e-3),
        ("fp16_autocast", {"model__trainable": "['*.bias']"}, 5e-3),
        ("fp16_lean", {}, 5e-3),
        ("bf16", {"model__lora": "{rank: 4}"}, 4e-2),
        ("fp32", {"model__layers": "[0]"}, 1e-4),
    ],
)
def test_fine_tuning_follows_the_cpu_and_recomputation_keeps_its_bits(
    job, recipe, tuning, tolerance
):
    config = (
        "{model_type: qwen2, vocab_size: 384, hidden_size: 32, intermediate_size: 32,"
        " num_hidden_layers: 2, num_attention_heads: 1, num_key_value_heads: 1}"
    )
    data = f"{{train: pairs.jsonl, tokenizer: {FIXTURES}/text/chatml, sequence_length: 24}}"
    pairs = ({"prompt": "half " * (1 + i % 3), "completion": "step"} for i in range(20))
    write_lines(job.parent / "pairs.jsonl", pairs)
    job.write_text(f"model: {{config: {config}}}\ndata: {data}\nbatch: {{size: 2}}\nsteps: 3\n")
    halfstep("run", job, "--dir", job.parent / "base", "--device", "cpu")
    flags = sets(model="{pretrained: base/model}", precision__recipe=recipe, **tuning)

    def tune(name, device, *more):
        halfstep("run", job, "--dir", job.parent / name, "--device", device, *flags, *more)
        return job.parent / name

    cpu, gpu = tune("cpu", "cpu"), tune("gpu", "cuda")
    assert column(gpu, "loss") == pytest.approx(column(cpu, "loss"), abs=tolerance)
    assert column(gpu, "verdict") == column(cpu, "verdict")
    # An attempt that overflows has no norm.
    on_gpu, on_cpu = ([norm or 0 for norm in column(run, "grad_norm")] for run in (gpu, cpu))
    assert on_gpu == pytest.approx(on_cpu, rel=tolerance)
    recomputed = tune("recomputed", "cuda", *sets(model__recompute="true"))
    assert model_bytes(recomputed) == model_bytes(gpu) != model_bytes(job.parent / "base")


def test_verify_and_bench_use_the_device(job):
    assert "Virtual GPU" in halfstep("verify", job, "--device", "cuda", *SMALL).stdout
    timed = halfstep("bench", job, "--device", "cuda", "--seconds", 0.01, *SMALL)
    assert "Virtual GPU" in timed.stdout


def test_tf32_has_its_effect_on_a_gpu_and_is_refused_on_a_cpu(job):
    fp32 = sets(steps=1, precision__recipe="fp32")
    exact, _ = train(job, "exact", "cuda", *fp32)
    rough, _ = train(job, "rough", "cuda", *fp32, *sets(precision__tf32="true"))
    assert column(rough, "grad_norm") != column(exact, "grad_norm")
    assert column(rough, "grad_norm") == pytest.approx(column(exact, "grad_norm"), rel=1e-3)
    refusal = train(job, "cpu", "cpu", *fp32, *sets(precision__tf32="true"), status=2)[1]
    assert "precision.tf32: a CPU has no TF32" in refusal.stderr


def test_the_installed_doctor_checks_every_gpu(tmp_path, monkeypatch):
    install = [shutil.which("cmake"), "--install", BIN.parent, "--prefix", tmp_path]
    subprocess.run(install, check=True, capture_output=True)
    assert not list(tmp_path.rglob("libcudart*"))
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "absent0")
    output = subprocess.check_output([tmp_path / "bin/halfstep", "doctor", "--json"], text=True)
    results = [(line["check"], line["result"]) for line in map(json.loads, output.splitlines())]
    assert results.count(("device", "ok")) == results.count(("kernels", "ok")) == 2
    assert {("NCCL", "ok"), ("all-reduce", "ok"), ("interface", "warn")} <= set(results)


# The PTX instructions of one warp that a causal head of 128 tokens takes in plain_attention.cu,
# forward and backward, by head size.
PLAIN_INSTRUCTIONS = {
    32: (615104, 1715008),
    64: (842624, 2328384),
    96: (1070144, 2941760),
    128: (1297664, 3555136),
    256: (4073600, 11061632),
}


def test_kernels_move_few_bytes_and_attention_takes_few_instructions(monkeypatch):
    monkeypatch.setenv("VIRTUAL_GPU_TRAFFIC", "1")
    lines = subprocess.check_output([BIN.parent / "test_bin/gpu_bench", "--count"]).splitlines()
    counts = {line["kernel"]: line for line in map(json.loads, lines)}
    assert len(counts) == 32
    for name, line in counts.items():
        if name.startswith("Attention"):
            assert line["bank_conflicts"] == 0, line
        else:
            assert 0.9 < line["moved"] / line["bytes"] <= 1.1, line
            assert line["coalesced"] > 0.9 * line["bytes"], line
    for size, plain in PLAIN_INSTRUCTIONS.items():
        for kernel, instructions in zip(("Attention", "AttentionBackward"), plain, strict=True):
            assert counts[f"{kernel}, F32, heads of {size}"]["instructions"] <= instructions / 5


def test_a_profiler_sees_each_phase_as_a_range(job, monkeypatch):
    tool = BIN.parent / "tests/virtual_gpu/lib/libnvtx_tool.so"
    monkeypatch.setenv("NVTX_INJECTION64_PATH", str(tool))
    folder, _ = train(job, "run", "cuda", *sets(steps=1))
    ranges = [line for line in log(folder).splitlines() if line.startswith("<")]
    assert ranges == ["<forward>", "<backward>", "<reduce>", "<update>"]

"""A sharded optimizer, pipeline stages, and the memory plan."""

import json
import math
import os
import signal

import pytest
from harness import (
    FIXTURES,
    FOR_EVER,
    applied_steps,
    halfstep,
    history,
    model_bytes,
    read_tensors,
    sets,
    wait_for,
    wait_for_steps,
    wreak_havoc,
)

EXACT = sets(precision__reduce="exact")
SIZES = "hidden_size: 32, num_hidden_layers: 3, num_attention_heads: 2, intermediate_size: 48"
BART = (
    "d_model: 32, encoder_layers: 2, decoder_layers: 2, encoder_attention_heads: 2,"
    " decoder_attention_heads: 2, encoder_ffn_dim: 48, decoder_ffn_dim: 48"
)
# Large enough for several chunks in every stage, so that every shard has some.
WIDE = sets(model__config__n_embd=96, model__config__n_layer=3)


def layout(workers, stages=1, shard=False):
    return [
        "--workers",
        workers,
        *sets(workers__pipeline_stages=stages, workers__shard_optimizer=shard),
    ]


def train(job, name, *flags, status=0):
    halfstep("run", job, "--dir", job.parent / name, *flags, status=status)
    return job.parent / name


def column(folder, key, event="attempt"):
    return [line.get(key) for line in history(folder, event)]


def initial_weights(run):
    """Those that the job in this folder began with."""
    manifest = json.loads(next(run.glob("checkpoints/*/manifest.json")).read_text())
    spec = manifest["spec"] | {"steps": 1}
    spec["optimizer"]["lr"] = 0
    (run / "still.json").write_text(json.dumps(spec))
    halfstep("run", run / "still.json", "--dir", run / "still")
    return read_tensors(run / "still/model/model.safetensors")


def expect_alike(split, plain, tolerance):
    assert column(split, "verdict") == column(plain, "verdict")
    for key, event in (("loss", "attempt"), ("grad_norm", "attempt"), ("loss", "validation")):
        assert column(split, key, event) == pytest.approx(column(plain, key, event), rel=tolerance)
    ours, theirs = (read_tensors(run / "model/model.safetensors") for run in (split, plain))
    assert ours.keys() == theirs.keys()
    start = initial_weights(plain)
    for name, values in theirs.items():
        moved, apart = math.dist(values, start[name]), math.dist(values, ours[name])
        assert apart <= 3 * tolerance * moved + 1e-6, name


@pytest.mark.parametrize(
    "kind",
    ["gpt2", "gpt_neox", "llama", "mistral", "qwen2", "qwen3", "bart", "bert", "albert", "electra"],
)
def test_every_architecture_trains_validates_and_samples_through_stages_and_shards(job, kind):
    config = {"gpt2": "n_embd: 32, n_layer: 3, n_head: 2", "bart": BART}.get(kind, SIZES)
    config += ", n_positions: 16" if kind == "gpt2" else ", max_position_embeddings: 16"
    config += ", num_key_value_heads: 1, tie_word_embeddings: true" * (kind == "qwen2")
    config += ", num_key_value_heads: 1, head_dim: 8" * (kind in ("mistral", "qwen3"))
    data, sample = "train: train.txt, valid: valid.txt", "prompts: half, tokens: 5"
    if kind == "bart":
        (job.parent / "lines").write_text("".join(f"{'ab' * (n % 5)}c{n}\n" for n in range(24)))
        data = "train: lines, train_targets: lines, valid: lines, valid_targets: lines"
    if kind in ("bert", "albert", "electra"):
        data += f", tokenizer: {FIXTURES}/text/bert/tokenizer.json"
        sample = "prompts: 'a [MASK]'"
    job.write_text(
        f"model: {{config: {{model_type: {kind}, vocab_size: 256, {config}}}}}\ndata: {{{data}}}\n"
        "batch: {size: 9, micro_size: 2}\nsteps: 4\nprecision: {recipe: fp32}\n"
        f"optimizer: {{lr: 1e-2, eps: 1e-3}}\nsample: {{{sample}}}\n"
    )
    plain = train(job, "plain")
    for name, flags in (
        ("both", layout(4, 2, True)),
        ("deep", [*layout(4, 4), *sets(model__recompute=True)]),
    ):
        split = train(job, name, *flags)
        expect_alike(split, plain, 1e-4)
        assert column(split, "answers", "sample") == column(plain, "answers", "sample")
        assert column(split, "bleu", "validation") == column(plain, "bleu", "validation")


@pytest.mark.parametrize("recipe", ["fp16", "fp16_autocast", "fp16_lean", "bf16"])
def test_every_recipe_follows_the_plain_run(job, recipe):
    flags = [
        *WIDE,
        *sets(precision__recipe=recipe, steps=4, optimizer__eps=1e-3, batch__micro_size=1),
        # FP16 masters must move by many of their own steps, or one rounding decides the comparison.
        *sets(optimizer__lr=3e-2) * (recipe == "fp16_lean"),
    ]
    expect_alike(
        train(job, "split", *flags, *layout(4, 2, True)), train(job, "plain", *flags), 1e-2
    )


@pytest.mark.parametrize(
    "setting", ["model.lora.rank=2", "model.trainable=['*.h.2.*']", "model.trainable=['*.wte.*']"]
)
def test_freezing_works_through_stages_and_shards(job, setting):
    base = train(job, "base", *WIDE, *sets(steps=1))
    flags = sets(
        model=f"{{pretrained: {base}/model}}",
        precision__recipe="fp32",
        steps=3,
        optimizer__eps=1e-3,
    )
    flags += ["--set", "model.config=null", "--set", setting]
    expect_alike(
        train(job, "split", *flags, *layout(4, 2, True)), train(job, "plain", *flags), 1e-4
    )


def test_exact_shards_have_the_plain_runs_bits_through_overflows(job):
    flags = [
        *WIDE,
        *EXACT,
        *sets(loss_scale="{policy: adaptive, initial: 1e12, window: 1, margin: 0}"),
    ]
    plain = train(job, "plain", *flags)
    assert "retry" in column(plain, "verdict")
    for workers in (2, 3, 5):
        sharded = train(job, str(workers), *flags, *layout(workers, shard=True))
        assert model_bytes(sharded) == model_bytes(plain)
        for key in ("verdict", "loss", "grad_norm", "loss_scale"):
            assert column(sharded, key) == column(plain, key)


@pytest.mark.parametrize("rank", [0, 3])
def test_a_fault_in_any_stage_retries_the_attempt_for_all(job, rank):
    faults = ("forward_nan", "gradient_overflow", "out_of_memory")
    drills = [
        {"fault": fault, "attempts": [2 * n + 2], "rank": rank} for n, fault in enumerate(faults)
    ]
    flags = [
        *layout(4, 2, True),
        *sets(loss_scale__on_overflow="retry", optimizer__eps=1e-3, batch__micro_size=2),
    ]
    drilled = train(job, "drilled", *flags, *sets(drills=json.dumps(drills)))
    retries = [a for a in history(drilled, "attempt") if a["verdict"] != "apply"]
    assert [(a["verdict"], a["cause"], a["rank"]) for a in retries] == [
        ("retry", fault, rank) for fault in faults
    ]
    losses = [a["loss"] for a in history(drilled, "attempt") if a["verdict"] == "apply"]
    assert losses == pytest.approx(column(train(job, "calm", *flags), "loss"), abs=2e-3)


def test_a_checkpoint_resumes_under_any_other_layout(job):
    flags = [*WIDE, *sets(precision__recipe="fp32", optimizer__eps=1e-3)]
    layouts = [
        layout(3, shard=True),
        layout(2, 2),
        layout(4, 2, True),
        layout(1),
        layout(3, 3),
        layout(2, shard=True),
    ]
    for index, chosen in enumerate(layouts):
        moved = train(job, "moved", *flags, *chosen, *sets(steps=2 * index + 2))
    plain = train(job, "plain", *flags, *sets(validate__every_steps=2))
    expect_alike(moved, plain, 1e-4)


@pytest.mark.parametrize(
    ("workers", "stages", "shard"), [(4, 2, False), (2, 1, True), (4, 2, True), (4, 1, True)]
)
def test_kills_change_no_bit_and_cost_steps_only_if_a_part_had_no_copy(
    job, folder, background, monkeypatch, workers, stages, shard
):
    monkeypatch.setenv("HALFSTEP_HEARTBEAT_TIMEOUT", "2")
    flags = [*EXACT, *layout(workers, stages, shard), *sets(checkpoint__every_steps=50)]
    run = background("run", job, "--dir", folder, *flags, *sets(steps=FOR_EVER), stdout=None)
    wait_for(lambda: history(folder, "attempt"))
    wreak_havoc(folder, int(os.environ.get("HALFSTEP_KILLS", "3")), most_steps_between=15)
    run.terminate()
    assert run.wait() == 130
    reasons = column(folder, "reason", "rollback")
    assert bool(reasons) == (shard and workers < 4 * stages)
    assert all("had the only copy of its part" in reason for reason in reasons)
    end = sets(steps=applied_steps(folder)[-1] + 3)
    train(job, folder.name, *flags, *end)
    calm = train(job, "calm", *EXACT, *layout(stages, stages), *end)
    assert model_bytes(folder) == model_bytes(calm)


def test_shards_are_cut_anew_without_loss_when_workers_come_and_drain(job, cluster):
    cluster.add_worker()
    folder = cluster.submit_endless(job, *sets(workers__shard_optimizer=True))
    cluster.add_worker()
    wait_for_steps(folder, 2, workers=2)
    cluster.workers[0].send_signal(signal.SIGTERM)
    assert cluster.workers[0].wait() == 0
    wait_for_steps(folder, 2, workers=1)
    applied = applied_steps(folder)
    assert applied == list(range(1, len(applied) + 1))


def test_a_corrupt_stage_is_found(job):
    drill = sets(drills="[{fault: corrupt_replica, attempts: [3], rank: 3}]")
    drilled = train(job, "drilled", *EXACT, *layout(4, 2), *drill)
    assert len(history(drilled, "divergence")) == 1
    assert model_bytes(drilled) == model_bytes(train(job, "calm", *EXACT, *layout(2, 2)))


def test_the_plan_counts_the_state_and_its_remedies_work(job):
    def plan(*flags, status=0):
        large = sets(model__config="{model_type: gpt2, n_layer: 40, n_embd: 4096, n_head: 32}")
        return halfstep(
            "submit",
            job,
            "--dry-run",
            "--json",
            "--gpu-memory",
            "80GB",
            *large,
            *flags,
            status=status,
        )

    refusal = plan("--workers", 8, status=1)
    whole = json.loads(refusal.stdout)
    assert whole["stages"][0]["state_bytes"] == pytest.approx(18 * whole["parameters"], rel=0.01)
    assert "workers.shard_optimizer=true on 8 workers" in refusal.stderr
    assert "workers.pipeline_stages=4 on 8 workers" in refusal.stderr
    for copies, shards in ((1, 8), (2, 4)):
        flags = [*layout(8, shard=True), *sets(workers__shard_copies=copies)]
        sharded = json.loads(plan(*flags).stdout)
        assert sharded["stages"][0]["state_bytes"] == pytest.approx(
            (6 + 12 / shards) * whole["parameters"], rel=0.01
        )
    assert json.loads(plan(*layout(32, shard=True)).stdout)["shards"] == 16
    assert len(json.loads(plan(*layout(8, 4)).stdout)["stages"]) == 4


def test_a_worker_refuses_what_cannot_fit_and_picks_a_micro_batch_that_does(job, cluster):
    cluster.add_worker("--device=cpu", "--memory-limit=16MiB")
    error = cluster.call(
        "submit", job, "--watch", *sets(model__config__n_embd=256), status=1
    ).stderr
    assert "the job does not fit" in error
    large = sets(model__config__n_embd=128, model__config__n_positions=256, batch__size=8, steps=2)
    chosen = cluster.json("submit", job, "--dry-run", *large)["micro_size"]
    assert (
        chosen
        < json.loads(
            halfstep("submit", job, "--dry-run", "--json", "--cpu-memory=1GB", *large).stdout
        )["micro_size"]
    )
    folder = cluster.volume / cluster.json("submit", job, *large)["folder"]
    wait_for(lambda: history(folder, "export"))
    assert column(folder, "verdict") == ["apply", "apply"]

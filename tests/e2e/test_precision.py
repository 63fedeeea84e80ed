"""Recipes, policies, and what a job does and says about bad numbers."""

import json
import math
import os
import re
import struct
from array import array
from pathlib import Path

import pytest
from harness import FOR_EVER, ROOT, halfstep, history, model_bytes, scrape, sets, wait_for

RECIPES = ["fp16", "fp16_autocast", "fp16_lean", "bf16", "fp32"]
# The openings of traces from the systems' own scaler classes, with the scales as powers of two.
TRACES = [
    (
        "{policy: torch, initial: 128, window: 5}",
        [1, 2, 6, 7],
        [7, 6, 5, 5, 5, 5, 4, 3, 3, 3, 3, 3, 4],
    ),
    (
        "{policy: fairseq, initial: 512, window: 5, tolerance: 0.25, multiplies: mean}",
        [5, 6, 7, 11, 14],
        [9, 9, 9, 9, 9, 9, 8, 7, 7, 7, 7, 6, 6, 6, 5, 5, 5, 5, 5, 6],
    ),
    ("{policy: megatron, initial: 256, window: 7}", [2, 7], 7 * [8] + 7 * [7] + [8]),
    (
        "{policy: deepspeed, initial: 128, window: 7, min: 32, hysteresis: 1}",
        [5],
        5 * [7] + 8 * [6] + 7 * [7] + [8],
    ),
]


def drill(fault, attempts, rank=0):
    return sets(drills=json.dumps([{"fault": fault, "attempts": list(attempts), "rank": rank}]))


def unapplied(folder):
    return [a for a in history(folder, "attempt") if a["verdict"] != "apply"]


def all_finite(path):
    content = path.read_bytes()
    return all(map(math.isfinite, array("f", content[8 + struct.unpack_from("<Q", content)[0] :])))


def follow_trace(job, folder, loss_scale, overflows, scales, fails=False):
    """Stops after every fourth step, which is in mid-window for most."""
    flags = [*sets(loss_scale=loss_scale), *drill("gradient_overflow", overflows)]
    last = len(scales) - len(overflows)
    for steps in range(4, last, 4):
        halfstep("run", job, "--dir", folder, *flags, *sets(steps=steps))
    halfstep("run", job, "--dir", folder, *flags, *sets(steps=last + 1), status=int(fails))
    attempts = history(folder, "attempt")[: len(scales)]
    assert [a["loss_scale"] for a in attempts] == scales
    assert [a["attempt"] for a in attempts if a["verdict"] != "apply"] == overflows
    assert (attempts[-1]["verdict"] == "fail") == fails


@pytest.mark.parametrize(("loss_scale", "overflows", "exponents"), TRACES)
def test_a_policy_follows_its_original_across_stops(job, folder, loss_scale, overflows, exponents):
    follow_trace(job, folder, loss_scale, overflows, [2**exponent for exponent in exponents])


def test_every_policy_follows_the_whole_traces(job, tmp_path):
    path = os.environ.get("HALFSTEP_TRACES")
    if not path:
        pytest.skip("needs HALFSTEP_TRACES, a file of traces from the systems' own classes")
    for number, trace in enumerate(map(json.loads, Path(path).read_text().splitlines())):
        course = (trace["overflow_attempts"], trace["scale_used"], trace["fails_at_last_attempt"])
        follow_trace(job, tmp_path / str(number), json.dumps(trace["loss_scale"]), *course)


def test_every_recipe_and_wire_follows_fp32(job, tmp_path):
    def losses(**precision):
        folder = tmp_path / "-".join(map(str, precision.values()))
        checked = json.dumps(precision | {"reduce_check": True, "reduce_bucket_bytes": 4096})
        halfstep("run", job, "--dir", folder, "--workers", 2, *sets(precision=checked))
        assert not unapplied(folder)
        return [line["loss"] for line in history(folder, "attempt") + history(folder, "validation")]

    expected = losses(recipe="fp32")
    others = [{"recipe": recipe} for recipe in RECIPES[:-1]]
    for precision in [
        *others,
        {"recipe": "fp32", "reduce": "fp16"},
        {"recipe": "fp32", "reduce": "bf16"},
    ]:
        actual = losses(**precision)
        assert actual != expected
        assert actual == pytest.approx(expected, abs=0.02 if "bf16" in str(precision) else 0.003)


def test_a_checkpoint_resumes_under_each_other_recipe(job, folder, tmp_path):
    halfstep("run", job, "--dir", tmp_path / "plain", *sets(steps=10))
    for turn, recipe in enumerate(RECIPES, 1):
        halfstep("run", job, "--dir", folder, *sets(steps=2 * turn, precision__recipe=recipe))
    expected = [a["loss"] for a in history(tmp_path / "plain", "attempt")]
    applied = [a["loss"] for a in history(folder, "attempt") if a["verdict"] == "apply"]
    assert applied == pytest.approx(expected, abs=0.02)


def test_the_warm_up_has_the_bits_of_fp32_and_then_ends(job, folder, tmp_path):
    halfstep("run", job, "--dir", tmp_path / "fp32", *sets(steps=3, precision__recipe="fp32"))
    halfstep("run", job, "--dir", folder, *sets(steps=3, precision__fp32_warmup_steps=3))
    assert model_bytes(folder) == model_bytes(tmp_path / "fp32")
    halfstep("run", job, "--dir", folder, *sets(steps=4, precision__fp32_warmup_steps=3))
    course = [(a.get("recipe"), a["loss_scale"]) for a in history(folder, "attempt")]
    assert course == [*3 * [("fp32", 1)], (None, 65536)]


def test_a_group_with_no_rate_keeps_its_weights(job, folder):
    job.write_text(job.read_text().replace("{lr: 3e-3}", "{groups: [{match: '*'}]}"))
    halfstep("run", job, "--dir", folder, *sets(optimizer__groups__0__lr_multiplier=0, steps=1))
    before = model_bytes(folder)
    halfstep("run", job, "--dir", folder, *sets(optimizer__groups__0__lr_multiplier=0, steps=3))
    assert model_bytes(folder) == before


def test_epochs_take_the_place_of_steps(job, folder):
    windows = ((job.parent / "train.txt").stat().st_size - 1) // 16
    halfstep("run", job, "--dir", folder, *sets(epochs=0.1, schedule__kind="linear"))
    last = history(folder, "attempt")[-1]
    assert last["step"] == math.ceil(0.1 * windows / 6)
    assert last["lr"] == pytest.approx(3e-3 / last["step"])


@pytest.mark.parametrize("initial", [2.0**-100, 1, 2.0**120])
def test_the_default_policy_finds_a_scale_at_once_and_drops_no_batch(job, folder, initial):
    halfstep("run", job, "--dir", folder, "--workers", 2, *sets(loss_scale__initial=initial))
    assert 1 <= len(unapplied(folder)) <= 3
    assert {(a["verdict"], a["step"]) for a in unapplied(folder)} == {("retry", 1)}
    assert all(a["cause"] and a["tensor"] and a["rank"] in (0, 1) for a in unapplied(folder))
    assert 2**14 <= history(folder, "attempt")[-1]["loss_scale"] <= 2**22


def test_a_passing_forward_fault_changes_no_bit(job, folder, tmp_path):
    halfstep("run", job, "--dir", tmp_path / "calm", "--workers", 2)
    halfstep("run", job, "--dir", folder, "--workers", 2, *drill("forward_nan", [3, 8], rank=1))
    assert [(a["cause"], a["rank"], a["worker"]) for a in unapplied(folder)] == 2 * [
        ("forward_nan", 1, "worker-1")
    ]
    assert model_bytes(folder) == model_bytes(tmp_path / "calm")
    report = halfstep("explain", folder).stdout
    assert "Nothing needs changing" in report
    assert "These call for no action" in report


def test_a_bad_batch_is_recorded_and_passed_over(job, folder):
    text = (job.parent / "train.txt").read_text().replace(" ", "\n")
    (job.parent / "train.txt").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    halfstep("run", job, "--dir", folder, *drill("forward_nan", [4, 5, 6]))
    course = [(a["step"], a["verdict"], a.get("recipe")) for a in unapplied(folder)]
    assert course == [(4, "retry", None), (4, "retry", None), (4, "skip", "fp32")]
    batch = unapplied(folder)[-1]["batch"]
    (sample,) = batch["involved"]
    assert (batch["first"], batch["count"]) == (18, 6)
    before = Path(sample["file"]).read_bytes()[3 : sample["offset"]]
    assert len(before.replace(b"\r\n", b"\n")) % 16 == 0
    assert f"train.txt at byte {sample['offset']}" in halfstep("explain", folder).stdout


def test_a_layer_past_fp16s_range_is_named_and_its_steps_run_in_fp32(job, folder):
    wide = sets(model__config__initializer_range=30, steps=3)
    halfstep("run", job, "--dir", folder, *wide)
    assert {(a["cause"], a["loss_scale"]) for a in unapplied(folder)} == {
        ("forward_overflow", 65536)
    }
    assert all(a["tensor"].startswith("transformer.h.0.") for a in unapplied(folder))
    assert history(folder, "validation")[0]["loss"] is not None
    story = halfstep("explain", folder).stdout
    assert "Saved by running in FP32: 3 steps" in story
    assert "precision.recipe to bf16" in story
    assert "output of transformer.h.0" in halfstep("verify", job, *wide, status=1).stderr


@pytest.mark.parametrize("recipe", ["fp16", "fp16_lean", "bf16"])
def test_a_rate_that_diverges_rolls_back_and_fails_with_nothing_bad_saved(job, folder, recipe):
    settings = sets(
        optimizer="{lr: 1e4, weight_decay: 0.1}",
        schedule__warmup_steps=1000,
        steps=1000,
        checkpoint__every_steps=1,
        precision__recipe=recipe,
    )
    assert "lower optimizer.lr" in halfstep("run", job, "--dir", folder, *settings, status=1).stderr
    assert len(history(folder, "rollback")) == 3
    shards = list(folder.glob("checkpoints/*/*.safetensors"))
    assert shards
    assert all(map(all_finite, shards))
    assert not (folder / "model").exists()
    told = json.loads(halfstep("explain", folder, "--json").stdout)
    assert (told["state"], told["rollbacks"]) == ("failed", 3)
    assert any("optimizer.lr" in advice for advice in told["advice"])


def test_a_last_update_that_is_not_finite_is_neither_saved_nor_exported(job, folder):
    wild = sets(optimizer="{lr: 1e30, weight_decay: 1e30}", steps=1)
    assert "is not finite" in halfstep("run", job, "--dir", folder, *wild, status=1).stderr
    assert not list(folder.rglob("*.safetensors"))


def test_a_scale_that_reaches_its_floor_names_cause_tensor_worker_and_batch(job, folder):
    flags = [
        *sets(loss_scale="{policy: fairseq, min: 16, initial: 64}"),
        *drill("gradient_overflow", [2, 3], 1),
    ]
    error = halfstep("run", job, "--dir", folder, "--workers", 2, *flags, status=1).stderr
    assert re.search(
        r"gradient_overflow.*transformer\.h\.0\.mlp.*worker-1.*samples 12 to 17.*train\.txt", error
    )


def test_a_cluster_exports_statistics_with_bounded_labels_and_explains_a_job(cluster, job):
    cluster.add_worker()
    settings = sets(steps=FOR_EVER, model__config__n_layer=100, statistics__every_steps=2)
    cluster.call("submit", job, *settings, *drill("gradient_overflow", [1]))
    wait_for(lambda: cluster.json("status", "job-1")["progress"]["step"] > 2)
    series = scrape(cluster.metrics)
    headroom = {key: value for key, value in series.items() if "segment_headroom_log2" in key}
    assert len(headroom) == 2 * 51
    assert all(0 < value < 30 for value in headroom.values())
    labels = 'job_id="job-1",job_name="rhyme"'
    assert 0 <= series[f"halfstep_underflow_ratio{{{labels}}}"] < 0.01
    assert series[f'halfstep_faults_total{{cause="gradient_overflow",{labels}}}'] == 1
    assert "none of the 1 connected" in cluster.call("verify", job, status=1).stderr
    assert "transformer.h.49.mlp" in cluster.call("explain", "rhyme").stdout
    cluster.call("cancel", "job-1", "--now")
    assert cluster.json("verify", job)["match"]


def test_verify_passes_every_recipe_and_fails_a_tolerance_that_is_too_tight(job, folder):
    for recipe in RECIPES:
        told = json.loads(halfstep("verify", job, "--json", *sets(precision__recipe=recipe)).stdout)
        assert {tensor["kind"] for tensor in told["tensors"]} == {"output", "gradient"}
        assert all(
            (tensor["relative_error"] == 0) == (recipe == "fp32") for tensor in told["tensors"][1:]
        )
    assert "do not match" in halfstep("verify", job, "--atol", 1e-7, "--rtol", 0, status=1).stderr
    halfstep("verify", job, *sets(loss_scale="{policy: static, initial: 1e12}"), status=1)
    halfstep("verify", job, "--atol", -1, status=2)
    halfstep("run", job, "--dir", folder)
    trained = halfstep("verify", job, "--checkpoint", folder / "checkpoints/step-12").stdout
    assert trained != halfstep("verify", job).stdout
    shallow = ["--checkpoint", folder / "checkpoints/step-12", *sets(model__config__n_layer=1)]
    assert "another model" in halfstep("verify", job, *shallow, status=2).stderr
    assert "random tokens" in halfstep("verify", folder / "model").stdout


def test_bench_covers_its_lists_on_a_model_alone(tmp_path):
    config = ROOT / "tests/fixtures/gpt2/config.json"
    lists = ["--recipes", "fp16,fp16_lean", "--batch-sizes", "2,8", "--lengths", "4,16"]
    scratch = {"env": os.environ | {"TMPDIR": str(tmp_path)}}
    rows = json.loads(halfstep("bench", config, *lists, "--seconds", 0, "--json", **scratch).stdout)
    cases = {(row["recipe"], row["batch_size"], row["sequence_length"]): row for row in rows}
    assert len(cases) == 8
    for (_, batch, length), row in cases.items():
        assert row["tokens_per_second"] * row["step_seconds"] == pytest.approx(batch * length)
        assert row["share_of_peak"] > 0
    assert cases["fp16_lean", 2, 4]["state_bytes"] * 18 == cases["fp16", 2, 4]["state_bytes"] * 12
    assert cases["fp16", 8, 16]["peak_memory_bytes"] > cases["fp16", 2, 4]["peak_memory_bytes"]
    assert not os.listdir(tmp_path)
    assert "did you mean fp16?" in halfstep("bench", config, "--recipes", "fp61", status=2).stderr


def test_explain_reads_a_history_of_the_first_format_and_refuses_other_files(job):
    assert "applied every one" in halfstep("explain", ROOT / "tests/fixtures/format_1").stdout
    assert "line 1" in halfstep("explain", job, status=2).stderr
    halfstep("explain", job.parent / "missing", status=2)


def test_explain_speaks_up_about_runs_that_had_no_overflow_and_went_wrong(job, tmp_path):
    for name, settings, advice in [
        ("flushed", sets(loss_scale="{policy: static, initial: 2^-20}"), "flush to zero"),
        ("diverged", sets(precision__recipe="bf16", optimizer__lr=30), "lower optimizer.lr"),
    ]:
        halfstep("run", job, "--dir", tmp_path / name, *settings)
        assert advice in halfstep("explain", tmp_path / name).stdout


def test_following_the_advice_gives_the_bits_of_a_fresh_run_and_ends_the_advice(job, folder):
    halfstep("run", job, "--dir", folder, *sets(optimizer__lr=1e20), status=1)
    halfstep("run", job, "--dir", folder)
    halfstep("run", job, "--dir", job.parent / "fresh")
    assert model_bytes(folder) == model_bytes(job.parent / "fresh")
    story = halfstep("explain", folder).stdout
    assert "1 failure before" in story
    assert "What to change" not in story


def test_a_profile_accounts_for_every_kernel_and_operation(job):
    (row,) = json.loads(halfstep("bench", job, "--profile", "--seconds", 0, "--json").stdout)
    assert [phase["name"] for phase in row["phases"]] == ["forward", "backward", "update"]
    calls = {kernel["name"]: kernel["calls"] for kernel in row["kernels"]}
    assert (calls["Attention"], calls["Norm"], calls["OptimizerUpdate"]) == (2, 5, 1)
    operations = sum(kernel.get("operations", 0) for kernel in row["kernels"])
    assert operations == pytest.approx(row["flops"] * row["step_seconds"])
    assert "AttentionBackward" in halfstep("bench", job, "--profile", "--seconds", 0).stdout


def test_a_bench_whose_client_goes_frees_its_worker(cluster, job, background):
    cluster.add_worker()
    bench = background("bench", job, "--seconds", 600, "--coordinator", cluster.address)
    wait_for(lambda: cluster.json("workers")[0]["job_id"] == "probe")
    bench.kill()
    cluster.call("submit", job, "--watch")


MIGRATIONS = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/migrating.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("example", MIGRATIONS)
def test_the_examples_for_other_systems_train_from_the_scale_that_they_state(job, folder, example):
    job.write_text(job.read_text() + example)
    halfstep("run", job, "--dir", folder, "--workers", 2)
    stated = re.search(r"# starts at (\d+)", example)
    assert history(folder, "attempt")[0]["loss_scale"] == int(stated[1])
    assert history(folder, "validation")[0]["loss"] < 4.5

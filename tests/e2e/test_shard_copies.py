"""With two copies of each shard, any one worker can go."""

import json

import pytest
from harness import (
    applied_steps,
    halfstep,
    history,
    model_bytes,
    scrape,
    sets,
    wait_for,
    wait_for_steps,
    warnings,
)
from test_split import EXACT, WIDE, layout, train


def layouts(folder):
    return [(g["workers"], g["shards"], g["shard_copies"]) for g in history(folder, "generation")]


def drill(fault, *attempts_and_ranks):
    drills = [{"fault": fault, "attempts": [at], "rank": rank} for at, rank in attempts_and_ranks]
    return sets(drills=json.dumps(drills))


@pytest.mark.parametrize("recipe", ["fp16", "fp32", "fp16_lean"])
def test_each_worker_is_lost_in_turn_with_no_rollback_and_the_same_bits(job, recipe):
    flags = [*WIDE, *layout(4, shard=True), *sets(precision__recipe=recipe, workers__min=4)]
    flags += EXACT if recipe != "fp16_lean" else sets(batch__size=1)
    drilled = train(job, "drilled", *flags, *drill("lost_worker", (2, 0), (4, 1), (6, 2), (8, 3)))
    assert [line["copies_left"] for line in history(drilled, "lost_shard")] == [1] * 4
    assert layouts(drilled) == [(4, 2, 2)] * 5
    assert applied_steps(drilled) == list(range(1, 13))
    assert model_bytes(drilled) == model_bytes(train(job, "calm", *flags))
    assert "it lives on in 1 other worker" in halfstep("explain", drilled).stdout


def test_copies_outlast_a_loss_in_any_stage(job):
    flags = [*WIDE, *EXACT, *sets(workers__shard_copies=2, workers__min=8)]
    losses = drill("lost_worker", (3, 1), (6, 6))
    drilled = train(job, "drilled", *flags, *layout(8, 2, True), *losses)
    assert applied_steps(drilled) == list(range(1, 13))
    assert model_bytes(drilled) == model_bytes(train(job, "calm", *WIDE, *EXACT, *layout(2, 2)))


def test_those_that_are_left_make_up_the_copies_again_and_again(job, cluster):
    for _ in range(4):
        cluster.add_worker()
    folder = cluster.submit_endless(job, *WIDE, *EXACT, *sets(workers__shard_optimizer=True))
    for left in (3, 2, 1):
        cluster.workers[left].kill()
        wait_for_steps(folder, 3, workers=left)
        wait_for(lambda left=left: layouts(folder)[-1] == (left, 1, left))
    copies = [v for name, v in scrape(cluster.metrics).items() if "shard_copies{" in name]
    assert copies == [1]
    cluster.call("pause", "job-1")
    steps = applied_steps(folder)
    assert steps == list(range(1, len(steps) + 1))
    cluster.call("export", "job-1")
    assert model_bytes(folder) == model_bytes(
        train(job, "calm", *WIDE, *EXACT, *sets(steps=len(steps)))
    )


def test_with_one_copy_the_loss_is_explained(job):
    flags = [*layout(4, shard=True), *sets(workers__shard_copies=1)]
    drilled = train(job, "drilled", *flags, *drill("lost_worker", (5, 2)))
    assert [line["copies_left"] for line in history(drilled, "lost_shard")] == [0]
    assert len(history(drilled, "rollback")) == 1
    assert "with workers.shard_copies" in halfstep("explain", drilled).stdout


@pytest.mark.parametrize("rank", [0, 3])
def test_a_corrupt_copy_is_found_and_changes_no_bit(job, rank):
    flags = [*WIDE, *EXACT, *sets(precision__recipe="fp32")]
    corruption = drill("corrupt_replica", (3, rank))
    drilled = train(job, "drilled", *flags, *layout(4, shard=True), *corruption)
    (divergence,) = history(drilled, "divergence")
    assert [replica["rank"] for replica in divergence["replicas"]] == [rank]
    assert model_bytes(drilled) == model_bytes(train(job, "calm", *flags))


def test_the_default_keeps_one_copy_where_two_have_no_room(job, cluster):
    flags = sets(model__config__n_embd=256, workers__shard_optimizer=True, batch__micro_size=1)
    flags += sets(steps=2, workers__min=4)
    one_copy = ["--dry-run", "--json", "--cpu-memory=1GB", *sets(workers__shard_copies=1)]
    (stage,) = json.loads(halfstep("submit", job, *flags, *one_copy).stdout)["stages"]
    for _ in range(4):
        cluster.add_worker("--device=cpu", f"--memory-limit={int(stage['peak_bytes'] * 1.06)}")
    folder = cluster.volume / cluster.json("submit", job, *flags)["folder"]
    wait_for(lambda: history(folder, "export"))
    assert layouts(folder) == [(4, 4, 1)]
    assert "no room for two copies" in warnings(folder)
    error = cluster.call("submit", job, "--watch", *flags, *sets(workers__shard_copies=2), status=1)
    assert "it would fit with" in error.stderr
    assert "workers.shard_copies=1" in error.stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (layout(2), "has no effect when workers.shard_optimizer is false"),
        (layout(1, shard=True), "needs --workers 2 or more"),
    ],
)
def test_copies_that_cannot_be_had_are_refused(job, folder, flags, message):
    flags = [*flags, *sets(workers__shard_copies=2)]
    assert message in halfstep("run", job, "--dir", folder, *flags, status=2).stderr

"""The parts that run NCCL between worker processes. One worker alone is their oracle."""

import signal
import time
from pathlib import Path

from timing import Shape, write_job

from gpu_check.cluster import Cluster, Job
from gpu_check.host import Setting, require

EXACT = "precision.reduce=exact"


def small_job(setting: Setting) -> Path:
    shape = Shape(2, 1, 8, 4, 4, 256) if setting.rehearse else Shape(2, 2, 128, 96, 8, 256)
    return write_job(shape, setting.scratch, micro_size=shape.batch // 4)


def largest_gap(job: Job, oracle: Job) -> float:
    """Between their losses and between their gradient norms, as a share of the oracle's."""
    pairs = list(zip(job.steps(), oracle.steps(), strict=True))
    gaps = [abs(a[key] / b[key] - 1) for a, b in pairs for key in ("loss", "grad_norm")]
    return float(max(gaps))


def collectives(setting: Setting) -> None:
    file = small_job(setting)
    cluster = Cluster(setting.scratch, 4)
    steps = f"steps={2 if setting.rehearse else 10}"
    alone = cluster.train(file, 1, steps, EXACT)

    def compare(title: str, workers: int, *settings: str) -> Job:
        job = cluster.train(file, workers, steps, *settings)
        start_up = job.events("generation")[0]["time"] - job.events("state")[0]["time"]
        gap = largest_gap(job, alone)
        print(f"- {title}: started in {start_up:.2f} s, and within {gap:.0e} of one worker")
        require(gap < 5e-3, "that is too far from one worker's losses and gradient norms")
        require(len(job.events("generation")) == 1, f"it regrouped: {job.events('warning')}")
        return job

    compare("All-reduce in FP32, over 2 ranks", 2)
    exact = compare("All-reduce of integers, over 3 ranks", 3, EXACT)
    require(exact.weights() == alone.weights(), "an exact sum changed the weights' bits")
    stages = "workers.pipeline_stages=2"
    compare("Send and receive, between 2 stages", 2, stages)
    shards = "workers.shard_optimizer=true"
    compare("Reduce and broadcast beside those, in 2 stages of 2 shards", 4, stages, shards)


def faults(setting: Setting) -> None:
    file = small_job(setting)
    flags = ["--heartbeat-timeout=2"] if setting.rehearse else []
    cluster = Cluster(setting.scratch, 4, *flags)
    job = cluster.submit(file, EXACT, "workers.min=1", "workers.max=4")

    def await_step(after: float) -> float:
        """The time of the first later step that has every worker that is left."""
        size = len(cluster.workers)
        steps = cluster.wait_for(
            lambda: [s for s in job.steps() if s["time"] > after and s["workers"] == size]
        )
        return float(steps[0]["time"])

    await_step(0)
    job.require_nccl()
    for title, number in (("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP)):
        victim = cluster.workers.pop()
        struck = time.time()
        victim.send_signal(number)
        print(f"- A {title} peer: {await_step(struck) - struck:.2f} s to the next step", end="")
        print(", with the heartbeat timeout" if number == signal.SIGSTOP else "")
    victim.kill()

    cluster.call("pause", job.identifier)
    steps = f"steps={len(job.steps()) + 1}"
    cluster.call("resume", job.identifier, f"--set={steps}")
    cluster.call("watch", job.identifier)
    require(not job.events("rollback"), f"it went back to a checkpoint: {job.events('rollback')}")
    calm = cluster.train(file, 1, EXACT, steps)
    require(job.weights() == calm.weights(), "the faults changed the weights")
    print(f"- After {len(job.steps())} steps, the weights have the bits of an undisturbed run")

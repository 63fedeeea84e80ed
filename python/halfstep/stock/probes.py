"""The probes of a job file: trials that take no job's place and store nothing."""

import math
from types import SimpleNamespace
from typing import Any

import torch

from ..errors import Invalid
from ..torch.loader import Loader
from ..torch.probes import Trial, run_probe
from ..torch.replica import Replica
from ..torch.tensors import ModelTensors
from ..worker.agent import Task
from ..worker.session import Fields
from .access import Access
from .answers import Prompts
from .hub import read_json
from .job import Job
from .previews import prepare, preview
from .program import JobProgram


def make_replica(job: Job, device: torch.device, reference: Any = None) -> Replica:
    program = JobProgram(job, device, reference)
    # Samples are read from a token file, which is too quick to be worth a process.
    sources = [source for source in (program.train_set, program.valid_set) if source]
    return Replica(
        program, ModelTensors(program.model, program.optimizer), Loader(sources, 0), None
    )


def _read_manifest(probe: Any, access: Access) -> Fields:
    """Also gives the probe the checkpoint's whole path, and the commit that it was trained on."""
    folder = access.locate(probe.checkpoint)
    if not (folder / "manifest.json").exists():
        raise Invalid("--checkpoint takes one of the job's checkpoints/step-N folders")
    manifest = read_json(access.locate(folder / "manifest.json"))
    for shard in manifest.get("shards", []):
        access.locate(folder / shard["file"])
    probe.checkpoint = str(folder)
    stored = manifest.get("spec", {}).get("model", {})
    if (commit := stored.get("commit")) and not probe.spec.model.commit and str(commit).isalnum():
        probe.spec.model.commit = commit
    return manifest


def _check_is_model_of(manifest: Fields, replica: Replica, spec: Any) -> None:
    """A checkpoint holds neither the config nor the frozen weights, only their fingerprints."""
    own, state = replica.program.describe(), manifest.get("state", {})
    stored = manifest.get("spec", {}).get("model", {})
    is_alike = all(
        state.get(key, "") == own[key] for key in ("config_fingerprint", "frozen_fingerprint")
    )
    if manifest.get("engine") and not (
        is_alike and stored.get("lora", {}).get("alpha", 0) == spec.model.lora.alpha
    ):
        raise Invalid("--checkpoint is of another model than the job describes")


def _evaluate(trial: Trial) -> Fields:
    """Returns the fields of a ValidationEvent."""
    task = SimpleNamespace(
        recipe=trial.recipe,
        micro_size=trial.spec.batch.micro_size,
        hypotheses="",
        average=[],
        training_samples=0,
        sample_limit=0,
    )
    scores = trial.replica.evaluate(task)["evaluated"]
    weight = scores["weight"]
    metrics = {s["name"]: s["value"] / (weight if s.get("weighted") else 1) for s in scores["sums"]}
    loss = scores["loss_sum"] / weight
    event = {"loss": loss, "tokens": round(weight), "accuracy": metrics["accuracy"]}
    if scores["has_own_loss"]:
        return event | {"perplexity": math.nan, "metrics": metrics}
    return event | metrics | {"perplexity": math.exp(min(loss, 700))}


def carry_out(task: Task, access: Access, device: torch.device) -> Fields:
    """Carries out a ProbeTask. Returns the fields of a ProbeResult."""
    probe = task.plan.probe.probe
    kind, spec = probe.WhichOneof("kind"), probe.spec
    if kind in ("plan", "doctor"):
        raise Invalid(
            "only the native engine plans its memory; `halfstep bench` measures this job's"
        )
    manifest = _read_manifest(probe, access) if probe.checkpoint else None
    spec.ClearField("sample")
    job = Job(spec, access, weights=kind not in ("preview", "prepare"))
    spec.data.sequence_length = job.recipe.length
    if kind == "preview":
        return {"data": preview(job, probe.preview.samples), "spec": spec}
    if kind == "prepare":
        return {"data": prepare(job, probe.prepare), "spec": spec}
    prompts = Prompts(job, probe.generate) if kind == "generate" else None
    if prompts is not None:
        job.forget_data()
    reference = probe.evaluate.reference if probe.evaluate.HasField("reference") else None
    replica = make_replica(job, device, reference)
    try:
        if manifest is not None:
            _check_is_model_of(manifest, replica, spec)
        if kind in ("verify", "bench"):
            return run_probe(replica, task)
        trial = Trial(replica, task, trains=False)
        if prompts is None:
            return {"evaluation": _evaluate(trial), "spec": spec}
        with replica.passes.evaluating(trial.recipe):
            texts = prompts.answer(replica.program.model)
        can_chat = bool(job.recipe.chats.sources)
        return {"generated": {"texts": texts, "continues": prompts.continues, "can_chat": can_chat}}
    finally:
        replica.close()

"""`halfstep verify` and `halfstep bench` on a PyTorch worker. Both take steps without a job."""

import functools
import math
import statistics
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from ..errors import Invalid
from ..worker.agent import Task
from ..worker.session import Fields
from .devices import peak_bytes, reset_peak, synchronize
from .group import Group
from .monitor import floating_tensors, hooks
from .precision import FP16_MAX, FP16_RECIPES
from .replica import Replica

MAX_SCALE_TRIES = 12
MAX_KERNELS = 20


class Trial:
    """Plays the coordinator for one worker. Unless it `trains`, there is no room for gradients."""

    def __init__(self, replica: Replica, task: Task, trains: bool = True) -> None:
        probe = task.plan.probe.probe
        self.replica, self.spec = replica, probe.spec
        replica.configure(self.spec)
        replica.load(Path(probe.checkpoint) if probe.checkpoint else None)
        replica.group = Group(task.rendezvous, 0, 1, task.host, replica.tensors.device)
        if trains:
            replica.join(replica.group)
        if not self.spec.batch.HasField("micro_size"):
            self.spec.batch.micro_size = replica.program.micro_size(self.spec)[0]
        self.recipe = self.spec.precision.recipe
        self.scale = self.spec.loss_scale.initial if self.recipe in FP16_RECIPES else 1

    def attempt(self, step: int, recipe: str, scale: float, wants_peak: bool = False) -> Fields:
        replica, batch = self.replica, self.spec.batch
        task = SimpleNamespace(
            step=step,
            recipe=recipe,
            loss_scale=scale,
            first_sample=(step - 1) * batch.size,
            samples=batch.size,
            micro_size=batch.micro_size,
            scales_sum=self.spec.loss_scale.multiplies == "sum" and recipe in FP16_RECIPES,
            wire_scale=1,
            rotation=0,
            is_spot_check=False,
            share_ends=[],
            wants_parameter_norms=False,
            wants_locations=False,
            wants_peak=wants_peak,
            wants_segments=False,
            drills=[],
        )
        replica.attempt = replica.make_attempt(task)
        replica.attempt.prepare({})
        return replica.attempt.run()

    def find_scale(self) -> None:
        """As the adaptive policy would, unless the scale is static."""
        if self.recipe not in FP16_RECIPES or self.spec.loss_scale.policy == "static":
            return
        for _ in range(MAX_SCALE_TRIES):
            peak = self.attempt(1, self.recipe, self.scale, wants_peak=True).get("stored_peak")
            if peak is None or math.isnan(peak):
                return
            if not 0 < peak < math.inf:
                self.scale *= 2.0 ** (8 if peak == 0 else -8)
            elif shift := math.floor(math.log2(FP16_MAX / peak)) - 2:
                self.scale *= 2.0**shift
            else:
                return


def _capture(trial: Trial, recipe: str, scale: float) -> dict[tuple[str, str], torch.Tensor]:
    """The first micro-batch's outputs, and then the whole batch's gradients."""
    replica = trial.replica
    assert replica.sums is not None
    found: dict[tuple[str, str], torch.Tensor] = {}

    def keep(name: str, module: Any, inputs: Any, output: Any) -> None:
        if (name, "output") not in found and (tensors := floating_tensors(output)):
            found[name, "output"] = tensors[0].detach().to("cpu", torch.float32, copy=True)

    # Dropout is off, since it draws other masks for other types. cuDNN's RNNs need training mode.
    needs_training = (torch.nn.modules.batchnorm._NormBase, torch.nn.RNNBase)
    stilled = [
        module
        for module in replica.program.model.modules()
        if module.training and not isinstance(module, needs_training)
    ]
    with hooks() as handles:
        for name, segment in replica.passes.segments.items():
            handles.append(segment.register_forward_hook(functools.partial(keep, name)))
        for module in stilled:
            module.training = False
        try:
            scores = trial.attempt(1, recipe, scale)["scores"]
        finally:
            for module in stilled:
                module.training = True
    found["loss", "output"] = torch.tensor([scores["loss_sum"] / (scores.get("weight") or 1)])
    for number, name in reversed(list(enumerate(replica.tensors.trained))):
        found[name, "gradient"] = replica.sums.unscaled(number).cpu()
    return found


def _verify(trial: Trial, limits: Any) -> Fields:
    trial.find_scale()
    actual = _capture(trial, trial.recipe, trial.scale)
    comparisons = []
    for (name, kind), expected in _capture(trial, "fp32", 1).items():
        own = actual.get((name, kind))
        if own is None or own.shape != expected.shape or not own.numel():
            continue  # As when the two route tokens to other experts.
        difference = torch.where(own == expected, 0, (own - expected).abs()).double()
        is_within = difference <= limits.atol + limits.rtol * expected.abs()
        error = float(difference.norm())
        comparisons.append(
            {
                "name": name,
                "kind": kind,
                "elements": own.numel(),
                "mismatches": int((~is_within | difference.isinf()).sum()),
                "max_difference": float(difference.max()),
                "relative_error": error and float(error / expected.double().norm()),
            }
        )
    return {"loss_scale": trial.scale, "tensors": comparisons}


def _bench(trial: Trial, request: Any) -> Fields:
    replica, device = trial.replica, trial.replica.tensors.device
    follows_peak = trial.recipe in FP16_RECIPES and trial.spec.loss_scale.policy == "adaptive"
    taken: list[Fields] = []

    def step() -> None:
        started = time.perf_counter()
        number = len(taken) + 2  # The first step of a job is watched more closely.
        trained = trial.attempt(number, trial.recipe, trial.scale, follows_peak)
        if trained.get("fault", {}).get("cause") == "CAUSE_OUT_OF_MEMORY":
            raise MemoryError(trained["fault"]["detail"])
        summed = time.perf_counter()
        # At a rate of zero, so that every step is of the same weights and the same scale fits.
        replica.rates.job_lr = 0
        if math.isfinite(trained["grad_norm"]):
            replica.update(SimpleNamespace(step=number, lr=0, clip_factor=1))
        synchronize(device)
        ended = time.perf_counter()
        times = {"update_seconds": ended - summed, "step_seconds": ended - started}
        scores = trained["scores"]
        tokens = scores["processed_tokens"] or scores["weight"]
        taken.append(trained["timings"] | times | {"targets": scores["weight"], "tokens": tokens})

    trial.find_scale()
    with FlopCounterMode(display=False) as counter, torch.compiler.set_stance("force_eager"):
        trial.attempt(2, trial.recipe, trial.scale)
    reset_peak(device)
    for _ in range(2):
        step()
    deadline = time.monotonic() + request.seconds
    while len(taken) < 5 or time.monotonic() < deadline:
        step()
    timed = taken[2:]
    medians = {key: statistics.median(one[key] for one in timed) for key in timed[0]}
    state = replica.state.take().nbytes
    state += sum(tensor.nbytes for tensor in replica.tensors.unstored)
    assert replica.sums is not None
    result = {
        "steps": len(timed),
        "step_seconds": medians["step_seconds"],
        "tokens_per_second": medians["tokens"] / medians["step_seconds"],
        "targets_per_second": medians["targets"] / medians["step_seconds"],
        "flops": counter.get_total_flops() / medians["step_seconds"],
        "peak_memory_bytes": peak_bytes(device),
        "state_bytes": state + replica.sums.bytes + replica.passes.precision.copy_bytes,
        "parameters": replica.tensors.count(frozen=False) + replica.tensors.count(frozen=True),
    }
    if request.profile:
        phases = ("forward", "backward", "update")
        result["phases"] = [
            {"name": name, "seconds": medians[f"{name}_seconds"]} for name in phases
        ]
        with torch.profiler.profile() as profile:
            step()
        key = "self_device_time_total" if device.type == "cuda" else "self_cpu_time_total"
        kernels = [
            {"name": event.key, "seconds": getattr(event, key) / 1e6, "calls": event.count}
            for event in profile.key_averages()
        ]
        result["kernels"] = sorted(kernels, key=lambda kernel: -kernel["seconds"])[:MAX_KERNELS]
    return result


def run_probe(replica: Replica, task: Task) -> Fields:
    """Carries out a ProbeTask. Returns the fields of a ProbeResult."""
    probe = task.plan.probe.probe
    kind = probe.WhichOneof("kind")
    if kind not in ("verify", "bench"):
        raise Invalid("of the probes, a script has only `verify` and `bench`")
    trial = Trial(replica, task)
    if kind == "verify":
        return {"verification": _verify(trial, probe.verify), "spec": trial.spec}
    return {"benchmark": _bench(trial, probe.bench), "spec": trial.spec}

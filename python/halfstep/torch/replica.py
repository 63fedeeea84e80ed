"""A worker's copy of the model and the optimizer, and the tasks that a job gives it."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..errors import Invalid
from ..worker.failures import ABORTED, TaskError, first_sentence
from ..worker.session import Fields
from . import evaluation
from .attempt import FLAGS, Attempt
from .checkpoint import Checkpoint, mean_weights, share_of, write_share
from .devices import DeviceSettings, free_host_bytes
from .diagnosis import find_bad_weight
from .export import export_model
from .gradients import GradientSum
from .group import Group
from .loader import Loader
from .passes import Passes
from .precision import Swaps, swapped
from .program import Program, Update
from .rates import Rates
from .scores import Scores
from .seeds import reseed
from .state import Snapshot, State
from .tensors import ModelTensors
from .transfer import InitialState, copy_from_peer

MAX_WORKERS_ON_A_MACHINE = 8


class Replica:
    """Its methods run on the script's own thread, one at a time."""

    def __init__(
        self, program: Program, tensors: ModelTensors, loader: Loader, threads: int | None
    ) -> None:
        self.program, self.tensors, self.loader = program, tensors, loader
        self.rates = Rates(program.optimizer, program.scheduler)
        self.state = State(program, tensors, self.rates)
        self._initial = InitialState(self.state.take()) if program.goes_back_to_start else None
        self._is_pristine = True  # The state is still the initial one.
        self._settings = DeviceSettings(tensors.device, threads)
        self.passes = Passes(program, tensors)
        self._update_is_checked = False
        self._forward_is_checked = False
        # A drill's. Found within its own attempt, it would void that, and be due again.
        self._owes_corruption = False
        self.spec: Any = None
        self.group: Group | None = None
        self.sums: GradientSum | None = None
        self.attempt: Attempt | None = None  # Whose gradient is held.
        self.update_checksum: int | None = None

    def close(self) -> None:
        self.leave()
        self.passes.close()
        self._settings.close()
        if self._initial is not None:
            self._initial.close()

    def leave(self) -> None:
        """Lets go of the generation. The weights stay, as they may be the job's last."""
        if self.group is not None:
            self.group.close()
        self.group = self.sums = self.attempt = None

    @property
    def checks_updates(self) -> bool:
        return bool(self.spec.workers.compare_every_steps == 1)

    def configure(self, spec: Any) -> None:
        """Takes a job's settings. State must be loaded afterwards."""
        warms_up = spec.schedule.warmup_steps > 0 or spec.schedule.warmup_ratio > 0
        if self.rates.peak == 0 and (spec.optimizer.lr > 0 or warms_up):
            raise Invalid("optimizer.lr and schedule scale the optimizer's rates, but it has none")
        self.spec, self.passes.seed, self.rates.job_lr = spec, spec.seed, spec.optimizer.lr
        self._settings.apply(spec)
        self.program.configure(spec)
        if self.program.scheduler is not self.rates.scheduler:
            self.rates.use_scheduler(self.program.scheduler)
        if spec.model.recompute:
            self.passes.recompute()

    def load(self, checkpoint: Path | None) -> None:
        """Takes the state of a checkpoint, or else the one that the script began with."""
        if self.state.frozen_have_changed():
            raise SystemExit(
                "halfstep: a frozen weight has changed, and only a new process can load it again; "
                "if the script changes it on purpose, make it a buffer"
            )
        was_pristine, self._is_pristine = self._is_pristine, False
        if checkpoint is not None:
            stored = Checkpoint(checkpoint, self.program.tick)
            self.state.load(stored.tree, stored.read)
        elif not was_pristine:
            assert self._initial is not None, "this program is made anew for a job's start"
            self._initial.load_into(self.state)

    def join(self, group: Group) -> None:
        self.leave()
        self.group, precision = group, self.spec.precision
        # A new buffer, since a collective that was abandoned may still write to the last one.
        self.sums = GradientSum(
            self.tensors, group, precision.reduce, precision.reduce_bucket_bytes, FLAGS
        )

    def form(self, form: Any, connect: Callable[[], Group]) -> Fields:
        """Carries out a FormTask. Returns fields of the Formed message."""
        self.leave()
        needs_state = not form.keep_replica
        has_peer, has_checkpoint = form.HasField("peer_rank"), form.HasField("checkpoint")
        if needs_state:
            self.configure(form.spec)
            self.update_checksum = None
            if not has_peer:
                self.load(Path(form.volume, form.checkpoint) if has_checkpoint else None)
        group = self.group = connect()
        if has_peer:
            self._is_pristine = False
            copy_from_peer(self.state, group, form.peer_rank, needs_state)
        elif needs_state and not has_checkpoint and group.size > 1:
            self._agree_on_start(group)
        self.group = None
        self.join(group)
        evaluating = functools.partial(self.passes.evaluating, form.spec.precision.recipe)
        notes = self.program.on_formed(form.rank, form.size, evaluating)
        if needs_state:
            self.state.note_written()
        return self._describe(form.spec, notes)

    def _agree_on_start(self, group: Group) -> None:
        """A script that sets no seed has other initial weights in each process."""
        before = self.state.digest()
        copy_from_peer(self.state, group, 0, needs_it=True)
        if self._initial is not None and self.state.digest() != before:
            self._initial.close()
            self._initial = InitialState(self.state.take())

    def _describe(self, spec: Any, notes: list[str]) -> Fields:
        program, tensors = self.program, self.tensors
        micro_size, is_fixed = program.micro_size(spec)
        trained = sum(parameter.nbytes for parameter in tensors.trained.values())
        held = self.state.take().nbytes
        return {
            "defaults": {"batch": {"micro_size": micro_size}} if is_fixed else None,
            "parameters": tensors.count(frozen=False) + tensors.count(frozen=True),
            "frozen_parameters": tensors.count(frozen=True),
            "data_fingerprint": spec.script.train_set,
            "valid_fingerprint": spec.script.valid_set,
            "samples": program.train_set.length or 0,
            "samples_per_pass": micro_size,
            # An optimizer has no state before its first step. Most then have two moments.
            "checkpoint_bytes": held if program.optimizer.state else held + 2 * trained,
            "guessing_loss": float("inf"),  # Nothing is known of a script's loss.
            "notes": [*notes, *program.notes],
        } | program.describe()

    def make_attempt(self, task: Any) -> Attempt:
        assert self.sums is not None, "an attempt comes after its generation has formed"
        weights = self.state.finite_weights
        return Attempt(task, self.spec, self.passes, self.loader, self.sums, weights)

    def train(self, task: Any) -> Fields:
        """Carries out a TrainTask. Returns fields of the report."""
        assert self.group is not None, "a task comes after its generation has formed"
        self._is_pristine = False
        if task.recompute:
            self.passes.recompute()
        if task.HasField("validation_loss") and not self.program.makes_requests:
            self.rates.after_validation(task.step - 1, task.validation_loss)
        attempt = self.make_attempt(task)
        if requests := attempt.prepare({} if task.requests_heard else self.program.requests()):
            return {"requests": requests}
        if attempt.has_corruption_drill and (self.group.size > 1 or self.checks_updates):
            self._owes_corruption = True
        with self._unchanged_by("on_step_begin or on_epoch_begin", self.program.acts_before_steps):
            self.program.before_step(task.step)
        with self._unchanged_by("the forward pass", not self._forward_is_checked):
            trained = attempt.run()
        self._forward_is_checked |= trained["worked"]
        self.attempt = attempt
        return {"trained": trained | {"lr": self.rates.next_rate()}}

    @contextlib.contextmanager
    def _unchanged_by(self, culprit: str, checks: bool) -> Iterator[None]:
        before = self.state.parameter_sums() if checks else {}
        yield
        for name, value in (self.state.parameter_sums() if checks else {}).items():
            if value != before[name]:
                raise Invalid(
                    f"{culprit} changes the parameter {name}, so a step could not be repeated; "
                    "change it after the update, in a hook on the optimizer's step or on_step_end"
                )

    def update(self, decision: Any) -> None:
        """Applies the gradient that is held. If this raises, the replica is spoilt."""
        attempt = self.attempt
        assert attempt is not None, "a decision comes after its attempt"
        assert self.sums is not None
        reseed(self.spec.seed, "update", decision.step, self.tensors.device)
        if attempt.buffers is not None:
            for buffer, new in zip(self.tensors.buffers.values(), attempt.buffers, strict=True):
                buffer.detach().copy_(new)
        with self.sums.installed(decision.clip_factor), self.rates.applied(decision.lr):
            self.program.before_update()
            self.program.optimizer.step()
            self.program.after_optimizer()
        self.state.step = decision.step

    def after_update(self, decision: Any) -> None:
        """Runs what the script does between steps. If this raises, the replica is still good."""
        attempt, self.attempt = self.attempt, None
        assert attempt is not None
        evaluating = functools.partial(self.passes.evaluating, attempt.task.recipe)
        try:
            self.rates.after_update()
            self.program.after_update(
                Update(decision.step, decision.lr, attempt.grad_norm, decision.totals, evaluating)
            )
        finally:
            self.passes.precision.take_assigned_buffers()
            if self.checks_updates:
                self.update_checksum = self.state.note_written()
        if self._owes_corruption:
            self._owes_corruption = False
            self.state.corrupt()
        self.tensors.refuse_late_training()
        was_checked, self._update_is_checked = self._update_is_checked, True
        if not was_checked and self.state.frozen_have_changed(forget=True):
            raise Invalid(
                "the update changes frozen weights, but they are over twice the size of the "
                "trained ones and so in no checkpoint; make those that change buffers"
            )

    def is_damaged(self, thoroughly: bool) -> bool:
        """Whether the state has changed since the last update wrote it."""
        # Where there are replicas, a changed moment shows when their next updates are compared.
        only_masters = not thoroughly and self.group is not None and self.group.size > 1
        changed = self.checks_updates and self.state.has_changed(only_masters)
        return changed or (thoroughly and self.state.frozen_have_changed())

    def _mean_of(self, folders: Iterable[str | Path]) -> Swaps:
        checkpoints = [Checkpoint(Path(folder), self.program.tick) for folder in folders]
        return mean_weights(checkpoints, self.tensors)

    def evaluate(self, task: Any) -> Fields:
        """Carries out an EvaluateTask. Returns fields of the report."""
        assert self.group is not None, "a task comes after its generation has formed"
        is_exact, whole = self.spec.precision.reduce == "exact", None
        evaluating = functools.partial(self.passes.evaluating, task.recipe)
        with swapped(self._mean_of(task.average)):
            if not task.training_samples:
                whole = self.program.validate(evaluating, is_current=not task.average)
            if whole is None:
                scores = evaluation.score(task, self.passes, self.loader, self.group, is_exact)
            if whole is None and not task.training_samples:
                metrics = self.program.finish_validation(task, self.group, evaluating)
                scores.whole = metrics if self.group.rank == 0 else {}
        if whole is not None:
            scores, samples = Scores(is_exact=False), whole.pop("_samples", 1)
            if self.group.rank == 0:
                scores.add(whole.pop("loss"), whole, samples, samples)
        metric = self.spec.validate.metric or "loss"
        is_known = metric in scores.names() or self.group.rank != 0
        if scores.weight and not task.training_samples and not is_known:
            raise Invalid(
                f"validate.metric is {metric}, but the script names no such metric; return it from "
                f"the loss function, or choose one of: {', '.join(scores.names())}"
            )
        is_best = self.program.requests().get("best", False)
        evaluated = scores.fields() | {"has_own_loss": self.program.has_own_loss}
        return {"evaluated": evaluated, "requests": {"best": is_best}}

    def sample(self, task: Any) -> Fields:
        """Carries out a SampleTask. Returns the fields of a Generated message."""
        assert self.group is not None, "a task comes after its generation has formed"
        if self.group.rank != 0:
            return {}
        try:
            with self.passes.evaluating(task.recipe):
                return {"texts": self.program.answer_prompts()}
        except Exception as error:  # No reason to stop training.
            return {"failure": first_sentence(error)}

    def _refuse_bad_weights(self) -> None:
        if fault := find_bad_weight(self.state.finite_weights, "fp32"):
            raise TaskError(ABORTED, f"the weight {fault['tensor']} is not finite")

    def snapshot(self, task: Any) -> tuple[Callable[[], list[Fields]], bool]:
        """Returns what writes this rank's share, and whether that has a copy to write from."""
        assert self.group is not None, "a task comes after its generation has formed"
        self._refuse_bad_weights()
        share = share_of(self.state.take(), self.group.rank, self.group.size)
        # The other workers on this machine see the same free memory, and want it at the same time.
        wanted = share.nbytes * min(self.group.size, MAX_WORKERS_ON_A_MACHINE)
        is_copy = task.background and wanted < free_host_bytes() / 2
        if is_copy:
            copies = {name: t.to("cpu", copy=True) for name, t in share.tensors.items()}
            share = Snapshot(share.tree, copies)
        folder = Path(task.staging)
        return functools.partial(
            write_share, share, folder, self.group.rank, self.program.tick
        ), is_copy

    def export(self, task: Any) -> Fields:
        """Carries out an export's SaveTask. Returns the fields of a Saved message."""
        assert self.group is not None, "a task comes after its generation has formed"
        self._refuse_bad_weights()
        if self.group.rank != 0:
            return {}
        with swapped(self._mean_of(task.average)):
            return export_model(self.program, Path(task.staging), self.spec.export.dtype)

    def take_result(self, folders: list[Path]) -> None:
        """Overwrites the weights with the mean of these checkpoints."""
        with torch.no_grad():
            for tensor, mean in self._mean_of(folders):
                tensor.copy_(mean)
